package session

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/mqttkube/bridge/internal/core/batcher"
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Session is an MQTT session: the state that a client id keeps from one connection to the
// next. Its methods whose names end in Locked need shard.lifecycleMu.
type Session struct {
	registry *Registry
	shard    *sessionShard
	hash     uint64
	// subject is the authenticated owner, who alone may resume the session.
	subject  string
	outbound delivery.Outbound
	rpc      rpc.Endpoint
	// isBridge marks a bridge session; see bridge.go.
	isBridge bool

	// shard.lifecycleMu guards these.
	will                   *willMessage
	willTimer, expiryTimer *time.Timer
	// connectedWithExpiry means that the last CONNECT had a session expiry.
	connectedWithExpiry bool
	ended               bool
	// offline means that the session is in Registry.offlineCount.
	offline bool

	// These are written under both shard.lifecycleMu and the outbound's lock, so either lock allows reading.
	conn          *Conn // nil while offline
	subscriptions map[string]subscription

	// qos2IDs holds the packet ids of QoS 2 publishes until PUBREL. The value is true once
	// the bus has the message. The outbound's lock guards it.
	qos2IDs map[uint16]bool
}

// subscription is one topic filter of a session. Packages events, store, queue and rpc implement it.
type subscription interface {
	Base() *delivery.Subscriber
	// Open subscribes on the bus. It is called with no lock held. Start, and Close after Start, need lifecycleMu.
	Open(context.Context) error
	// Start begins to deliver.
	Start()
	// Close undoes Open and Start, as far as they were called.
	Close()
}

// connectionObserver is a subscription that does part of its work only while the session is connected.
type connectionObserver interface {
	// OnConnect follows Start, and each later connect.
	OnConnect()
	// OnDisconnect follows each disconnect, and precedes Close. It may be called twice in a row.
	OnDisconnect()
}

func (s *Session) init(r *Registry, identity *shim.Identity) {
	s.registry, s.subject = r, identity.Subject
	s.shard, s.hash = r.findShard(identity.ClientID)
	s.outbound.Init(r.Service, identity.ClientID)
	s.rpc = rpc.Endpoint{Service: r.rpc, Outbound: &s.outbound, UsesPeers: s.isBridge}
}

// selectBatcher depends only on the client id, so that publish order holds across a takeover.
func (s *Session) selectBatcher(pattern topic.Pattern) *batcher.Batcher[ackTarget] {
	batchers := s.registry.batchers[pattern]
	return batchers[s.hash%uint64(len(batchers))]
}

// attachLocked makes c the session's connection.
func (s *Session) attachLocked(c *Conn, info *shim.ClientInfo, outbox shim.Outbox, will *willMessage) {
	s.stopTimersLocked() // a delayed will is not published [MQTT-3.1.3-9]
	s.will, s.connectedWithExpiry = will, c.SessionExpiry > 0
	c.session = s
	s.outbound.Lock()
	s.conn = c
	s.outbound.SetConnLocked(&c.Conn, info, outbox)
	for _, sub := range s.subscriptions {
		sub.Base().ResetAuthorizationLocked()
	}
	s.outbound.Unlock()
	for _, sub := range s.subscriptions {
		if observer, ok := sub.(connectionObserver); ok {
			observer.OnConnect()
		}
	}
	s.registry.ReportLifecycle(metrics.LifecycleEvent{Kind: metrics.Connected, ClientID: c.clientID})
	publishPresence(c, "connect", nil)
}

// closeConnectionLocked disconnects and detaches the connection, if there is one.
func (s *Session) closeConnectionLocked(cause error) {
	if c := s.conn; c != nil {
		s.outbound.Lock()
		c.DisconnectLocked(cause)
		s.outbound.Unlock()
		s.detachLocked(cause, errors.Is(cause, errTakenOver))
	}
}

// detachLocked removes the connection, and ends the session or starts its timers. A nil
// cause is a normal DISCONNECT, which discards the will.
func (s *Session) detachLocked(cause error, isTakeover bool) {
	c := s.conn
	c.stopPublishing()
	c.publishMu.Lock() // the will must follow a publish that is in progress
	s.outbound.Lock()
	s.conn = nil
	s.outbound.ClearConnLocked()
	expiry := c.SessionExpiry
	s.outbound.Unlock()
	c.publishMu.Unlock()

	if c.credentialsTimer != nil {
		c.credentialsTimer.Stop()
	}
	for _, sub := range s.subscriptions {
		if observer, ok := sub.(connectionObserver); ok {
			observer.OnDisconnect()
		}
	}
	s.rpc.FailOpenRequests()
	if s.isBridge {
		s.rpc.LeavePeers()
		s.endLocked()
		return
	}
	s.registry.ReportLifecycle(metrics.LifecycleEvent{Kind: metrics.Disconnected, ClientID: c.clientID, Err: cause})
	publishPresence(c, "disconnect", cause)

	if cause == nil {
		s.will = nil
	}
	keepSession := expiry > 0
	if !isTakeover {
		keepSession = s.registry.markDisconnected(s, keepSession)
	}
	if !keepSession {
		s.endLocked()
		return
	}
	s.startTimerLocked(&s.expiryTimer, expiry, s.endLocked)
	if s.will != nil && s.will.delay > 0 {
		s.startTimerLocked(&s.willTimer, s.will.delay, s.publishWillLocked)
	} else {
		s.publishWillLocked()
	}
}

