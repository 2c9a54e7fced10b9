package embedded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/storage"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The limits of one call of a store handler. The last chunk that is read may exceed maxStoreBatchBytes.
const (
	maxStoreBatchCount = 512
	maxStoreBatchBytes = 128 << 10
)

// storeBatch is the memory for one call of a store handler. An idle subscription has none.
type storeBatch struct {
	messages []backend.Message
	buffer   []byte // backs the payloads and properties
}

var storeBatches = sync.Pool{New: func() any { return new(storeBatch) }}

// release empties the batch, grows its buffer to fit usedBytes next time, and returns it to the pool.
func (s *storeBatch) release(usedBytes int) {
	clear(s.messages)
	s.messages = s.messages[:0]
	if capacity := min(usedBytes, 2*maxStoreBatchBytes); capacity > cap(s.buffer) {
		s.buffer = make([]byte, 0, capacity+capacity/4)
	}
	storeBatches.Put(s)
}

func (b *Bus) subscribeStore(source backend.Source, handle backend.Handler) (stop func(), err error) {
	if source.Group != "" {
		return nil, errors.New("a store subscription cannot have a group")
	}
	channel, err := b.channels.acquire(storage.NewChannelKey(topic.Store, source.Channel))
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(b.ctx)
	cleanUp := func() {
		stop()
		b.channels.release(channel.key)
	}
	next, err := b.findStartSequence(channel, source.Start)
	deliver := func() {
		defer cleanUp()
		b.deliverStored(ctx, channel, next, handle)
	}
	if err != nil || !b.storeReaders.TryGo(deliver) {
		cleanUp()
		return nil, cmp.Or(err, ErrClosed)
	}
	return stop, nil
}

func (b *Bus) findStartSequence(channel *channelState, start backend.Start) (uint64, error) {
	last := channel.lastSequence.Load()
	switch start.From {
	case backend.FromNew:
		return last + 1, nil
	case backend.FromFirst:
		return 1, nil
	case backend.FromLast:
		return max(last, 1), nil
	case backend.FromSequence:
		return min(max(start.Sequence, 1), last+1), nil
	case backend.FromTime:
		return b.db.FindSequence(channel.key, last, start.Time)
	}
	return 0, fmt.Errorf("invalid Start.From %d", start.From)
}

// deliverStored passes the messages from sequence next to handle, until ctx ends or a storage
// fault occurs, which Ready then reports. Replay and live delivery both read the data file.
func (b *Bus) deliverStored(ctx context.Context, channel *channelState, next uint64, handle backend.Handler) {
	var batch *storeBatch
	reader := storage.Reader{MaxCount: maxStoreBatchCount, MaxBytes: maxStoreBatchBytes, Accept: func(m *backend.Message) bool {
		batch.messages = append(batch.messages, *m)
		return true
	}}
	for ctx.Err() == nil {
		signal := *channel.signal.Load()
		last := channel.lastSequence.Load()
		if next > last {
			wait.ForSignal(ctx, signal)
			continue
		}
		batch = storeBatches.Get().(*storeBatch)
		reader.Reset(batch.buffer)
		var err error
		next, err = b.db.Read(channel.key, storage.Range{First: next, Last: last}, &reader)
		if err != nil {
			return
		}
		if len(batch.messages) > 0 && ctx.Err() == nil {
			handle(ctx, batch.messages)
		}
		batch.release(reader.CopiedBytes())
		batch = nil
		reader.Reset(nil)
	}
}
