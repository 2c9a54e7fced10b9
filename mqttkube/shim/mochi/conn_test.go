package mochi_test

import (
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/shim/mochi"
)

func TestClientThatWritesBeforeItReadsIsStillRead(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	c, subscriber := server.connect("c"), server.connect("subscriber")
	c.subscribe(0, "events/large")
	subscriber.subscribe(0, "events/last")
	large := strings.Repeat("x", 1<<20)
	for range 40 { // more than the socket buffers, and less than the session's memory limit
		c.send(newPublish("events/large", large, 0, 0))
	}
	c.send(newPublish("events/last", "through", 0, 0))
	subscriber.expectPublish("events/last", "through")
}

func TestProtocolErrorPublishesALocalWill(t *testing.T) {
	server, _ := startBrokerWithGateway(t, &stubHook{})
	subscriber := server.connect("subscriber")
	subscriber.subscribe(0, "local/will")
	unknownAlias := newPublish("", "x", 0, 0)
	unknownAlias.Properties.TopicAlias = new(uint16(1))
	server.tryConnect(newConnectWithWill("local/will")).send(unknownAlias)
	subscriber.expectPublish("local/will", "gone")
}

// The broker's hooks see the topic name, and several names map to one channel, so a rule for a channel belongs in Authorize.
func TestAuthorizeAppliesToEveryTopicOfAChannel(t *testing.T) {
	broker := newBroker()
	gateway := newGateway(t, mqttkube.Options{Authorize: func(a mqttkube.Access) bool { return a.Channel != "door.open" }})
	stub := &stubHook{checkACL: func(topic string, _ bool) bool { return topic != "events/lamp/on" }}
	c := startBroker(t, broker, stub, mochi.NewHook(broker, gateway, mochi.Options{})).connect("c")
	for topic, code := range map[string]byte{
		"events/door/open": 0x87, "events/door.open": 0x87, "door/open": 0x87,
		"events/lamp/on": 0x87, "events/lamp.on": 0, "lamp/on": 0,
	} {
		assertEqual(t, "PUBACK for "+topic, c.publish(topic, "x"), code)
	}
}
