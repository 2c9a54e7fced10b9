package kubemq

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/internal/wait"
)

const (
	// pingInterval is a second divided by the golden ratio, which spreads pings evenly over the
	// server's seconds; see serverClock. KubeMQ disconnects a client that uses gRPC keepalive instead.
	pingInterval = 618 * time.Millisecond
	// maxCallBytes is the size of the largest gRPC message that KubeMQ sends or accepts.
	maxCallBytes = 100 << 20
)

var callOptions = []grpc.CallOption{
	grpc.MaxCallRecvMsgSize(maxCallBytes), grpc.MaxCallSendMsgSize(maxCallBytes), grpc.ForceCodecV2(kubewire.Codec{}),
}

// stubOpener returns the stub for one connection attempt, and a function that releases it.
type stubOpener func() (stub pb.KubemqClient, release func() error, err error)

// connector keeps a connection to the server until rootCtx ends. It also holds the state that outlasts a connection.
type connector struct {
	rootCtx context.Context
	options Options
	tasks   taskgroup.Group
	clock   serverClock
	// log allows one warning per second, because thousands of streams may fail for the same cause.
	log   *ratelog.Logger
	state atomic.Pointer[connectionState]
}

// connectionState holds a connection, or the reason why there is none. changed is closed when it is replaced.
type connectionState struct {
	conn    *connection
	err     error
	changed chan struct{}
}

// startConnector returns after the first connection attempt.
func startConnector(ctx context.Context, options Options, openStub stubOpener) *connector {
	c := &connector{rootCtx: ctx, options: options, log: ratelog.New(options.Logger, 1, time.Second)}
	initial := &connectionState{changed: make(chan struct{})}
	c.state.Store(initial)
	c.tasks.Go(func() {
		for backoff := (wait.Backoff{}); ctx.Err() == nil; backoff.Wait(ctx) {
			startTime := time.Now()
			c.runConnection(openStub)
			backoff.ResetAfter(startTime)
		}
	})
	<-initial.changed
	return c
}

// runConnection connects, and pings the server until a ping fails.
func (c *connector) runConnection(openStub stubOpener) {
	stub, release, err := openStub()
	if err != nil {
		c.setState(nil, fmt.Errorf("kubemq: %w", err))
		return
	}
	defer release() //nolint:errcheck // it fails only if called twice
	ctx, cancel := context.WithCancelCause(c.rootCtx)
	conn := &connection{
		connector: c, ctx: ctx, stub: stub,
		pingSignal: make(chan struct{}, 1), setupSemaphore: make(chan struct{}, maxConcurrentSetups),
	}
	var header metadata.MD
	err = conn.sendPing(grpc.Header(&header))
	if err == nil {
		conn.isMQTTKubeServer = len(header[kubewire.ReadyHeader]) > 0
		conn.probes = startCoalescer(conn, runProbe, 0)
		conn.depthReports = startCoalescer(conn, fetchDepthReport, depthReportPauseFactor)
		conn.idleQueues = startIdleQueueMonitor(conn)
		c.setState(conn, nil)
	}
	for err == nil {
		select {
		case <-time.After(pingInterval):
		case <-conn.pingSignal:
		case <-ctx.Done():
		}
		err = conn.sendPing()
	}
	err = fmt.Errorf("kubemq: the server is unreachable: %w", err)
	c.setState(nil, err)
	cancel(err)
}

func (c *connector) setState(conn *connection, err error) {
	previous := c.state.Swap(&connectionState{conn: conn, err: err, changed: make(chan struct{})})
	defer close(previous.changed)
	switch {
	case c.rootCtx.Err() != nil: // closing is not an outage
	case err == nil && previous.err != nil:
		c.log.Log(slog.LevelInfo, "KubeMQ is reachable")
	case err != nil && previous.err == nil:
		c.log.Log(slog.LevelWarn, "KubeMQ is unreachable; retrying", "error", err)
	}
}

