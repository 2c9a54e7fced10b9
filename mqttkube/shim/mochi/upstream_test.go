package mochi_test

import (
	"fmt"
	"testing"

	paho "github.com/eclipse/paho.golang/packets"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

// These tests run mochi without the hook. They pin the undocumented behaviour that
// the hook relies on or works around, so that a release which changes it is detected.

func startUpstreamBroker(t *testing.T, hooks ...mqtt.Hook) testBroker {
	t.Parallel()
	return startBroker(t, newBroker(), hooks...)
}

func newRejectingHook(err error) *stubHook {
	return &stubHook{onPublish: func(pk packets.Packet) (packets.Packet, error) {
		if string(pk.Payload) == "refused" {
			return pk, err
		}
		return pk, nil
	}}
}

func TestUpstreamRejectedFilterIsNotSubscribedDespiteSubackCode(t *testing.T) {
	server := startUpstreamBroker(t, &stubHook{onSubscribed: func(codes []byte) { codes[0] = 1 }})
	assertEqual(t, "SUBACK", server.connect("c").subscribe(1, "", ""), []byte{1, 0x8F})
	assertEqual(t, "mochi's subscriptions", server.Info.Clone().Subscriptions, 0)
}

func TestUpstreamOneAccessHookOverridesAnother(t *testing.T) {
	server := startUpstreamBroker(t, &stubHook{checkACL: denySecretTopics}, &stubHook{})
	assertEqual(t, "SUBACK", server.connect("c").subscribe(1, "secret"), []byte{1})
}

func TestUpstreamErrorFromOnPublish(t *testing.T) {
	server := startUpstreamBroker(t, newRejectingHook(packets.ErrQuotaExceeded))
	c, subscriber := server.connect("c"), server.connect("subscriber")
	subscriber.subscribe(0, "#")
	assertEqual(t, "the code at QoS 1", c.publish("one", "refused"), 0x97)
	c.send(newPublish("two", "refused", 2, 1))
	readPacket[*paho.Puback](c) // instead of PUBREC
	c.send(newPublish("zero", "refused", 0, 0))
	subscriber.expectPublish("zero", "refused")

	_, err := server.dial().socket.Write([]byte("\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01o" + "\x32\x0e\x00\x03old\x00\x01refused"))
	requireNoError(t, err)
	subscriber.expectPublish("old", "refused")
}

func TestUpstreamWrappedCodePanics(t *testing.T) {
	server := startUpstreamBroker(t, newRejectingHook(fmt.Errorf("wrapped: %w", packets.ErrQuotaExceeded)))
	mochiClient := server.NewClient(nil, "test", "c", true)
	mochiClient.Properties.ProtocolVersion = 5
	defer func() { assertEqual(t, "whether it panics", recover() != nil, true) }()
	_ = server.InjectPacket(mochiClient, packets.Packet{
		FixedHeader: packets.FixedHeader{Type: packets.Publish, Qos: 1}, PacketID: 1, TopicName: "a", Payload: []byte("refused"),
	})
}

func TestUpstreamRejectSendsNothing(t *testing.T) {
	c := startUpstreamBroker(t, newRejectingHook(packets.ErrRejectPacket)).connect("c")
	c.send(newPublish("a", "refused", 1, 1))
	c.expectNoOtherPacket()
}

func TestUpstreamIgnoreAcknowledgesAndDoesNotRoute(t *testing.T) {
	c := startUpstreamBroker(t, newRejectingHook(packets.CodeSuccessIgnore)).connect("c")
	c.subscribe(0, "a")
	assertEqual(t, "whether PUBACK is a success", c.publish("a", "refused") < 0x80, true)
	c.send(newPublish("a", "sentinel", 0, 0))
	c.expectPublish("a", "sentinel")
}

func TestUpstreamPubackWithPacketIDZeroIsIgnored(t *testing.T) {
	c := startUpstreamBroker(t, &stubHook{}).connect("c")
	c.send(&paho.Puback{})
	c.expectNoOtherPacket()
}

func TestUpstreamDirectionsShareOneInflightTable(t *testing.T) {
	stub := &stubHook{events: make(chan string, 1)}
	server := startUpstreamBroker(t, stub)
	c := server.connect("c")
	c.subscribe(1, "a")
	requireNoError(t, server.Publish("a", []byte("held"), false, 1))
	c.send(newPublish("b", "x", 1, c.expectPublish("a", "held").PacketID))
	readPacket[*paho.Puback](c)
	assertEqual(t, "the event, though the client acknowledged nothing", testkit.Receive(t, stub.events), "OnQosComplete")
	assertEqual(t, "the in-flight count", server.Info.Clone().Inflight, 0)
}

func TestUpstreamSmallReceiveMaximumStalls(t *testing.T) {
	server := startUpstreamBroker(t, &stubHook{})
	c := server.connectWith("c", paho.Properties{ReceiveMaximum: new(uint16(1))})
	c.subscribe(1, "a")
	c.expectNoOtherPacket()
	for range 3 {
		requireNoError(t, server.Publish("a", []byte("x"), false, 1))
	}
	for range 2 {
		c.send(&paho.Puback{PacketID: c.expectPublish("a", "x").PacketID})
	}
	c.expectNoOtherPacket()
	c.expectNoOtherPacket() // the third message has still not been delivered
}

func TestUpstreamFullWriteQueueDropsQoS1(t *testing.T) {
	t.Parallel()
	broker := newBroker()
	release := make(chan struct{})
	defer close(release)
	broker.Options.Capabilities.MaximumClientWritesPending = 1
	server := startBroker(t, broker, &stubHook{onEncode: func(pk packets.Packet) {
		if pk.FixedHeader.Type == packets.Publish {
			<-release
		}
	}})
	c := server.connect("c")
	c.subscribe(1, "a")
	c.expectNoOtherPacket()
	for range 3 {
		requireNoError(t, server.Publish("a", []byte("x"), false, 1))
	}
	assertEqual(t, "whether a message was dropped", server.Info.Clone().MessagesDropped > 0, true)
}

func TestUpstreamWillSkipsTheHooks(t *testing.T) {
	server := startUpstreamBroker(t, &stubHook{
		checkACL:  func(_ string, write bool) bool { return !write },
		onPublish: func(pk packets.Packet) (packets.Packet, error) { return pk, packets.ErrRejectPacket },
	})
	subscriber := server.connect("subscriber")
	subscriber.subscribe(0, "a")
	server.tryConnect(newConnectWithWill("a")).socket.Close()
	subscriber.expectPublish("a", "gone")
}

func TestUpstreamAccessCheckSeesNoTopicForAnAlias(t *testing.T) {
	checkedTopics := make(chan string, 2)
	c := startUpstreamBroker(t, &stubHook{checkACL: func(topic string, _ bool) bool { checkedTopics <- topic; return true }}).connect("c")
	for _, topic := range []string{"a", ""} {
		c.send(&paho.Publish{Topic: topic, Properties: &paho.Properties{TopicAlias: new(uint16(1))}})
		assertEqual(t, "the topic that the hook sees", testkit.Receive(t, checkedTopics), topic)
	}
}

func TestUpstreamReplacedAndExpiredSessions(t *testing.T) {
	stub := &stubHook{events: make(chan string, 3)}
	server := startUpstreamBroker(t, stub)
	shortExpiry := paho.Properties{SessionExpiryInterval: new(uint32(1))}
	server.connectWith("c", shortExpiry).subscribe(0, "a")
	successor := server.connectWith("c", shortExpiry)
	assertEqual(t, "the event for the replaced connection", testkit.Receive(t, stub.events), "OnDisconnect")
	successor.socket.Close()
	nextEvents := []string{testkit.Receive(t, stub.events), testkit.Receive(t, stub.events)}
	assertEqual(t, "the next events", nextEvents, []string{"OnDisconnect", "OnClientExpired"})
	assertEqual(t, "the subscriptions left in the tree", len(server.Topics.Subscribers("a").Subscriptions), 1)
}

// No hook runs before mochi decodes a packet, so docs/mochi.md can only warn of this.
func TestUpstreamSubscribeWithoutOptionsPanics(t *testing.T) {
	defer func() { assertEqual(t, "whether it panics", recover() != nil, true) }()
	_ = (&packets.Packet{ProtocolVersion: 5}).SubscribeDecode([]byte("\x00\x01\x00\x00\x01a"))
}
