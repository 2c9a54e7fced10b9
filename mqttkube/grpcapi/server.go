// Package grpcapi serves KubeMQ's gRPC API from a bus such as the embedded one, so
// that KubeMQ's SDKs and other gateways can use it without a KubeMQ server.
package grpcapi

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"reflect"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

const (
	handshakeTimeout = 10 * time.Second
	// shutdownGracePeriod is how long Shutdown lets clients read their last responses.
	shutdownGracePeriod = time.Second
)

// Bus is the back end of a Server; *embedded.Bus implements it. It must support
// Features.Replay, Features.Respond and backend.Decline.
type Bus interface {
	backend.Backend
	backend.QueueAdmin
}

// Options configures a Server. The zero value is valid, and accepts every client.
type Options struct {
	// TLS, if set, is required of every connection.
	TLS *tls.Config
	// Authenticate is as in mqttkube.Options. It is called once for each RPC and
	// ClientID, with the "authorization" metadata as Password. Ping is exempt.
	Authenticate func(context.Context, *shim.ClientInfo) (shim.Identity, error)
	// Authorize is as in mqttkube.Options. Its results are not cached, so a policy
	// change applies to the next message of every stream.
	Authorize func(shim.Access) bool
	// PresenceChannel is as in mqttkube.Options. Only gateways may publish to it.
	PresenceChannel string
	// Logger receives rate-limited warnings about refused clients and slow subscribers. Nil means slog.Default.
	Logger *slog.Logger

	// MaxMessageBytes bounds one gRPC message from a client. Zero means 64 MiB.
	MaxMessageBytes int
	// MaxStreams bounds the calls and streams in progress; more fail with ResourceExhausted. Zero means 100,000.
	MaxStreams int
	// SubscriberBytes bounds the events or requests buffered for one subscriber, whose subscription
	// otherwise ends with ResourceExhausted. While the total for all subscribers exceeds four times
	// this limit, each is limited to an equal share of that amount. Zero means 64 MiB.
	SubscriberBytes int
}

// Server serves KubeMQ's gRPC API on any number of listeners.
type Server struct {
	grpc    *grpc.Server
	service *native.Service

	mu sync.Mutex
	// handshakingConns holds each connection until its handshake timeout. gRPC waits for
	// handshakes when it stops, and cannot abort them. The map is nil after Shutdown.
	handshakingConns map[net.Conn]*time.Timer
}

// New returns a server for bus. The caller closes bus after Shutdown.
func New(bus Bus, options Options) (*Server, error) {
	if value := reflect.ValueOf(bus); bus == nil || value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, errors.New("grpcapi: the bus is nil")
	}
	if min(options.MaxMessageBytes, options.MaxStreams, options.SubscriberBytes) < 0 {
		return nil, fmt.Errorf("grpcapi: none of MaxMessageBytes (%d), MaxStreams (%d) and SubscriberBytes (%d) may be negative",
			options.MaxMessageBytes, options.MaxStreams, options.SubscriberBytes)
	}
	maxStreams := cmp.Or(options.MaxStreams, 100_000)
	grpcOptions := []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{}),
		grpc.MaxRecvMsgSize(cmp.Or(options.MaxMessageBytes, 64<<20)),
		// A client blocks at this limit, so it is higher than maxStreams, at which the client gets an error.
		grpc.MaxConcurrentStreams(uint32(min(maxStreams, math.MaxInt32)) + 100),
		grpc.MaxHeaderListSize(64 << 10),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 4 * time.Second, PermitWithoutStream: true}),
		// Keepalive pings detect an unreachable consumer, so that its messages are requeued.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 20 * time.Second, Timeout: 20 * time.Second}),
		grpc.WaitForHandlers(true),
	}
	if options.TLS != nil {
		grpcOptions = append(grpcOptions, grpc.Creds(credentials.NewTLS(options.TLS)))
	}
	service := native.NewService(bus, native.Options{
		Authenticate: options.Authenticate, Authorize: options.Authorize, PresenceChannel: options.PresenceChannel,
		Logger: cmp.Or(options.Logger, slog.Default()), MaxStreams: maxStreams, SubscriberBytes: cmp.Or(options.SubscriberBytes, 64<<20),
	})
	s := &Server{grpc: grpc.NewServer(grpcOptions...), service: service, handshakingConns: map[net.Conn]*time.Timer{}}
	pb.RegisterKubemqServer(s.grpc, &handler{service: service, bus: bus, startTime: time.Now()})
	return s, nil
}

// Serve accepts connections until Shutdown, and then returns nil. It closes listener.
func (s *Server) Serve(listener net.Listener) error {
	if err := s.grpc.Serve(trackingListener{Listener: listener, server: s}); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Shutdown ends all streams and waiting calls with Unavailable, which requeues their
// messages, and lets other calls finish. If ctx ends first, it closes the connections
// and returns ctx.Err(). In both cases it waits for the server's goroutines.
func (s *Server) Shutdown(ctx context.Context) (err error) {
	draining, endDraining := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	tasks.Go(func() {
		s.service.Close()
		wait.Sleep(draining, shutdownGracePeriod)
		endDraining()
	})
	tasks.Go(func() {
		s.grpc.GracefulStop()
		endDraining()
	})
	if !wait.ForSignal(ctx, draining.Done()) {
		err = ctx.Err()
	}
	endDraining()

	s.mu.Lock()
	for conn, timer := range s.handshakingConns {
		timer.Stop()
		_ = conn.Close()
	}
	s.handshakingConns = nil
	s.mu.Unlock()
	s.grpc.Stop()
	tasks.Wait()
	s.service.FlushLog(ctx)
	return err
}

// trackingListener adds each accepted connection to server.handshakingConns.
type trackingListener struct {
	net.Listener
	server *Server
}

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	s := l.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handshakingConns == nil {
		return nil, errors.Join(net.ErrClosed, conn.Close())
	}
	s.handshakingConns[conn] = time.AfterFunc(handshakeTimeout, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.handshakingConns, conn)
	})
	return conn, nil
}
