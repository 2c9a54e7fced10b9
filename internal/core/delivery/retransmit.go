package delivery

import (
	"errors"
	"iter"
	"time"

	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// ErrUnknownPacketID answers a PUBREC or PUBREL that matches no QoS 2 exchange.
var ErrUnknownPacketID = reason.New(reason.PacketIDNotFound, "no exchange has this packet id")

// HandleAckLocked handles the client's PUBACK, PUBREC or PUBCOMP. The session must have a connection.
func (o *Outbound) HandleAckLocked(call *CallState, ack shim.Ack) {
	entry := o.inflight.find(ack.ID)
	failed := reason.Of(ack.Err).Failed()
	o.disconnectedForOverflow = false
	switch {
	case ack.Packet == reason.Pubrec && !failed && (entry == nil || entry.expectedAck == reason.Puback):
		o.conn.WriteAckLocked(call, shim.Ack{Packet: reason.Pubrel, ID: ack.ID, Err: ErrUnknownPacketID})
	case ack.Packet == reason.Pubrec && !failed:
		o.sendPubrelLocked(call, entry)
	case entry != nil && entry.expectedAck == ack.Packet:
		if entry.lease.Owner != nil {
			if !failed {
				ack.Err = nil
			}
			entry.lease.Owner.HandleAckLocked(call, &entry.lease, ack.Err)
		} else if failed {
			call.AddCount(entry.operation, metrics.StatusError, 1)
		}
		o.removeInflightLocked(entry)
	}
}

// LeasesLocked iterates over the leases of owner. To end a lease, the caller sets it to
// the zero value. Its packet id then stays in use until the client acknowledges it.
func (o *Outbound) LeasesLocked(owner LeaseOwner) iter.Seq[*Lease] {
	return func(yield func(*Lease) bool) {
		for entry := range o.inflight.all {
			if entry.lease.Owner == owner && !yield(&entry.lease) {
				return
			}
		}
	}
}

// RestartLease restarts the ack timeout of the queue message with packetID. It returns false if the lease has ended.
func (o *Outbound) RestartLease(packetID uint16) bool {
	o.Lock()
	defer o.Unlock()
	entry := o.inflight.find(packetID)
	if entry == nil || entry.lease.Owner == nil {
		return false
	}
	entry.lease.StartedAt = max(o.service.Now(), 1)
	return true
}

// LeaseStartLocked returns the time from which the ack timeout of lease counts. The time that a
// message waits for a Go handler does not count, as long as that handler makes progress.
func (o *Outbound) LeaseStartLocked(lease *Lease) time.Duration {
	if lease.StartedAt == 0 && o.conn != nil && o.conn.handlerOutbox != nil {
		return max(lease.SentAt, o.conn.handlerOutbox.LastHandlerStart().Sub(o.service.StartedAt))
	}
	return max(lease.SentAt, lease.StartedAt)
}

// resendInflightLocked retransmits in the original order, and returns true if it has finished.
func (o *Outbound) resendInflightLocked(call *CallState) bool {
	for o.resendCount > 0 {
		sendOrder := o.resendQueue[0]
		if entry := o.inflight.slotFor(sendOrder); entry.sendOrder == sendOrder && entry.needsResend {
			windowFull := !o.canWriteLocked() || o.inflight.count-o.resendCount >= o.conn.window
			if windowFull || !o.resendEntryLocked(call, entry) {
				return false
			}
		}
		o.resendQueue = o.resendQueue[1:]
	}
	o.resendQueue = nil
	return true
}

// resendEntryLocked returns false if the outbox is full.
func (o *Outbound) resendEntryLocked(call *CallState, entry *inflightEntry) bool {
	if m := &entry.message; entry.hasMessage() {
		err := ErrNotDeliverable
		refs := []MessageRef{m.MessageRef}
		var batch []shim.Delivery
		if m.sub.AuthorizedLocked(m.Channel) {
			batch, err = o.buildBatchLocked(call, m.sub, refs, m.retained)
		}
		if err == nil {
			// The QoS is the original one, which a repeated SUBSCRIBE does not change.
			batch[0].ID, batch[0].QoS, batch[0].Dup = uint16(entry.sendOrder), 1, true
			if entry.expectedAck == reason.Pubrec {
				batch[0].QoS = 2
			}
			_, err = o.writeDeliveriesLocked(call, batch, refs)
		}
		switch {
		case err == nil:
			o.clearNeedsResendLocked(entry)
			return true
		case errors.Is(err, shim.ErrFull):
			return false
		}
		o.recordDropLocked(call, m, err)
	}
	// There is no message to resend, but a QoS 2 client still needs PUBREL to free the packet id.
	if entry.expectedAck == reason.Puback {
		o.removeInflightLocked(entry)
	} else {
		o.sendPubrelLocked(call, entry)
	}
	return true
}

func (o *Outbound) sendPubrelLocked(call *CallState, entry *inflightEntry) {
	o.clearNeedsResendLocked(entry)
	o.releaseMessageLocked(entry)
	entry.expectedAck = reason.Pubcomp
	o.conn.WriteAckLocked(call, shim.Ack{Packet: reason.Pubrel, ID: uint16(entry.sendOrder)})
}

func (o *Outbound) clearNeedsResendLocked(entry *inflightEntry) {
	if entry.needsResend {
		entry.needsResend = false
		o.resendCount--
	}
}

func (o *Outbound) removeInflightLocked(entry *inflightEntry) {
	o.clearNeedsResendLocked(entry)
	o.releaseMessageLocked(entry)
	o.inflight.remove(entry)
}

func (o *Outbound) releaseMessageLocked(entry *inflightEntry) {
	if entry.hasMessage() {
		o.retransmitBytes -= o.releaseBytesLocked(&entry.message)
		entry.message = queuedMessage{}
	}
}
