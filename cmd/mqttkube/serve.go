package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/server"
)

type serveCommand struct {
	Enable    bool   `group:"Listeners" env:"CONNECTORSMQTT_ENABLE" type:"boolean" default:"true" help:"If false, exit immediately."`
	Bind      string `group:"Listeners" env:"MQTTKUBE_BIND" type:"host" default:"127.0.0.1" help:"Bind address of the MQTT and gRPC listeners."`
	Port      port   `group:"Listeners" env:"CONNECTORSMQTT_PORT" default:"1883" help:"Port for MQTT over TCP. An empty port disables a listener, and 0 selects a free port."`
	TLSPort   port   `group:"Listeners" name:"tls-port" env:"CONNECTORSMQTT_TLS_PORT" default:"8883" help:"Port for MQTT over TLS, if --tls-cert-file is set."`
	WSPort    port   `group:"Listeners" name:"ws-port" env:"CONNECTORSMQTT_WS_PORT" default:"8083" help:"Port for MQTT over WebSocket."`
	WSOrigins string `group:"Listeners" name:"ws-origins" env:"MQTTKUBE_WS_ORIGINS" type:"text" placeholder:"HOST,..." help:"Hosts that may open cross-origin WebSocket connections, such as app.example.com or *.example.com."`
	GRPCPort  port   `group:"Listeners" name:"grpc-port" env:"MQTTKUBE_GRPC_PORT" default:"50000" help:"Port for KubeMQ's gRPC API on the embedded bus."`

	Admin   adminSettings   `embed:"" group:"Listeners"`
	Bus     busSettings     `embed:"" group:"Bus"`
	Access  accessSettings  `embed:"" group:"Access"`
	Gateway gatewaySettings `embed:""`

	MaxPacketSizeBytes    int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MAX_PACKET_SIZE_BYTES" type:"integer" default:"4194304" max:"268435460" help:"Maximum size of a packet from a client."`
	MaxQoS                int `group:"Limits" name:"max-qos" env:"CONNECTORSMQTT_CAPABILITIES_MAX_QOS" type:"integer" default:"2" min:"0" max:"2" help:"Maximum QoS that clients may use."`
	MinProtocolVersion    int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MIN_PROTOCOL_VERSION" type:"integer" default:"4" min:"4" max:"5" help:"4 accepts MQTT 3.1.1 and 5.0; 5 accepts only 5.0."`
	MaxTopicAliases       int `group:"Limits" env:"MQTTKUBE_MAX_TOPIC_ALIASES" type:"integer" default:"1024" max:"65535" help:"Maximum number of topic aliases per client."`
	ConnectTimeoutSeconds int `group:"Limits" env:"MQTTKUBE_CONNECT_TIMEOUT_SECONDS" type:"integer" default:"10" max:"86400" help:"Timeout for a new connection to send CONNECT."`
	PacketTimeoutSeconds  int `group:"Limits" env:"MQTTKUBE_PACKET_TIMEOUT_SECONDS" type:"integer" default:"30" max:"86400" help:"Timeout for receiving a whole packet. Each 1000 bytes add one second."`
	ShutdownSeconds       int `group:"Limits" env:"MQTTKUBE_SHUTDOWN_SECONDS" type:"integer" default:"10" max:"86400" help:"Timeout for graceful shutdown after SIGTERM."`

	Log logSettings `embed:"" group:"Logs"`
}

func (c *serveCommand) Run(ctx context.Context) (err error) {
	if !c.Enable {
		fmt.Println("CONNECTORSMQTT_ENABLE is false, so there is nothing to serve")
		return nil
	}
	host, err := c.Access.resolveBindAddress(c.Bind)
	if err != nil {
		return err
	}
	guard, err := c.Access.loadGuard()
	if err != nil {
		return err
	}
	tlsConfig := guard.TLS()
	if tlsConfig == nil {
		c.TLSPort = ""
	}
	if c.Port == "" && c.TLSPort == "" && c.WSPort == "" {
		return errors.New("every MQTT listener is disabled: set --port, --ws-port, or --tls-port with --tls-cert-file")
	}

	options := c.Gateway.buildOptions(c.Log.newLogger())
	options.Authenticate, options.Authorize = guard.Authenticate, c.Access.selectAuthorizer(guard)
	n, err := openNode(c.Bus, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.shutdown(secondsToDuration(c.ShutdownSeconds))) }()

	grpcOptions := grpcapi.Options{TLS: tlsConfig, Authenticate: guard.Authenticate}
	if err := cmp.Or(c.listenMQTT(n, host, tlsConfig), n.listenGRPC(host, c.GRPCPort, grpcOptions), n.listenAdmin(c.Admin)); err != nil {
		return err
	}
	reloadOnSIGHUP(ctx, guard, n.gateway, options.Logger)
	return n.serve(ctx, func(ctx context.Context) error {
		if c.Port != "" {
			printUsageHint(host, n.listeners[0].port)
		}
		<-ctx.Done()
		return nil
	})
}

// listenMQTT opens the TCP, TLS and WebSocket listeners, in that order. tlsConfig is nil without a certificate.
func (c *serveCommand) listenMQTT(n *node, host string, tlsConfig *tls.Config) error {
	mqttServer, err := n.addMQTTServer(server.Options{
		MaxPacketSize: c.MaxPacketSizeBytes, MaxQoS: new(byte(c.MaxQoS)), RequireV5: c.MinProtocolVersion == 5,
		TopicAliases: uint16(c.MaxTopicAliases), Origins: strings.Fields(strings.ReplaceAll(c.WSOrigins, ",", " ")),
		ConnectTimeout: secondsToDuration(c.ConnectTimeoutSeconds), PacketTimeout: secondsToDuration(c.PacketTimeoutSeconds),
		Logger: n.options.Logger,
	})
	if err != nil {
		return err
	}
	withTLS := func(serve func(net.Listener) error) func(net.Listener) error {
		return func(l net.Listener) error { return serve(tls.NewListener(l, tlsConfig)) }
	}
	webSocketScheme, serveWebSocket := "ws", mqttServer.ServeWebSocket
	if tlsConfig != nil {
		webSocketScheme, serveWebSocket = "wss", withTLS(serveWebSocket)
	}
	return cmp.Or(
		n.listen("mqtt", host, c.Port, "--port", mqttServer.Serve),
		n.listen("mqtts", host, c.TLSPort, "--tls-port", withTLS(mqttServer.Serve)),
		n.listen(webSocketScheme, host, c.WSPort, "--ws-port", serveWebSocket),
	)
}

func printUsageHint(host string, mqttPort port) {
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	flags := fmt.Sprintf("-h %s -p %s", host, mqttPort)
	fmt.Printf("try: mosquitto_sub %[1]s -t 'events/#' -v & sleep 1; mosquitto_pub %[1]s -t events/hello -m world\n", flags)
}
