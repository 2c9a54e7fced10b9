package backendtest_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type (
	messages    = []backend.Message
	leases      = []backend.Lease
	publishFunc = func(messages) []error
	doneFunc    = func(backend.Response, error)
)

// fault holds hooks that make a correct back end violate its contract. The zero value changes nothing.
type fault struct {
	publish    func(publish publishFunc, batch messages) []error
	editSource func(*backend.Source)
	deliver    func(handle func(messages), batch messages)
	stop       func(stop func())
	receive    func(backend.Consumer, []backend.Job)
	settle     func(acked, requeued leases) (leases, leases)
	complete   func(done doneFunc, response backend.Response, err error)
	decline    func(reply func(backend.Response))
}

type faultyBackend struct {
	backend.Backend
	fault
}

func (b faultyBackend) Features() backend.Features {
	return backend.Features{Replay: true, Respond: true}
}

func (b faultyBackend) Publish(ctx context.Context, pattern topic.Pattern, batch messages) []error {
	publish := func(batch messages) []error { return b.Backend.Publish(ctx, pattern, batch) }
	if b.publish == nil {
		return publish(batch)
	}
	return b.publish(publish, batch)
}

func (b faultyBackend) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (func(), error) {
	if b.editSource != nil {
		b.editSource(&source)
	}
	stop, err := b.Backend.Subscribe(ctx, source, func(ctx context.Context, batch messages) {
		if b.deliver == nil {
			handle(ctx, batch)
		} else {
			b.deliver(func(batch messages) { handle(ctx, batch) }, batch)
		}
	})
	if b.stop != nil {
		return func() { b.stop(stop) }, err
	}
	return stop, err
}

func (b faultyBackend) Request(ctx context.Context, pattern topic.Pattern, request *backend.Message, done doneFunc) error {
	if b.complete == nil {
		return b.Backend.Request(ctx, pattern, request, done)
	}
	return b.Backend.Request(ctx, pattern, request, func(response backend.Response, err error) { b.complete(done, response, err) })
}

// Respond hides backend.Decline from the wrapped back end, so without a fault it acts like one that does not support it.
func (b faultyBackend) Respond(ctx context.Context, source backend.Source, handle backend.Responder) (func(), error) {
	return b.Backend.Respond(ctx, source, func(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
		declineContext := &backend.DeclineContext{Context: ctx}
		handle(declineContext, request, reply)
		if declineContext.Declined && b.decline != nil {
			b.decline(reply)
		}
	})
}

func (b faultyBackend) Consume(ctx context.Context, channel string) (backend.Consumer, error) {
	consumer, err := b.Backend.Consume(ctx, channel)
	return faultyConsumer{Consumer: consumer, fault: b.fault}, err
}

type faultyConsumer struct {
	backend.Consumer
	fault
}

func (c faultyConsumer) Receive(ctx context.Context, limit int) ([]backend.Job, error) {
	jobs, err := c.Consumer.Receive(ctx, limit)
	if c.receive != nil {
		c.receive(c.Consumer, jobs)
	}
	return jobs, err
}

func (c faultyConsumer) Settle(ctx context.Context, acked, requeued leases) error {
	if c.settle != nil {
		acked, requeued = c.settle(acked, requeued)
	}
	return c.Consumer.Settle(ctx, acked, requeued)
}

// editBatch returns a fault that publishes the result of edit in place of each batch.
func editBatch(edit func(messages) messages) fault {
	return fault{publish: func(publish publishFunc, batch messages) []error { return publish(edit(slices.Clone(batch))) }}
}

func editMessages(edit func(*backend.Message)) fault {
	return editBatch(func(batch messages) messages {
		for i := range batch {
			edit(&batch[i])
		}
		return batch
	})
}

// delayPublish returns a fault that reports success at once, and publishes the results of copyMessage a millisecond later.
func delayPublish(copyMessage func(*backend.Message) backend.Message) fault {
	return fault{publish: func(publish publishFunc, batch messages) []error {
		var copies messages
		for i := range batch {
			copies = append(copies, copyMessage(&batch[i]))
		}
		time.AfterFunc(time.Millisecond, func() { publish(copies) })
		return nil
	}}
}

