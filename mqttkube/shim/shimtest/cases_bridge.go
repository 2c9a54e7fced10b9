package shimtest

import (
	"slices"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// bridgeCases is the Bridge profile. Each case checks one guarantee, so that an exception excludes no other.
var bridgeCases = slices.Concat(
	bridgeConsumerCases, bridgeRequestCases,
	makeRouteCases(eventsRoute), makeRouteCases(storeRoute), makeRouteCases(queuesRoute),
	makeVersionCases("acks/after-bus-accepts", func(t *caseRun, v version) { checkNoEarlyAck(t, v, 1) }),
	makeVersionCases("acks/after-bus-accepts-qos2", func(t *caseRun, v version) { checkNoEarlyAck(t, v, 2) }),
	makeVersionCases("acks/none-when-bus-fails", func(t *caseRun, v version) { checkNoAckWhenBusFails(t, v, 1) }),
	makeVersionCases("acks/none-when-bus-fails-qos2", func(t *caseRun, v version) { checkNoAckWhenBusFails(t, v, 2) }),
	makeVersionCases("acks/none-when-refused", testNoAckWhenRefused),
	makeVersionCases("refusals/suback-codes", testSubackCodes),
	makeVersionCases("order/per-client", testPerClientOrder),
	[]testCase{
		{Name: "refusals/puback-codes", Run: testPubackCodes},
		{Name: "refusals/not-routed", Run: testRefusedPublishIsNotRouted},
		{Name: "refusals/denied-channel-not-delivered", Run: testDeniedChannelIsNotDelivered},
		{Name: "properties/to-tags", Run: testUserPropertiesBecomeTags},
		{Name: "properties/from-tags", Run: testTagsBecomeUserProperties},
		{Name: "subscriptions/wildcard", Run: testWildcardSubscription},
		{Name: "subscriptions/replaced", Run: testRepeatedSubscribe},
		{Name: "subscriptions/unsubscribe", Run: testUnsubscribeEndsDelivery},
		{Name: "subscriptions/connection-lost", Run: testConnectionLossEndsSubscription},
		{Name: "store/replay", Run: testStoreReplay},
	},
)

// makeRouteCases returns the cases that send messages through route between MQTT and native clients.
func makeRouteCases(route patternRoute) []testCase {
	name := route.pattern.String()
	cases := makeVersionCases(name+"/mqtt-to-native", func(t *caseRun, v version) {
		c := t.startGateway().connectPaho(v)
		native := t.subscribeNative(route.pattern, "p")
		for qos, payload := range []string{"QoS 0", "QoS 1"} {
			c.publishMessage(message{Topic: route.topic, Payload: payload, QoS: byte(qos)})
			native.expectPayloads(payload)
		}
	})
	checkNativeToMQTT := func(t *caseRun, v version) {
		c := t.startGateway().connectPaho(v)
		c.subscribe(route.filter, 1)
		t.publishNative(route.pattern, "p", "1", "2")
		c.expectPayloads(route.topic, "1", "2")
	}
	// A broker that also routes the message itself delivers it twice.
	cases = append(cases, testCase{Name: name + "/mqtt-to-mqtt", Run: func(t *caseRun) {
		g := t.startGateway()
		subscriber := g.connectPaho(v5)
		subscriber.subscribe(route.filter, 1)
		g.connectPaho(v5).publish(route.topic, "1", "2", sentinel)
		subscriber.expectPayloads(route.topic, "1", "2", sentinel)
	}})
	if route.pattern == topic.Queues { // only MQTT 5 can consume a queue
		return append(cases, testCase{Name: name + "/native-to-mqtt", Run: func(t *caseRun) { checkNativeToMQTT(t, v5) }})
	}
	return append(cases, makeVersionCases(name+"/native-to-mqtt", checkNativeToMQTT)...)
}

// earlyAckTimeout is how long a case waits for an acknowledgement that must not arrive. It cannot
// use a ping instead, because a broker may read no packet while its hook waits for the bus.
const earlyAckTimeout = 250 * time.Millisecond

func checkNoEarlyAck(t *caseRun, v version, qos byte) {
	g := t.startGateway()
	c := g.connect(connectOptions{version: v})
	for _, route := range durableRoutes {
		t.SetStep("%v", route.pattern)
		unblock := g.blockPublishes()
		id := c.newPacketID()
		c.sendMessage(message{Topic: route.topic, Payload: "x", QoS: qos, ID: id})
		g.waitForBlockedPublish()
		select {
		case p := <-c.incoming:
			t.Fatalf("%s got %s before the bus accepted the message", c.id, describePacket(p))
		case <-time.After(earlyAckTimeout):
		}
		unblock()
		got := c.receiveAck(packets.PUBACK+qos-1, id)
		t.Require(got.code < 0x80, "the acknowledgement is %v, expected success", got.code)
	}
}

// expectPublishFailure publishes m from a new client, and expects a failure code or the end of the connection.
func expectPublishFailure(g *testGateway, v version, m message) {
	g.t.SetStep("%q", m.Topic)
	c := g.connect(connectOptions{version: v})
	m.ID = c.newPacketID()
	c.sendMessage(m)
	p := c.readPacket("a failure code or the end of the connection")
	_, isDisconnect := p.(*packets.Disconnect)
	got, _ := toAck(p)
	g.t.Require(p == nil || isDisconnect || got.result.code >= 0x80, "%s got %s, expected a failure", c.id, describePacket(p))
}

func checkNoAckWhenBusFails(t *caseRun, v version, qos byte) {
	g := t.startGateway()
	g.backend.failCalls.Store(true)
	for _, route := range publishRoutes {
		expectPublishFailure(g, v, message{Topic: route.topic, Payload: "x", QoS: qos})
	}
}

func testNoAckWhenRefused(t *caseRun, v version) {
	g := t.startGateway()
	for _, route := range publishRoutes {
		expectPublishFailure(g, v, message{Topic: route.topic + "/denied", Payload: "x", QoS: 1})
	}
}

func testPubackCodes(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{})
	for name, expected := range map[string]reasonCode{
		"events/denied": 0x87, "store/denied": 0x87, "queues/denied": 0x87, "events//x": 0x90, "commands/a": 0x83,
	} {
		t.expectCode("PUBACK for "+name, c.tryPublish(message{Topic: name, Payload: "x", QoS: 1}), expected)
	}
	tooManyProperties := message{Topic: "events/a", Payload: "x", QoS: 1, User: slices.Repeat([]string{"k=v"}, 33)}
	t.expectCode("PUBACK for 33 user properties", c.tryPublish(tooManyProperties), 0x97)
	t.Require(g.backend.sentCount.Load() == 0, "a refused message reached the bus")
	g.backend.failCalls.Store(true)
	t.expectCode("PUBACK after a bus failure", c.tryPublish(message{Topic: "store/a", Payload: "x", QoS: 1}), 0x80)
}

