// Package session implements the MQTT session: connect, takeover, will and expiry, the
// inbound QoS flows, and the subscription table. It passes each publish and each
// subscription to the package of its pattern.
//
// A [Session] is the state of one client id. A [Conn] is one connection of a session.
//
// Locks are taken in this order: sessionShard.lifecycleMu, Conn.publishMu, a queue
// dispatcher's mutex, the session's delivery.Outbound, and then any other. The comment
// of each type names the lock that its Locked methods need.
package session

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/core/batcher"
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/events"
	"github.com/mqttkube/bridge/internal/core/queue"
	"github.com/mqttkube/bridge/internal/core/retain"
	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/core/store"
	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Registry holds the sessions of a gateway, and the services that they use.
type Registry struct {
	*delivery.Service
	events   *events.Service
	store    *store.Service
	queues   *queue.Service
	rpc      *rpc.Service
	retained *retain.Store // nil without Features.Replay
	// batchers has Features.Concurrency batchers for each of Events, Store and Queues.
	batchers [topic.Queues + 1][]*batcher.Batcher[ackTarget]

	// bridgePublishes counts the Bridge calls that wait for the result of a publish.
	bridgePublishes taskgroup.Group

	seed   maphash.Seed
	shards [256]sessionShard

	mu                           sync.Mutex
	sessions                     map[string]*Session
	connectedCount, offlineCount int
	// bridgeSessions holds the session of each Bridge subscription, by client id.
	bridgeSessions map[string]map[*Session]bool
	// closed is written under mu.
	closed atomic.Bool
}

// sessionShard is the state that the client ids with the same hash share. It outlives their sessions.
type sessionShard struct {
	// lifecycleMu serializes connects, disconnects, timers and subscription changes.
	lifecycleMu sync.Mutex
	// batchedEvents counts the events in a batcher, which later events must not overtake.
	batchedEvents atomic.Int32
}

// NewRegistry returns a Registry without sessions.
func NewRegistry(e *env.Env) *Registry {
	r := &Registry{seed: maphash.MakeSeed(), sessions: map[string]*Session{}, bridgeSessions: map[string]map[*Session]bool{}}
	r.Service = delivery.NewService(e, r.listOutbounds)
	r.events = events.NewService(r.Service)
	r.store = store.NewService(r.Service)
	r.queues = queue.NewService(r.Service)
	r.rpc = rpc.NewService(r.Service)
	if e.Features.Replay {
		r.retained = retain.Start(e)
	}
	for pattern := range r.batchers {
		send := func(batch []backend.Message, targets []ackTarget) {
			r.publishBatch(topic.Pattern(pattern), batch, targets)
		}
		for range max(e.Features.Concurrency, 1) {
			r.batchers[pattern] = append(r.batchers[pattern], batcher.New(&e.DrainTasks, send))
		}
	}
	return r
}

// Close refuses further connections, drains the open ones until ctx ends, and ends every session.
func (r *Registry) Close(ctx context.Context) {
	r.mu.Lock()
	r.closed.Store(true)
	r.mu.Unlock()
	r.bridgePublishes.Close()

	var conns []*Conn
	for _, s := range r.listSessions() {
		s.outbound.Lock()
		if s.conn != nil {
			conns = append(conns, s.conn)
		}
		s.outbound.Unlock()
	}
	for _, c := range conns {
		c.stopPublishing()
	}
	for _, c := range conns {
		c.Drain(ctx)
	}
	r.bridgePublishes.Wait() // the end of ctx cancels r.Context, which fails them
	for _, s := range r.listSessions() {
		s.shard.lifecycleMu.Lock()
		s.closeConnectionLocked(env.ErrShuttingDown)
		s.endLocked()
		s.shard.lifecycleMu.Unlock()
	}
}

// Closed reports whether Close has been called.
func (r *Registry) Closed() bool { return r.closed.Load() }

// Reauthorize invalidates all cached authorizations, and resumes the deliveries that are now allowed.
func (r *Registry) Reauthorize() {
	r.Policy.Generation.Add(1)
	for _, s := range r.listSessions() {
		s.outbound.UpdateAndResume(func(*delivery.CallState) {})
	}
}

