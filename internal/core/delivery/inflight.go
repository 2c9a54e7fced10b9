package delivery

import (
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// MaxPacketID is the largest MQTT packet id, and so the largest window.
const MaxPacketID = 65535

// inflightTable holds the unacknowledged deliveries. An entry's slot is the low bits of its packet id.
//
// Ids are assigned in rotation, so a late or repeated acknowledgement does not match a newer
// delivery. An id whose slot is in use is skipped, so one unacknowledged delivery blocks no other.
type inflightTable struct {
	slots         []inflightEntry // its length is a power of two
	count         int
	lastSendOrder uint64
}

// inflightEntry is one unacknowledged QoS 1 or 2 delivery.
type inflightEntry struct {
	// sendOrder orders the entries, and its low 16 bits are the packet id. Zero marks a free slot.
	sendOrder uint64
	// message is the copy to retransmit on a new connection, if hasMessage.
	message queuedMessage
	// lease has an Owner while the delivery holds the lease of a queue message.
	lease Lease
	// expectedAck is the packet that the client must send next.
	expectedAck reason.Packet
	operation   metrics.Operation
	// needsResend means that it was sent on an earlier connection, and not yet on the current one.
	needsResend bool
}

// Lease identifies the queue message of an in-flight delivery.
type Lease struct {
	Owner    LeaseOwner
	ID       backend.Lease
	Sequence uint64
	SentAt   time.Duration
	// StartedAt is when a Go handler last reported progress on the message, or zero.
	StartedAt time.Duration
}

// LeaseOwner is a queue consumer.
type LeaseOwner interface {
	// HandleAckLocked receives the PUBACK for lease. failure is nil if it had a success code.
	HandleAckLocked(call *CallState, lease *Lease, failure error)
}

func (e *inflightEntry) hasMessage() bool { return e.message.sub != nil }

// add creates an entry and returns its packet id. The table has fewer than maxID entries.
func (t *inflightTable) add(expectedAck reason.Packet, operation metrics.Operation, maxID uint16) uint16 {
	if 2*t.count >= len(t.slots) && len(t.slots) <= MaxPacketID {
		oldSlots := t.slots
		t.slots = make([]inflightEntry, max(2, 2*len(oldSlots)))
		for _, entry := range oldSlots {
			if entry.sendOrder != 0 {
				*t.slotFor(entry.sendOrder) = entry
			}
		}
	}
	sendOrder := t.lastSendOrder + 1
	for uint16(sendOrder) == 0 || uint16(sendOrder) > maxID || t.slotFor(sendOrder).sendOrder != 0 {
		sendOrder++
	}
	t.lastSendOrder = sendOrder
	t.count++
	entry := t.slotFor(sendOrder)
	entry.sendOrder, entry.expectedAck, entry.operation = sendOrder, expectedAck, operation
	return uint16(sendOrder)
}

func (t *inflightTable) slotFor(sendOrder uint64) *inflightEntry {
	return &t.slots[sendOrder&uint64(len(t.slots)-1)]
}

// find returns the entry of packetID, or nil.
func (t *inflightTable) find(packetID uint16) *inflightEntry {
	if t.count == 0 {
		return nil
	}
	if entry := t.slotFor(uint64(packetID)); entry.sendOrder != 0 && uint16(entry.sendOrder) == packetID {
		return entry
	}
	return nil
}

func (t *inflightTable) remove(entry *inflightEntry) {
	*entry = inflightEntry{}
	t.count--
}

// all iterates over the entries, which may be removed during the iteration.
func (t *inflightTable) all(yield func(*inflightEntry) bool) {
	for i := range t.slots {
		if entry := &t.slots[i]; entry.sendOrder != 0 && !yield(entry) {
			return
		}
	}
}
