package mqttkube_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// countingOutbox counts deliveries, and keeps only the acknowledgements that are due for them.
type countingOutbox struct {
	delivered int
	pending   []mqttkube.Ack
}

func (s *countingOutbox) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	for i := range deliveries {
		s.delivered++
		if deliveries[i].QoS > 0 {
			s.pending = append(s.pending, mqttkube.Ack{Packet: reason.Puback, ID: deliveries[i].ID})
		}
	}
	return len(deliveries), nil
}
func (*countingOutbox) Acknowledge(mqttkube.Ack) {}
func (*countingOutbox) Flush()                   {}
func (*countingOutbox) Disconnect(error)         {}

type workload struct {
	name                       string
	qos                        byte
	batch, topics, subscribers int
	properties, persistent     bool
	// filterPerTopic gives each topic a subscription. Every second one has a wildcard.
	filterPerTopic bool
}

func (w workload) buildFilters() (filters []string) {
	if !w.filterPerTopic {
		return []string{"events/site/+/temp"}
	}
	for _, n := range rand.Perm(w.topics) { // a random order, so that memory locality does not help
		filters = append(filters, fmt.Sprint("events/site/", n, [...]string{"/temp", "/+"}[n%2]))
	}
	return filters
}

// startGateway returns a function that sends one batch from a publisher to every subscriber.
func (w workload) startGateway(tb testing.TB) (step func(), first *countingOutbox) {
	gateway := newGateway(tb, newBus(tb, embedded.Options{}), mqttkube.Options{
		Observe: func(mqttkube.Observation) {}, Limits: mqttkube.Limits{Subscriptions: w.topics},
	})
	connectOutbox := func(id string, outbox *countingOutbox) *mqttkube.Session {
		info := mqttkube.ClientInfo{ID: id, V311: w.persistent}
		session, err := gateway.Connect(context.Background(), info, outbox)
		expectEqual(tb, "Connect", err, nil)
		return session
	}
	outboxes, sessions := make([]countingOutbox, w.subscribers), make([]*mqttkube.Session, w.subscribers)
	for i := range outboxes {
		sessions[i] = connectOutbox(fmt.Sprint("subscriber", i), &outboxes[i])
		for _, filter := range w.buildFilters() {
			if err := sessions[i].Subscribe(context.Background(), mqttkube.Subscription{Filter: filter, QoS: w.qos})[0].Err; err != nil {
				tb.Fatal(err)
			}
		}
		sessions[i].Ready()
	}
	var block props.Block
	if w.properties {
		block = block.AppendUser("unit", "celsius").AppendUser("model", "th-200")
	}
	publications := make([]mqttkube.Publication, max(w.topics, w.batch))
	for i := range publications {
		name := fmt.Appendf(nil, "events/site/%d/temp", i%w.topics)
		publications[i] = mqttkube.Publication{Topic: name, Payload: []byte("21.5"), Properties: block, QoS: w.qos, ID: uint16(i%1000 + 1)}
	}
	publisher, next := connectOutbox("publisher", new(countingOutbox)), 0
	return func() {
		publisher.Publish(publications[next : next+w.batch]...)
		next = (next + w.batch) % len(publications)
		for i := range outboxes {
			if len(outboxes[i].pending) > 0 {
				sessions[i].Acknowledge(outboxes[i].pending...)
				outboxes[i].pending = outboxes[i].pending[:0]
			}
		}
	}, &outboxes[0]
}

var warmWorkloads = []workload{
	{name: "QoS0/one", batch: 1, topics: 1, subscribers: 1},
	{name: "QoS0/batch", batch: 50, topics: 1, subscribers: 1},
	{name: "QoS1/batch", qos: 1, batch: 50, topics: 1, subscribers: 1},
	{name: "QoS0/properties", batch: 50, topics: 1, subscribers: 1, properties: true},
	{name: "QoS0/fan-out", batch: 50, topics: 1, subscribers: 100},
}

