package shimtest

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var gatewayCases = []testCase{
	{Name: "gateways/events", Run: testEventsAcrossGateways},
	{Name: "gateways/queues", Run: testQueuesAcrossGateways},
	{Name: "gateways/consumer-failover", Run: testConsumerFailover},
	{Name: "gateways/retained", Run: testRetainedAcrossGateways},
	{Name: "gateways/serve", Run: func(t *caseRun) { checkMQTTRequester(t, t.startGateway(), t.startGateway()) }},
	{Name: "gateways/replay", Run: testReplayAcrossGateways},
	{Name: "shutdown/acknowledges", Run: testShutdownAcknowledges},
	{Name: "shutdown/under-churn", Run: testShutdownUnderChurn},
	{Name: "outage/recovers", Run: testOutageRecovery},
}

func testEventsAcrossGateways(t *caseRun) {
	clients := []*rawClient{t.startGateway().connect(connectOptions{}), t.startGateway().connect(connectOptions{version: v311})}
	for _, route := range fanOutRoutes {
		for _, c := range clients {
			c.subscribe(route.filter, 1)
		}
		for _, publisher := range clients {
			publisher.publishPipelined(route.topic, makePayloads(1, 50)...)
			for _, c := range clients {
				c.expectPayloads(route.topic, makePayloads(1, 50)...)
			}
		}
	}
}

func testQueuesAcrossGateways(t *caseRun) {
	a, b := t.startGateway(), t.startGateway()
	options := connectOptions{receiveMaximum: 1}
	checkCompetingConsumers(t, a.connectConsumer(options), b.connectConsumer(options), 40)
	a.stop()
	b.expectQueued("orders")
}

func testConsumerFailover(t *caseRun) {
	a, b := t.startGateway(), t.startGateway()
	c := a.connectConsumer(connectOptions{})
	c.publishPipelined("queues/orders", makePayloads(1, 20)...)
	c.expectQueueMessages(makePayloads(1, 5)...)
	c.ping()
	a.stop()
	remaining := b.connectConsumer(connectOptions{})
	remaining.expectQueueMessages(makePayloads(6, 20)...)
	remaining.disconnect()
	b.expectQueued("orders")
}

func testRetainedAcrossGateways(t *caseRun) {
	t.skipUnlessReplay()
	a, b := t.startGateway(), t.startGateway()
	for i, g := range []*testGateway{a, b} {
		c := g.connectPaho(v5)
		c.publishRetained("home/a/state", g.address)
		c.publishRetained("home/b/state", []string{"soon cleared", ""}[i])
		// The gateways share one log, so a gateway that has this marker has every earlier message.
		c.publishRetained("markers/"+g.address, "x")
	}
	for _, g := range []*testGateway{a, b} {
		t.WaitUntil("the gateway has every retained message", func() bool { return g.Stats().RetainedMessages == 3 })
		probe := g.connectPaho(v5)
		t.WaitUntil("the last marker is retained", func() bool {
			probe.subscribe("markers/"+b.address, 1)
			probe.publish("markers/"+b.address, sentinel)
			return probe.receiveMessage().Retain
		})
		g.expectRetained(v5, "home/+/state", "home/a/state "+b.address)
	}
}

func testReplayAcrossGateways(t *caseRun) {
	t.skipUnlessReplay()
	publisher, c := t.startGateway().connect(connectOptions{}), t.startGateway().connect(connectOptions{})
	publisher.publishPipelined("store/a", makePayloads(1, 20)...)
	t.expectCode("SUBACK", c.trySubscribeFrom("store/a", "seq:11"), 1)
	publisher.publish("store/a", "21")
	c.expectSequences(11, 21)
}

func testShutdownAcknowledges(t *caseRun) {
	g := t.startGateway()
	c, clientV311 := g.connect(connectOptions{}), g.connect(connectOptions{version: v311})
	unblock := g.blockPublishes()
	for i, payload := range makePayloads(1, 100) {
		c.sendMessage(message{Topic: "queues/orders", Payload: payload, QoS: 1, ID: uint16(i + 1)})
	}
	c.ping()
	shutdownResult := make(chan error, 1)
	go func() { shutdownResult <- g.Shutdown(t.newContext()) }()
	t.WaitUntil("the gateway is shutting down", func() bool { return g.Ready() != nil })
	unblock()
	for id := range uint16(100) {
		c.expectAck(packets.PUBACK, id+1, 0)
	}
	c.expectDisconnect(0x8B)
	clientV311.expectClosed()
	t.RequireNoError("Shutdown", t.Receive("Shutdown to return", shutdownResult))
	g.expectQueued("orders", makePayloads(1, 100)...)
}

