package auth_test

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// fixture is a gateway that uses a Guard, with the address of each of its listeners.
type fixture struct {
	t                       *testing.T
	guard                   *auth.Guard
	gateway                 *mqttkube.Gateway
	tcp, ws, tls, wss, grpc string
}

func newFixture(t *testing.T, files auth.Files) *fixture {
	f := &fixture{t: t, guard: loadGuard(t, files)}
	logger := slog.New(slog.DiscardHandler)
	bus := embedded.InMemory(embedded.Options{})
	f.gateway = must(mqttkube.New(bus, mqttkube.Options{Authenticate: f.guard.Authenticate, Authorize: f.guard.Authorize, Logger: logger}))
	mqttServer := must(server.New(f.gateway, server.Options{Logger: logger}))
	grpcServer := must(grpcapi.New(bus, grpcapi.Options{
		TLS: f.guard.TLS(), Authenticate: f.guard.Authenticate, Authorize: f.guard.Authorize, Logger: logger,
	}))
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = grpcServer.Shutdown(ctx)
		_ = mqttServer.Shutdown(ctx)
		_ = f.gateway.Shutdown(ctx)
		_ = bus.Close()
	})
	f.tcp = startListener(mqttServer.Serve, nil)
	f.ws = startListener(mqttServer.ServeWebSocket, nil)
	f.grpc = startListener(grpcServer.Serve, nil)
	if config := f.guard.TLS(); config != nil {
		f.tls = startListener(mqttServer.Serve, config)
		f.wss = startListener(mqttServer.ServeWebSocket, config)
	}
	return f
}

func startListener(serve func(net.Listener) error, config *tls.Config) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	if config != nil {
		listener = tls.NewListener(listener, config)
	}
	go func() { _ = serve(listener) }()
	return listener.Addr().String()
}

// setPolicy replaces the policy file and reloads it, as the binary does on SIGHUP.
func (f *fixture) setPolicy(path, policy string) {
	writeFile(f.t, path, policy)
	if err := f.guard.Reload(); err != nil {
		f.t.Fatal(err)
	}
	f.gateway.Reauthorize()
}

// client is an MQTT 5 client.
type client struct {
	t           *testing.T
	paho        *paho.Client
	conn        net.Conn
	topics      chan string
	disconnects chan reason.Code
}

func (f *fixture) connect(request paho.Connect) (*client, reason.Code) {
	f.t.Helper()
	c := &client{t: f.t, conn: must(net.Dial("tcp", f.tcp)), topics: make(chan string, 100), disconnects: make(chan reason.Code, 1)}
	f.t.Cleanup(func() { c.conn.Close() })
	c.paho = paho.NewClient(paho.ClientConfig{
		Conn: packets.NewThreadSafeConn(c.conn),
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){
			func(p paho.PublishReceived) (bool, error) { c.topics <- p.Packet.Topic; return true, nil },
		},
		OnServerDisconnect: func(d *paho.Disconnect) { c.disconnects <- reason.Code(d.ReasonCode) },
	})
	request.PasswordFlag = len(request.Password) > 0
	ack, err := c.paho.Connect(f.t.Context(), &request)
	if ack == nil {
		f.t.Fatalf("no CONNACK: %v", err)
	}
	return c, reason.Code(ack.ReasonCode)
}

func (f *fixture) mustConnect(id string) *client {
	f.t.Helper()
	c, code := f.connect(paho.Connect{ClientID: id, CleanStart: true})
	if code != 0 {
		f.t.Fatalf("%s: %v", id, code)
	}
	return c
}

func (c *client) subscribe(filter string, expected reason.Code) {
	c.t.Helper()
	ack, err := c.paho.Subscribe(c.t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}})
	if ack == nil || reason.Code(ack.Reasons[0]) != expected {
		c.t.Fatalf("subscribing to %q: %+v, %v; expected %v", filter, ack, err, expected)
	}
}

func (c *client) expectPublishCode(p paho.Publish, expected reason.Code) {
	c.t.Helper()
	p.QoS, p.Payload = 1, []byte("x")
	ack, err := c.paho.Publish(c.t.Context(), &p)
	if ack == nil || reason.Code(ack.ReasonCode) != expected {
		c.t.Fatalf("publishing to %q: %+v, %v; expected %v", p.Topic, ack, err, expected)
	}
}

func (c *client) publish(topics ...string) {
	c.t.Helper()
	for _, name := range topics {
		c.expectPublishCode(paho.Publish{Topic: name}, 0)
	}
}

// expectTopics fails the test unless the next messages have topics, in that order.
func (c *client) expectTopics(topics ...string) {
	c.t.Helper()
	for _, expected := range topics {
		if got := testkit.Receive(c.t, c.topics); got != expected {
			c.t.Fatalf("received %q, expected %q", got, expected)
		}
	}
}
