// Package testbus sets up the buses on which every host runs the shim kit.
package testbus

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"sync"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

var discardLogger = slog.New(slog.DiscardHandler)

// RunShimKit runs the shim kit for the host of h on the embedded bus, on the KubeMQ back end
// connected to package grpcapi, and on the server at MQTTKUBE_TEST_KUBEMQ if that is set.
func RunShimKit(t *testing.T, h shimtest.Harness) {
	runKit := func(t *testing.T, newBus func(testing.TB) backendtest.Bus) {
		h.Bus = newBus
		shimtest.Run(t, h)
	}
	t.Run("embedded", func(t *testing.T) { runKit(t, nil) })
	t.Run("grpcapi", func(t *testing.T) { runKit(t, startGRPCBus) })
	t.Run("kubemq", func(t *testing.T) {
		address := os.Getenv("MQTTKUBE_TEST_KUBEMQ")
		if address == "" {
			t.Skip("set MQTTKUBE_TEST_KUBEMQ=host:port to run the kit against a KubeMQ server")
		}
		runKit(t, func(t testing.TB) backendtest.Bus { return dialBus(t, address) })
	})
}

// dialBus returns a bus whose back ends connect to the KubeMQ API at address.
func dialBus(t testing.TB, address string) backendtest.Bus {
	dial := func() backend.Backend {
		client, err := kubemq.Dial(address, kubemq.Options{Logger: discardLogger})
		if err != nil {
			t.Fatal(err)
		}
		return client
	}
	return backendtest.Bus{Backend: dial(), Join: dial}
}

// startGRPCBus serves an in-memory embedded bus through package grpcapi, and connects to it.
func startGRPCBus(t testing.TB) backendtest.Bus {
	embeddedBus := embedded.InMemory(embedded.Options{Logger: discardLogger})
	api, err := grpcapi.New(embeddedBus, grpcapi.Options{Logger: discardLogger})
	if err != nil {
		t.Fatal(err)
	}
	tcpListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	listener := &interruptibleListener{Listener: tcpListener}
	serveResult := make(chan error, 1)
	go func() { serveResult <- api.Serve(listener) }()
	t.Cleanup(func() {
		if err := errors.Join(api.Shutdown(context.Background()), <-serveResult, embeddedBus.Close()); err != nil {
			t.Error(err)
		}
	})
	bus := dialBus(t, listener.Addr().String())
	bus.Interrupt = func() (restore func()) {
		listener.setInterrupted(true)
		return func() { listener.setInterrupted(false) }
	}
	return bus
}

// interruptibleListener simulates an outage: while it is interrupted, it closes every connection.
type interruptibleListener struct {
	net.Listener
	mu          sync.Mutex
	interrupted bool
	accepted    []net.Conn
}

func (l *interruptibleListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accepted = append(l.accepted, socket)
	if l.interrupted {
		_ = socket.Close() // the server's first read fails
	}
	return socket, nil
}

// setInterrupted starts or ends an outage, and closes all connections accepted so far.
func (l *interruptibleListener) setInterrupted(interrupted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.interrupted = interrupted
	for _, socket := range l.accepted {
		_ = socket.Close() // it may be closed already
	}
	l.accepted = nil
}