// startConnectionChurn repeatedly connects clients to address and closes their
// sockets, until stop is called or the host stops.
func startConnectionChurn(t *caseRun, address string) (stop func()) {
	var running sync.WaitGroup
	var stopped atomic.Bool
	stop = func() {
		stopped.Store(true)
		running.Wait()
	}
	t.Cleanup(stop)
	for range 2 {
		connect, err := v5.encodePacket(connectOptions{clientID: t.newClientID()}.toPacket())
		t.RequireNoError("encoding CONNECT", err)
		running.Go(func() {
			for range 2000 {
				if stopped.Load() || connectAndClose(address, connect, t.Timeout) != nil {
					return
				}
			}
		})
	}
	return stop
}

// connectAndClose sends the encoded CONNECT, and closes the socket after the first byte of the CONNACK.
func connectAndClose(address string, connect []byte, timeout time.Duration) error {
	socket, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer socket.Close()
	_ = socket.SetDeadline(time.Now().Add(timeout)) // the read reports a broken connection
	_, _ = socket.Write(connect)
	_, err = io.CopyN(io.Discard, socket, 1)
	return err
}

func testShutdownUnderChurn(t *caseRun) {
	g := t.startGateway()
	receiveRequest := t.addNativeResponder(topic.Commands, "a")
	if t.Features.SilentSockets {
		g.dialHost()
	}
	c := g.connectConsumer(connectOptions{})
	c.subscribe(c.replyTopic(), 1)
	t.publishNative(topic.Queues, "orders", "leased")
	c.expectUnacked("leased")
	c.sendRequest("commands/a", "pending", "id")
	receiveRequest()
	stopChurn := startConnectionChurn(t, g.address)
	t.WaitUntil("more than 20 clients have connected", func() bool {
		return g.countOperations(mqttkube.OpConnect, mqttkube.StatusSuccess) > 20
	})
	g.stop()
	stopChurn()
	c.expectErrorResponse("id")
	c.expectDisconnect(0x8B)
	g.expectQueued("orders", "leased")
	t.closeBackends() // their goroutines may have inherited the gateway's label
	t.WaitUntil("no goroutine of the gateway or the host is left", func() bool { return g.countGoroutines() == 0 })
}

func testOutageRecovery(t *caseRun) {
	t.SkipUnless(t.bus.Interrupt != nil, "Bus.Interrupt")
	g := t.startGateway()
	c := g.connect(connectOptions{})
	responder := g.connectResponder("$serve/queries/a")
	responder.subscribe("$serve/commands/a", 1)
	var subscribers []*rawClient
	for _, route := range publishRoutes {
		subscriber := g.connect(connectOptions{})
		subscriber.subscribe(route.filter, 1)
		subscribers = append(subscribers, subscriber)
	}
	c.subscribe(c.replyTopic(), 1)
	c.publish("store/p", "before")
	c.sendRequest("queries/a", "pending", "id")
	responder.receiveMessage()

	restore := sync.OnceFunc(t.bus.Interrupt())
	t.Cleanup(restore)
	t.expectCode("PUBACK during the outage", c.tryPublish(message{Topic: "events/lost", Payload: "x", QoS: 1}), 0x80)
	c.expectErrorResponse("id")
	restore()

	t.WaitUntil("the gateway is ready again", func() bool { return g.Ready() == nil })
	for _, route := range durableRoutes {
		t.WaitUntil("a publish succeeds", func() bool {
			return c.tryPublish(message{Topic: route.topic, Payload: "after", QoS: 1}).code == 0
		})
	}
	subscribers[1].expectPayloads("store/p", "before", "after")
	subscribers[2].expectPayloads("queues/p", "after")
	// Events and requests are lost until their subscriptions have recovered.
	for _, name := range []string{"events/p", "queries/a", "commands/a"} {
		receiver := responder
		if name == "events/p" {
			receiver = subscribers[0]
		}
		receiver.buffered = nil
		t.WaitUntil(name+" is delivered again", func() bool {
			c.tryPublish(message{Topic: name, Payload: name, QoS: 1, ResponseTopic: c.replyTopic()})
			receiver.ping()
			return len(receiver.buffered) > 0 && receiver.buffered[len(receiver.buffered)-1].Payload == name
		})
	}
}
