package server

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/netpoll"
	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	// closeTimeout is how long the client of a closing connection has to read the last packets.
	closeTimeout = time.Second
	// timeoutPerByte extends Options.PacketTimeout for each byte that has arrived.
	timeoutPerByte = time.Millisecond
	noDeadline     = time.Duration(math.MaxInt64)
)

var (
	errKeepAlive      = reason.New(reason.KeepAliveTimeout, "no packet arrived within 1.5 times the Keep Alive, or a packet timed out")
	errConnectTimeout = errors.New("no CONNECT arrived within the connect timeout")
	errShuttingDown   = reason.New(reason.ServerShuttingDown, "the server is shutting down")
)

// conn is one client's connection. It implements netpoll.Handler for its input and
// mqttkube.Outbox for its output. The reader is the one goroutine at a time that runs
// HandleInput. A writer goroutine exists only while output cannot be written immediately.
type conn struct {
	server *Server
	// transport.RemoteAddr may block, as on a listener that reads a proxy header.
	transport netpoll.Conn
	// socket is the same as transport if an event loop reads it, and otherwise nil.
	socket netpoll.Socket
	// readDeadline applies until closing is set, and closeDeadline afterwards. Both are values of Server.now.
	readDeadline, closeDeadline atomic.Int64

	// Only the reader uses these fields.
	keepAlive       time.Duration
	packetStartedAt time.Duration // when the incomplete packet began to arrive, or 0
	aliases         aliasTable
	stackGrown      bool // CONNECT or SUBSCRIBE has grown the goroutine's stack; see stream.runReader
	needsFlush      bool // the reader has queued a response

	// The reader sets these fields once, under mu.
	encoder packet.Encoder
	session *mqttkube.Session

	mu sync.Mutex
	// changed is signaled after each write, and when closing or writeClosed is set.
	changed sync.Cond
	outputQueue
	// closeCause is set with closing. It is nil for a client's normal DISCONNECT.
	closeCause error
	closing    atomic.Bool
	// pendingDisconnect is the cause of a Disconnect call that preceded CONNACK.
	pendingDisconnect error
}

func newConn(s *Server) *conn {
	c := &conn{server: s}
	c.changed.L = &c.mu
	c.directFlushesLeft = initialDirectFlushes
	c.readDeadline.Store(int64(s.now() + s.options.ConnectTimeout))
	return c
}

// SetSocket implements netpoll.Handler.
func (c *conn) SetSocket(socket netpoll.Socket) { c.transport, c.socket = socket, socket }

// detachFromLoop is called by the reader before anything that can block or take long.
func (c *conn) detachFromLoop() {
	if c.socket != nil {
		c.socket.Detach()
	}
}

// HandleInput handles the complete packets in input.
func (c *conn) HandleInput(input *netpoll.Buffer) {
	if c.closing.Load() {
		input.Consume(len(input.Bytes()), 0)
		return
	}
	// Time spent in the gateway does not count against the client.
	deadline := time.Duration(c.readDeadline.Swap(int64(noDeadline)))
	consumed, nextSize, err := c.handlePackets(input.Bytes())
	input.Consume(consumed, nextSize)
	if err != nil {
		c.startClose(err, true)
		return
	}
	if c.session != nil {
		deadline = c.nextReadDeadline(consumed > 0, len(input.Bytes()))
	}
	c.readDeadline.Store(int64(deadline))
	c.waitForOutputCapacity()
}

// nextReadDeadline applies the Keep Alive and, if partialBytes of a packet have arrived, the packet timeout.
func (c *conn) nextReadDeadline(completedPacket bool, partialBytes int) time.Duration {
	now, deadline := c.server.now(), noDeadline
	if c.keepAlive > 0 {
		deadline = now + c.keepAlive*3/2 // [MQTT-3.1.2-22]
	}
	if partialBytes == 0 {
		c.packetStartedAt = 0
		return deadline
	}
	if completedPacket || c.packetStartedAt == 0 {
		c.packetStartedAt = now
	}
	return min(deadline, c.packetStartedAt+c.server.options.PacketTimeout+time.Duration(partialBytes)*timeoutPerByte)
}

func (c *conn) deadlineExceeded(now time.Duration) bool {
	if c.closing.Load() {
		return now >= time.Duration(c.closeDeadline.Load())
	}
	return now >= time.Duration(c.readDeadline.Load())
}

func (c *conn) handleTimeout() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil && !c.closing.Load() {
		c.startCloseLocked(errKeepAlive, true)
		return
	}
	c.startCloseLocked(errConnectTimeout, false)
	c.transport.Abort()
}

// Disconnect implements mqttkube.Outbox.
func (c *conn) Disconnect(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		c.pendingDisconnect = cause
		return
	}
	c.startCloseLocked(cause, true)
}

func (c *conn) drainAndClose(ctx context.Context) {
	c.mu.Lock()
	session, receivedConnect := c.session, c.encoder.Version != 0
	c.mu.Unlock()
	if session != nil {
		session.Drain(ctx)
	}
	c.startClose(errShuttingDown, true)
	if !receivedConnect {
		c.transport.Abort()
	}
}

func (c *conn) startClose(cause error, notifyClient bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.startCloseLocked(cause, notifyClient)
}

// startCloseLocked makes the writer send the queued packets and close the write side, unless the
// connection is already closing. With notifyClient, it first queues cause in a CONNACK or DISCONNECT.
func (c *conn) startCloseLocked(cause error, notifyClient bool) {
	if c.closing.Load() {
		return
	}
	c.closeCause = cause
	c.closeDeadline.Store(int64(c.server.now() + closeTimeout))
	c.closing.Store(true)
	switch {
	case !notifyClient || c.encoder.Version == 0:
	case c.session == nil:
		c.encoded = c.encoder.Connack(c.ensureBuffer(), packet.Connack{Err: cause})
	default:
		c.encoded = c.encoder.Disconnect(c.ensureBuffer(), cause)
	}
	c.changed.Broadcast()
	if !c.writing {
		c.writing = true
		go c.runWriter(nil, false)
	}
}

// HandleClose releases the connection. Every connection ends here, when a read fails.
func (c *conn) HandleClose(readErr error) {
	c.startClose(readErr, false) // closeCause no longer changes
	if c.session != nil {
		c.session.Detach(c.closeCause)
	} else {
		c.server.log.Log(slog.LevelDebug, "connect.error", "remote", c.transport.RemoteAddr(), "cause", c.closeCause)
	}
	c.mu.Lock()
	for !c.writeClosed {
		c.changed.Wait()
	}
	c.mu.Unlock()
	c.transport.Close()
	c.server.removeConn(c)
}
