package embedded

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/storage"
)

// channelState is the in-memory state of a store channel or queue.
// The lock order is channelState.receiveLock, channelState.mu, groupCommitter.mu, channelTable.mu.
type channelState struct {
	key          storage.ChannelKey
	refCount     int           // guarded by channelTable.mu
	lastSequence atomic.Uint64 // the newest synced sequence
	// signal points to a channel that is closed, and replaced, when messages are appended or requeued.
	signal atomic.Pointer[chan struct{}]

	// Only queues use these fields.
	consumerCount atomic.Int32
	// receiveLock is held during a Receive, including its wait. Unlike a sync.Mutex, it is granted in FIFO order.
	receiveLock chan struct{}
	mu          sync.Mutex
	unavailable storage.RangeSet // deleted or leased; guarded by mu
}

// wakeReaders wakes the goroutines that have loaded signal. They load it before they
// check for messages, so that they miss no change.
func (s *channelState) wakeReaders() { close(*s.signal.Swap(new(make(chan struct{})))) }

// channelTable has the reference-counted state of the channels that have subscriptions,
// consumers or uncommitted deletes. Other channels use no memory.
type channelTable struct {
	db     *storage.DB
	mu     sync.Mutex
	states map[storage.ChannelKey]*channelState
}

// acquire returns the state of a channel, which is valid until the matching release.
// It loads the state under mu, so that advance cannot miss the channel.
func (t *channelTable) acquire(key storage.ChannelKey) (*channelState, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	state := t.states[key]
	if state == nil {
		metadata, err := t.db.Metadata(key)
		if err != nil {
			return nil, err
		}
		state = &channelState{key: key, receiveLock: make(chan struct{}, 1), unavailable: slices.Clone(metadata.Deleted)}
		state.lastSequence.Store(metadata.LastSequence)
		state.signal.Store(new(make(chan struct{})))
		t.states[key] = state
	}
	state.refCount++
	return state, nil
}

func (t *channelTable) release(key storage.ChannelKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	state := t.states[key]
	state.refCount--
	if state.refCount == 0 {
		delete(t.states, key)
	}
}

// advance makes the messages of a synced commit visible to subscriptions and consumers.
func (t *channelTable) advance(lastSequences map[storage.ChannelKey]uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, lastSequence := range lastSequences {
		if state := t.states[key]; state != nil {
			state.lastSequence.Store(lastSequence)
			state.wakeReaders()
		}
	}
}

func (t *channelTable) countConsumers(key storage.ChannelKey) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if queue := t.states[key]; queue != nil {
		return int(queue.consumerCount.Load())
	}
	return 0
}
