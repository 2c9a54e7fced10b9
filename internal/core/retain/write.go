package retain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// logReadTimeout is how long a wait for the log may go without a new record.
const logReadTimeout = 5 * time.Second

var errLogReadTimeout = fmt.Errorf("%w: the store delivered no retained-message record for %v", backend.ErrOutcomeUnknown, logReadTimeout)

// tableChange is the effect of one recordSet on the table.
type tableChange struct {
	// origin is the sequence of the record.
	origin   uint64
	previous retainedVersion
}

// writeResult has an error, and a change, for each record of a write.
type writeResult struct {
	errs    backend.BatchErrors
	changes []tableChange
}

// writeBuffer is the reusable memory of one write.
type writeBuffer struct {
	records []record
	batch   []backend.Message
	// arena holds the payloads of batch.
	arena []byte
}

var writeBufferPool = sync.Pool{New: func() any { return new(writeBuffer) }}

func (b *writeBuffer) release() {
	clear(b.records)
	clear(b.batch)
	b.records, b.batch, b.arena = b.records[:0], b.batch[:0], b.arena[:0]
	writeBufferPool.Put(b)
}

// writeRecords appends to the log the records that appendRecords returns, and waits until
// they are applied to the table. appendRecords is called with s.mu held. The error result
// applies to all records.
func (s *Store) writeRecords(ctx context.Context, appendRecords func([]record) []record) (result writeResult, err error) {
	select {
	case s.writeLock <- struct{}{}:
		defer func() { <-s.writeLock }()
	case <-ctx.Done():
		return result, ctx.Err()
	}
	buffer := writeBufferPool.Get().(*writeBuffer)
	defer buffer.release()
	if err := s.encodeRecords(buffer, appendRecords); err != nil || len(buffer.batch) == 0 {
		return result, err
	}
	result.errs = s.env.Backend.Publish(ctx, topic.Store, buffer.batch)
	for i, r := range slices.Backward(buffer.records) {
		if result.errs.At(i) == nil {
			err = s.waitForLog(ctx, func() bool { return s.appliedSerial >= r.serial })
			break
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	result.changes = s.changes
	s.changes = nil
	return result, err
}

// writeAll is writeRecords with one error for all records.
func (s *Store) writeAll(ctx context.Context, appendRecords func([]record) []record) error {
	result, err := s.writeRecords(ctx, appendRecords)
	return cmp.Or(err, cmp.Or(result.errs...))
}

func (s *Store) encodeRecords(buffer *writeBuffer, appendRecords func([]record) []record) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unavailableErr != nil {
		return s.unavailableErr
	}
	buffer.records = appendRecords(buffer.records)
	s.changes = make([]tableChange, len(buffer.records))
	minRequiredSequence := s.lastRead.sequence + 1
	if oldest := s.table.oldestEntry(); oldest != nil {
		minRequiredSequence = oldest.lastWritten.sequence
	}
	native := &backend.Native{}
	for i := range buffer.records {
		r, start := &buffer.records[i], len(buffer.arena)
		s.lastSerial++
		r.writerID, r.serial, r.minRequiredSequence = s.writerID, s.lastSerial, minRequiredSequence
		buffer.arena = r.appendTo(buffer.arena)
		buffer.batch = append(buffer.batch, backend.Message{Channel: backend.RetainChannel, Payload: buffer.arena[start:], Native: native})
	}
	return nil
}

// writeBarrier returns once the table reflects every record that the log held at the call.
func (s *Store) writeBarrier(ctx context.Context) error {
	s.mu.RLock()
	serialAtCall := s.lastSerial
	s.mu.RUnlock()
	return s.writeAll(ctx, func(records []record) []record {
		if s.appliedSerial > serialAtCall { // a later write has served as the barrier
			return records
		}
		return append(records, record{kind: recordBarrier})
	})
}

// waitForLog waits until condition, which is called with s.mu held, returns true.
func (s *Store) waitForLog(ctx context.Context, condition func() bool) error {
	for {
		s.mu.RLock()
		satisfied, progress := condition(), s.progress
		s.mu.RUnlock()
		if satisfied {
			return nil
		}
		select {
		case <-progress:
		case <-time.After(logReadTimeout):
			return errLogReadTimeout
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", backend.ErrOutcomeUnknown, ctx.Err())
		}
	}
}
