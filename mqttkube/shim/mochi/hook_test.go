package mochi_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	paho "github.com/eclipse/paho.golang/packets"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/listeners"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/mochi"
)

func newGateway(t *testing.T, options mqttkube.Options) *mqttkube.Gateway {
	bus := embedded.InMemory(embedded.Options{})
	options.Logger = discardLogger
	gateway, err := mqttkube.New(bus, options)
	requireNoError(t, err)
	t.Cleanup(func() {
		requireNoError(t, gateway.Shutdown(context.Background()))
		requireNoError(t, bus.Close())
	})
	return gateway
}

// startBrokerWithGateway starts a broker with stub and the gateway's hook. The topics local/ and $SYS are local.
func startBrokerWithGateway(t *testing.T, stub *stubHook) (testBroker, *mqttkube.Gateway) {
	t.Parallel()
	broker, gateway := newBroker(), newGateway(t, mqttkube.Options{})
	return startBroker(t, broker, stub, mochi.NewHook(broker, gateway, mochi.Options{Local: []string{"local/#", "$SYS"}})), gateway
}

// dialGateway returns a client of the gateway, to which the broker's hooks do not apply.
func dialGateway(t *testing.T, gateway *mqttkube.Gateway) *mqttkube.Client {
	c, err := mqttkube.Dial(t.Context(), gateway, mqttkube.ClientInfo{})
	requireNoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func TestMochiRoutesLocalTopics(t *testing.T) {
	server, gateway := startBrokerWithGateway(t, &stubHook{})
	c, publisher := server.connect("c"), server.connect("publisher")
	assertEqual(t, "SUBACK", c.subscribe(0, "store/+", "local/+", "#", "$share/g/local/a/b", "$other"), []byte{0xA2, 0, 0, 0, 0x87})
	assertEqual(t, "mochi's subscriptions", server.Info.Clone().Subscriptions, 2)

	requireNoError(t, dialGateway(t, gateway).Publish(t.Context(), "localize", []byte("bus")))
	c.expectPublish("localize", "bus")
	publisher.publish("local/a", "mochi")
	c.expectPublish("local/a", "mochi")
	requireNoError(t, server.Publish("local/a/b", []byte("inline"), false, 0))
	c.expectPublish("local/a/b", "inline")

	c.send(&paho.Unsubscribe{PacketID: 1, Topics: []string{"local/+", "never", "local/never", "#"}})
	assertEqual(t, "UNSUBACK", readPacket[*paho.Unsuback](c).Reasons, []byte{0, 0x11, 0x11, 0})
	c.subscribe(0, "$SYS/broker/version")
	c.expectPublish("$SYS/broker/version", mqtt.Version)

	subscriber := server.connect("subscriber")
	subscriber.subscribe(0, "local/will")
	server.tryConnect(newConnectWithWill("local/will")).socket.Close()
	subscriber.expectPublish("local/will", "gone")
}

func TestGatewayFiltersReceiveNoLocalRetainedMessages(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	requireNoError(t, server.Publish("local/a", []byte("retained"), true, 0))
	c := server.connect("c")
	c.subscribe(0, "#")
	c.send(newPublish("last", "sentinel", 0, 0))
	c.expectPublish("last", "sentinel")
}

func TestPacketIDsNeverCollide(t *testing.T) {
	server, gateway := startBrokerWithGateway(t, &stubHook{})
	persistent := paho.Properties{SessionExpiryInterval: new(uint32(600))}
	c := server.connectWith("c", persistent)
	c.subscribe(2, "$share/g/queues/jobs", "local/a")
	requireNoError(t, dialGateway(t, gateway).Publish(t.Context(), "queues/jobs", []byte("job")))
	queueMessage := c.expectPublish("queues/jobs", "job")
	requireNoError(t, server.Publish("local/a", []byte("first"), false, 1))
	first := c.expectPublish("local/a", "first")
	requireNoError(t, server.Publish("local/a", []byte("second"), false, 2))
	second := c.expectPublish("local/a", "second")
	if queueMessage.PacketID == first.PacketID || queueMessage.PacketID == second.PacketID {
		t.Fatalf("the queue message has the id %d, and mochi's deliveries %d and %d",
			queueMessage.PacketID, first.PacketID, second.PacketID)
	}

	c.send(&paho.Puback{PacketID: first.PacketID}, &paho.Pubrec{PacketID: second.PacketID})
	assertEqual(t, "PUBREL's id", readPacket[*paho.Pubrel](c).PacketID, second.PacketID)
	c.send(&paho.Pubcomp{PacketID: second.PacketID})
	for _, topic := range []string{"local/b", "events/b"} {
		c.send(newPublish(topic, "x", 2, queueMessage.PacketID))
		readPacket[*paho.Pubrec](c)
		c.send(&paho.Pubrel{PacketID: queueMessage.PacketID})
		assertEqual(t, "PUBCOMP for "+topic, readPacket[*paho.Pubcomp](c).ReasonCode, 0)
	}
	c.expectNoOtherPacket()
	assertEqual(t, "mochi's in-flight count", server.Info.Clone().Inflight, 0)

	c = server.connectWith("c", persistent)
	c.expectPublish("queues/jobs", "job")
	c.expectNoOtherPacket()
}

func TestGatewayPacketIDsWrapAround(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	c := server.connect("c")
	c.subscribe(1, "a")
	for range 0x8000/500 + 2 {
		var batch bytes.Buffer
		for id := range uint16(500) {
			_, _ = newPublish("a", "x", 1, id+1).WriteTo(&batch)
		}
		_, err := batch.WriteTo(c.socket)
		requireNoError(t, err)
		for range 1000 { // a PUBACK and a delivery for each
			p, err := paho.ReadPacket(c.reader)
			requireNoError(t, err)
			if p.Type == paho.PUBLISH {
				if p.PacketID() >= 0x8000 {
					t.Fatalf("the gateway used the id %#x", p.PacketID())
				}
				_, _ = (&paho.Puback{PacketID: p.PacketID()}).WriteTo(&batch)
			}
		}
		_, err = batch.WriteTo(c.socket)
		requireNoError(t, err)
	}
}

func TestMochiPacketIDsWrapAround(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	c := server.connect("c")
	c.subscribe(1, "local/a")
	client, _ := server.Clients.Get("c")
	for _, skipped := range []int{0x7FFD, 0x7FFB} {
		for range skipped {
			_, err := client.NextPacketID()
			requireNoError(t, err)
		}
		for range 5 {
			requireNoError(t, server.Publish("local/a", []byte("x"), false, 1))
			id := c.expectPublish("local/a", "x").PacketID
			assertEqual(t, "the high bit of mochi's id", id>>15, 1)
			c.send(&paho.Puback{PacketID: id})
			c.expectNoOtherPacket()
			assertEqual(t, "mochi's in-flight count", client.State.Inflight.Len(), 0)
		}
	}
}

func TestReceiveMaximumIsShared(t *testing.T) {
	server, gateway := startBrokerWithGateway(t, &stubHook{})
	c := server.connectWith("c", paho.Properties{ReceiveMaximum: new(uint16(3))})
	publisher := dialGateway(t, gateway)
	c.subscribe(1, "events/a", "local/a")
	for range 3 {
		requireNoError(t, publisher.Publish(t.Context(), "events/a", []byte("x")))
	}
	c.expectPublish("events/a", "x")
	c.expectPublish("events/a", "x")
	for range 3 {
		requireNoError(t, server.Publish("local/a", []byte("x"), false, 1))
	}
	c.expectPublish("local/a", "x")
	c.expectNoOtherPacket()
}

func denySecretTopics(topic string, _ bool) bool { return !strings.Contains(topic, "secret") }

func TestAccessHookDenies(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{checkACL: denySecretTopics})
	c := server.connect("c")
	assertEqual(t, "SUBACK", c.subscribe(1, "events/secret", "store/a", "events//secret"), []byte{0x87, 1, 0x8F})
	assertEqual(t, "CONNACK for a denied will", server.tryConnect(newConnectWithWill("events/secret")).connack.ReasonCode, 0x87)

	newPublishWithAlias := func(topic string, id uint16) *paho.Publish {
		p := newPublish(topic, "x", 1, id)
		p.Properties.TopicAlias = new(uint16(1))
		return p
	}
	c.send(newPublish("queues/a", "x", 1, 1), newPublishWithAlias("events/secret", 2), newPublishWithAlias("", 3),
		newPublishWithAlias("events/open", 4), newPublishWithAlias("", 5))
	for i, code := range []byte{0, 0x87, 0x87, 0, 0} {
		ack := readPacket[*paho.Puback](c)
		assertEqual(t, "PUBACK's id and code", fmt.Sprint(ack.PacketID, ack.ReasonCode), fmt.Sprint(i+1, code))
	}
}

