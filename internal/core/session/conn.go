package session

import (
	"context"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/policy"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var errExpiryWasZero = reason.New(reason.ProtocolError, "a session that began without an expiry cannot be given one")

// Conn is one connection of a session. It implements mqttkube.Session, which documents
// the contract of its exported methods. Its Locked methods need the session's Outbound locked.
type Conn struct {
	delivery.Conn
	registry   *Registry
	session    *Session
	beforeWait func()

	clientID, username, remoteAddr string
	connectedAt                    time.Duration
	credentialsTimer               *time.Timer
	cleanStart, resumed            bool

	// publishMu is held during Publish. It guards the results of the last authorizePublish,
	// which the next one reuses if it has the same topic.
	publishMu        sync.Mutex
	route            policy.Route
	policyGeneration uint32
	routeAuthorized  bool
	replyTo          rpc.ReplyAddress

	// pendingAcks holds the unacknowledged publishes in order. The oldest has the index
	// poppedAckCount+1. The Outbound's lock guards both.
	pendingAcks    ring.Queue[pendingAck]
	poppedAckCount uint64
}

// Terms returns the fields of CONNACK.
func (c *Conn) Terms() shim.Terms {
	c.session.outbound.Lock()
	defer c.session.outbound.Unlock()
	return shim.Terms{
		ClientID: c.clientID, SessionPresent: c.resumed, SessionExpiry: c.SessionExpiry,
		ReceiveMaximum: uint16(c.registry.Limits.ReceiveMaximum), RetainAvailable: c.registry.retained != nil,
	}
}

// Registry returns the registry that c belongs to.
func (c *Conn) Registry() *Registry { return c.registry }

// RestartLease restarts the ack timeout of a queue message. It returns false if the lease has ended.
func (c *Conn) RestartLease(packetID uint16) bool { return c.session.outbound.RestartLease(packetID) }

// Ready resumes deliveries.
func (c *Conn) Ready() {
	c.session.outbound.UpdateAndResume(func(*delivery.CallState) { c.Paused = false })
}

// SetExpiry changes the session expiry.
func (c *Conn) SetExpiry(expiry time.Duration) error {
	c.session.outbound.Lock()
	defer c.session.outbound.Unlock()
	if c.SessionExpiry == 0 && expiry > 0 { // [MQTT-3.14.2-2]
		return errExpiryWasZero
	}
	c.SessionExpiry = min(max(expiry, 0), c.registry.Limits.SessionExpiry)
	return nil
}

// Drain stops publishing, and waits for the acknowledgements and replies that are outstanding.
func (c *Conn) Drain(ctx context.Context) {
	c.stopPublishing()
	c.publishMu.Lock()
	defer c.publishMu.Unlock()
	outbound := &c.session.outbound
	outbound.Lock()
	defer outbound.Unlock()
	if !c.Closed {
		repliesSent := c.session.rpc.CancelRequestsLocked()
		wait.Until(ctx, &outbound.Changed, func() bool { return c.Closed || c.pendingAcks.Len() == 0 && repliesSent() })
	}
}

// Detach handles the end of the connection.
func (c *Conn) Detach(cause error) {
	c.session.outbound.Lock()
	c.Closed = true
	c.session.outbound.Unlock()
	c.stopPublishing()
	detached := c.runIfCurrent(func() { c.session.detachLocked(cause, false) })
	code := reason.Of(cause)
	isSpecificFailure := code.Failed() && code != reason.Unspecified && code != reason.ServerShuttingDown
	if detached && isSpecificFailure {
		c.registry.LogClientError("connection.error", c.clientID, "", cause)
	}
}

// runIfCurrent runs action under the lifecycle lock. It returns false instead if c is detached.
func (c *Conn) runIfCurrent(action func()) bool {
	c.session.shard.lifecycleMu.Lock()
	defer c.session.shard.lifecycleMu.Unlock()
	if c.session.conn != c {
		return false
	}
	action()
	return true
}

// stopPublishing makes the connection ignore further publishes, and wakes a Publish that is blocked.
func (c *Conn) stopPublishing() {
	c.PublishingStopped.Store(true)
	c.session.outbound.Lock()
	c.session.outbound.Changed.Broadcast()
	c.session.outbound.Unlock()
	for pattern := range c.registry.batchers {
		c.session.selectBatcher(topic.Pattern(pattern)).WakeWaiters()
	}
}

func (c *Conn) appendSubscriptionsLocked(list []metrics.ActiveSubscription) []metrics.ActiveSubscription {
	for filterText, sub := range c.session.subscriptions {
		filter := &sub.Base().Filter
		list = append(list, metrics.ActiveSubscription{
			Filter: filterText, QoS: sub.Base().QoS, Pattern: filter.Pattern, Channel: filter.Channel, Group: filter.Group,
		})
	}
	return list
}

// startCredentialsTimer disconnects the client when its identity expires. The caller holds the lifecycle lock.
func (c *Conn) startCredentialsTimer() {
	if !c.Identity.Expires.IsZero() {
		c.credentialsTimer = time.AfterFunc(time.Until(c.Identity.Expires), func() {
			c.session.outbound.Lock()
			defer c.session.outbound.Unlock()
			c.DisconnectLocked(errCredentialsExpired)
		})
	}
}
