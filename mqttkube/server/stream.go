package server

import (
	"crypto/tls"
	"net"

	"github.com/mqttkube/bridge/internal/netpoll"
)

// stream is a netpoll.Conn with its own reading goroutine. It serves TLS, WebSocket
// and any other connection that an event loop cannot read.
type stream struct {
	// conn carries the MQTT packets, and rawConn is the connection below any TLS and WebSocket layers.
	conn, rawConn net.Conn
	// tlsConn is the TLS layer, or nil.
	tlsConn *tls.Conn
	input   netpoll.Buffer
}

func newStream(conn net.Conn) *stream {
	if tlsConn, ok := conn.(*tls.Conn); ok {
		return &stream{conn: conn, rawConn: tlsConn.NetConn(), tlsConn: tlsConn}
	}
	return &stream{conn: conn, rawConn: conn}
}

// runReader passes the input to c until a read fails.
func (s *stream) runReader(c *conn) {
	for !c.stackGrown {
		if err := s.input.Fill(s.conn); err != nil {
			s.input.Release()
			c.HandleClose(err)
			return
		}
		c.HandleInput(&s.input)
	}
	// Most clients are idle after CONNECT and SUBSCRIBE, so continue on a new goroutine with a small stack.
	c.stackGrown = false
	go s.runReader(c)
}

func (s *stream) Write(first, second []byte) (err error) {
	for _, part := range [...][]byte{first, second} {
		if len(part) > 0 && err == nil {
			_, err = s.conn.Write(part)
		}
	}
	return err
}

// CloseWrite ignores errors, because the reader then fails too and closes the connection.
func (s *stream) CloseWrite() {
	if halfCloser, ok := s.conn.(interface{ CloseWrite() error }); ok {
		_ = halfCloser.CloseWrite()
	} else {
		_ = s.conn.Close()
	}
}

func (s *stream) RemoteAddr() net.Addr { return s.rawConn.RemoteAddr() }
func (s *stream) Abort()               { _ = s.rawConn.Close() }

func (s *stream) Close() {
	s.Abort()
	_ = s.conn.Close() // this only releases the upper layers
}