func TestAccessHookChecksEachDelivery(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{checkACL: func(topic string, write bool) bool {
		return write || denySecretTopics(topic, write)
	}})
	publisher := server.connect("publisher")
	for qos := range byte(3) {
		// With a Receive Maximum of 1, a denied delivery that stayed in flight would block the others.
		c := server.connectWith(fmt.Sprint("c", qos), paho.Properties{ReceiveMaximum: new(uint16(1))})
		c.subscribe(qos, "events/+")
		for i, name := range []string{"secret", "secret2", "open", "secret3", "last"} {
			publisher.send(newPublish("events/"+name, name, 2, uint16(10*int(qos)+i+1)))
		}
		switch id := c.expectPublish("events/open", "open").PacketID; qos {
		case 1:
			c.send(&paho.Puback{PacketID: id})
		case 2:
			c.send(&paho.Pubrec{PacketID: id}, &paho.Pubcomp{PacketID: id})
			readPacket[*paho.Pubrel](c)
		}
		c.expectPublish("events/last", "last")
	}
}

func TestDeniedQueueMessageStaysQueued(t *testing.T) {
	aclChecked := make(chan struct{})
	signalACLChecked := sync.OnceFunc(func() { close(aclChecked) })
	server, gateway := startBrokerWithGateway(t, &stubHook{checkACL: func(topic string, write bool) bool {
		if topic == "queues/jobs" && !write {
			signalACLChecked()
			return false
		}
		return true
	}})
	c := server.connect("c")
	c.subscribe(1, "$share/g/queues/jobs")
	assertEqual(t, "PUBACK", c.publish("queues/jobs", "job"), 0)
	testkit.Receive(t, aclChecked)
	c.expectNoOtherPacket()

	payloads := make(chan string, 1)
	requireNoError(t, dialGateway(t, gateway).Subscribe(t.Context(), "$share/g/queues/jobs", func(d mqttkube.Delivery) error {
		payloads <- string(d.Payload)
		return nil
	}))
	assertEqual(t, "the queue message", testkit.Receive(t, payloads), "job")
}

