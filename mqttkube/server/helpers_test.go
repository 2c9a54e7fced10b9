package server_test

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"log/slog"
	"net"
	"sync"
	"testing"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// testServer is a server with its own gateway and in-memory bus.
type testServer struct {
	*server.Server
	gateway *mqttkube.Gateway
}

func newTestServer(tb testing.TB, options server.Options) testServer {
	tb.Helper()
	return newTestServerWithGateway(tb, mqttkube.Options{}, options)
}

func newTestServerWithGateway(tb testing.TB, gatewayOptions mqttkube.Options, options server.Options) testServer {
	tb.Helper()
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	bus := embedded.InMemory(embedded.Options{})
	gatewayOptions.Logger = options.Logger
	gateway, err := mqttkube.New(bus, gatewayOptions)
	requireNoError(tb, err)
	mqttServer, err := server.New(gateway, options)
	requireNoError(tb, err)
	tb.Cleanup(func() {
		requireNoError(tb, mqttServer.Shutdown(context.Background()))
		requireNoError(tb, gateway.Shutdown(context.Background()))
		requireNoError(tb, bus.Close())
	})
	return testServer{Server: mqttServer, gateway: gateway}
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// serveTCP calls serve with a listener on a loopback port, and returns its address.
func serveTCP(tb testing.TB, serve func(net.Listener) error) string {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(tb, err)
	go func() { _ = serve(listener) }()
	return listener.Addr().String()
}

func dialTCP(tb testing.TB, address string) rawClient {
	tb.Helper()
	socket, err := net.Dial("tcp", address)
	requireNoError(tb, err)
	return newRawClient(tb, socket)
}

// pipeListener accepts in-memory connections, so that its clients can run on synctest's clock.
type pipeListener struct {
	accepted  chan net.Conn
	closed    chan struct{}
	closeOnce sync.Once
}

func servePipes(s testServer) *pipeListener {
	p := &pipeListener{accepted: make(chan net.Conn), closed: make(chan struct{})}
	go func() { _ = s.Serve(p) }()
	return p
}

func (p *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-p.accepted:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (p *pipeListener) Close() error {
	p.closeOnce.Do(func() { close(p.closed) })
	return nil
}

func (*pipeListener) Addr() net.Addr { return &net.UnixAddr{} }

func (p *pipeListener) dial(tb testing.TB) rawClient {
	clientEnd, serverEnd := net.Pipe()
	p.accepted <- serverEnd
	return newRawClient(tb, clientEnd)
}

// rawClient is an MQTT 5 client that sends only the packets that a test specifies. It uses Paho's codec.
type rawClient struct {
	net.Conn
	tb testing.TB
}

func newRawClient(tb testing.TB, conn net.Conn) rawClient {
	tb.Cleanup(func() { _ = conn.Close() })
	return rawClient{Conn: conn, tb: tb}
}

func encodePackets(packetList ...io.WriterTo) []byte {
	var out bytes.Buffer
	for _, p := range packetList {
		_, _ = p.WriteTo(&out) // writing to a bytes.Buffer cannot fail
	}
	return out.Bytes()
}

func newConnect(id string, keepAlive uint16) *packets.Connect {
	return &packets.Connect{
		ProtocolName: "MQTT", ProtocolVersion: 5, ClientID: id, CleanStart: true, KeepAlive: keepAlive, Properties: &packets.Properties{},
	}
}

func newSubscribe(filter string, qos byte) *packets.Subscribe {
	return &packets.Subscribe{PacketID: 1, Subscriptions: []packets.SubOptions{{Topic: filter, QoS: qos}}, Properties: &packets.Properties{}}
}

func newPublish(topic string, qos byte, payload []byte) *packets.Publish {
	return &packets.Publish{Topic: topic, QoS: qos, PacketID: uint16(qos), Payload: payload, Properties: &packets.Properties{}}
}

func (c rawClient) send(packetList ...io.WriterTo) { c.sendBytes(encodePackets(packetList...)) }

func (c rawClient) sendBytes(data []byte) {
	c.tb.Helper()
	_, err := c.Write(data)
	requireNoError(c.tb, err)
}

func receivePacket[P packets.Packet](c rawClient) P {
	c.tb.Helper()
	next, err := packets.ReadPacket(c)
	requireNoError(c.tb, err)
	content, ok := next.Content.(P)
	if !ok {
		c.tb.Fatalf("got %v, expected %T", next, content)
	}
	return content
}

func (c rawClient) connect(id string, keepAlive uint16, filters ...string) rawClient {
	c.tb.Helper()
	c.send(newConnect(id, keepAlive))
	if code := receivePacket[*packets.Connack](c).ReasonCode; code != 0 {
		c.tb.Fatalf("got CONNACK %#x, expected success", code)
	}
	for _, filter := range filters {
		c.send(newSubscribe(filter, 0))
		receivePacket[*packets.Suback](c)
	}
	return c
}

func (c rawClient) expectPayload(expected []byte) {
	c.tb.Helper()
	if got := receivePacket[*packets.Publish](c).Payload; !bytes.Equal(got, expected) {
		c.tb.Fatalf("got a payload of %d bytes that differs from the expected one of %d bytes", len(got), len(expected))
	}
}

func (c rawClient) expectDisconnect(expected reason.Code) {
	c.tb.Helper()
	if got := reason.Code(receivePacket[*packets.Disconnect](c).ReasonCode); got != expected {
		c.tb.Fatalf("DISCONNECT %v, expected %v", got, expected)
	}
	c.expectClosed()
}

func (c rawClient) expectClosed() {
	c.tb.Helper()
	if rest, _ := io.ReadAll(c); len(rest) > 0 {
		c.tb.Fatalf("got % x before the close", rest)
	}
}

// makePayload returns a byte pattern that differs after any shift or reordering.
func makePayload(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(i + i/251 + size)
	}
	return data
}
