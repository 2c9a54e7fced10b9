package backendtest

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var storeCases = slices.Concat(makeSubscriptionCases(topic.Store), []testCase{
	{Name: "store/from-sequence", Run: func(t *caseRun) {
		fillStore(t, 5)
		first := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 1})
		middle := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 4})
		next := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 6})
		pastEnd := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 100})
		t.publish(topic.Store, t.channel, "6", "7")
		t.requireSequences(first.expectPayloads(makePayloads(1, 7)...), 1)
		t.requireSequences(middle.expectPayloads(makePayloads(4, 7)...), 4)
		next.expectPayloads("6", "7")
		pastEnd.expectPayloads("6", "7")
		t.expectNoMessages(first, middle, next, pastEnd)
	}},
	{Name: "store/replay", Run: func(t *caseRun) {
		t.SkipUnless(t.Backend.Features().Replay, "Features.Replay")
		subscribeAll := func(since time.Time) (fromFirst, fromLast, fromTime *inbox) {
			return t.subscribeFrom(backend.Start{From: backend.FromFirst}), t.subscribeFrom(backend.Start{From: backend.FromLast}),
				t.subscribeFrom(backend.Start{From: backend.FromTime, Time: since})
		}
		emptyFromFirst, emptyFromLast, emptyFromTime := subscribeAll(time.Unix(1, 0))
		stored := fillStore(t, 5)
		fromFirst, fromLast, fromTime := subscribeAll(stored[2].Time)
		t.publish(topic.Store, t.channel, "6")
		for _, in := range []*inbox{emptyFromFirst, emptyFromLast, emptyFromTime, fromFirst} {
			in.expectPayloads(makePayloads(1, 6)...)
		}
		fromLast.expectPayloads("5", "6")
		fromTime.expectPayloads(makePayloads(3, 6)...)
		t.expectNoMessages(emptyFromFirst, emptyFromLast, emptyFromTime, fromFirst, fromLast, fromTime)
	}},
	{Name: "store/catch-up", Run: func(t *caseRun) {
		fillStore(t, 1)
		published := t.Go(func() {
			for payloads := range slices.Chunk(makePayloads(2, 1001), 50) {
				t.publish(topic.Store, t.channel, payloads...)
			}
		})
		in := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 1})
		t.requireSequences(in.expectPayloads(makePayloads(1, 1001)...), 1)
		t.Receive("the publisher to finish", published)
	}},
	{Name: "store/slow-handler", Run: func(t *caseRun) {
		fast := t.subscribe(topic.Store, t.channel)
		slow := t.newInbox("a handler that blocked")
		unblock := make(chan struct{})
		var activeCalls atomic.Int32
		t.addHandler(backend.Source{Pattern: topic.Store, Channel: t.channel}, func(ctx context.Context, messages []backend.Message) {
			defer activeCalls.Add(-1)
			if activeCalls.Add(1) > 1 {
				t.Errorf("calls of a store handler overlap")
			}
			select {
			case <-unblock:
				slow.recordMessages(ctx, messages)
			case <-ctx.Done():
			}
		})
		payloads := makePayloads(1, 2000)
		for chunk := range slices.Chunk(payloads, 500) {
			t.publish(topic.Store, t.channel, chunk...)
		}
		fast.expectPayloads(payloads...)
		close(unblock)
		t.requireSequences(slow.expectPayloads(payloads...), 1)
		t.expectNoMessages(slow, fast)
	}},
	{Name: "store/stop-cancels-context", Run: func(t *caseRun) {
		contexts := make(chan context.Context, 1)
		unblock := make(chan struct{})
		defer close(unblock)
		stop := t.addHandler(backend.Source{Pattern: topic.Store, Channel: t.channel}, func(ctx context.Context, _ []backend.Message) {
			contexts <- ctx
			<-unblock
		})
		t.publish(topic.Store, t.channel, "1")
		ctx := t.Receive("a call of the handler", contexts)
		t.RequireNoError("the context of an active subscription", ctx.Err())
		t.Receive("stop to return while the handler runs", t.Go(stop))
		t.Receive("the handler's context to end", ctx.Done())
	}},
	{Name: "store/no-groups", Run: func(t *caseRun) {
		source := backend.Source{Pattern: topic.Store, Channel: t.channel, Group: "g"}
		_, err := t.Backend.Subscribe(t.Context(), source, t.newInbox("a group").recordMessages)
		t.RequireError("Subscribe on Store with a group", err)
	}},
})

// fillStore stores count messages on t.channel, each with a later Time than the previous one, and returns them.
func fillStore(t *caseRun, count int) (stored []backend.Message) {
	in := t.subscribe(topic.Store, t.channel)
	defer in.stop()
	for _, payload := range makePayloads(1, count) {
		time.Sleep(2 * time.Millisecond)
		t.publish(topic.Store, t.channel, payload)
		stored = append(stored, in.expectPayloads(payload)...)
	}
	t.requireSequences(stored, 1)
	return stored
}
