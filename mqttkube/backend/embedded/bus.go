// Package embedded is a single-node message bus inside the process. It routes events,
// commands and queries in memory. It syncs store and queue messages to one data file
// before it acknowledges or delivers them.
package embedded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/router"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/storage"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	// ErrClosed is the error of every call after Close.
	ErrClosed = backend.ErrClosed
	// ErrInUse means that another bus has the data directory open.
	ErrInUse = storage.ErrInUse
	// ErrDamaged means that the data file failed an integrity check. The bus no longer writes to it.
	ErrDamaged = storage.ErrDamaged
	// ErrVersion means that the data file has a format that this release cannot read.
	ErrVersion = storage.ErrVersion
)

// Options configures a Bus. A zero field selects its default.
type Options struct {
	// StoreAge is how long the store keeps a message: 24 hours by default.
	StoreAge time.Duration
	// StoreBytes limits the total size of all store channels: 1 GiB by default.
	// Above it, the oldest messages of the largest channels are deleted.
	StoreBytes int64
	// QueueBytes limits the size of each queue: 4 GiB by default. A full queue
	// rejects new messages with reason.QuotaExceeded, and discards none.
	QueueBytes int64
	// Logger receives reports of a full disk and of storage faults: slog.Default by default.
	Logger *slog.Logger
}

// Bus is a backend.Backend and a backend.QueueAdmin. Its methods may be called concurrently.
type Bus struct {
	events            router.Router[backend.Handler]
	commands, queries router.Router[backend.Responder]

	db           *storage.DB
	channels     channelTable
	committer    *groupCommitter
	storeAge     time.Duration
	storeReaders taskgroup.Group

	ctx       context.Context // ends at Close
	cancel    context.CancelFunc
	closeOnce func() error

	mu       sync.Mutex  // guards requests
	closed   atomic.Bool // set under mu, so that no request is added after Close
	requests wait.Pending[*pendingRequest, *pendingRequest]
}

var (
	_ backend.Backend    = (*Bus)(nil)
	_ backend.QueueAdmin = (*Bus)(nil)
)

// Open starts a bus that persists its messages in directory, which it creates if necessary.
// If it fails with ErrInUse, ErrDamaged or ErrVersion, it has not modified the data file.
func Open(directory string, options Options) (*Bus, error) {
	return newBus(options, func(options storage.Options) (*storage.DB, error) {
		db, err := storage.Open(directory, options)
		if err != nil {
			return nil, fmt.Errorf("data directory %s: %w", directory, err)
		}
		return db, nil
	})
}

// InMemory starts a bus for tests, which never syncs and discards all messages at
// Close. It panics if an option is negative or the memory cannot be allocated.
func InMemory(options Options) *Bus {
	bus, err := newBus(options, storage.OpenInMemory)
	if err != nil {
		panic(err)
	}
	return bus
}

func newBus(options Options, openDB func(storage.Options) (*storage.DB, error)) (*Bus, error) {
	options.StoreAge = cmp.Or(options.StoreAge, 24*time.Hour)
	options.StoreBytes = cmp.Or(options.StoreBytes, 1<<30)
	options.QueueBytes = cmp.Or(options.QueueBytes, 4<<30)
	options.Logger = cmp.Or(options.Logger, slog.Default())
	if options.StoreAge < 0 || options.StoreBytes < 0 || options.QueueBytes < 0 {
		return nil, fmt.Errorf("embedded bus: StoreAge (%v), StoreBytes (%d) and QueueBytes (%d) must not be negative",
			options.StoreAge, options.StoreBytes, options.QueueBytes)
	}
	db, err := openDB(storage.Options(options))
	if err != nil {
		return nil, err
	}
	b := &Bus{db: db, channels: channelTable{db: db, states: map[storage.ChannelKey]*channelState{}}, storeAge: options.StoreAge}
	b.committer = startGroupCommitter(db, &b.channels, options.StoreAge)
	b.requests.L = &b.mu
	b.requests.Expired = (*pendingRequest).fail
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.closeOnce = sync.OnceValue(b.shutDown)
	return b, nil
}

// Features declares Inline, Replay and Respond, and Options.StoreAge as the Retention.
func (b *Bus) Features() backend.Features {
	return backend.Features{Inline: true, Replay: true, Respond: true, Retention: b.storeAge}
}

// Ready returns an error after Close, and after a storage fault, which stops the store
// and the queues but not events and requests. On a full disk the bus stays ready, so
// that consumers can free space.
func (b *Bus) Ready() error {
	if b.closed.Load() {
		return ErrClosed
	}
	return b.db.Err()
}

