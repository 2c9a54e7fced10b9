package retain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var errLimitReached = reason.New(reason.QuotaExceeded, "too many messages are retained; clear some with an empty payload")

// retainedWrite is an event of a batch whose record has been applied to the table.
type retainedWrite struct {
	index int
	tableChange
}

// Publish stores the events that have the retain flag, and then passes all that have not
// failed to publishLive. It returns an error for each event.
//
// Storing comes first, so that a concurrent new subscription receives either the retained
// message or the live event. If the bus then refuses the live event, the previous message is restored.
func (s *Store) Publish(call *delivery.CallState, events []backend.Message, publishLive func([]backend.Message) []error) []error {
	errs := make([]error, len(events))
	stored := s.storeEvents(events, errs)
	for start := 0; start < len(events); start++ {
		end := start
		for end < len(events) && errs[end] == nil {
			end++
		}
		if end > start {
			copy(errs[start:], publishLive(events[start:end]))
		}
		start = end
	}
	if slices.ContainsFunc(stored, func(e retainedWrite) bool { return isRefusal(errs[e.index]) }) {
		s.rollBack(events, stored, errs)
	}
	for i := range events {
		if !events[i].Retain {
			continue
		}
		call.AddCount(metrics.OpRetain, env.StatusOf(errs[i]), 1)
		if len(events[i].Payload) == 0 {
			s.mu.Lock()
			delete(s.pendingClears, events[i].Channel)
			s.mu.Unlock()
		}
	}
	return errs
}

// storeEvents writes a recordSet for each event with the retain flag, and sets errs for those that fail.
func (s *Store) storeEvents(events []backend.Message, errs []error) []retainedWrite {
	stored := make([]retainedWrite, 0, len(events))
	var result writeResult
	correctionCount := 0
	err := s.env.Backend.Ready()
	if err == nil {
		ctx, cancel := context.WithTimeout(s.env.Context, env.BusTimeout)
		defer cancel()
		s.waitForLoad(ctx)
		result, err = s.writeRecords(ctx, func(records []record) []record {
			// The corrections come first, so that a rollback of these events does not restore a refused message.
			records = append(records, s.corrections...)
			correctionCount = len(records)
			quota := s.newQuotaLocked(events)
			for i := range events {
				if !events[i].Retain {
					continue
				}
				errs[i] = quota.reserveLocked(&events[i])
				if errs[i] == nil {
					stored = append(stored, retainedWrite{index: i})
					records = append(records, record{kind: recordSet, message: events[i]})
				}
			}
			return records
		})
	}
	for i := range stored {
		errs[stored[i].index] = result.errs.At(correctionCount + i)
		stored[i].tableChange = result.changes[correctionCount+i]
	}
	for i := range events {
		if events[i].Retain {
			errs[i] = cmp.Or(errs[i], err)
		}
	}
	return slices.DeleteFunc(stored, func(e retainedWrite) bool { return errs[e.index] != nil })
}

// isRefusal reports whether err means that the bus does not have the message.
func isRefusal(err error) bool { return err != nil && !errors.Is(err, backend.ErrOutcomeUnknown) }

// rollBack restores the previous retained message of each channel whose events the bus has
// refused. If it cannot be sure that a refused message is gone, it marks the outcome as unknown.
func (s *Store) rollBack(events []backend.Message, stored []retainedWrite, errs []error) {
	// undo holds, by channel, the combined change of the last consecutive refused events.
	undo := map[string]tableChange{}
	for _, e := range stored {
		channel := events[e.index].Channel
		if earlier, ok := undo[channel]; ok && e.previous.origin == earlier.origin {
			e.previous = earlier.previous
		}
		undo[channel] = e.tableChange
		if !isRefusal(errs[e.index]) {
			delete(undo, channel)
		}
	}
	var corrections []record
	superseded := map[string]bool{}
	s.mu.Lock()
	for channel, c := range undo {
		currentOrigin := s.pendingClears[channel]
		if current := s.table.findEntry(channel); current != nil {
			currentOrigin = current.Origin
		}
		if currentOrigin != c.origin {
			// A later publish has replaced the message. If that is refused too, its rollback restores this one.
			superseded[channel] = true
			continue
		}
		corrections = append(corrections, newRevokeRecord(channel, c.origin))
		if c.previous.message != nil {
			s.restoring[channel] = true
			corrections = append(corrections, record{kind: recordRenew, origin: c.previous.origin, message: c.previous.message.Message})
		}
	}
	s.mu.Unlock()

	ctx, cancel := context.WithTimeout(s.env.Context, env.BusTimeout)
	defer cancel()
	err := s.writeAll(ctx, func(records []record) []record { return append(records, corrections...) })
	if err != nil {
		s.mu.Lock()
		s.corrections = append(s.corrections, corrections...)
		s.mu.Unlock()
		wait.Notify(s.renewSignal)
	}
	for _, e := range stored {
		if isRefusal(errs[e.index]) && (err != nil || superseded[events[e.index].Channel]) {
			errs[e.index] = fmt.Errorf("%w: the message may still be retained after: %s", backend.ErrOutcomeUnknown, errs[e.index].Error())
		}
	}
}

// batchQuota checks the events of one batch against Limits.RetainedMessages and RetainedBytes.
type batchQuota struct {
	store *Store
	// addedCount and addedBytes are what the accepted events add to the table.
	addedCount, addedBytes int
	// sizes holds the size that each changed channel will have, or zero if it is cleared.
	// It is nil if the whole batch fits even without replacing anything.
	sizes map[string]int
}

func (s *Store) newQuotaLocked(events []backend.Message) batchQuota {
	quota, bytes := batchQuota{store: s}, s.table.bytes
	for i := range events {
		bytes += retainedSize(&events[i])
	}
	if s.table.byAge.Len()+len(events) > s.env.Limits.RetainedMessages || bytes > s.env.Limits.RetainedBytes {
		quota.sizes = map[string]int{}
	}
	return quota
}

// reserveLocked accepts m, unless it grows the table past a limit.
func (q *batchQuota) reserveLocked(m *backend.Message) error {
	if q.sizes == nil {
		return nil
	}
	s, limits := q.store, &q.store.env.Limits
	oldSize, changed := q.sizes[m.Channel]
	if current := s.table.findEntry(m.Channel); !changed && current != nil {
		oldSize = current.Message.Load().Bytes
	}
	newSize := 0
	if len(m.Payload) > 0 {
		newSize = retainedSize(m)
	}
	addedCount, addedBytes := q.addedCount, q.addedBytes+newSize-oldSize
	if oldSize == 0 && newSize > 0 {
		addedCount++
	} else if oldSize > 0 && newSize == 0 {
		addedCount--
	}
	overLimit := oldSize == 0 && s.table.byAge.Len()+addedCount > limits.RetainedMessages || s.table.bytes+addedBytes > limits.RetainedBytes
	if newSize > oldSize && overLimit {
		if time.Since(s.expiredRemovedAt) < time.Second { // removeExpired scans the whole table
			return errLimitReached
		}
		s.expiredRemovedAt = time.Now()
		s.table.removeExpired()
		return q.reserveLocked(m)
	}
	q.addedCount, q.addedBytes = addedCount, addedBytes
	q.sizes[m.Channel] = newSize
	return nil
}
