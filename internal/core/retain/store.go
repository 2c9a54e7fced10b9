// Package retain keeps the retained messages of all gateways on a bus.
//
// The messages are records in a log, which is the store channel backend.RetainChannel.
// Each gateway holds a table in memory, and changes it only by reading the log, so all
// gateways have the same messages. These terms are used:
//
//   - The origin of a message is the sequence of the record that set it. It orders the versions of a channel.
//   - A renewal writes a message again, with its origin, before the bus deletes its last record.
//   - A barrier is a record without effect. Its writer has caught up with the log when it reads it back.
//   - A correction is a revoke or renew record that undoes an earlier record, and has yet to be written.
package retain

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/core/batcher"
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxExtraLogBytes bounds what a starting gateway must read: a message is renewed once
// 2*table.bytes + maxExtraLogBytes have been appended after its last record.
const maxExtraLogBytes = 16 << 20

// Store is one gateway's replica of the retained messages. Its Locked methods need mu.
type Store struct {
	env      *env.Env
	writerID uint64
	// writeLock is a cancelable mutex around each write, so that this gateway's serials ascend in the log.
	writeLock chan struct{}
	// loadAttempted is closed once the table is loaded, or a reachable bus has failed to load it.
	loadAttempted chan struct{}
	renewSignal   chan struct{}

	mu    sync.RWMutex
	table table
	// unavailableErr is nil while the table is complete and the log may be written.
	unavailableErr error
	// lastRead is the position of the last record read. progress is closed and replaced when it changes.
	lastRead logPosition
	progress chan struct{}
	// lastSerial is the serial of this gateway's last record written, and appliedSerial of the last one read back.
	lastSerial, appliedSerial uint64
	// changes[i] is the effect of record i of the write in progress, whose last record has lastSerial.
	changes []tableChange
	// corrections are written before any other record, until a renewal has written them.
	corrections []record
	// restoring holds the channels whose previous message this gateway is writing back.
	restoring map[string]bool
	// pendingClears holds the sequence of each clear that may still be rolled back, by channel.
	pendingClears map[string]uint64
	// expiredRemovedAt is when expired messages were last removed to free capacity.
	expiredRemovedAt time.Time
}

// Start returns a Store, which loads and follows the log in the background.
func Start(e *env.Env) *Store {
	s := &Store{
		env: e, writerID: rand.Uint64(), unavailableErr: errNotLoaded, restoring: map[string]bool{}, pendingClears: map[string]uint64{},
		writeLock: make(chan struct{}, 1), loadAttempted: make(chan struct{}),
		renewSignal: make(chan struct{}, 1), progress: make(chan struct{}),
	}
	e.BackgroundTasks.Go(s.run)
	return s
}

func (s *Store) run() {
	ctx := s.env.Context
	markAttempted := sync.OnceFunc(func() { close(s.loadAttempted) })
	defer markAttempted()
	var stop func()
	s.env.RetryWithBackoff(ctx, "retain.error", backend.RetainChannel, func() (err error) {
		stop, err = s.loadTable(ctx)
		// An inline bus still routes events when its storage has failed, so subscribers must not wait.
		if err == nil || s.env.Features.Inline || s.env.Backend.Ready() == nil {
			markAttempted()
		}
		return err
	})
	if stop == nil {
		return
	}
	defer stop()
	ticker := time.NewTicker(s.renewalAge() / 4)
	defer ticker.Stop()
	for {
		s.env.RetryWithBackoff(ctx, "retain.error", backend.RetainChannel, s.renewMessages)
		select {
		case <-ticker.C:
		case <-s.renewSignal:
		case <-ctx.Done():
			return
		}
	}
}

// Loading reports whether the first attempt to load the table is in progress.
func (s *Store) Loading() bool {
	select {
	case <-s.loadAttempted:
		return false
	default:
		return true
	}
}

func (s *Store) waitForLoad(ctx context.Context) {
	if s.Loading() { // checking first avoids contention on ctx.Done(), which all clients may share
		wait.ForSignal(ctx, s.loadAttempted)
	}
}

// Synchronize waits until the table has every message whose live event a new subscription
// may have missed. On a remote bus, another gateway's record can arrive after its event.
func (s *Store) Synchronize(ctx context.Context) {
	s.waitForLoad(ctx)
	if s.env.Features.Inline {
		return
	}
	if err := s.writeBarrier(ctx); err != nil {
		s.env.LogBusError("retain.error", backend.RetainChannel, err)
	}
}

// FindMatching returns the retained messages that match filter, in the order in which they were published.
func (s *Store) FindMatching(filter *topic.Filter) (matches []*delivery.RetainedMessage) {
	s.mu.RLock()
	if filter.Parent != "" {
		matches = s.table.root.appendMatches(matches, filter.Parent)
	}
	matches = s.table.root.appendMatches(matches, filter.Channel)
	s.mu.RUnlock()
	slices.SortFunc(matches, func(x, y *delivery.RetainedMessage) int { return cmp.Compare(x.Origin, y.Origin) })
	return matches
}

// Size returns the number of retained messages, and what they count against Limits.RetainedBytes.
func (s *Store) Size() (count, bytes int) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.table.byAge.Len(), s.table.bytes
}

// renewalAge returns the age of a record at which its message is renewed.
func (s *Store) renewalAge() time.Duration { return cmp.Or(s.env.Features.Retention, 24*time.Hour) / 4 }

func (s *Store) needsRenewalLocked(e *entry) bool {
	return time.Since(e.lastWritten.time) > s.renewalAge() ||
		s.lastRead.offset-e.lastWritten.offset > 2*int64(s.table.bytes)+maxExtraLogBytes
}

// renewMessages writes the corrections and the messages that need renewal, one batch at a time.
func (s *Store) renewMessages() error {
	s.mu.RLock()
	finished := s.unavailableErr != nil
	s.mu.RUnlock()
	for !finished {
		correctionCount := 0
		err := s.writeAll(s.env.Context, func(records []record) []record {
			correctionCount = len(s.corrections)
			records = s.appendRenewalsLocked(append(records, s.corrections...))
			finished = len(records) == 0
			return records
		})
		if err != nil {
			return err
		}
		s.mu.Lock()
		s.corrections = slices.Delete(s.corrections, 0, correctionCount)
		s.mu.Unlock()
	}
	return nil
}

// appendRenewalsLocked fills a batch with renewals. It removes expired messages instead of renewing them.
func (s *Store) appendRenewalsLocked(records []record) []record {
	bytes := 0
	for e := range s.table.entriesByAge {
		if len(records) >= batcher.MaxBatchMessages || bytes >= batcher.MaxBatchBytes || !s.needsRenewalLocked(e) {
			break
		}
		if m := e.Message.Load(); m.Expired() {
			s.table.removeMessage(m.Channel)
		} else {
			records = append(records, record{kind: recordRenew, origin: e.Origin, message: m.Message})
			bytes += m.Bytes
		}
	}
	return records
}
