// Package batchqueue is a queue whose consumer takes, as one batch, all items that
// arrived while it processed the previous batch.
package batchqueue

import (
	"context"
	"sync"

	"github.com/mqttkube/bridge/internal/wait"
)

// Queue has one consumer and any number of producers. Push always succeeds, so
// producers enforce the limits by calling Full or WaitForCapacity.
type Queue[T any] struct {
	maxItems, maxBytes int
	pushed, taken      chan struct{}

	mu    sync.Mutex
	items []T
	bytes int
	// active is true from a Push until a TryTake that finds the queue empty.
	active bool
	err    error
}

// New returns a queue that is full at maxItems items or maxBytes bytes.
func New[T any](maxItems, maxBytes int) *Queue[T] {
	return &Queue[T]{maxItems: maxItems, maxBytes: maxBytes, pushed: make(chan struct{}, 1), taken: make(chan struct{}, 1)}
}

// Push appends an item of size bytes. It returns true if the consumer was idle,
// which tells a caller that runs the consumer on demand to start it.
func (q *Queue[T]) Push(item T, size int) (wasIdle bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.items = append(q.items, item)
	q.bytes += size
	wasIdle = !q.active
	if wasIdle {
		q.active = true
		wait.Notify(q.pushed)
	}
	return wasIdle
}

// Full reports whether the queue has reached one of its limits.
func (q *Queue[T]) Full() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.items) >= q.maxItems || q.bytes >= q.maxBytes
}

// WaitForCapacity blocks while the queue is full, and returns false if ctx has
// ended. Only one producer may wait at a time.
func (q *Queue[T]) WaitForCapacity(ctx context.Context) bool {
	for q.Full() && wait.ForSignal(ctx, q.taken) {
	}
	return ctx.Err() == nil
}

// Close makes Take return err once the queue is empty. No Push may follow.
func (q *Queue[T]) Close(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.err = err
	wait.Notify(q.pushed)
}

// TryTake removes and returns all items; if there are none, the consumer becomes
// idle. previous is nil or the result of the last call, whose array is reused.
func (q *Queue[T]) TryTake(previous []T) (batch []T, closeErr error) {
	clear(previous)
	q.mu.Lock()
	defer q.mu.Unlock()
	batch = q.items
	q.items, q.bytes = previous[:0], 0
	q.active = len(batch) > 0
	if !q.active {
		q.items = nil
		return nil, q.err
	}
	wait.Notify(q.taken)
	return batch, nil
}

// Take is TryTake, but waits for an item, for Close or for the end of ctx.
func (q *Queue[T]) Take(ctx context.Context, previous []T) ([]T, error) {
	for ; ctx.Err() == nil; previous = nil {
		if batch, err := q.TryTake(previous); len(batch) > 0 || err != nil {
			return batch, err
		}
		wait.ForSignal(ctx, q.pushed)
	}
	return nil, context.Cause(ctx)
}
