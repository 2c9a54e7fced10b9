package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/fanout"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// ErrUnknownRequest refuses a response that matches none of the client's open requests.
var ErrUnknownRequest = reason.New(reason.NotAuthorized, "this client has no such request open: it was not asked, has answered, or is too late")

// Responder is a $serve subscription. It is subscribed on the bus only while its session is connected.
type Responder struct {
	delivery.Subscriber
	Endpoint   *Endpoint
	membership fanout.Membership[Responder]
}

// inboundRequest is a request that a responder has received and not answered.
type inboundRequest struct {
	reply func(backend.Response)
	// group is set if the requester is a client of a gateway on the same inline bus.
	group *requestGroup
}

// dispatchRequest sends a request from the bus to one responder, round-robin. If none can
// take it, it declines instead of replying with a failure: a responder outside this
// gateway may be executing the request, and the first response wins.
func (s *Service) dispatchRequest(
	ctx context.Context, registry *fanout.Registry[Responder], group *fanout.Group[Responder],
	request *backend.Message, reply func(backend.Response),
) {
	if topic.Reserved(request.Channel) {
		backend.Decline(ctx)
		return
	}
	call := s.delivery.AcquireCallState(ctx)
	defer call.Release()
	m, token, err := buildResponderMessage(ctx, call, request)
	ref := [1]delivery.MessageRef{{Message: m}}
	tryGroup := func(g *fanout.Group[Responder]) bool {
		responders, first := g.Members(new([1]*Responder)), g.RoundRobinIndex.Add(1)
		for i := range uint64(len(responders)) {
			if responders[(first+i)%uint64(len(responders))].trySendRequest(ctx, call, &ref, token, reply) {
				return true
			}
		}
		return false
	}
	_, busTriesOthers := ctx.(*backend.DeclineContext)
	switch {
	case err != nil:
		s.delivery.LogBusError("serve.error", request.Channel, err)
	case tryGroup(group):
		return
	case !busTriesOthers: // the bus has chosen one of this gateway's matching filters
		call.NotifyBeforeBlock()
		for _, other := range registry.MatchingGroups(request.Channel) {
			if other != group && tryGroup(other) {
				return
			}
		}
	}
	call.AddCount(metrics.OpServe, metrics.StatusError, 1)
	backend.Decline(ctx)
}

// buildResponderMessage returns a copy of request with a new token in its Response Topic and Correlation Data.
func buildResponderMessage(ctx context.Context, call *delivery.CallState, request *backend.Message) (_ *backend.Message, token string, _ error) {
	m := *call.ConvertNative(request)
	properties, err := m.Properties.Decode()
	if err != nil {
		return nil, "", err
	}
	// The token must be unique but need not be secret, because it is valid only in the responder's session.
	var random [12]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint32(random[8:], rand.Uint32())
	responseTopic := hex.AppendEncode(append(make([]byte, 0, 48), topic.AnswerPrefix...), random[:])
	properties.ResponseTopic, properties.CorrelationData = string(responseTopic), responseTopic[len(topic.AnswerPrefix):]
	m.Properties, err = properties.Block()
	m.Expires, _ = ctx.Deadline()
	return &m, properties.ResponseTopic[len(topic.AnswerPrefix):], err
}

// trySendRequest returns false if the responder is offline, not authorized or at a limit.
func (r *Responder) trySendRequest(
	ctx context.Context, call *delivery.CallState, ref *[1]delivery.MessageRef, token string, reply func(backend.Response),
) bool {
	e := r.Endpoint
	e.Outbound.Lock()
	defer e.Outbound.Unlock()
	conn := e.Outbound.OpenConnLocked()
	atLimit := e.openRequests != nil && e.openRequests.Len() >= e.Service.delivery.Limits.PendingRequests
	if conn == nil || conn.V311 || atLimit || !r.AcceptsMessageLocked(ref[0].Message) ||
		!e.Outbound.SendOrRefuseLocked(call, &r.Subscriber, ref) {
		return false
	}
	if e.openRequests == nil {
		e.openRequests = &wait.Pending[string, inboundRequest]{L: e.Outbound}
	}
	group, _ := delivery.UnwrapContext(ctx).(*requestGroup)
	e.openRequests.Add(ctx, token, inboundRequest{reply: reply, group: group})
	return true
}

// HandleResponse passes m, which the client published to the Response Topic of token, to the bus.
func (e *Endpoint) HandleResponse(call *delivery.CallState, token string, m *backend.Message) error {
	response, err := ParseResponse(m.Properties, bytes.Clone(m.Payload))
	if err != nil {
		return err
	}
	response.Sender = e.Outbound.ClientID
	request, ok := e.takeOpenRequest(token)
	if !ok {
		return ErrUnknownRequest
	}
	if request.group != nil {
		request.group.AttachCallState(call)
		defer request.group.DetachCallState(call)
	}
	request.reply(response)
	return nil
}

func (e *Endpoint) takeOpenRequest(token string) (request inboundRequest, ok bool) {
	for responder := range e.clientEndpoints {
		responder.Outbound.Lock()
		if responder.openRequests != nil {
			request, ok = responder.openRequests.Take(token)
		}
		responder.Outbound.Unlock()
		if ok {
			break
		}
	}
	return request, ok
}

// FailOpenRequests replies with a failure to the requests of a responder that has disconnected.
// They are not retransmitted, because a command must not run after it was reported as failed.
func (e *Endpoint) FailOpenRequests() {
	var requests []inboundRequest
	e.Outbound.Lock()
	if e.openRequests != nil {
		requests = e.openRequests.TakeAll()
		e.openRequests = nil
		e.Outbound.DiscardRequestsLocked() // including those that have timed out
	}
	e.Outbound.Unlock()
	for _, request := range requests {
		e.Service.delivery.RecordOperation(metrics.OpServe, metrics.StatusError, 1, 0)
		request.reply(backend.Response{Error: "the responder disconnected before it answered"})
	}
}

// Open subscribes on the bus.
func (r *Responder) Open(ctx context.Context) error {
	return r.membership.Open(ctx, r.Endpoint.Service.responders[r.Filter.Pattern], &r.Filter)
}

// Start begins to receive requests.
func (r *Responder) Start() { r.membership.Join(r) }

// OnConnect does nothing. Subscribing may wait for the bus, so the session calls Reopen without its lock instead.
func (r *Responder) OnConnect() {}

// OnDisconnect unsubscribes on the bus, so that requests go to other responders.
func (r *Responder) OnDisconnect() { r.membership.Close() }

// Close releases the bus subscriptions.
func (r *Responder) Close() { r.membership.Close() }

// NeedsReopen reports whether the subscription is open in the session, but not on the bus.
// The caller holds the session's lifecycle lock.
func (r *Responder) NeedsReopen() bool { return !r.Closed && r.membership.Member == nil }

// Reopen undoes OnDisconnect. runIfCurrent must run its argument under the session's
// lifecycle lock, unless the connection has ended.
func (r *Responder) Reopen(ctx context.Context, runIfCurrent func(func()) bool) error {
	var opened fanout.Membership[Responder]
	err := opened.Open(ctx, r.Endpoint.Service.responders[r.Filter.Pattern], &r.Filter)
	runIfCurrent(func() {
		if err == nil && r.NeedsReopen() {
			r.membership, opened = opened, r.membership
			r.Start()
		}
	})
	opened.Close()
	return err
}
