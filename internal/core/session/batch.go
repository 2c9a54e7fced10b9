package session

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/mqttkube/bridge/internal/core/batcher"
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/policy"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// publishState is the working memory of one call of Conn.Publish.
type publishState struct {
	call delivery.CallState
	ctx  context.Context
	conn *Conn
	// events and targets are the events that publishInline sends as one batch.
	events  []backend.Message
	targets []ackTarget
	// message is the current publish, if it is not in events.
	message backend.Message
	// intercepted is the copy of the current publish that interceptors may change.
	intercepted shim.Publication
	// propertyBuffer holds the properties that had to be reordered into canonical form.
	propertyBuffer props.Block
	requests       rpc.Batch
	// batchers have received messages, and are started at the next flush.
	batchers []*batcher.Batcher[ackTarget]
}

var publishStatePool = sync.Pool{New: func() any { return new(publishState) }}

func newPublishState(ctx context.Context, c *Conn) *publishState {
	state := publishStatePool.Get().(*publishState)
	state.ctx, state.conn = ctx, c
	state.call.Init(c.registry.Service)
	state.requests.Values = c.Values.Context
	return state
}

// release flushes and frees p. No Outbound may be locked.
func (p *publishState) release() {
	p.flush()
	p.propertyBuffer = p.propertyBuffer[:0] // flush must not reset it, because p.message may still refer to it
	p.ctx, p.conn, p.call.BeforeWait, p.message.Payload, p.message.Properties = nil, nil, nil, nil, nil
	p.intercepted.Payload, p.intercepted.Properties, p.intercepted.Topic = nil, nil, nil
	publishStatePool.Put(p)
}

// interceptPublish returns the copy of original that the publish interceptors have changed.
func (p *publishState) interceptPublish(original *shim.Publication) (_ *shim.Publication, err error) {
	c := p.conn
	access := shim.Access{ClientID: c.clientID, Pattern: c.route.Pattern, Channel: c.route.Channel, Write: true, Identity: c.Identity}
	p.intercepted = *original
	p.intercepted.Properties = slices.Clip(original.Properties) // so that AppendUser does not write to the host's buffer
	p.intercepted.Payload = slices.Clip(original.Payload)
	for _, intercept := range c.registry.PublishInterceptors {
		if err == nil {
			err = intercept(c.Values.Context, access, &p.intercepted)
		}
	}
	p.intercepted.QoS = original.QoS
	return &p.intercepted, err
}

// flush starts the batchers, reports the metrics and flushes the outboxes.
func (p *publishState) flush() {
	p.requests.Close()
	for i, b := range p.batchers {
		b.Start()
		p.batchers[i] = nil
	}
	p.batchers = p.batchers[:0]
	p.call.Flush()
}

// publishInline publishes p.events on an inline bus, on this goroutine, and acknowledges them.
func (p *publishState) publishInline() {
	if len(p.events) == 0 {
		return
	}
	r := p.conn.registry
	errs := r.publishToBus(&p.conn.Values, &p.call, topic.Events, p.events)
	r.completeBatch(&p.call, topic.Events, p.events, p.targets, errs)
	clear(p.events)
	clear(p.targets)
	p.events, p.targets = p.events[:0], p.targets[:0]
}

// addToBatcher copies m into the session's batcher. While that is full, it waits until the
// connection stops publishing or p.ctx ends, unless target is nonBlocking.
func (p *publishState) addToBatcher(pattern topic.Pattern, m *backend.Message, target ackTarget) error {
	s := p.conn.session
	b := s.selectBatcher(pattern)
	if pattern == topic.Events {
		s.shard.batchedEvents.Add(1)
	}
	for !b.TryAdd(m, target, target.nonBlocking) {
		if target.nonBlocking || !p.flushAndWaitForCapacity(b) {
			if pattern == topic.Events {
				s.shard.batchedEvents.Add(-1)
			}
			return cmp.Or(env.ContextError(p.ctx), batcher.ErrFull)
		}
	}
	if !slices.Contains(p.batchers, b) {
		p.batchers = append(p.batchers, b)
	}
	return nil
}

func (p *publishState) flushAndWaitForCapacity(b *batcher.Batcher[ackTarget]) bool {
	p.flush()
	b.Start() // the publishers that filled it may not have flushed yet
	p.call.NotifyBeforeBlock()
	return b.WaitForCapacity(p.ctx, p.conn.PublishingStopped.Load)
}

// publishBatch is the send function of the batchers.
func (r *Registry) publishBatch(pattern topic.Pattern, batch []backend.Message, targets []ackTarget) {
	call := r.NewCallState()
	defer call.Release()
	// The bus receives the publisher's context values only if the batch has one publisher.
	ctx, first := &delivery.CallContext{Context: r.Context}, targets[0].conn
	if !slices.ContainsFunc(targets, func(target ackTarget) bool { return target.conn != first }) {
		ctx.Context = env.WithValues(r.Context, first.Values.Context)
	}
	var errs []error
	if slices.ContainsFunc(batch, func(m backend.Message) bool { return m.Retain }) {
		errs = r.retained.Publish(call, batch, func(events []backend.Message) []error { return r.publishToBus(ctx, call, pattern, events) })
	} else {
		errs = r.publishToBus(ctx, call, pattern, batch)
	}
	if pattern == topic.Events {
		for _, target := range targets {
			target.conn.session.shard.batchedEvents.Add(-1)
		}
	}
	r.completeBatch(call, pattern, batch, targets, errs)
}

// publishToBus calls Backend.Publish. The event handlers that an inline bus calls use call.
func (r *Registry) publishToBus(ctx *delivery.CallContext, call *delivery.CallState, pattern topic.Pattern, batch []backend.Message) []error {
	if pattern == topic.Events && r.Features.Inline {
		ctx.AttachCallState(call)
		defer ctx.DetachCallState(call)
	}
	return r.Backend.Publish(ctx, pattern, batch)
}

// completeBatch counts, logs and acknowledges the messages of a published batch.
func (r *Registry) completeBatch(call *delivery.CallState, pattern topic.Pattern, batch []backend.Message, targets []ackTarget, errs backend.BatchErrors) {
	if errs == nil {
		call.AddCount(metrics.Operation(pattern), metrics.StatusSuccess, len(batch))
	}
	for i, err := range errs {
		r.reportPublish(call, pattern, batch[i].Sender, batch[i].Topic, batch[i].Channel, err)
	}
	// Consecutive messages of one session share one lock acquisition.
	var locked *Session
	for i, target := range targets {
		if target.qos == 0 {
			continue
		}
		if s := target.conn.session; s != locked {
			if locked != nil {
				locked.outbound.Unlock()
			}
			locked = s
			s.outbound.Lock()
		}
		target.conn.completePublishLocked(call, target, errs.At(i))
	}
	if locked != nil {
		locked.outbound.Unlock()
	}
}

// reportPublish counts one publish, and logs it if it failed.
func (r *Registry) reportPublish(call *delivery.CallState, pattern topic.Pattern, clientID, topicName, channel string, err error) {
	if err != nil {
		r.LogClientError("publish.error", clientID, topicName, err)
		r.ReportLifecycle(metrics.LifecycleEvent{
			Kind: metrics.PublishRefused, ClientID: clientID, Topic: topicName, Pattern: pattern, Channel: channel, Err: err,
		})
	}
	operation := metrics.OpPublishOther
	if policy.IsOnBus(pattern) {
		operation = metrics.Operation(pattern)
	}
	call.AddCount(operation, env.StatusOf(err), 1)
}
