package session

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

var (
	errBadCredentials     = reason.New(reason.BadCredentials, "the credentials were refused")
	errInvalidClientID    = reason.New(reason.ClientIDInvalid, "a client id is UTF-8 without U+0000, and a persistent MQTT 3.1.1 session needs one")
	errOtherSubject       = reason.New(reason.NotAuthorized, "this client id's session belongs to another subject")
	errTooManyClients     = reason.New(reason.QuotaExceeded, "too many clients are connected")
	errTooManySessions    = reason.New(reason.QuotaExceeded, "too many sessions are stored; connect without session expiry")
	errSessionDiscarded   = reason.New(reason.QuotaExceeded, "the session was discarded at disconnect, because the limit of offline sessions is reached")
	errTakenOver          = reason.New(reason.SessionTakenOver, "another connection uses this client id")
	errCredentialsExpired = reason.New(reason.MaximumConnectTime, "the credentials have expired")
)

// Connect handles a CONNECT packet. mqttkube.Gateway.Connect has the contract.
func (r *Registry) Connect(ctx context.Context, info *shim.ClientInfo, outbox shim.Outbox) (*Conn, error) {
	c, err := r.acceptConnection(ctx, info, outbox)
	r.RecordOperation(metrics.OpConnect, env.StatusOf(err), 1, 0)
	if err != nil {
		r.LogClientError("connect.error", info.ID, "", err)
		r.ReportLifecycle(metrics.LifecycleEvent{Kind: metrics.ConnectRefused, ClientID: info.ID, Err: err})
		return nil, err
	}
	// Connect waits for one attempt. Further ones run in the background while the connection lasts.
	if c.resumed && c.reopenResponders(ctx) != nil {
		r.BackgroundTasks.Go(func() {
			r.RetryWithBackoff(r.Context, "serve.error", "", func() error { return c.reopenResponders(r.Context) })
		})
	}
	return c, nil
}

func (r *Registry) acceptConnection(ctx context.Context, info *shim.ClientInfo, outbox shim.Outbox) (*Conn, error) {
	if !props.Legal(info.ID) || info.ID == "" && info.V311 && !info.CleanStart { // [MQTT-3.1.3-8]
		return nil, errInvalidClientID
	}
	if info.ID == "" {
		info.ID = "auto-" + rand.Text()
	}
	identity, err := r.authenticateClient(ctx, info)
	if err != nil {
		return nil, err
	}
	identity.ClientID = info.ID
	c := r.newConn(ctx, info, &identity)
	will, err := newWill(c, info)
	if err != nil {
		return nil, err
	}

	shard, _ := r.findShard(info.ID)
	shard.lifecycleMu.Lock()
	defer shard.lifecycleMu.Unlock()
	s, err := r.reserveConnectionLocked(c, identity.Subject)
	if err != nil {
		return nil, err
	}
	if s != nil {
		s.closeConnectionLocked(errTakenOver)
		if info.CleanStart {
			s.endLocked()
		}
	}
	c.resumed = s != nil && !s.ended
	if !c.resumed {
		s = new(Session)
		s.init(r, &identity)
	}
	if !r.registerSession(s) {
		return nil, env.ErrShuttingDown
	}
	s.attachLocked(c, info, outbox, will)
	c.startCredentialsTimer()
	return c, nil
}

func (r *Registry) findShard(clientID string) (shard *sessionShard, hash uint64) {
	hash = maphash.String(r.seed, clientID)
	return &r.shards[hash%uint64(len(r.shards))], hash
}

func (r *Registry) authenticateClient(ctx context.Context, info *shim.ClientInfo) (shim.Identity, error) {
	if r.Authenticate == nil {
		return shim.Identity{}, nil
	}
	identity, err := r.Authenticate(ctx, info)
	if err != nil && reason.Of(err) == reason.Unspecified {
		err = fmt.Errorf("%w: %w", errBadCredentials, err)
	}
	return identity, err
}

func (r *Registry) newConn(ctx context.Context, info *shim.ClientInfo, identity *shim.Identity) *Conn {
	c := &Conn{
		registry: r, beforeWait: info.BeforeWait, clientID: info.ID, cleanStart: info.CleanStart,
		username: info.Username, remoteAddr: info.RemoteAddr, connectedAt: r.Now(),
	}
	c.V311, c.Identity, c.Values.Context = info.V311, identity, context.WithoutCancel(ctx)
	if !info.V311 {
		c.SessionExpiry = min(max(info.SessionExpiry, 0), r.Limits.SessionExpiry)
	} else if !info.CleanStart {
		c.SessionExpiry = r.Limits.SessionExpiry
	}
	return c
}

// reserveConnectionLocked checks the limits, counts c as connected, and returns the existing
// session of its client id, if any. In a takeover, c inherits the count of the old
// connection. The caller holds the lifecycle lock.
func (r *Registry) reserveConnectionLocked(c *Conn, subject string) (*Session, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	existing := r.sessions[c.clientID]
	isTakeover := existing != nil && existing.conn != nil
	switch {
	case r.closed.Load():
		return nil, env.ErrShuttingDown
	case existing != nil && existing.subject != subject:
		return nil, errOtherSubject
	case !isTakeover && r.Limits.Clients > 0 && r.connectedCount >= r.Limits.Clients:
		return nil, errTooManyClients
	case (existing == nil || !existing.connectedWithExpiry) && c.SessionExpiry > 0 && r.offlineCount >= r.Limits.OfflineSessions:
		return nil, errTooManySessions
	}
	if !isTakeover {
		r.connectedCount++
	}
	if existing != nil && existing.offline {
		existing.offline = false
		r.offlineCount--
	}
	return existing, nil
}

// registerSession makes s visible to Close. If Close has begun, it releases the reservation and returns false.
func (r *Registry) registerSession(s *Session) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Load() {
		r.connectedCount--
		return false
	}
	r.sessions[s.outbound.ClientID] = s
	return true
}

// willMessage is the Will Message of a connection.
type willMessage struct {
	shim.Publication
	conn  *Conn
	delay time.Duration
}

// newWill returns a copy of the client's will, or nil. It fails if the will would be refused now.
func newWill(c *Conn, info *shim.ClientInfo) (*willMessage, error) {
	if info.Will == nil {
		return nil, nil
	}
	will := &willMessage{Publication: *info.Will, conn: c, delay: info.WillDelay}
	will.Topic, will.Payload, will.Properties = bytes.Clone(will.Topic), bytes.Clone(will.Payload), bytes.Clone(will.Properties)
	err := c.authorizePublish(&will.Publication)
	if err == nil {
		err = c.buildMessage(&will.Publication, new(backend.Message), new(props.Block))
	}
	if err != nil {
		return nil, fmt.Errorf("will to %q: %w", env.Truncate(string(will.Topic), env.MaxLoggedBytes), err)
	}
	return will, nil
}
