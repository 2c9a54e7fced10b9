// Package events delivers the Events pattern: live events, and the retained messages
// that match a new subscription.
package events

import (
	"context"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/fanout"
	"github.com/mqttkube/bridge/internal/core/retain"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// A batch of minEagerFlushBytes is flushed after each subscriber. It is then written while
	// it is in the CPU cache, and the client reads it while the next subscriber is served.
	minEagerFlushBytes = 4 << 10
	// A fan-out of slowFanOutBytes takes about a millisecond, if each socket write counts as writeCostBytes.
	slowFanOutBytes = 4 << 20
	writeCostBytes  = 16 << 10
)

// Service holds the event subscriptions of a gateway.
type Service struct {
	delivery *delivery.Service
	groups   fanout.Registry[delivery.Subscriber]
}

// NewService returns a Service without subscriptions.
func NewService(d *delivery.Service) *Service {
	s := &Service{delivery: d}
	s.groups.Subscribe = func(ctx context.Context, group *fanout.Group[delivery.Subscriber]) (func(), error) {
		source := backend.Source{Pattern: topic.Events, Channel: group.Channel}
		return d.Backend.Subscribe(ctx, source, func(ctx context.Context, messages []backend.Message) { fanOut(ctx, d, group, messages) })
	}
	return s
}

// fanOut delivers messages, which have one channel, to the members of group.
func fanOut(ctx context.Context, d *delivery.Service, group *fanout.Group[delivery.Subscriber], messages []backend.Message) {
	if topic.Reserved(messages[0].Channel) {
		return
	}
	call := d.AcquireCallState(ctx)
	subscribers := group.Members(new([1]*delivery.Subscriber))
	refs := call.BorrowMessages(messages, len(subscribers))
	estimatedBytes := len(messages) * (len(messages[0].Topic) + len(messages[0].Payload))
	if int64(len(subscribers))*int64(estimatedBytes+writeCostBytes) >= slowFanOutBytes {
		call.NotifyBeforeBlock()
	}
	flushEagerly := len(subscribers) > 1 && estimatedBytes >= minEagerFlushBytes
	for _, sub := range subscribers {
		d.Memory.EvictIfOverLimit(call)
		outbound := sub.Outbound
		outbound.Lock()
		for _, accepted := range sub.AcceptedRangesLocked(refs) {
			outbound.SendOrEnqueueLocked(call, sub, accepted)
		}
		outbound.Unlock()
		if flushEagerly {
			call.FlushOutboxes()
		}
	}
	call.ReturnMessages()
	call.Release()
}

// SendRetained queues the matching retained messages for subscribers, which already receive live events.
func (s *Service) SendRetained(ctx context.Context, retained *retain.Store, subscribers []*delivery.Subscriber) {
	retained.Synchronize(ctx)
	call := s.delivery.NewCallState()
	defer call.Release()
	seen := map[*delivery.Subscriber]bool{} // a SUBSCRIBE may repeat a filter a million times
	for _, sub := range subscribers {
		if seen[sub] {
			continue
		}
		seen[sub] = true
		if messages := retained.FindMatching(&sub.Filter); len(messages) > 0 {
			s.delivery.Memory.EvictIfOverLimit(call)
			sub.Outbound.Lock()
			sub.Outbound.EnqueueRetainedLocked(call, sub, messages)
			sub.Outbound.Unlock()
		}
	}
}

// Subscription is an event subscription. It also receives while its session is offline.
type Subscription struct {
	delivery.Subscriber
	Service    *Service
	membership fanout.Membership[delivery.Subscriber]
}

// Open subscribes on the bus.
func (s *Subscription) Open(ctx context.Context) error {
	return s.membership.Open(ctx, &s.Service.groups, &s.Filter)
}

// Start begins to receive events.
func (s *Subscription) Start() { s.membership.Join(&s.Subscriber) }

// Close releases the bus subscriptions.
func (s *Subscription) Close() { s.membership.Close() }
