package backendtest

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var queueCases = []testCase{
	{Name: "queues/fields", Run: func(t *caseRun) {
		samples := t.makeSamples()
		t.publishBatch(topic.Queues, samples)
		got := extractMessages(t.addConsumer(t.channel).receiveJobs(len(samples)))
		t.requireSameMessages(got, samples)
		t.requireSequences(got, 1)
	}},
	{Name: "queues/order", Run: func(t *caseRun) {
		a, b := t.qualifyChannel("a"), t.qualifyChannel("b")
		expected := publishInterleaved(t, topic.Queues, a, b)
		for _, channel := range []string{a, b} {
			c := t.addConsumer(channel)
			c.acknowledgeJobs(c.expectPayloads(expected...)...)
			t.expectEmptyQueue(channel, c)
		}
	}},
	{Name: "queues/concurrent", Run: func(t *caseRun) {
		checkConcurrentPublishers(t, topic.Queues, func(count int) []backend.Message {
			return extractMessages(t.addConsumer(t.channel).receiveJobs(count))
		})
	}},
	{Name: "queues/publish-unblocks-receive", Run: func(t *caseRun) {
		c := t.addConsumer(t.channel)
		for _, payload := range makePayloads(1, 5) {
			c.expectNoMessages() // a Receive that times out must not make the next message unavailable
			received := t.Go(func() {
				t.RequireEqual("the queue messages", extractPayloads(extractMessages(c.receiveBatch(100))), []string{payload})
			})
			t.publish(topic.Queues, t.channel, payload)
			t.Receive("a blocked Receive to return one message", received)
		}
	}},
	{Name: "queues/leased", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, "1", "2", "3", "4")
		first := t.addConsumer(t.channel)
		jobs := first.expectPayloads("1", "2", "3", "4")
		first.acknowledgeJobs(jobs[3], jobs[0])
		second := t.addConsumer(t.channel)
		second.expectNoMessages()
		t.publish(topic.Queues, t.channel, "5")
		second.acknowledgeJobs(second.expectPayloads("5")...) // leased messages do not block later ones
		second.expectNoMessages()
		first.mustClose()
		second.acknowledgeJobs(second.expectPayloads("2", "3")...)
		t.expectEmptyQueue(t.channel, second)
	}},
	// A requeued message is redelivered to the same consumer, with the same sequence.
	{Name: "queues/again", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, "1", "2", "3")
		c := t.addConsumer(t.channel)
		jobs := c.expectPayloads("1", "2", "3")
		var redelivered []backend.Job
		received := t.Go(func() { redelivered = c.expectPayloads("2") })
		c.settleJobs(jobs[2:], jobs[1:2])
		t.Receive("a blocked Receive to return the requeued message", received)
		t.requireSequences(extractMessages(redelivered), 2)
		c.expectNoMessages()
		c.acknowledgeJobs(jobs[0])
		c.acknowledgeJobs(redelivered...)
		t.expectEmptyQueue(t.channel, c)
	}},
	{Name: "queues/requeue-to-other-consumer", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, "1", "2", "3")
		first := t.addConsumer(t.channel)
		jobs := first.expectPayloads("1", "2", "3")
		first.requeueJobs(jobs[1])
		first.acknowledgeJobs(jobs[0], jobs[2])
		second := t.addConsumer(t.channel)
		second.acknowledgeJobs(second.expectPayloads("2")...)
		t.expectEmptyQueue(t.channel, first, second)
	}},
	{Name: "queues/requeue-to-head", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, makePayloads(1, 6)...)
		c := t.addConsumer(t.channel)
		jobs := c.expectPayloads("1", "2", "3", "4")
		c.settleJobs(jobs[1:2], jobs[2:3])
		c.mustClose()
		_, err := c.Receive(t.ContextWithTimeout(t.Timeout), 1)
		t.RequireError("Receive on a closed consumer", err)
		t.addConsumer(t.channel).expectPayloads("1", "3", "4", "5", "6")
	}},
	{Name: "queues/requeue-never-discards", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, "1")
		c := t.addConsumer(t.channel)
		for range 1030 { // KubeMQ discards a message after 1024 deliveries
			c.requeueJobs(c.expectPayloads("1")...)
		}
	}},
	{Name: "queues/stale-leases", Run: func(t *caseRun) {
		t.publish(topic.Queues, t.channel, "1", "2", "3")
		c := t.addConsumer(t.channel)
		jobs := c.expectPayloads("1", "2", "3")
		c.requeueJobs(jobs[0])
		c.expectPayloads("1")
		c.acknowledgeJobs(jobs[0], backend.Job{Lease: 1 << 60}, jobs[1], jobs[1], jobs[2])
		c.requeueJobs(jobs[1])
		c.mustClose()
		c = t.addConsumer(t.channel)
		c.acknowledgeJobs(c.expectPayloads("1")...)
		t.expectEmptyQueue(t.channel, c)
	}},
	{Name: "queues/close-unblocks-receive", Run: func(t *caseRun) {
		c := t.addConsumer(t.channel)
		receiveFailed := t.Go(func() {
			_, err := c.Receive(t.Context(), 1)
			t.RequireError("a Receive that was blocked at Close", err)
		})
		time.Sleep(t.quietPeriod) // the contract has no signal that Receive is blocked
		c.mustClose()
		t.Receive("a blocked Receive to fail", receiveFailed)
		t.expectEmptyQueue(t.channel)
	}},
	{Name: "queues/batch-size", Run: func(t *caseRun) {
		const messageCount, maxBatchMiB = 24, 16
		for range messageCount / 4 {
			t.publish(topic.Queues, t.channel, slices.Repeat([]string{strings.Repeat("m", 1<<20)}, 4)...)
		}
		c := t.addConsumer(t.channel)
		for remaining := messageCount; remaining > 0; {
			jobs := c.receiveBatch(512)
			t.Require(len(jobs) <= maxBatchMiB, "one Receive returned %d MiB, expected at most %d", len(jobs), maxBatchMiB)
			c.acknowledgeJobs(jobs...)
			remaining -= len(jobs)
		}
	}},
	{Name: "queues/competing-consumers", Run: func(t *caseRun) {
		checkCompetingConsumers(t, t.addConsumer(t.channel), t.addConsumer(t.channel), t.addConsumer(t.channel))
	}},
}

// checkCompetingConsumers checks that each message on t.channel goes to exactly one of consumers.
func checkCompetingConsumers(t *caseRun, consumers ...*consumer) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	in := t.newInbox("the competing consumers")
	var receivers []<-chan struct{}
	for _, c := range consumers {
		receivers = append(receivers, t.Go(func() {
			for jobs := c.tryReceive(ctx, 20); jobs != nil; jobs = c.tryReceive(ctx, 20) {
				slices.Reverse(jobs)
				c.acknowledgeJobs(jobs...)
				in.recordMessages(ctx, extractMessages(jobs))
			}
		}))
	}
	for payloads := range slices.Chunk(makePayloads(1, 300), 60) {
		t.publish(topic.Queues, t.channel, payloads...)
	}
	in.expectPayloadsInAnyOrder(makePayloads(1, 300)...)
	t.expectNoMessages(in)
	cancel()
	for _, done := range receivers {
		t.Receive("Receive to return after its context is canceled", done)
	}
	t.expectEmptyQueue(t.channel, consumers...)
}
