package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	errTooManyRequests = reason.New(reason.QuotaExceeded, "too many requests are pending; try again later")
	// ErrNoResponder ends a request that has no responder. reason.Text gives the text for its reply.
	ErrNoResponder = fmt.Errorf("%w: %w", backend.ErrNoResponder, reason.New(reason.Unspecified, "no responder is subscribed to this channel"))
	// ErrTimeout ends a request that has no response in time.
	ErrTimeout = fmt.Errorf("%w: %w", context.DeadlineExceeded, reason.New(reason.Unspecified, "timeout: no response came in time"))
)

// Request is a command or query that a client has sent.
type Request struct {
	group   *requestGroup
	pattern topic.Pattern
	replyTo ReplyAddress

	// The reply follows both the PUBACK and the response, which can happen in either order.
	// completedSteps counts the two, and the second sends the reply.
	completedSteps atomic.Int32
	response       backend.Response
	err            error
}

// Batch lets the consecutive requests of one call share a timer. The zero value is
// empty. It is used for one connection until Close.
type Batch struct {
	// Values has the context values that the back end receives with each request.
	Values context.Context
	group  *requestGroup
}

// Close ends the batch. Its requests continue.
func (b *Batch) Close() {
	if b.group != nil {
		b.group.releaseRef()
		b.group = nil
	}
}

// SendRequest passes a command or query to the bus. expiry is its Message Expiry Interval.
// On success, the caller acknowledges the publish and then calls MarkAcknowledged.
func (e *Endpoint) SendRequest(
	call *delivery.CallState, batch *Batch, pattern topic.Pattern, m *backend.Message, expiry time.Duration, replyTo ReplyAddress,
) (*Request, error) {
	s, d := e.Service, e.Service.delivery
	if s.pendingCount.Add(1) > int64(d.Limits.PendingRequests) {
		s.pendingCount.Add(-1)
		return nil, errTooManyRequests
	}
	timeout := d.RequestTimeout
	if expiry > 0 {
		timeout = min(timeout, expiry, d.Limits.MessageExpiry)
	}
	if batch.group == nil || batch.group.timeout != timeout || batch.group.Err() != nil {
		batch.Close()
		batch.group = e.newRequestGroup(batch.Values, timeout)
	}
	group := batch.group
	group.refCount.Add(1)
	request := &Request{group: group, pattern: pattern, replyTo: replyTo}
	if !d.Features.Inline {
		call.NotifyBeforeBlock()
	}
	group.AttachCallState(call)
	err := d.Backend.Request(group, pattern, m, request.handleResponse)
	group.DetachCallState(call)
	if err != nil {
		s.pendingCount.Add(-1)
		group.releaseRef()
		return nil, err
	}
	return request, nil
}

// MarkAcknowledged sends the reply if the response has already arrived.
func (r *Request) MarkAcknowledged(call *delivery.CallState) {
	if r.completedSteps.Add(1) == 2 {
		r.sendReply(call)
	}
}

func (r *Request) handleResponse(response backend.Response, err error) {
	r.response, r.err = response, err
	if r.completedSteps.Add(1) == 2 {
		call := r.group.endpoint.Service.delivery.AcquireCallState(r.group)
		r.sendReply(call)
		call.Release()
	}
}

func (r *Request) sendReply(call *delivery.CallState) {
	e := r.group.endpoint
	d := e.Service.delivery
	if r.err != nil {
		r.err = r.classifyFailure()
		r.response = backend.Response{Error: reason.Text(r.err)}
	}
	status := metrics.StatusSuccess
	if !r.response.Executed {
		status = metrics.StatusError
	}
	respondedAt := d.Now()
	d.RecordOperation(metrics.Operation(r.pattern), status, 1, respondedAt-r.group.sentAt)
	// This comes before the reply, so that a client at the limit can send its next request at once.
	e.Service.pendingCount.Add(-1)
	reply, omittedTags := BuildReply(r.replyTo, &r.response, r.pattern == topic.Queries)
	call.AddCount(metrics.OpDeliverTag, metrics.StatusDropped, omittedTags)
	if r.replyTo.Callback != nil {
		call.AddCount(metrics.OpResponse, metrics.StatusSuccess, 1)
		r.replyTo.Callback(reply, r.err)
	} else {
		e.DeliverReply(call, reply)
	}
	d.RecordOperation(metrics.OpResponse, metrics.StatusSuccess, 0, max(d.Now()-respondedAt, 1))
	r.group.releaseRef()
}

// classifyFailure returns r.err in a form for which reason.Text gives the text for the client.
// The bus's own error text goes only to the log.
func (r *Request) classifyFailure() error {
	deadline, _ := r.group.Deadline()
	switch {
	case errors.Is(r.err, backend.ErrNoResponder):
		return ErrNoResponder
	case errors.Is(r.err, context.DeadlineExceeded) || !time.Now().Before(deadline):
		return ErrTimeout
	case r.group.Err() != nil:
		return env.ErrShuttingDown
	}
	e := r.group.endpoint
	e.Service.delivery.LogClientError("request.error", e.Outbound.ClientID, r.replyTo.Topic, r.err)
	return r.err
}

// requestScope is the parent context of a session's request groups. The Outbound's lock guards groupCount.
type requestScope struct {
	ctx        context.Context
	cancel     context.CancelCauseFunc
	groupCount int
}

// CancelRequestsLocked fails the client's pending requests. The result reports, under
// the Outbound's lock, whether all their replies have been delivered.
func (e *Endpoint) CancelRequestsLocked() (finished func() bool) {
	scope := e.outgoing
	if scope != nil {
		scope.cancel(env.ErrShuttingDown)
	}
	return func() bool { return scope == nil || scope.groupCount == 0 }
}

// requestGroup is the context, and so the timer, of the requests in one Batch that have the same timeout.
type requestGroup struct {
	delivery.CallContext
	cancel   context.CancelFunc
	endpoint *Endpoint
	scope    *requestScope
	timeout  time.Duration
	sentAt   time.Duration
	// refCount counts the requests that have no reply, and the Batch while it may add more.
	refCount atomic.Int32
}

func (e *Endpoint) newRequestGroup(values context.Context, timeout time.Duration) *requestGroup {
	d := e.Service.delivery
	g := &requestGroup{endpoint: e, timeout: timeout, sentAt: d.Now()}
	g.refCount.Store(1)
	e.Outbound.Lock()
	if e.outgoing == nil || e.outgoing.ctx.Err() != nil {
		e.outgoing = new(requestScope)
		e.outgoing.ctx, e.outgoing.cancel = context.WithCancelCause(d.Context)
	}
	g.scope = e.outgoing
	g.scope.groupCount++
	e.Outbound.Unlock()
	g.Context, g.cancel = context.WithTimeout(env.WithValues(g.scope.ctx, values), timeout)
	return g
}

func (g *requestGroup) releaseRef() {
	if g.refCount.Add(-1) > 0 {
		return
	}
	g.cancel()
	outbound := g.endpoint.Outbound
	outbound.Lock()
	defer outbound.Unlock()
	g.scope.groupCount--
	if g.scope.groupCount == 0 {
		g.scope.cancel(nil)
		outbound.Changed.Broadcast()
	}
}
