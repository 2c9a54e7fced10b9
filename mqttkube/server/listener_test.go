package server_test

import (
	"bufio"
	"net"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/server"
)

func TestUnixSockets(t *testing.T) {
	s := newTestServer(t, server.Options{})
	for _, network := range []string{"unix", "unixpacket"} {
		listener, err := net.Listen(network, filepath.Join(t.TempDir(), "s"))
		if err != nil && runtime.GOOS != "linux" {
			t.Skip(err)
		}
		requireNoError(t, err)
		socket, err := net.Dial(network, listener.Addr().String())
		requireNoError(t, err)
		client := newRawClient(t, bufferedConn{Conn: socket, reader: bufio.NewReader(socket)})
		client.send(newConnect("", 0))
		client.send(&packets.Pingreq{})
		go func() { _ = s.Serve(listener) }()
		receivePacket[*packets.Connack](client)
		receivePacket[*packets.Pingresp](client)
	}
}

// bufferedConn reads whole records from a packet socket, which would truncate them for a small read.
type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (b bufferedConn) Read(p []byte) (int, error) { return b.reader.Read(p) }

// wrappingListener wraps each accepted connection. Its func field makes it invalid as a map key.
type wrappingListener struct {
	net.Listener
	wrap func(net.Conn) net.Conn
}

func (l wrappingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return l.wrap(conn), err
}

// proxiedConn reads a one-byte header before any other operation, like a connection from a proxy.
type proxiedConn struct {
	net.Conn
	header sync.Once
}

func (p *proxiedConn) readHeader() { p.header.Do(func() { _, _ = p.Conn.Read(make([]byte, 1)) }) }

func (p *proxiedConn) RemoteAddr() net.Addr {
	p.readHeader()
	return p.Conn.RemoteAddr()
}

func (p *proxiedConn) Read(b []byte) (int, error) {
	p.readHeader()
	return p.Conn.Read(b)
}

func TestMissingProxyHeaderDoesNotDelayOtherClients(t *testing.T) {
	s := newTestServer(t, server.Options{})
	address := serveTCP(t, func(listener net.Listener) error {
		return s.Serve(wrappingListener{Listener: listener, wrap: func(conn net.Conn) net.Conn { return &proxiedConn{Conn: conn} }})
	})
	dialTCP(t, address)
	client := dialTCP(t, address)
	client.sendBytes([]byte("P"))
	client.connect("", 0)
}
