package shimtest

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var refusalCases = slices.Concat(
	makeVersionCases("refusals/subscribe", testRefusedFilters),
	makeVersionCases("refusals/publish", testRefusedTopics),
	makeVersionCases("refusals/no-default", testNoDefaultPattern),
	makeVersionCases("refusals/invalid-utf8", testInvalidUTF8),
	makeVersionCases("refusals/bus-unavailable", testBusUnavailable),
	makeVersionCases("refusals/credentials", testWrongCredentials),
	[]testCase{
		{Name: "refusals/requests-and-properties", Run: testRefusedProperties},
		{Name: "refusals/needs-v5", Run: testFiltersThatNeedV5},
		{Name: "refusals/ack-refused", Run: testAckRefusedOption},
		{Name: "refusals/quotas", Run: testQuotas},
		{Name: "refusals/missing-features", Run: testMissingFeatures},
	},
)

// refusedNames are invalid or forbidden both as a filter and as a topic, with the MQTT 5 code for each use.
var refusedNames = []struct {
	suback, puback reasonCode
	names          []string
}{
	{0x8F, 0x90, []string{
		"events//x", "/x", "x/", "a..b", "events/a.", "events", "store", "events/", "$reply/x", "$reply",
		"events/a+", "events/a#",
		"store/" + strings.Repeat("n", 241), "store/" + strings.Repeat(" ", 49), "events/" + strings.Repeat("n", 1025),
		strings.Repeat("n", 9000), "events//denied",
	}},
	{0x83, 0x83, []string{"$reply/other/x"}},
	{0x87, 0x87, []string{
		"$SYS/broker/uptime", "$other/x", "events/kubemq/cluster/internal/requests", "kubemq_monitor", "events/kubemq_reports/x",
		"events/a/denied", "a.denied", "store/denied",
	}},
}

func testRefusedFilters(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connectPaho(v)
	refusedCount := 0
	expectRefused := func(expected reasonCode, qos byte, filters ...string) {
		for _, filter := range filters {
			t.expectFilterRefused(c, v, filter, qos, expected)
			refusedCount++
		}
	}
	for _, row := range refusedNames {
		expectRefused(row.suback, 1, row.names...)
	}
	expectRefused(0x8F, 1, "$share//queues/a", "$share/g", "$share/g/queues", "$share/g/queues/"+strings.Repeat("n", 241))
	expectRefused(0x83, 1, "$reply/+/x", "$reply/other/#", "queues/a", "$share/g/events/a", "$share/g/store/a", "commands/a", "queries/a")
	expectRefused(0x83, 0, "$share/g/queues/a")
	expectRefused(0xA2, 1, "store/+", "store/a/#", "queues/+", "$share/g/queues/#", "commands/+", "queries/a/#")
	expectRefused(0x87, 1, "$SYS/#", "$share/g/queues/denied")
	c = g.connect(connectOptions{version: v}).client // paho.mqtt.golang refuses to send the next filter
	expectRefused(0x8F, 1, "events/#/a")

	t.ClearStep()
	t.RequireEqual("the count of refused filters", g.countOperations(mqttkube.OpSubscribe, mqttkube.StatusError), refusedCount)
	g.waitForLog("subscription.error")
	t.RequireEqual("the client's subscriptions", g.Connections()[0].Subscriptions, nil)
}

func testRefusedTopics(t *caseRun, v version) {
	g := t.startGateway()
	expectRefused := func(expected reasonCode, names ...string) {
		for _, name := range names {
			g.expectPublishRefused(v, message{Topic: name, Payload: "secret-payload"}, expected)
		}
	}
	expectRefused(0x87, "queues/denied")
	t.RequireEqual("the count of refused publishes", g.countOperations(mqttkube.OpPublishQueues, mqttkube.StatusError), 3)
	g.waitForLog("publish.error")
	g.waitForLog("queues/denied")
	t.Require(!g.logContains("secret-payload"), "the log contains the payload")
	for _, row := range refusedNames {
		expectRefused(row.puback, row.names...)
	}
	expectRefused(0x90, "events/+", "events/#/a", "queues", "queues/"+strings.Repeat("n", 241))
	expectRefused(0x83, "commands/a", "queries/a")

	t.SetStep("after the refusals")
	c := g.connectPaho(v)
	c.subscribe("store/healthy", 1)
	c.publish("store/healthy", "x")
	c.expectPayloads("store/healthy", "x")
}

func testRefusedProperties(t *caseRun) {
	g := t.startGateway()
	for _, responseTopic := range []string{"events/r", "$reply/other/r", "$reply/{own}x/r", "$reply/{own}"} {
		g.expectPublishRefused(v5, message{Topic: "commands/a", Payload: "x", ResponseTopic: responseTopic}, 0x83)
	}
	g.expectPublishRefused(v5, message{Topic: "queries/denied", Payload: "x", ResponseTopic: "$reply/{own}/r"}, 0x87)
	tooMany := slices.Repeat([]string{"same=key"}, 33)
	g.expectPublishRefused(v5, message{Topic: "events/a", User: tooMany}, 0x97)
	g.expectPublishRefused(v5, message{Topic: "queues/a", User: []string{"k=" + strings.Repeat("v", 4096)}}, 0x97)
	g.expectPublishRefused(v5, message{Topic: "events/denied", User: tooMany}, 0x87)

	t.SetStep("at the limits")
	c := g.connectPaho(v5)
	c.subscribe("events/a", 1)
	var largestAllowed []string
	for i := range 32 {
		largestAllowed = append(largestAllowed, strconv.Itoa(10+i)+"="+strings.Repeat("v", 126))
	}
	m := message{Topic: "events/a", QoS: 1, User: largestAllowed}
	c.publishMessage(m)
	c.expectMessage(m)
}

