package backendtest

import (
	"context"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// consumer wraps a backend.Consumer, and checks the result of every Receive against the contract.
type consumer struct {
	backend.Consumer
	t          *caseRun
	usedLeases map[backend.Lease]bool
}

// addConsumer calls Consume and then cancels its context, which must not close the consumer.
func (t *caseRun) addConsumer(channel string) *consumer {
	ctx, cancel := context.WithTimeout(t.Context(), t.Timeout)
	defer cancel()
	c, err := t.Backend.Consume(ctx, channel)
	t.RequireNoError("Consume", err)
	return &consumer{Consumer: c, t: t, usedLeases: map[backend.Lease]bool{}}
}

// tryReceive calls Receive once, and returns nil if ctx ends first.
func (c *consumer) tryReceive(ctx context.Context, limit int) []backend.Job {
	jobs, err := c.Receive(ctx, limit)
	if err != nil && ctx.Err() != nil {
		return nil
	}
	c.t.RequireNoError("Receive", err)
	c.t.Require(len(jobs) > 0 && len(jobs) <= limit, "Receive with the limit %d returned %d messages", limit, len(jobs))
	for _, job := range jobs {
		c.t.Require(!c.usedLeases[job.Lease], "Receive reused the lease %d", job.Lease)
		c.usedLeases[job.Lease] = true
	}
	return jobs
}

func (c *consumer) tryReceiveWithin(timeout time.Duration, limit int) []backend.Job {
	ctx, cancel := context.WithTimeout(c.t.Context(), timeout)
	defer cancel()
	return c.tryReceive(ctx, limit)
}

// receiveBatch returns the result of one Receive, which must not time out.
func (c *consumer) receiveBatch(limit int) []backend.Job {
	jobs := c.tryReceiveWithin(c.t.Timeout, limit)
	c.t.Require(jobs != nil, "timeout after %v waiting for a queue message", c.t.Timeout)
	return jobs
}

// receiveJobs receives exactly count messages, and does not settle them.
func (c *consumer) receiveJobs(count int) (jobs []backend.Job) {
	for len(jobs) < count {
		jobs = append(jobs, c.receiveBatch(min(count-len(jobs), 512))...)
	}
	return jobs
}

// expectPayloads receives the next messages, which must have the expected payloads in order.
func (c *consumer) expectPayloads(expected ...string) []backend.Job {
	jobs := c.receiveJobs(len(expected))
	c.t.RequireEqual("the queue messages", extractPayloads(extractMessages(jobs)), expected)
	return jobs
}

// expectNoMessages checks that Receive returns nothing within quietPeriod.
func (c *consumer) expectNoMessages() {
	jobs := c.tryReceiveWithin(c.t.quietPeriod, 10)
	c.t.RequireEqual("unexpected queue messages", extractPayloads(extractMessages(jobs)), nil)
}

func (c *consumer) settleJobs(acked, requeued []backend.Job) {
	c.t.RequireNoError("Settle", c.Settle(c.t.Context(), extractLeases(acked), extractLeases(requeued)))
}

func (c *consumer) acknowledgeJobs(jobs ...backend.Job) { c.settleJobs(jobs, nil) }

func (c *consumer) requeueJobs(jobs ...backend.Job) { c.settleJobs(nil, jobs) }

func (c *consumer) mustClose() { c.t.RequireNoError("Consumer.Close", c.Close()) }

// expectEmptyQueue closes consumers, which requeues their leased messages, and
// checks that a new message is then the only one in the queue.
func (t *caseRun) expectEmptyQueue(channel string, consumers ...*consumer) {
	for _, c := range consumers {
		c.mustClose()
	}
	c := t.addConsumer(channel)
	sentinel := "sentinel on " + channel
	t.publish(topic.Queues, channel, sentinel)
	c.acknowledgeJobs(c.expectPayloads(sentinel)...)
	c.expectNoMessages()
	c.mustClose()
}

func extractMessages(jobs []backend.Job) (messages []backend.Message) {
	for _, job := range jobs {
		messages = append(messages, job.Message)
	}
	return messages
}

func extractLeases(jobs []backend.Job) (leases []backend.Lease) {
	for _, job := range jobs {
		leases = append(leases, job.Lease)
	}
	return leases
}
