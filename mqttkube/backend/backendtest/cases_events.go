package backendtest

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var eventCases = slices.Concat(makeSubscriptionCases(topic.Events), []testCase{
	{Name: "events/wildcards", Run: func(t *caseRun) {
		singleLevel := t.subscribe(topic.Events, t.qualifyChannel("*.t"))
		multiLevel := t.subscribe(topic.Events, t.qualifyChannel("a.>"))
		exact := t.subscribe(topic.Events, t.qualifyChannel("a"))
		for _, name := range []string{"a", "a.t", "a.t.u", "ab.t", "A.u"} {
			t.publish(topic.Events, t.qualifyChannel(name), name)
		}
		singleLevel.expectPayloadsInAnyOrder("a.t", "ab.t")
		for _, m := range multiLevel.expectPayloadsInAnyOrder("a.t", "a.t.u") {
			t.RequireEqual("the channel of a message that matches a wildcard", m.Channel, t.qualifyChannel(string(m.Payload)))
		}
		exact.expectPayloads("a")
		t.expectNoMessages(singleLevel, multiLevel, exact)
	}},
	{Name: "events/groups", Run: func(t *caseRun) {
		group := t.newInbox("two members of one group")
		for _, filter := range []string{t.channel, t.qualifyChannel("*")} {
			t.addHandler(backend.Source{Channel: filter, Group: t.namespace + " one"}, group.recordMessages)
		}
		otherGroup := t.subscribeSource(backend.Source{Channel: t.channel, Group: t.namespace + "_one"})
		ungrouped := t.subscribe(topic.Events, t.channel)
		payloads := makePayloads(1, 50)
		t.publish(topic.Events, t.channel, payloads...)
		group.expectPayloadsInAnyOrder(payloads...)
		otherGroup.expectPayloads(payloads...)
		ungrouped.expectPayloads(payloads...)
		t.expectNoMessages(group, otherGroup, ungrouped)
	}},
	{Name: "events/inline", Run: func(t *caseRun) {
		t.SkipUnless(t.Backend.Features().Inline, "Features.Inline")
		type contextKey struct{}
		var calledWithContext atomic.Bool
		t.addHandler(backend.Source{Channel: t.channel}, func(ctx context.Context, _ []backend.Message) {
			calledWithContext.Store(ctx.Value(contextKey{}) != nil)
		})
		t.Backend.Publish(context.WithValue(t.Context(), contextKey{}, true), topic.Events, makeBatch(t.channel, "1"))
		t.Require(calledWithContext.Load(), "Publish returned before the handler was called with its context")
	}},
})

// makeSubscriptionCases returns the cases that apply to both Events and Store.
func makeSubscriptionCases(pattern topic.Pattern) []testCase {
	prefix := pattern.String() + "/"
	return []testCase{
		{Name: prefix + "fields", Run: func(t *caseRun) {
			in := t.subscribe(pattern, t.channel)
			samples := t.makeSamples()
			t.publishBatch(pattern, samples)
			t.requireSameMessages(in.receiveMessages(len(samples)), samples)
		}},
		{Name: prefix + "order", Run: func(t *caseRun) {
			a, b := t.qualifyChannel("a"), t.qualifyChannel("b")
			inboxes := []*inbox{t.subscribe(pattern, a), t.subscribe(pattern, a), t.subscribe(pattern, b)}
			expected := publishInterleaved(t, pattern, a, b)
			for _, in := range inboxes {
				in.expectPayloads(expected...)
			}
			t.expectNoMessages(inboxes...)
		}},
		{Name: prefix + "concurrent", Run: func(t *caseRun) {
			in := t.subscribe(pattern, t.channel)
			checkConcurrentPublishers(t, pattern, in.receiveMessages)
			t.expectNoMessages(in)
		}},
		{Name: prefix + "active-after-subscribe", Run: func(t *caseRun) {
			for _, name := range makePayloads(0, 19) {
				in := t.subscribe(pattern, t.qualifyChannel(name))
				t.publish(pattern, t.qualifyChannel(name), "1", "2")
				in.expectPayloads("1", "2")
				in.stop()
			}
		}},
		{Name: prefix + "only-new", Run: func(t *caseRun) {
			early := t.subscribe(pattern, t.channel)
			for _, payload := range makePayloads(1, 3) {
				late := t.subscribe(pattern, t.channel)
				t.publish(pattern, t.channel, payload)
				late.expectPayloads(payload)
				early.expectPayloads(payload)
			}
		}},
		{Name: prefix + "stop", Run: func(t *caseRun) {
			stopped := t.subscribe(pattern, t.channel)
			active := t.subscribe(pattern, t.channel)
			selfStopping := t.newInbox("a handler that calls stop")
			var stop atomic.Pointer[func()]
			stopAndRecord := func(ctx context.Context, messages []backend.Message) {
				(*stop.Load())()
				selfStopping.recordMessages(ctx, messages)
			}
			stop.Store(new(t.addHandler(backend.Source{Pattern: pattern, Channel: t.channel}, stopAndRecord)))
			stopped.stop()
			t.publish(pattern, t.channel, "1")
			selfStopping.expectPayloads("1")
			t.publish(pattern, t.channel, "2")
			active.expectPayloads("1", "2")
			t.expectNoMessages(stopped, selfStopping)
		}},
	}
}

// publishInterleaved publishes batches of several sizes whose messages alternate
// between channelA and channelB, and returns the payloads that each channel gets.
func publishInterleaved(t *caseRun, pattern topic.Pattern, channelA, channelB string) (payloads []string) {
	for _, size := range []int{1, 1, 2, 400, 1, 50, 1} {
		var batch []backend.Message
		for _, payload := range makePayloads(len(payloads)+1, len(payloads)+size) {
			batch = append(batch, makeMessage(channelA, payload), makeMessage(channelB, payload))
			payloads = append(payloads, payload)
		}
		t.publishBatch(pattern, batch)
	}
	return payloads
}

// checkConcurrentPublishers publishes to t.channel from several goroutines, and
// checks that receiveMessages returns the messages of each goroutine in order.
func checkConcurrentPublishers(t *caseRun, pattern topic.Pattern, receiveMessages func(count int) []backend.Message) {
	senders, payloads := makePayloads(1, 4), makePayloads(1, 50)
	var publishers []<-chan struct{}
	for _, sender := range senders {
		publishers = append(publishers, t.Go(func() {
			for chunk := range slices.Chunk(payloads, 5) {
				batch := makeBatch(t.channel, chunk...)
				for i := range batch {
					batch[i].Sender = sender
				}
				t.publishBatch(pattern, batch)
			}
		}))
	}
	for _, done := range publishers {
		t.Receive("a publisher to finish", done)
	}
	payloadsBySender := map[string][]string{}
	for _, m := range receiveMessages(len(senders) * len(payloads)) {
		payloadsBySender[m.Sender] = append(payloadsBySender[m.Sender], string(m.Payload))
	}
	for _, sender := range senders {
		t.RequireEqual("the messages of sender "+sender, payloadsBySender[sender], payloads)
	}
}
