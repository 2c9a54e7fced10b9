// Package server is the MQTT 3.1.1 and 5.0 server for a gateway, over TCP, TLS and
// WebSocket. It reads and writes packets; the gateway keeps the sessions and routes messages.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/netpoll"
	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
)

// Options configures a Server. The zero value is valid.
type Options struct {
	// MaxPacketSize is the size of the largest packet that a client may send: 4 MiB by
	// default. A larger packet closes the connection with reason code 0x95.
	MaxPacketSize int
	// MaxQoS is the highest QoS that clients may use. Nil means 2.
	MaxQoS *byte
	// RequireV5 rejects MQTT 3.1.1 clients.
	RequireV5 bool
	// TopicAliases is how many topic aliases a client may set: 1024 by default.
	TopicAliases uint16
	// ConnectTimeout is how long a new connection has to send CONNECT: 10 seconds by default.
	ConnectTimeout time.Duration
	// PacketTimeout is how long one packet may take to arrive: 30 seconds by default.
	// Each 1000 bytes of the packet that have arrived extend it by one second.
	PacketTimeout time.Duration
	// Origins lists the web origins, other than the server's own, that may open a
	// WebSocket. Each is a host pattern for path.Match, and may start with a scheme.
	Origins []string
	// Logger receives accept errors and, at debug level, the connections that end without
	// a session. It is called asynchronously. Nil means slog.Default.
	Logger *slog.Logger
}

// Server serves MQTT on any number of listeners. Its methods may be called concurrently.
type Server struct {
	gateway   mqttkube.Connector
	options   Options
	maxQoS    byte
	log       *ratelog.Logger
	startedAt time.Time
	// ctx is canceled, under mu, when Shutdown begins.
	ctx    context.Context
	cancel context.CancelFunc
	// openConns counts the entries of conns; tasks counts the accept loops and the deadline monitor.
	openConns, tasks sync.WaitGroup

	mu             sync.Mutex
	conns          map[*conn]bool
	loops          netpoll.Loops
	monitorRunning bool
}

const (
	// protocolMaxPacketSize is the size of the largest packet that MQTT can encode.
	protocolMaxPacketSize = 1<<28 + 4
	// monitorInterval is how often deadlines are checked, and so how late a timeout can be.
	monitorInterval = 200 * time.Millisecond
)

