package delivery

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
)

// CallState collects the side effects of one call into the gateway, so that each outbox
// is flushed once and each metric is reported once. It also holds that call's reusable
// buffers. One goroutine uses it at a time.
//
// The gateway passes an inline bus a CallContext. The handlers that the bus calls find the
// CallState there with AcquireCallState, and add their effects to it.
type CallState struct {
	service *Service
	// BeforeWait is the host's ClientInfo.BeforeWait, or nil.
	BeforeWait func()
	ownerState atomic.Int32

	// pendingFlush lists the connections to flush. Each has the flushID of this list.
	pendingFlush []*Conn
	flushID      uint64
	counts       [metrics.OperationCount][metrics.StatusDropped + 1]int
	hasCounts    bool
	afterUnlock  []DeferredTask
	// writeCount counts the successful calls of Outbox.Deliver.
	writeCount uint64

	builder deliveryBuilder
}

// The values of CallState.ownerState.
const (
	usedByOwner = iota
	availableToHandlers
	usedByHandler
)

// DeferredTask is work that is requested with an Outbound locked, but must run after it is unlocked.
type DeferredTask interface {
	// RunUnlocked is called with no Outbound locked.
	RunUnlocked(call *CallState)
}

// CallContext is a context that lets the bus's handlers find the CallState of the call in progress.
type CallContext struct {
	context.Context
	call atomic.Pointer[CallState]
}

// AttachCallState lets the handlers that receive c use call. Its owner must not use it until DetachCallState.
func (c *CallContext) AttachCallState(call *CallState) {
	c.call.Store(call)
	call.ownerState.Store(availableToHandlers)
}

// DetachCallState ends AttachCallState. It spins only if an application's handler has kept
// the context, and is publishing with it on another goroutine.
func (c *CallContext) DetachCallState(call *CallState) {
	c.call.CompareAndSwap(call, nil)
	for !call.ownerState.CompareAndSwap(availableToHandlers, usedByOwner) {
		runtime.Gosched()
	}
}

func (c *CallContext) loadCallState() *CallState { return c.call.Load() }

// UnwrapContext returns the context that the gateway passed to the bus, given a handler's context.
// A context that anyone else has derived stays wrapped, because it may be used on another goroutine.
func UnwrapContext(ctx context.Context) context.Context {
	if declineCtx, ok := ctx.(*backend.DeclineContext); ok {
		return declineCtx.Context
	}
	return ctx
}

var callStatePool = sync.Pool{New: func() any { return new(CallState) }}

// NewCallState returns an empty CallState. The caller ends with Release.
func (s *Service) NewCallState() *CallState {
	call := callStatePool.Get().(*CallState)
	call.service = s
	return call
}

// AcquireCallState takes the CallState in ctx if its owner allows that, and otherwise
// returns a new one. The caller ends with Release.
func (s *Service) AcquireCallState(ctx context.Context) *CallState {
	var call *CallState
	if holder, ok := UnwrapContext(ctx).(interface{ loadCallState() *CallState }); ok { // a CallContext, or a type that embeds one
		call = holder.loadCallState()
	}
	if call != nil && call.ownerState.CompareAndSwap(availableToHandlers, usedByHandler) {
		if call.service == s {
			return call
		}
		call.ownerState.Store(availableToHandlers) // it belongs to another gateway on the same bus
	}
	return s.NewCallState()
}

// Init prepares a CallState that is a field of another pooled value. Its owner ends with Flush.
func (call *CallState) Init(s *Service) { call.service = s }

// Release returns a handler's CallState to its owner, or flushes and frees any other.
// No Outbound may be locked.
func (call *CallState) Release() {
	if !call.ownerState.CompareAndSwap(usedByHandler, availableToHandlers) {
		call.Flush()
		call.BeforeWait = nil
		callStatePool.Put(call)
	}
}

// NotifyBeforeBlock tells the host that the call is about to block or run for long.
func (call *CallState) NotifyBeforeBlock() {
	if call.BeforeWait != nil {
		call.BeforeWait()
	}
}

// AddCount adds to a metric that the next Flush reports.
func (call *CallState) AddCount(operation metrics.Operation, status metrics.Status, count int) {
	call.counts[operation][status] += count
	call.hasCounts = true
}

// Flush reports the metrics and then flushes the outboxes, so that a client that has
// received an acknowledgement finds it counted.
func (call *CallState) Flush() {
	if call.hasCounts {
		call.hasCounts = false
		for operation := range call.counts {
			for status, count := range call.counts[operation] {
				if count > 0 {
					call.service.RecordOperation(metrics.Operation(operation), metrics.Status(status), count, 0)
					call.counts[operation][status] = 0
				}
			}
		}
	}
	call.FlushOutboxes()
}

// FlushOutboxes flushes each outbox that was written to since the last flush.
func (call *CallState) FlushOutboxes() {
	for i, conn := range call.pendingFlush {
		conn.outbox.Flush()
		call.pendingFlush[i] = nil
	}
	call.pendingFlush = call.pendingFlush[:0]
}

func (call *CallState) markForFlushLocked(conn *Conn) {
	if len(call.pendingFlush) == 0 {
		call.flushID = call.service.lastFlushID.Add(1)
	}
	if conn.flushID != call.flushID {
		conn.flushID = call.flushID
		call.pendingFlush = append(call.pendingFlush, conn)
	}
}

// Defer schedules task to run after Outbound.ResumeAndUnlock unlocks. A repeat of the last task is ignored.
func (call *CallState) Defer(task DeferredTask) {
	if count := len(call.afterUnlock); count == 0 || call.afterUnlock[count-1] != task {
		call.afterUnlock = append(call.afterUnlock, task)
	}
}

func (call *CallState) runDeferredTasks() {
	for i, task := range call.afterUnlock {
		task.RunUnlocked(call)
		call.afterUnlock[i] = nil
	}
	call.afterUnlock = call.afterUnlock[:0]
}
