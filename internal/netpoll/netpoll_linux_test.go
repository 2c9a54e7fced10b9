//go:build !386 && !s390x

package netpoll_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/netpoll"
	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

// echoHandler writes each complete line back to its sender, after calling beforeEcho if that is set.
type echoHandler struct {
	socket     netpoll.Socket
	beforeEcho func(netpoll.Socket)
	readErr    chan error
}

func (h *echoHandler) SetSocket(socket netpoll.Socket) { h.socket = socket }
func (h *echoHandler) Flush()                          {}

func (h *echoHandler) HandleInput(input *netpoll.Buffer) {
	if h.beforeEcho != nil {
		h.beforeEcho(h.socket)
	}
	size := bytes.LastIndexByte(input.Bytes(), '\n') + 1
	if first, second, _ := h.socket.TryWrite(input.Bytes()[:size/2], input.Bytes()[size/2:size]); len(second) > 0 {
		h.socket.Detach()
		_ = h.socket.Write(first, second) // the test detects a missing echo
	}
	input.Consume(size, 0)
}

func (h *echoHandler) HandleClose(readErr error) {
	h.socket.Close()
	h.readErr <- readErr
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newSingleLoop returns a Loops that puts all sockets in one event loop.
func newSingleLoop(t *testing.T) *netpoll.Loops {
	processorCount := runtime.GOMAXPROCS(2)
	loops := new(netpoll.Loops)
	t.Cleanup(func() {
		loops.Stop()
		loops.Wait()
		runtime.GOMAXPROCS(processorCount)
	})
	return loops
}

// dialEcho returns the client end of a loopback connection that an echoHandler serves.
func dialEcho(t *testing.T, loops *netpoll.Loops, beforeEcho func(netpoll.Socket)) net.Conn {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer listener.Close()
	client, err := net.Dial("tcp", listener.Addr().String())
	requireNoError(t, err)
	requireNoError(t, client.SetDeadline(time.Now().Add(testkit.Timeout)))
	accepted, err := listener.Accept()
	requireNoError(t, err)
	handler := &echoHandler{beforeEcho: beforeEcho, readErr: make(chan error, 1)}
	if loops.Add(struct{ net.Conn }{Conn: accepted}, handler) {
		t.Fatal("Add accepted a wrapped connection")
	}
	if !loops.Add(accepted, handler) {
		t.Fatal("Add rejected a plain TCP connection")
	}
	t.Cleanup(func() {
		requireNoError(t, client.Close())
		if err := testkit.Receive(t, handler.readErr); !errors.Is(err, io.EOF) {
			t.Errorf("HandleClose got %v, expected io.EOF", err)
		}
	})
	return client
}

func sendLine(t *testing.T, client net.Conn, line []byte) {
	t.Helper()
	_, err := client.Write(line)
	requireNoError(t, err)
}

func expectLine(t *testing.T, client net.Conn, expected []byte) {
	t.Helper()
	got := make([]byte, len(expected))
	_, err := io.ReadFull(client, got)
	requireNoError(t, err)
	if !bytes.Equal(got, expected) {
		t.Fatalf("the echo differs from the %d bytes sent", len(expected))
	}
}

func TestMessagesLargerThanTheSocketBuffersAreEchoed(t *testing.T) {
	client := dialEcho(t, newSingleLoop(t), nil)
	for _, size := range []int{0, netpoll.ReadSize, 8 << 20, 1} {
		line := append(bytes.Repeat([]byte("0123456"), size/7), '\n')
		sendLine(t, client, line)
		expectLine(t, client, line)
	}
}

func TestDetachedHandlerDoesNotDelayOtherSockets(t *testing.T) {
	for _, method := range []string{"Socket.Detach", "Loops.DetachHandlers"} {
		t.Run(method, func(t *testing.T) {
			loops := newSingleLoop(t)
			blocked, release := make(chan bool), make(chan bool)
			blockedClient := dialEcho(t, loops, func(socket netpoll.Socket) {
				if method == "Socket.Detach" {
					socket.Detach()
				}
				blocked <- true
				<-release
			})
			otherClient := dialEcho(t, loops, nil)
			line := []byte("line\n")

			sendLine(t, blockedClient, line)
			testkit.Receive(t, blocked)
			if method == "Loops.DetachHandlers" {
				loops.DetachHandlers()
			}
			sendLine(t, otherClient, line)
			expectLine(t, otherClient, line)
			close(release)
			expectLine(t, blockedClient, line)
		})
	}
}
