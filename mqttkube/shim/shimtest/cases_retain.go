package shimtest

import (
	"slices"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var retainCases = slices.Concat(
	makeVersionCases("retain/latest", testLatestRetained),
	makeVersionCases("retain/will", testRetainedWill),
	[]testCase{
		{Name: "retain/options", Run: testRetainOptions},
		{Name: "retain/other-patterns", Run: testRetainOnOtherPatterns},
		{Name: "retain/store-failure", Run: testRetainedStoreFailure},
		{Name: "retain/event-failure", Run: testRetainedEventFailure},
		{Name: "retain/limit", Run: testRetainedLimit},
		{Name: "retain/receive-maximum", Run: testRetainedReceiveMaximum},
		{Name: "retain/restart", Run: testRetainedAfterRestart},
	},
)

func testLatestRetained(t *caseRun, v version) {
	t.skipUnlessReplay()
	g := t.startGateway()
	live, publisher := g.connectPaho(v), g.connectPaho(v)
	live.subscribe("home/Living Room/state", 1)
	for _, payload := range []string{"old", "new"} {
		publisher.publishRetained("home/Living Room/state", payload)
		live.expectMessage(message{Topic: "home/Living Room/state", Payload: payload, QoS: 1})
	}
	publisher.publishRetained("home/hall/state", "cleared")
	publisher.publishRetained("home/hall/state", "")
	publisher.publishRetained("home", "parent")
	publisher.publishRetained("garden/pond/state", "elsewhere")
	publisher.publish("home/Living Room/state", "not retained")
	live.expectPayloads("home/Living Room/state", "not retained")

	late := g.connectPaho(v)
	late.subscribe("home/Living Room/state", 2)
	late.expectMessage(message{Topic: "home/Living Room/state", Payload: "new", QoS: 1, Retain: true})
	g.expectRetained(v, "home/+/state", "home/Living Room/state new")
	g.expectRetained(v, "events/home/#", "events/home/Living Room/state new", "events/home parent")
	g.expectRetained(v, "#", "home/Living Room/state new", "home parent", "garden/pond/state elsewhere")
}

func testRetainedWill(t *caseRun, v version) {
	t.skipUnlessReplay()
	g := t.startGateway()
	live := g.connectPaho(v)
	live.subscribe("home/lamp/state", 1)
	g.connect(connectOptions{version: v, will: &message{Topic: "home/lamp/state", Payload: "offline", QoS: 1, Retain: true}}).closeSocket()
	live.expectPayloads("home/lamp/state", "offline")
	g.expectRetained(v, "home/+/state", "home/lamp/state offline")
}

func testRetainOptions(t *caseRun) {
	t.skipUnlessReplay()
	c := t.startGateway().connect(connectOptions{})
	available := c.connack.Properties.RetainAvailable
	t.Require(available == nil || *available == 1, "CONNACK has Retain Available 0")
	retained := message{Topic: "a", Payload: "kept", QoS: 1, Retain: true, User: []string{"k=v"}, ContentType: "text/plain"}
	c.publishMessage(retained)
	retained.SubscriptionID = 5
	for i, row := range []struct {
		retainHandling                  byte
		newSubscription, expectRetained bool
	}{{2, true, false}, {1, false, false}, {0, false, true}, {1, true, true}} {
		t.SetStep("row %d", i)
		if row.newSubscription {
			c.unsubscribe("a")
		}
		c.subscribeWithOptions(5, packets.SubOptions{Topic: "a", QoS: 1, RetainHandling: row.retainHandling})
		if row.expectRetained {
			c.expectMessage(retained)
		}
		c.publish("a", sentinel)
		c.expectPayloads("a", sentinel)
	}
	t.SetStep("Retain As Published")
	c.subscribeWithOptions(0, packets.SubOptions{Topic: "b", QoS: 1, RetainAsPublished: true})
	for _, retain := range []bool{true, false} {
		m := message{Topic: "b", Payload: "x", QoS: 1, Retain: retain}
		c.publishMessage(m)
		c.expectMessage(m)
	}
}

func testRetainOnOtherPatterns(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	c := g.connectPaho(v5)
	for _, route := range durableRoutes {
		native := t.subscribeNative(route.pattern, "p")
		c.publishRetained(route.topic, "routed")
		native.expectPayloads("routed")
	}
	c.subscribe("store/p", 1)
	c.publish("store/p", sentinel)
	c.expectPayloads("store/p", sentinel)
	g.expectRetained(v5, "#")
}

// testRetainedStoreFailure checks that a retained publish is acknowledged only after the bus has
// stored it, and that it has no effect if that fails.
func testRetainedStoreFailure(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	c := g.connect(connectOptions{})
	c.publishRetained("home/a/state", "kept")
	unblock := g.blockPublishes()
	c.sendMessage(message{Topic: "home/a/state", Payload: "lost", QoS: 1, ID: 9, Retain: true})
	g.waitForBlockedPublish()
	c.ping()
	g.backend.failCalls.Store(true)
	unblock()
	c.expectAck(packets.PUBACK, 9, 0x80)
	g.backend.failCalls.Store(false)
	g.expectRetained(v5, "home/+/state", "home/a/state kept")
}

// testRetainedEventFailure lets the bus store retained messages but refuse their live events. A
// publish that fails in this way must neither replace a retained message nor create one.
func testRetainedEventFailure(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	c := g.connect(connectOptions{})
	c.publishRetained("home/a/state", "kept")
	g.backend.failEvents.Store(true)
	for _, name := range []string{"home/a/state", "home/b/state"} {
		t.expectRefusal("PUBACK for "+name, c.tryPublish(message{Topic: name, Payload: "refused", QoS: 1, Retain: true}), 0x80)
	}
	g.backend.failEvents.Store(false)
	g.expectRetained(v5, "home/+/state", "home/a/state kept")

	t.SetStep("on a gateway that starts later")
	t.startGateway().expectRetained(v5, "home/+/state", "home/a/state kept")
}

func testRetainedLimit(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{RetainedMessages: 2}})
	c := g.connectPaho(v5)
	native := t.subscribeNative(topic.Events, "home.c.state")
	c.publishRetained("home/a/state", "1")
	c.publishRetained("home/b/state", "2")
	t.expectRefusal("PUBACK over the limit", c.tryPublish(message{Topic: "home/c/state", Payload: "refused", QoS: 1, Retain: true}), 0x97)
	c.publishRetained("home/a/state", "replaced")
	c.publishRetained("home/b/state", "")
	c.publishRetained("home/c/state", "3")
	native.expectPayloads("3")
	g.expectRetained(v5, "home/+/state", "home/a/state replaced", "home/c/state 3")
}