func TestBlockedAccessHookDoesNotBlockOtherClients(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	server, _ := startBrokerWithGateway(t, &stubHook{checkACL: func(topic string, write bool) bool {
		if topic == "events/slow" && !write {
			<-release
		}
		return true
	}})
	server.connect("blocked").subscribe(0, "events/+")
	c := server.connect("c")
	for range 200 {
		assertEqual(t, "PUBACK", c.publish("events/slow", strings.Repeat("x", 1000)), 0)
	}
}

func TestPublishHookModifiesOrRejects(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{onPublish: func(pk packets.Packet) (packets.Packet, error) {
		errorsByPayload := map[string]error{"reject": packets.ErrRejectPacket, "ignore": packets.CodeSuccessIgnore, "code": packets.ErrBanned}
		err := errorsByPayload[string(pk.Payload)]
		pk.Payload = []byte(strings.ToUpper(string(pk.Payload)))
		return pk, err
	}})
	c, subscriber := server.connect("c"), server.connect("subscriber")
	subscriber.subscribe(0, "events/a")
	for _, payload := range []string{"reject", "ignore", "code"} {
		assertEqual(t, "PUBACK for "+payload, c.publish("events/a", payload), 0x87)
	}
	c.publish("events/a", "changed")
	subscriber.expectPublish("events/a", "CHANGED")
}

