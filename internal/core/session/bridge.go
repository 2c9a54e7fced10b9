package session

import (
	"context"
	"fmt"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/policy"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var errNoClientID = reason.New(reason.ClientIDInvalid, "Identity.ClientID must be UTF-8 text that is not empty and has no U+0000")

// bridgeCall is the state of one call of mqttkube.Bridge. It is a "bridge session" with one
// connection, so that the call runs the same code as an MQTT client's packet. Unlike an MQTT
// session, it does not own its client id, and has no will, expiry or presence events.
type bridgeCall struct {
	session  Session
	conn     Conn
	identity shim.Identity
	// errs receives the results of a publish call, of which resultCount of messageCount have arrived.
	errs                      backend.BatchErrors
	resultCount, messageCount int
}

// newBridgeCall returns a call whose connection writes to outbox, or to the call itself if that is nil.
func (r *Registry) newBridgeCall(ctx context.Context, identity *shim.Identity, outbox shim.Outbox, window uint16) (*bridgeCall, error) {
	switch {
	case ctx.Err() != nil:
		return nil, env.ContextError(ctx)
	case r.Closed():
		return nil, env.ErrShuttingDown
	case identity.ClientID == "" || !props.Legal(identity.ClientID):
		return nil, errNoClientID
	case !identity.Expires.IsZero() && !time.Now().Before(identity.Expires):
		return nil, errCredentialsExpired
	}
	b := &bridgeCall{identity: *identity}
	if outbox == nil {
		outbox = b
	}
	s, c := &b.session, &b.conn
	s.isBridge, s.conn = true, c
	s.init(r, identity)
	c.registry, c.session, c.clientID = r, s, identity.ClientID
	c.Identity, c.Values.Context = &b.identity, context.WithoutCancel(ctx)
	s.outbound.SetConnLocked(&c.Conn, &shim.ClientInfo{ReceiveMaximum: window}, outbox) // s is not shared yet
	return b, nil
}

// Publish implements Bridge.Publish.
func (r *Registry) Publish(ctx context.Context, sender *shim.Identity, publications []shim.Publication) backend.BatchErrors {
	b, err := r.newBridgeCall(ctx, sender, nil, 0)
	if err != nil {
		return backend.FailAll(len(publications), err)
	}
	return b.publishAndWait(ctx, publications)
}

func (b *bridgeCall) publishAndWait(ctx context.Context, publications []shim.Publication) backend.BatchErrors {
	c, outbound := &b.conn, &b.session.outbound
	if !c.registry.bridgePublishes.TryAdd() {
		return backend.FailAll(len(publications), env.ErrShuttingDown)
	}
	defer c.registry.bridgePublishes.Done()
	b.messageCount = len(publications)
	c.Publish(ctx, publications)
	outbound.Lock()
	defer outbound.Unlock()
	wait.Until(ctx, &outbound.Changed, func() bool { return c.pendingAcks.Len() == 0 })
	c.Closed = true // later results must not change b.errs
	for i := range c.pendingAcks.Len() {
		ack := *c.pendingAcks.At(i)
		if !ack.complete {
			ack.err = fmt.Errorf("%w: %w", backend.ErrOutcomeUnknown, env.ContextError(ctx))
		}
		b.Acknowledge(shim.Ack{Err: ack.err})
	}
	return b.errs
}

// Acknowledge implements shim.Outbox. Results arrive in publish order.
func (b *bridgeCall) Acknowledge(ack shim.Ack) {
	if ack.Err != nil {
		b.errs.Set(b.messageCount, b.resultCount, ack.Err)
	}
	b.resultCount++
}

// The rest of shim.Outbox is unused, because a publish call has no subscriptions and is in no registry.
func (*bridgeCall) Deliver([]shim.Delivery) (int, error) { return 0, shim.ErrFull }
func (*bridgeCall) Flush()                               {}
func (*bridgeCall) Disconnect(error)                     {}

// Request implements Bridge.Request.
func (r *Registry) Request(ctx context.Context, sender *shim.Identity, request shim.Publication) (backend.Response, error) {
	b, err := r.newBridgeCall(ctx, sender, nil, 0)
	if err != nil {
		return backend.Response{}, err
	}
	if deadline, ok := ctx.Deadline(); ok && (request.Expiry <= 0 || time.Until(deadline) < request.Expiry) {
		request.Expiry = max(time.Until(deadline), 1)
	}
	reply, replied := shim.Delivery{Pattern: topic.Reply}, make(chan error, 1)
	b.conn.replyTo.Callback = func(m backend.Message, err error) {
		reply.Payload, reply.Properties = m.Payload, m.Properties
		replied <- err
	}
	if errs := b.publishAndWait(ctx, []shim.Publication{request}); errs != nil {
		return backend.Response{}, errs[0]
	}
	select {
	case err = <-replied:
	case <-ctx.Done():
		b.session.outbound.Lock()
		defer b.session.outbound.Unlock()
		b.session.rpc.CancelRequestsLocked()
		return backend.Response{}, env.ContextError(ctx)
	}
	if err != nil {
		return backend.Response{Error: reason.Text(err)}, err
	}
	if err := b.conn.InterceptDelivery("", &reply); err != nil {
		return backend.Response{}, err
	}
	return rpc.ParseResponse(reply.Properties, reply.Payload)
}

// Subscribe implements Bridge.Subscribe. It returns a connection with that one subscription, and
// its granted QoS. The caller calls Ready on it, and later Detach.
func (r *Registry) Subscribe(
	ctx context.Context, subscriber *shim.Identity, request shim.Subscription, prefetch int, outbox shim.Outbox,
) (*Conn, byte, error) {
	b, err := r.newBridgeCall(ctx, subscriber, outbox, uint16(min(max(prefetch, 0), delivery.MaxPacketID)))
	if err != nil {
		return nil, 0, err
	}
	s, c := &b.session, &b.conn
	if !r.registerBridgeSession(s) {
		return nil, 0, env.ErrShuttingDown
	}
	grant := c.Subscribe(ctx, []shim.Subscription{request})[0]
	if grant.Err != nil {
		c.Detach(nil)
		return nil, 0, grant.Err
	}
	c.runIfCurrent(func() {
		c.startCredentialsTimer()
		if !policy.IsBatched(s.subscriptions[request.Filter].Base().Filter.Pattern) {
			s.rpc.JoinPeers()
		}
	})
	return c, grant.QoS, nil
}

// registerBridgeSession makes s visible to Close, Disconnect and eviction. It returns false if Close has begun.
func (r *Registry) registerBridgeSession(s *Session) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	clientID := s.outbound.ClientID
	if r.Closed() {
		return false
	}
	if r.bridgeSessions[clientID] == nil {
		r.bridgeSessions[clientID] = map[*Session]bool{}
	}
	r.bridgeSessions[clientID][s] = true
	return true
}

func (r *Registry) countBridgeSessions(clientID string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.bridgeSessions[clientID])
}
