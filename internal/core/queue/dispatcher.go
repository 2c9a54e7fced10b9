// Package queue delivers the Queues pattern. For each queue that has local consumers,
// one dispatcher leases messages from the bus, sends them to the consumers round-robin,
// and settles each lease when the client acknowledges, fails or leaves.
//
// A dispatcher's lock is taken before an Outbound's lock. A consumer therefore records
// the result of a lease under the Outbound's lock, and applies it in RunUnlocked.
package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxReceiveCount bounds one Consumer.Receive, and the messages that wait for a consumer.
	maxReceiveCount = 1024
	// A received message that no consumer accepts is requeued after dispatchTimeout.
	// Receiving pauses while such messages total maxPendingBytes.
	dispatchTimeout = time.Second
	maxPendingBytes = 16 << 20
	// A failed message is requeued after minRetryDelay, doubled with each failure up to
	// maxRetryDelay. Receiving pauses while maxDelayedMessages wait for that.
	minRetryDelay      = 250 * time.Millisecond
	maxRetryDelay      = 30 * time.Second
	maxDelayedMessages = 1 << 16
)

// Service holds the dispatchers of a gateway, by channel.
type Service struct {
	delivery    *delivery.Service
	mu          sync.Mutex
	dispatchers map[string]*dispatcher
}

// NewService returns a Service without dispatchers.
func NewService(d *delivery.Service) *Service {
	return &Service{delivery: d, dispatchers: map[string]*dispatcher{}}
}

// dispatcher is the gateway's one consumer of a queue on the bus. It receives no more
// messages than its local consumers have credit for, and stops when the last one leaves.
// Its Locked methods need mu.
type dispatcher struct {
	delivery *delivery.Service
	channel  string
	ctx      context.Context
	cancel   context.CancelFunc
	// receiveSignal wakes receiveMessages, and settleSignal the goroutine that calls settleLeases.
	receiveSignal, settleSignal chan struct{}
	// stopped is closed when all leases have been returned to the bus.
	stopped chan struct{}

	mu            sync.Mutex
	consumerCount int
	// ready lists the consumers that may have credit, in round-robin order.
	ready        ring.Queue[*consumer]
	pending      []pendingMessage
	pendingTimer *time.Timer
	// acked and requeued are the arguments of the next Consumer.Settle.
	acked, requeued []backend.Lease
	retryTimers     map[backend.Lease]*time.Timer
	// failures is keyed by sequence.
	failures map[uint64]failureHistory
}

// pendingMessage is a received message that no consumer has accepted yet.
type pendingMessage struct {
	*backend.Job
	receivedAt time.Duration
	// excludedConsumers can never accept it, usually because of their Maximum Packet Size.
	excludedConsumers []*consumer
}

type failureHistory struct {
	// failureCount determines the retry delay. receiveCount is the number of deliveries so far.
	failureCount int
	receiveCount uint32
	// lastClientID failed the message last, and receives it again only if no other client can.
	lastClientID string
}

// acquireDispatcher returns the running dispatcher of channel, with consumerCount incremented.
func (s *Service) acquireDispatcher(channel string) *dispatcher {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous := s.dispatchers[channel]
	if previous != nil && previous.tryAddConsumer() {
		return previous
	}
	d := &dispatcher{
		delivery: s.delivery, channel: channel, consumerCount: 1,
		receiveSignal: make(chan struct{}, 1), settleSignal: make(chan struct{}, 1), stopped: make(chan struct{}),
		retryTimers: map[backend.Lease]*time.Timer{}, failures: map[uint64]failureHistory{},
	}
	d.ctx, d.cancel = context.WithCancel(s.delivery.Context)
	s.dispatchers[channel] = d
	s.delivery.DrainTasks.Go(func() {
		if previous != nil {
			<-previous.stopped // the messages that it requeues must be received first
		}
		d.run()
		close(d.stopped)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.dispatchers[channel] == d {
			delete(s.dispatchers, channel)
		}
	})
	return d
}

// tryAddConsumer returns false if the dispatcher is stopping.
func (d *dispatcher) tryAddConsumer() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.consumerCount > 0 {
		d.consumerCount++
	}
	return d.consumerCount > 0
}

