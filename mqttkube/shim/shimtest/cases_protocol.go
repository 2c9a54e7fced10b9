package shimtest

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

var protocolCases = slices.Concat(
	makeVersionCases("protocol/malformed", testMalformedPackets),
	makeVersionCases("protocol/fragmented", testFragmentedPackets),
	[]testCase{
		{Name: "protocol/before-connect", Run: testPacketBeforeConnect},
		{Name: "protocol/too-large", Run: testPacketTooLarge},
		{Name: "protocol/client-packet-size", Run: testClientPacketSize},
		{Name: "protocol/no-problem-info", Run: testNoProblemInfo},
		{Name: "protocol/no-local-share", Run: testNoLocalOnSharedSubscription},
		{Name: "aliases/set-and-used", Run: testTopicAliases},
		{Name: "aliases/invalid", Run: testInvalidTopicAliases},
	},
)

func testMalformedPackets(t *caseRun, v version) {
	g := t.startGateway()
	otherClient := g.connect(connectOptions{})
	otherClient.subscribe("#", 1)
	secondConnect, err := v.encodePacket(connectOptions{clientID: "again"}.toPacket())
	t.RequireNoError("encoding CONNECT", err)
	for name, wire := range map[string]string{
		"the reserved type 0":      "\x00\x00",
		"a length of five bytes":   "\x30\xff\xff\xff\xff\x7f",
		"QoS 3":                    "\x36\x06\x00\x01a\x00\x01\x00",
		"DUP at QoS 0":             "\x38\x04\x00\x01a\x00",
		"packet id 0":              "\x32\x06\x00\x01a\x00\x00\x00",
		"a truncated topic":        "\x30\x04\x00\x09a\x00",
		"SUBSCRIBE with bad flags": "\x80\x07\x00\x01\x00\x00\x01a\x00",
		"SUBSCRIBE with no filter": "\x82\x02\x00\x01",
		"PUBREL with bad flags":    "\x60\x02\x00\x01",
		"a PUBACK of one byte":     "\x40\x01\x00",
		"PINGRESP from a client":   "\xd0\x00",
		"a second CONNECT":         string(secondConnect),
	} {
		t.SetStep("%s", name)
		c := g.connect(connectOptions{version: v, will: &message{Topic: "wills", Payload: name}})
		c.writeBytes([]byte(wire))
		c.expectDisconnectOrClose(0x81, 0x82)
		otherClient.expectPayloads("wills", name)
	}
}

func testFragmentedPackets(t *caseRun, v version) {
	c := t.startGateway().dialRaw(v)
	wire := slices.Concat(
		c.encodePacket(connectOptions{clientID: "device"}.toPacket()),
		c.encodePacket(&packets.Subscribe{PacketID: 1, Subscriptions: []packets.SubOptions{{Topic: "a"}}}),
		c.encodePacket(message{Topic: "a", Payload: strings.Repeat("x", 200)}.toPacket()),
	)
	for fragment := range slices.Chunk(wire, 1) {
		c.writeBytes(fragment)
	}
	c.expectPacket[*packets.Connack]()
	c.expectPacket[*packets.Suback]()
	c.expectPayloads("a", strings.Repeat("x", 200))
}

func testPacketBeforeConnect(t *caseRun) {
	g := t.startGateway()
	for _, wire := range []string{"\x30\x04\x00\x01a\x00", "\xc0\x00", "GET / HTTP/1.1\r\n\r\n"} {
		t.SetStep("%q", wire)
		c := g.dialRaw(v311)
		c.writeBytes([]byte(wire))
		c.expectClosed()
	}
	t.Require(g.backend.sentCount.Load() == 0, "a publish before CONNECT reached the bus")

	t.SetStep("MQTT 3.1")
	c := g.dialRaw(v311)
	c.writeBytes([]byte("\x10\x0f\x00\x06MQIsdp\x03\x02\x00\x00\x00\x01c"))
	t.RequireEqual("the CONNACK code", c.expectPacket[*packets.Connack]().ReasonCode, 1)
	c.expectClosed()
}

