package session

import (
	"context"
	"time"

	"github.com/mqttkube/bridge/internal/core/policy"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	errInvalidQoS        = reason.New(reason.ImplementationSpecific, "QoS is 0, 1 or 2")
	errRetainUnsupported = reason.New(reason.ImplementationSpecific, "this bus cannot retain messages; clear the retain flag")
	errRequestNeedsV5    = reason.New(reason.ImplementationSpecific, "commands and queries need MQTT 5")
	errNotARequest       = reason.New(reason.TopicNameInvalid, "a request's topic starts with commands/ or queries/")
)

// Publish handles PUBLISH packets. If ctx ends while one waits for a full batcher, that packet fails.
func (c *Conn) Publish(ctx context.Context, publications []shim.Publication) {
	state := newPublishState(ctx, c)
	state.call.BeforeWait = c.beforeWait
	if !c.publishMu.TryLock() {
		state.call.NotifyBeforeBlock()
		if c.PublishingStopped.Load() { // Drain holds the lock while it waits for the bus
			state.release()
			return
		}
		c.publishMu.Lock()
	}
	defer c.publishMu.Unlock()
	for i := range publications {
		p := &publications[i]
		if c.PublishingStopped.Load() {
			break
		}
		if c.session.isBridge { // its caller gets a result at every QoS, and has no packet ids
			c.routePublish(state, p, ackTarget{conn: c, qos: 1})
		} else if p.QoS != 2 || c.registerQoS2ID(state, p.ID) {
			c.routePublish(state, p, ackTarget{conn: c, packetID: p.ID, qos: p.QoS})
		}
	}
	state.publishInline()
	// The acknowledgements of inline events may have queued behind that of a slower publish.
	c.session.outbound.Lock()
	c.enforceReceiveMaximumLocked(state, 0)
	c.session.outbound.Unlock()
	state.release()
}

// publishWill publishes for a connection that has ended. It never waits for the bus.
func (c *Conn) publishWill(p *shim.Publication) {
	c.publishMu.Lock()
	defer c.publishMu.Unlock()
	state := newPublishState(context.Background(), c)
	c.routePublish(state, p, ackTarget{conn: c, nonBlocking: true})
	state.publishInline()
	state.release()
}

// routePublish validates p, and passes it to the handler of its pattern.
func (c *Conn) routePublish(state *publishState, p *shim.Publication, target ackTarget) {
	// The message is built in place, as the next inline event, because that is the hot path.
	last := len(state.events)
	state.events = append(state.events, backend.Message{})
	err := c.authorizePublish(p)
	if err == nil && len(c.registry.PublishInterceptors) > 0 {
		p, err = state.interceptPublish(p)
	}
	if err == nil {
		err = c.buildMessage(p, &state.events[last], &state.propertyBuffer)
	}
	pattern := c.route.Pattern
	if err == nil && pattern == topic.Events && !p.Retain && c.registry.Features.Inline && c.session.shard.batchedEvents.Load() == 0 {
		state.targets = append(state.targets, target)
		return
	}

	m := &state.message
	*m = state.events[last]
	state.events[last] = backend.Message{}
	state.events = state.events[:last]
	state.publishInline() // earlier events keep their order
	if !c.reserveAckIndex(state, &target) {
		return
	}
	call, endpoint := &state.call, &c.session.rpc
	switch {
	case err != nil:
	case policy.IsBatched(pattern):
		err = state.addToBatcher(pattern, m, target)
		if err == nil {
			return // publishBatch acknowledges it
		}
	case pattern == topic.Reply:
		endpoint.DeliverReply(call, m.Clone())
	case pattern == topic.Answer:
		err = endpoint.HandleResponse(call, c.route.Channel, m)
	default:
		var request *rpc.Request
		request, err = endpoint.SendRequest(call, &state.requests, pattern, m, p.Expiry, c.replyTo)
		if err == nil {
			c.completePublish(call, target, nil) // it is counted when it has a response
			request.MarkAcknowledged(call)
			return
		}
	}
	c.registry.reportPublish(call, pattern, c.clientID, c.route.Topic, c.route.Channel, err)
	c.completePublish(call, target, err)
}

// authorizePublish sets c.route, and checks that the client may publish p there.
func (c *Conn) authorizePublish(p *shim.Publication) error {
	r, route := c.registry, &c.route
	if generation := r.Policy.Generation.Load(); route.Topic != string(p.Topic) || c.policyGeneration != generation {
		c.route, c.policyGeneration = r.Policy.MapTopic(p.Topic), generation
		c.routeAuthorized = route.Err == nil && r.Policy.Allows(c.Identity, route.Pattern, route.Channel, true)
	}
	if !c.routeAuthorized || p.Denied || !policy.IsBatched(route.Pattern) || p.QoS > 2 || c.replyTo.Callback != nil {
		return c.findRefusal(p)
	}
	return nil
}

// buildMessage fills in m for c.route. m borrows from p and propertyBuffer.
func (c *Conn) buildMessage(p *shim.Publication, m *backend.Message, propertyBuffer *props.Block) error {
	r, route := c.registry, &c.route
	m.Channel, m.Topic, m.Sender, m.Payload, m.QoS = route.Channel, route.Topic, c.clientID, p.Payload, p.QoS
	m.Retain = p.Retain && route.Pattern == topic.Events
	if m.Retain && r.retained == nil {
		return errRetainUnsupported
	}
	if p.Expiry > 0 {
		m.Expires = time.Now().Add(min(p.Expiry, r.Limits.MessageExpiry))
	}
	if len(p.Properties) == 0 {
		return nil
	}
	properties, err := p.Properties.Canonical(propertyBuffer)
	if !c.V311 || len(r.PublishInterceptors) > 0 { // MQTT 3.1.1 has no properties, but an interceptor may add some
		m.Properties = properties
	}
	return err
}

// findRefusal returns the first error that applies to p, in the order of docs/reason-codes.md.
func (c *Conn) findRefusal(p *shim.Publication) (err error) {
	route := &c.route
	if route.Err != nil && reason.Of(route.Err) != reason.NotAuthorized {
		return route.Err
	}
	switch {
	case c.replyTo.Callback != nil: // Bridge.Request, which needs no Response Topic
		if !rpc.IsRequest(route.Pattern) {
			err = errNotARequest
		}
	case route.Pattern == topic.Reply:
		err = topic.CheckReply(route.Topic, c.clientID)
	case rpc.IsRequest(route.Pattern) && c.V311:
		err = errRequestNeedsV5
	case rpc.IsRequest(route.Pattern):
		c.replyTo, err = rpc.ReadReplyAddress(p.Properties, c.clientID, c.replyTo.Topic)
	case route.Pattern == topic.Answer && c.session == nil: // CONNECT is checking a will, so no request can be open
		err = rpc.ErrUnknownRequest
	}
	switch {
	case err != nil:
		return err
	case route.Err != nil:
		return route.Err
	case !c.routeAuthorized || p.Denied:
		return policy.ErrDenied
	case p.QoS > 2:
		return errInvalidQoS
	}
	return nil
}
