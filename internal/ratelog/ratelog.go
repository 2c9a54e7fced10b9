// Package ratelog writes log records without blocking the caller, and limits the
// rate of warnings.
package ratelog

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

// maxQueuedRecords bounds the records that wait for a slow handler. More are suppressed.
const maxQueuedRecords = 1024

// Logger passes records to a slog.Logger, in order, on a goroutine that runs only
// while records are queued. Its methods never wait for the handler, so they may be
// called with locks held. Attribute values must not change after the call. A record
// that follows suppressed ones has their number in the attribute "suppressed".
type Logger struct {
	output   *slog.Logger
	burst    int
	interval time.Duration

	mu sync.Mutex
	// refilledAt is when the token bucket of Warn is full again.
	refilledAt time.Time
	suppressed int
	records    []slog.Record
	// drained is closed when the writing goroutine ends. It is nil if none is running.
	drained chan struct{}
}

// New returns a Logger whose Warn allows burst records at once, and then one in each interval.
func New(output *slog.Logger, burst int, interval time.Duration) *Logger {
	return &Logger{output: output, burst: burst, interval: interval}
}

// Warn logs a warning, unless the rate limit suppresses it.
func (l *Logger) Warn(message string, args ...any) {
	l.WarnFunc(message, func() []any { return args })
}

// WarnFunc is Warn for a hot path: it calls makeArgs only if the rate limit allows the record.
func (l *Logger) WarnFunc(message string, makeArgs func() []any) {
	if l.takeToken() {
		l.Log(slog.LevelWarn, message, makeArgs()...)
	}
}

func (l *Logger) takeToken() bool {
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	refillTime := max(l.refilledAt.Sub(now), 0)
	if refillTime > time.Duration(l.burst-1)*l.interval {
		l.suppressed++
		return false
	}
	l.refilledAt = now.Add(refillTime + l.interval)
	return true
}

// Log logs a record that the rate limit does not apply to, such as a change of state.
func (l *Logger) Log(level slog.Level, message string, args ...any) {
	record := slog.NewRecord(time.Now(), level, message, 0)
	record.Add(args...)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.records) >= maxQueuedRecords {
		l.suppressed++
		return
	}
	if l.suppressed > 0 {
		record.AddAttrs(slog.Int("suppressed", l.suppressed))
		l.suppressed = 0
	}
	l.records = append(l.records, record)
	if l.drained == nil {
		l.drained = make(chan struct{})
		go l.writeRecords()
	}
}

func (l *Logger) writeRecords() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.records) > 0 {
		record := l.records[0]
		l.records = l.records[1:]
		l.mu.Unlock()
		if ctx := context.Background(); l.output.Enabled(ctx, record.Level) {
			_ = l.output.Handler().Handle(ctx, record) // slog.Logger ignores this error too
		}
		l.mu.Lock()
	}
	close(l.drained)
	l.records, l.drained = nil, nil
}

// Flush waits until the queued records are written or ctx ends. The owner calls it when it shuts down.
func (l *Logger) Flush(ctx context.Context) {
	l.mu.Lock()
	drained := l.drained
	l.mu.Unlock()
	if drained != nil {
		wait.ForSignal(ctx, drained)
	}
}
