package mqttkube_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// receivedNumbers holds the payload numbers that one client id has received, by pattern, without retransmissions.
type receivedNumbers map[topic.Pattern][]int

// recordDeliveries records and acknowledges the deliveries so far, and reports whether there were any.
func (l receivedNumbers) recordDeliveries(p *testClient) bool {
	p.mu.Lock()
	deliveries := p.deliveries
	p.deliveries = nil
	p.mu.Unlock()
	for _, d := range deliveries {
		n, _ := strconv.Atoi(strings.TrimRight(string(d.Payload), "x"))
		if !d.Dup || !slices.Contains(l[d.Pattern], n) {
			l[d.Pattern] = append(l[d.Pattern], n)
		}
		p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: d.ID})
	}
	return len(deliveries) > 0
}

// disruptConnection randomly stalls, drops and takes over the connection of p until stop is closed.
func (l receivedNumbers) disruptConnection(t testingT, gateway *mqttkube.Gateway, p *testClient, info mqttkube.ClientInfo, random *rand.Rand, stop chan struct{}) *testClient {
	for {
		select {
		case <-stop:
			p.setDeliverError(nil)
			return p
		case <-time.After(time.Millisecond):
		}
		switch random.IntN(10) {
		case 0:
			p.Detach(reason.Unspecified)
			fallthrough
		case 1:
			old := p
			info.ReceiveMaximum = uint16(1 + random.IntN(40))
			p = connectClient(t, gateway, info)
			l.recordDeliveries(old)
		case 2:
			p.setDeliverError(mqttkube.ErrFull)
		case 3:
			_ = p.subscribe(mqttkube.Subscription{Filter: "store/s", QoS: 1})
		case 4:
			p.Unsubscribe(queueFilter)
			_ = p.subscribe(mqttkube.Subscription{Filter: queueFilter, QoS: 1})
		default:
			p.setDeliverError(nil)
			l.recordDeliveries(p)
		}
	}
}

// The goroutines wake at the same instants of the bubble's clock, so they run concurrently.
func TestConcurrentReconnectsLoseNothing(t *testing.T) {
	for _, remote := range []bool{false, true} {
		t.Run(fmt.Sprint("remote ", remote), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { testConcurrentReconnects(t, remote) })
		})
	}
}

func testConcurrentReconnects(t *testing.T, remote bool) {
	const subscribers, count = 4, 1500
	bus := newBus(t, embedded.Options{})
	bus.remote = remote
	gateway := newGateway(t, bus, mqttkube.Options{})
	var running sync.WaitGroup
	stop, clients, received := make(chan struct{}), make([]*testClient, subscribers), make([]receivedNumbers, subscribers)
	for i := range subscribers {
		info := mqttkube.ClientInfo{ID: fmt.Sprint("s", i), SessionExpiry: time.Hour}
		clients[i], received[i] = connectClient(t, gateway, info, "e", "store/s", queueFilter), receivedNumbers{}
		running.Go(func() {
			clients[i] = received[i].disruptConnection(t, gateway, clients[i], info, rand.New(rand.NewPCG(1, uint64(i))), stop)
		})
	}

	var sent []int
	var publisher *testClient
	for n := range count {
		if n%100 == 0 {
			publisher = connectClient(t, gateway, mqttkube.ClientInfo{ID: "publisher"})
		}
		sent = append(sent, n)
		payload := strconv.Itoa(n)
		event := publisher.newPublication("e", payload)
		event.Retain = n%7 == 0 || n == count-1
		publisher.Publish(event, publisher.newPublication("store/s", payload+strings.Repeat(kilobyte, 8)), publisher.newPublication(queueTopic, payload))
		if n%5 == 0 {
			time.Sleep(time.Millisecond)
		}
	}
	close(stop)
	running.Wait()
	for progressed := true; progressed; {
		time.Sleep(2 * time.Second)
		progressed = false
		for i, p := range clients {
			progressed = received[i].recordDeliveries(p) || progressed
		}
	}

	var queueMessages []int
	for _, l := range received {
		expectEqual(t, "events", l[topic.Events], sent)
		expectEqual(t, "stored events", l[topic.Store], sent)
		queueMessages = append(queueMessages, l[topic.Queues]...)
	}
	slices.Sort(queueMessages)
	expectEqual(t, "queue messages", slices.Compact(queueMessages), sent)
	expectEqual(t, "the retained value", readRetainedOnNewGateway(t, bus, "e"), []string{strconv.Itoa(count - 1)})
	expectEqual(t, "bytes held at the end", gateway.Stats().HeldBytes, 0)
}