func testRetainedReceiveMaximum(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGatewayWith(smallSessionLimit)
	publisher := g.connect(connectOptions{})
	payloads := makePaddedPayloads(1, 300)
	for i, n := range makePayloads(1, len(payloads)) {
		publisher.sendMessage(message{Topic: "r/" + n, Payload: payloads[i], QoS: 1, ID: uint16(i + 1), Retain: true})
	}
	for i := range payloads {
		publisher.expectAck(packets.PUBACK, uint16(i+1), 0)
	}
	c := g.connect(connectOptions{receiveMaximum: 3})
	c.subscribe("#", 1)
	var got []string
	for range len(payloads) / 3 {
		inFlight := []message{c.receiveUnacked(), c.receiveUnacked(), c.receiveUnacked()}
		c.expectNoDelivery()
		for _, m := range inFlight {
			c.sendAck(packets.PUBACK, m.ID, 0)
			got = append(got, m.Payload)
		}
	}
	t.RequireEqual("the retained payloads", sortStrings(got), sortStrings(payloads))
}

func testRetainedAfterRestart(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	c := g.connectPaho(v5)
	c.publishRetained("home/a/state", "kept")
	c.publishRetained("home/b/state", "cleared")
	c.publishRetained("home/b/state", "")
	g.stop()
	t.startGateway().expectRetained(v5, "home/+/state", "home/a/state kept")
}
