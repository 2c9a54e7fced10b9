package mochi_test

import (
	"bufio"
	"context"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	paho "github.com/eclipse/paho.golang/packets"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

var discardLogger = slog.New(slog.DiscardHandler)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T any](t *testing.T, description string, got, expected T) {
	t.Helper()
	if diff := cmp.Diff(expected, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-expected +got):\n%s", description, diff)
	}
}

func newBroker() *mqtt.Server {
	capabilities := mqtt.NewDefaultServerCapabilities()
	capabilities.MinimumProtocolVersion = 4
	capabilities.MaximumPacketSize = 4 << 20
	return mqtt.New(&mqtt.Options{Capabilities: capabilities, Logger: discardLogger, InlineClient: true})
}

// serveBroker accepts connections itself, because Close of mochi's listeners races with a new connection.
func serveBroker(broker *mqtt.Server, listener net.Listener, hooks ...mqtt.Hook) (stop func(context.Context) error, err error) {
	for _, hook := range hooks {
		if err := broker.AddHook(hook, nil); err != nil {
			return nil, err
		}
	}
	if err := broker.Serve(); err != nil {
		return nil, err
	}
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return
			}
			goroutines.Go(func() { _ = broker.EstablishConnection("test", socket) })
		}
	})
	return func(context.Context) error {
		listener.Close()
		goroutines.Wait()
		return broker.Close()
	}, nil
}

// testBroker is a broker that serves until its test ends.
type testBroker struct {
	*mqtt.Server
	t       *testing.T
	address string
}

func startBroker(t *testing.T, broker *mqtt.Server, hooks ...mqtt.Hook) testBroker {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	stop, err := serveBroker(broker, listener, hooks...)
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, stop(context.Background())) })
	return testBroker{Server: broker, t: t, address: listener.Addr().String()}
}

// stubHook is an application's hook on the broker. A nil function allows everything.
type stubHook struct {
	mqtt.HookBase
	authenticate func(*mqtt.Client) bool
	checkACL     func(topic string, write bool) bool
	onPublish    func(packets.Packet) (packets.Packet, error)
	onSubscribed func(codes []byte)
	onEncode     func(packets.Packet)
	// events receives the name of each OnQosComplete, OnDisconnect and OnClientExpired call.
	events chan string
}

func (h *stubHook) Provides(event byte) bool {
	return slices.Contains([]byte{
		mqtt.OnConnectAuthenticate, mqtt.OnACLCheck, mqtt.OnPublish, mqtt.OnSubscribed, mqtt.OnPacketEncode,
		mqtt.OnQosComplete, mqtt.OnDisconnect, mqtt.OnClientExpired,
	}, event)
}

func (h *stubHook) OnConnectAuthenticate(client *mqtt.Client, _ packets.Packet) bool {
	return h.authenticate == nil || h.authenticate(client)
}

func (h *stubHook) OnACLCheck(_ *mqtt.Client, topic string, write bool) bool {
	return h.checkACL == nil || h.checkACL(topic, write)
}

func (h *stubHook) OnPublish(_ *mqtt.Client, pk packets.Packet) (packets.Packet, error) {
	if h.onPublish == nil {
		return pk, nil
	}
	return h.onPublish(pk)
}

func (h *stubHook) OnSubscribed(_ *mqtt.Client, _ packets.Packet, codes []byte) {
	if h.onSubscribed != nil {
		h.onSubscribed(codes)
	}
}

func (h *stubHook) OnPacketEncode(_ *mqtt.Client, pk packets.Packet) packets.Packet {
	if h.onEncode != nil {
		h.onEncode(pk)
	}
	return pk
}

func (h *stubHook) OnQosComplete(*mqtt.Client, packets.Packet) { h.recordEvent("OnQosComplete") }
func (h *stubHook) OnDisconnect(*mqtt.Client, error, bool)     { h.recordEvent("OnDisconnect") }
func (h *stubHook) OnClientExpired(*mqtt.Client)               { h.recordEvent("OnClientExpired") }

func (h *stubHook) recordEvent(event string) {
	select {
	case h.events <- event:
	default:
	}
}

// rawClient is an MQTT 5 client that sends and reads single packets.
type rawClient struct {
	t       *testing.T
	socket  net.Conn
	reader  *bufio.Reader
	connack *paho.Connack
}

func (server testBroker) dial() *rawClient {
	socket, err := net.Dial("tcp", server.address)
	requireNoError(server.t, err)
	server.t.Cleanup(func() { socket.Close() })
	requireNoError(server.t, socket.SetDeadline(time.Now().Add(testkit.Timeout)))
	return &rawClient{t: server.t, socket: socket, reader: bufio.NewReader(socket)}
}

func (server testBroker) tryConnect(p paho.Connect) *rawClient {
	server.t.Helper()
	c := server.dial()
	p.ProtocolName, p.ProtocolVersion = "MQTT", 5
	c.send(&p)
	c.connack = readPacket[*paho.Connack](c)
	return c
}

func (server testBroker) connect(id string) *rawClient {
	return server.connectWith(id, paho.Properties{})
}

func (server testBroker) connectWith(id string, properties paho.Properties) *rawClient {
	server.t.Helper()
	c := server.tryConnect(paho.Connect{ClientID: id, Properties: &properties})
	assertEqual(server.t, "CONNACK", c.connack.ReasonCode, 0)
	return c
}

func newConnectWithWill(topic string) paho.Connect {
	return paho.Connect{ClientID: "will-owner", WillFlag: true, WillTopic: topic, WillMessage: []byte("gone")}
}

func (c *rawClient) send(toSend ...paho.Packet) {
	c.t.Helper()
	for _, p := range toSend {
		_, err := p.WriteTo(c.socket)
		requireNoError(c.t, err)
	}
}

func readPacket[P paho.Packet](c *rawClient) P {
	c.t.Helper()
	p, err := paho.ReadPacket(c.reader)
	requireNoError(c.t, err)
	content, ok := p.Content.(P)
	if !ok {
		c.t.Fatalf("got %v, expected %T", p, content)
	}
	return content
}

// expectNoOtherPacket sends PINGREQ, and fails if the next packet is not PINGRESP.
func (c *rawClient) expectNoOtherPacket() {
	c.t.Helper()
	c.send(&paho.Pingreq{})
	readPacket[*paho.Pingresp](c)
}

func (c *rawClient) subscribe(qos byte, filters ...string) (codes []byte) {
	c.t.Helper()
	p := &paho.Subscribe{PacketID: 5000}
	for _, filter := range filters {
		p.Subscriptions = append(p.Subscriptions, paho.SubOptions{Topic: filter, QoS: qos})
	}
	c.send(p)
	return readPacket[*paho.Suback](c).Reasons
}

func newPublish(topic, payload string, qos byte, id uint16) *paho.Publish {
	return &paho.Publish{Topic: topic, Payload: []byte(payload), QoS: qos, PacketID: id, Properties: &paho.Properties{}}
}

// publish publishes at QoS 1, and returns the reason code of the PUBACK.
func (c *rawClient) publish(topic, payload string) byte {
	c.t.Helper()
	c.send(newPublish(topic, payload, 1, 6000))
	return readPacket[*paho.Puback](c).ReasonCode
}

// expectPublish reads a delivery, and does not acknowledge it.
func (c *rawClient) expectPublish(topic, payload string) *paho.Publish {
	c.t.Helper()
	p := readPacket[*paho.Publish](c)
	assertEqual(c.t, "the delivery", p.Topic+" "+string(p.Payload), topic+" "+payload)
	return p
}
