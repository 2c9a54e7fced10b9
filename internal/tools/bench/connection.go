//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/url"
	"syscall"
	"unsafe"

	"github.com/coder/websocket"
)

// connection passes the bytes of each read to a consumeFunc. On plain TCP it makes raw system
// calls, which avoids the read that returns EAGAIN and keeps the scheduler from waking a second
// thread during each write.
type connection struct {
	net.Conn
	raw syscall.RawConn // nil except on plain TCP

	// unconsumed is the number of bytes at the start of buffer that remain from the previous read.
	unconsumed int
	buffer     []byte
}

const (
	initialBufferSize = 512
	// A buffer grows beyond maxBatchBufferSize only to hold a larger packet.
	maxBatchBufferSize = 256 << 10
)

func newConnection(conn net.Conn) (c *connection, err error) {
	c = &connection{Conn: conn, buffer: make([]byte, initialBufferSize)}
	if tcp, ok := conn.(*net.TCPConn); ok {
		// Closing with RST leaves no port in TIME_WAIT, so connect-storm does not run out of ports.
		if err := tcp.SetLinger(0); err != nil {
			return nil, err
		}
		c.raw, err = tcp.SyscallConn()
	}
	return c, err
}

// dial connects to an mqtt, mqtts, ws or wss address. A WebSocket connection also closes when ctx ends.
func dial(ctx context.Context, address *url.URL, config *tls.Config) (*connection, error) {
	var (
		conn   net.Conn
		err    error
		dialer = net.Dialer{KeepAlive: -1}
	)
	switch address.Scheme {
	case "ws", "wss":
		var socket *websocket.Conn
		client := &http.Client{Transport: &http.Transport{TLSClientConfig: config, ReadBufferSize: 64 << 10, WriteBufferSize: 64 << 10}}
		socket, _, err = websocket.Dial(ctx, address.String(), &websocket.DialOptions{HTTPClient: client, Subprotocols: []string{"mqtt"}})
		if err == nil {
			conn = webSocketConn{Conn: websocket.NetConn(ctx, socket, websocket.MessageBinary), socket: socket}
		}
	case "mqtts":
		conn, err = (&tls.Dialer{NetDialer: &dialer, Config: config}).DialContext(ctx, "tcp", address.Host)
	default:
		conn, err = dialer.DialContext(ctx, "tcp", address.Host)
	}
	if err != nil {
		return nil, err
	}
	return newConnection(conn)
}

// webSocketConn closes without waiting for the peer's close frame.
type webSocketConn struct {
	net.Conn
	socket *websocket.Conn
}

func (s webSocketConn) Close() error { return s.socket.CloseNow() }

// consumeFunc processes a prefix of data and returns its length. The next call receives the rest again.
type consumeFunc func(data []byte) (consumed int, err error)

// readLoop passes received bytes to consume, until a read or consume fails.
func (c *connection) readLoop(consume consumeFunc) (err error) {
	if c.raw == nil {
		for err == nil {
			var n int
			n, err = c.Read(c.buffer[c.unconsumed:])
			if n > 0 {
				err = c.handleRead(n, consume)
			}
		}
		return err
	}
	// A short read has drained the socket. The poller reports any later data, provided that
	// all reads happen within one call of raw.Read.
	pollErr := c.raw.Read(func(fd uintptr) (done bool) {
		for err == nil {
			freeSpace := c.buffer[c.unconsumed:]
			switch n, errno := transferBytes(syscall.SYS_READ, fd, freeSpace); {
			case errno == syscall.EAGAIN:
				return false
			case errno != 0:
				err = errno
			case n == 0:
				err = io.EOF
			default:
				err = c.handleRead(n, consume)
				if err == nil && n < len(freeSpace) {
					return false
				}
			}
		}
		return true
	})
	if pollErr != nil {
		return pollErr
	}
	return err
}

// handleRead passes the buffer to consume after a read of n bytes, and doubles it if the read filled it.
func (c *connection) handleRead(n int, consume consumeFunc) error {
	data := c.buffer[:c.unconsumed+n]
	consumed, err := consume(data)
	if len(data) == len(c.buffer) && (consumed == 0 || len(c.buffer) < maxBatchBufferSize) {
		c.buffer = make([]byte, 2*len(c.buffer))
	}
	c.unconsumed = copy(c.buffer, data[consumed:])
	return err
}

// sender writes to a connection. It is not safe for concurrent use, but several senders may share a connection.
type sender struct {
	conn *connection
	// trySendFunc is the method value of trySend, created once so that send does not allocate.
	trySendFunc func(fd uintptr) bool
	unsent      []byte
	errno       syscall.Errno
}

func (c *connection) newSender() *sender {
	s := &sender{conn: c}
	s.trySendFunc = s.trySend
	return s
}

// send writes all of data, without interleaving it with the data of another sender.
func (s *sender) send(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	if s.conn.raw == nil {
		_, err := s.conn.Write(data)
		return err
	}
	s.unsent = data
	if err := s.conn.raw.Write(s.trySendFunc); err != nil || s.errno == 0 {
		return err
	}
	return s.errno
}

func (s *sender) trySend(fd uintptr) (done bool) {
	for len(s.unsent) > 0 {
		n, errno := transferBytes(syscall.SYS_WRITE, fd, s.unsent)
		s.errno = errno
		if errno != 0 {
			return errno != syscall.EAGAIN
		}
		s.unsent = s.unsent[n:]
	}
	return true
}

// transferBytes calls trap, which is SYS_READ or SYS_WRITE, on a non-blocking socket.
func transferBytes(trap, fd uintptr, data []byte) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall(trap, fd, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)))
	return int(n), errno
}