// endLocked publishes any remaining will and discards the session, which has no connection.
func (s *Session) endLocked() {
	if s.ended {
		return
	}
	s.ended = true
	s.stopTimersLocked()
	s.publishWillLocked()
	for _, sub := range s.subscriptions {
		s.closeSubscriptionLocked(sub)
	}
	s.outbound.UpdateAndResume(s.outbound.CloseLocked)
	s.registry.removeSession(s)
	if !s.isBridge {
		s.registry.ReportLifecycle(metrics.LifecycleEvent{Kind: metrics.SessionEnded, ClientID: s.outbound.ClientID})
	}
}

// startSubscriptionLocked adds sub to the table and starts it.
func (s *Session) startSubscriptionLocked(sub subscription) {
	s.outbound.Lock()
	if s.subscriptions == nil {
		s.subscriptions = map[string]subscription{}
	}
	s.subscriptions[sub.Base().FilterText] = sub
	s.outbound.Unlock()
	sub.Start()
	if observer, ok := sub.(connectionObserver); ok {
		observer.OnConnect()
	}
}

// closeSubscriptionLocked removes sub from the table and closes it.
func (s *Session) closeSubscriptionLocked(sub subscription) {
	s.outbound.Lock()
	sub.Base().Closed = true
	delete(s.subscriptions, sub.Base().FilterText)
	s.outbound.Unlock()
	if observer, ok := sub.(connectionObserver); ok {
		observer.OnDisconnect()
	}
	sub.Close()
	s.reportSubscription(metrics.Unsubscribed, sub.Base().FilterText, nil)
}

// reportSubscription reports a lifecycle event for a filter.
func (s *Session) reportSubscription(kind metrics.LifecycleKind, filterText string, err error) {
	if r := s.registry; r.OnLifecycleEvent != nil {
		filter, _ := r.Mapper.Subscribe(filterText, 1) // an invalid filter has no channel
		r.ReportLifecycle(metrics.LifecycleEvent{
			Kind: kind, ClientID: s.outbound.ClientID, Topic: filterText, Pattern: filter.Pattern, Channel: filter.Channel, Err: err,
		})
	}
}

func (s *Session) publishWillLocked() {
	if will := s.will; will != nil {
		s.will = nil
		will.conn.publishWill(&will.Publication)
	}
}

// startTimerLocked stores in field a timer that runs action under the lifecycle lock, unless stopTimersLocked comes first.
func (s *Session) startTimerLocked(field **time.Timer, delay time.Duration, action func()) {
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		s.shard.lifecycleMu.Lock()
		defer s.shard.lifecycleMu.Unlock()
		if *field == timer {
			action()
		}
	})
	*field = timer
}

func (s *Session) stopTimersLocked() {
	for _, timer := range [...]*time.Timer{s.willTimer, s.expiryTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
	s.willTimer, s.expiryTimer = nil, nil
}

type presenceEvent struct {
	Event    string    `json:"event"`
	ClientID string    `json:"client_id"`
	Time     time.Time `json:"time"`
	Reason   string    `json:"reason"`
	Code     byte      `json:"code"`
}

// publishPresence publishes a "connect" or "disconnect" event on the presence channel, if
// one is configured. It never blocks: while the batcher is full, the event is dropped.
func publishPresence(c *Conn, eventName string, cause error) {
	r := c.registry
	if r.PresenceChannel == "" {
		return
	}
	code := reason.Of(cause)
	event := presenceEvent{Event: eventName, ClientID: c.clientID, Time: time.Now().UTC(), Reason: reason.Text(cause), Code: byte(code)}
	switch {
	case eventName == "connect" && c.resumed:
		event.Reason = "session resumed"
	case eventName == "connect":
		event.Reason = "new session"
	case cause == nil:
		event.Reason = "normal disconnection"
	case code == reason.DisconnectWithWill:
		event.Reason = "disconnection with will"
	case code == reason.Unspecified:
		event.Reason = "connection lost"
	}
	state := newPublishState(context.Background(), c)
	defer state.release()
	payload, err := json.Marshal(event)
	if err == nil {
		m := backend.Message{Channel: r.PresenceChannel, Payload: payload, Native: &backend.Native{}}
		err = state.addToBatcher(topic.Events, &m, ackTarget{conn: c, nonBlocking: true})
	}
	status := metrics.StatusSuccess
	if err != nil {
		status = metrics.StatusDropped
		r.LogBusError("presence.error", r.PresenceChannel, err)
	}
	state.call.AddCount(metrics.OpPresence, status, 1)
}