func testSubackCodes(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connect(connectOptions{version: v})
	for filter, expected := range map[string]reasonCode{
		"events/denied": 0x87, "store/denied": 0x87, "$share/g/queues/denied": 0x87,
		"events//x": 0x8F, "store/+": 0xA2, "queues/a": 0x83, "commands/a": 0x83,
	} {
		t.expectCode("SUBACK for "+filter, c.trySubscribe(filter, 1), v.selectCode(expected, 0x80))
	}
	g.backend.failCalls.Store(true)
	t.expectCode("SUBACK after a bus failure", c.trySubscribe("store/a", 1), 0x80)
}

func testRefusedPublishIsNotRouted(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Authorize: func(access mqttkube.Access) bool { return access.ClientID != "denied" }})
	subscriber := g.connect(connectOptions{})
	subscriber.subscribe("events/p", 1)
	denied := g.connect(connectOptions{clientID: "denied"})
	denied.sendMessage(message{Topic: "events/p", Payload: "refused", QoS: 1, ID: 1})
	denied.readPacket("the result of the publish")
	g.connect(connectOptions{}).publish("events/p", sentinel)
	subscriber.expectPayloads("events/p", sentinel)
}

func testDeniedChannelIsNotDelivered(t *caseRun) {
	c := t.startGateway().connect(connectOptions{})
	c.subscribe("events/a/+", 1)
	t.publishNative(topic.Events, "a.denied", "x")
	t.publishNative(topic.Events, "a.allowed", sentinel)
	c.expectPayloads("events/a/allowed", sentinel)
}

