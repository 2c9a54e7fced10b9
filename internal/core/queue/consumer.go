package queue

import (
	"context"
	"errors"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// A consumer's prefetch limit bounds its unacknowledged messages. It grows by one for each
// acknowledgement within fastAckTime and halves for a slower one, so that a slow consumer
// does not hold messages that a fast one could process.
const (
	minPrefetch = 32
	maxPrefetch = 1024
	fastAckTime = 250 * time.Millisecond
)

// Subscription is a queue subscription. It consumes only while its session is connected.
type Subscription struct {
	delivery.Subscriber
	service *Service
	// consumer is nil while the session is offline. The Outbound's lock guards it.
	consumer *consumer
}

// consumer is a Subscription on one connection. While it has credit it is in its
// dispatcher's ready list, and otherwise it waits for its Outbound's send quota. Credit is the
// number of messages that it accepts now. Its Locked methods need the Outbound's lock.
type consumer struct {
	sub        *Subscription
	outbound   *delivery.Outbound
	dispatcher *dispatcher
	// removed is guarded by dispatcher.mu, and the rest by the Outbound's lock.
	removed bool

	leaseCount, prefetchLimit int
	// ackTimer runs while leaseCount may be above zero.
	ackTimer *time.Timer
	// endedLeases and resumed are what RunUnlocked has yet to pass to the dispatcher.
	endedLeases []endedLease
	resumed     bool
	// ackedAt is the time of the first acknowledgement in endedLeases, which saves reading the clock for each.
	ackedAt time.Duration
}

type endedLease struct {
	id       backend.Lease
	sequence uint64
	result   leaseResult
	// delay replaces the backoff of a leaseFailed, if it is above zero.
	delay time.Duration
}

// RetryAfter is an error for a PUBACK that requeues the message after that delay instead of after the backoff.
type RetryAfter time.Duration

// Error implements the error interface.
func (d RetryAfter) Error() string { return "retry after " + time.Duration(d).String() }

// ErrRejected is an error for a PUBACK that removes the message from its queue although it was not processed.
var ErrRejected = errors.New("the consumer rejected the message, so it was removed from its queue")

type leaseResult uint8

const (
	leaseAcknowledged leaseResult = iota
	leaseFailed
	leaseTimedOut
	leaseAbandoned // the client disconnected or unsubscribed
)

// NewSubscription returns a subscription that starts to consume at OnConnect.
func (s *Service) NewSubscription(base delivery.Subscriber) *Subscription {
	sub := &Subscription{Subscriber: base, service: s}
	sub.Resumer = sub
	return sub
}

// Open does nothing: the dispatcher opens the queue in the background, and misses no message by doing so.
func (s *Subscription) Open(context.Context) error { return nil }

// Start does nothing, because OnConnect follows it.
func (s *Subscription) Start() {}

// Close does nothing, because OnDisconnect precedes it.
func (s *Subscription) Close() {}

// OnConnect adds a consumer to the queue's dispatcher.
func (s *Subscription) OnConnect() {
	c := &consumer{sub: s, outbound: s.Outbound, dispatcher: s.service.acquireDispatcher(s.Filter.Channel), prefetchLimit: minPrefetch}
	s.Outbound.Lock()
	defer s.Outbound.Unlock()
	s.consumer = c
	s.RegisterForResumeLocked()
}

// OnDisconnect removes the consumer, and requeues its unacknowledged messages.
func (s *Subscription) OnDisconnect() {
	s.Outbound.Lock()
	c := s.consumer
	if c == nil {
		s.Outbound.Unlock()
		return
	}
	s.consumer = nil
	if c.ackTimer != nil {
		c.ackTimer.Stop()
	}
	if c.leaseCount > 0 {
		for lease := range s.Outbound.LeasesLocked(c) {
			c.endLeaseLocked(lease, leaseAbandoned, 0)
		}
	}
	s.Outbound.Unlock()

	call := s.service.delivery.NewCallState()
	defer call.Release()
	c.RunUnlocked(call)
	c.dispatcher.removeConsumer(call, c)
}

// ResumeLocked implements delivery.Resumer. It returns a consumer that has credit to the ready list.
func (s *Subscription) ResumeLocked(call *delivery.CallState) bool {
	c := s.consumer
	if c == nil || c.creditLocked() == 0 {
		return false
	}
	c.resumed = true
	call.Defer(c)
	return true
}

// creditLocked returns how many more messages the consumer accepts now.
func (c *consumer) creditLocked() int {
	conn := c.outbound.OpenConnLocked()
	if c.sub.consumer != c || conn == nil || conn.PublishingStopped.Load() ||
		!c.outbound.DrainedLocked() || !c.sub.AuthorizedLocked(c.sub.Filter.Channel) {
		return 0
	}
	return max(min(c.outbound.SendQuotaLocked(1), c.prefetchLimit-c.leaseCount), 0)
}

// pollCreditLocked is creditLocked for the dispatcher. If the result is zero, the dispatcher
// removes c from its ready list, and ResumeLocked adds it again later.
func (c *consumer) pollCreditLocked() int {
	credit := c.creditLocked()
	if credit == 0 && c.sub.consumer == c {
		c.sub.RegisterForResumeLocked()
	}
	return credit
}

func (c *consumer) pollCredit() int {
	c.outbound.Lock()
	defer c.outbound.Unlock()
	return c.pollCreditLocked()
}

// sendMessage delivers job. It returns shim.ErrFull if the consumer has no credit.
func (c *consumer) sendMessage(call *delivery.CallState, job *backend.Job, now time.Duration) error {
	c.outbound.Lock()
	defer c.outbound.Unlock()
	if c.pollCreditLocked() == 0 {
		return shim.ErrFull
	}
	lease := delivery.Lease{Owner: c, ID: job.Lease, Sequence: job.Sequence, SentAt: now}
	err := c.outbound.SendLeasedLocked(call, &c.sub.Subscriber, delivery.MessageRef{Message: &job.Message}, lease)
	switch {
	case err == nil:
		call.AddCount(metrics.OpDeliverQueues, metrics.StatusSuccess, 1)
		c.leaseCount++
		if c.ackTimer == nil {
			c.ackTimer = time.AfterFunc(c.dispatcher.delivery.QueueAckTimeout, func() { c.outbound.UpdateAndResume(c.expireLeasesLocked) })
		}
	case errors.Is(err, shim.ErrFull):
		c.sub.RegisterForResumeLocked()
	case !errors.Is(err, delivery.ErrNotDeliverable):
		call.AddCount(metrics.OpDeliverQueues, metrics.StatusError, 1)
		c.sub.LogErrorLocked(call, &job.Message, err)
	}
	return err
}

// expireLeasesLocked ends the leases that are older than the ack timeout. A later PUBACK for one settles nothing.
func (c *consumer) expireLeasesLocked(call *delivery.CallState) {
	timeout, now := c.dispatcher.delivery.QueueAckTimeout, c.dispatcher.delivery.Now()
	oldestStart := now
	for lease := range c.outbound.LeasesLocked(c) {
		if start := c.outbound.LeaseStartLocked(lease); now-start >= timeout {
			c.failLeaseLocked(call, lease, leaseTimedOut, 0)
		} else {
			oldestStart = min(oldestStart, start)
		}
	}
	if c.leaseCount > 0 {
		c.ackTimer.Reset(max(oldestStart+timeout-now, timeout/64))
	} else {
		c.ackTimer = nil
	}
}

// HandleAckLocked implements delivery.LeaseOwner.
func (c *consumer) HandleAckLocked(call *delivery.CallState, lease *delivery.Lease, failure error) {
	if len(c.endedLeases) == 0 {
		c.ackedAt = c.dispatcher.delivery.Now()
	}
	switch {
	case failure == nil && c.ackedAt-lease.SentAt <= fastAckTime:
		c.prefetchLimit = min(c.prefetchLimit+1, maxPrefetch)
	case failure == nil:
		c.prefetchLimit = max(c.prefetchLimit/2, minPrefetch)
	case errors.Is(failure, ErrRejected):
		c.dispatcher.recordDrop(call, c.outbound.ClientID, failure)
		c.dispatcher.delivery.LogClientError("delivery.error", c.outbound.ClientID, c.sub.FilterText, failure)
	default:
		delay, _ := errors.AsType[RetryAfter](failure)
		c.failLeaseLocked(call, lease, leaseFailed, time.Duration(delay))
		return
	}
	c.endLeaseLocked(lease, leaseAcknowledged, 0)
	call.Defer(c)
}

func (c *consumer) failLeaseLocked(call *delivery.CallState, lease *delivery.Lease, result leaseResult, delay time.Duration) {
	call.AddCount(metrics.OpDeliverQueues, metrics.StatusError, 1)
	c.prefetchLimit = minPrefetch
	c.endLeaseLocked(lease, result, delay)
	call.Defer(c)
}

func (c *consumer) endLeaseLocked(lease *delivery.Lease, result leaseResult, delay time.Duration) {
	c.leaseCount--
	c.endedLeases = append(c.endedLeases, endedLease{id: lease.ID, sequence: lease.Sequence, result: result, delay: delay})
	*lease = delivery.Lease{}
}

// RunUnlocked implements delivery.DeferredTask. It passes endedLeases and resumed to the dispatcher.
func (c *consumer) RunUnlocked(call *delivery.CallState) {
	d := c.dispatcher
	d.mu.Lock()
	defer d.mu.Unlock()
	c.outbound.Lock()
	for i := range c.endedLeases {
		d.applyResultLocked(&c.endedLeases[i], c.outbound.ClientID)
	}
	resumed := c.resumed
	c.endedLeases, c.resumed = c.endedLeases[:0], false
	c.outbound.Unlock()
	if resumed {
		d.ready.Push(c)
		d.dispatchPendingLocked(call)
		wait.Notify(d.receiveSignal)
	}
}
