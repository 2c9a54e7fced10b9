package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
)

type sidecarCommand struct {
	Broker  brokerSettings `embed:"" group:"Broker"`
	Imports []string       `group:"Broker" name:"import" sep:"none" placeholder:"FILTER" help:"Topic filter to relay from the broker to the bus; repeatable. The default is events/#, store/#, queues/#, commands/# and queries/#."`
	Exports []string       `group:"Broker" name:"export" sep:"none" placeholder:"FILTER" help:"Topic filter to relay from the bus to the broker; repeatable. No --import filter may match an exported queue."`

	Bind     string `group:"Listeners" env:"MQTTKUBE_BIND" type:"host" default:"127.0.0.1" help:"Bind address of the gRPC listener."`
	GRPCPort port   `group:"Listeners" name:"grpc-port" env:"MQTTKUBE_GRPC_PORT" default:"50000" help:"Port for KubeMQ's gRPC API on the embedded bus. An empty port disables a listener, and 0 selects a free port."`

	Admin   adminSettings   `embed:"" group:"Listeners"`
	Bus     busSettings     `embed:"" group:"Bus"`
	Access  accessSettings  `embed:"" group:"Access"`
	Gateway gatewaySettings `embed:""`
	Log     logSettings     `embed:"" group:"Logs"`

	ShutdownSeconds int `group:"Limits" env:"MQTTKUBE_SHUTDOWN_SECONDS" type:"integer" default:"10" max:"86400" help:"Timeout for graceful shutdown after SIGTERM, counted from the disconnect from the broker."`
}

type brokerSettings struct {
	Address  string `name:"broker" env:"MQTTKUBE_BROKER" type:"text" required:"" placeholder:"URL" help:"URL of the MQTT 5 broker: mqtt://host:port or mqtts://host:port."`
	ClientID string `name:"broker-client-id" env:"MQTTKUBE_BROKER_CLIENT_ID" type:"text" default:"mqttkube-sidecar" help:"Client id of the sidecar's persistent session on the broker."`
	Username string `name:"broker-username" env:"MQTTKUBE_BROKER_USERNAME" type:"text" placeholder:"NAME" help:"User name for the broker."`
	Password string `name:"broker-password" env:"MQTTKUBE_BROKER_PASSWORD" placeholder:"PASSWORD" help:"Password for the broker. Prefer the environment variable, because other users can read flags."`
	CAFile   string `name:"broker-ca-file" env:"MQTTKUBE_BROKER_CA_FILE" type:"filepath" placeholder:"FILE" help:"PEM CA certificates that verify the broker, instead of the system's."`
	CertFile string `name:"broker-cert-file" env:"MQTTKUBE_BROKER_CERT_FILE" type:"filepath" placeholder:"FILE" help:"PEM client certificate for the broker."`
	KeyFile  string `name:"broker-key-file" env:"MQTTKUBE_BROKER_KEY_FILE" type:"filepath" placeholder:"FILE" help:"PEM private key of the client certificate for the broker."`
}

func (c *sidecarCommand) Run(ctx context.Context) (err error) {
	var host string
	if c.Bus.KubeMQ.Address == "" && c.GRPCPort != "" {
		host, err = c.Access.resolveBindAddress(c.Bind)
		if err != nil {
			return err
		}
	}
	guard, err := c.Access.loadGuard()
	if err != nil {
		return err
	}
	options := c.Gateway.buildOptions(c.Log.newLogger())
	options.Authorize = c.Access.selectAuthorizer(guard)

	// The sidecar is created before its gateway, so that an invalid setting leaves no data directory behind.
	var connector struct{ *mqttkube.Gateway }
	relay, err := c.newSidecar(&connector, options.Logger)
	if err != nil {
		return err
	}
	n, err := openNode(c.Bus, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.shutdown(secondsToDuration(c.ShutdownSeconds))) }()
	connector.Gateway = n.gateway

	grpcOptions := grpcapi.Options{TLS: guard.TLS(), Authenticate: guard.Authenticate} // only gRPC clients send tokens
	if err := cmp.Or(n.listenGRPC(host, c.GRPCPort, grpcOptions), n.listenAdmin(c.Admin, relay.Ready)); err != nil {
		return err
	}
	reloadOnSIGHUP(ctx, guard, n.gateway, options.Logger)
	err = n.serve(ctx, relay.Run)
	stats := relay.Stats()
	fmt.Printf("imported %d and dropped %d; exported %d, and the broker rejected %d\n",
		stats.Imported, stats.Dropped, stats.Exported, stats.Rejected)
	return err
}

func (c *sidecarCommand) newSidecar(connector mqttkube.Connector, logger *slog.Logger) (*sidecar.Sidecar, error) {
	tlsConfig, err := loadClientTLS("--broker", false, c.Broker.CAFile, c.Broker.CertFile, c.Broker.KeyFile)
	if err != nil {
		return nil, err
	}
	password := strings.TrimRight(c.Broker.Password, "\r\n") // spaces and quotes can be part of a password
	return sidecar.New(connector, c.Broker.Address, sidecar.Options{
		ClientID: c.Broker.ClientID, Username: c.Broker.Username, Password: []byte(password), TLS: tlsConfig,
		Imports: c.Imports, Exports: c.Exports, Logger: logger,
	})
}
