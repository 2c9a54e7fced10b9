// Package rpc implements the Commands and Queries patterns for MQTT clients, in both roles.
//
// A requester publishes a request, and receives the reply on its own $reply topic. A reply
// is the MQTT message that carries a response; it never passes through the bus. A responder
// subscribes to a $serve filter, and publishes each response to the request's Response Topic.
package rpc

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/fanout"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// responderGroup is the bus group of the responders on all gateways, so that one of them receives each request.
const responderGroup = "mqttkube"

// Service holds the request state that all sessions of a gateway share.
type Service struct {
	delivery     *delivery.Service
	pendingCount atomic.Int64
	// responders has the $serve subscriptions of Commands and of Queries.
	responders map[topic.Pattern]*fanout.Registry[Responder]

	peersMu sync.RWMutex
	// peers holds the endpoints of the $reply and $serve subscriptions that were made through
	// Bridge. A slice is replaced, not modified.
	peers map[peerKey][]*Endpoint
}

type peerKey struct{ clientID, subject string }

// NewService returns a Service without requests or responders.
func NewService(d *delivery.Service) *Service {
	s := &Service{delivery: d, peers: map[peerKey][]*Endpoint{}, responders: map[topic.Pattern]*fanout.Registry[Responder]{}}
	for _, pattern := range []topic.Pattern{topic.Commands, topic.Queries} {
		registry := new(fanout.Registry[Responder])
		registry.Subscribe = func(ctx context.Context, group *fanout.Group[Responder]) (func(), error) {
			source := backend.Source{Pattern: pattern, Channel: group.Channel, Group: responderGroup}
			return d.Backend.Respond(ctx, source, func(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
				s.dispatchRequest(ctx, registry, group, request, reply)
			})
		}
		s.responders[pattern] = registry
	}
	return s
}

// PendingRequests returns the number of clients' requests that have no reply yet.
func (s *Service) PendingRequests() int { return int(s.pendingCount.Load()) }

// IsRequest reports whether pattern is Commands or Queries.
func IsRequest(pattern topic.Pattern) bool {
	return pattern == topic.Commands || pattern == topic.Queries
}

// Endpoint is the request state of one session.
type Endpoint struct {
	Service  *Service
	Outbound *delivery.Outbound
	// UsesPeers is set for a Bridge call. Each such call has an Endpoint of its own, so replies
	// and responses are routed among all those of the same client id and subject.
	UsesPeers bool

	// The Outbound's lock guards the rest.
	replySubscriptions []*ReplySubscription
	// outgoing covers the requests that the client has sent. It is nil until the first.
	outgoing *requestScope
	// openRequests holds, by token, the requests that the client has received as a responder
	// and not answered. It is nil until the first.
	openRequests *wait.Pending[string, inboundRequest]
}

// JoinPeers makes e reachable from the other Bridge calls of its client, until LeavePeers.
func (e *Endpoint) JoinPeers() {
	s := e.Service
	s.peersMu.Lock()
	defer s.peersMu.Unlock()
	s.peers[e.peerKey()] = append(slices.Clip(s.peers[e.peerKey()]), e)
}

// LeavePeers undoes JoinPeers, if that was called.
func (e *Endpoint) LeavePeers() {
	s, key := e.Service, e.peerKey()
	s.peersMu.Lock()
	defer s.peersMu.Unlock()
	s.peers[key] = slices.DeleteFunc(slices.Clone(s.peers[key]), func(peer *Endpoint) bool { return peer == e })
	if len(s.peers[key]) == 0 {
		delete(s.peers, key)
	}
}

func (e *Endpoint) peerKey() peerKey {
	return peerKey{clientID: e.Outbound.ClientID, subject: e.Outbound.Identity.Subject}
}

// clientEndpoints iterates over the endpoints that hold the client's $reply and $serve subscriptions.
func (e *Endpoint) clientEndpoints(yield func(*Endpoint) bool) {
	if !e.UsesPeers {
		yield(e)
		return
	}
	e.Service.peersMu.RLock()
	peers := e.Service.peers[e.peerKey()]
	e.Service.peersMu.RUnlock()
	slices.Values(peers)(yield)
}
