package session

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/events"
	"github.com/mqttkube/bridge/internal/core/policy"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/core/store"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxConcurrentOpens is how many filters of one SUBSCRIBE may wait for a remote bus at once.
	maxConcurrentOpens = 64
	// maxFilterBytes bounds the parts of a filter that no channel limit covers: a $share group and a $reply filter.
	maxFilterBytes = 2048

	// The values of the subscription option Retain Handling that send retained messages.
	sendRetainedAlways, sendRetainedIfNew = 0, 1
)

var (
	errFilterNeedsV5        = reason.New(reason.ImplementationSpecific, "queues and $serve need MQTT 5")
	errServeUnsupported     = reason.New(reason.ImplementationSpecific, "this bus cannot deliver requests to MQTT clients")
	errTooManySubscriptions = reason.New(reason.QuotaExceeded, "the client has too many subscriptions")
	errFilterTooLong        = reason.Oversize("a filter may have at most 2048 bytes")
	errDetached             = reason.New(reason.Unspecified, "the connection has ended")
)

// Subscribe handles the filters of one SUBSCRIBE packet.
func (c *Conn) Subscribe(ctx context.Context, requests []shim.Subscription) []shim.Grant {
	r, outbound := c.registry, &c.session.outbound
	grants, subs := make([]shim.Grant, len(requests)), make([]subscription, len(requests))
	outbound.Lock()
	remainingCount := r.Limits.Subscriptions - len(c.session.subscriptions)
	outbound.Unlock()
	if c.session.isBridge {
		remainingCount = r.Limits.Subscriptions - r.countBridgeSessions(c.clientID) + 1 // the count includes this one
	}
	for i := range requests {
		subs[i], grants[i].Err = c.newSubscription(&requests[i], &remainingCount)
	}
	if c.mayWaitForBus(subs) { // otherwise the timer is a needless cost
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, env.BusTimeout)
		defer cancel()
	}
	remoteBus := !r.Features.Inline
	forEachAcceptedFilter(grants, remoteBus, func(i int) error { return c.openSubscription(ctx, subs[i]) })

	// From here, deliveries wait, so that SUBACK and the retained messages come first.
	outbound.Lock()
	c.PendingSubscribes++
	outbound.Unlock()
	var needRetained []*delivery.Subscriber
	forEachAcceptedFilter(grants, false, func(i int) error {
		active, existed, err := c.installSubscription(subs[i])
		handling := requests[i].RetainHandling
		if err == nil && active.Filter.Pattern == topic.Events && (handling == sendRetainedAlways || handling == sendRetainedIfNew && !existed) {
			needRetained = append(needRetained, active)
		}
		return err
	})
	forEachAcceptedFilter(grants, remoteBus, func(i int) (err error) {
		if replay := asStoreReplay(subs[i]); replay != nil {
			err = replay.StartReplay(ctx)
		}
		if err != nil {
			c.Unsubscribe(requests[i].Filter)
		}
		return err
	})
	if r.retained != nil && len(needRetained) > 0 {
		r.events.SendRetained(ctx, r.retained, needRetained)
	}
	outbound.Lock()
	c.PendingSubscribes--
	c.Paused = true
	outbound.Unlock()

	for i, grant := range grants {
		r.RecordOperation(metrics.OpSubscribe, env.StatusOf(grant.Err), 1, 0)
		if grant.Err != nil {
			r.LogClientError("subscription.error", c.clientID, requests[i].Filter, grant.Err)
			c.session.reportSubscription(metrics.SubscribeRefused, requests[i].Filter, grant.Err)
		} else {
			c.session.reportSubscription(metrics.Subscribed, requests[i].Filter, nil)
			grants[i].QoS = grantQoS(subs[i].Base().Filter.Pattern, requests[i].QoS)
		}
	}
	return grants
}

// forEachAcceptedFilter calls step for the index of each grant that has no error yet, and stores the result there.
func forEachAcceptedFilter(grants []shim.Grant, concurrently bool, step func(index int) error) {
	runEvery := func(first, stride int) {
		for i := first; i < len(grants); i += stride {
			if grants[i].Err == nil {
				grants[i].Err = step(i)
			}
		}
	}
	if !concurrently || len(grants) == 1 {
		runEvery(0, 1)
		return
	}
	var workers sync.WaitGroup
	for first := range min(len(grants), maxConcurrentOpens) {
		workers.Go(func() { runEvery(first, maxConcurrentOpens) })
	}
	workers.Wait()
}

// mayWaitForBus reports whether subscribing needs a timeout. An element of subs is nil if its filter was refused.
func (c *Conn) mayWaitForBus(subs []subscription) bool {
	r := c.registry
	return !r.Features.Inline || r.retained != nil && r.retained.Loading() ||
		slices.ContainsFunc(subs, func(sub subscription) bool { return sub != nil && sub.Base().Filter.Pattern != topic.Events })
}

func grantQoS(pattern topic.Pattern, requested byte) byte {
	if pattern == topic.Queues {
		return 1
	}
	return min(requested, 2)
}

// asStoreReplay returns sub if it is a store subscription that asks for messages that are already stored, and otherwise nil.
func asStoreReplay(sub subscription) *store.Subscription {
	if replay, ok := sub.(*store.Subscription); ok && replay.IsReplay() {
		return replay
	}
	return nil
}