func TestRefusedClientTakesOverNoSession(t *testing.T) {
	server, gateway := startBrokerWithGateway(t, &stubHook{authenticate: func(client *mqtt.Client) bool {
		return client.Properties.Username == nil
	}})
	owner := server.connect("will-owner")
	owner.subscribe(0, "local/a")
	unauthenticated := server.tryConnect(paho.Connect{ClientID: "will-owner", UsernameFlag: true, Username: "x"})
	assertEqual(t, "mochi's refusal", unauthenticated.connack.ReasonCode, 0x86)
	assertEqual(t, "the gateway's refusal", server.tryConnect(newConnectWithWill("events//x")).connack.ReasonCode, 0x90)
	assertEqual(t, "the gateway's connections", gateway.Stats().Connections, 1)
	// The owner and the inline client remain.
	testkit.WaitUntil(t, "mochi has removed the refused client", func() bool { return server.Clients.Len() == 2 })
	requireNoError(t, server.Publish("local/a", []byte("x"), false, 0))
	owner.expectPublish("local/a", "x")
}

func TestTakeoverKeepsTheSuccessorRegistered(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	for range 200 {
		c := server.tryConnect(paho.Connect{ClientID: "c", CleanStart: true})
		c.subscribe(0, "local/a")
		requireNoError(t, server.Publish("local/a", []byte("x"), false, 0))
		c.expectPublish("local/a", "x")
	}
}

func TestClientDisconnectsBeforeConnack(t *testing.T) {
	server, gateway := startBrokerWithGateway(t, &stubHook{})
	clientEnd, serverEnd := net.Pipe()
	go func() {
		defer clientEnd.Close()
		_, _ = (&paho.Connect{ProtocolName: "MQTT", ProtocolVersion: 5, ClientID: "c"}).WriteTo(clientEnd)
	}()
	if err := server.EstablishConnection("test", serverEnd); err == nil || !strings.Contains(err.Error(), "ack connection packet") {
		t.Fatalf("got %v, expected a failure to write CONNACK", err)
	}
	testkit.WaitUntil(t, "the session ends", func() bool { return gateway.Stats().Connections == 0 })
}

func TestClosingMochiFirstAcknowledgesReceivedPublishes(t *testing.T) {
	t.Parallel()
	broker, gateway := newBroker(), newGateway(t, mqttkube.Options{})
	listener := listeners.NewTCP(listeners.Config{ID: "tcp", Address: "127.0.0.1:0"})
	requireNoError(t, broker.AddHook(&stubHook{}, nil))
	requireNoError(t, broker.AddHook(mochi.NewHook(broker, gateway, mochi.Options{}), nil))
	requireNoError(t, broker.AddListener(listener))
	requireNoError(t, broker.Serve())
	c := testBroker{Server: broker, t: t, address: listener.Address()}.connect("c")
	for id := range uint16(50) {
		c.send(newPublish("store/a", "x", 1, id+1))
	}
	testkit.WaitUntil(t, "mochi has read them", func() bool { return broker.Info.Clone().MessagesReceived == 50 })
	c.send(&paho.Puback{PacketID: 1})
	testkit.WaitUntil(t, "mochi has handled them", func() bool { return broker.Info.Clone().PacketsReceived == 52 })
	requireNoError(t, broker.Close())
	for id := range uint16(50) {
		assertEqual(t, "PUBACK's id", readPacket[*paho.Puback](c).PacketID, id+1)
	}
	assertEqual(t, "DISCONNECT", readPacket[*paho.Disconnect](c).ReasonCode, 0x8B)
	assertEqual(t, "the gateway's connections", gateway.Stats().Connections, 0)
}

func TestInitRejectsInvalidArguments(t *testing.T) {
	broker, gateway := newBroker(), newGateway(t, mqttkube.Options{})
	for expectedText, hook := range map[string]mqtt.Hook{
		"nil":          mochi.NewHook(broker, nil, mochi.Options{}),
		`"a/+/b"`:      mochi.NewHook(broker, gateway, mochi.Options{Local: []string{"a/+/b"}}),
		"whole levels": mochi.NewHook(broker, gateway, mochi.Options{Local: []string{""}}),
		"mqtt.New":     mochi.NewHook(new(mqtt.Server), gateway, mochi.Options{}),
	} {
		if err := broker.AddHook(hook, nil); err == nil || !strings.Contains(err.Error(), expectedText) {
			t.Errorf("got %v, expected an error that contains %s", err, expectedText)
		}
	}
}
