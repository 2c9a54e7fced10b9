// Package delivery sends messages to clients. It holds each session's outbound state:
// packet ids, the in-flight window, retransmission, the backlog and the memory limits.
//
// Packages events, store, queue and rpc pass it messages for a [Subscriber]. Its
// [Outbound] writes them to the current [Conn], or buffers them. A [CallState]
// collects the side effects of one call into the gateway.
//
// A method whose name ends in Locked needs the lock of the Outbound that its receiver belongs to.
package delivery

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/policy"
)

// evictionRetryDelay is the pause after an eviction that could not free enough memory.
const evictionRetryDelay = 100 * time.Millisecond

// Service is the delivery state that all sessions of a gateway share.
type Service struct {
	*env.Env
	Policy *policy.Policy
	Memory MemoryLimiter

	lastFlushID atomic.Uint64
}

// NewService returns a Service. listOutbounds returns the Outbound of every session.
func NewService(e *env.Env, listOutbounds func() []*Outbound) *Service {
	return &Service{Env: e, Policy: policy.New(e), Memory: MemoryLimiter{limit: int64(e.Limits.TotalBytes), listOutbounds: listOutbounds}}
}

// MemoryLimiter enforces Limits.TotalBytes. A message counts once, however many sessions buffer it.
//
// Above 1/2 of the limit, a store subscriber buffers at most one message, because it can read
// the others again. Above 7/8, the slowest sessions' other messages are dropped until usage is
// at most 3/4. A subscriber that keeps up therefore always has capacity.
type MemoryLimiter struct {
	limit         int64
	used          atomic.Int64
	listOutbounds func() []*Outbound

	evictionMu     sync.Mutex
	nextEvictionAt time.Duration
}

// UsedBytes returns the bytes that are buffered for all sessions.
func (m *MemoryLimiter) UsedBytes() int64 { return m.used.Load() }

// AddBytes counts bytes, or with a negative value releases bytes, that are buffered outside an Outbound.
func (m *MemoryLimiter) AddBytes(bytes int) { m.used.Add(int64(bytes)) }

// HalfUsed reports whether half of the limit is reached.
func (m *MemoryLimiter) HalfUsed() bool { return m.used.Load() >= m.limit/2 }

func (m *MemoryLimiter) needsEviction() bool { return m.used.Load() > m.limit/8*7 }

// EvictIfOverLimit drops the slowest sessions' backlogs if over 7/8 of the limit is
// used. It is called before a message may be buffered, with no Outbound locked.
func (m *MemoryLimiter) EvictIfOverLimit(call *CallState) {
	if m.needsEviction() {
		m.evictBacklogs(call)
	}
}

func (m *MemoryLimiter) evictBacklogs(call *CallState) {
	if !m.evictionMu.TryLock() {
		call.NotifyBeforeBlock()
		m.evictionMu.Lock()
	}
	defer m.evictionMu.Unlock()
	now := call.service.Now()
	if !m.needsEviction() || now < m.nextEvictionAt {
		return
	}
	call.NotifyBeforeBlock() // the rest locks every session
	for _, o := range sortByLag(m.listOutbounds(), now) {
		if m.used.Load() <= m.limit/4*3 {
			return
		}
		o.Lock()
		o.evictLocked(call)
		o.Unlock()
	}
	if m.needsEviction() {
		m.nextEvictionAt = now + evictionRetryDelay
	}
}

// sortByLag returns the outbounds that buffer anything, sorted by heldBytes multiplied by
// the time since lastProgressAt, largest first. The time is capped at a second,
// so that a device that has been offline for an hour with three messages comes last.
func sortByLag(outbounds []*Outbound, now time.Duration) []*Outbound {
	lag := make(map[*Outbound]int64, len(outbounds))
	for _, o := range outbounds {
		o.Lock()
		if o.heldBytes > 0 {
			lag[o] = int64(o.heldBytes) * (1 + min(max(now-o.lastProgressAt, 0), time.Second).Milliseconds())
		}
		o.Unlock()
	}
	outbounds = slices.DeleteFunc(outbounds, func(o *Outbound) bool { return lag[o] == 0 })
	slices.SortFunc(outbounds, func(x, y *Outbound) int { return cmp.Compare(lag[y], lag[x]) })
	return outbounds
}
