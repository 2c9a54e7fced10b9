package mqttkube_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testingT is the part of testing.T that rapid.T also has.
type testingT interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

var (
	discardLogger = slog.New(slog.DiscardHandler)
	errBusDown    = errors.New("dial tcp 192.0.2.7: secret detail")
)

// faultyBus is a bus whose publishes can be refused or blocked.
type faultyBus struct {
	*embedded.Bus
	remote bool
	down   atomic.Bool
	// refusesEvents fails only the Events pattern. With failsAfterEvents, such a refusal also sets down.
	refusesEvents, failsAfterEvents atomic.Bool
	unblocked                       atomic.Pointer[chan struct{}]
}

func newBus(t testingT, options embedded.Options) *faultyBus {
	bus := &faultyBus{Bus: embedded.InMemory(options)}
	t.Cleanup(func() { _ = bus.Close() })
	return bus
}

func (b *faultyBus) Features() mqttkube.Features {
	features := b.Bus.Features()
	features.Inline = !b.remote
	return features
}

// blockPublishes blocks every publish that is not inline until release is called.
func (b *faultyBus) blockPublishes() (release func()) {
	unblocked := make(chan struct{})
	b.unblocked.Store(&unblocked)
	return sync.OnceFunc(func() { close(unblocked) })
}

func (b *faultyBus) Publish(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
	if unblocked := b.unblocked.Load(); unblocked != nil && (b.remote || pattern != topic.Events) {
		select {
		case <-*unblocked:
		case <-ctx.Done():
		}
	}
	if pattern == topic.Events && b.refusesEvents.Load() {
		b.down.Store(b.failsAfterEvents.Load())
		return backend.FailAll(len(batch), reason.NotAuthorized)
	}
	if b.down.Load() || ctx.Err() != nil {
		return backend.FailAll(len(batch), errBusDown)
	}
	return b.Bus.Publish(ctx, pattern, batch)
}

func newGateway(t testingT, bus mqttkube.Backend, options mqttkube.Options) *mqttkube.Gateway {
	t.Helper()
	if options.Logger == nil {
		options.Logger = discardLogger
	}
	gateway, err := mqttkube.New(bus, options)
	if err != nil {
		t.Fatalf("New: %v", err)
	}
	t.Cleanup(func() { _ = gateway.Shutdown(context.Background()) })
	return gateway
}

// testClient is a connection whose Outbox records what the gateway writes. The methods that
// read those records call synctest.Wait first, so they need a synctest bubble.
type testClient struct {
	*mqttkube.Session
	lastID  uint16
	flushes atomic.Int32

	mu         sync.Mutex
	deliveries []mqttkube.Delivery
	acks       []mqttkube.Ack
	cause      error
	deliverErr error
}

func connectClient(t testingT, gateway *mqttkube.Gateway, info mqttkube.ClientInfo, filters ...string) *testClient {
	t.Helper()
	p := new(testClient)
	var err error
	p.Session, err = gateway.Connect(context.Background(), info, p)
	if err != nil {
		t.Fatalf("connect %q: %v", info.ID, err)
	}
	p.Ready()
	for _, filter := range filters {
		if err := p.subscribe(mqttkube.Subscription{Filter: filter, QoS: 1}); err != nil {
			t.Fatalf("subscribe to %q: %v", filter, err)
		}
	}
	return p
}

func (p *testClient) subscribe(s mqttkube.Subscription) error {
	defer p.Ready()
	return p.Subscribe(context.Background(), s)[0].Err
}

func (p *testClient) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.deliverErr != nil {
		return 0, p.deliverErr
	}
	for _, d := range deliveries {
		d.Payload, d.Properties = bytes.Clone(d.Payload), bytes.Clone(d.Properties)
		p.deliveries = append(p.deliveries, d)
	}
	return len(deliveries), nil
}

func (p *testClient) Acknowledge(a mqttkube.Ack) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.acks = append(p.acks, a)
}

func (p *testClient) Flush() { p.flushes.Add(1) }

func (p *testClient) Disconnect(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cause = cause
}

// setDeliverError sets the error that Deliver returns from now on.
func (p *testClient) setDeliverError(err error) {
	p.mu.Lock()
	p.deliverErr = err
	p.mu.Unlock()
	if err == nil {
		p.Ready()
	}
}

func (p *testClient) takeDeliveries() (result []mqttkube.Delivery) {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	result, p.deliveries = p.deliveries, nil
	return result
}

func (p *testClient) takeAcks() (result []mqttkube.Ack) {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	result, p.acks = p.acks, nil
	return result
}

func (p *testClient) disconnectCode() reason.Code {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	return reason.Of(p.cause)
}

// acknowledgeAll acknowledges deliveries until no more arrive, and returns their payloads.
func (p *testClient) acknowledgeAll() (payloads []string) {
	for batch := p.takeDeliveries(); len(batch) > 0; batch = p.takeDeliveries() {
		for _, d := range batch {
			payloads = append(payloads, string(d.Payload))
			if d.QoS > 0 {
				p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: d.ID})
			}
		}
	}
	return payloads
}

// newPublication returns a QoS 1 publish with the client's next packet id.
func (p *testClient) newPublication(name, payload string) mqttkube.Publication {
	p.lastID = p.lastID%65535 + 1
	return mqttkube.Publication{Topic: []byte(name), Payload: []byte(payload), QoS: 1, ID: p.lastID}
}

// publishAndGetCodes returns the reason codes of all acknowledgements since the last call.
func (p *testClient) publishAndGetCodes(publications ...mqttkube.Publication) (codes []reason.Code) {
	p.Publish(publications...)
	for _, a := range p.takeAcks() {
		codes = append(codes, reason.Of(a.Err))
	}
	return codes
}

func (p *testClient) mustPublish(t testingT, publications ...mqttkube.Publication) {
	t.Helper()
	expectEqual(t, "acknowledgements", p.publishAndGetCodes(publications...), make([]reason.Code, len(publications)))
}

// metricCounter sums the counts that Options.Observe receives.
type metricCounter struct {
	mu     sync.Mutex
	counts map[mqttkube.Observation]int
}

func (c *metricCounter) observe(o mqttkube.Observation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[mqttkube.Observation]int{}
	}
	c.counts[mqttkube.Observation{Operation: o.Operation, Status: o.Status}] += o.Count
}

func (c *metricCounter) getCount(operation mqttkube.Operation, status mqttkube.Status) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[mqttkube.Observation{Operation: operation, Status: status}]
}

func expectEqual[T any](t testingT, description string, got, expected T) {
	t.Helper()
	if diff := cmp.Diff(expected, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-expected +got):\n%s", description, diff)
	}
}

func measureLiveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second collection empties the sync.Pools
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
