package mqttkube_test

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const queueFilter = "$share/g/" + queueTopic

func TestRejectedMessageIsRedeliveredWithGrowingDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"}, queueFilter)
		p.mustPublish(t, p.newPublication(queueTopic, "poison"))
		for _, delay := range []time.Duration{250, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000} {
			got := p.takeDeliveries()
			expectEqual(t, "deliveries", len(got), 1)
			p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: got[0].ID, Err: reason.Unspecified})
			time.Sleep(delay*time.Millisecond - 1)
			p.mustPublish(t, p.newPublication(queueTopic, "good"))
			expectEqual(t, "messages during the delay", p.acknowledgeAll(), []string{"good"})
			time.Sleep(time.Nanosecond)
		}
	})
}

func TestSlowConsumerIsLimitedToItsPrefetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		producer := connectClient(t, gateway, mqttkube.ClientInfo{ID: "producer"})
		for i := range 1000 {
			producer.Publish(producer.newPublication(queueTopic, strconv.Itoa(i)))
		}
		synctest.Wait()
		slow := connectClient(t, gateway, mqttkube.ClientInfo{ID: "slow"}, queueFilter)
		expectEqual(t, "the slow consumer's messages", len(slow.takeDeliveries()), 32)
		fast := connectClient(t, gateway, mqttkube.ClientInfo{ID: "fast"}, queueFilter)
		expectEqual(t, "the fast consumer's messages", len(fast.acknowledgeAll()), 968)
		time.Sleep(30 * time.Second)
		expectEqual(t, "the messages that timed out", len(fast.acknowledgeAll()), 32)
		expectEqual(t, "more messages for the slow consumer", len(slow.takeDeliveries()), 0)
	})
}

func TestMessageTooLargeForEveryConsumerWaitsForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		small := connectClient(t, gateway, mqttkube.ClientInfo{ID: "small"}, queueFilter)
		small.setDeliverError(reason.PacketTooLarge)
		small.mustPublish(t, small.newPublication(queueTopic, "large"))
		time.Sleep(time.Hour)
		large := connectClient(t, gateway, mqttkube.ClientInfo{ID: "large"}, queueFilter)
		time.Sleep(30 * time.Second)
		expectEqual(t, "queue messages", large.acknowledgeAll(), []string{"large"})
	})
}

func TestIdleQueueFreesRemovedConsumers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		connected := connectClient(t, gateway, mqttkube.ClientInfo{ID: "steady"}, queueFilter)
		synctest.Wait()
		before := measureLiveHeap()
		for range 5000 {
			connectClient(t, gateway, mqttkube.ClientInfo{ID: "flapping"}, queueFilter).Detach(nil)
		}
		if heapGrowth := measureLiveHeap() - before; heapGrowth > 1<<20 {
			t.Fatalf("removed consumers still use %d bytes", heapGrowth)
		}
		connected.mustPublish(t, connected.newPublication(queueTopic, "job"))
		expectEqual(t, "queue messages", connected.acknowledgeAll(), []string{"job"})
	})
}
