package delivery

import (
	"errors"

	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// maxStoreRetransmitBytes replaces maxRetransmitBytes for store subscribers once half of Limits.TotalBytes is used.
const maxStoreRetransmitBytes = 64 << 10

// ErrNotDeliverable is the error for a message that is dropped without a log record.
var ErrNotDeliverable = errors.New("the message has expired, or its subscriber is offline, unsubscribed or not authorized")

// TrySendLocked sends a prefix of refs, which have one channel, and returns its length.
// It sends nothing while older messages are buffered. A message that can never be sent
// is dropped, and counts as part of the prefix.
func (o *Outbound) TrySendLocked(call *CallState, sub *Subscriber, refs []MessageRef) int {
	if !o.DrainedLocked() {
		return 0
	}
	return o.sendLocked(call, sub, refs, false)
}

// sendLocked is TrySendLocked without the check for older messages.
func (o *Outbound) sendLocked(call *CallState, sub *Subscriber, refs []MessageRef, retained bool) (count int) {
	for count < len(refs) && o.SendQuotaLocked(min(sub.QoS, refs[count].QoS)) > 0 {
		if o.retransmitBytes >= maxStoreRetransmitBytes && sub.replayable() && o.service.Memory.HalfUsed() {
			break
		}
		sent, err := o.sendBatchLocked(call, sub, refs[count:], retained)
		if len(sent) > 0 {
			call.AddCount(sub.metricOperation(retained), metrics.StatusSuccess, len(sent))
			if o.conn.SessionExpiry > 0 && sub.QoS > 0 {
				o.keepForRetransmitLocked(sub, refs[count:], sent, retained)
			}
			count += len(sent)
		}
		switch {
		case err == nil:
		case errors.Is(err, shim.ErrFull) || o.sendReplacementLocked(call, sub, &refs[count], err):
			return count
		default:
			o.recordDropLocked(call, &queuedMessage{MessageRef: refs[count], sub: sub, retained: retained}, err)
			count++
		}
	}
	return count
}

// sendReplacementLocked applies sub.ReplaceTooLarge to a message that failed with cause.
// mustWait means that there is a replacement, but no quota for it yet.
func (o *Outbound) sendReplacementLocked(call *CallState, sub *Subscriber, ref *MessageRef, cause error) (mustWait bool) {
	if sub.ReplaceTooLarge == nil || !errors.Is(cause, reason.PacketTooLarge) {
		return false
	}
	replacement, ok := sub.ReplaceTooLarge(ref.Message)
	return ok && o.sendLocked(call, sub, []MessageRef{NewOwnedRef(replacement)}, false) == 0
}

// sendBatchLocked writes a prefix of refs with one call of Outbox.Deliver, and returns its
// deliveries. An error applies to the first message after the prefix. There must be quota for refs[0].
func (o *Outbound) sendBatchLocked(call *CallState, sub *Subscriber, refs []MessageRef, retained bool) ([]shim.Delivery, error) {
	if sub.Closed || !sub.AuthorizedLocked(refs[0].Channel) || refs[0].Expired() {
		return nil, ErrNotDeliverable
	}
	batch, err := o.buildBatchLocked(call, sub, refs, retained)
	if err != nil {
		return nil, err
	}
	if sub.QoS > 0 {
		batch = o.assignPacketIDsLocked(batch, sub.metricOperation(retained))
	}
	written, err := o.writeDeliveriesLocked(call, batch, refs)
	for i := written; i < len(batch); i++ {
		if batch[i].QoS > 0 {
			o.inflight.remove(o.inflight.find(batch[i].ID))
		}
	}
	return batch[:written], err
}

// buildBatchLocked converts a prefix of refs to deliveries. With interceptors, the prefix is one
// message, so that they see no message for which there is no quota.
func (o *Outbound) buildBatchLocked(call *CallState, sub *Subscriber, refs []MessageRef, retained bool) ([]shim.Delivery, error) {
	if len(o.service.DeliveryInterceptors) == 0 {
		return call.builder.buildDeliveriesLocked(sub, refs, retained), nil
	}
	batch := call.builder.buildDeliveriesLocked(sub, refs[:1], retained)
	call.builder.cacheKey.first = nil // the next subscriber must not get this one's changes
	return batch, o.conn.InterceptDelivery(refs[0].Channel, &batch[0])
}

// assignPacketIDsLocked returns the prefix of batch that fits the send quota, with an
// in-flight entry for each QoS 1 or 2 delivery.
func (o *Outbound) assignPacketIDsLocked(batch []shim.Delivery, operation metrics.Operation) []shim.Delivery {
	quota := o.SendQuotaLocked(1)
	for i := range batch {
		if d := &batch[i]; d.QoS > 0 {
			if quota <= 0 {
				return batch[:i]
			}
			quota--
			d.ID = o.inflight.add(FirstAckPacket(d.QoS), operation, o.conn.maxPacketID)
		}
	}
	return batch
}

// FirstAckPacket returns the packet that answers a PUBLISH: PUBACK for QoS 1, and PUBREC for QoS 2.
func FirstAckPacket(qos byte) reason.Packet {
	if qos == 2 {
		return reason.Pubrec
	}
	return reason.Puback
}

func (o *Outbound) writeDeliveriesLocked(call *CallState, batch []shim.Delivery, refs []MessageRef) (written int, err error) {
	if o.conn.handlerOutbox == nil {
		written, err = o.conn.outbox.Deliver(batch)
	} else {
		// The copy keeps refs, which is often on the caller's stack, from escaping to the heap.
		b := &call.builder
		b.handlerRefs = append(b.handlerRefs[:0], refs[:len(batch)]...)
		written, err = o.conn.handlerOutbox.DeliverMessages(batch, b.handlerRefs)
		clear(b.handlerRefs)
	}
	if written > 0 {
		call.writeCount++
		call.markForFlushLocked(o.conn)
	}
	if written < len(batch) && (err == nil || errors.Is(err, shim.ErrFull)) {
		o.conn.Paused = true
		err = shim.ErrFull
	}
	return written, err
}

// keepForRetransmitLocked stores the messages of the QoS 1 and 2 deliveries in their in-flight entries.
func (o *Outbound) keepForRetransmitLocked(sub *Subscriber, refs []MessageRef, sent []shim.Delivery, retained bool) {
	for i := range sent {
		if sent[i].QoS > 0 {
			refs[i].ensureOwned()
			entry := o.inflight.find(sent[i].ID)
			entry.message = queuedMessage{MessageRef: refs[i], sub: sub, retained: retained}
			o.retransmitBytes += o.reserveBytesLocked(&entry.message)
		}
	}
}

// SendLeasedLocked sends one queue message at QoS 1, and stores lease in its in-flight
// entry. It is never buffered or retransmitted. There must be quota for it.
func (o *Outbound) SendLeasedLocked(call *CallState, sub *Subscriber, ref MessageRef, lease Lease) error {
	sent, err := o.sendBatchLocked(call, sub, []MessageRef{ref}, false)
	if err == nil {
		o.inflight.find(sent[0].ID).lease = lease
	}
	return err
}

// SendOrRefuseLocked sends or enqueues the message in ref[0]. It returns false instead if
// the message is too large for the client, or the memory limits leave no capacity for it.
// ref is an array so that it can be passed on as a slice without a copy.
func (o *Outbound) SendOrRefuseLocked(call *CallState, sub *Subscriber, ref *[1]MessageRef) bool {
	writeCount := call.writeCount
	if o.TrySendLocked(call, sub, ref[:]) == 1 {
		return call.writeCount != writeCount
	}
	if memory := &o.service.Memory; o.heldBytes+ref[0].Size() > o.service.Limits.SessionBytes || memory.used.Load() >= memory.limit {
		return false
	}
	o.EnqueueLocked(sub, &ref[0])
	return true
}

// recordDropLocked counts a message that the client will never receive.
func (o *Outbound) recordDropLocked(call *CallState, m *queuedMessage, cause error) {
	call.AddCount(m.sub.metricOperation(m.retained), metrics.StatusDropped, 1)
	o.service.ReportLifecycle(metrics.LifecycleEvent{
		Kind: metrics.DeliveryDropped, ClientID: o.ClientID, Topic: m.Topic, Pattern: m.sub.Filter.Pattern, Channel: m.Channel, Err: cause,
	})
	if !errors.Is(cause, ErrNotDeliverable) && !errors.Is(cause, errBacklogFull) {
		m.sub.LogErrorLocked(call, m.Message, cause)
	}
}
