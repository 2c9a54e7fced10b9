package delivery

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// maxRetransmitBytes bounds the copies of in-flight messages that a persistent session keeps.
const maxRetransmitBytes = 4 << 20

// Outbound is the outbound state of one session, which outlives its connections. It sends
// retransmissions first, then retained messages, and then the backlog.
//
// Its mutex is the session's only state lock: it also guards the session's inbound state
// and its subscriptions, and serializes the calls of the Outbox.
type Outbound struct {
	service  *Service
	ClientID string

	sync.Mutex
	// Changed is signalled when a publish or request completes, or a connection stops publishing.
	Changed sync.Cond
	conn    *Conn // nil while the session is offline
	// Identity is that of the latest connection.
	Identity *shim.Identity

	inflight inflightTable
	// resendQueue lists, oldest first, the sendOrder of the entries that were in flight when conn was attached.
	// resendCount is how many of them still need to be resent.
	resendQueue   []uint64
	resendCount   int
	retainedLists []*retainedList
	backlog       ring.Queue[queuedMessage]
	// heldBytes is the size of inflight, retainedLists and backlog. retransmitBytes is the size of inflight alone.
	heldBytes, retransmitBytes int
	// lastProgressAt is when a buffered message was last sent, or when buffering began.
	lastProgressAt time.Duration
	// overflowLogged means that a drop from the current backlog has been logged.
	overflowLogged bool
	// disconnectedForOverflow means that the client was disconnected for a drop, and has acknowledged nothing since.
	disconnectedForOverflow bool
	sessionEnded            bool
	// waiting lists the subscribers whose Resumer waits for send quota.
	waiting []*Subscriber
}

// Conn is the outbound state of one connection.
type Conn struct {
	outbound *Outbound
	outbox   shim.Outbox
	// handlerOutbox is outbox, if that is a HandlerOutbox.
	handlerOutbox HandlerOutbox
	Identity      *shim.Identity
	// Values has the context values of the call that created the connection. It is never canceled.
	// Publishes use it as their CallContext, one at a time.
	Values CallContext
	// window is the maximum number of in-flight deliveries.
	window      int
	maxPacketID uint16
	V311        bool
	// PublishingStopped means that further publishes from the client are ignored.
	PublishingStopped atomic.Bool

	// The Outbound's lock guards the rest.

	// Closed means that nothing more is written to the outbox.
	Closed bool
	// Paused stops deliveries until the host calls Session.Ready.
	Paused bool
	// PendingSubscribes counts the SUBSCRIBE packets in progress, which also stop deliveries.
	PendingSubscribes int32
	// SessionExpiry is how long the session outlives the connection.
	SessionExpiry time.Duration
	flushID       uint64
}

// HandlerOutbox is the Outbox of a Bridge subscription, which calls a Go handler.
type HandlerOutbox interface {
	// DeliverMessages replaces Outbox.Deliver. refs[i] is the message of deliveries[i].
	DeliverMessages(deliveries []shim.Delivery, refs []MessageRef) (int, error)
	// LastHandlerStart returns when the goroutine that calls the handler last began a message.
	LastHandlerStart() time.Time
}

// Init prepares the Outbound of a new session.
func (o *Outbound) Init(service *Service, clientID string) {
	o.service, o.ClientID = service, clientID
	o.Changed.L = &o.Mutex
}

// SetConnLocked makes conn the session's connection. It starts paused, and first resends
// what the previous connection left in flight [MQTT-4.4.0-1].
func (o *Outbound) SetConnLocked(conn *Conn, info *shim.ClientInfo, outbox shim.Outbox) {
	conn.outbound, conn.outbox, conn.Paused = o, outbox, true
	conn.handlerOutbox, _ = outbox.(HandlerOutbox)
	conn.maxPacketID = MaxPacketID
	if info.LowPacketIDs {
		conn.maxPacketID = MaxPacketID / 2
	}
	conn.window = min(o.service.Limits.Inflight, int(conn.maxPacketID))
	if info.ReceiveMaximum > 0 {
		conn.window = min(conn.window, int(info.ReceiveMaximum))
	}
	o.conn, o.Identity = conn, conn.Identity

	o.resendQueue = nil
	for entry := range o.inflight.all {
		entry.needsResend = true
		o.resendQueue = append(o.resendQueue, entry.sendOrder)
	}
	slices.Sort(o.resendQueue)
	o.resendCount = len(o.resendQueue)
}

