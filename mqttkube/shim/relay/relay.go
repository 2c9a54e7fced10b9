// Package relay is the broker-independent part of a shim on [mqttkube.Bridge]. The broker keeps its
// sessions, packet ids and access rules. A [Client] keeps the bus's side of one connection: its
// publishes in order, its subscriptions, and the messages that it has not yet acknowledged.
//
// A shim calls these methods when its broker handles a packet:
//
//	CONNECT      NewClient; after CONNACK, Restore for each subscription of the session, and Start
//	PUBLISH      Publish, whose result is the PUBACK or PUBREC
//	SUBSCRIBE    Subscribe for each filter; after SUBACK, Start
//	UNSUBSCRIBE  Unsubscribe
//	PUBACK       Settle, as for PUBREC
//	disconnect   Detach if the session continues, and Close when it ends
//
// [Sessions] keeps the Clients of a broker, and makes the calls for CONNECT and disconnect.
package relay

import (
	"bytes"
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxUnsettled is the default and the upper limit of Options.ReceiveMaximum.
const maxUnsettled = 1024

var (
	errRequestNeedsV5 = reason.New(reason.ImplementationSpecific, "commands and queries need MQTT 5")
	errFilterNeedsV5  = reason.New(reason.ImplementationSpecific, "queues and $serve need MQTT 5")
	errDetached       = reason.New(reason.Unspecified, "the connection has ended")
)

// IsBusTopic reports whether the first level of name, a topic name or filter, is one of the five
// patterns, $serve or $reply. It ignores a $share/<group>/ prefix. All other names stay with the
// broker. A shim may use another rule, because a Client passes every name to the Bridge.
func IsBusTopic(name string) bool { return parsePattern(name) != topic.None }

// parsePattern returns the pattern that the first level of name selects: Answer for $serve, and None for no prefix.
func parsePattern(name string) topic.Pattern {
	if rest, isShared := strings.CutPrefix(name, "$share/"); isShared {
		_, name, _ = strings.Cut(rest, "/")
	}
	level, _, _ := strings.Cut(name, "/")
	switch level {
	case "$serve":
		return topic.Answer
	case "$reply":
		return topic.Reply
	}
	for pattern := topic.Events; pattern <= topic.Queries; pattern++ {
		if level == pattern.String() {
			return pattern
		}
	}
	return topic.None
}

// Options describes one connection. K is the type of the keys of Client.Track, such as uint16 for packet ids.
type Options[K comparable] struct {
	// Identity is the client as the broker has authenticated it.
	Identity mqttkube.Identity
	// V311 marks an MQTT 3.1.1 client, which is refused queue subscriptions, $serve and requests.
	V311 bool
	// ReceiveMaximum limits the tracked messages of all subscriptions together, and is their default
	// prefetch limit. Zero, or a value above 1024, means 1024.
	ReceiveMaximum int
	// Deliver passes m to the broker, and is required. The calls are made one at a time, and may
	// block. Unless m.QoS is 0, it must call client.Track before the client can receive m, or settle m itself.
	// After an error m is Nacked or, if the connection has been detached, kept for the next one.
	Deliver func(client *Client[K], m *mqttkube.Received) error
	// Disconnect closes the connection, and is required. It is called when the gateway ends a
	// subscription, or Restore fails. reason.Of(cause) is the DISCONNECT code.
	Disconnect func(cause error)
	// Resend is for a broker that does not resend the bus's messages after a reconnect. The next
	// connection's Deliver then first receives each unsettled message again, as the same value with Dup
	// set. Without it, the keys stay valid for the next connection. Queue messages are always requeued instead.
	Resend bool
}

// Client is the bus's side of one client connection. Its methods may be called concurrently. Once it
// is detached, or a later connection has resumed its session, it cannot change the session.
type Client[K comparable] struct {
	ctx      context.Context
	options  Options[K]
	pipeline *mqttkube.Pipeline // nil in the result of Sessions.Get for an unknown connection
	session  *session[K]
}

// session is the state that a Client passes to the next connection of a persistent session.
type session[K comparable] struct {
	bridge       mqttkube.Bridge
	handlerQueue mqttkube.HandlerQueue
	// deliverMu is held while a message waits for Options.Deliver, and during that call. It is locked before mu.
	deliverMu sync.Mutex
	// changed wakes the holder of deliverMu.
	changed chan struct{}

	mu sync.Mutex
	// owner is the latest connection, or nil after Close.
	owner             *Client[K]
	attached, started bool
	subscriptions     map[string]*subscription
	unsettled         map[K]trackedMessage
	trackCount        uint64
	resendQueue       []*mqttkube.Received
	willTimer         *time.Timer
}

// NewClient returns the Client of a new connection, which passes ctx to bridge. It delivers nothing until Start.
//
// previous is the last Client of the session that the connection resumes, or nil for a new session.
// It is detached, and its subscriptions pass to the result. If its identity is different, it is closed
// instead, so that Restore authorizes each subscription again.
func NewClient[K comparable](ctx context.Context, bridge mqttkube.Bridge, options Options[K], previous *Client[K]) *Client[K] {
	options.ReceiveMaximum = min(cmp.Or(max(options.ReceiveMaximum, 0), maxUnsettled), maxUnsettled)
	c := &Client[K]{ctx: ctx, options: options, pipeline: mqttkube.NewPipeline(ctx, bridge, options.Identity)}
	if previous != nil && c.resumeSession(previous) {
		return c
	}
	c.session = &session[K]{
		bridge: bridge, changed: make(chan struct{}, 1), owner: c, attached: true,
		subscriptions: map[string]*subscription{}, unsettled: map[K]trackedMessage{},
	}
	return c
}

func (c *Client[K]) resumeSession(previous *Client[K]) bool {
	a, b := previous.options.Identity, c.options.Identity
	if a.ClientID != b.ClientID || a.Subject != b.Subject || a.Username != b.Username || !a.Expires.Equal(b.Expires) || !a.Attributes.Equal(b.Attributes) {
		previous.Close()
		return false
	}
	previous.Detach()
	s := previous.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owner != previous {
		return false
	}
	c.session, s.owner, s.attached = s, c, true
	if s.willTimer != nil {
		s.willTimer.Stop()
	}
	return true
}

// Publish is [mqttkube.Pipeline.Publish] for this client: done receives the results in publish order,
// and nil only once the bus has the message. MQTT 3.1.1 has no failure codes, so after an error the
// shim must close such a client's connection.
func (c *Client[K]) Publish(message mqttkube.Publication, done func(error)) {
	var refusal error
	if c.pipeline == nil {
		refusal = errDetached
	}
	if c.options.V311 && (bytes.HasPrefix(message.Topic, []byte("commands/")) || bytes.HasPrefix(message.Topic, []byte("queries/"))) {
		refusal = errRequestNeedsV5
	}
	if refusal == nil {
		c.pipeline.Publish(message, done)
	} else if done != nil {
		c.Flush()
		done(refusal)
	}
}

// Flush waits for the results of all earlier calls of Publish.
func (c *Client[K]) Flush() {
	if c.pipeline != nil {
		c.pipeline.Flush()
	}
}

// Detach ends the connection of a session that continues. Queue and $serve subscriptions are closed,
// and unsettled queue messages are requeued. The other subscriptions wait for the next connection, as
// [mqttkube.MessageHandler] describes for a blocked handler. Pending publishes continue.
func (c *Client[K]) Detach() { c.endConnection(false) }

// Close ends the session: it closes all subscriptions, and requeues the unsettled queue messages.
// Pending publishes continue.
func (c *Client[K]) Close() { c.endConnection(true) }

func (c *Client[K]) endConnection(endSession bool) {
	s := c.session
	var subscribers []mqttkube.Subscriber
	s.mu.Lock()
	if s.owner == c {
		s.attached, s.started = false, false
		for filter, sub := range s.subscriptions {
			if endSession || needsConnection(filter) {
				subscribers = append(subscribers, sub.subscriber)
				delete(s.subscriptions, filter)
			}
		}
		s.releaseUnsettledLocked(c.options.Resend)
		if endSession {
			s.owner, s.unsettled, s.resendQueue = nil, nil, nil
			if s.willTimer != nil && s.willTimer.Stop() {
				s.willTimer.Reset(0)
			}
		}
		wait.Notify(s.changed)
	}
	s.mu.Unlock()
	for _, subscriber := range subscribers {
		_ = subscriber.Close()
	}
}

func (c *Client[K]) isAttachedLocked() bool { return c.session.owner == c && c.session.attached }
