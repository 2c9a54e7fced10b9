package shimtest

import (
	"slices"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var sessionCases = slices.Concat(
	makeVersionCases("sessions/persistent", testPersistentSession),
	makeVersionCases("sessions/unsubscribe", testUnsubscribe),
	makeVersionCases("sessions/other-subject", testSessionOfOtherSubject),
	[]testCase{
		{Name: "sessions/assigned-id", Run: testAssignedClientID},
		{Name: "sessions/expiry-interval", Run: testSessionExpiryInterval},
		{Name: "sessions/connection-info", Run: testConnectionInfo},
		{Name: "options/identifiers", Run: testSubscriptionIdentifiers},
		{Name: "options/no-local", Run: testNoLocal},
		{Name: "options/replaced", Run: testReplacedSubscription},
	},
)

func testPersistentSession(t *caseRun, v version) {
	g := t.startGateway()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	t.Require(!c.connack.SessionPresent, "a new session is present")
	c.subscribe("events/a", 1)
	c.disconnect()
	t.publishNative(topic.Events, "a", makePayloads(1, 5)...)
	c = g.resumeSession(options)
	c.expectPayloads("events/a", makePayloads(1, 5)...)
	c.disconnect()

	for _, expiry := range []uint32{0, longExpiry} {
		options.sessionExpiry = expiry
		c = g.connect(options)
		t.Require(!c.connack.SessionPresent, "a session is present after a clean start")
		c.subscribe("events/+/last", 1)
		t.publishNative(topic.Events, "a", "for the old session")
		t.publishNative(topic.Events, "a.last", sentinel)
		c.expectPayloads("events/a/last", sentinel)
		c.disconnect()
	}
}

func testUnsubscribe(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connect(connectOptions{version: v})
	c.subscribe("events/a", 1)
	c.subscribe("events/+", 0)
	expectedCodes := map[version][]byte{v5: {0, 0x11, 0x11}, v311: nil}
	t.RequireEqual("the codes of UNSUBACK", c.unsubscribe("events/a", "events/never", "events//bad"), expectedCodes[v])
	for _, payload := range []string{"x", sentinel} {
		c.publish("events/a", payload)
		c.expectMessage(message{Topic: "events/a", Payload: payload})
	}
	c.unsubscribe("events/+")
	t.WaitUntil("the gateway has no bus subscription", func() bool { return g.backend.subscriptionCount.Load() == 0 })
}

// testSessionOfOtherSubject checks that a client with other credentials can neither take over nor clear a session.
func testSessionOfOtherSubject(t *caseRun, v version) {
	g := t.startGatewayWith(mqttkube.Options{Authenticate: usePasswordAsSubject})
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry, password: "alice"}
	c := g.connect(options)
	c.subscribe("events/a", 1)
	expectTakeoverRefused := func() {
		for _, expiry := range []uint32{longExpiry, 0} {
			unauthorized := g.dialRaw(v)
			connect := connectOptions{clientID: options.clientID, sessionExpiry: expiry, password: "mallory"}.toPacket()
			t.expectCode("CONNACK", unauthorized.tryConnect(connect), v.selectCode(0x87, 5))
			unauthorized.expectClosed()
			t.RequireEqual("the deliveries to the other subject", unauthorized.buffered, nil)
		}
	}
	expectTakeoverRefused()
	c.ping()
	c.disconnect()
	t.publishNative(topic.Events, "a", "backlog")
	expectTakeoverRefused()
	g.resumeSession(options).expectPayloads("events/a", "backlog")
}

