package shimtest

import (
	"slices"
	"strconv"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var loadCases = slices.Concat(
	[]testCase{
		{Name: "events/slow-subscriber", Run: testSlowSubscriber},
		{Name: "events/overflow", Run: testOverflowDisconnects},
		{Name: "events/after-suback", Run: testDeliveryAfterSuback},
	},
	makeVersionCases("sessions/takeover", testSessionTakeover),
)

// testSlowSubscriber publishes several times more than the socket buffers and Limits.SessionBytes
// hold together, while one of two subscribers does not read.
func testSlowSubscriber(t *caseRun) {
	const eventCount, batchSize, sessionLimit = 20_000, 250, 1 << 20
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{SessionBytes: sessionLimit}})
	stalled, healthy := g.connect(connectOptions{}), g.connect(connectOptions{})
	stalled.subscribe("events/a", 0)
	healthy.subscribe("events/a", 0)
	for sent := 0; sent < eventCount; sent += batchSize {
		payloads := makePaddedPayloads(sent+1, sent+batchSize)
		t.publishNative(topic.Events, "a", payloads...)
		healthy.expectPayloads("events/a", payloads...)
		backlogBytes := g.Stats().HeldBytes
		t.Require(backlogBytes <= 2*sessionLimit, "HeldBytes is %d, expected at most %d for each of two sessions", backlogBytes, sessionLimit)
	}
	dropCount := g.countOperations(mqttkube.OpDeliverEvents, mqttkube.StatusDropped)
	t.Require(dropCount > 0, "no event was dropped, so the host's buffer has no limit")

	t.SetStep("once the stalled client reads")
	stalled.expectPayloads("events/a", makePaddedPayloads(1, batchSize)...)
	t.WaitUntil("its backlog is sent", func() bool {
		stalled.ping()
		return g.Stats().HeldBytes == 0
	})
	stalled.ping()
	stalled.buffered = nil
	t.publishNative(topic.Events, "a", sentinel)
	stalled.expectPayloads("events/a", sentinel)
}

func testOverflowDisconnects(t *caseRun) {
	c := t.startGatewayWith(smallSessionLimit).connect(connectOptions{receiveMaximum: 1})
	c.subscribe("events/a", 1)
	t.publishNative(topic.Events, "a", makePaddedPayloads(1, 200)...)
	c.expectDisconnect(0x97)
}

func testDeliveryAfterSuback(t *caseRun) {
	c := t.startGateway().connect(connectOptions{})
	for _, n := range makePayloads(1, 10) {
		for _, route := range fanOutRoutes {
			c.subscribe(route.filter+"/"+n, 1)
			t.publishNative(route.pattern, "p."+n, n)
			c.expectPayloads(route.topic+"/"+n, n)
		}
	}
}

func testSessionTakeover(t *caseRun, v version) {
	const roundCount = 200
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	c.subscribe("events/a", 0)
	baseline := g.countGoroutines()
	for round := range roundCount {
		t.SetStep("round %d", round)
		previous := c
		if round%20 == 19 {
			c = g.connect(connectOptions{version: v, clientID: options.clientID})
			previous.expectDisconnect(0x8E)
			previous = c
			c = g.connect(options)
		} else {
			c = g.resumeSession(options)
		}
		c.subscribeWithOptions(0, packets.SubOptions{Topic: "events/a"})
		t.publishNative(topic.Events, "a", strconv.Itoa(round))
		c.expectPayloads("events/a", strconv.Itoa(round))
		previous.expectDisconnect(0x8E)
		t.RequireEqual("the deliveries to the old connection", previous.buffered, nil)
	}
	t.ClearStep()
	t.RequireEqual("Gateway.Stats", g.Stats(), mqttkube.Stats{Connections: 1})
	t.WaitUntil("the bus has one subscription", func() bool { return g.backend.subscriptionCount.Load() == 1 })
	// A back end may keep a few goroutines of its own.
	t.WaitUntil("the old connections' goroutines end", func() bool { return g.countGoroutines() < baseline+roundCount/10 })
}
