package shimtest

import (
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// faultInjectionCases interrupt a stream of messages repeatedly, at points chosen with a fixed random seed.
var faultInjectionCases = slices.Concat(
	makeVersionCases("upheaval/subscriber", testSubscriberReconnects),
	makeVersionCases("upheaval/qos2-publisher", testQoS2PublisherReconnects),
	makeVersionCases("upheaval/publish-and-disconnect", testPublishAndDisconnect),
	[]testCase{
		{Name: "upheaval/consumers", Run: testConsumerFailures},
		{Name: "upheaval/retained", Run: testSubscribeDuringRetainedPublishes},
		{Name: "upheaval/stalled-store", Run: testStalledStoreSubscriber},
	},
)

func newSeededRandom() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

func testSubscriberReconnects(t *caseRun, v version) {
	const messageCount, batchSize = 600, 50
	g := t.startGateway()
	random := newSeededRandom()
	for _, route := range fanOutRoutes {
		options := connectOptions{version: v, clientID: route.topic, sessionExpiry: longExpiry, receiveMaximum: 16}
		c := g.connect(options)
		c.subscribe(route.filter, 1)
		for highest, sent := 0, 0; highest < messageCount; {
			if sent < messageCount && sent-highest < batchSize {
				t.publishNative(route.pattern, "p", makePayloads(sent+1, sent+batchSize)...)
				sent += batchSize
			}
			m := c.receiveMessage()
			n, err := strconv.Atoi(m.Payload)
			t.RequireNoError("parsing the payload", err)
			t.Require(n == highest+1 || n <= highest && m.Dup,
				"got %v with DUP %t after %d, expected the next or a duplicate", m, m.Dup, highest)
			highest = max(highest, n)
			if n == highest && random.IntN(30) == 0 {
				c.closeSocket()
				options.receiveMaximum = uint16(1 + random.IntN(32))
				c = g.resumeSession(options)
			}
		}
	}
}

func testQoS2PublisherReconnects(t *caseRun, v version) {
	const roundCount, window = 20, 10
	g := t.startGateway()
	random := newSeededRandom()
	options := connectOptions{version: v, clientID: "device", sessionExpiry: longExpiry}
	native := t.subscribeNative(topic.Store, "a")
	c := g.connect(options)
	for round := range roundCount {
		makeBatch := func(dup bool) (batch []packets.Packet) {
			for i, payload := range makePayloads(round*window+1, round*window+window) {
				batch = append(batch, message{Topic: "store/a", Payload: payload, QoS: 2, ID: uint16(i + 1), Dup: dup}.toPacket())
			}
			return batch
		}
		c.sendPackets(makeBatch(false)[:random.IntN(window+1)]...)
		if random.IntN(2) == 0 { // otherwise the next CONNECT takes the session over
			c.closeSocket()
		}
		c = g.resumeSession(options)
		c.sendPackets(makeBatch(true)...)
		for id := range uint16(window) {
			c.expectAck(packets.PUBREC, id+1, 0)
		}
		for id := range uint16(window) {
			c.sendAck(packets.PUBREL, id+1, 0)
			c.expectAck(packets.PUBCOMP, id+1, 0)
		}
	}
	c.publish("store/a", sentinel)
	native.expectPayloads(append(makePayloads(1, roundCount*window), sentinel)...)
}

// testPublishAndDisconnect publishes at QoS 0 and disconnects without waiting, like a command-line client.
func testPublishAndDisconnect(t *caseRun, v version) {
	g := t.startGateway()
	for _, route := range publishRoutes {
		native := t.subscribeNative(route.pattern, "p")
		c := g.connect(connectOptions{version: v, will: &message{Topic: route.topic, Payload: "will"}})
		var batch []packets.Packet
		for _, payload := range makePayloads(1, 200) {
			batch = append(batch, message{Topic: route.topic, Payload: payload}.toPacket())
		}
		c.sendPackets(append(batch, &packets.Disconnect{})...)
		c.closeSocket()
		native.expectPayloads(makePayloads(1, 200)...)
		g.connect(connectOptions{clientID: c.id}).publish(route.topic, sentinel)
		native.expectPayloads(sentinel)
	}
}

func testConsumerFailures(t *caseRun) {
	const messageCount = 150
	g := t.startGateway()
	random := newSeededRandom()
	t.publishNative(topic.Queues, "orders", makePayloads(1, messageCount)...)
	options := [2]connectOptions{
		{clientID: "persistent", sessionExpiry: longExpiry, receiveMaximum: 5},
		{clientID: "clean", receiveMaximum: 3},
	}
	consumers := [2]*rawClient{g.connectConsumer(options[0]), g.connectConsumer(options[1])}
	// A second filter on the same queue must not duplicate messages.
	consumers[0].subscribe("$share/other/queues/orders", 1)
	acked, rejected := map[string]bool{}, map[string]bool{}
	for len(acked) < messageCount {
		c, m := receiveFromEither(consumers[0], consumers[1])
		t.Require(!acked[m.Payload], "message %s was redelivered after its PUBACK", m.Payload)
		switch choice := random.IntN(25); {
		case choice == 0:
			i := slices.Index(consumers[:], c)
			c.ping() // the host must read the earlier acknowledgements before the takeover
			consumers[i] = g.connectConsumer(options[i])
		case choice == 1 && !rejected[m.Payload]:
			rejected[m.Payload] = true
			c.sendAck(packets.PUBACK, m.ID, 0x80)
		default:
			acked[m.Payload] = true
			c.sendAck(packets.PUBACK, m.ID, 0)
		}
	}
	for _, c := range consumers {
		c.disconnect()
	}
	g.expectQueued("orders")
}

// testSubscribeDuringRetainedPublishes checks that a subscriber gets the newest message last, whenever it subscribes.
func testSubscribeDuringRetainedPublishes(t *caseRun) {
	const roundCount, window = 15, 20
	t.skipUnlessReplay()
	g := t.startGateway()
	publisher, observer := g.connect(connectOptions{}), g.connect(connectOptions{})
	observer.subscribe("a", 1)
	for round := range roundCount {
		c := g.connect(connectOptions{})
		payloads := makePayloads(round*window+1, round*window+window)
		for i, payload := range payloads {
			publisher.sendMessage(message{Topic: "a", Payload: payload, QoS: 1, ID: uint16(i + 1), Retain: i%3 != 0})
		}
		c.subscribe("a", 1)
		for i := range payloads {
			publisher.expectAck(packets.PUBACK, uint16(i+1), 0)
		}
		observer.expectPayloads("a", payloads...)
		publisher.publish("a", sentinel)
		observer.expectPayloads("a", sentinel)
		var got []string
		for m := c.receiveMessage(); m.Payload != sentinel; m = c.receiveMessage() {
			got = append(got, m.Payload)
		}
		t.Require(len(got) > 0 && got[len(got)-1] == payloads[window-1], "the subscriber got %v, expected %s last", got, payloads[window-1])
		c.disconnect()
	}
}

// testStalledStoreSubscriber subscribes at QoS 0, so the only backpressure on the host is a socket that is not read.
func testStalledStoreSubscriber(t *caseRun) {
	const messageCount = 12_000
	c := t.startGatewayWith(smallSessionLimit).connect(connectOptions{})
	c.subscribe("store/a", 0)
	payloads := makePaddedPayloads(1, messageCount)
	for batch := range slices.Chunk(payloads, 1000) {
		t.publishNative(topic.Store, "a", batch...)
	}
	c.expectPayloads("store/a", payloads...)
}