// checkWithFault runs the cases that start with prefix on the embedded bus with f injected.
func checkWithFault(t *testing.T, f fault, prefix string) (err error) {
	synctest.Test(t, func(t *testing.T) {
		err = backendtest.Check(t, backendtest.Harness{New: func(t testing.TB) backendtest.Bus {
			dataDirectory := t.TempDir()
			openBackend := func() backend.Backend {
				bus, err := embedded.Open(dataDirectory, embedded.Options{})
				if err != nil {
					t.Fatal(err)
				}
				return faultyBackend{Backend: bus, fault: f}
			}
			return backendtest.Bus{Backend: openBackend(), Reopen: openBackend}
		}}, prefix)
		time.Sleep(time.Second) // run the timers of delayPublish
	})
	return err
}

func TestKitDetectsFaultyBackends(t *testing.T) {
	for _, row := range []struct {
		name, detectedBy string
		fault            fault
	}{
		{"truncates a batch", "events/order", editBatch(func(batch messages) messages { return batch[:min(len(batch), 512)] })},
		{"reorders", "queues/order", editBatch(func(batch messages) messages {
			slices.Reverse(batch)
			return batch
		})},
		{"duplicates", "store/order", editBatch(func(batch messages) messages { return append(batch, batch[0]) })},
		{"drops properties", "queues/fields", editMessages(func(m *backend.Message) { m.Properties = nil })},
		{"drops the expiry", "events/fields", editMessages(func(m *backend.Message) { m.Expires = time.Time{} })},
		{"writes to borrowed bytes", "events/fields", editMessages(func(m *backend.Message) { clear(m.Payload) })},
		{"keeps borrowed bytes", "store/fields", delayPublish(func(m *backend.Message) backend.Message { return *m })},
		{"acknowledges early", "bus/reopen", delayPublish((*backend.Message).Clone)},
		{"discards publish errors", "common/invalid-channels", fault{publish: func(publish publishFunc, batch messages) []error {
			publish(batch)
			return nil
		}}},
		{"ignores groups", "events/groups", fault{editSource: func(s *backend.Source) { s.Group = "" }}},
		{"starts one sequence late", "store/from-sequence", fault{editSource: func(s *backend.Source) { s.Start.Sequence++ }}},
		{"always replays", "store/only-new", fault{editSource: func(s *backend.Source) { s.Start.From = backend.FromFirst }}},
		{"skips a stored event", "store/slow-handler", fault{deliver: func(handle func(messages), batch messages) {
			handle(slices.DeleteFunc(slices.Clone(batch), func(m backend.Message) bool { return m.Sequence == 700 }))
		}}},
		{"does not stop", "events/stop", fault{stop: func(func()) {}}},
		{"never redelivers", "queues/again", fault{settle: func(acked, _ leases) (leases, leases) { return acked, nil }}},
		{"discards requeued messages", "queues/requeue-never-discards", fault{settle: func(acked, requeued leases) (leases, leases) {
			return append(acked, requeued...), nil
		}}},
		{"ignores acknowledgements", "queues/order", fault{settle: func(_, requeued leases) (leases, leases) { return nil, requeued }}},
		{"settles on delivery", "queues/requeue-to-head", fault{receive: func(c backend.Consumer, jobs []backend.Job) {
			for _, job := range jobs {
				_ = c.Settle(context.Background(), leases{job.Lease}, nil)
			}
		}}},
		{"completes a request twice", "requests/routing", fault{complete: func(done doneFunc, response backend.Response, err error) {
			done(response, err)
			done(response, err)
		}}},
		{"does not report timeouts", "requests/cancel-and-timeout", fault{complete: func(done doneFunc, response backend.Response, err error) {
			if err == nil {
				done(response, nil)
			}
		}}},
		{"fails a declined request", "requests/decline", fault{decline: func(reply func(backend.Response)) {
			reply(backend.Response{Error: "declined"})
		}}},
	} {
		t.Run(row.name, func(t *testing.T) {
			if err := checkWithFault(t, fault{}, row.detectedBy); err != nil {
				t.Fatalf("the back end fails without a fault: %v", err)
			}
			if err := checkWithFault(t, row.fault, row.detectedBy); err == nil || !strings.HasPrefix(err.Error(), row.detectedBy) {
				t.Errorf("Check returned %v, expected a failure of %s", err, row.detectedBy)
			}
		})
	}
}

func TestUnknownPrefixIsAnError(t *testing.T) {
	if err := backendtest.Check(t, backendtest.Harness{}, "queue/"); err == nil {
		t.Error("Check returned nil for a prefix that matches no case")
	}
}
