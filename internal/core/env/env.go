// Package env holds what all components of one gateway share: the back end, the
// configuration, the lifetime, the clock, the logger and the metrics callback.
package env

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/internal/taskgroup"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// BusTimeout bounds the wait for the bus in one SUBSCRIBE, or in one write of retained messages.
	BusTimeout = 30 * time.Second
	// MaxLoggedBytes is the length at which a client id or topic is truncated in a log record.
	MaxLoggedBytes = 256

	// The log allows logBurst records at once, and then one in each logInterval.
	logBurst    = 50
	logInterval = 100 * time.Millisecond
)

// ErrShuttingDown is the cause given to clients once Shutdown has begun.
var ErrShuttingDown = reason.New(reason.ServerShuttingDown, "the server is shutting down")

// Config is mqttkube.Options, which documents the fields, with the defaults applied.
type Config struct {
	Mapper                          topic.Mapper
	Limits                          Limits
	Authenticate                    func(context.Context, *shim.ClientInfo) (shim.Identity, error)
	Authorize                       func(shim.Access) bool
	Observe                         func(metrics.Observation)
	OnLifecycleEvent                func(metrics.LifecycleEvent)
	PublishInterceptors             []shim.PublishInterceptor
	DeliveryInterceptors            []shim.DeliveryInterceptor
	QueueAckTimeout, RequestTimeout time.Duration
	PresenceChannel                 string
	AckRefused                      bool
}

// Limits has the fields of mqttkube.Limits, which documents them.
type Limits struct {
	Clients, OfflineSessions, Subscriptions, ReceiveMaximum, Inflight, PendingRequests int
	SessionBytes, TotalBytes, RetainedMessages, RetainedBytes, CachedRoutes            int
	SessionExpiry, MessageExpiry                                                       time.Duration
}

// Env is the shared environment of one gateway. Its fields do not change after New.
type Env struct {
	Config
	Backend   backend.Backend
	Features  backend.Features
	StartedAt time.Time

	// Context ends when Shutdown has waited for DrainTasks, or has timed out.
	Context context.Context
	// DrainTasks end by themselves once no session is left. BackgroundTasks end with Context.
	DrainTasks, BackgroundTasks taskgroup.Group

	cancel context.CancelFunc
	log    *ratelog.Logger
}

// New returns the environment of a gateway on bus.
func New(bus backend.Backend, config Config, logger *slog.Logger) *Env {
	ctx, cancel := context.WithCancel(context.Background())
	return &Env{
		Config: config, Backend: bus, Features: bus.Features(), StartedAt: time.Now(),
		Context: ctx, cancel: cancel, log: ratelog.New(logger, logBurst, logInterval),
	}
}

// Shutdown calls endSessions, and then waits for all tasks and log records. If ctx
// ends first, it cancels Context, which makes the tasks abandon their work.
func (e *Env) Shutdown(ctx context.Context, endSessions func(context.Context)) {
	defer context.AfterFunc(ctx, e.cancel)()
	endSessions(ctx)
	e.DrainTasks.Wait()
	e.cancel()
	e.BackgroundTasks.Wait()
	e.log.Flush(ctx)
}

// Now returns the time since StartedAt, which is a monotonic timestamp of one word.
func (e *Env) Now() time.Duration { return time.Since(e.StartedAt) }

// RecordOperation reports count operations to Config.Observe.
func (e *Env) RecordOperation(operation metrics.Operation, status metrics.Status, count int, duration time.Duration) {
	if e.Observe != nil {
		e.Observe(metrics.Observation{Operation: operation, Status: status, Count: count, Duration: duration})
	}
}

// ReportLifecycle passes event to Config.OnLifecycleEvent.
func (e *Env) ReportLifecycle(event metrics.LifecycleEvent) {
	if e.OnLifecycleEvent != nil {
		e.OnLifecycleEvent(event)
	}
}

// StatusOf returns the status of an operation that ended with err.
func StatusOf(err error) metrics.Status {
	if err != nil {
		return metrics.StatusError
	}
	return metrics.StatusSuccess
}

// LogClientError logs a refusal or a dropped message. It never blocks.
func (e *Env) LogClientError(event, clientID, topicName string, cause error) {
	e.log.WarnFunc(event, func() []any {
		return []any{
			"client", Truncate(clientID, MaxLoggedBytes), "topic", Truncate(topicName, MaxLoggedBytes),
			"code", int(reason.Of(cause)), "cause", cause.Error(),
		}
	})
}

// LogBusError logs a failure of the bus that no single client caused. It never blocks.
func (e *Env) LogBusError(event, channel string, cause error) {
	e.log.Warn(event, "channel", channel, "cause", cause.Error())
}

// RetryWithBackoff calls attempt until it succeeds or ctx ends. It logs each failure
// as event, except during an outage, which the back end reports once.
func (e *Env) RetryWithBackoff(ctx context.Context, event, channel string, attempt func() error) {
	for backoff := (wait.Backoff{}); ctx.Err() == nil; backoff.Wait(ctx) {
		err := attempt()
		if err == nil || ctx.Err() != nil {
			return
		}
		if e.Backend.Ready() == nil {
			e.LogBusError(event, channel, err)
		}
	}
}

// Truncate returns the first maxBytes bytes of text.
func Truncate(text string, maxBytes int) string { return text[:min(len(text), maxBytes)] }

// WithValues returns a context that ends with ctx, and also has the values of values.
func WithValues(ctx, values context.Context) context.Context {
	return &mergedContext{Context: ctx, values: values}
}

type mergedContext struct {
	context.Context
	values context.Context
}

func (c *mergedContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}

// ContextError returns nil until ctx ends, and then an error that wraps both ctx.Err and its cause.
func ContextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if err == nil || errors.Is(cause, err) {
		return err
	}
	return fmt.Errorf("%w: %w", cause, err)
}
