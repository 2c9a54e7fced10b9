package suite

import (
	"context"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// T replaces testing.T for one run of one case, and records the first failure as
// an error. It is safe for concurrent use. Every assertion but Errorf ends the
// calling goroutine when it fails, so only the case, its cleanup functions and
// goroutines started by Go may call them.
type T struct {
	// Timeout bounds each wait for an expected event.
	Timeout time.Duration

	ctx    context.Context
	cancel context.CancelFunc
	failed chan struct{} // closed when failure is set

	mu       sync.Mutex
	failure  error
	step     string
	cleanups []func()
}

func newT(timeout time.Duration) *T {
	ctx, cancel := context.WithCancel(context.Background())
	return &T{Timeout: timeout, ctx: ctx, cancel: cancel, failed: make(chan struct{})}
}

// Context returns a context that is canceled when the case ends, before its cleanup functions run.
func (t *T) Context() context.Context { return t.ctx }

// ContextWithTimeout returns a child of Context that also ends after timeout.
func (t *T) ContextWithTimeout(timeout time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	t.Cleanup(cancel)
	return ctx
}

// Cleanup registers f to run after the case, even a failed one. The last function registered runs first.
func (t *T) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

// popCleanup removes and returns the last cleanup function, or nil if there is none.
func (t *T) popCleanup() func() {
	t.mu.Lock()
	defer t.mu.Unlock()
	last := len(t.cleanups) - 1
	if last < 0 {
		return nil
	}
	cleanup := t.cleanups[last]
	t.cleanups = t.cleanups[:last]
	return cleanup
}

// Go runs f on a new goroutine, and returns a channel that is closed when the goroutine ends.
func (t *T) Go(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	return done
}

// SetStep sets a label, such as the current row of a table, that prefixes a later failure.
func (t *T) SetStep(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.step = fmt.Sprintf(format, args...) + ": "
}

// ClearStep removes the label of SetStep.
func (t *T) ClearStep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.step = ""
}

// Errorf records a failure, unless one is already recorded, and returns. Any
// goroutine may call it, such as one on which the code under test runs a handler.
func (t *T) Errorf(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failure == nil {
		t.failure = fmt.Errorf("%s%s%w", findCaseLine(), t.step, fmt.Errorf(format, args...))
		close(t.failed)
	}
}

// findCaseLine returns "file:line: " for the innermost caller in a file named cases_*, or "" if there is none.
func findCaseLine() string {
	for depth := 1; ; depth++ {
		_, path, line, ok := runtime.Caller(depth)
		if !ok {
			return ""
		}
		if file := filepath.Base(path); strings.HasPrefix(file, "cases_") {
			return fmt.Sprintf("%s:%d: ", file, line)
		}
	}
}

func (t *T) err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.failure
}

// Fatalf calls Errorf, and ends the calling goroutine.
func (t *T) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

// SkipUnless skips the case if the named feature is not supported.
func (t *T) SkipUnless(supported bool, feature string) {
	t.Require(supported, "%w: the case needs %s", ErrSkipped, feature)
}

// Require calls Fatalf if condition is false.
func (t *T) Require(condition bool, format string, args ...any) {
	if !condition {
		t.Fatalf(format, args...)
	}
}

// RequireNoError fails the case if err, the result of operation, is not nil.
func (t *T) RequireNoError(operation string, err error) {
	t.Require(err == nil, "%s: %w", operation, err)
}

// RequireError fails the case if err, the result of operation, is nil.
func (t *T) RequireError(operation string, err error) {
	t.Require(err != nil, "%s succeeded, expected an error", operation)
}

// RequireEqual fails the case if got differs from expected. An empty slice or map equals a nil one.
func (t *T) RequireEqual[V any](description string, got, expected V, options ...cmp.Option) {
	diff := cmp.Diff(expected, got, cmp.Options(options), cmpopts.EquateEmpty())
	t.Require(diff == "", "%s (-expected +got):\n%.2000s", description, diff)
}

// Receive returns the next value from channel, or the zero value if it is closed.
// It fails the case after Timeout, and ends the calling goroutine as soon as the case has failed.
func (t *T) Receive[V any](description string, channel <-chan V) (value V) {
	select {
	case value = <-channel:
	case <-t.failed:
		runtime.Goexit()
	case <-time.After(t.Timeout):
		t.Fatalf("timeout after %v waiting for %s", t.Timeout, description)
	}
	return value
}

// WaitUntil polls condition, and fails the case after Timeout. It is for state that has no signal.
func (t *T) WaitUntil(description string, condition func() bool) {
	deadline := time.Now().Add(t.Timeout)
	for interval := time.Millisecond; !condition(); interval = min(2*interval, 50*time.Millisecond) {
		t.Require(time.Now().Before(deadline), "timeout after %v waiting until %s", t.Timeout, description)
		time.Sleep(interval)
	}
}
