package shimtest

import (
	"slices"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// bridgeConsumerCases check that a subscriber that is slow or fails loses no stored event or queue message.
var bridgeConsumerCases = []testCase{
	{Name: "store/slow-subscriber", Run: func(t *caseRun) { checkSlowStoreSubscriber(t, 0, 10_000) }},
	{Name: "store/slow-subscriber-receive-maximum", Run: func(t *caseRun) { checkSlowStoreSubscriber(t, 2, 1500) }},
	{Name: "store/slow-subscriber-qos0", Run: testStalledStoreSubscriber},
	{Name: "queues/slow-consumer", Run: func(t *caseRun) { checkSlowConsumer(t, 0) }},
	{Name: "queues/slow-consumer-receive-maximum", Run: func(t *caseRun) { checkSlowConsumer(t, 2) }},
	{Name: "queues/competing-consumers", Run: testEachQueueMessageHasOneConsumer},
	{Name: "queues/removed-by-puback", Run: testPubackRemovesQueueMessage},
	{Name: "queues/qos0-publish-needs-puback", Run: testQueueMessageFromQoS0},
	{Name: "queues/redelivered/failure-puback", Run: testRedeliveryAfterFailurePuback},
	{Name: "queues/redelivered/connection-lost", Run: func(t *caseRun) { checkRedeliveryAfterConnectionLoss(t, 0) }},
	{Name: "queues/redelivered/persistent-session", Run: func(t *caseRun) { checkRedeliveryAfterConnectionLoss(t, longExpiry) }},
	{Name: "queues/redelivered/ack-timeout", Run: testRedeliveryAfterAckTimeout},
	{Name: "queues/redelivered/unsubscribe", Run: testRedeliveryAfterUnsubscribe},
}

// checkSlowStoreSubscriber publishes messageCount events, which should exceed the broker's queue for one
// client. One subscriber acknowledges none until another has received all of them.
func checkSlowStoreSubscriber(t *caseRun, receiveMaximum uint16, messageCount int) {
	g := t.startGatewayWith(smallSessionLimit)
	slow, fast := g.connect(connectOptions{receiveMaximum: receiveMaximum}), g.connect(connectOptions{})
	slow.subscribe("store/a", 1)
	fast.subscribe("store/a", 1)
	payloads := makePayloads(1, messageCount)
	for batch := range slices.Chunk(payloads, 500) {
		t.publishNative(topic.Store, "a", batch...)
		fast.expectPayloads("store/a", batch...)
	}
	slow.expectPayloads("store/a", payloads...)
}

func checkSlowConsumer(t *caseRun, receiveMaximum uint16) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{receiveMaximum: receiveMaximum})
	payloads := makePayloads(1, 1500)
	for batch := range slices.Chunk(payloads, 100) {
		t.publishNative(topic.Queues, "orders", batch...)
		c.ping()
	}
	c.expectQueueMessages(payloads...)
}

func testEachQueueMessageHasOneConsumer(t *caseRun) {
	g := t.startGateway()
	a, b := g.connectConsumer(connectOptions{}), g.connectConsumer(connectOptions{})
	for _, payload := range makePayloads(1, 20) {
		t.publishNative(topic.Queues, "orders", payload)
		c, m := receiveFromEither(a, b)
		t.RequireEqual("the next delivery to either consumer", m.Payload, payload)
		c.sendAck(packets.PUBACK, m.ID, 0)
	}
	a.expectNoDelivery()
	b.expectNoDelivery()
}

func testPubackRemovesQueueMessage(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "1", "2", "3")
	c.expectUnacked("1")
	c.expectPayloads("queues/orders", "2")
	c.expectUnacked("3")
	c.ping() // the broker must read the PUBACK before the connection ends
	c.closeSocket()
	g.expectQueued("orders", "1", "3")
}

func testRedeliveryAfterFailurePuback(t *caseRun) {
	c := t.startGateway().connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "rejected")
	c.sendAck(packets.PUBACK, c.expectUnacked("rejected").ID, 0x80)
	c.expectUnacked("rejected")
}

func checkRedeliveryAfterConnectionLoss(t *caseRun, sessionExpiry uint32) {
	g := t.startGateway()
	lost := g.connectConsumer(connectOptions{sessionExpiry: sessionExpiry})
	t.publishNative(topic.Queues, "orders", "leased")
	lost.expectUnacked("leased")
	remaining := g.connectConsumer(connectOptions{})
	lost.closeSocket()
	remaining.expectUnacked("leased")
}

func testRedeliveryAfterAckTimeout(t *caseRun) {
	c := t.startGatewayWith(shortAckTimeout).connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "slow")
	c.expectUnacked("slow")
	c.expectUnacked("slow")
}

func testRedeliveryAfterUnsubscribe(t *caseRun) {
	g := t.startGateway()
	c := g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "leased")
	c.expectUnacked("leased")
	c.unsubscribe("$share/g/queues/orders")
	g.expectQueued("orders", "leased")
}
