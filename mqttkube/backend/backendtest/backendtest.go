// Package backendtest is the conformance kit for back ends: it checks that a
// [backend.Backend] meets its contract.
//
// [Run] runs each case as a subtest. [Check] returns the failures as an error, so
// that a test can expect them. It also works inside testing/synctest, where a
// timeout takes no real time.
//
// Each case uses its own channels, so the bus may be shared and need not be
// empty. Do not use a production server: some cases check that the back end
// refuses channel names that would break KubeMQ.
package backendtest

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/suite"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// Harness configures the kit for the back end under test.
type Harness struct {
	// New sets up a bus for one case. Run calls it from several goroutines.
	New func(t testing.TB) Bus
	// Patience is the timeout of each wait for an expected event. Zero means 30 seconds.
	Patience time.Duration
	// Quiet is how long a case waits to confirm that an event does not occur. Zero means 100 milliseconds.
	Quiet time.Duration
}

// Bus is a back end together with optional functions that control its bus. A case is
// skipped if it needs a nil function, or a feature that the back end does not declare.
// The kit closes every back end that it receives.
type Bus struct {
	// Backend is the back end under test.
	Backend backend.Backend
	// Join returns another back end on the same bus, like that of a second gateway.
	Join func() backend.Backend
	// Reopen returns a back end on the data that the bus has persisted. It is
	// called after Backend is closed.
	Reopen func() backend.Backend
	// Interrupt makes the bus unreachable until restore is called.
	Interrupt func() (restore func())
}

type testCase = suite.Case[*caseRun]

// Run runs every case as a subtest, eight at a time, and returns when all have ended.
func Run(t *testing.T, h Harness) {
	t.Helper()
	h.newSuite().Run(t, 8)
}

// Check runs the cases whose names start with prefix, one at a time, and returns
// their failures, each prefixed with the name of its case. It passes t to
// Harness.New, and does not fail it.
func Check(t testing.TB, h Harness, prefix string) error {
	return h.newSuite().Check(t, prefix)
}

func (h Harness) newSuite() suite.Suite[*caseRun] {
	timeout := cmp.Or(h.Patience, suite.DefaultTimeout)
	return suite.Suite[*caseRun]{
		Cases:       slices.Concat(commonCases, eventCases, storeCases, queueCases, requestCases, busCases),
		Setup:       h.newCaseRun,
		Timeout:     timeout,
		HangTimeout: 4 * timeout,
	}
}
