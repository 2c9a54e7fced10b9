package kubemq

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

// callCoalescer runs an expensive call once for all goroutines that have requested it since its previous start.
type callCoalescer[T any] struct {
	requested chan struct{}
	mu        sync.Mutex
	next      *sharedCall[T] // nil until it is requested
}

// sharedCall is one run of the call. Once result is set, finished is true and done is closed.
// That never happens if the connection ends before the run starts.
type sharedCall[T any] struct {
	started, finished atomic.Bool
	done              chan struct{}
	result            T
}

// startCoalescer serves requests for call until conn ends. After each run, it pauses
// for pauseFactor times the run's duration, but at most a second.
func startCoalescer[T any](conn *connection, call func(*connection) T, pauseFactor int) *callCoalescer[T] {
	c := &callCoalescer[T]{requested: make(chan struct{}, 1)}
	conn.tasks.Go(func() {
		for wait.ForSignal(conn.ctx, c.requested) {
			c.mu.Lock()
			current := c.next
			c.next = nil
			current.started.Store(true)
			c.mu.Unlock()
			startTime := time.Now()
			current.result = call(conn)
			current.finished.Store(true)
			close(current.done)
			wait.Sleep(conn.ctx, min(time.Duration(pauseFactor)*time.Since(startTime), time.Second))
		}
	})
	return c
}

// requestCall returns a run that has not started yet.
func (c *callCoalescer[T]) requestCall() *sharedCall[T] {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = &sharedCall[T]{done: make(chan struct{})}
		wait.Notify(c.requested)
	}
	return c.next
}