func testAssignedClientID(t *caseRun) {
	g := t.startGateway()
	var ids []string
	for range 2 {
		c := g.dialRaw(v5)
		t.expectCode("CONNACK", c.tryConnect(connectOptions{}.toPacket()), 0)
		c.id = c.connack.Properties.AssignedClientID
		t.Require(c.id != "" && !slices.Contains(ids, c.id), "the assigned client id is %q, expected a non-empty one not in %q", c.id, ids)
		c.subscribe(c.replyTopic(), 1)
		ids = append(ids, c.id)
	}
	t.expectCode("CONNACK for a clean 3.1.1 session", g.dialRaw(v311).tryConnect(connectOptions{}.toPacket()), 0)
	refusal := g.dialRaw(v311).tryConnect(connectOptions{sessionExpiry: longExpiry}.toPacket())
	t.Require(refusal.code != 0, "a persistent 3.1.1 session was opened without an id")
}

func testSessionExpiryInterval(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{SessionExpiry: 100 * time.Second}})
	options := connectOptions{clientID: "device", sessionExpiry: longExpiry}
	c := g.connect(options)
	t.RequireEqual("the Session Expiry Interval in CONNACK", c.connack.Properties.SessionExpiryInterval, new(uint32(100)))
	c.sendPackets(&packets.Disconnect{Properties: &packets.Properties{SessionExpiryInterval: new(uint32(0))}})
	c.expectClosed()
	t.Require(!g.connect(options).connack.SessionPresent, "the session is present after a DISCONNECT with expiry 0")

	c = g.connect(connectOptions{})
	c.sendPackets(&packets.Disconnect{Properties: &packets.Properties{SessionExpiryInterval: new(uint32(10))}})
	c.expectDisconnect(0x82)
}

func testConnectionInfo(t *caseRun) {
	g := t.startGateway()
	c := g.connect(connectOptions{clientID: "device", password: "p"})
	t.expectCode("SUBACK", c.trySubscribe("$share/pool/queues/a/b", 2), 1)
	got := g.Connections()[0]
	t.RequireEqual("the connection", got, mqttkube.Connection{
		ClientID: "device", Username: "label", RemoteAddr: c.socket.LocalAddr().String(), ConnectedAt: got.ConnectedAt, CleanStart: true,
		Subscriptions: []mqttkube.ActiveSubscription{
			{Filter: "$share/pool/queues/a/b", QoS: 1, Pattern: topic.Queues, Channel: "a.b", Group: "pool"},
		},
	})
}

func testSubscriptionIdentifiers(t *caseRun) {
	c := t.startGateway().connect(connectOptions{})
	c.subscribeWithOptions(2, packets.SubOptions{Topic: "t/+/s", QoS: 1})
	c.subscribeWithOptions(268_435_455, packets.SubOptions{Topic: "t/#", QoS: 1})
	for _, payload := range []string{"x", sentinel} {
		c.publish("t/a/s", payload)
		got := map[int]string{}
		for range 2 {
			m := c.receiveMessage()
			got[m.SubscriptionID] = m.Payload
		}
		t.RequireEqual("the payloads by identifier", got, map[int]string{2: payload, 268_435_455: payload})
	}
}

func testNoLocal(t *caseRun) {
	g := t.startGateway()
	c, other := g.connect(connectOptions{}), g.connect(connectOptions{})
	for _, route := range fanOutRoutes {
		c.subscribeWithOptions(0, packets.SubOptions{Topic: route.filter, QoS: 1, NoLocal: true})
		other.subscribe(route.filter, 1)
		c.publish(route.topic, "own")
		other.expectPayloads(route.topic, "own")
		other.publish(route.topic, "another's")
		other.expectPayloads(route.topic, "another's")
		c.expectPayloads(route.topic, "another's")
	}
}

func testReplacedSubscription(t *caseRun) {
	c := t.startGateway().connect(connectOptions{})
	c.subscribeWithOptions(1, packets.SubOptions{Topic: "store/a", QoS: 1})
	c.subscribeWithOptions(2, packets.SubOptions{Topic: "store/a"})
	for _, payload := range []string{"x", sentinel} {
		c.publish("store/a", payload)
		c.expectMessage(message{Topic: "store/a", Payload: payload, SubscriptionID: 2})
	}
}
