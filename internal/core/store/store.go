// Package store delivers the Events-Store pattern.
//
// A subscriber that keeps up receives live messages from the bus subscription that its
// fanout.Group shares. One that is slow, offline or replaying skips them, and later
// catches up through a reader: a bus subscription of its own that starts at its position.
// The reader ends when it reaches the group's last sequence.
package store

import (
	"context"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/fanout"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxReadAheadBytes bounds the messages that are buffered for one subscription.
const maxReadAheadBytes = 512 << 10

// Service holds the store subscriptions of a gateway.
type Service struct {
	delivery *delivery.Service
	groups   fanout.Registry[Subscription]
}

// Subscription is a store subscription and its position in the channel.
type Subscription struct {
	delivery.Subscriber
	service    *Service
	membership fanout.Membership[Subscription]
	group      *fanout.Group[Subscription]
	// replay means that the client asked for messages that are already stored.
	replay bool

	// The Outbound's lock guards the rest.

	// catchingUp means that the next message must come from a reader, which starts at next.
	catchingUp bool
	next       backend.Start
	reader     *reader
	// lastReaderSequence is the last sequence that a reader delivered. Live messages up to it are duplicates.
	lastReaderSequence uint64
}

// reader is the bus subscription through which one Subscription catches up.
type reader struct {
	ctx    context.Context
	cancel context.CancelFunc
	start  backend.Start
	// resume wakes the reader's handler when it waits for read-ahead capacity.
	resume chan struct{}
}

// NewService returns a Service without subscriptions.
func NewService(d *delivery.Service) *Service {
	s := &Service{delivery: d}
	s.groups.Subscribe = func(ctx context.Context, group *fanout.Group[Subscription]) (func(), error) {
		source := backend.Source{Pattern: topic.Store, Channel: group.Channel}
		return d.Backend.Subscribe(ctx, source, func(_ context.Context, messages []backend.Message) { s.fanOut(group, messages) })
	}
	return s
}

// NewSubscription returns a subscription that begins at start.
func (s *Service) NewSubscription(base delivery.Subscriber, start backend.Start) *Subscription {
	replay := start.From != backend.FromNew
	sub := &Subscription{Subscriber: base, service: s, replay: replay, catchingUp: replay, next: start}
	sub.Resumer = sub
	return sub
}

// fanOut delivers live messages to the members of group.
func (s *Service) fanOut(group *fanout.Group[Subscription], messages []backend.Message) {
	// This is stored first, so that a reader that has reached it has missed no live message.
	group.LastSequence.Store(messages[len(messages)-1].Sequence)
	call := s.delivery.NewCallState()
	subscriptions := group.Members(new([1]*Subscription))
	refs := call.BorrowMessages(messages, len(subscriptions))
	for _, sub := range subscriptions {
		sub.Outbound.Lock()
		sub.deliverLiveLocked(call, refs)
		sub.Outbound.Unlock()
	}
	call.ReturnMessages()
	call.Release()
}

func (s *Subscription) deliverLiveLocked(call *delivery.CallState, refs []delivery.MessageRef) {
	if s.next.From == backend.FromLast {
		// No reader has delivered the message that was the last one, and now it precedes refs.
		s.next = fromSequence(max(refs[0].Sequence, 2) - 1)
	}
	for len(refs) > 0 && refs[0].Sequence <= s.lastReaderSequence {
		refs = refs[1:]
	}
	if len(refs) == 0 || s.catchingUp || s.Closed {
		return
	}
	s.lastReaderSequence = 0
	if count := s.deliverLocked(call, refs); count < len(refs) {
		s.catchingUp, s.next = true, fromSequence(refs[count].Sequence)
		s.RegisterForResumeLocked()
	}
}

func fromSequence(sequence uint64) backend.Start {
	return backend.Start{From: backend.FromSequence, Sequence: sequence}
}

// deliverLocked sends or enqueues refs until the read-ahead is full, and returns how many it consumed.
func (s *Subscription) deliverLocked(call *delivery.CallState, refs []delivery.MessageRef) int {
	for start, accepted := range s.AcceptedRangesLocked(refs) {
		for i := s.Outbound.TrySendLocked(call, &s.Subscriber, accepted); i < len(accepted); i++ {
			if !s.canReadAheadLocked(maxReadAheadBytes) {
				return start + i
			}
			s.Outbound.EnqueueLocked(&s.Subscriber, &accepted[i])
		}
	}
	return len(refs)
}

// canReadAheadLocked reports whether one more message may be buffered. A connected session
// with an empty backlog may always buffer one, so that it makes progress.
func (s *Subscription) canReadAheadLocked(maxBytes int) bool {
	outbound, d := s.Outbound, s.service.delivery
	if outbound.OpenConnLocked() == nil {
		return false
	}
	return s.HeldBytes == 0 && outbound.DrainedLocked() ||
		s.HeldBytes < maxBytes && outbound.HeldBytesLocked() < d.Limits.SessionBytes/2 && !d.Memory.HalfUsed()
}

// ResumeLocked implements delivery.Resumer. It starts or wakes the reader once half of the read-ahead is free.
func (s *Subscription) ResumeLocked(*delivery.CallState) bool {
	switch d := s.service.delivery; {
	case !s.canReadAheadLocked(maxReadAheadBytes / 2):
		return false
	case s.reader != nil:
		wait.Notify(s.reader.resume)
	case s.catchingUp:
		r := s.createReaderLocked()
		d.DrainTasks.Go(func() {
			d.RetryWithBackoff(r.ctx, "store.error", s.Filter.Channel, func() error { return s.subscribeReader(r.ctx, r) })
		})
	}
	return true
}

// IsReplay reports whether the subscription asks for messages that are already stored.
func (s *Subscription) IsReplay() bool { return s.replay }

// StartReplay starts the reader of a started subscription for which IsReplay is true.
func (s *Subscription) StartReplay(ctx context.Context) error {
	s.Outbound.Lock()
	if s.Closed || s.Outbound.OpenConnLocked() == nil || s.reader != nil {
		s.RegisterForResumeLocked()
		s.Outbound.Unlock()
		return nil
	}
	r := s.createReaderLocked()
	s.Outbound.Unlock()
	err := s.subscribeReader(ctx, r)
	if err != nil {
		// If a takeover keeps the subscription, this starts another reader.
		s.Outbound.UpdateAndResume(func(*delivery.CallState) { s.stopReaderLocked() })
	}
	s.service.delivery.RecordOperation(metrics.OpReplay, env.StatusOf(err), 1, 0)
	return err
}

func (s *Subscription) createReaderLocked() *reader {
	ctx, cancel := context.WithCancel(s.service.delivery.Context)
	s.reader = &reader{ctx: ctx, cancel: cancel, start: s.next, resume: make(chan struct{}, 1)}
	return s.reader
}

func (s *Subscription) stopReaderLocked() {
	if s.reader == nil {
		return
	}
	s.reader.cancel()
	s.reader = nil
	if s.catchingUp {
		s.RegisterForResumeLocked()
	}
}

// subscribeReader subscribes r on the bus until r.ctx ends. ctx bounds only the setup.
func (s *Subscription) subscribeReader(ctx context.Context, r *reader) error {
	d := s.service.delivery
	source := backend.Source{Pattern: topic.Store, Channel: s.Filter.Channel, Start: r.start}
	stop, err := d.Backend.Subscribe(ctx, source, func(_ context.Context, messages []backend.Message) {
		messages = s.deliverFromReader(r, messages)
		for len(messages) > 0 && wait.ForSignal(r.ctx, r.resume) {
			messages = s.deliverFromReader(r, messages)
		}
	})
	if err == nil {
		d.DrainTasks.Go(func() {
			<-r.ctx.Done()
			stop()
		})
	}
	return err
}

// deliverFromReader delivers messages, and returns those that must wait for read-ahead capacity.
func (s *Subscription) deliverFromReader(r *reader, messages []backend.Message) []backend.Message {
	call := s.service.delivery.NewCallState()
	defer call.Release()
	refs := call.BorrowMessages(messages, 1)
	defer call.ReturnMessages()
	s.Outbound.Lock()
	defer s.Outbound.Unlock()
	if s.reader != r {
		return nil
	}
	if count := s.deliverLocked(call, refs); count < len(messages) {
		s.next = fromSequence(messages[count].Sequence)
		s.RegisterForResumeLocked()
		return messages[count:]
	}
	last := messages[len(messages)-1].Sequence
	s.next = fromSequence(last + 1)
	if lastLive := s.group.LastSequence.Load(); lastLive != 0 && last >= lastLive {
		s.catchingUp, s.lastReaderSequence = false, last
		s.stopReaderLocked()
	}
	return nil
}

// Open subscribes to the live messages on the bus.
func (s *Subscription) Open(ctx context.Context) error {
	err := s.membership.Open(ctx, &s.service.groups, &s.Filter)
	s.group = s.membership.Groups[0]
	return err
}

// Start begins to receive live messages.
func (s *Subscription) Start() { s.membership.Join(s) }

// OnConnect does nothing: the reader restarts through ResumeLocked.
func (s *Subscription) OnConnect() {}

// OnDisconnect stops the reader. The subscription keeps its position.
func (s *Subscription) OnDisconnect() {
	s.Outbound.Lock()
	defer s.Outbound.Unlock()
	s.stopReaderLocked()
}

// Close releases the bus subscription.
func (s *Subscription) Close() { s.membership.Close() }
