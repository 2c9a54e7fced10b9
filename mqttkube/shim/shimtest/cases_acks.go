package shimtest

import (
	"slices"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var ackCases = slices.Concat(
	makeVersionCases("acks/after-bus-accepts", testAckAfterBus),
	makeVersionCases("acks/order", testPublishOrder),
	makeVersionCases("acks/no-stale-ack", testNoStaleAck),
	makeVersionCases("qos2/exactly-once", testQoS2ExactlyOnce),
	makeVersionCases("qos2/truncated-publish", testQoS2TruncatedPublish),
	makeVersionCases("qos2/resumed-delivery", testQoS2ResumedDelivery),
	[]testCase{
		{Name: "acks/refusal-in-order", Run: testRefusalInOrder},
		{Name: "acks/none-after-refusal", Run: testNoAckAfterRefusal},
		{Name: "qos2/refused", Run: testQoS2Refused},
		{Name: "qos2/duplicate-of-failed-publish", Run: testQoS2DuplicateOfFailedPublish},
		{Name: "qos2/rejected-delivery", Run: testQoS2RejectedDelivery},
		{Name: "flow/resume-larger-window", Run: testResumeWithLargerWindow},
		{Name: "flow/resume-smaller-window", Run: testResumeWithSmallerWindow},
		{Name: "flow/server-receive-maximum", Run: testServerReceiveMaximum},
		{Name: "flow/v311-backpressure", Run: testV311Backpressure},
	},
)

// testAckAfterBus checks that a publish is not acknowledged before the bus has accepted it.
func testAckAfterBus(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connect(connectOptions{version: v})
	for _, name := range []string{"store/a", "queues/a"} {
		for qos, packetType := range map[byte]byte{1: packets.PUBACK, 2: packets.PUBREC} {
			t.SetStep("%s at QoS %d", name, qos)
			unblock := g.blockPublishes()
			id := c.newPacketID()
			c.sendMessage(message{Topic: name, Payload: "x", QoS: qos, ID: id})
			g.waitForBlockedPublish()
			c.ping()
			unblock()
			c.expectAck(packetType, id, 0)
		}
	}
}

func testPublishOrder(t *caseRun, v version) {
	g := t.startGateway()
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		options := connectOptions{version: v}
		if route.pattern == topic.Queues {
			options.version = v5 // only MQTT 5 can consume a queue
		}
		subscriber := g.connect(options)
		subscriber.subscribe(route.filter, 1)
		publisher := g.connect(connectOptions{version: v})
		payloads := makePayloads(1, 600)
		var mixedQoS []packets.Packet
		for i, payload := range payloads[:100] {
			mixedQoS = append(mixedQoS, message{Topic: route.topic, Payload: payload, QoS: byte(i % 2), ID: uint16(i)}.toPacket())
		}
		publisher.sendPackets(mixedQoS...)
		for id := uint16(1); id < 100; id += 2 {
			publisher.expectAck(packets.PUBACK, id, 0)
		}
		publisher.publishPipelined(route.topic, payloads[100:]...)
		subscriber.expectPayloads(route.topic, payloads...)
	}
}

func testRefusalInOrder(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{})
	unblock := g.blockPublishes()
	names := []string{"store/a", "events/a", "events/denied", "$SYS/x", "events/+", "queues/a", c.replyTopic()}
	for i, name := range names {
		c.sendMessage(message{Topic: name, Payload: "x", QoS: 1, ID: uint16(i + 1)})
	}
	g.waitForBlockedPublish()
	c.ping()
	unblock()
	for i, expected := range []reasonCode{0, 0, 0x87, 0x87, 0x90, 0, 0} {
		c.expectAck(packets.PUBACK, uint16(i+1), expected)
	}
}

func testNoAckAfterRefusal(t *caseRun) {
	c := t.startGateway().connect(connectOptions{version: v311})
	c.sendPackets(
		message{Topic: "store/a", Payload: "x", QoS: 1, ID: 1}.toPacket(),
		message{Topic: "events/denied", Payload: "x", QoS: 1, ID: 2}.toPacket(),
		message{Topic: "events/a", Payload: "x", QoS: 1, ID: 3}.toPacket(),
	)
	c.expectAck(packets.PUBACK, 1, 0)
	c.expectClosed()
}

// testNoStaleAck checks that a new connection gets no PUBACK for a publish of the previous connection.
func testNoStaleAck(t *caseRun, v version) {
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	native := t.subscribeNative(topic.Store, "a")
	c := g.connect(options)
	unblock := g.blockPublishes()
	c.sendMessage(message{Topic: "store/a", Payload: "old", QoS: 1, ID: 7})
	g.waitForBlockedPublish()
	c.closeSocket()
	c = g.resumeSession(options)
	unblock()
	c.publishMessage(message{Topic: "store/a", Payload: "new", QoS: 1, ID: 8})
	native.expectPayloads("old", "new")
}

func testQoS2ExactlyOnce(t *caseRun, v version) {
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	native := t.subscribeNative(topic.Queues, "a")
	c := g.connect(options)
	m := message{Topic: "queues/a", Payload: "once", QoS: 2, ID: 7}
	for range 2 {
		c.sendMessage(m)
		c.expectAck(packets.PUBREC, 7, 0)
		m.Dup = true
	}
	c.closeSocket()
	c = g.resumeSession(options)
	c.publishMessage(m)
	c.publishMessage(message{Topic: "queues/a", Payload: "reused id", QoS: 2, ID: 7})
	native.expectPayloads("once", "reused id")

	c.sendAck(packets.PUBREL, 99, 0)
	c.expectAck(packets.PUBCOMP, 99, v.selectCode(0x92, 0))
}

