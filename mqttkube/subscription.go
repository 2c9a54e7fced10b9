package mqttkube

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/batchqueue"
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/queue"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/core/session"
	"github.com/mqttkube/bridge/internal/core/store"
	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxHandlerQueueBytes bounds the messages that wait in one HandlerQueue.
	maxHandlerQueueBytes = 1 << 20
	queuedMessageBytes   = 256
)

// HandlerQueue calls the handlers of one or more subscriptions, one message at a time and in the
// order of arrival. While it is full, messages wait in their subscriptions, so order then holds only
// within each. It has a goroutine only while it has messages. The zero value is ready to use.
type HandlerQueue struct {
	mu       sync.Mutex
	messages *batchqueue.Queue[*queuedMessage]
	// count includes the messages that runHandlers has taken and not yet passed to their handlers.
	count int
	// paused lists the subscriptions that found messages full.
	paused    []*bridgeSubscription
	lastStart time.Time
}

// bridgeSubscription is the Subscriber of Gateway.Subscribe, and the Outbox of its connection.
type bridgeSubscription struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	conn   *session.Conn
	qos    byte
	memory *delivery.MemoryLimiter
	queue  *HandlerQueue
	handle MessageHandler
	// handlerCalls counts the running call of handle.
	handlerCalls taskgroup.Group
	done         chan struct{}
}

// queuedMessage is a Received and its Settler.
type queuedMessage struct {
	received Received
	sub      *bridgeSubscription
	// These are copies, because the handler may change received.
	packetID uint16
	qos      byte
	pattern  topic.Pattern
	expires  time.Time
	size     int
	settled  atomic.Bool
}

func openSubscription(ctx context.Context, registry *session.Registry, identity *Identity, o SubscribeOptions, handle MessageHandler) (Subscriber, error) {
	if handle == nil {
		return nil, errors.New("mqttkube: the handler is nil")
	}
	request := Subscription{
		Filter: o.Filter, QoS: o.QoS, NoLocal: o.NoLocal, RetainAsPublished: o.RetainAsPublished,
		RetainHandling: o.RetainHandling, Properties: o.Properties,
	}
	if o.Start.From != FromNew {
		request.Properties = append(slices.Clip(o.Properties), props.UserProperty{Key: props.KeyStart, Value: store.FormatStart(o.Start)})
	}
	s := &bridgeSubscription{memory: &registry.Memory, queue: cmp.Or(o.HandlerQueue, new(HandlerQueue)), handle: handle, done: make(chan struct{})}
	s.ctx, s.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	var err error
	s.conn, s.qos, err = registry.Subscribe(ctx, identity, request, o.Prefetch, s)
	if err != nil {
		s.cancel(err)
		return nil, err
	}
	context.AfterFunc(s.ctx, func() {
		s.conn.Detach(s.Err())
		s.handlerCalls.Close()
		s.handlerCalls.Wait()
		close(s.done)
	})
	s.conn.Ready()
	return s, nil
}

func (s *bridgeSubscription) Close() error {
	s.cancel(nil)
	s.conn.Detach(s.Err())
	return nil
}

func (s *bridgeSubscription) QoS() byte              { return s.qos }
func (s *bridgeSubscription) Done() <-chan struct{}  { return s.done }
func (s *bridgeSubscription) Err() error             { return context.Cause(s.ctx) }
func (s *bridgeSubscription) Disconnect(cause error) { s.cancel(cause) }

// The rest of Outbox is unused: DeliverMessages replaces Deliver and Flush, and settle needs no PUBREL.
func (*bridgeSubscription) Deliver([]Delivery) (int, error) { return 0, ErrFull }
func (*bridgeSubscription) Flush()                          {}
func (*bridgeSubscription) Acknowledge(Ack)                 {}

// DeliverMessages implements delivery.HandlerOutbox.
func (s *bridgeSubscription) DeliverMessages(deliveries []Delivery, refs []delivery.MessageRef) (int, error) {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.messages == nil {
		q.messages = batchqueue.New[*queuedMessage](math.MaxInt, maxHandlerQueueBytes)
	}
	// Queued messages cannot be evicted, so above half of Limits.TotalBytes a queue takes only one.
	full, totalBytes := q.messages.Full(), 0
	defer func() { s.memory.AddBytes(totalBytes) }()
	for i, d := range deliveries {
		if full || q.count > 0 && s.memory.HalfUsed() {
			q.paused = append(q.paused, s)
			return i, ErrFull
		}
		m := &queuedMessage{
			sub: s, packetID: d.ID, qos: d.QoS, pattern: d.Pattern, expires: refs[i].Expires,
			size: queuedMessageBytes + len(d.Payload) + len(d.Properties),
		}
		totalBytes += m.size
		q.count++
		d.Payload, d.Properties, d.Stable = bytes.Clone(d.Payload), bytes.Clone(d.Properties), true
		m.received = Received{
			Delivery: d, Channel: refs[i].Channel, Sender: refs[i].Sender, Sequence: refs[i].Sequence, Time: refs[i].Time,
			Expires: m.expires, ReceiveCount: max(int(refs[i].ReceiveCount), 1), Settler: m,
		}
		if q.messages.Push(m, m.size) {
			go q.runHandlers()
		}
	}
	return len(deliveries), nil
}

// LastHandlerStart implements delivery.HandlerOutbox.
func (s *bridgeSubscription) LastHandlerStart() time.Time {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	return s.queue.lastStart
}

// runHandlers handles messages until there are none left.
func (q *HandlerQueue) runHandlers() {
	var batch []*queuedMessage
	for {
		q.mu.Lock()
		batch, _ = q.messages.TryTake(batch)
		paused := q.paused
		q.paused = nil
		q.mu.Unlock()
		for _, s := range paused {
			s.conn.Ready()
		}
		if len(batch) == 0 {
			return
		}
		for _, m := range batch {
			now := time.Now()
			q.mu.Lock()
			q.lastStart = now
			q.count--
			q.mu.Unlock()
			m.sub.memory.AddBytes(-m.size)
			m.callHandler()
		}
	}
}

func (m *queuedMessage) callHandler() {
	s := m.sub
	if s.ctx.Err() == nil && m.InProgress() && s.handlerCalls.TryAdd() {
		defer s.handlerCalls.Done()
		s.handle(s.ctx, &m.received)
	} else {
		m.Nack(0) // nobody can act on it any more, so this only frees its packet id
	}
}

func (m *queuedMessage) Ack()                     { m.settle(nil) }
func (m *queuedMessage) Nack(delay time.Duration) { m.settle(queue.RetryAfter(max(delay, 0))) }
func (m *queuedMessage) Reject()                  { m.settle(queue.ErrRejected) }

func (m *queuedMessage) InProgress() bool {
	switch {
	case m.settled.Load():
		return false
	case m.pattern == topic.Queues:
		return m.sub.conn.RestartLease(m.packetID)
	}
	return !rpc.IsRequest(m.pattern) || m.expires.IsZero() || time.Now().Before(m.expires)
}

// settle sends the packets with which an MQTT client would end the delivery.
func (m *queuedMessage) settle(err error) {
	if m.settled.Swap(true) || m.qos == 0 {
		return
	}
	acks := []Ack{{Packet: delivery.FirstAckPacket(m.qos), ID: m.packetID, Err: err}, {Packet: reason.Pubcomp, ID: m.packetID}}
	m.sub.conn.Acknowledge(acks[:m.qos])
}
