// Package router matches channels to the subscribers of channel filters.
package router

import (
	"iter"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/trie"
)

// Router is a trie of channel filters with a lock-free cache of matches. H is the type of
// the subscribers' handlers. The zero value is empty, and is safe for concurrent use.
type Router[H any] struct {
	// version counts the changes to the trie. Each change invalidates the whole cache.
	version  atomic.Uint64
	cache    [cacheSlotCount]cacheSlot[H]
	searches sync.Pool

	mu   sync.RWMutex
	root node[H]
}

type node[H any] struct {
	parent                *node[H]
	segment               string
	children              trie.Children[node[H]] // without the wildcards
	anySegment, anySuffix *node[H]               // the children for * and >
	subscribers           []*Subscriber[H]
	// inlineSubscriber backs subscribers while it has one element, which avoids a CPU cache miss.
	inlineSubscriber [1]*Subscriber[H]
}

// Subscriber is a handler that was added to a Router.
type Subscriber[H any] struct {
	activeHandler   atomic.Pointer[H] // &handler, or nil after removal
	handler         H
	group           string
	roundRobinIndex atomic.Uint32 // of the groups in which this is the first member
	index           int           // in node.subscribers
}

// Handler returns the handler of s, or nil if s has been removed.
func (s *Subscriber[H]) Handler() *H { return s.activeHandler.Load() }

// Group is the subscribers that match a channel and have the same group name.
type Group[H any] []*Subscriber[H]

// Handlers yields the handler of each member that has not been removed. Each
// iteration starts at the next member in round-robin order.
func (g Group[H]) Handlers() iter.Seq[H] {
	return func(yield func(H) bool) {
		start := uint(g[0].roundRobinIndex.Add(1))
		for i := range uint(len(g)) {
			if handler := g[(start+i)%uint(len(g))].Handler(); handler != nil && !yield(*handler) {
				return
			}
		}
	}
}

// Add subscribes handler to a valid channel filter, in group unless that is empty.
// remove may be called more than once.
func (r *Router[H]) Add(filter, group string, handler H) (remove func()) {
	s := &Subscriber[H]{group: group, handler: handler}
	s.activeHandler.Store(&s.handler)

	r.mu.Lock()
	defer r.mu.Unlock()
	n := &r.root
	for segment := range strings.SplitSeq(filter, ".") {
		child := n.getChild(segment)
		if child == nil {
			child = &node[H]{parent: n, segment: segment}
			n.setChild(segment, child)
		}
		n = child
	}
	s.index = len(n.subscribers)
	if s.index == 0 {
		n.subscribers = n.inlineSubscriber[:0]
	}
	n.subscribers = append(n.subscribers, s)
	if cap(n.subscribers) > 1 {
		n.inlineSubscriber[0] = nil
	}
	r.version.Add(1)
	return func() { r.removeSubscriber(n, s) }
}

func (r *Router[H]) removeSubscriber(n *node[H], s *Subscriber[H]) {
	if s.activeHandler.Swap(nil) == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	last := len(n.subscribers) - 1
	n.subscribers[last].index = s.index
	n.subscribers[s.index] = n.subscribers[last]
	n.subscribers = slices.Delete(n.subscribers, last, last+1)
	for ; n.parent != nil && len(n.subscribers) == 0 && n.isLeaf(); n = n.parent {
		n.parent.setChild(n.segment, nil)
	}
	r.version.Add(1)
}

func (n *node[H]) isLeaf() bool {
	return n.children.Empty() && n.anySegment == nil && n.anySuffix == nil
}

func (n *node[H]) getChild(segment string) *node[H] {
	switch segment {
	case "*":
		return n.anySegment
	case ">":
		return n.anySuffix
	}
	return n.children.Get(segment)
}

// setChild adds the child for segment, or removes it if child is nil.
func (n *node[H]) setChild(segment string, child *node[H]) {
	switch {
	case segment == "*":
		n.anySegment = child
	case segment == ">":
		n.anySuffix = child
	case child == nil:
		n.children.Remove(segment)
	default:
		n.children.Add(segment, child)
	}
}
