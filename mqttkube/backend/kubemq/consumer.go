package kubemq

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

var errConsumerClosed = errors.New("kubemq: the consumer is closed")

// consumer implements backend.Consumer. Receive and Settle only change its state. One goroutine,
// in run, does the I/O: for each connection, it runs a kubeMQPoller or a grpcapiPoller.
type consumer struct {
	channel string
	ctx     context.Context
	cancel  context.CancelCauseFunc
	// done is closed after run has returned and set closeErr.
	done     chan struct{}
	closeErr error
	// pollerSignal wakes the poller, and receiveSignal wakes Receive.
	pollerSignal, receiveSignal chan struct{}

	// mu guards the fields below, and those of every queueMessage.
	mu sync.Mutex
	// demand is the limit of the waiting Receive, or zero if there is none.
	demand int
	// ready holds the messages in stateReady, in queue order.
	ready                    []*queueMessage
	lastReadyAt, lastLeaseAt time.Time
	leases                   map[backend.Lease]*queueMessage
	lastLease                backend.Lease
}

// queueMessage is a message of an open transaction.
type queueMessage struct {
	backend.Message
	state       messageState
	wasRequeued bool
	fetchedAt   time.Time
}

type messageState uint8

const (
	stateUnused  messageState = iota // not available to Receive; returns to the queue when its transaction closes
	stateReady                       // available to Receive
	stateLeased                      // returned by Receive, and not settled
	stateAcked                       // acknowledged by Settle, but not yet to the server
	stateRemoved                     // acknowledged to the server, or returned to the queue
)

func newConsumer(ctx context.Context, channel string) *consumer {
	ctx, cancel := context.WithCancelCause(ctx)
	return &consumer{
		channel: channel, ctx: ctx, cancel: cancel, done: make(chan struct{}), leases: map[backend.Lease]*queueMessage{},
		pollerSignal: make(chan struct{}, 1), receiveSignal: make(chan struct{}, 1),
	}
}

// run polls until the consumer is closed. When a stream fails, every lease is lost.
func (c *consumer) run(connector *connector) {
	var backoff wait.Backoff
	for conn := connector.waitForConnection(c.ctx); conn != nil; conn = connector.waitForConnection(c.ctx) {
		startTime := time.Now()
		transactions := &transactionSet{consumer: c, conn: conn, pollSizeLimit: 1}
		err := c.runPoller(transactions)
		acksMayBeLost := transactions.cancelStreams()
		if err == nil {
			return
		}
		err = conn.diagnoseError(connector.rootCtx, err)
		if c.ctx.Err() != nil && acksMayBeLost {
			c.closeErr = err
		} else if conn.ctx.Err() == nil {
			conn.log.Warn("polling a KubeMQ queue failed; retrying", "channel", c.channel, "error", err)
		}
		backoff.ResetAfter(startTime)
		backoff.Wait(c.ctx)
	}
}

// runPoller runs the poller for the connection's server until a stream fails or the consumer is closed.
func (c *consumer) runPoller(transactions *transactionSet) (err error) {
	runStep := grpcapiPoller{transactionSet: transactions}.runStep
	if !transactions.conn.isMQTTKubeServer {
		runStep = newKubeMQPoller(transactions).runStep
	}
	for err == nil && c.ctx.Err() == nil {
		err = runStep()
	}
	if err == nil || errors.Is(err, errConsumerClosed) {
		return transactions.closeAll()
	}
	return err
}

func (c *consumer) Receive(ctx context.Context, limit int) ([]backend.Job, error) {
	limit = max(limit, 1)
	for {
		err := cmp.Or(context.Cause(c.ctx), context.Cause(ctx))
		var jobs []backend.Job
		c.mu.Lock()
		c.demand = 0
		if err == nil && len(c.ready) > 0 {
			jobs = c.leaseMessagesLocked(limit)
		} else if err == nil {
			c.demand = limit
		}
		c.mu.Unlock()
		if err != nil || jobs != nil {
			return jobs, err
		}
		wait.Notify(c.pollerSignal)
		select {
		case <-c.receiveSignal:
		case <-ctx.Done():
		case <-c.ctx.Done():
		}
	}
}

func (c *consumer) leaseMessagesLocked(limit int) []backend.Job {
	jobs := make([]backend.Job, 0, min(limit, len(c.ready)))
	for size := 0; len(c.ready) > 0 && len(jobs) < limit && size < maxBatchBytes; {
		m := c.ready[0]
		c.ready[0] = nil
		c.ready = c.ready[1:]
		m.state = stateLeased
		c.lastLease++
		c.leases[c.lastLease] = m
		jobs = append(jobs, backend.Job{Message: m.Message, Lease: c.lastLease})
		size += len(m.Payload)
	}
	c.lastLeaseAt = time.Now()
	return jobs
}

// Settle requeues a message locally, for the next Receive, because a KubeMQ nack would move it to the
// tail and count towards discarding it. A message that is requeued repeatedly returns to the head of the
// server's queue after pollWaitTime, so that other gateways can receive it.
func (c *consumer) Settle(_ context.Context, acked, requeued []backend.Lease) error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	defer wait.Notify(c.pollerSignal)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, lease := range acked {
		if m := c.endLeaseLocked(lease); m != nil {
			m.state = stateAcked
			m.Payload = nil
		}
	}
	var requeuedLocally []*queueMessage
	for _, lease := range requeued {
		if m := c.endLeaseLocked(lease); m != nil {
			if !m.wasRequeued || time.Since(m.fetchedAt) < pollWaitTime {
				requeuedLocally = append(requeuedLocally, m)
			}
			m.state = stateUnused
			m.wasRequeued = true
		}
	}
	c.addReadyLocked(requeuedLocally)
	return nil
}

// endLeaseLocked returns the message of lease, or nil if the lease is already settled or lost.
func (c *consumer) endLeaseLocked(lease backend.Lease) *queueMessage {
	m := c.leases[lease]
	delete(c.leases, lease)
	if m == nil || m.state != stateLeased {
		return nil
	}
	return m
}

// addReady makes messages available to Receive.
func (c *consumer) addReady(messages []*queueMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addReadyLocked(messages)
}

func (c *consumer) addReadyLocked(messages []*queueMessage) {
	if len(messages) == 0 {
		return
	}
	for _, m := range messages {
		m.state = stateReady
	}
	c.ready = append(c.ready, messages...)
	slices.SortFunc(c.ready, func(a, b *queueMessage) int { return cmp.Compare(a.Sequence, b.Sequence) })
	c.lastReadyAt = time.Now()
	wait.Notify(c.receiveSignal)
}

// pruneReadyLocked removes from c.ready the messages that are no longer in stateReady.
func (c *consumer) pruneReadyLocked() {
	c.ready = slices.DeleteFunc(c.ready, func(m *queueMessage) bool { return m.state != stateReady })
}

// needsMessagesLocked reports whether a Receive is waiting for a poll.
func (c *consumer) needsMessagesLocked() bool { return c.demand > 0 && len(c.ready) == 0 }

func (c *consumer) Close() error {
	c.cancel(errConsumerClosed)
	<-c.done
	return c.closeErr
}
