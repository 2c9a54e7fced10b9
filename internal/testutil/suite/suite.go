// Package suite is the case runner of the conformance kits. It runs cases as
// subtests, or returns their failures as an error so that a kit can itself be tested.
package suite

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"
)

// DefaultTimeout is the Suite.Timeout that applies if none is set.
const DefaultTimeout = 30 * time.Second

// ErrSkipped is wrapped by the result of a case that needs a missing feature.
var ErrSkipped = errors.New("skipped")

// Case is a named test case. R is the kit's state for one run of a case.
type Case[R any] struct {
	Name string
	Run  func(R)
}

// Suite is a list of cases and the settings to run them with.
type Suite[R any] struct {
	Cases []Case[R]
	// Setup returns the state for one run of a case. It is called on the goroutine of tb.
	Setup func(tb testing.TB, t *T) R
	// Timeout bounds each wait for an expected event. Zero means DefaultTimeout.
	Timeout time.Duration
	// HangTimeout bounds a whole case, and each of its cleanup functions. Zero means no bound.
	HangTimeout time.Duration
}

// Run runs every case as a subtest, up to concurrency at a time, and returns when all have ended.
func (s Suite[R]) Run(t *testing.T, concurrency int) {
	t.Helper()
	var running sync.WaitGroup
	semaphore := make(chan struct{}, concurrency)
	for _, c := range s.Cases {
		semaphore <- struct{}{}
		running.Go(func() {
			defer func() { <-semaphore }()
			t.Run(c.Name, func(t *testing.T) {
				if err := s.runCase(t, c); errors.Is(err, ErrSkipped) {
					t.Skip(err)
				} else if err != nil {
					t.Error(err)
				}
			})
		})
	}
	running.Wait()
}

// Check runs the cases whose names start with prefix, one at a time, and returns
// their failures, each prefixed with the name of its case. It only passes tb to Setup.
func (s Suite[R]) Check(tb testing.TB, prefix string) error {
	var failures []error
	matched := false
	for _, c := range s.Cases {
		if !strings.HasPrefix(c.Name, prefix) {
			continue
		}
		matched = true
		if err := s.runCase(tb, c); err != nil && !errors.Is(err, ErrSkipped) {
			failures = append(failures, fmt.Errorf("%s: %w", c.Name, err))
		}
	}
	if !matched {
		return fmt.Errorf("no case name starts with %q", prefix)
	}
	return errors.Join(failures...)
}

// runCase runs c and then its cleanup functions, and returns the first failure.
func (s Suite[R]) runCase(tb testing.TB, c Case[R]) error {
	t := newT(cmp.Or(s.Timeout, DefaultTimeout))
	defer t.cancel()
	state := s.Setup(tb, t)
	s.runAndWait(t, "the case", func() { c.Run(state) })
	t.cancel()
	t.ClearStep()
	for cleanup := t.popCleanup(); cleanup != nil; cleanup = t.popCleanup() {
		s.runAndWait(t, "a cleanup function", cleanup)
	}
	return t.err()
}

// runAndWait runs f on its own goroutine, which T.Fatalf may end, and waits up to HangTimeout for it.
func (s Suite[R]) runAndWait(t *T, description string, f func()) {
	var expired <-chan time.Time
	if s.HangTimeout > 0 {
		expired = time.After(s.HangTimeout)
	}
	select {
	case <-t.Go(f):
	case <-expired:
		t.Errorf("%s did not return within %v: a call of the code under test hangs", description, s.HangTimeout)
	}
}
