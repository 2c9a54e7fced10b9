package shimtest

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

var willCases = slices.Concat(
	makeVersionCases("wills/routed", testWillsAreRouted),
	makeVersionCases("wills/not-after-disconnect", testNoWillAfterDisconnect),
	makeVersionCases("wills/takeover", testWillOnTakeover),
	makeVersionCases("wills/refused", testRefusedWills),
	[]testCase{
		{Name: "wills/properties", Run: testWillProperties},
		{Name: "wills/delay-canceled", Run: testDelayedWillCanceled},
		{Name: "wills/session-end", Run: testWillAtSessionEnd},
		{Name: "wills/empty", Run: testEmptyWill},
		{Name: "wills/short-disconnect", Run: testShortDisconnect},
	},
)

func testWillsAreRouted(t *caseRun, v version) {
	g := t.startGateway()
	for _, route := range publishRoutes {
		native := t.subscribeNative(route.pattern, "p")
		c := g.connect(connectOptions{version: v, will: &message{Topic: route.topic, Payload: "will", QoS: 1}})
		c.publish(route.topic, "before the will")
		c.closeSocket()
		native.expectPayloads("before the will", "will")
	}
}

func testNoWillAfterDisconnect(t *caseRun, v version) {
	g := t.startGateway()
	native := t.subscribeNative(topic.Store, "a")
	options := connectOptions{version: v, clientID: "device", will: &message{Topic: "store/a", Payload: "will"}}
	g.connect(options).disconnect()
	g.connect(options).publish("store/a", sentinel)
	native.expectPayloads(sentinel)
}

// testWillOnTakeover checks that the will of the old connection is published before any message of the new one.
func testWillOnTakeover(t *caseRun, v version) {
	g := t.startGateway()
	observer := g.connect(connectOptions{})
	observer.subscribe("events/state", 1)
	options := connectOptions{version: v, clientID: "device", will: &message{Topic: "events/state", Payload: "off", QoS: 1}}
	g.connect(options)
	for range 20 {
		c := g.dialRaw(v)
		c.sendPackets(options.toPacket(), message{Topic: "events/state", Payload: "on"}.toPacket())
		observer.expectPayloads("events/state", "off", "on")
	}
}

func testRefusedWills(t *caseRun, v version) {
	g := t.startGateway()
	for name, expected := range map[string]reasonCode{"queues/denied": 0x87, "$reply/other/r": 0x83, "events//x": 0x90, "$SYS/x": 0x87} {
		t.SetStep("%q", name)
		c := g.dialRaw(v)
		got := c.tryConnect(connectOptions{clientID: "device", will: &message{Topic: name, Payload: "will"}}.toPacket())
		if v == v5 {
			t.expectRefusal("CONNACK", got, expected)
		}
		t.Require(got.code != 0, "the will was accepted")
		c.expectClosed()
	}
	g.stop()
	t.Require(g.backend.sentCount.Load() == 0, "a refused will reached the bus")
}

func testWillProperties(t *caseRun) {
	g := t.startGateway()
	observer := g.connect(connectOptions{})
	observer.subscribe("events/state", 2)
	will := message{
		Topic: "events/state", Payload: strings.Repeat("off", 100), QoS: 2, User: []string{"k=v"},
		ContentType: "text/plain", UTF8: true, ResponseTopic: "r", Correlation: "c",
	}
	// Paho's codec omits the properties of a will, so this CONNECT is encoded by hand.
	properties, err := will.toPacket().Properties.Pack(packets.PUBLISH)
	t.RequireNoError("encoding properties", err)
	body := append(binary.AppendUvarint([]byte("\x00\x04MQTT\x05\x16\x00\x00\x00\x00\x01c"), uint64(len(properties))), properties...)
	for _, text := range []string{will.Topic, will.Payload} {
		body = append(binary.BigEndian.AppendUint16(body, uint16(len(text))), text...)
	}
	c := g.dialRaw(v5)
	c.writeBytes(append(binary.AppendUvarint([]byte{0x10}, uint64(len(body))), body...))
	c.expectPacket[*packets.Connack]()
	c.sendPackets(&packets.Disconnect{ReasonCode: 0x04, Properties: &packets.Properties{ReasonString: "leaving"}})
	observer.expectMessage(will)
}

func testDelayedWillCanceled(t *caseRun) {
	g := t.startGateway()
	native := t.subscribeNative(topic.Store, "a")
	options := connectOptions{
		clientID: "device", sessionExpiry: longExpiry, will: &message{Topic: "store/a", Payload: "will"}, willDelay: longExpiry / 2,
	}
	g.connect(options).closeSocket()
	g.waitForConnections(0)
	options.will = nil
	g.resumeSession(options).disconnect()
	g.connect(connectOptions{clientID: options.clientID}).publish("store/a", sentinel)
	native.expectPayloads(sentinel)
}

func testWillAtSessionEnd(t *caseRun) {
	g := t.startGateway()
	native := t.subscribeNative(topic.Store, "a")
	g.connect(connectOptions{will: &message{Topic: "store/a", Payload: "will"}, willDelay: longExpiry}).closeSocket()
	native.expectPayloads("will")
}

func testEmptyWill(t *caseRun) {
	t.SkipUnless(t.Features.EmptyWill, "Features.EmptyWill")
	g := t.startGateway()
	native := t.subscribeNative(topic.Events, "a")
	g.connect(connectOptions{will: &message{Topic: "events/a"}}).closeSocket()
	native.expectPayloads("")
}

func testShortDisconnect(t *caseRun) {
	t.SkipUnless(t.Features.ShortDisconnect, "Features.ShortDisconnect")
	g := t.startGateway()
	native := t.subscribeNative(topic.Store, "a")
	c := g.connect(connectOptions{will: &message{Topic: "store/a", Payload: "will"}})
	c.writeBytes([]byte{0xE0, 1, 0x04})
	c.expectClosed()
	g.connect(connectOptions{clientID: c.id}).publish("store/a", sentinel)
	native.expectPayloads("will", sentinel)
}
