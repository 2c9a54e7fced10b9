package backendtest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// inbox records the messages that a handler or responder receives.
type inbox struct {
	t    *caseRun
	name string
	// stop ends the subscription, if the inbox has exactly one.
	stop func()

	mu           sync.Mutex
	messages     []backend.Message
	appendSignal chan struct{}
}

func (t *caseRun) newInbox(name string) *inbox {
	return &inbox{t: t, name: name, appendSignal: make(chan struct{}, 1)}
}

func (t *caseRun) subscribe(pattern topic.Pattern, channel string) *inbox {
	return t.subscribeSource(backend.Source{Pattern: pattern, Channel: channel})
}

// subscribeFrom subscribes to the store channel t.channel at start.
func (t *caseRun) subscribeFrom(start backend.Start) *inbox {
	return t.subscribeSource(backend.Source{Pattern: topic.Store, Channel: t.channel, Start: start})
}

func (t *caseRun) subscribeSource(source backend.Source) *inbox {
	in := t.newInbox(fmt.Sprintf("the subscription to %v %s", source.Pattern, source.Channel))
	in.stop = t.addHandler(source, in.recordMessages)
	return in
}

// addHandler calls Subscribe and then cancels its context, which must not end the subscription.
func (t *caseRun) addHandler(source backend.Source, handle backend.Handler) (stop func()) {
	ctx, cancel := context.WithTimeout(t.Context(), t.Timeout)
	defer cancel()
	stop, err := t.Backend.Subscribe(ctx, source, handle)
	t.RequireNoError("Subscribe", err)
	return stop
}

// recordMessages is a backend.Handler.
func (in *inbox) recordMessages(_ context.Context, messages []backend.Message) {
	if len(messages) == 0 {
		in.t.Errorf("%s: the handler was called with no messages", in.name)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, m := range messages {
		if m.Channel != messages[0].Channel {
			in.t.Errorf("%s: one call of the handler has the channels %q and %q", in.name, messages[0].Channel, m.Channel)
		}
		in.messages = append(in.messages, m.Clone())
	}
	wait.Notify(in.appendSignal)
}

// echoRequest is a backend.Responder that records the request and responds with its payload.
func (in *inbox) echoRequest(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
	in.recordMessages(ctx, []backend.Message{*request})
	go reply(backend.Response{Executed: true, Body: request.Clone().Payload})
}

// peekMessages returns the recorded messages without removing them.
func (in *inbox) peekMessages() []backend.Message {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clip(in.messages)
}

// receiveMessages waits for the next count messages, and removes them.
func (in *inbox) receiveMessages(count int) []backend.Message {
	for len(in.peekMessages()) < count {
		in.t.Receive(fmt.Sprintf("%d messages on %s, which has %d", count, in.name, len(in.peekMessages())), in.appendSignal)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	received := in.messages[:count:count]
	in.messages = in.messages[count:]
	return received
}

// expectPayloads receives the next messages, which must have the expected payloads in order.
func (in *inbox) expectPayloads(expected ...string) []backend.Message {
	got := in.receiveMessages(len(expected))
	in.t.RequireEqual(in.name, extractPayloads(got), expected)
	return got
}

func (in *inbox) expectPayloadsInAnyOrder(expected ...string) []backend.Message {
	got := in.receiveMessages(len(expected))
	in.t.RequireEqual(in.name, slices.Sorted(slices.Values(extractPayloads(got))), slices.Sorted(slices.Values(expected)))
	return got
}

// expectNoMessages checks that every inbox is still empty after quietPeriod.
func (t *caseRun) expectNoMessages(inboxes ...*inbox) {
	time.Sleep(t.quietPeriod)
	for _, in := range inboxes {
		t.RequireEqual("unexpected messages on "+in.name, extractPayloads(in.peekMessages()), nil)
	}
}
