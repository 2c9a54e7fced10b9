package retain

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var errNotLoaded = errors.New("the retained messages are not loaded")

// logRange is the part of the log that holds all retained messages. Zero as first means the oldest record.
type logRange struct{ first, last uint64 }

// loadTable reads the existing records, and keeps applying new ones until stop is called.
func (s *Store) loadTable(ctx context.Context) (stop func(), err error) {
	required, err := s.findRequiredRange(ctx)
	if err != nil {
		return nil, err
	}
	stop, err = s.subscribeToLog(ctx, backend.Start{From: backend.FromSequence, Sequence: max(required.first, 1)}, s.applyMessages)
	if err != nil {
		return nil, err
	}
	if err := s.waitForLog(ctx, func() bool { return s.lastRead.sequence >= required.last }); err != nil {
		stop()
		return nil, err
	}
	s.mu.Lock()
	if errors.Is(s.unavailableErr, errNotLoaded) {
		s.unavailableErr = nil
	}
	s.mu.Unlock()
	if required.first > 0 {
		_ = s.writeBarrier(ctx) // this barrier only records a newer minRequiredSequence, which shortens the next load
	}
	return stop, nil
}

// findRequiredRange reads the log's last record. It first appends a barrier, because an empty
// log could not otherwise be told from a slow bus.
func (s *Store) findRequiredRange(ctx context.Context) (logRange, error) {
	found := make(chan logRange, 1)
	stop, err := s.subscribeToLog(ctx, backend.Start{From: backend.FromLast}, func(_ context.Context, messages []backend.Message) {
		last, _ := parseRecord(messages[0].Payload) // after a malformed record, the whole log is read
		select {
		case found <- logRange{first: min(last.minRequiredSequence, messages[0].Sequence), last: messages[0].Sequence}:
		default:
		}
	})
	if err != nil {
		return logRange{}, err
	}
	defer stop()
	barrier := backend.Message{Channel: backend.RetainChannel, Payload: (&record{kind: recordBarrier}).appendTo(nil), Native: &backend.Native{}}
	timeout := logReadTimeout
	err = cmp.Or(s.env.Backend.Publish(ctx, topic.Store, []backend.Message{barrier})...)
	if err != nil {
		timeout /= 10 // the log may still be readable, for example on a full disk
	}
	select {
	case required := <-found:
		return required, nil
	case <-time.After(timeout):
		return logRange{}, cmp.Or(err, errLogReadTimeout)
	case <-ctx.Done():
		return logRange{}, ctx.Err()
	}
}

func (s *Store) subscribeToLog(ctx context.Context, start backend.Start, handle backend.Handler) (stop func(), err error) {
	return s.env.Backend.Subscribe(ctx, backend.Source{Pattern: topic.Store, Channel: backend.RetainChannel, Start: start}, handle)
}

// applyMessages applies the records in messages to the table.
func (s *Store) applyMessages(_ context.Context, messages []backend.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for i := range messages {
		m := &messages[i]
		if m.Sequence <= s.lastRead.sequence { // the bus has lost the log, so every message needs renewal
			for e := range s.table.entriesByAge {
				e.lastWritten = logPosition{}
			}
		}
		s.lastRead = logPosition{sequence: m.Sequence, offset: s.lastRead.offset + int64(len(m.Payload)), time: m.Time}
		if s.unavailableErr == nil { // after the load, records are new, and the bus's clock may differ from ours
			s.lastRead.time = now
		}
		r, err := parseRecord(m.Payload)
		if err == nil {
			s.applyRecordLocked(&r)
			continue
		}
		if errors.Is(err, errUnknownVersion) {
			s.unavailableErr = err
		}
		s.env.LogBusError("retain.error", backend.RetainChannel, err)
	}
	close(s.progress)
	s.progress = make(chan struct{})
	if oldest := s.table.oldestEntry(); len(s.corrections) > 0 || oldest != nil && s.needsRenewalLocked(oldest) {
		wait.Notify(s.renewSignal)
	}
}

func (s *Store) applyRecordLocked(r *record) {
	isOwn, m := r.writerID == s.writerID, &r.message
	if isOwn {
		s.appliedSerial = max(s.appliedSerial, r.serial)
	}
	switch r.kind {
	case recordSet:
		s.applySetLocked(r)
	case recordRenew:
		switch current := s.table.findEntry(m.Channel); {
		case current == nil && isOwn && !s.restoring[m.Channel]:
			// The message was cleared while this renewal was being written, and the other gateways have now restored it.
			s.corrections = append(s.corrections, newRevokeRecord(m.Channel, r.origin))
		case current == nil || current.Origin < r.origin:
			s.table.putMessage(m, r.origin, s.lastRead)
			delete(s.restoring, m.Channel)
		case current.Origin == r.origin:
			current.lastWritten = s.lastRead
			s.table.byAge.MoveToBack(current.ageElement)
		}
	case recordRevoke:
		if current := s.table.findEntry(m.Channel); current != nil && current.Origin == r.origin {
			s.table.removeMessage(m.Channel)
		}
	}
}

// applySetLocked applies a recordSet. If it belongs to the write in progress, it also stores what a rollback needs.
func (s *Store) applySetLocked(r *record) {
	m, c := &r.message, tableChange{origin: s.lastRead.sequence}
	if len(m.Payload) == 0 {
		c.previous = s.table.removeMessage(m.Channel)
	} else {
		c.previous = s.table.putMessage(m, c.origin, s.lastRead)
	}
	c.previous.origin = cmp.Or(c.previous.origin, s.pendingClears[m.Channel])
	delete(s.pendingClears, m.Channel)
	delete(s.restoring, m.Channel)
	if fromEnd := s.lastSerial - r.serial; r.writerID == s.writerID && fromEnd < uint64(len(s.changes)) {
		s.changes[len(s.changes)-1-int(fromEnd)] = c
		if len(m.Payload) == 0 {
			s.pendingClears[m.Channel] = c.origin
		}
	}
}