// Publish delivers events before it returns, on the caller's goroutine. It commits
// store and queue messages together with those of all concurrent calls.
func (b *Bus) Publish(ctx context.Context, pattern topic.Pattern, batch []backend.Message) []error {
	switch {
	case len(batch) == 0:
		return nil
	case b.closed.Load():
		return backend.FailAll(len(batch), ErrClosed)
	case pattern == topic.Events:
		return b.publishEvents(ctx, batch)
	case pattern != topic.Store && pattern != topic.Queues:
		return backend.FailAll(len(batch), fmt.Errorf("cannot publish on %v: only on events, store and queues", pattern))
	case ctx.Err() != nil:
		return backend.FailAll(len(batch), ctx.Err())
	}
	return b.committer.appendMessages(pattern, batch)
}

// publishEvents matches and dispatches up to router.MaxChannels runs of batch at a time.
func (b *Bus) publishEvents(ctx context.Context, batch []backend.Message) (errs backend.BatchErrors) {
	search := b.events.NewSearch()
	defer search.Release()
	var bounds [router.MaxChannels + 1]int // the events of lookup i are batch[bounds[i]:bounds[i+1]]
	for runStart, run := range backend.ByChannel(batch) {
		count := search.Add(run[0].Channel)
		bounds[count] = runStart + len(run)
		if count < router.MaxChannels && bounds[count] < len(batch) {
			continue
		}
		lookups := search.Run(topic.Events)
		for i := range lookups {
			start, end := bounds[i], bounds[i+1]
			if lookups[i].Err == nil {
				dispatchEvents(ctx, lookups[i].Matches, batch[start:end:end])
				continue
			}
			for index := start; index < end; index++ {
				errs.Set(len(batch), index, lookups[i].Err)
			}
		}
		bounds[0] = bounds[count]
	}
	return errs
}

// declineContexts pools the contexts of event handlers in a group, so that Publish does not allocate.
var declineContexts = sync.Pool{New: func() any { return new(backend.DeclineContext) }}

// dispatchEvents passes the events of one channel to each ungrouped subscriber, and
// each event to the first member of each group that does not decline it.
func dispatchEvents(ctx context.Context, matches *router.Matches[backend.Handler], events []backend.Message) {
	for _, subscriber := range matches.Ungrouped {
		if handle := subscriber.Handler(); handle != nil {
			(*handle)(ctx, events)
		}
	}
	if len(matches.Groups) == 0 {
		return
	}
	declineCtx := declineContexts.Get().(*backend.DeclineContext)
	declineCtx.Context = ctx
	for _, group := range matches.Groups {
		for i := range events {
			for handle := range group.Handlers() {
				declineCtx.Declined = false
				handle(declineCtx, events[i:i+1:i+1])
				if !declineCtx.Declined {
					break
				}
			}
		}
	}
	declineCtx.Context = context.Background() // the pool must not keep ctx alive
	declineContexts.Put(declineCtx)
}

// Subscribe calls handle with the Events or Store messages that source selects. A
// handler in a group may call backend.Decline, and must not use its ctx after it returns.
func (b *Bus) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (stop func(), err error) {
	if err := b.checkSubscription(ctx, source.Pattern, source.Channel); err != nil {
		return nil, err
	}
	switch source.Pattern {
	case topic.Events:
		return b.events.Add(source.Channel, source.Group, handle), nil
	case topic.Store:
		return b.subscribeStore(source, handle)
	}
	return nil, fmt.Errorf("cannot subscribe to %v: only to events and store", source.Pattern)
}

func (b *Bus) checkSubscription(ctx context.Context, pattern topic.Pattern, filter string) error {
	if b.closed.Load() {
		return ErrClosed
	}
	return cmp.Or(ctx.Err(), topic.CheckChannelFilter(pattern, filter))
}

// Sync returns when all earlier acknowledgements of queue messages are committed.
func (b *Bus) Sync() error {
	if b.closed.Load() {
		return ErrClosed
	}
	return b.committer.flush()
}

// Backup writes a consistent copy of the data file while the bus runs, even if the
// disk is full. To restore it, save it as bus.db in an empty data directory.
func (b *Bus) Backup(w io.Writer) error {
	if err := b.Sync(); err != nil && !errors.Is(err, storage.ErrDiskFull) {
		return err
	}
	return b.db.Backup(w)
}

// Close ends all subscriptions, fails pending requests, commits acknowledgements and
// unlocks the data directory. It waits for store handlers, so they must not call it.
func (b *Bus) Close() error { return b.closeOnce() }

func (b *Bus) shutDown() error {
	b.mu.Lock()
	b.closed.Store(true)
	requests := b.requests.TakeAll()
	b.mu.Unlock()
	for _, request := range requests {
		request.fail(ErrClosed)
	}
	b.storeReaders.Close()
	b.cancel()
	b.storeReaders.Wait()
	return errors.Join(b.committer.close(), b.db.Close())
}
