package shimtest

import (
	"context"
	"errors"
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestDeclineWorksThroughWrappers(t *testing.T) {
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	wrapped := &controlledBackend{Backend: &prefixedBackend{Backend: bus, prefix: "kit."}}
	_, err := wrapped.Respond(t.Context(), backend.Source{Pattern: topic.Commands, Channel: "a"},
		func(ctx context.Context, _ *backend.Message, _ func(backend.Response)) { backend.Decline(ctx) })
	if err != nil {
		t.Fatal(err)
	}
	result := make(chan error, 1)
	err = wrapped.Request(t.Context(), topic.Commands, &backend.Message{Channel: "a"}, func(_ backend.Response, err error) { result <- err })
	if err != nil {
		t.Fatal(err)
	}
	if err := testkit.Receive(t, result); !errors.Is(err, backend.ErrNoResponder) {
		t.Errorf("the declined request failed with %v, expected ErrNoResponder", err)
	}
}

func TestHandlerContextIsNotWrapped(t *testing.T) {
	bus := &handlerRecorder{}
	wrapped := &controlledBackend{Backend: &prefixedBackend{Backend: bus, prefix: "kit."}}
	_, err := wrapped.Subscribe(t.Context(), backend.Source{Pattern: topic.Events, Channel: "a", Group: "g"},
		func(ctx context.Context, _ []backend.Message) { backend.Decline(ctx) })
	if err != nil {
		t.Fatal(err)
	}
	ctx := &backend.DeclineContext{Context: t.Context()}
	bus.handle(ctx, []backend.Message{{Channel: "kit.a"}})
	if !ctx.Declined {
		t.Error("Declined is false after the handler called Decline")
	}
}

// handlerRecorder is a back end that only records the handler of a subscription.
type handlerRecorder struct {
	backend.Backend
	handle backend.Handler
}

func (r *handlerRecorder) Subscribe(_ context.Context, _ backend.Source, handle backend.Handler) (func(), error) {
	r.handle = handle
	return func() {}, nil
}
