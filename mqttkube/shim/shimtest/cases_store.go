package shimtest

import (
	"slices"
	"strconv"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

var storeCases = slices.Concat(
	makeVersionCases("store/only-new", testStoreOnlyNew),
	makeVersionCases("store/offline-subscriber", testOfflineStoreSubscriber),
	[]testCase{
		{Name: "store/slow-subscriber", Run: testSlowStoreSubscriber},
		{Name: "replay/start-positions", Run: testReplayStartPositions},
		{Name: "replay/refused", Run: testReplayRefused},
		{Name: "replay/catch-up", Run: testReplayCatchUp},
	},
)

func testStoreOnlyNew(t *caseRun, v version) {
	c := t.startGateway().connectPaho(v)
	c.publish("store/a", "before")
	c.subscribe("store/a", 1)
	c.publish("store/a", "after")
	c.expectMessage(message{Topic: "store/a", Payload: "after", QoS: 1})
}

func testOfflineStoreSubscriber(t *caseRun, v version) {
	g := t.startGatewayWith(smallSessionLimit)
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	c.subscribe("store/a", 1)
	for round := range 2 { // in round 0 the client disconnects before its first message
		c.disconnect()
		payloads := makePaddedPayloads(300*round+1, 300*round+300)
		t.publishNative(topic.Store, "a", payloads[:299]...)
		c = g.resumeSession(options)
		t.publishNative(topic.Store, "a", payloads[299])
		c.expectPayloads("store/a", payloads...)
	}
}

func testSlowStoreSubscriber(t *caseRun) {
	g := t.startGatewayWith(smallSessionLimit)
	slow, fast := g.connect(connectOptions{receiveMaximum: 2}), g.connect(connectOptions{})
	slow.subscribe("store/a", 1)
	fast.subscribe("store/a", 1)
	t.publishNative(topic.Store, "a", makePaddedPayloads(1, 500)...)
	fast.expectPayloads("store/a", makePaddedPayloads(1, 500)...)
	slow.expectPayloads("store/a", makePaddedPayloads(1, 250)...)
	t.publishNative(topic.Store, "a", makePaddedPayloads(501, 600)...)
	slow.expectPayloads("store/a", makePaddedPayloads(251, 600)...)
}

// trySubscribeFrom subscribes at QoS 1 with start as the replay position.
func (c *rawClient) trySubscribeFrom(filter, start string) ackResult {
	properties := packets.Properties{User: []packets.User{{Key: "kubemq-start", Value: start}}}
	return c.trySubscribeAll(properties, packets.SubOptions{Topic: filter, QoS: 1})[0]
}

// expectSequences expects the messages of store/a from sequence first to last. Each has its sequence as its payload.
func (c *rawClient) expectSequences(first, last int) {
	for _, n := range makePayloads(first, last) {
		c.expectMessage(message{Topic: "store/a", Payload: n, QoS: 1, User: []string{"kubemq-sequence=" + n}})
	}
}

func testReplayStartPositions(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	native := t.subscribeNative(topic.Store, "a")
	var storeTimes []time.Time
	for _, payload := range makePayloads(1, 5) {
		t.publishNative(topic.Store, "a", payload)
		storeTimes = append(storeTimes, native.receiveMessage().Time)
	}
	// The bus's clock may give consecutive messages the same time.
	sequenceAtTime := 1 + slices.IndexFunc(storeTimes, storeTimes[3].Equal)
	firstSequences := map[string]int{
		"first": 1, " First ": 1, "last": 5, "seq:3": 3, "seq:99": 6, "new": 6,
		"time:" + storeTimes[3].Format(time.RFC3339Nano): sequenceAtTime, "time:2001-01-01T00:00:00+02:00": 1,
	}
	clients := map[string]*rawClient{}
	for start, first := range firstSequences {
		t.SetStep("%q", start)
		clients[start] = g.connect(connectOptions{})
		t.expectCode("SUBACK", clients[start].trySubscribeFrom("store/a", start), 1)
		clients[start].expectSequences(first, 5)
	}
	t.publishNative(topic.Store, "a", "6")
	for start, c := range clients {
		t.SetStep("%q", start)
		c.expectSequences(6, 6)
	}
}

func testReplayRefused(t *caseRun) {
	t.skipUnlessReplay()
	c := t.startGateway().connect(connectOptions{})
	for _, start := range []string{"", "oldest", "seq:", "seq:0", "seq:-1", "seq:x", "time:yesterday", "first:1"} {
		t.expectRefusal("SUBACK for "+strconv.Quote(start), c.trySubscribeFrom("store/a", start), 0x83)
	}
	t.expectRefusal("SUBACK for a replay of events", c.trySubscribeFrom("events/a", "first"), 0x83)
	t.expectRefusal("SUBACK for a denied replay", c.trySubscribeFrom("store/denied", "first"), 0x87)
}

func testReplayCatchUp(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGatewayWith(smallSessionLimit)
	t.publishNative(topic.Store, "a", makePayloads(1, 500)...)
	c := g.connect(connectOptions{receiveMaximum: 8})
	t.expectCode("SUBACK", c.trySubscribeFrom("store/a", "first"), 1)
	// Each round publishes 20 messages and reads 70, so the subscriber catches up in the last round.
	for round := range 10 {
		t.publishNative(topic.Store, "a", makePayloads(501+20*round, 520+20*round)...)
		c.expectSequences(70*round+1, 70*round+70)
	}
	t.publishNative(topic.Store, "a", "701")
	c.expectSequences(701, 701)
}
