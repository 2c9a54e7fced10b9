package shimtest

import (
	"slices"
	"strings"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

func (t *caseRun) expectCode(description string, got ackResult, expected reasonCode) {
	t.Require(got.code == expected, "%s is %v %q, expected %v", description, got.code, got.reason, expected)
}

// expectRefusal is like expectCode, and also expects a Reason String that does not reveal the bus's error.
func (t *caseRun) expectRefusal(description string, got ackResult, expected reasonCode) {
	t.expectCode(description, got, expected)
	t.Require(got.reason != "", "%s has no Reason String", description)
	t.Require(!strings.Contains(got.reason, errInjected.Error()), "the Reason String %q contains the bus's error", got.reason)
}

// expectFilterRefused expects a SUBACK with the code expected in MQTT 5, and 0x80 in MQTT 3.1.1.
func (t *caseRun) expectFilterRefused(c client, v version, filter string, qos byte, expected reasonCode) {
	t.SetStep("%.60q", filter)
	if got := c.trySubscribe(filter, qos); v == v5 {
		t.expectRefusal("SUBACK", got, expected)
	} else {
		t.expectCode("SUBACK", got, 0x80)
	}
}

// expectPublishRefused publishes m at each QoS from a new client, and checks that nothing reaches
// the bus. MQTT 5 gets the code expected, and MQTT 3.1.1 a closed connection. The client's id
// replaces "{own}" in m.ResponseTopic.
func (g *testGateway) expectPublishRefused(v version, m message, expected reasonCode) {
	t := g.t
	sentBefore := g.backend.sentCount.Load()
	c := g.connectPaho(v)
	m.ResponseTopic = strings.Replace(m.ResponseTopic, "{own}", c.id, 1)
	for qos := range byte(3) {
		t.SetStep("%.60q at QoS %d", m.Topic, qos)
		m.QoS = qos
		switch got := c.tryPublish(m); {
		case qos == 0:
			c.subscribe(c.replyTopic(), 0) // the connection is still open
		case v == v5:
			t.expectRefusal("the acknowledgement", got, expected)
		default:
			t.expectCode("the acknowledgement", got, connectionClosed)
			c = g.connectPaho(v)
		}
	}
	t.Require(g.backend.sentCount.Load() == sentBefore, "a refused message reached the bus")
}

// expectRetained subscribes a new client to filter, which must match home/last/state, and
// expects exactly the retained messages in expected, each written as "topic payload".
func (g *testGateway) expectRetained(v version, filter string, expected ...string) {
	c := g.connectPaho(v)
	c.subscribe(filter, 1)
	c.expectInAnyOrder(expected...)
	c.publish("home/last/state", sentinel)
	m := c.receiveMessage()
	g.t.Require(m.Payload == sentinel, "got %v, expected no more retained messages", m)
}

// expectQueued waits until the gateway has no consumer, and expects the queue to hold exactly payloads.
func (g *testGateway) expectQueued(channel string, payloads ...string) {
	t := g.t
	t.WaitUntil("the gateway has closed its consumer", func() bool { return g.backend.consumerCount.Load() == 0 })
	t.publishNative(topic.Queues, channel, sentinel)
	native := t.subscribeNative(topic.Queues, channel)
	expected := append(slices.Clone(payloads), sentinel)
	var got []string
	for len(got) < len(expected) || !slices.Contains(got, sentinel) {
		got = append(got, string(native.receiveMessage().Payload))
	}
	t.RequireEqual("the messages left in the queue", sortStrings(got), sortStrings(expected))
}