func testPacketTooLarge(t *caseRun) {
	g := t.startGateway()
	c, otherClient := g.connect(connectOptions{}), g.connect(connectOptions{})
	limit := derefOrZero(c.connack.Properties.MaximumPacketSize)
	t.Require(limit >= 1<<20 && limit <= 16<<20, "the Maximum Packet Size is %d, expected 1 to 16 MiB", limit)
	// Only the fixed header is sent: the host must refuse the packet without waiting for its body.
	c.writeBytes(binary.AppendUvarint([]byte{0x30}, uint64(limit)))
	c.expectDisconnectOrClose(0x95)
	otherClient.publish("events/a", "still connected")
}

func testClientPacketSize(t *caseRun) {
	const limit = 100
	c := t.startGateway().connect(connectOptions{maxPacketSize: limit, receiveMaximum: 1})
	for _, route := range fanOutRoutes {
		c.subscribe(route.filter, 1)
		largestPayload := strings.Repeat("x", limit-len(c.encodePacket(message{Topic: route.topic, QoS: 1, ID: 1}.toPacket())))
		t.publishNative(route.pattern, "p", largestPayload+"x", largestPayload)
		c.expectPayloads(route.topic, largestPayload)
	}
	limited := t.startGateway().connect(connectOptions{maxPacketSize: 40})
	t.expectCode("a PUBACK too small for a Reason String", limited.tryPublish(message{Topic: "denied", QoS: 1}), 0x87)
	t.expectCode("a SUBACK too small for a Reason String", limited.trySubscribe("denied", 1), 0x87)
}

func testNoProblemInfo(t *caseRun) {
	c := t.startGateway().dialRaw(v5)
	connect := connectOptions{clientID: "device"}.toPacket()
	connect.Properties.RequestProblemInfo = new(byte(0))
	t.expectCode("CONNACK", c.tryConnect(connect), 0)
	for _, got := range []ackResult{c.tryPublish(message{Topic: "denied", QoS: 1}), c.trySubscribe("denied", 1)} {
		t.Require(got == ackResult{code: 0x87}, "got %v %q, expected 0x87 with no Reason String", got.code, got.reason)
	}
}

func testNoLocalOnSharedSubscription(t *caseRun) { // [MQTT-3.8.3-4]
	c := t.startGateway().connect(connectOptions{})
	c.sendPackets(&packets.Subscribe{PacketID: 1, Subscriptions: []packets.SubOptions{{Topic: "$share/g/queues/a", QoS: 1, NoLocal: true}}})
	c.expectDisconnect(0x82)
}

func testTopicAliases(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{})
	store := t.subscribeNative(topic.Store, "a")
	events := t.subscribeNative(topic.Events, "b")
	t.Require(derefOrZero(c.connack.Properties.TopicAliasMaximum) > 0, "CONNACK has Topic Alias Maximum 0")
	c.publishMessage(message{Topic: "store/a", Alias: 1, Payload: "1", QoS: 1})
	c.publishMessage(message{Alias: 1, Payload: "2", QoS: 1})
	c.publishMessage(message{Topic: "events/b", Alias: 1, Payload: "3"})
	c.publishMessage(message{Alias: 1, Payload: "4", QoS: 2})
	store.expectPayloads("1", "2")
	events.expectPayloads("3", "4")
	for _, name := range []string{"events/denied", ""} {
		t.expectCode("PUBACK for an alias of a denied topic", c.tryPublish(message{Topic: name, Alias: 1, QoS: 1}), 0x87)
	}
	t.RequireEqual("the messages that reached the bus", g.backend.sentCount.Load(), 4)
}

func testInvalidTopicAliases(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	c.publishMessage(message{Topic: "events/a", Alias: 1, QoS: 1})
	c.closeSocket()

	t.SetStep("an alias that this connection never set")
	c = g.resumeSession(options)
	c.sendMessage(message{Alias: 1, QoS: 1, ID: 1})
	c.expectDisconnect(0x82)

	t.SetStep("alias 0")
	c = g.connect(connectOptions{})
	p := message{Topic: "events/a"}.toPacket()
	p.Properties.TopicAlias = new(uint16(0))
	c.sendPackets(p)
	c.expectDisconnect(0x94, 0x82)

	t.SetStep("an alias over the maximum")
	c = g.connect(connectOptions{})
	if limit := derefOrZero(c.connack.Properties.TopicAliasMaximum); limit < 0xFFFF {
		c.sendMessage(message{Topic: "events/a", Alias: limit + 1})
		c.expectDisconnect(0x94)
	}
	t.RequireEqual("the messages that reached the bus", g.backend.sentCount.Load(), 1)
}
