package backendtest

import (
	"errors"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// busCases need the optional functions of Bus.
var busCases = []testCase{
	{Name: "bus/two-gateways", Run: testTwoGateways},
	{Name: "bus/reopen", Run: testReopen},
	{Name: "bus/outage", Run: testOutage},
}

func testTwoGateways(t *caseRun) {
	t.SkipUnless(t.Join != nil, "Bus.Join")
	firstBackend := t.Backend
	events := t.subscribe(topic.Events, t.channel)
	store := t.subscribe(topic.Store, t.channel)
	queue := t.addConsumer(t.channel)
	canRespond := t.Backend.Features().Respond
	if canRespond {
		t.addEchoResponder(topic.Queries, t.channel)
	}

	t.useBackend(t.Join())
	t.publish(topic.Events, t.channel, "1")
	t.publish(topic.Store, t.channel, "1")
	events.expectPayloads("1")
	store.expectPayloads("1")
	if canRespond {
		t.expectResponse(t.sendRequest(topic.Queries, t.channel, "x"))
	}
	t.publish(topic.Queues, t.channel, "leased")
	queue.expectPayloads("leased")
	t.RequireNoError("Close", firstBackend.Close())
	second := t.addConsumer(t.channel)
	second.acknowledgeJobs(second.expectPayloads("leased")...)

	t.useBackend(t.Join())
	checkCompetingConsumers(t, second, t.addConsumer(t.channel))
}

func testReopen(t *caseRun) {
	t.SkipUnless(t.Reopen != nil, "Bus.Reopen")
	t.publish(topic.Queues, t.channel, "1", "2", "3")
	c := t.addConsumer(t.channel)
	c.acknowledgeJobs(c.expectPayloads("1", "2", "3")[1])
	samples := t.makeSamples()
	t.publishBatch(topic.Store, samples)
	t.publish(topic.Queues, t.channel, "4")
	t.RequireNoError("Close", t.Backend.Close())

	t.useBackend(t.Reopen())
	in := t.subscribeFrom(backend.Start{From: backend.FromSequence, Sequence: 1})
	t.requireSameMessages(in.receiveMessages(len(samples)), samples)
	t.publish(topic.Store, t.channel, "next")
	t.requireSequences(in.expectPayloads("next"), uint64(len(samples))+1)
	t.publish(topic.Queues, t.channel, "5")
	jobs := t.addConsumer(t.channel).expectPayloads("1", "3", "4", "5")
	t.requireSequences(extractMessages(jobs[1:]), 3)
}

func testOutage(t *caseRun) {
	t.SkipUnless(t.Interrupt != nil, "Bus.Interrupt")
	events := t.subscribe(topic.Events, t.channel)
	store := t.subscribe(topic.Store, t.channel)
	emptyStore := t.subscribe(topic.Store, t.qualifyChannel("empty"))
	t.publish(topic.Store, t.channel, "1")
	store.expectPayloads("1")
	t.publish(topic.Queues, t.channel, "leased")
	queue := t.addConsumer(t.channel)
	staleJobs := queue.expectPayloads("leased")
	canRespond := t.Backend.Features().Respond
	if canRespond {
		t.addEchoResponder(topic.Queries, t.channel)
	}
	pending := t.startPendingRequest()

	restore := t.Interrupt()
	t.WaitUntil("Ready fails", func() bool { return t.Backend.Ready() != nil })
	t.expectRequestError("a request that was pending in an outage", pending)
	redelivered := t.Go(func() { queue.acknowledgeJobs(queue.expectPayloads("leased")...) })
	t.Receive("Publish to fail in an outage", t.Go(func() {
		for _, pattern := range publishPatterns {
			errs := t.Backend.Publish(t.Context(), pattern, makeBatch(t.qualifyChannel("lost"), "x"))
			t.RequireError("Publish in an outage", errors.Join(errs...))
		}
	}))
	restore()

	t.WaitUntil("Ready succeeds", func() bool { return t.Backend.Ready() == nil })
	t.publish(topic.Store, t.channel, "2", "3")
	t.publish(topic.Store, t.qualifyChannel("empty"), "1", "2")
	t.requireSequences(store.expectPayloads("2", "3"), 2)
	emptyStore.expectPayloads("1", "2")
	t.Receive("the redelivery of a message whose lease was lost", redelivered)
	queue.requeueJobs(staleJobs...)
	t.expectEmptyQueue(t.channel, queue)
	t.WaitUntil("the events subscription recovers", func() bool {
		t.publish(topic.Events, t.channel, "x")
		return len(events.peekMessages()) > 0
	})
	if canRespond {
		t.WaitUntil("the responder recovers", func() bool {
			probe := t.sendRequestContext(t.ContextWithTimeout(5*t.quietPeriod), topic.Queries, makeMessage(t.channel, "x"))
			return t.Receive("a request to complete", probe).err == nil
		})
	}
	t.expectNoMessages(store, emptyStore)
}
