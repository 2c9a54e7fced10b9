// Package native serves native clients (KubeMQ SDK clients) from a back end,
// independently of their transport. It implements access checks, subscriptions, reply
// inboxes and queue consumers. A transport, such as package grpcapi, starts a [Call]
// for each RPC, and converts messages to and from its wire format.
package native

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// Options configures a Service. The fields are documented in grpcapi.Options, but have no defaults here.
type Options struct {
	Authenticate    func(context.Context, *shim.ClientInfo) (shim.Identity, error)
	Authorize       func(shim.Access) bool
	PresenceChannel string
	Logger          *slog.Logger
	MaxStreams      int
	SubscriberBytes int
}

// Service holds the state that all calls share.
type Service struct {
	options Options
	bus     backend.Backend
	log     *ratelog.Logger
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc

	mu        sync.Mutex // guards callCount, and orders StartCall with Close
	callCount int
	tasks     sync.WaitGroup // counts calls and their goroutines

	backlog       totalBacklog
	storeGroups   storeGroupRegistry
	inboxes       sync.Map // maps a reply channel to its *Inbox
	receiveCounts receiveCounts
}

// NewService returns a Service for bus.
func NewService(bus backend.Backend, options Options) *Service {
	ctx, cancel := context.WithCancel(context.Background())
	return &Service{
		options: options, bus: bus, log: ratelog.New(options.Logger, 1, time.Second), ctx: ctx, cancel: cancel,
		storeGroups: storeGroupRegistry{groups: map[storeGroupKey]*storeGroup{}},
	}
}

// Close cancels all calls with Unavailable, waits for them to finish, and stops the store groups.
func (s *Service) Close() {
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.tasks.Wait()
	s.storeGroups.stopAll()
}

// FlushLog waits until all log records are written or ctx ends.
func (s *Service) FlushLog(ctx context.Context) { s.log.Flush(ctx) }

// Transport reads the credentials of a call from its context.
type Transport interface {
	// ClientInfo returns a new value with Password, RemoteAddr and TLS set.
	ClientInfo(ctx context.Context) *shim.ClientInfo
	// IsGateway reports whether the client claims to be a gateway.
	IsGateway(ctx context.Context) bool
}

// Call is one RPC, unary or streaming. Only the goroutine that reads the client's
// messages may authenticate or authorize with it, directly or through another type of this package.
type Call struct {
	// Context ends at Service.Close, when a token expires and when a subscriber
	// exceeds its backlog limit. Its cause is the error for the client.
	Context context.Context
	Cancel  context.CancelCauseFunc

	service     *Service
	transport   Transport
	stopOnClose func() bool
	identities  map[string]*shim.Identity // by client id
	expiresAt   time.Time                 // the earliest expiry of an identity
	expiryTimer *time.Timer
}

// StartCall registers a call. Unless it fails, the caller must call Call.Finish.
func (s *Service) StartCall(ctx context.Context, transport Transport) (*Call, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, errShutdown
	}
	if s.callCount >= s.options.MaxStreams {
		return nil, errTooManyCalls
	}
	s.callCount++
	s.tasks.Add(1)
	c := &Call{service: s, transport: transport}
	c.Context, c.Cancel = context.WithCancelCause(ctx)
	c.stopOnClose = context.AfterFunc(s.ctx, func() { c.Cancel(errShutdown) })
	return c, nil
}

// Go runs task on a goroutine that Service.Close waits for. It must be called before Finish.
func (c *Call) Go(task func()) { c.service.tasks.Go(task) }

// Finish ends the call's context and unregisters the call.
func (c *Call) Finish() {
	c.stopOnClose()
	if c.expiryTimer != nil {
		c.expiryTimer.Stop()
	}
	c.service.mu.Lock()
	c.service.callCount--
	c.service.mu.Unlock()
	c.Cancel(nil)
	c.service.tasks.Done()
}
