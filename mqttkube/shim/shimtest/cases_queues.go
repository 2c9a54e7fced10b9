package shimtest

import (
	"strings"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

var queueCases = []testCase{
	{Name: "queues/acknowledged", Run: testOnlyAcknowledgedAreRemoved},
	{Name: "queues/from-qos0", Run: testQueueMessageFromQoS0},
	{Name: "queues/packet-ids", Run: testIndependentPacketIDs},
	{Name: "queues/share-groups-compete", Run: testShareGroupsCompete},
	{Name: "queues/rejected", Run: testRejectedQueueMessage},
	{Name: "queues/poison-message", Run: testPoisonMessage},
	{Name: "queues/unsubscribe", Run: testUnsubscribeRequeues},
	{Name: "queues/connection-lost", Run: testConsumerConnectionLost},
	{Name: "queues/resumed-consumer", Run: testResumedConsumer},
	{Name: "queues/receive-maximum", Run: testConsumerReceiveMaximum},
	{Name: "queues/prefetch-limit", Run: testPrefetchLimit},
	{Name: "queues/too-large", Run: testQueueMessageTooLarge},
}

// expectQueueMessages receives and acknowledges one message for each of payloads, in any order.
func (c *rawClient) expectQueueMessages(payloads ...string) {
	var got []string
	for range payloads {
		got = append(got, c.receiveMessage().Payload)
	}
	c.t.RequireEqual("the queue messages of "+c.id, sortStrings(got), sortStrings(payloads))
}

func testOnlyAcknowledgedAreRemoved(t *caseRun) {
	g := t.startGateway()
	t.publishNative(topic.Queues, "orders", "1", "2", "3")
	c := g.connectConsumer(connectOptions{})
	c.expectUnacked("1")
	c.expectPayloads("queues/orders", "2")
	third := c.expectUnacked("3")
	// Neither packet acknowledges the third message: one has the wrong type, and one the wrong id.
	c.sendAck(packets.PUBCOMP, third.ID, 0)
	c.sendAck(packets.PUBACK, third.ID+100, 0)
	c.disconnect()
	g.expectQueued("orders", "1", "3")
}

func testQueueMessageFromQoS0(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{})
	c.publishMessage(message{Topic: "queues/orders", Payload: "x"})
	t.RequireEqual("the QoS of a queue message", c.expectUnacked("x").QoS, 1)
	c.closeSocket()
	g.expectQueued("orders", "x")
}

// testIndependentPacketIDs checks that a client's packet with the id of an in-flight delivery does not acknowledge it.
func testIndependentPacketIDs(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "leased")
	m := c.expectUnacked("leased")
	c.publishMessage(message{Topic: "events/a", QoS: 1, ID: m.ID})
	c.publishMessage(message{Topic: "events/a", QoS: 2, ID: m.ID})
	c.lastPacketID = m.ID - 1
	c.subscribe("events/b", 1)
	c.disconnect()
	g.expectQueued("orders", "leased")
}

// checkCompetingConsumers publishes messageCount queue messages, and checks that each goes to
// exactly one of a and b. Both must have a Receive Maximum of 1.
func checkCompetingConsumers(t *caseRun, a, b *rawClient, messageCount int) {
	t.publishNative(topic.Queues, "orders", makePayloads(1, messageCount)...)
	// While one consumer has an unacknowledged message, the other must get the next one.
	first, second := a.receiveUnacked(), b.receiveUnacked()
	a.sendAck(packets.PUBACK, first.ID, 0)
	b.sendAck(packets.PUBACK, second.ID, 0)
	acked := []string{first.Payload, second.Payload}
	for len(acked) < messageCount {
		c, m := receiveFromEither(a, b)
		c.sendAck(packets.PUBACK, m.ID, 0)
		acked = append(acked, m.Payload)
	}
	t.RequireEqual("the acknowledged messages", sortStrings(acked), sortStrings(makePayloads(1, messageCount)))
	a.disconnect()
	b.disconnect()
	t.RequireEqual("the duplicate deliveries", append(a.buffered, b.buffered...), nil)
}

func testShareGroupsCompete(t *caseRun) {
	g := t.startGateway()
	other := g.connect(connectOptions{receiveMaximum: 1})
	other.subscribe("$share/another-group/queues/orders", 1)
	checkCompetingConsumers(t, g.connectConsumer(connectOptions{receiveMaximum: 1}), other, 40)
	g.expectQueued("orders")
}

