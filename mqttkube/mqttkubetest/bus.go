package mqttkubetest

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	maxRecordedMessages = 10_000
	maxRecordedBytes    = 64 << 20
)

var errOutage = errors.New("mqttkubetest: the bus is unreachable")

// fault is an injected error. It is an outage, or has either a filter or a remainingCount.
type fault struct {
	filter         string
	remainingCount int
	err            error
}

// recordingBus wraps a back end, to record messages and inject errors.
type recordingBus struct {
	backend.Backend

	// mu is never held during a call of Backend.
	mu            sync.Mutex
	faults        []*fault
	recorded      []*Message
	recordedBytes int
	overflowed    bool
}

// Ready fails during an outage, which also makes the gateway refuse new queue subscriptions.
func (b *recordingBus) Ready() error {
	b.mu.Lock()
	inOutage := slices.ContainsFunc(b.faults, func(f *fault) bool { return errors.Is(f.err, errOutage) })
	b.mu.Unlock()
	if inOutage {
		return errOutage
	}
	return b.Backend.Ready()
}

func (b *recordingBus) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (stop func(), err error) {
	if err := b.Ready(); err != nil {
		return nil, err
	}
	return b.Backend.Subscribe(ctx, source, handle)
}

func (b *recordingBus) Respond(ctx context.Context, source backend.Source, handle backend.Responder) (stop func(), err error) {
	if err := b.Ready(); err != nil {
		return nil, err
	}
	return b.Backend.Respond(ctx, source, handle)
}

func (b *recordingBus) Publish(ctx context.Context, pattern topic.Pattern, batch []backend.Message) []error {
	var errs backend.BatchErrors
	for i := range batch {
		err := b.forwardMessage(pattern, &batch[i], func(error) error {
			return cmp.Or(b.Backend.Publish(ctx, pattern, batch[i:i+1])...)
		})
		if err != nil {
			errs.Set(len(batch), i, err)
		}
	}
	return errs
}

func (b *recordingBus) Request(ctx context.Context, pattern topic.Pattern, request *backend.Message, done func(backend.Response, error)) error {
	return b.forwardMessage(pattern, request, func(injectedErr error) error {
		if injectedErr != nil {
			done = func(backend.Response, error) {} // a Request that returns an error must not call done
		}
		return b.Backend.Request(ctx, pattern, request, done)
	})
}

// forwardMessage records m and calls send, unless a fault refuses m. The argument of send is nil or wraps ErrOutcomeUnknown.
func (b *recordingBus) forwardMessage(pattern topic.Pattern, m *backend.Message, send func(injectedErr error) error) error {
	if err := b.Ready(); errors.Is(err, errOutage) {
		return err
	}
	if m.Channel == backend.RetainChannel {
		return send(nil)
	}
	injectedErr := b.takeFault(m.Topic)
	if injectedErr != nil && !errors.Is(injectedErr, backend.ErrOutcomeUnknown) {
		return injectedErr
	}
	// Recording comes first, because a subscriber may receive m before send returns.
	record := b.addRecord(pattern, m)
	if err := send(injectedErr); err != nil {
		b.removeRecord(record)
		return err
	}
	return injectedErr
}

// takeFault returns the error of the earliest fault that applies to topicName, or nil.
func (b *recordingBus) takeFault(topicName string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, f := range b.faults {
		if f.filter != "" && !topic.Match(f.filter, topicName) {
			continue
		}
		if f.remainingCount == 1 {
			b.faults = slices.Delete(b.faults, i, i+1)
		}
		f.remainingCount = max(f.remainingCount-1, 0)
		return f.err
	}
	return nil
}

// addRecord returns the recorded copy of m, or nil if the recording is full.
func (b *recordingBus) addRecord(pattern topic.Pattern, m *backend.Message) *Message {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.overflowed || len(b.recorded) == maxRecordedMessages || b.recordedBytes+m.Size() > maxRecordedBytes {
		b.overflowed = true
		return nil
	}
	record := &Message{Pattern: pattern, Message: m.Clone()}
	b.recorded = append(b.recorded, record)
	b.recordedBytes += record.Size()
	return record
}

func (b *recordingBus) removeRecord(record *Message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if index := slices.Index(b.recorded, record); index >= 0 {
		b.recorded = slices.Delete(b.recorded, index, index+1)
		b.recordedBytes -= record.Size()
	}
}
