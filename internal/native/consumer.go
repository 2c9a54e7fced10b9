package native

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"sync"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// MaxPollMessages bounds the messages of one poll. The bus also bounds their size.
	MaxPollMessages = 10_000
	// minPollTimeout is KubeMQ's minimum and default.
	minPollTimeout = time.Second
	// maxReceiveCounts bounds the rejected messages whose receive count is tracked.
	maxReceiveCounts = 100_000
)

// Consumer is a client's consumer of one queue.
type Consumer struct {
	// Access has a nil Identity, so that it can be a map key.
	Access   shim.Access
	identity *shim.Identity
	call     *Call
	consumer backend.Consumer
}

// NewConsumer authorizes clientID to read the queue channel, and adds a consumer to it.
func NewConsumer(call *Call, clientID, channel string) (*Consumer, error) {
	access := shim.Access{ClientID: clientID, Pattern: topic.Queues, Channel: channel}
	if err := call.Authorize(access); err != nil {
		return nil, err
	}
	consumer, err := call.service.bus.Consume(call.Context, channel)
	if err != nil {
		return nil, err
	}
	return &Consumer{Access: access, identity: call.LookupIdentity(clientID), call: call, consumer: consumer}, nil
}

// Poll returns up to limit messages as soon as there are any, or none after timeout or when ctx ends.
func (c *Consumer) Poll(ctx context.Context, limit int32, timeout time.Duration) ([]backend.Job, error) {
	if timeout < 0 {
		return nil, errNegativeWait
	}
	ctx, cancel := context.WithTimeout(ctx, max(timeout, minPollTimeout))
	defer cancel()
	jobs, err := c.consumer.Receive(ctx, int(min(limit, MaxPollMessages)))
	access := c.Access
	access.Identity = c.identity
	switch {
	case c.call.Context.Err() != nil:
		err = context.Cause(c.call.Context)
	case err != nil && errors.Is(err, ctx.Err()):
		return nil, nil
	case err == nil && !c.call.PolicyAllows(access): // the policy may have changed during Receive
		err = errDenied
	}
	if err != nil {
		_ = c.Requeue(jobs) // fails only if the consumer is closed, which also requeues them
		return nil, err
	}
	return jobs, nil
}

// Close waits until all settlements are recorded, and requeues the unsettled messages.
func (c *Consumer) Close() error { return c.consumer.Close() }

// Ack removes jobs from their queue.
func (c *Consumer) Ack(jobs []backend.Job) error {
	c.call.service.receiveCounts.deleteCounts(jobs)
	return c.consumer.Settle(c.call.Context, collectLeases(jobs), nil)
}

// Requeue returns jobs to the head of their queue.
func (c *Consumer) Requeue(jobs []backend.Job) error {
	return c.consumer.Settle(c.call.Context, nil, collectLeases(jobs))
}

// Reject moves jobs to the tail of their queue, as KubeMQ does, so that a message that
// always fails does not block the others. If the queue is full, they return to its head.
func (c *Consumer) Reject(jobs []backend.Job) error {
	counts := &c.call.service.receiveCounts
	rejectLock := counts.rejectLockFor(c.Access.Channel)
	rejectLock.RLock()
	defer rejectLock.RUnlock()
	copies := CopyMessages(jobs, c.Access.Channel)
	errs := backend.BatchErrors(c.call.service.bus.Publish(c.call.Context, topic.Queues, copies))
	var acked, requeued []backend.Lease
	for i, job := range jobs {
		if errs.At(i) == nil {
			acked = append(acked, job.Lease)
			counts.recordRejection(job.Channel, job.Sequence, copies[i].Sequence)
		} else {
			requeued = append(requeued, job.Lease)
			counts.recordRejection(job.Channel, job.Sequence, job.Sequence)
		}
	}
	return c.consumer.Settle(c.call.Context, acked, requeued)
}

// Replace publishes replacements[i] and then acknowledges jobs[i], for each i.
// It returns the jobs whose replacement was refused, which stay unsettled.
func (c *Consumer) Replace(jobs []backend.Job, replacements []backend.Message) (unsettled []backend.Job, err error) {
	results, err := Publish(c.call, topic.Queues, replacements, func(m backend.Message) (string, backend.Message, error) {
		return c.Access.ClientID, m, nil
	})
	if err != nil {
		return jobs, err
	}
	var replaced []backend.Job
	for i, result := range results {
		if result.Err == nil {
			replaced = append(replaced, jobs[i])
		} else {
			unsettled = append(unsettled, jobs[i])
			err = cmp.Or(err, result.Err)
		}
	}
	return unsettled, cmp.Or(err, c.Ack(replaced))
}

// CountRejections returns how often each of jobs has been rejected. It may return nil if all counts are zero.
func (c *Consumer) CountRejections(jobs []backend.Job) []int32 {
	counts := &c.call.service.receiveCounts
	rejectLock := counts.rejectLockFor(c.Access.Channel)
	rejectLock.Lock()
	defer rejectLock.Unlock()
	counts.mu.Lock()
	defer counts.mu.Unlock()
	if len(counts.rejections) == 0 {
		return nil
	}
	rejections := make([]int32, len(jobs))
	for i := range jobs {
		rejections[i] = counts.rejections[messageKey{channel: c.Access.Channel, sequence: jobs[i].Sequence}]
	}
	return rejections
}

// CopyMessages returns shallow copies of the messages of jobs, addressed to channel.
func CopyMessages(jobs []backend.Job, channel string) []backend.Message {
	copies := make([]backend.Message, len(jobs))
	for i := range jobs {
		copies[i] = jobs[i].Message
		copies[i].Channel = channel
	}
	return copies
}

func collectLeases(jobs []backend.Job) []backend.Lease {
	leases := make([]backend.Lease, len(jobs))
	for i := range jobs {
		leases[i] = jobs[i].Lease
	}
	return leases
}

// receiveCounts tracks in memory how often each queue message has been rejected.
type receiveCounts struct {
	rejectLocks [64]sync.RWMutex
	mu          sync.Mutex
	rejections  map[messageKey]int32
}

type messageKey struct {
	channel  string
	sequence uint64
}

// rejectLockFor returns the lock that Reject holds for reading from when it publishes copies
// until it has counted them. CountRejections takes the write lock to wait for those counts.
func (r *receiveCounts) rejectLockFor(channel string) *sync.RWMutex {
	return &r.rejectLocks[crc32.ChecksumIEEE([]byte(channel))%uint32(len(r.rejectLocks))]
}

// recordRejection increments the count of a message that has moved from oldSequence to newSequence.
func (r *receiveCounts) recordRejection(channel string, oldSequence, newSequence uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	oldKey := messageKey{channel: channel, sequence: oldSequence}
	count := r.rejections[oldKey]
	delete(r.rejections, oldKey)
	if r.rejections == nil || len(r.rejections) >= maxReceiveCounts {
		r.rejections = map[messageKey]int32{}
	}
	r.rejections[messageKey{channel: channel, sequence: newSequence}] = count + 1
}

func (r *receiveCounts) deleteCounts(jobs []backend.Job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := 0; i < len(jobs) && len(r.rejections) > 0; i++ {
		delete(r.rejections, messageKey{channel: jobs[i].Channel, sequence: jobs[i].Sequence})
	}
}