func testRejectedQueueMessage(t *caseRun) {
	g := t.startGateway()
	a, b := g.connectConsumer(connectOptions{}), g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "rejected")
	first, m := receiveFromEither(a, b)
	first.sendAck(packets.PUBACK, m.ID, 0x80)
	second, m := receiveFromEither(a, b)
	t.Require(second != first && m.Payload == "rejected",
		"%s rejected the message and %s then got %v, expected it on the other consumer", first.id, second.id, m)
	second.sendAck(packets.PUBACK, m.ID, 0x10) // any code below 0x80 means success
	a.disconnect()
	b.disconnect()
	g.expectQueued("orders")
}

func testPoisonMessage(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{receiveMaximum: 1})
	t.publishNative(topic.Queues, "orders", "poison", "1", "2")
	var acked []string
	for rejectCount := 0; rejectCount < 3 || len(acked) < 2; {
		if m := c.receiveUnacked(); m.Payload == "poison" {
			c.sendAck(packets.PUBACK, m.ID, 0x99)
			rejectCount++
		} else {
			c.sendAck(packets.PUBACK, m.ID, 0)
			acked = append(acked, m.Payload)
		}
	}
	t.RequireEqual("the acknowledged messages", acked, []string{"1", "2"})
	c.disconnect()
	g.expectQueued("orders", "poison")
}

func testUnsubscribeRequeues(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "leased")
	m := c.expectUnacked("leased")
	c.unsubscribe("$share/g/queues/orders")
	other := g.connectConsumer(connectOptions{})
	other.expectUnacked("leased")
	c.sendAck(packets.PUBACK, m.ID, 0) // the lease has ended, so this must have no effect
	c.expectNoDelivery()
	other.closeSocket()
	g.expectQueued("orders", "leased")
}

func testConsumerConnectionLost(t *caseRun) {
	g := t.startGateway()
	lost := g.connectConsumer(connectOptions{sessionExpiry: longExpiry})
	t.publishNative(topic.Queues, "orders", makePayloads(1, 3)...)
	for _, payload := range makePayloads(1, 3) {
		lost.expectUnacked(payload)
	}
	remaining := g.connectConsumer(connectOptions{sessionExpiry: longExpiry})
	lost.closeSocket()
	t.publishNative(topic.Queues, "orders", makePayloads(4, 13)...)
	remaining.expectQueueMessages(makePayloads(1, 13)...)
	remaining.disconnect()
	g.expectQueued("orders")
}

func testResumedConsumer(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "consumer", sessionExpiry: longExpiry}
	c := g.connectConsumer(options)
	t.publishNative(topic.Queues, "orders", "leased")
	c.expectUnacked("leased")
	c.closeSocket()
	c = g.resumeSession(options)
	c.expectQueueMessages("leased")
	t.publishNative(topic.Queues, "orders", "later")
	c.expectQueueMessages("later")
	c.disconnect()
	g.expectQueued("orders")
}

func testConsumerReceiveMaximum(t *caseRun) {
	g := t.startGateway()
	t.publishNative(topic.Queues, "orders", makePayloads(1, 10)...)
	limited := g.connectConsumer(connectOptions{receiveMaximum: 2})
	limited.expectUnacked("1")
	limited.expectUnacked("2")
	g.connectConsumer(connectOptions{}).expectQueueMessages(makePayloads(3, 10)...)
	limited.expectNoDelivery()
}

// testPrefetchLimit checks that a consumer that never acknowledges leases at most half of 400 messages.
func testPrefetchLimit(t *caseRun) {
	const messageCount = 400
	g := t.startGateway()
	t.publishNative(topic.Queues, "orders", makePayloads(1, messageCount)...)
	g.connectConsumer(connectOptions{}).expectUnacked("1")
	active := g.connectConsumer(connectOptions{})
	for range messageCount / 2 {
		active.receiveMessage()
	}
}

func testQueueMessageTooLarge(t *caseRun) {
	g := t.startGateway()
	large := strings.Repeat("x", 1000)
	limited := g.connectConsumer(connectOptions{maxPacketSize: 200, receiveMaximum: 1})
	t.publishNative(topic.Queues, "orders", large, "1", "2")
	limited.expectQueueMessages("1", "2")
	unlimited := g.connectConsumer(connectOptions{})
	unlimited.expectQueueMessages(large)
	limited.disconnect()
	unlimited.disconnect()
	g.expectQueued("orders")
}
