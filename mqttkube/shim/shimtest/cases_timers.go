package shimtest

import (
	"context"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// timerCases wait for a timer of the gateway or the host to fire.
var timerCases = []testCase{
	{Name: "sessions/keep-alive", Run: testKeepAliveTimeout},
	{Name: "sessions/expiry", Run: testSessionExpires},
	{Name: "sessions/credentials-expire", Run: testCredentialsExpire},
	{Name: "wills/delay", Run: testDelayedWill},
	{Name: "properties/expired", Run: testMessagesExpire},
	{Name: "requests/timeout", Run: testRequestTimeout},
	{Name: "queues/timeout", Run: testAckTimeout},
	{Name: "queues/timeout-to-other-consumer", Run: testAckTimeoutToOtherConsumer},
}

func testKeepAliveTimeout(t *caseRun) {
	g := t.startGateway()
	wills := t.subscribeNative(topic.Events, "wills")
	active := g.connect(connectOptions{keepAlive: 2})
	idle := g.connect(connectOptions{keepAlive: 2, will: &message{Topic: "wills", Payload: "will"}})
	t.WaitUntil("the idle client's will is published", func() bool {
		active.ping()
		return len(wills.messages) > 0
	})
	idle.expectDisconnectOrClose(0x8D)
	active.publish("events/a", "still connected")
}

func testSessionExpires(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: 1}
	c := g.connect(options)
	c.subscribe("events/a", 1)
	c.disconnect()
	t.WaitUntil("the session expires", func() bool {
		return g.Stats() == mqttkube.Stats{} && g.backend.subscriptionCount.Load() == 0
	})
	t.Require(!g.connect(options).connack.SessionPresent, "an expired session is present")
}

func testCredentialsExpire(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Authenticate: func(context.Context, *mqttkube.ClientInfo) (mqttkube.Identity, error) {
		return mqttkube.Identity{Expires: time.Now()}, nil
	}})
	g.connect(connectOptions{}).expectDisconnect(0xA0)
}

func testDelayedWill(t *caseRun) {
	g := t.startGateway()
	native := t.subscribeNative(topic.Events, "a")
	g.connect(connectOptions{sessionExpiry: longExpiry, will: &message{Topic: "events/a", Payload: "will"}, willDelay: 1}).closeSocket()
	native.expectPayloads("will")
}

func testMessagesExpire(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGateway()
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry}
	c, publisher := g.connect(options), g.connect(connectOptions{})
	c.subscribe("events/p", 1)
	c.subscribe("store/p", 1)
	c.disconnect()
	g.waitForConnections(1)
	for _, route := range publishRoutes {
		publisher.publishMessage(message{Topic: route.topic, Payload: "expired", QoS: 1, Expiry: 1})
		publisher.publish(route.topic, "unexpired")
	}
	publisher.publishMessage(message{Topic: "home/a/state", Payload: "expired", QoS: 1, Expiry: 1, Retain: true})
	// Wait for one second of the gateway's time: the will is published when its session expires.
	clock := t.subscribeNative(topic.Events, "clock")
	g.connect(connectOptions{sessionExpiry: 1, will: &message{Topic: "clock", Payload: "tick"}, willDelay: longExpiry}).closeSocket()
	clock.expectPayloads("tick")

	c = g.resumeSession(options)
	c.subscribe("$share/g/queues/p", 1)
	c.expectInAnyOrder("events/p unexpired", "store/p unexpired", "queues/p unexpired")
	g.expectRetained(v5, "home/+/state")
}

func testRequestTimeout(t *caseRun) {
	t.addNativeResponder(topic.Queries, "no-response")
	c := t.startGatewayWith(mqttkube.Options{RequestTimeout: time.Second}).connectRequester()
	for _, name := range []string{"queries/no-response", "commands/no-responder"} {
		c.sendRequest(name, "x", name)
		c.expectErrorResponse(name)
	}
	t.SetStep("with a Message Expiry")
	c = t.startGateway().connectRequester()
	c.publishMessage(message{
		Topic: "queries/no-response", Payload: "x", QoS: 1, ResponseTopic: c.replyTopic(), Correlation: "id", Expiry: 1,
	})
	c.expectErrorResponse("id")
}

var shortAckTimeout = mqttkube.Options{QueueAckTimeout: 300 * time.Millisecond}

func testAckTimeout(t *caseRun) {
	g := t.startGatewayWith(shortAckTimeout)
	c := g.connectConsumer(connectOptions{})
	t.publishNative(topic.Queues, "orders", "slow")
	first := c.expectUnacked("slow")
	redelivered := c.expectUnacked("slow")
	t.Require(redelivered.ID != first.ID, "the redelivery reuses packet id %d, which is still in flight", redelivered.ID)
	c.sendAck(packets.PUBACK, first.ID, 0)
	// The late PUBACK must not settle the second delivery, and later messages must still be delivered.
	t.publishNative(topic.Queues, "orders", "next")
	seen := map[string]bool{}
	for len(seen) < 2 {
		seen[c.receiveUnacked().Payload] = true
	}
	c.disconnect()
	g.expectQueued("orders", "slow", "next")
}

func testAckTimeoutToOtherConsumer(t *caseRun) {
	g := t.startGatewayWith(shortAckTimeout)
	stalled := g.connectConsumer(connectOptions{receiveMaximum: 1})
	t.publishNative(topic.Queues, "orders", "slow")
	late := stalled.expectUnacked("slow")
	other := g.connectConsumer(connectOptions{})
	other.expectUnacked("slow")
	other.disconnect()
	stalled.sendAck(packets.PUBACK, late.ID, 0)
	stalled.expectUnacked("slow")
}
