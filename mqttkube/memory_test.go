package mqttkube_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var kilobyte = strings.Repeat("x", 1000)

func TestBacklogOverflowIsCountedAndReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var counter metricCounter
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			Observe: counter.observe, Limits: mqttkube.Limits{SessionBytes: 50_000},
		})
		qos1Subscriber := connectClient(t, gateway, mqttkube.ClientInfo{ID: "qos1"}, "e")
		qos0Subscriber := connectClient(t, gateway, mqttkube.ClientInfo{ID: "qos0"})
		expectEqual(t, "SUBACK", qos0Subscriber.subscribe(mqttkube.Subscription{Filter: "e"}), nil)
		qos1Subscriber.setDeliverError(mqttkube.ErrFull)
		qos0Subscriber.setDeliverError(mqttkube.ErrFull)

		publisher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "publisher"})
		for range 100 {
			publisher.mustPublish(t, publisher.newPublication("e", kilobyte))
		}
		expectEqual(t, "the QoS 1 subscriber's disconnect code", qos1Subscriber.disconnectCode(), reason.QuotaExceeded)
		expectEqual(t, "the QoS 0 subscriber's disconnect code", qos0Subscriber.disconnectCode(), reason.Success)
		qos1Subscriber.Detach(reason.QuotaExceeded)
		qos0Subscriber.setDeliverError(nil)
		keptCount := len(qos0Subscriber.acknowledgeAll())
		if keptCount < 30 || keptCount > 50 {
			t.Fatalf("50,000 bytes held %d events of 1000", keptCount)
		}
		expectEqual(t, "drops", counter.getCount(mqttkube.OpDeliverEvents, mqttkube.StatusDropped), 200-keptCount)
		expectEqual(t, "bytes held at the end", gateway.Stats().HeldBytes, 0)
	})
}

func TestStalledSubscribersLeaveCapacityForAHealthyOne(t *testing.T) {
	for _, shared := range []bool{true, false} {
		t.Run(fmt.Sprint("shared topic ", shared), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const totalBytes, stalledCount, rounds, batchSize = 2 << 20, 100, 40, 200
				gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{TotalBytes: totalBytes}})
				name := func(i int) string {
					return "e/" + map[bool]string{true: "all", false: strconv.Itoa(i % stalledCount)}[shared]
				}
				for i := range stalledCount {
					p := connectClient(t, gateway, mqttkube.ClientInfo{ID: fmt.Sprint("stalled", i), SessionExpiry: time.Hour}, name(i))
					if i%2 == 0 { // the others take deliveries and never acknowledge
						p.setDeliverError(mqttkube.ErrFull)
					}
				}
				healthy := connectClient(t, gateway, mqttkube.ClientInfo{ID: "healthy", ReceiveMaximum: 10}, "e/#")
				publisher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "publisher"})
				for range rounds {
					for i := range batchSize {
						publisher.Publish(publisher.newPublication(name(i), kilobyte))
						if held := gateway.Stats().HeldBytes; held > totalBytes {
							t.Fatalf("%d bytes are held, over the limit of %d", held, totalBytes)
						}
					}
					expectEqual(t, "events for the healthy subscriber", len(healthy.acknowledgeAll()), batchSize)
					time.Sleep(10 * time.Millisecond)
				}
			})
		})
	}
}

func TestSlowStoreSubscriberHasBoundedBacklogAndMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		slow := connectClient(t, gateway, mqttkube.ClientInfo{ID: "slow", ReceiveMaximum: 50}, "store/s")
		publisher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "publisher"})
		for range 3 { // it falls behind, catches up and falls behind again
			var expected []string
			for range 10 {
				var batch []mqttkube.Publication
				for range 300 {
					expected = append(expected, strconv.Itoa(len(expected))+kilobyte)
					batch = append(batch, publisher.newPublication("store/s", expected[len(expected)-1]))
				}
				publisher.mustPublish(t, batch...)
			}
			if held := gateway.Stats().HeldBytes; held > 600_000 {
				t.Fatalf("%d bytes are held for one store subscriber", held)
			}
			expectEqual(t, "stored events", slow.acknowledgeAll(), expected)
		}
	})
}

func TestResumedSubscriberCanDrainAFullBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{SessionBytes: 50_000}})
		info := mqttkube.ClientInfo{ID: "device", SessionExpiry: time.Hour}
		device := connectClient(t, gateway, info, "e")
		publisher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "publisher"})
		publish := func(n int) {
			for range n {
				publisher.mustPublish(t, publisher.newPublication("e", kilobyte))
			}
		}
		publish(100)
		expectEqual(t, "the first disconnect code", device.disconnectCode(), reason.QuotaExceeded)

		device = connectClient(t, gateway, info)
		publish(1) // on a busy topic, it comes before any PUBACK can
		expectEqual(t, "the disconnect code before any acknowledgement", device.disconnectCode(), reason.Success)
		device.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: device.takeDeliveries()[0].ID})
		publish(2)
		expectEqual(t, "the disconnect code after a new drop", device.disconnectCode(), reason.QuotaExceeded)
	})
}

func TestRepliesAndStoredEventsLeaveCapacityForAHealthySubscriber(t *testing.T) {
	for _, prefix := range []string{"$reply/", "store/"} {
		t.Run(prefix, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const totalBytes = 4 << 20
				gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{TotalBytes: totalBytes}})
				for i := range 10 {
					id := fmt.Sprint("stalled", i)
					p := connectClient(t, gateway, mqttkube.ClientInfo{ID: id, SessionExpiry: time.Hour}, prefix+id+"/x")
					for range 100 {
						p.Publish(p.newPublication(prefix+id+"/x", strings.Repeat(kilobyte, 10)))
					}
					time.Sleep(time.Second)
				}
				if held := gateway.Stats().HeldBytes; held > totalBytes {
					t.Errorf("%d bytes are held, over the limit of %d", held, totalBytes)
				}
				healthy := connectClient(t, gateway, mqttkube.ClientInfo{ID: "healthy", ReceiveMaximum: 1}, "e")
				healthy.mustPublish(t, healthy.newPublication("e", "1"), healthy.newPublication("e", "2"))
				expectEqual(t, "events", healthy.acknowledgeAll(), []string{"1", "2"})
				if prefix == "store/" {
					last := connectClient(t, gateway, mqttkube.ClientInfo{ID: "stalled9", SessionExpiry: time.Hour})
					expectEqual(t, "stored events that waited for capacity", len(last.acknowledgeAll()), 100)
				}
			})
		})
	}
}

func TestManyStoreSubscriptionsShareTheSessionLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, channels = 100_000, 100
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{SessionBytes: limit}})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", ReceiveMaximum: 1})
		for i := range channels {
			name := fmt.Sprint("store/", i)
			expectEqual(t, "SUBACK", p.subscribe(mqttkube.Subscription{Filter: name, QoS: 1}), nil)
			p.mustPublish(t, p.newPublication(name, strings.Repeat(kilobyte, 10)))
		}
		if held := gateway.Stats().HeldBytes; held > limit {
			t.Fatalf("%d bytes are held, over the limit of %d", held, limit)
		}
		expectEqual(t, "stored events", len(p.acknowledgeAll()), channels)
	})
}

func TestNonEmptyBacklogShrinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const events, left = 70_000, 3
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", ReceiveMaximum: 1}, "e")
		before := measureLiveHeap()
		for i := range events {
			p.mustPublish(t, p.newPublication("e", strconv.Itoa(i)))
		}
		for range events - left {
			p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: p.takeDeliveries()[0].ID})
		}
		if heapBytes := measureLiveHeap() - before; heapBytes > 2<<20 {
			t.Errorf("a backlog of %d events takes %d bytes", left, heapBytes)
		}
		expectEqual(t, "the last events", p.acknowledgeAll(), []string{"69997", "69998", "69999"})
	})
}

func TestPublishCallsBeforeWaitBeforeItEvicts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{TotalBytes: 100_000}})
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "stalled"}, "e").setDeliverError(mqttkube.ErrFull)
		called := false
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", BeforeWait: func() { called = true }})
		for evicted := false; !evicted; {
			heldBytes := gateway.Stats().HeldBytes
			p.mustPublish(t, p.newPublication("e", kilobyte))
			evicted = gateway.Stats().HeldBytes < heldBytes
			expectEqual(t, "BeforeWait was called", called, evicted)
		}
	})
}
