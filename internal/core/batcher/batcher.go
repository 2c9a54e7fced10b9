// Package batcher groups messages into ordered, bounded batches for Backend.Publish.
package batcher

import (
	"context"
	"fmt"
	"sync"

	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

const (
	// MaxBatchMessages limits the messages of one batch.
	MaxBatchMessages = 4096
	// MaxBatchBytes limits the size of one batch. A larger message forms a batch of its own.
	MaxBatchBytes = 4 << 20

	// A Batcher is full at capacityBytes. Publishers that cannot wait may use reserveBytes more.
	capacityBytes = 2 * MaxBatchBytes
	reserveBytes  = 64 << 20
)

// ErrFull is the error for a message that could neither be added nor wait for capacity.
var ErrFull = fmt.Errorf("%d MiB or more of earlier messages are waiting for the bus", capacityBytes>>20)

// Batcher sends one batch at a time. Messages that are added meanwhile form the next
// batch, so an idle Batcher adds no delay. R is the caller's data for each message.
type Batcher[R any] struct {
	send  func([]backend.Message, []R)
	tasks *taskgroup.Group
	pool  sync.Pool // of *batch[R]

	mu sync.Mutex
	// capacityFreed is signalled when bytes decreases.
	capacityFreed sync.Cond
	batches       ring.Queue[*batch[R]]
	// bytes is the size of the queued batches and of the one that is being sent.
	bytes   int
	running bool
}

type batch[R any] struct {
	messages []backend.Message
	targets  []R
	// arena holds the payloads and properties of messages.
	arena []byte
	bytes int
}

// New returns a Batcher that calls send, with borrowed slices, on a goroutine of tasks.
func New[R any](tasks *taskgroup.Group, send func([]backend.Message, []R)) *Batcher[R] {
	b := &Batcher[R]{send: send, tasks: tasks}
	b.pool.New = func() any { return new(batch[R]) }
	b.capacityFreed.L = &b.mu
	return b
}

// TryAdd copies m into the newest batch, or returns false if the Batcher is full.
// The caller must call Start afterwards.
func (b *Batcher[R]) TryAdd(m *backend.Message, target R, useReserve bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bytes >= capacityBytes && (!useReserve || b.bytes >= capacityBytes+reserveBytes) {
		return false
	}
	size, last := m.Size(), b.batches.Len()-1
	if last < 0 || !(*b.batches.At(last)).hasCapacity(size) {
		b.batches.Push(b.pool.Get().(*batch[R]))
		last++
	}
	(*b.batches.At(last)).appendMessage(m, target, size)
	b.bytes += size
	return true
}

func (b *batch[R]) hasCapacity(size int) bool {
	return len(b.messages) < MaxBatchMessages && b.bytes+size <= MaxBatchBytes
}

func (b *batch[R]) appendMessage(m *backend.Message, target R, size int) {
	start := len(b.arena)
	split := start + len(m.Payload)
	b.arena = append(append(b.arena, m.Payload...), m.Properties...)
	b.messages = append(b.messages, *m)
	clone := &b.messages[len(b.messages)-1]
	clone.Payload = b.arena[start:split:split]
	clone.Properties = b.arena[split:len(b.arena):len(b.arena)]
	b.targets = append(b.targets, target)
	b.bytes += size
}

// WaitForCapacity blocks while the Batcher is full. It returns false if ctx ends, or
// aborted returns true, first. Whoever makes aborted true must call WakeWaiters.
func (b *Batcher[R]) WaitForCapacity(ctx context.Context, aborted func() bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	wait.Until(ctx, &b.capacityFreed, func() bool { return b.bytes < capacityBytes || aborted() })
	return b.bytes < capacityBytes && ctx.Err() == nil
}

// WakeWaiters makes the callers of WaitForCapacity check their aborted function again.
func (b *Batcher[R]) WakeWaiters() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.capacityFreed.Broadcast()
}

// Start begins to send the queued batches, unless they are already being sent.
func (b *Batcher[R]) Start() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.running && b.batches.Len() > 0 {
		b.running = true
		b.tasks.Go(b.sendBatches)
	}
}

func (b *Batcher[R]) sendBatches() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.batches.Len() > 0 {
		next := b.batches.Pop()
		b.mu.Unlock()
		b.send(next.messages, next.targets)
		b.mu.Lock()
		b.bytes -= next.bytes
		b.capacityFreed.Broadcast()

		clear(next.messages)
		clear(next.targets)
		*next = batch[R]{messages: next.messages[:0], targets: next.targets[:0], arena: next.arena[:0]}
		b.pool.Put(next)
	}
	b.running = false
}
