package relay

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The values of SubscribeOptions.RetainHandling that withhold retained messages.
const (
	retainedIfNew = 1
	retainedNever = 2
)

type subscription struct {
	options    mqttkube.SubscribeOptions
	subscriber mqttkube.Subscriber
	id         atomic.Uint32
}

// needsConnection reports whether filter consumes a queue or serves requests.
func needsConnection(filter string) bool {
	pattern := parsePattern(filter)
	return pattern == topic.Queues || pattern == topic.Answer
}

// satisfies reports whether sub can continue in place of a new subscription with options o.
func (sub *subscription) satisfies(o *mqttkube.SubscribeOptions) bool {
	pattern := parsePattern(o.Filter)
	resendsRetained := o.RetainHandling == 0 && (pattern == topic.Events || pattern == topic.None)
	replays := o.Start.From != mqttkube.FromNew || slices.ContainsFunc(o.Properties, func(p props.UserProperty) bool { return p.Key == props.KeyStart })
	return !resendsRetained && !replays && sub.subscriber.Err() == nil &&
		o.QoS == sub.options.QoS && o.NoLocal == sub.options.NoLocal && o.RetainAsPublished == sub.options.RetainAsPublished
}

// Subscribe handles one filter of a SUBSCRIBE packet, whose Subscription Identifier is id, or 0. It returns
// the granted QoS, or an error whose reason.Of is the SUBACK code. All deliveries then wait until Start.
//
// An existing subscription to the filter continues if the options are the same, and ask for neither a
// replay nor retained events. Otherwise the new one replaces it, and its undelivered messages are not sent.
func (c *Client[K]) Subscribe(options mqttkube.SubscribeOptions, id uint32) (qos byte, err error) {
	if c.options.V311 && needsConnection(options.Filter) {
		return 0, errFilterNeedsV5
	}
	s := c.session
	s.mu.Lock()
	attached, existing := c.isAttachedLocked(), s.subscriptions[options.Filter]
	if attached {
		s.started = false
	}
	s.mu.Unlock()
	switch {
	case !attached:
		return 0, errDetached
	case existing != nil && existing.satisfies(&options):
		existing.id.Store(id)
		return existing.subscriber.QoS(), nil
	case existing != nil && options.RetainHandling == retainedIfNew: // [MQTT-3.3.1-10]
		options.RetainHandling = retainedNever
	}
	options.HandlerQueue, options.Prefetch = &s.handlerQueue, cmp.Or(options.Prefetch, c.options.ReceiveMaximum)
	sub := &subscription{options: options}
	sub.id.Store(id)
	sub.subscriber, err = s.bridge.Subscribe(c.ctx, c.options.Identity, options, func(ctx context.Context, m *mqttkube.Received) {
		m.SubscriptionID, m.Dup = sub.id.Load(), false
		s.deliverMessage(ctx, m)
	})
	if err != nil {
		return 0, err
	}
	if !c.replaceSubscription(options.Filter, sub) {
		_ = sub.subscriber.Close()
		return 0, errDetached
	}
	go s.watchSubscription(sub)
	return sub.subscriber.QoS(), nil
}

// replaceSubscription closes the subscription to filter, and stores sub unless it is nil. It returns false if c is detached.
func (c *Client[K]) replaceSubscription(filter string, sub *subscription) bool {
	s := c.session
	s.mu.Lock()
	attached, existing := c.isAttachedLocked(), s.subscriptions[filter]
	if attached && sub != nil {
		s.subscriptions[filter] = sub
	} else if attached {
		delete(s.subscriptions, filter)
	}
	s.mu.Unlock()
	if attached && existing != nil {
		_ = existing.subscriber.Close()
	}
	return attached
}

// watchSubscription disconnects the client when the gateway ends sub.
func (s *session[K]) watchSubscription(sub *subscription) {
	<-sub.subscriber.Done()
	s.mu.Lock()
	isCurrent := s.subscriptions[sub.options.Filter] == sub
	if isCurrent {
		delete(s.subscriptions, sub.options.Filter)
	}
	owner, attached := s.owner, s.attached
	s.mu.Unlock()
	if isCurrent && attached {
		owner.options.Disconnect(sub.subscriber.Err())
	}
}

// Restore is Subscribe for a subscription that the broker has kept in a session, or loaded from its storage.
// It sends no retained messages, and leaves a subscription that has passed from the previous connection
// unchanged. If the filter is now refused, it returns false, and the shim removes it from the broker's
// session. After any other failure it calls Options.Disconnect, so that the next connection tries again.
func (c *Client[K]) Restore(options mqttkube.SubscribeOptions, id uint32) (keep bool) {
	if c.hasSubscription(options.Filter) {
		return true
	}
	options.RetainHandling = retainedNever
	_, err := c.Subscribe(options, id)
	if err == nil || errors.Is(err, errDetached) {
		return true
	}
	if reason.Permanent(err) {
		return false
	}
	c.options.Disconnect(err)
	return true
}

// Unsubscribe closes the subscription to filter, which requeues its unsettled queue messages, and reports whether it existed.
func (c *Client[K]) Unsubscribe(filter string) (existed bool) {
	return c.hasSubscription(filter) && c.replaceSubscription(filter, nil)
}

func (c *Client[K]) hasSubscription(filter string) bool {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	return c.session.subscriptions[filter] != nil
}