func TestWarmRouteAllocatesNothing(t *testing.T) {
	for _, w := range warmWorkloads {
		step, subscriber := w.startGateway(t)
		// Under the race detector, sync.Pool drops some of its items, so the minimum counts.
		minAllocations := testing.AllocsPerRun(1, step)
		for range 49 {
			minAllocations = min(minAllocations, testing.AllocsPerRun(1, step))
		}
		expectEqual(t, w.name+": allocations", minAllocations, 0)
		expectEqual(t, w.name+": deliveries", subscriber.delivered, 100*w.batch)
	}
}

func BenchmarkSession(b *testing.B) {
	for _, w := range append(warmWorkloads,
		workload{name: "QoS1/persistent", qos: 1, batch: 50, topics: 1, subscribers: 1, persistent: true},
		workload{name: "QoS0/100-topics", batch: 50, topics: 100, subscribers: 1},
		workload{name: "QoS0/100-topics-fan-out", batch: 50, topics: 100, subscribers: 100},
		workload{name: "QoS0/100k-topics", batch: 50, topics: 100_000, subscribers: 1},
		workload{name: "QoS0/10k-filters", batch: 50, topics: 10_000, subscribers: 1, filterPerTopic: true},
		workload{name: "QoS0/100k-filters", batch: 50, topics: 100_000, subscribers: 1, filterPerTopic: true},
		workload{name: "QoS0/million-topics", batch: 50, topics: 1_000_000, subscribers: 1},
	) {
		b.Run(w.name, func(b *testing.B) {
			step, _ := w.startGateway(b)
			b.ReportAllocs()
			for b.Loop() {
				step()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*w.batch*w.subscribers), "ns/delivery")
		})
	}
}

// ackCounter is an Outbox that signals each time it has received batchSize acknowledgements.
type ackCounter struct {
	countingOutbox
	count, batchSize int
	batchDone        chan struct{}
}

func (a *ackCounter) Acknowledge(mqttkube.Ack) {
	a.count++
	if a.count%a.batchSize == 0 {
		a.batchDone <- struct{}{}
	}
}

// BenchmarkPublish compares the interfaces. Each iteration publishes a window of QoS 1 messages
// to one subscriber, in one call or one at a time, and waits for their results.
func BenchmarkPublish(b *testing.B) {
	const window = 200
	for _, name := range []string{"events/e", "store/s"} {
		batch := slices.Repeat([]mqttkube.Publication{{Topic: []byte(name), Payload: make([]byte, 64), QoS: 1, ID: 1}}, window)
		for _, method := range []string{"Session/batch", "Bridge/batch", "Session/single", "Pipeline/single"} {
			b.Run(strings.Split(name, "/")[0]+"/"+method, func(b *testing.B) {
				gateway := newGateway(b, newBus(b, embedded.Options{StoreBytes: 16 << 20}), mqttkube.Options{Observe: func(mqttkube.Observation) {}})
				subscriber, err := gateway.Connect(b.Context(), mqttkube.ClientInfo{ID: "subscriber"}, new(countingOutbox))
				expectEqual(b, "Connect", err, nil)
				expectEqual(b, "Subscribe", subscriber.Subscribe(b.Context(), mqttkube.Subscription{Filter: name})[0].Err, nil)
				subscriber.Ready()
				acks := &ackCounter{batchSize: window, batchDone: make(chan struct{}, 1)}
				session, err := gateway.Connect(b.Context(), mqttkube.ClientInfo{ID: "publisher"}, acks)
				expectEqual(b, "Connect", err, nil)
				pipeline := mqttkube.NewPipeline(b.Context(), gateway, appIdentity)
				onResult := func(err error) {
					if err != nil {
						b.Error(err)
					}
					acks.Acknowledge(mqttkube.Ack{})
				}
				b.ReportAllocs()
				for b.Loop() {
					switch method {
					case "Bridge/batch":
						if err := gateway.Publish(b.Context(), appIdentity, batch...); err != nil {
							b.Fatal(err)
						}
						continue
					case "Session/batch":
						session.Publish(batch...)
					case "Session/single":
						for i := range batch {
							session.Publish(batch[i : i+1]...)
						}
					default:
						for i := range batch {
							pipeline.Publish(batch[i], onResult)
						}
					}
					<-acks.batchDone
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*window), "ns/message")
			})
		}
	}
}
