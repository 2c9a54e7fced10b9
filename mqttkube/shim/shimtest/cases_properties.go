package shimtest

import (
	"slices"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
)

var propertyCases = slices.Concat(
	makeVersionCases("properties/qos", testQoSDowngrade),
	makeVersionCases("properties/payload-sizes", testPayloadSizes),
	[]testCase{
		{Name: "properties/to-tags", Run: testPropertiesToTags},
		{Name: "properties/from-tags", Run: testPropertiesFromTags},
		{Name: "properties/preserved", Run: testPropertiesPreserved},
		{Name: "properties/expiry-limit", Run: testMessageExpiryLimit},
	},
)

func testPropertiesToTags(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		native := t.subscribeNative(route.pattern, "p")
		c.publishMessage(message{Topic: route.topic, Payload: "body", QoS: 1, ContentType: "text/plain", User: []string{"b=1", "a=", "b=2"}})
		m := native.receiveMessage()
		t.RequireEqual("the body", string(m.Payload), "body")
		t.RequireEqual("the tags", t.decodeTags(m), []string{"a=", "b=2"})
	}
}

func testPropertiesFromTags(t *caseRun) {
	g := t.startGateway()
	c, clientV311 := g.connectPaho(v5), g.connectPaho(v311)
	clientV311.subscribe("events/p", 2)
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		c.subscribe(route.filter, 1)
		t.publishNativeBatch(route.pattern, mqttkube.Message{Channel: "p", Payload: []byte("body"), Native: &mqttkube.Native{
			Metadata: "meta", Tags: map[string]string{"b": "2", "a": "1", "bad": "\xff", "nul\x00": "x"},
		}})
		c.expectMessage(message{Topic: route.topic, Payload: "body", QoS: 1, User: []string{"a=1", "b=2", "kubemq-metadata=meta"}})
	}
	clientV311.expectMessage(message{Topic: "events/p", Payload: "body", QoS: 1})
	t.WaitUntil("the invalid tags are counted as dropped", func() bool {
		return g.countOperations(mqttkube.OpDeliverTag, mqttkube.StatusDropped) >= 2*len(publishRoutes)
	})
}

func testPropertiesPreserved(t *caseRun) {
	publisher := t.startGateway().connectPaho(v5)
	remote := t.startGateway()
	subscriber, clientV311 := remote.connectPaho(v5), remote.connectPaho(v311)
	clientV311.subscribe("events/p", 1)
	for _, route := range publishRoutes {
		t.SetStep("%v", route.pattern)
		subscriber.subscribe(route.filter, 1)
		sent := message{
			Topic: route.topic, Payload: "{}", QoS: 1, User: []string{"a=1", "b=é"}, ContentType: "application/json",
			UTF8: true, ResponseTopic: "responses/here", Correlation: "\x00\xff", Expiry: 1000,
		}
		publisher.publishMessage(sent)
		got := subscriber.receiveMessage()
		t.Require(got.Expiry > 0 && got.Expiry <= 1000, "the Message Expiry is %d, expected 1 to 1000", got.Expiry)
		got.Expiry = 1000
		got.ID = 0
		t.RequireEqual("the delivery", got, sent)
		publisher.publish(route.topic, "")
		subscriber.expectMessage(message{Topic: route.topic, QoS: 1})
	}
	clientV311.expectMessage(message{Topic: "events/p", Payload: "{}", QoS: 1})
}

func testMessageExpiryLimit(t *caseRun) {
	c := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{MessageExpiry: 500 * time.Second}}).connectPaho(v5)
	c.subscribe("events/a", 1)
	c.publishMessage(message{Topic: "events/a", QoS: 1, Expiry: 100_000})
	expiry := c.receiveMessage().Expiry
	t.Require(expiry > 0 && expiry <= 500, "the Message Expiry is %d, expected 1 to the limit of 500", expiry)
}

func testQoSDowngrade(t *caseRun, v version) {
	g := t.startGateway()
	publisher := g.connectPaho(v)
	for _, route := range fanOutRoutes {
		var subscribers [3]client
		for qos := range subscribers {
			subscribers[qos] = g.connectPaho(v)
			subscribers[qos].subscribe(route.filter, byte(qos))
		}
		expectDeliveries := func(publishQoS byte) {
			for qos, c := range subscribers {
				c.expectMessage(message{Topic: route.topic, Payload: "x", QoS: min(publishQoS, byte(qos))})
			}
		}
		for qos := range byte(3) {
			t.SetStep("%v at QoS %d", route.pattern, qos)
			publisher.publishMessage(message{Topic: route.topic, Payload: "x", QoS: qos})
			expectDeliveries(qos)
		}
		t.SetStep("%v from a native client", route.pattern)
		t.publishNative(route.pattern, "p", "x")
		expectDeliveries(1)
	}
}

func testPayloadSizes(t *caseRun, v version) {
	c := t.startGateway().connectPaho(v)
	c.subscribe("store/p", 1)
	for _, size := range []int{0, 1, 127, 128, 16_384, 70_000, 900_000} {
		t.SetStep("%d bytes", size)
		payload := make([]byte, size)
		for i := range payload {
			payload[i] = byte(i % 251)
		}
		c.publish("store/p", string(payload))
		c.expectPayloads("store/p", string(payload))
	}
}