func testQoS2TruncatedPublish(t *caseRun, v version) {
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	native := t.subscribeNative(topic.Store, "a")
	c := g.connect(options)
	m := message{Topic: "store/a", Payload: "whole", QoS: 2, ID: 7}
	wire := c.encodePacket(m.toPacket())
	c.writeBytes(wire[:len(wire)-1])
	c.closeSocket()
	c = g.resumeSession(options)
	m.Dup = true
	c.publishMessage(m)
	c.publish("store/a", sentinel)
	native.expectPayloads("whole", sentinel)
}

func testQoS2Refused(t *caseRun) {
	native := t.subscribeNative(topic.Events, "a")
	c := t.startGateway().connect(connectOptions{})
	t.expectCode("PUBREC", c.tryPublish(message{Topic: "events/denied", QoS: 2, ID: 7}), 0x87)
	c.publishMessage(message{Topic: "events/a", Payload: "same id", QoS: 2, ID: 7})
	native.expectPayloads("same id")
}

// testQoS2DuplicateOfFailedPublish resends a publish while the original is blocked, and then fails
// the original. The duplicate must not be acknowledged as received.
func testQoS2DuplicateOfFailedPublish(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	unblock := g.blockPublishes()
	m := message{Topic: "store/a", Payload: "x", QoS: 2, ID: 7}
	c.sendMessage(m)
	g.waitForBlockedPublish()
	c.closeSocket()
	c = g.resumeSession(options)
	m.Dup = true
	c.sendMessage(m)
	g.backend.failCalls.Store(true)
	unblock()
	c.expectAck(packets.PUBREC, 7, 0x80)
}

func testQoS2ResumedDelivery(t *caseRun, v version) {
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	c, publisher := g.connect(options), g.connect(connectOptions{})
	c.subscribe("events/a", 2)
	publisher.publishMessage(message{Topic: "events/a", Payload: "1", QoS: 2})
	publisher.publishMessage(message{Topic: "events/a", Payload: "2", QoS: 2})
	received, unacked := c.expectUnacked("1"), c.expectUnacked("2")
	c.sendAck(packets.PUBREC, received.ID, 0)
	c.expectAck(packets.PUBREL, received.ID, 0)
	c.closeSocket()

	c = g.resumeSession(options)
	c.expectAck(packets.PUBREL, received.ID, 0)
	c.sendAck(packets.PUBCOMP, received.ID, 0)
	unacked.Dup = true
	t.RequireEqual("the retransmitted delivery", c.receiveMessage(), unacked)
	c.disconnect()

	c = g.resumeSession(options)
	publisher.publish("events/a", sentinel)
	c.expectPayloads("events/a", sentinel)
	c.ping()
}

func testQoS2RejectedDelivery(t *caseRun) {
	c := t.startGateway().connect(connectOptions{receiveMaximum: 1})
	c.subscribe("events/a", 2)
	c.publishMessage(message{Topic: "events/a", Payload: "rejected", QoS: 2})
	c.sendAck(packets.PUBREC, c.expectUnacked("rejected").ID, 0x80)
	c.publish("events/a", "next") // fails if the host sends a PUBREL before this PUBACK
	c.expectPayloads("events/a", "next")
}

func testResumeWithLargerWindow(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry, receiveMaximum: 1}
	c, observer := g.connect(options), g.connect(connectOptions{})
	c.subscribe("events/a", 1)
	observer.subscribe("events/a", 0)
	t.publishNative(topic.Events, "a", makePayloads(1, 12)...)
	observer.expectPayloads("events/a", makePayloads(1, 12)...)
	first := c.expectUnacked("1")
	c.expectNoDelivery()
	c.closeSocket()

	options.receiveMaximum = 4
	c = g.resumeSession(options)
	for window := range slices.Chunk(makePayloads(1, 12), 4) {
		var inFlight []message
		for _, payload := range window {
			m := c.expectUnacked(payload)
			t.Require(m.Dup == (payload == "1") && (!m.Dup || m.ID == first.ID),
				"%v has packet id %d and DUP %t, expected DUP only for the resent packet id %d", m, m.ID, m.Dup, first.ID)
			inFlight = append(inFlight, m)
		}
		c.expectNoDelivery()
		for _, m := range inFlight {
			c.sendAck(packets.PUBACK, m.ID, 0)
		}
	}
}

func testResumeWithSmallerWindow(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry, receiveMaximum: 4}
	c := g.connect(options)
	c.subscribe("store/a", 1)
	t.publishNative(topic.Store, "a", makePayloads(1, 6)...)
	for _, payload := range makePayloads(1, 4) {
		c.expectUnacked(payload)
	}
	c.closeSocket()
	options.receiveMaximum = 1
	c = g.resumeSession(options)
	for _, payload := range makePayloads(1, 6) {
		m := c.expectUnacked(payload)
		c.expectNoDelivery()
		c.sendAck(packets.PUBACK, m.ID, 0)
	}
}

func testServerReceiveMaximum(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{ReceiveMaximum: 2}})
	c := g.connect(connectOptions{})
	t.RequireEqual("Receive Maximum", c.connack.Properties.ReceiveMaximum, new(uint16(2)))
	g.blockPublishes()
	publish := func() { c.sendMessage(message{Topic: "store/a", Payload: "x", QoS: 1, ID: c.newPacketID()}) }
	publish()
	publish()
	c.ping()
	publish()
	c.expectDisconnect(0x93)
}

// testV311Backpressure checks that an MQTT 3.1.1 client, which cannot know the Receive Maximum, may exceed it.
func testV311Backpressure(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{ReceiveMaximum: 2}})
	native := t.subscribeNative(topic.Store, "a")
	g.connect(connectOptions{version: v311}).publishPipelined("store/a", makePayloads(1, 30)...)
	native.expectPayloads(makePayloads(1, 30)...)
}
