package sidecar_test

import (
	"cmp"
	"context"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// testBus is a gateway on an in-memory bus. It wraps the back end to inject failures, and records the log.
type testBus struct {
	*embedded.Bus
	gateway *mqttkube.Gateway
	// publishFault, if set, is called for each message, which reaches the bus only if it returns nil.
	publishFault atomic.Pointer[func(*mqttkube.Message) error]
	errorCount   atomic.Int64

	mu  sync.Mutex
	log strings.Builder
}

func newTestBus(t testing.TB) *testBus {
	b := &testBus{Bus: embedded.InMemory(embedded.Options{})}
	var err error
	b.gateway, err = mqttkube.New(b, mqttkube.Options{
		Logger: b.newLogger(), Limits: mqttkube.Limits{PendingRequests: 2},
		Observe: func(o mqttkube.Observation) {
			if o.Status == mqttkube.StatusError {
				b.errorCount.Add(int64(o.Count))
			}
		},
	})
	requireNoError(t, err)
	t.Cleanup(func() {
		requireNoError(t, b.gateway.Shutdown(context.Background()))
		requireNoError(t, b.Close())
		if t.Failed() {
			t.Log(b.readLog())
		}
	})
	return b
}

func (b *testBus) Publish(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
	publishFault := b.publishFault.Load()
	if publishFault == nil {
		return b.Bus.Publish(ctx, pattern, batch)
	}
	errs := make([]error, len(batch))
	for i := range batch {
		errs[i] = (*publishFault)(&batch[i])
		if errs[i] == nil {
			if failed := b.Bus.Publish(ctx, pattern, batch[i:i+1]); failed != nil {
				errs[i] = failed[0]
			}
		}
	}
	return errs
}

func (b *testBus) setPublishFault(publishFault func(*mqttkube.Message) error) {
	b.publishFault.Store(&publishFault)
}

func (b *testBus) newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func (b *testBus) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.log.Write(line)
}

func (b *testBus) readLog() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.log.String()
}

// waitForLog waits until the log, which is written asynchronously, contains text at least count times.
func (b *testBus) waitForLog(t testing.TB, text string, count int) {
	t.Helper()
	testkit.WaitUntil(t, "the log contained "+text, func() bool { return strings.Count(b.readLog(), text) >= count })
}

func (b *testBus) dial(t testing.TB) *mqttkube.Client {
	client, err := mqttkube.Dial(t.Context(), b.gateway, mqttkube.ClientInfo{})
	requireNoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// subscribe returns a channel of the deliveries for filters.
func (b *testBus) subscribe(t testing.TB, filters ...string) <-chan mqttkube.Delivery {
	client := b.dial(t)
	deliveries := make(chan mqttkube.Delivery, 1<<14)
	for _, filter := range filters {
		requireNoError(t, client.Subscribe(t.Context(), filter, func(d mqttkube.Delivery) error {
			deliveries <- d
			return nil
		}))
	}
	return deliveries
}

// runningSidecar is a sidecar whose Run has been started.
type runningSidecar struct {
	*sidecar.Sidecar
	cancel        context.CancelFunc
	waitForResult func() error
}

// runSidecar starts Run on a new goroutine.
func (b *testBus) runSidecar(t testing.TB, broker string, options sidecar.Options) runningSidecar {
	options.Logger = cmp.Or(options.Logger, b.newLogger())
	instance, err := sidecar.New(b.gateway, broker, options)
	requireNoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- instance.Run(ctx) }()
	r := runningSidecar{Sidecar: instance, cancel: cancel, waitForResult: sync.OnceValue(func() error { return testkit.Receive(t, result) })}
	t.Cleanup(func() { _ = r.stop() })
	return r
}

// startSidecar is runSidecar, and then waits until the sidecar is ready.
func (b *testBus) startSidecar(t testing.TB, broker string, options sidecar.Options) runningSidecar {
	r := b.runSidecar(t, broker, options)
	r.waitUntilReady(t)
	return r
}

func (r runningSidecar) waitUntilReady(t testing.TB) {
	t.Helper()
	testkit.WaitUntil(t, "the sidecar was ready", func() bool { return r.Ready() == nil })
}

func (r runningSidecar) stop() error {
	r.cancel()
	return r.waitForResult()
}

// expectNumbers receives the payloads 0 to count-1 in order. It allows duplicates, but no gaps.
func expectNumbers(t testing.TB, deliveries <-chan mqttkube.Delivery, count int) {
	t.Helper()
	for expected := 0; expected < count; {
		got, err := strconv.Atoi(string(testkit.Receive(t, deliveries).Payload))
		if err != nil || got > expected {
			t.Fatalf("got message %d (%v) before %d", got, err, expected)
		}
		expected = max(expected, got+1)
	}
}

func expectPayloads(t testing.TB, deliveries <-chan mqttkube.Delivery, payloads ...string) {
	t.Helper()
	for _, expected := range payloads {
		if got := testkit.Receive(t, deliveries); string(got.Payload) != expected {
			t.Fatalf("the bus got %q on %s, expected %q", got.Payload, got.Topic, expected)
		}
	}
}