func (d *dispatcher) removeConsumer(call *delivery.CallState, c *consumer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c.removed = true
	d.consumerCount--
	if d.consumerCount == 0 {
		d.cancel()
	}
	if d.ready.Len() > 2*d.consumerCount { // an idle queue would otherwise keep removed consumers
		for range d.ready.Len() {
			if next := d.ready.Pop(); !next.removed {
				d.ready.Push(next)
			}
		}
	}
	d.dispatchPendingLocked(call)
}

func (d *dispatcher) run() {
	var source backend.Consumer
	d.delivery.RetryWithBackoff(d.ctx, "queue.error", d.channel, func() (err error) {
		source, err = d.delivery.Backend.Consume(d.ctx, d.channel)
		return err
	})
	if source == nil {
		return
	}
	var settler sync.WaitGroup
	settler.Go(func() {
		for wait.ForSignal(d.ctx, d.settleSignal) {
			d.settleLeases(source)
		}
		d.settleLeases(source)
	})
	d.delivery.RetryWithBackoff(d.ctx, "queue.error", d.channel, func() error { return d.receiveMessages(source) })
	settler.Wait()

	d.mu.Lock()
	for _, timer := range d.retryTimers {
		timer.Stop()
	}
	if d.pendingTimer != nil {
		d.pendingTimer.Stop()
	}
	d.mu.Unlock()
	if err := source.Close(); err != nil {
		d.delivery.LogBusError("queue.error", d.channel, err)
	}
}

func (d *dispatcher) receiveMessages(source backend.Consumer) error {
	for d.ctx.Err() == nil {
		credit := d.computeCredit()
		if credit == 0 {
			wait.ForSignal(d.ctx, d.receiveSignal)
			continue
		}
		jobs, err := source.Receive(d.ctx, credit)
		if err != nil {
			return err
		}
		call, now := d.delivery.NewCallState(), d.delivery.Now()
		d.mu.Lock()
		for i := range jobs {
			job := &jobs[i]
			job.Message = *call.ConvertNative(&job.Message)
			job.QoS = 1 // whatever the publisher's QoS, only a PUBACK removes the message
			d.pending = append(d.pending, pendingMessage{Job: job, receivedAt: now})
		}
		d.dispatchPendingLocked(call)
		d.mu.Unlock()
		call.Release()
	}
	return nil
}

func (d *dispatcher) settleLeases(source backend.Consumer) {
	d.mu.Lock()
	acked, requeued := d.acked, d.requeued
	d.acked, d.requeued = nil, nil
	d.mu.Unlock()
	if len(acked)+len(requeued) == 0 {
		return
	}
	if err := source.Settle(d.delivery.Context, acked, requeued); err != nil {
		d.delivery.LogBusError("queue.error", d.channel, err)
	}
}

// computeCredit returns how many messages to receive. It removes consumers without credit from ready.
func (d *dispatcher) computeCredit() (total int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	pendingBytes := 0
	for _, m := range d.pending {
		pendingBytes += m.Size()
	}
	if pendingBytes >= maxPendingBytes || len(d.pending) >= maxReceiveCount || len(d.retryTimers) >= maxDelayedMessages {
		return 0
	}
	for i := 0; i < d.ready.Len() && total < maxReceiveCount; {
		if credit := (*d.ready.At(i)).pollCredit(); credit > 0 {
			total += credit
			i++
		} else {
			*d.ready.At(i) = *d.ready.At(0)
			d.ready.Pop()
		}
	}
	return min(total, maxReceiveCount)
}

func (d *dispatcher) dispatchPendingLocked(call *delivery.CallState) {
	if len(d.pending) == 0 {
		return
	}
	now, remaining := d.delivery.Now(), d.pending[:0]
	for _, m := range d.pending {
		if !d.tryDispatchLocked(call, &m, now) {
			remaining = append(remaining, m)
		}
	}
	clear(d.pending[len(remaining):])
	d.pending = remaining
	if len(remaining) > 0 && d.pendingTimer == nil && d.consumerCount > 0 {
		d.pendingTimer = time.AfterFunc(remaining[0].receivedAt+dispatchTimeout-now, d.handleDispatchTimeout)
	}
}

