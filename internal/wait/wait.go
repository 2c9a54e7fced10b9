// Package wait provides signals, condition waits, retry backoff and a map of pending
// values. Every wait returns when its context ends.
package wait

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// Notify sends on signal, a channel with a buffer of one, unless a signal is already pending.
func Notify(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// ForSignal receives from signal. It returns false if ctx ends first.
func ForSignal(ctx context.Context, signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	case <-ctx.Done():
		return false
	}
}

// Until waits on changed until condition returns true or ctx ends. The caller holds changed.L.
func Until(ctx context.Context, changed *sync.Cond, condition func() bool) {
	if condition() {
		return
	}
	defer context.AfterFunc(ctx, func() {
		changed.L.Lock()
		defer changed.L.Unlock()
		changed.Broadcast()
	})()
	for !condition() && ctx.Err() == nil {
		changed.Wait()
	}
}

// Sleep waits for duration. It returns false if ctx has ended.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Backoff is an exponential backoff with jitter. The zero value is ready to use.
type Backoff struct {
	// MaxDelay bounds the delay. Zero means one second.
	MaxDelay time.Duration
	delay    time.Duration
}

// Wait doubles the delay, which starts at 20 ms, and sleeps for a random 50 to 100% of it.
func (b *Backoff) Wait(ctx context.Context) {
	b.delay = min(max(2*b.delay, 20*time.Millisecond), b.maxDelay())
	Sleep(ctx, b.delay/2+rand.N(b.delay/2))
}

// Reset returns to the initial delay.
func (b *Backoff) Reset() { b.delay = 0 }

// ResetAfter calls Reset, and returns true, if more than MaxDelay has passed since attemptStart.
func (b *Backoff) ResetAfter(attemptStart time.Time) bool {
	elapsed := time.Since(attemptStart) > b.maxDelay()
	if elapsed {
		b.Reset()
	}
	return elapsed
}

func (b *Backoff) maxDelay() time.Duration { return cmp.Or(b.MaxDelay, time.Second) }
