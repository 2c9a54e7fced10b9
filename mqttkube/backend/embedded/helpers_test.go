package embedded_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strconv"
	"testing"

	"go.uber.org/goleak"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var discardLogger = slog.New(slog.DiscardHandler)

// testingT has the methods that testing.TB and rapid.T have in common.
type testingT interface {
	Helper()
	Fatalf(string, ...any)
	Cleanup(func())
	Context() context.Context
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func requireNoError(t testingT, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatalf("%v", err)
	}
}

func openBus(t testingT, directory string, options embedded.Options) *embedded.Bus {
	t.Helper()
	options.Logger = discardLogger
	bus, err := embedded.Open(directory, options)
	requireNoError(t, err)
	t.Cleanup(func() { _ = bus.Close() })
	return bus
}

func newInMemoryBus(t testingT, options embedded.Options) *embedded.Bus {
	bus := embedded.InMemory(options)
	t.Cleanup(func() { _ = bus.Close() })
	return bus
}

// makeNumberedMessages returns count messages whose payloads are consecutive numbers from first, padded to size bytes.
func makeNumberedMessages(channel string, first, count, size int) []backend.Message {
	batch := make([]backend.Message, count)
	for i := range batch {
		payload := strconv.AppendInt(make([]byte, 0, max(size, 8)), int64(first+i), 10)
		batch[i] = backend.Message{Channel: channel, Topic: channel, Sender: "test", QoS: 1, Payload: payload[:max(size, len(payload))]}
	}
	return batch
}

func publishMessages(t testingT, bus *embedded.Bus, pattern topic.Pattern, batch []backend.Message) {
	t.Helper()
	requireNoError(t, bus.Publish(t.Context(), pattern, batch)...)
}

func newConsumer(t testingT, bus *embedded.Bus, channel string) backend.Consumer {
	t.Helper()
	consumer, err := bus.Consume(t.Context(), channel)
	requireNoError(t, err)
	return consumer
}

// receiveJobs waits for exactly count queue messages.
func receiveJobs(t testingT, consumer backend.Consumer, count int) (jobs []backend.Job) {
	t.Helper()
	for len(jobs) < count {
		batch, err := consumer.Receive(t.Context(), count-len(jobs))
		requireNoError(t, err)
		jobs = append(jobs, batch...)
	}
	return jobs
}

func getLeases(jobs []backend.Job) []backend.Lease {
	leases := make([]backend.Lease, len(jobs))
	for i := range jobs {
		leases[i] = jobs[i].Lease
	}
	return leases
}

func ackJobs(t testingT, consumer backend.Consumer, jobs []backend.Job) {
	t.Helper()
	requireNoError(t, consumer.Settle(t.Context(), getLeases(jobs), nil))
}

// replayStore returns the messages of a store channel, from its oldest to lastSequence.
func replayStore(t testingT, bus *embedded.Bus, channel string, lastSequence uint64) (replayed []backend.Message) {
	t.Helper()
	done := make(chan struct{})
	source := backend.Source{Pattern: topic.Store, Channel: channel, Start: backend.Start{From: backend.FromFirst}}
	stop, err := bus.Subscribe(t.Context(), source, func(_ context.Context, messages []backend.Message) {
		for i := range messages {
			if messages[i].Sequence <= lastSequence {
				replayed = append(replayed, messages[i].Clone())
			}
			if messages[i].Sequence == lastSequence {
				close(done)
			}
		}
	})
	requireNoError(t, err)
	defer stop()
	<-done
	return replayed
}

func requireEqual[T comparable](t testingT, description string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Fatalf("%s: got %v, expected %v", description, actual, expected)
	}
}

func requireErrorIs(t testingT, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("got %v, expected %v", err, expected)
	}
}

func getQueueStats(t testingT, bus *embedded.Bus, channel string) embedded.QueueStats {
	t.Helper()
	queues, err := bus.Queues(channel)
	requireNoError(t, err)
	return append(queues, embedded.QueueStats{})[0]
}

func parsePayloadNumber(t testingT, m *backend.Message) uint64 {
	t.Helper()
	n, err := strconv.ParseUint(string(bytes.TrimRight(m.Payload, "\x00")), 10, 64)
	requireNoError(t, err)
	return n
}

func ignoreMessages(context.Context, []backend.Message) {}

func addSubscription(t testingT, bus *embedded.Bus, source backend.Source, handle backend.Handler) (stop func()) {
	t.Helper()
	stop, err := bus.Subscribe(t.Context(), source, handle)
	requireNoError(t, err)
	return stop
}

// startDraining receives the messages of a channel until the test ends, and acknowledges those of a queue.
func startDraining(t testing.TB, bus *embedded.Bus, pattern topic.Pattern, channel string, onReceived func(count int)) {
	if pattern == topic.Store {
		addSubscription(t, bus, backend.Source{Pattern: pattern, Channel: channel}, func(_ context.Context, messages []backend.Message) {
			onReceived(len(messages))
		})
		return
	}
	consumer, ctx := newConsumer(t, bus, channel), t.Context()
	go func() {
		for jobs, err := consumer.Receive(ctx, 200); err == nil; jobs, err = consumer.Receive(ctx, 200) {
			_ = consumer.Settle(ctx, getLeases(jobs), nil) // fails only if Receive fails too
			onReceived(len(jobs))
		}
	}()
}
