package shimtest

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/suite"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// caseRun is the state of one run of one case. Only one goroutine at a time uses its fields.
type caseRun struct {
	*suite.T
	Harness
	// serveGateway starts the host or broker under test.
	serveGateway serveFunc
	bus          backendtest.Bus
	// nativeBackend is the back end through which the case acts as a native client.
	nativeBackend *prefixedBackend
	openBackends  []backend.Backend
	clientCount   int
}

// serveFunc is Harness.Host or BridgeHarness.Broker.
type serveFunc func(*mqttkube.Gateway, net.Listener) (stop func(context.Context) error, err error)

func (h Harness) newCaseRun(tb testing.TB, base *suite.T, serveGateway serveFunc) *caseRun {
	t := &caseRun{T: base, Harness: h, serveGateway: serveGateway}
	if h.Bus != nil {
		t.bus = h.Bus(tb)
	} else {
		t.bus.Backend = embedded.InMemory(embedded.Options{})
	}
	t.nativeBackend = &prefixedBackend{Backend: t.bus.Backend, prefix: "kit-" + rand.Text()[:12] + "."}
	t.openBackends = []backend.Backend{t.bus.Backend}
	t.Cleanup(t.closeBackends)
	return t
}

func (t *caseRun) closeBackends() {
	for _, b := range slices.Backward(t.openBackends) {
		_ = b.Close() // package backendtest checks the result
	}
	t.openBackends = nil
}

func (t *caseRun) skipUnlessReplay() {
	t.SkipUnless(t.nativeBackend.Features().Replay, "a back end with Features.Replay")
}

func (t *caseRun) skipUnlessRespond() {
	t.SkipUnless(t.nativeBackend.Features().Respond, "a back end with Features.Respond")
}

// newContext returns a context that ends after Timeout, or with the case.
func (t *caseRun) newContext() context.Context { return t.ContextWithTimeout(t.Timeout) }

// callWithTimeout returns the result of f, or an error if f takes longer than Timeout.
// Cleanup functions use it instead of Receive, which does not wait once the case has failed.
func (t *caseRun) callWithTimeout(f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), t.Timeout)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- f(ctx) }()
	select {
	case err := <-result:
		return err
	case <-time.After(t.Timeout):
		return fmt.Errorf("timeout after %v", t.Timeout)
	}
}

func (t *caseRun) newClientID() string {
	t.clientCount++
	return "client" + strconv.Itoa(t.clientCount)
}

// sentinel is a payload that is sent last: its arrival proves that no earlier message is still to come.
const sentinel = "sentinel"

// patternRoute is a topic that maps to the channel "p" on pattern, and the filter that receives it.
type patternRoute struct {
	pattern       topic.Pattern
	topic, filter string
}

var (
	eventsRoute = patternRoute{pattern: topic.Events, topic: "events/p", filter: "events/p"}
	storeRoute  = patternRoute{pattern: topic.Store, topic: "store/p", filter: "store/p"}
	queuesRoute = patternRoute{pattern: topic.Queues, topic: "queues/p", filter: "$share/g/queues/p"}

	publishRoutes = []patternRoute{eventsRoute, storeRoute, queuesRoute}
	fanOutRoutes  = []patternRoute{eventsRoute, storeRoute}
	durableRoutes = []patternRoute{storeRoute, queuesRoute}
)

// makePayloads returns the decimal numbers from first to last.
func makePayloads(first, last int) (payloads []string) {
	for n := first; n <= last; n++ {
		payloads = append(payloads, strconv.Itoa(n))
	}
	return payloads
}

// makePaddedPayloads is like makePayloads, but pads each payload to 1,000 bytes.
func makePaddedPayloads(first, last int) []string {
	payloads := makePayloads(first, last)
	for i, payload := range payloads {
		payloads[i] += strings.Repeat(" ", 1000-len(payload))
	}
	return payloads
}

// sortStrings returns a sorted copy of values.
func sortStrings(values []string) []string { return slices.Sorted(slices.Values(values)) }
