package backendtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// publishPatterns are the patterns that Backend.Publish supports.
var publishPatterns = []topic.Pattern{topic.Events, topic.Store, topic.Queues}

var commonCases = []testCase{
	{Name: "common/ready", Run: func(t *caseRun) {
		features := t.Backend.Features()
		t.RequireNoError("Ready", t.Backend.Ready())
		for _, pattern := range publishPatterns {
			t.publishBatch(pattern, nil)
			t.publish(pattern, t.qualifyChannel("no-subscriber"), "1")
		}
		t.RequireEqual("Features after use", t.Backend.Features(), features)
	}},
	{Name: "common/invalid-channels", Run: testInvalidChannels},
	{Name: "common/unsupported-patterns", Run: func(t *caseRun) {
		for pattern := topic.Events; pattern <= topic.None; pattern++ {
			for _, call := range listCalls(t, pattern, t.channel) {
				if !call.supportsPattern {
					t.RequireError(fmt.Sprintf("%s on %v", call.method, pattern), call.run())
				}
			}
		}
	}},
	{Name: "common/pattern-isolation", Run: func(t *caseRun) {
		events := t.subscribe(topic.Events, t.qualifyChannel(">"))
		store := t.subscribe(topic.Store, t.channel)
		for _, pattern := range publishPatterns {
			t.publish(pattern, t.channel, pattern.String())
		}
		queue := t.addConsumer(t.channel)
		events.expectPayloads("events")
		store.expectPayloads("store")
		queue.expectPayloads("queues")
		queue.expectNoMessages()
		t.expectNoMessages(events, store)
	}},
	{Name: "common/close", Run: testClose},
}

// backendCall is a prepared call of a method of backend.Backend.
type backendCall struct {
	method string
	// supportsPattern is whether the contract allows the method on the call's pattern.
	supportsPattern bool
	run             func() error
}

// listCalls returns a call with pattern and channel for each method that takes a channel.
func listCalls(t *caseRun, pattern topic.Pattern, channel string) []backendCall {
	ctx := t.ContextWithTimeout(t.Timeout)
	source := backend.Source{Pattern: pattern, Channel: channel}
	isRequest := pattern == topic.Commands || pattern == topic.Queries
	calls := []backendCall{
		{method: "Publish", supportsPattern: pattern <= topic.Queues, run: func() error {
			return errors.Join(t.Backend.Publish(ctx, pattern, makeBatch(channel, "x"))...)
		}},
		{method: "Subscribe", supportsPattern: pattern <= topic.Store, run: func() error {
			_, err := t.Backend.Subscribe(ctx, source, func(context.Context, []backend.Message) {})
			return err
		}},
		{method: "Request", supportsPattern: isRequest, run: func() error {
			return t.Backend.Request(ctx, pattern, new(makeMessage(channel, "x")), func(backend.Response, error) {})
		}},
		{method: "Respond", supportsPattern: isRequest, run: func() error {
			_, err := t.Backend.Respond(ctx, source, func(context.Context, *backend.Message, func(backend.Response)) {})
			return err
		}},
	}
	if pattern == topic.Queues {
		calls = append(calls, backendCall{method: "Consume", supportsPattern: true, run: func() error {
			_, err := t.Backend.Consume(ctx, channel)
			return err
		}})
	}
	return calls
}

func testInvalidChannels(t *caseRun) {
	channels := []string{""}
	for _, name := range []string{
		"a b", "a\tb", "a\nb", "a..b", "a.", "\xff", "a*b", "*", ">", ">.a", "a/b", "a:b", "a;queues:b",
		strings.Repeat("n", 241), strings.Repeat("n", 9000),
	} {
		channels = append(channels, t.qualifyChannel(name))
	}
	for pattern := topic.Events; pattern <= topic.Queries; pattern++ {
		for _, channel := range channels {
			for _, call := range listCalls(t, pattern, channel) {
				checkChannel := topic.CheckChannel
				if call.method == "Subscribe" || call.method == "Respond" {
					checkChannel = topic.CheckChannelFilter
				}
				if call.supportsPattern && checkChannel(pattern, channel) != nil {
					t.RequireError(fmt.Sprintf("%s on %v %.40q", call.method, pattern, channel), call.run())
				}
			}
		}
	}

	events := t.subscribe(topic.Events, t.channel)
	store := t.subscribe(topic.Store, t.channel)
	for _, pattern := range publishPatterns {
		batch := makeBatch(t.channel, "1", "invalid", "2")
		batch[1].Channel = "a b"
		errs := t.Backend.Publish(t.Context(), pattern, batch)
		t.Require(len(errs) == 3 && errs[0] == nil && errs[1] != nil && errs[2] == nil && !errors.Is(errs[1], backend.ErrOutcomeUnknown),
			"a batch on %v with an invalid channel at index 1 returned %v, expected a definite error for that message only", pattern, errs)
	}
	events.expectPayloads("1", "2")
	store.expectPayloads("1", "2")
	t.addConsumer(t.channel).expectPayloads("1", "2")
}

func testClose(t *caseRun) {
	handlerEntered := make(chan struct{}, 1)
	var handlerReturned atomic.Bool
	t.addHandler(backend.Source{Pattern: topic.Store, Channel: t.channel}, func(ctx context.Context, _ []backend.Message) {
		handlerEntered <- struct{}{}
		<-ctx.Done()
		time.Sleep(t.quietPeriod)
		handlerReturned.Store(true)
	})
	t.publish(topic.Store, t.channel, "1")
	t.Receive("a call of the store handler", handlerEntered)
	queue := t.addConsumer(t.channel)
	receiveFailed := t.Go(func() {
		_, err := queue.Receive(t.Context(), 1)
		t.RequireError("a Receive that was blocked at Close", err)
	})
	pending := t.startPendingRequest()

	t.RequireNoError("Close", t.Backend.Close())
	t.Require(handlerReturned.Load(), "Close returned while a store handler was running")
	t.Receive("a blocked Receive to fail after Close", receiveFailed)
	t.expectRequestError("a request that was pending at Close", pending)
	t.RequireError("Ready after Close", t.Backend.Ready())
	for pattern := topic.Events; pattern <= topic.Queries; pattern++ {
		for _, call := range listCalls(t, pattern, t.channel) {
			t.RequireError(call.method+" after Close", call.run())
		}
	}
}
