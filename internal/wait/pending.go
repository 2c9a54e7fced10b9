package wait

import (
	"context"
	"sync"
)

// maxWatcherKeys bounds a watcher's key list, which includes keys that were already removed.
const maxWatcherKeys = 256

// Pending is a map whose entries expire when their context ends. Consecutive entries
// with the same context share one context.AfterFunc. Callers of its methods hold L.
type Pending[K comparable, V any] struct {
	L sync.Locker
	// Expired, if set, receives each expired value and its context's error. L is not held.
	Expired func(V, error)

	entries     map[K]entry[K, V]
	lastWatcher *watcher[K]
}

type entry[K comparable, V any] struct {
	value   V
	watcher *watcher[K]
}

// watcher is the context.AfterFunc registration of the entries under keys.
type watcher[K comparable] struct {
	done       <-chan struct{}
	stop       func() bool
	keys       []K
	entryCount int
}

// Len returns the number of entries.
func (p *Pending[K, V]) Len() int { return len(p.entries) }

// Add stores value under a key that is not in use.
func (p *Pending[K, V]) Add(ctx context.Context, key K, value V) {
	w := p.lastWatcher
	if w == nil || w.done != ctx.Done() || len(w.keys) == maxWatcherKeys {
		w = p.newWatcher(ctx)
	}
	if p.entries == nil {
		p.entries = map[K]entry[K, V]{}
	}
	w.keys = append(w.keys, key)
	w.entryCount++
	p.entries[key] = entry[K, V]{value: value, watcher: w}
}

func (p *Pending[K, V]) newWatcher(ctx context.Context) *watcher[K] {
	w := &watcher[K]{done: ctx.Done()}
	w.stop = context.AfterFunc(ctx, func() {
		var expired []V
		p.L.Lock()
		for _, key := range w.keys {
			if e := p.entries[key]; e.watcher == w {
				expired = append(expired, p.removeEntry(key, e))
			}
		}
		p.L.Unlock()
		for _, value := range expired {
			if p.Expired != nil {
				p.Expired(value, ctx.Err())
			}
		}
	})
	p.lastWatcher = w
	return w
}

// Take removes and returns the value under key, if there is one.
func (p *Pending[K, V]) Take(key K) (value V, ok bool) {
	if e, ok := p.entries[key]; ok {
		return p.removeEntry(key, e), true
	}
	return value, false
}

// TakeAll removes and returns every value.
func (p *Pending[K, V]) TakeAll() (values []V) {
	for key, e := range p.entries {
		values = append(values, p.removeEntry(key, e))
	}
	return values
}

func (p *Pending[K, V]) removeEntry(key K, e entry[K, V]) V {
	delete(p.entries, key)
	e.watcher.entryCount--
	if e.watcher.entryCount == 0 {
		e.watcher.stop()
		if p.lastWatcher == e.watcher {
			p.lastWatcher = nil
		}
	}
	return e.value
}