// Stats returns the current gauges.
func (r *Registry) Stats() metrics.Stats {
	stats := metrics.Stats{PendingRequests: r.rpc.PendingRequests(), HeldBytes: int(r.Memory.UsedBytes())}
	if r.retained != nil {
		stats.RetainedMessages, stats.RetainedBytes = r.retained.Size()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	stats.Connections, stats.OfflineSessions = r.connectedCount, r.offlineCount
	return stats
}

// Connections describes the connected clients, sorted by client id.
func (r *Registry) Connections() (connections []metrics.Connection) {
	subscriptions := map[string][]metrics.ActiveSubscription{} // a client id's Bridge subscriptions are listed too
	for _, s := range r.listSessions() {
		s.outbound.Lock()
		if c := s.conn; c != nil {
			subscriptions[c.clientID] = c.appendSubscriptionsLocked(subscriptions[c.clientID])
			if !s.isBridge {
				connections = append(connections, metrics.Connection{
					ClientID: c.clientID, V311: c.V311, Username: c.username, RemoteAddr: c.remoteAddr,
					ConnectedAt: r.StartedAt.Add(c.connectedAt), CleanStart: c.cleanStart,
				})
			}
		}
		s.outbound.Unlock()
	}
	for i := range connections {
		list := subscriptions[connections[i].ClientID]
		slices.SortFunc(list, func(x, y metrics.ActiveSubscription) int { return strings.Compare(x.Filter, y.Filter) })
		connections[i].Subscriptions = list
	}
	slices.SortFunc(connections, func(x, y metrics.Connection) int { return strings.Compare(x.ClientID, y.ClientID) })
	return connections
}

// Disconnect closes the connection and the Bridge subscriptions of clientID, and reports whether there were any.
func (r *Registry) Disconnect(clientID string, cause error) (found bool) {
	r.mu.Lock()
	sessions := slices.Collect(maps.Keys(r.bridgeSessions[clientID]))
	if s := r.sessions[clientID]; s != nil {
		sessions = append(sessions, s)
	}
	r.mu.Unlock()
	for _, s := range sessions {
		s.shard.lifecycleMu.Lock()
		found = found || s.conn != nil
		s.closeConnectionLocked(cause)
		s.shard.lifecycleMu.Unlock()
	}
	return found
}

// listSessions returns the MQTT sessions and the bridge sessions.
func (r *Registry) listSessions() []*Session {
	r.mu.Lock()
	defer r.mu.Unlock()
	sessions := slices.AppendSeq(make([]*Session, 0, len(r.sessions)), maps.Values(r.sessions))
	for _, set := range r.bridgeSessions {
		sessions = slices.AppendSeq(sessions, maps.Keys(set))
	}
	return sessions
}

func (r *Registry) listOutbounds() (outbounds []*delivery.Outbound) {
	for _, s := range r.listSessions() {
		outbounds = append(outbounds, &s.outbound)
	}
	return outbounds
}

// markDisconnected counts the end of the connection of s. If s is persistent, it counts s
// as offline and returns true, unless Limits.OfflineSessions is reached.
func (r *Registry) markDisconnected(s *Session, persistent bool) (keepSession bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.connectedCount--
	s.offline = persistent && (r.offlineCount < r.Limits.OfflineSessions || r.closed.Load())
	if s.offline {
		r.offlineCount++
	} else if persistent {
		r.LogClientError("session.error", s.outbound.ClientID, "", errSessionDiscarded)
	}
	return s.offline
}

func (r *Registry) removeSession(s *Session) {
	r.mu.Lock()
	defer r.mu.Unlock()
	clientID := s.outbound.ClientID
	if s.isBridge {
		delete(r.bridgeSessions[clientID], s)
		if len(r.bridgeSessions[clientID]) == 0 {
			delete(r.bridgeSessions, clientID)
		}
		return
	}
	delete(r.sessions, clientID)
	if s.offline {
		r.offlineCount--
	}
}
