package shimtest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/suite"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
)

// BridgeHarness configures the kit for a broker that keeps its own sessions and uses
// [mqttkube.Bridge]. Its cases check the guarantees of the bridge. They do not check the broker's
// own protocol: sessions, wills, packet ids, Reason Strings and topics without a pattern prefix.
// RunBridge calls its functions from several goroutines.
type BridgeHarness struct {
	// Broker starts a broker on listener, and returns without waiting. The broker accepts every
	// MQTT 3.1.1 and 5.0 client, and passes its client id to bridge. The kit shuts the gateway down
	// and then calls shutdown, which closes the listener and stops the broker.
	Broker func(bridge mqttkube.Bridge, listener net.Listener) (shutdown func(context.Context) error, err error)
	// Bus sets up a bus for one case, as in Harness. Nil means the embedded bus in memory.
	Bus func(t testing.TB) backendtest.Bus
	// Exceptions maps the full name of a case, such as "queues/redelivered/failure-puback", to the reason
	// why the broker cannot pass it. That case is skipped. An unknown name or an empty reason is an error.
	Exceptions map[string]string
	// Timeout bounds each wait for an expected event. Zero means 30 seconds.
	Timeout time.Duration
}

// RunBridge runs every case of the Bridge profile as a subtest, 16 at a time, and returns when all have ended.
func RunBridge(t *testing.T, h BridgeHarness) {
	t.Helper()
	s, err := h.newSuite()
	if err != nil {
		t.Fatal(err)
	}
	s.Run(t, concurrentCases)
}

// CheckBridge is like [Check], for the cases of the Bridge profile.
func CheckBridge(t testing.TB, h BridgeHarness, prefix string) error {
	s, err := h.newSuite()
	if err != nil {
		return err
	}
	return s.Check(t, prefix)
}

// newSuite returns the profile, in which each case in h.Exceptions is skipped.
func (h BridgeHarness) newSuite() (suite.Suite[*caseRun], error) {
	cases := slices.Clone(bridgeCases)
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(h.Exceptions)) {
		switch i := slices.IndexFunc(cases, func(c testCase) bool { return c.Name == name }); {
		case i < 0:
			errs = append(errs, fmt.Errorf("shimtest: Exceptions has the key %q, which is not the name of a case", name))
		case h.Exceptions[name] == "":
			errs = append(errs, fmt.Errorf("shimtest: Exceptions has an empty reason for %q", name))
		default:
			cases[i].Run = func(t *caseRun) { t.Fatalf("%w: %s", suite.ErrSkipped, h.Exceptions[name]) }
		}
	}
	return Harness{Bus: h.Bus, Patience: h.Timeout}.newSuite(cases, h.serveBridge), errors.Join(errs...)
}

func (h BridgeHarness) serveBridge(gateway *mqttkube.Gateway, listener net.Listener) (func(context.Context) error, error) {
	return h.Broker(gateway, listener)
}