func (c *connector) currentConnection() (*connection, error) {
	if c.rootCtx.Err() != nil {
		return nil, errClosed
	}
	state := c.state.Load()
	return state.conn, state.err
}

// waitForConnection returns nil only if ctx has ended.
func (c *connector) waitForConnection(ctx context.Context) *connection {
	for ctx.Err() == nil {
		state := c.state.Load()
		if state.conn != nil {
			return state.conn
		}
		wait.ForSignal(ctx, state.changed)
	}
	return nil
}

// connection lasts from a successful ping to the first failed one. Its ctx then ends every call and stream.
type connection struct {
	*connector
	ctx  context.Context
	stub pb.KubemqClient
	// isMQTTKubeServer means that the server is package grpcapi, which needs none of the workarounds for KubeMQ.
	isMQTTKubeServer bool
	// pingSignal requests an immediate ping.
	pingSignal chan struct{}

	// setupSemaphore has a token for each subscription that is being set up.
	setupSemaphore chan struct{}
	storeSetups    storeSetupBacklog
	probes         *callCoalescer[struct{}]
	depthReports   *callCoalescer[depthReport]
	pollLimiter    pollRateLimiter
	idleQueues     *idleQueueMonitor
}

func (c *connection) sendPing(options ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(c.addMetadata(c.ctx), c.options.Timeout)
	defer cancel()
	sentAt := time.Now()
	result, err := c.stub.Ping(ctx, &pb.Empty{}, options...)
	if err == nil {
		c.clock.recordPing(result, sentAt, time.Now())
	}
	return err
}

// addMetadata adds the gateway header and the token to ctx.
func (c *connection) addMetadata(ctx context.Context) context.Context {
	ctx = metadata.AppendToOutgoingContext(ctx, kubewire.GatewayHeader, "1")
	if c.options.Token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "authorization", c.options.Token)
}

// newCallContext returns a context that ends with ctx or with the connection. It has
// none of ctx's values, so that no caller's gRPC metadata reaches the server.
func (c *connection) newCallContext(ctx context.Context) (context.Context, context.CancelFunc) {
	callCtx, cancel := context.WithCancel(c.addMetadata(c.ctx))
	stopWatching := context.AfterFunc(ctx, cancel)
	return callCtx, func() {
		stopWatching()
		cancel()
	}
}

// diagnoseError returns the cause of err, the failure of a call made on behalf of ctx.
// It requests a ping if the server may be down.
func (c *connection) diagnoseError(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case c.ctx.Err() != nil:
		return context.Cause(c.ctx)
	case status.Code(err) == codes.Unavailable:
		wait.Notify(c.pingSignal)
	}
	return fmt.Errorf("kubemq: %w", err)
}

// receiveAll passes each message of a stream to handle, until receive or handle fails.
func receiveAll[T any](receive func() (T, error), handle func(T) error) error {
	for {
		message, err := receive()
		if err == nil {
			err = handle(message)
		}
		if err != nil {
			return err
		}
	}
}

// serverClock estimates the server's time. A ping reports it in whole seconds, which
// bounds the skew. The skew starts at zero, and changes only if a ping contradicts it.
type serverClock struct {
	skew atomic.Int64 // a time.Duration
}

func (c *serverClock) recordPing(ping *pb.PingResult, sentAt, receivedAt time.Time) {
	if ping.ServerStartTime == 0 {
		return
	}
	serverTime := time.Unix(ping.ServerStartTime+ping.ServerUpTimeSeconds, 0)
	minSkew, maxSkew := serverTime.Sub(receivedAt), serverTime.Add(time.Second).Sub(sentAt)
	if skew := time.Duration(c.skew.Load()); skew < minSkew || skew > maxSkew {
		c.skew.Store(int64(minSkew)) // an early estimate repeats a stored event, but a late one would lose it
	}
}

func (c *serverClock) now() time.Time { return time.Now().Add(time.Duration(c.skew.Load())) }
