package shimtest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime/pprof"
	"strings"
	"sync"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
)

// testGateway is a running gateway together with the host that serves it.
type testGateway struct {
	*mqttkube.Gateway
	t       *caseRun
	backend *controlledBackend
	address string
	// stop shuts down the gateway and the host. It may be called more than once.
	stop func()

	mu      sync.Mutex
	metrics map[metricKey]int
	log     bytes.Buffer
}

type metricKey struct {
	operation mqttkube.Operation
	status    mqttkube.Status
}

// smallSessionLimit limits a session's backlog to a small part of what the cases that use it publish.
var smallSessionLimit = mqttkube.Options{Limits: mqttkube.Limits{SessionBytes: 64 << 10}}

// authorizeUnlessDenied is the default policy of the kit: no client may use a channel that ends in "denied".
func authorizeUnlessDenied(access mqttkube.Access) bool {
	return !strings.HasSuffix(access.Channel, "denied")
}

func (t *caseRun) startGateway() *testGateway { return t.startGatewayWith(mqttkube.Options{}) }

func (t *caseRun) startGatewayWith(options mqttkube.Options) *testGateway {
	return t.startGatewayWithFeatures(options, t.nativeBackend.Features())
}

// startGatewayWithFeatures starts a gateway whose back end declares features, and a host for it.
// Unless options sets them, the queue and request timeouts are too long to expire during a case.
func (t *caseRun) startGatewayWithFeatures(options mqttkube.Options, features mqttkube.Features) *testGateway {
	bus := t.bus.Backend
	if t.bus.Join != nil {
		bus = t.bus.Join()
		t.openBackends = append(t.openBackends, bus)
	}
	t.WaitUntil("the bus is ready", func() bool { return bus.Ready() == nil && t.nativeBackend.Ready() == nil })
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	t.RequireNoError("listening", err)
	t.Cleanup(func() { _ = listener.Close() }) // normally the host has closed it

	g := &testGateway{
		t:       t,
		backend: &controlledBackend{Backend: &prefixedBackend{Backend: bus, prefix: t.nativeBackend.prefix}, features: features},
		address: listener.Addr().String(),
		metrics: map[metricKey]int{},
	}
	if options.Authorize == nil {
		options.Authorize = authorizeUnlessDenied
	}
	options.Observe = g.recordMetric
	options.Logger = slog.New(slog.NewTextHandler(g, nil))
	options.QueueAckTimeout = cmp.Or(options.QueueAckTimeout, time.Hour)
	options.RequestTimeout = cmp.Or(options.RequestTimeout, 2*t.Timeout)
	pprof.Do(context.Background(), pprof.Labels("gateway", g.goroutineLabel()), func(context.Context) {
		t.RequireNoError("starting the gateway", g.startHost(options, listener))
	})
	t.Cleanup(g.stop)
	return g
}

// startHost creates g.Gateway, starts the host on listener, and sets g.stop.
func (g *testGateway) startHost(options mqttkube.Options, listener net.Listener) (err error) {
	g.Gateway, err = mqttkube.New(g.backend, options)
	if err != nil {
		return err
	}
	stopHost, err := g.t.serveGateway(g.Gateway, listener)
	if err != nil {
		return errors.Join(err, g.Shutdown(g.t.newContext()))
	}
	stopOnce := sync.OnceValue(func() error {
		return g.t.callWithTimeout(func(ctx context.Context) error { return cmp.Or(g.Shutdown(ctx), stopHost(ctx)) })
	})
	g.stop = func() { g.t.RequireNoError("stopping the gateway and the host", stopOnce()) }
	return nil
}

// goroutineLabel is the pprof label that every goroutine of the gateway and the host inherits.
func (g *testGateway) goroutineLabel() string { return g.t.nativeBackend.prefix + g.address }

// countGoroutines returns the number of goroutines that the gateway and the host started, directly or not.
func (g *testGateway) countGoroutines() (total int) {
	var profile strings.Builder
	g.t.RequireNoError("listing goroutines", pprof.Lookup("goroutine").WriteTo(&profile, 1))
	_, stacks, _ := strings.Cut(profile.String(), "\n")
	for stack := range strings.SplitSeq(stacks, "\n\n") {
		var count int
		if _, err := fmt.Sscan(stack, &count); err == nil && strings.Contains(stack, `"`+g.goroutineLabel()+`"`) {
			total += count
		}
	}
	return total
}

func (g *testGateway) recordMetric(o mqttkube.Observation) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.metrics[metricKey{operation: o.Operation, status: o.Status}] += o.Count
}

func (g *testGateway) countOperations(operation mqttkube.Operation, status mqttkube.Status) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.metrics[metricKey{operation: operation, status: status}]
}

// Write records a line of the gateway's log.
func (g *testGateway) Write(line []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.log.Write(line)
}

func (g *testGateway) logContains(text string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return strings.Contains(g.log.String(), text)
}

// waitForLog waits until the log contains text. The gateway logs asynchronously.
func (g *testGateway) waitForLog(text string) {
	g.t.WaitUntil(fmt.Sprintf("the log contains %q", text), func() bool { return g.logContains(text) })
}

// blockPublishes makes the gateway's store and queue publishes block until unblock is called.
func (g *testGateway) blockPublishes() (unblock func()) {
	g.backend.publishLock.Lock()
	unblock = sync.OnceFunc(g.backend.publishLock.Unlock)
	g.t.Cleanup(unblock)
	return unblock
}

func (g *testGateway) waitForBlockedPublish() {
	g.t.WaitUntil("a publish is blocked in the back end", func() bool { return g.backend.blockedCount.Load() > 0 })
}

func (g *testGateway) waitForConnections(count int) {
	g.t.WaitUntil(fmt.Sprintf("the gateway has %d connections", count), func() bool { return g.Stats().Connections == count })
}

func (g *testGateway) dialHost() net.Conn {
	socket, err := net.DialTimeout("tcp", g.address, g.t.Timeout)
	g.t.RequireNoError("dialing the host", err)
	g.t.Cleanup(func() { _ = socket.Close() }) // the case may have closed it
	return socket
}
