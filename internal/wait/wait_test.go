package wait_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

func Example() {
	ctx, cancel := context.WithCancel(context.Background())
	signal := make(chan struct{}, 1)
	wait.Notify(signal)
	wait.Notify(signal) // one is pending already
	fmt.Println(wait.ForSignal(ctx, signal))
	cancel()
	fmt.Println(wait.ForSignal(ctx, signal))
	// Output:
	// true
	// false
}

func TestBackoffDoublesToItsLimitAndResets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backoff, attemptStart := wait.Backoff{MaxDelay: 100 * time.Millisecond}, time.Now()
		expectDelays := func(milliseconds ...time.Duration) {
			for _, maxDelay := range milliseconds {
				maxDelay, start := maxDelay*time.Millisecond, time.Now()
				backoff.Wait(t.Context())
				if time.Since(start) < maxDelay/2 || time.Since(start) > maxDelay {
					t.Errorf("Wait slept for %v, expected %v to %v", time.Since(start), maxDelay/2, maxDelay)
				}
			}
		}
		expectDelays(20, 40, 80, 100)
		backoff.ResetAfter(time.Now())
		expectDelays(100)
		backoff.ResetAfter(attemptStart)
		expectDelays(20)
	})
}

func TestUntilEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		changed := sync.NewCond(new(sync.Mutex))
		changed.L.Lock()
		defer changed.L.Unlock()
		wait.Until(ctx, changed, func() bool { return false })
		if ctx.Err() == nil {
			t.Error("Until returned before its context ended")
		}
	})
}
