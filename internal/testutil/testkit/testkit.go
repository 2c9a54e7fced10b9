// Package testkit has the wait functions that the tests of several packages share.
package testkit

import (
	"testing"
	"time"
)

// Timeout is how long a test waits for an expected event.
const Timeout = 30 * time.Second

// Receive returns the next value from channel, and fails the test after Timeout.
func Receive[T any](t testing.TB, channel <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-channel:
	case <-time.After(Timeout):
		t.Fatalf("no value was received within %v", Timeout)
	}
	return value
}

// WaitUntil polls condition, and fails the test after Timeout. It is for state that
// has no signal, such as a counter or another process.
func WaitUntil(t testing.TB, description string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Timeout)
	for !condition() {
		if time.Now().After(deadline) {
			t.Fatalf("timeout after %v waiting until %s", Timeout, description)
		}
		time.Sleep(2 * time.Millisecond)
	}
}