// New returns a Server whose clients connect to gateway.
func New(gateway mqttkube.Connector, options Options) (*Server, error) {
	maxQoS := *cmp.Or(options.MaxQoS, new(byte(2)))
	switch {
	case gateway == nil:
		return nil, errors.New("server: the gateway is nil")
	case options.MaxPacketSize < 0 || options.MaxPacketSize > protocolMaxPacketSize:
		return nil, fmt.Errorf("server: MaxPacketSize is %d, and must be from 0 to %d", options.MaxPacketSize, protocolMaxPacketSize)
	case maxQoS > 2:
		return nil, fmt.Errorf("server: MaxQoS is %d, and must be 0, 1 or 2", maxQoS)
	case options.ConnectTimeout < 0 || options.PacketTimeout < 0:
		return nil, fmt.Errorf("server: ConnectTimeout (%v) and PacketTimeout (%v) must not be negative",
			options.ConnectTimeout, options.PacketTimeout)
	}
	if err := validateOrigins(options.Origins); err != nil {
		return nil, err
	}
	options.MaxPacketSize = cmp.Or(options.MaxPacketSize, 4<<20)
	options.TopicAliases = cmp.Or(options.TopicAliases, 1024)
	options.ConnectTimeout = cmp.Or(options.ConnectTimeout, 10*time.Second)
	options.PacketTimeout = cmp.Or(options.PacketTimeout, 30*time.Second)
	s := &Server{
		gateway: gateway, options: options, maxQoS: maxQoS, startedAt: time.Now(), conns: map[*conn]bool{},
		log: ratelog.New(cmp.Or(options.Logger, slog.Default()), 1, time.Second),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

// Serve accepts MQTT connections until Shutdown, after which it returns nil, or
// until the listener fails. It closes the listener. For TLS, pass a tls.NewListener.
//
// The server takes ownership of the connections that Accept returns. To observe or close one
// from outside, return a wrapper of it, which is slower than a plain TCP or Unix socket.
func (s *Server) Serve(listener net.Listener) error {
	return s.runAcceptLoop(listener, func() error {
		var backoff wait.Backoff
		for {
			accepted, err := listener.Accept()
			if err == nil {
				backoff.Reset()
				s.addConn(newStream(accepted))
				continue
			}
			if netErr, ok := errors.AsType[temporaryError](err); !ok || !netErr.Temporary() {
				return err
			}
			s.log.Log(slog.LevelWarn, "accept.error", "cause", err) // backoff limits the rate
			backoff.Wait(s.ctx)
		}
	})
}

// temporaryError is how package net marks an Accept error that a retry may resolve, such as EMFILE.
type temporaryError interface {
	error
	Temporary() bool
}

// runAcceptLoop calls acceptLoop, which must return when listener is closed. Shutdown closes listener.
func (s *Server) runAcceptLoop(listener io.Closer, acceptLoop func() error) error {
	s.mu.Lock()
	accepting := s.ctx.Err() == nil
	if accepting {
		s.tasks.Add(1)
		defer s.tasks.Done()
	}
	s.mu.Unlock()
	closeListener := sync.OnceFunc(func() { _ = listener.Close() })
	defer closeListener() // if Shutdown started the close, this waits until the address is free
	if !accepting {
		return nil
	}
	defer context.AfterFunc(s.ctx, closeListener)()
	if err := acceptLoop(); s.ctx.Err() == nil {
		return err
	}
	return nil
}

// addConn starts reading accepted, in an event loop if possible and otherwise on its own goroutine.
func (s *Server) addConn(accepted *stream) {
	c := newConn(s)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		accepted.Abort()
		return
	}
	s.conns[c] = true
	s.openConns.Add(1)
	if !s.monitorRunning {
		s.monitorRunning = true
		s.tasks.Go(s.monitorDeadlines)
	}
	if !s.loops.Add(accepted.conn, c) {
		c.transport = accepted
		go accepted.runReader(c)
	}
}

func (s *Server) removeConn(c *conn) {
	s.mu.Lock()
	delete(s.conns, c)
	s.mu.Unlock()
	s.openConns.Done()
}

// now returns the monotonic time since New, which unlike a time.Time can be stored atomically.
func (s *Server) now() time.Duration { return time.Since(s.startedAt) }

// monitorDeadlines enforces the deadlines of all connections, so that no read has to set
// a timer. When no connection is left, it stops the event loops and returns.
func (s *Server) monitorDeadlines() {
	ticker := time.NewTicker(monitorInterval)
	defer ticker.Stop()
	shutdown := s.ctx.Done()
	for running := true; running; {
		select {
		case <-ticker.C:
		case <-shutdown:
			shutdown = nil
			ticker.Reset(monitorInterval / 100) // Shutdown waits for this goroutine
		}
		var expired []*conn
		s.mu.Lock()
		now := s.now()
		for c := range s.conns {
			if c.deadlineExceeded(now) {
				expired = append(expired, c)
			}
		}
		s.loops.DetachHandlers() // in case a callback such as Authorize blocks, against its contract
		running = len(s.conns) > 0
		if !running {
			s.loops.Stop()
		}
		s.monitorRunning = running
		s.mu.Unlock()
		for _, c := range expired {
			c.handleTimeout()
		}
	}
}

// Shutdown stops listening, acknowledges the publishes that are in progress, and disconnects
// every client with reason code 0x8B. If ctx ends first, it aborts the remaining connections
// and returns ctx's error. It does not shut down the gateway.
func (s *Server) Shutdown(ctx context.Context) error {
	defer s.log.Flush(ctx)
	s.mu.Lock()
	s.cancel()
	conns := slices.Collect(maps.Keys(s.conns))
	s.mu.Unlock()
	cancelAbort := context.AfterFunc(ctx, func() {
		for _, c := range conns {
			c.transport.Abort()
		}
	})
	var draining sync.WaitGroup
	for _, c := range conns {
		draining.Go(func() { c.drainAndClose(ctx) })
	}
	draining.Wait()
	s.openConns.Wait()
	s.mu.Lock()
	s.loops.Stop() // without waiting for the monitor, whose ticker never fires under testing/synctest while a loop is blocked in I/O
	s.mu.Unlock()
	s.tasks.Wait()
	s.loops.Wait()
	if cancelAbort() {
		return nil
	}
	return ctx.Err()
}