// newSubscription checks request, in the order of docs/reason-codes.md, and returns a subscription
// of its pattern. remainingCount is how many more subscriptions the session may have.
func (c *Conn) newSubscription(request *shim.Subscription, remainingCount *int) (subscription, error) {
	r, s := c.registry, c.session
	filter, err := r.Mapper.Subscribe(request.Filter, request.QoS)
	properties := request.Properties[:min(len(request.Properties), props.MaxCount+1)] // one extra is enough to refuse
	var start backend.Start
	var hasStart bool
	switch {
	case err != nil:
	case filter.Pattern == topic.Reply:
		err = topic.CheckReply(request.Filter, c.clientID)
	case c.V311 && (filter.Pattern == topic.Queues || rpc.IsRequest(filter.Pattern)):
		err = errFilterNeedsV5
	case rpc.IsRequest(filter.Pattern) && !r.Features.Respond:
		err = errServeUnsupported
	default:
		start, hasStart, err = r.store.ReadStart(filter.Pattern, properties)
	}
	if err != nil {
		return nil, err
	}
	if request.Denied || !r.Policy.Allows(c.Identity, filter.Pattern, filter.Channel, false) &&
		(filter.Parent == "" || !r.Policy.Allows(c.Identity, filter.Pattern, filter.Parent, false)) {
		return nil, policy.ErrDenied
	}
	if _, err := props.ToTags(properties); err != nil {
		return nil, err
	}
	if len(request.Filter) > maxFilterBytes {
		return nil, errFilterTooLong
	}
	s.outbound.Lock()
	isNew := s.subscriptions[request.Filter] == nil
	s.outbound.Unlock()
	if isNew {
		*remainingCount--
		if *remainingCount < 0 {
			return nil, errTooManySubscriptions
		}
	}

	base := delivery.Subscriber{Outbound: &s.outbound, FilterText: request.Filter, Filter: filter,
		ID: request.ID, QoS: grantQoS(filter.Pattern, request.QoS), NoLocal: request.NoLocal,
		RetainAsPublished: request.RetainAsPublished, IncludeSequence: hasStart && filter.Pattern == topic.Store}
	switch filter.Pattern {
	case topic.Events:
		return &events.Subscription{Subscriber: base, Service: r.events}, nil
	case topic.Store:
		return r.store.NewSubscription(base, start), nil
	case topic.Queues:
		return r.queues.NewSubscription(base), nil
	case topic.Reply:
		return s.rpc.NewReplySubscription(base), nil
	}
	return &rpc.Responder{Subscriber: base, Endpoint: &s.rpc}, nil
}

// openSubscription opens sub, unless the bus cannot serve its pattern now. An inline bus
// routes events and requests in memory, so a failure of its storage does not affect them.
func (c *Conn) openSubscription(ctx context.Context, sub subscription) error {
	pattern, err := sub.Base().Filter.Pattern, c.registry.Backend.Ready()
	inMemory := c.registry.Features.Inline && (pattern == topic.Events || rpc.IsRequest(pattern)) && !errors.Is(err, backend.ErrClosed)
	if err != nil && pattern != topic.Reply && !inMemory {
		return err
	}
	return sub.Open(ctx)
}

// installSubscription starts sub, which is open, and returns the active subscriber of its filter.
// An existing subscription only takes the options of sub, so that its flow is not interrupted
// [MQTT-3.8.4-3], unless sub asks for a replay.
func (c *Conn) installSubscription(sub subscription) (active *delivery.Subscriber, existed bool, err error) {
	s := c.session
	c.runIfCurrent(func() {
		existing := s.subscriptions[sub.Base().FilterText]
		existed = existing != nil
		if existed && asStoreReplay(sub) == nil {
			active = existing.Base()
			s.outbound.Lock()
			active.Options = sub.Base().Options
			s.outbound.Unlock()
			return
		}
		if existed {
			s.closeSubscriptionLocked(existing)
		}
		s.startSubscriptionLocked(sub)
		active = sub.Base()
	})
	if active != sub.Base() {
		sub.Close()
	}
	if active == nil {
		return nil, false, errDetached
	}
	return active, existed, nil
}

// Unsubscribe handles one filter of an UNSUBSCRIBE packet.
func (c *Conn) Unsubscribe(filter string) (existed bool) {
	c.runIfCurrent(func() {
		if sub := c.session.subscriptions[filter]; sub != nil {
			existed = true
			c.session.closeSubscriptionLocked(sub)
		}
	})
	return existed
}

// reopenResponders subscribes the $serve subscriptions of a resumed session on the bus again.
func (c *Conn) reopenResponders(ctx context.Context) error {
	var responders []*rpc.Responder
	c.runIfCurrent(func() {
		for _, sub := range c.session.subscriptions {
			if responder, ok := sub.(*rpc.Responder); ok && responder.NeedsReopen() {
				responders = append(responders, responder)
			}
		}
	})
	for _, responder := range responders {
		if err := responder.Reopen(ctx, c.runIfCurrent); err != nil {
			return err
		}
	}
	return nil
}