func testFiltersThatNeedV5(t *caseRun) {
	g := t.startGateway()
	c := g.connectPaho(v311)
	t.expectFilterRefused(c, v311, "$share/g/queues/a", 1, 0x83)
	t.expectFilterRefused(c, v311, "$serve/commands/a", 1, 0x83)
}

func testNoDefaultPattern(t *caseRun, v version) {
	g := t.startGatewayWith(mqttkube.Options{Mapper: topic.Mapper{Default: topic.None}})
	c := g.connectPaho(v)
	t.expectFilterRefused(c, v, "a/b", 1, 0x8F)
	g.expectPublishRefused(v, message{Topic: "a/b"}, 0x90)
	c.subscribe("events/a/b", 1)
}

func testInvalidUTF8(t *caseRun, v version) {
	g := t.startGateway()
	const name = "events/\xff"
	c := g.connect(connectOptions{version: v})
	if t.Features.InvalidUTF8 && v == v5 {
		t.expectFilterRefused(c.client, v, name, 1, 0x8F)
		g.expectPublishRefused(v, message{Topic: name}, 0x90)
		return
	}
	// Paho's codec for MQTT 3.1.1 refuses to encode such a topic, so the bytes are replaced afterwards.
	wire := c.encodePacket(message{Topic: "events/?", QoS: 1, ID: 1}.toPacket())
	c.writeBytes(bytes.Replace(wire, []byte("events/?"), []byte(name), 1))
	c.expectDisconnect(0x81, connectionClosed)
	t.Require(g.backend.sentCount.Load() == 0, "a refused message reached the bus")
}

func testBusUnavailable(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connectPaho(v)
	g.backend.failCalls.Store(true)
	for _, name := range []string{"events/a", "store/a", "queues/a"} {
		g.expectPublishRefused(v, message{Topic: name, Payload: "x"}, 0x80)
	}
	if v == v5 {
		g.expectPublishRefused(v, message{Topic: "commands/a", Payload: "x", ResponseTopic: "$reply/{own}/r"}, 0x80)
		t.expectFilterRefused(c, v, "$share/g/queues/a", 1, 0x80)
	}
	t.expectFilterRefused(c, v, "events/a", 1, 0x80)
	t.expectFilterRefused(c, v, "store/a", 1, 0x80)

	t.SetStep("after the bus recovers")
	g.backend.failCalls.Store(false)
	c.subscribe("store/a", 1)
	c.publish("store/a", "x")
	c.expectPayloads("store/a", "x")
}

func testAckRefusedOption(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{AckRefused: true})
	c := g.connectPaho(v311)
	c.publish("events//x", "dropped")
	c.publishMessage(message{Topic: "events/denied", QoS: 2})
	t.Require(g.backend.sentCount.Load() == 0, "a refused message reached the bus")
	g.expectPublishRefused(v5, message{Topic: "events//x"}, 0x90)
	g.backend.failCalls.Store(true)
	g.expectPublishRefused(v311, message{Topic: "events/a"}, 0x80)
}

// usePasswordAsSubject is an Options.Authenticate function that accepts any password except "wrong".
func usePasswordAsSubject(_ context.Context, info *mqttkube.ClientInfo) (mqttkube.Identity, error) {
	if string(info.Password) == "wrong" {
		return mqttkube.Identity{}, errors.New("wrong password")
	}
	return mqttkube.Identity{Subject: string(info.Password)}, nil
}

func testWrongCredentials(t *caseRun, v version) {
	g := t.startGatewayWith(mqttkube.Options{Authenticate: usePasswordAsSubject})
	owner := g.connect(connectOptions{version: v, clientID: "device", password: "right"})
	unauthorized := g.dialRaw(v)
	connect := connectOptions{clientID: "device", password: "wrong"}.toPacket()
	t.expectCode("CONNACK", unauthorized.tryConnect(connect), v.selectCode(0x86, 4))
	unauthorized.expectClosed()
	owner.publish("events/a", "still connected")
}

func testQuotas(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{Clients: 1, Subscriptions: 2}})
	c := g.connectPaho(v5)
	c.subscribe("events/a", 1)
	c.subscribe("events/b", 1)
	c.subscribe("events/b", 0)
	t.expectFilterRefused(c, v5, "events/c", 1, 0x97)
	t.expectRefusal("CONNACK", g.dialRaw(v5).tryConnect(connectOptions{clientID: "second"}.toPacket()), 0x97)
}

func testMissingFeatures(t *caseRun) {
	features := t.nativeBackend.Features()
	features.Replay, features.Respond = false, false
	g := t.startGatewayWithFeatures(mqttkube.Options{}, features)
	c := g.connect(connectOptions{})
	t.RequireEqual("Retain Available", c.connack.Properties.RetainAvailable, new(byte(0)))
	t.expectRefusal("SUBACK for $serve", c.trySubscribe("$serve/queries/a", 1), 0x83)
	t.expectRefusal("SUBACK for a replay", c.trySubscribeFrom("store/a", "first"), 0x83)
	t.expectRefusal("PUBACK for a retained event", c.tryPublish(message{Topic: "events/a", Payload: "x", QoS: 1, Retain: true}), 0x83)
	c.subscribe("store/a", 1)
	c.publish("store/a", "x")
	c.expectPayloads("store/a", "x")
}