func testPerClientOrder(t *caseRun, v version) {
	const messageCount, window = 200, 10 // the window is within the Receive Maximum of common brokers
	c := t.startGateway().connect(connectOptions{version: v})
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		native := t.subscribeNative(route.pattern, "p")
		for payloads := range slices.Chunk(makePayloads(1, messageCount), window) {
			var batch []packets.Packet
			for i, payload := range payloads {
				batch = append(batch, message{Topic: route.topic, Payload: payload, QoS: byte(i % 2), ID: c.newPacketID()}.toPacket())
			}
			c.sendPackets(batch...)
			for range window / 2 {
				code := reasonCode(c.expectPacket[*packets.Puback]().ReasonCode)
				t.Require(code < 0x80, "PUBACK is %v, expected success", code)
			}
		}
		native.expectPayloads(makePayloads(1, messageCount)...)
	}
}

func testUserPropertiesBecomeTags(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		native := t.subscribeNative(route.pattern, "p")
		c.publishMessage(message{Topic: route.topic, Payload: "x", QoS: 1, User: []string{"a=1", "b=2"}})
		t.RequireEqual("the tags", t.decodeTags(native.receiveMessage()), []string{"a=1", "b=2"})
	}
}

func testTagsBecomeUserProperties(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		c.subscribe(route.filter, 1)
		m := makeNativeMessage("p", "x")
		m.Native.Tags = map[string]string{"a": "1", "b": "2"}
		t.publishNativeBatch(route.pattern, m)
		t.RequireEqual("the user properties", c.receiveMessage().User, []string{"a=1", "b=2"})
	}
}

func testWildcardSubscription(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	c.subscribe("events/+/temp", 1)
	t.publishNative(topic.Events, "a.humidity", "no match")
	t.publishNative(topic.Events, "a.temp", "match")
	c.expectPayloads("events/a/temp", "match")
}

// testRepeatedSubscribe checks that a second SUBSCRIBE replaces the subscription, although each
// call of Bridge.Subscribe creates a new one.
func testRepeatedSubscribe(t *caseRun) {
	c := t.startGateway().connect(connectOptions{})
	c.subscribe("events/p", 1)
	c.subscribe("events/p", 1)
	for _, payload := range makePayloads(1, 5) {
		t.publishNative(topic.Events, "p", payload)
		c.expectPayloads("events/p", payload)
	}
}

func testUnsubscribeEndsDelivery(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{})
	for _, route := range fanOutRoutes {
		t.SetStep("%v", route.pattern)
		c.subscribe(route.filter, 1)
		c.unsubscribe(route.filter)
		t.WaitUntil("the bus has no Events subscription", func() bool { return g.backend.subscriptionCount.Load() == 0 })
		t.publishNative(route.pattern, "p", "after UNSUBACK")
		c.subscribe(route.filter+"/other", 1)
		t.publishNative(route.pattern, "p.other", sentinel)
		c.expectPayloads(route.topic+"/other", sentinel)
		c.unsubscribe(route.filter + "/other")
	}
	c.expectNoDelivery()
}

func testConnectionLossEndsSubscription(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{})
	c.subscribe("events/p", 1)
	t.Require(g.backend.subscriptionCount.Load() > 0, "the bus has no Events subscription after SUBACK")
	c.closeSocket()
	t.WaitUntil("the bus has no Events subscription", func() bool { return g.backend.subscriptionCount.Load() == 0 })
}

func testStoreReplay(t *caseRun) {
	t.skipUnlessReplay()
	c := t.startGateway().connect(connectOptions{})
	t.publishNative(topic.Store, "a", makePayloads(1, 5)...)
	t.expectCode("SUBACK", c.trySubscribeFrom("store/a", "seq:3"), 1)
	c.expectSequences(3, 5)
	t.publishNative(topic.Store, "a", "6")
	c.expectSequences(6, 6)
}
