package relay

import (
	"errors"
	"sync"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
)

// handoffRetryDelay is the time between the attempts to add a message to a full queue.
const handoffRetryDelay = 50 * time.Millisecond

var (
	errHandoffDropped = errors.New("relay: the broker dropped the message")
	errHandoffRetry   = errors.New("relay: the broker's queue is full")
)

// Handoff passes one session's messages through a broker's queue that drops entries when it is
// full. That queue holds at most one unread message from the bus, so a slow client causes
// backpressure instead of loss or reordering. T identifies an entry. The zero value is ready to use.
type Handoff[T comparable] struct {
	mu      sync.Mutex
	closed  bool
	entry   T
	message *mqttkube.Received
	// result is nil unless entry is in the broker's queue.
	result chan error
}

// Deliver calls enqueue to add entry, which represents m, to the broker's queue, and waits for
// Take. It fails if enqueue does, or after Close or a Drop without retry. Calls must not overlap.
func (h *Handoff[T]) Deliver(entry T, m *mqttkube.Received, enqueue func() error) error {
	result := make(chan error, 1)
	for {
		h.mu.Lock()
		closed := h.closed
		h.entry, h.message, h.result = entry, m, result
		h.mu.Unlock()
		if closed {
			return errDetached
		}
		if err := enqueue(); err != nil {
			h.finish(entry, err)
		}
		if err := <-result; !errors.Is(err, errHandoffRetry) {
			return err
		}
		time.Sleep(handoffRetryDelay)
	}
}

// Take reports that the broker has read entry from its queue. If Deliver is waiting for that entry,
// Take calls track with its message, and Deliver then returns the result of track.
func (h *Handoff[T]) Take(entry T, track func(m *mqttkube.Received) error) {
	if m, result := h.claim(entry); result != nil {
		result <- track(m)
	}
}

// Drop reports that the broker has discarded entry unread. If Deliver is waiting for that entry, it
// fails or, with retry, calls enqueue again after 50 ms.
func (h *Handoff[T]) Drop(entry T, retry bool) {
	if retry {
		h.finish(entry, errHandoffRetry)
	} else {
		h.finish(entry, errHandoffDropped)
	}
}

// Close makes the current and all later calls of Deliver fail. Call it when the session ends.
func (h *Handoff[T]) Close() {
	h.mu.Lock()
	h.closed = true
	entry := h.entry
	h.mu.Unlock()
	h.finish(entry, errDetached)
}

func (h *Handoff[T]) finish(entry T, err error) {
	h.Take(entry, func(*mqttkube.Received) error { return err })
}

// claim returns the message and the result channel of entry, at most once for each call of enqueue.
func (h *Handoff[T]) claim(entry T) (m *mqttkube.Received, result chan error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.entry == entry {
		m, result = h.message, h.result
		h.message, h.result = nil, nil
	}
	return m, result
}
