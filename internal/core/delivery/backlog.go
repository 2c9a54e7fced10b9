package delivery

import (
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// queuedMessageBytes is the memory of one queuedMessage in a ring that may be half empty.
const queuedMessageBytes = 64

var errBacklogFull = reason.New(reason.QuotaExceeded, "events were dropped because the client reads or acknowledges too slowly")

// queuedMessage is a message that is buffered for one subscriber.
type queuedMessage struct {
	MessageRef
	sub *Subscriber
	// retained marks a retained message that is sent because the subscription is new.
	retained bool
}

func (m *queuedMessage) deliveryQoS() byte { return min(m.sub.QoS, m.QoS) }

// SendOrEnqueueLocked delivers messages that cannot be read from the bus again. It adds
// those that it cannot send to the backlog, and drops those that exceed a memory limit.
func (o *Outbound) SendOrEnqueueLocked(call *CallState, sub *Subscriber, refs []MessageRef) {
	memory := &o.service.Memory
	for i := o.TrySendLocked(call, sub, refs); i < len(refs); i++ {
		m := queuedMessage{MessageRef: refs[i], sub: sub}
		switch {
		case m.deliveryQoS() == 0 && o.OpenConnLocked() == nil:
			o.recordDropLocked(call, &m, ErrNotDeliverable)
		case o.heldBytes > 0 && o.heldBytes+m.Size()+queuedMessageBytes > o.service.Limits.SessionBytes, memory.used.Load() >= memory.limit:
			o.handleOverflowLocked(call, &m)
		default:
			o.EnqueueLocked(sub, &refs[i])
		}
	}
}

// handleOverflowLocked drops m, and disconnects a QoS 1 or 2 subscriber to tell it so. A
// client that reconnects to a full backlog is not disconnected again before its first
// acknowledgement; on a busy topic it could otherwise never drain the backlog.
func (o *Outbound) handleOverflowLocked(call *CallState, m *queuedMessage) {
	o.recordDropLocked(call, m, errBacklogFull)
	if !o.overflowLogged {
		o.overflowLogged = true
		m.sub.LogErrorLocked(call, m.Message, errBacklogFull)
	}
	if conn := o.OpenConnLocked(); conn != nil && m.sub.QoS > 0 && !o.disconnectedForOverflow {
		o.disconnectedForOverflow = true
		conn.DisconnectLocked(errBacklogFull)
	}
}

// EnqueueLocked adds a message to the backlog. The caller has checked the memory limits.
func (o *Outbound) EnqueueLocked(sub *Subscriber, ref *MessageRef) {
	ref.ensureOwned()
	if o.backlog.Len() == 0 {
		o.lastProgressAt = o.service.Now()
		o.overflowLogged, o.disconnectedForOverflow = false, false
	}
	m := queuedMessage{MessageRef: *ref, sub: sub}
	o.reserveBytesLocked(&m)
	o.backlog.Push(m)
}

// sendBacklogLocked sends the backlog in batches of consecutive messages with the same subscriber and channel.
func (o *Outbound) sendBacklogLocked(call *CallState) {
	for o.backlog.Len() > 0 && o.canWriteLocked() {
		first, limit := o.backlog.At(0), min(o.backlog.Len(), maxBatchDeliveries)
		if first.deliveryQoS() > 0 {
			limit = min(limit, o.SendQuotaLocked(1))
		}
		batch := call.builder.backlogBatch[:0]
		for i := 0; i < limit && o.backlog.At(i).sub == first.sub && o.backlog.At(i).Channel == first.Channel; i++ {
			batch = append(batch, o.backlog.At(i).MessageRef)
		}
		count := o.sendLocked(call, first.sub, batch, false)
		for range count {
			m := o.backlog.Pop()
			o.releaseBytesLocked(&m)
		}
		clear(batch)
		call.builder.backlogBatch = batch
		if count == 0 {
			return
		}
	}
}

// HeldBytesLocked returns the bytes that count against Limits.SessionBytes.
func (o *Outbound) HeldBytesLocked() int { return o.heldBytes }

// reserveBytesLocked counts m against the memory limits, and returns its cost to the session.
func (o *Outbound) reserveBytesLocked(m *queuedMessage) int {
	sessionBytes, totalBytes := m.shared.Bytes+queuedMessageBytes, queuedMessageBytes
	if m.shared.refCount.Add(1) == 1 {
		totalBytes = sessionBytes
	}
	o.addBytesLocked(sessionBytes, totalBytes)
	m.sub.HeldBytes += sessionBytes
	return sessionBytes
}

// releaseBytesLocked undoes reserveBytesLocked, and returns the bytes that the session has released.
func (o *Outbound) releaseBytesLocked(m *queuedMessage) int {
	sessionBytes, totalBytes := m.shared.Bytes+queuedMessageBytes, queuedMessageBytes
	if m.shared.refCount.Add(-1) == 0 {
		totalBytes = sessionBytes
	}
	o.addBytesLocked(-sessionBytes, -totalBytes)
	m.sub.HeldBytes -= sessionBytes
	return sessionBytes
}

func (o *Outbound) addBytesLocked(sessionBytes, totalBytes int) {
	o.heldBytes += sessionBytes
	o.service.Memory.used.Add(int64(totalBytes))
}

// discardLocked removes the messages that shouldDiscard selects from the backlog and the in-flight entries.
func (o *Outbound) discardLocked(shouldDiscard func(*queuedMessage) bool) {
	for range o.backlog.Len() {
		if m := o.backlog.Pop(); shouldDiscard(&m) {
			o.releaseBytesLocked(&m)
		} else {
			o.backlog.Push(m)
		}
	}
	for entry := range o.inflight.all {
		if entry.hasMessage() && shouldDiscard(&entry.message) {
			o.releaseMessageLocked(entry)
		}
	}
}

// DiscardRequestsLocked removes the buffered commands and queries.
func (o *Outbound) DiscardRequestsLocked() {
	o.discardLocked(func(m *queuedMessage) bool { return m.sub.metricOperation(false) == metrics.OpServe })
}

// evictLocked drops all buffered messages except those of store subscribers, which have their own bound.
func (o *Outbound) evictLocked(call *CallState) {
	o.dropRetainedLocked(call)
	o.discardLocked(func(m *queuedMessage) bool {
		if !m.sub.replayable() {
			o.handleOverflowLocked(call, m)
		}
		return !m.sub.replayable()
	})
}

// CloseLocked drops all buffered messages of a session that has ended.
func (o *Outbound) CloseLocked(call *CallState) {
	o.sessionEnded = true
	o.dropRetainedLocked(call)
	o.discardLocked(func(m *queuedMessage) bool {
		o.recordDropLocked(call, m, ErrNotDeliverable)
		return true
	})
}

// RetainedMessage is one retained publish.
type RetainedMessage struct {
	// Message becomes nil when the publish is replaced or cleared.
	Message atomic.Pointer[SharedMessage]
	// Origin orders retained messages by the time of their publish.
	Origin uint64
}

// retainedList lists the retained messages that a new subscription has not received yet.
// One that is replaced meanwhile is skipped, because its replacement arrives as a live message.
type retainedList struct {
	sub      *Subscriber
	messages []*RetainedMessage
	// bytes is the memory of the list. The messages count against Limits.RetainedBytes instead.
	bytes int
}

// EnqueueRetainedLocked queues retained messages for sub, ahead of the backlog.
func (o *Outbound) EnqueueRetainedLocked(call *CallState, sub *Subscriber, messages []*RetainedMessage) {
	const pointerBytes = 8
	if o.DrainedLocked() {
		o.lastProgressAt = o.service.Now()
	}
	list := &retainedList{sub: sub, messages: messages, bytes: queuedMessageBytes + pointerBytes*cap(messages)}
	o.retainedLists = append(o.retainedLists, list)
	o.addBytesLocked(list.bytes, list.bytes)
	if memory := &o.service.Memory; o.sessionEnded || o.heldBytes > o.service.Limits.SessionBytes || memory.used.Load() > memory.limit {
		o.dropRetainedLocked(call)
	}
}

// sendRetainedLocked sends the queued retained messages, and returns true if it has finished.
func (o *Outbound) sendRetainedLocked(call *CallState) bool {
	for len(o.retainedLists) > 0 {
		list := o.retainedLists[0]
		for len(list.messages) > 0 && !list.sub.Closed {
			m := list.messages[0].Message.Load()
			deliverable := m != nil && !m.Expired() && list.sub.AcceptsMessageLocked(&m.Message) && !topic.Reserved(m.Channel)
			if deliverable && o.sendLocked(call, list.sub, []MessageRef{{Message: &m.Message, shared: m}}, true) == 0 {
				return false
			}
			list.messages = list.messages[1:]
		}
		o.popRetainedLocked()
	}
	return true
}

func (o *Outbound) dropRetainedLocked(call *CallState) {
	for len(o.retainedLists) > 0 {
		list := o.popRetainedLocked()
		call.AddCount(metrics.OpDeliverRetained, metrics.StatusDropped, len(list.messages))
		if conn := o.OpenConnLocked(); conn != nil && list.sub.QoS > 0 {
			conn.DisconnectLocked(errBacklogFull)
		}
	}
}

func (o *Outbound) popRetainedLocked() *retainedList {
	list := o.retainedLists[0]
	o.retainedLists[0] = nil
	o.retainedLists = o.retainedLists[1:]
	o.addBytesLocked(-list.bytes, -list.bytes)
	return list
}