// tryDispatchLocked sends, drops or requeues m. It returns false if m stays pending.
func (d *dispatcher) tryDispatchLocked(call *delivery.CallState, m *pendingMessage, now time.Duration) bool {
	if m.Expired() {
		d.recordDrop(call, "", delivery.ErrNotDeliverable)
		d.ackLeaseLocked(m.Lease, m.Sequence)
		return true
	}
	timedOut := now-m.receivedAt >= dispatchTimeout
	history := d.failures[m.Sequence]
	m.ReceiveCount = max(m.ReceiveCount, history.receiveCount+1)
	for range d.ready.Len() {
		c := d.ready.Pop()
		err := delivery.ErrNotDeliverable
		if !slices.Contains(m.excludedConsumers, c) && (c.outbound.ClientID != history.lastClientID || d.consumerCount == 1 || timedOut) {
			err = c.sendMessage(call, m.Job, now)
		}
		if errors.Is(err, shim.ErrFull) {
			continue
		}
		d.ready.Push(c)
		if err == nil {
			return true
		}
		if !errors.Is(err, delivery.ErrNotDeliverable) {
			m.excludedConsumers = append(m.excludedConsumers, c)
		}
	}
	switch {
	case len(m.excludedConsumers) > 0 && (timedOut || len(m.excludedConsumers) >= d.consumerCount):
		d.requeueAfterLocked(m.Lease, d.updateHistoryLocked(m.Sequence, "", 1, 0))
	case timedOut:
		d.requeueLocked(m.Lease)
	default:
		return false
	}
	return true
}

func (d *dispatcher) handleDispatchTimeout() {
	call := d.delivery.NewCallState()
	defer call.Release()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pendingTimer = nil
	d.dispatchPendingLocked(call)
	wait.Notify(d.receiveSignal)
}

func (d *dispatcher) applyResultLocked(ended *endedLease, clientID string) {
	switch ended.result {
	case leaseAcknowledged:
		d.ackLeaseLocked(ended.id, ended.sequence)
	case leaseFailed:
		d.requeueAfterLocked(ended.id, cmp.Or(ended.delay, d.updateHistoryLocked(ended.sequence, clientID, 1, 1)))
	case leaseTimedOut:
		d.updateHistoryLocked(ended.sequence, clientID, 1, 1)
		d.requeueLocked(ended.id)
	case leaseAbandoned:
		d.updateHistoryLocked(ended.sequence, d.failures[ended.sequence].lastClientID, 0, 1)
		d.requeueLocked(ended.id)
	}
}

func (d *dispatcher) ackLeaseLocked(lease backend.Lease, sequence uint64) {
	delete(d.failures, sequence)
	d.acked = append(d.acked, lease)
	if len(d.acked) == 1 {
		wait.Notify(d.settleSignal)
	}
}

func (d *dispatcher) requeueLocked(lease backend.Lease) {
	d.requeued = append(d.requeued, lease)
	wait.Notify(d.settleSignal)
}

// recordDrop counts a message that is removed from the queue without being processed.
func (d *dispatcher) recordDrop(call *delivery.CallState, clientID string, cause error) {
	call.AddCount(metrics.OpDeliverQueues, metrics.StatusDropped, 1)
	d.delivery.ReportLifecycle(metrics.LifecycleEvent{
		Kind: metrics.DeliveryDropped, ClientID: clientID, Pattern: topic.Queues, Channel: d.channel, Err: cause,
	})
}

// updateHistoryLocked adds to the counts of a message, and returns the backoff before its next delivery.
func (d *dispatcher) updateHistoryLocked(sequence uint64, lastClientID string, failures int, deliveries uint32) time.Duration {
	history, known := d.failures[sequence]
	if !known && len(d.failures) >= 2*maxDelayedMessages {
		clear(d.failures) // most entries are then for messages that other gateways have acknowledged
	}
	d.failures[sequence] = failureHistory{
		failureCount: history.failureCount + failures, receiveCount: history.receiveCount + deliveries, lastClientID: lastClientID,
	}
	return min(minRetryDelay<<min(history.failureCount, 16), maxRetryDelay)
}

func (d *dispatcher) requeueAfterLocked(lease backend.Lease, delay time.Duration) {
	if d.consumerCount == 0 { // closing the bus consumer requeues it
		return
	}
	d.retryTimers[lease] = time.AfterFunc(delay, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.retryTimers, lease)
		d.requeueLocked(lease)
		wait.Notify(d.receiveSignal)
	})
}