// ClearConnLocked closes and removes the session's connection.
func (o *Outbound) ClearConnLocked() {
	o.conn.Closed = true
	o.conn = nil
	if o.inflight.count == 0 {
		o.inflight.slots = nil
	}
}

// OpenConnLocked returns the connection, or nil if there is none or it is closed.
func (o *Outbound) OpenConnLocked() *Conn {
	if o.conn != nil && !o.conn.Closed {
		return o.conn
	}
	return nil
}

// canWriteLocked reports whether there is a connection that is neither closed nor paused.
func (o *Outbound) canWriteLocked() bool {
	return o.conn != nil && !o.conn.Closed && !o.conn.Paused && o.conn.PendingSubscribes == 0
}

// SendQuotaLocked returns how many more deliveries of that QoS the connection accepts
// now. QoS 0 has no window, so its result is 1 or 0.
func (o *Outbound) SendQuotaLocked(qos byte) int {
	switch {
	case !o.canWriteLocked():
		return 0
	case qos == 0:
		return 1
	case o.retransmitBytes > 0 && o.retransmitBytes >= min(maxRetransmitBytes, o.service.Limits.SessionBytes/2):
		return 0
	}
	return o.conn.window - o.inflight.count
}

// DrainedLocked reports whether no buffered message is waiting to be sent.
func (o *Outbound) DrainedLocked() bool {
	return o.resendCount == 0 && len(o.retainedLists) == 0 && o.backlog.Len() == 0
}

// ResumeAndUnlock sends buffered messages while there is quota, resumes the waiting
// subscribers, unlocks o, and then runs the tasks that were deferred in call.
func (o *Outbound) ResumeAndUnlock(call *CallState) {
	if !o.DrainedLocked() {
		writeCount := call.writeCount
		if o.resendInflightLocked(call) && o.sendRetainedLocked(call) {
			o.sendBacklogLocked(call)
		}
		if call.writeCount != writeCount {
			o.lastProgressAt = o.service.Now()
		}
	}
	o.waiting = slices.DeleteFunc(o.waiting, func(sub *Subscriber) bool {
		sub.waitingForQuota = !sub.Closed && !sub.Resumer.ResumeLocked(call)
		return !sub.waitingForQuota
	})
	o.Unlock()
	call.runDeferredTasks()
}

// UpdateAndResume calls update with o locked, and then ResumeAndUnlock with a new CallState.
func (o *Outbound) UpdateAndResume(update func(*CallState)) {
	call := o.service.NewCallState()
	o.Lock()
	update(call)
	o.ResumeAndUnlock(call)
	call.Release()
}

// WriteAckLocked writes ack to the outbox, unless the connection is closed.
func (c *Conn) WriteAckLocked(call *CallState, ack shim.Ack) {
	if !c.Closed {
		c.outbox.Acknowledge(ack)
		call.markForFlushLocked(c)
	}
}

// DisconnectLocked tells the host to close the connection, unless it is closed.
func (c *Conn) DisconnectLocked(cause error) {
	if !c.Closed {
		c.Closed = true
		c.PublishingStopped.Store(true)
		c.outbound.Changed.Broadcast()
		c.outbox.Disconnect(cause)
	}
}

// InterceptDelivery passes d, a message of channel, to the delivery interceptors.
func (c *Conn) InterceptDelivery(channel string, d *shim.Delivery) error {
	access := shim.Access{ClientID: c.Identity.ClientID, Pattern: d.Pattern, Channel: channel, Identity: c.Identity}
	original := *d
	d.Payload, d.Properties = slices.Clip(d.Payload), slices.Clip(d.Properties) // so that appending does not write to shared bytes
	for _, intercept := range c.outbound.service.DeliveryInterceptors {
		if err := intercept(c.Values.Context, access, d); err != nil {
			return err
		}
	}
	// Only the payload and the properties may change, and a new payload may be borrowed.
	original.Stable = original.Stable && len(d.Payload) > 0 && len(original.Payload) > 0 && &d.Payload[0] == &original.Payload[0]
	original.Payload = d.Payload
	if !c.V311 {
		original.Properties = d.Properties
	}
	*d = original
	return nil
}
