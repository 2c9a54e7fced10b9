package router

import (
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// MaxChannels is the capacity of a Search.
	MaxChannels    = 32
	cacheSlotCount = 1 << 14
	// maxCachedSubscribers bounds a cache entry. Matching more subscribers costs little relative to calling them.
	maxCachedSubscribers = 64
	// A miss evicts the entry of another channel with probability 1/evictionInterval, so that
	// traffic on more channels than the cache holds does not allocate an entry for each message.
	evictionInterval = 64
)

var cacheSeed = maphash.MakeSeed()

type cacheSlot[H any] struct {
	hash  atomic.Uint64 // a hint that lets a miss avoid loading entry; 0 if the slot is empty
	entry atomic.Pointer[Matches[H]]
}

// Matches is the subscribers of a channel. Callers must not modify it.
type Matches[H any] struct {
	channel   string // in a cache entry only, as is version
	version   uint64
	Ungrouped []*Subscriber[H]
	Groups    []Group[H]
	grouped   []*Subscriber[H] // backs Groups
}

// Search matches several channels together. It descends the trie one level at a time
// for all of them, so that their CPU cache misses in a large trie overlap.
type Search[H any] struct {
	router               *Router[H]
	count                int
	lookups              [MaxChannels]Lookup[H]
	cursors, nextCursors []cursor[H]
}

// Lookup is the result for one channel of a Search.
type Lookup[H any] struct {
	// Either Matches is set, or Err tells why the channel is invalid.
	Matches *Matches[H]
	Err     error

	channel      string
	hash         uint64
	slotIsUsable bool       // the cache slot is empty or has this hash, so a write evicts no other channel
	uncached     Matches[H] // backs Matches after a cache miss
}

// cursor is a node that a channel has reached, with the segments that remain to be matched.
type cursor[H any] struct {
	node      *node[H]
	remaining string
	matches   *Matches[H]
}

// NewSearch returns an empty Search from a pool. The caller calls Release.
func (r *Router[H]) NewSearch() *Search[H] {
	if s, ok := r.searches.Get().(*Search[H]); ok {
		return s
	}
	return &Search[H]{router: r}
}

// Release returns s to its pool.
func (s *Search[H]) Release() {
	s.count = 0
	s.router.searches.Put(s)
}

// Add adds a channel, and returns the number of channels, which must not exceed MaxChannels.
func (s *Search[H]) Add(channel string) int {
	lookup := &s.lookups[s.count]
	lookup.channel = channel
	lookup.hash = maphash.String(cacheSeed, channel)
	s.count++
	return s.count
}

// Run validates the channels for pattern, matches them and empties s. It returns one
// Lookup for each channel, in the order of Add. They are valid until the next call on s.
func (s *Search[H]) Run(pattern topic.Pattern) []Lookup[H] {
	r, lookups := s.router, s.lookups[:s.count]
	s.count = 0
	// The slots are loaded in a separate loop, so that those CPU cache misses overlap too.
	for i := range lookups {
		lookup := &lookups[i]
		slot := &r.cache[lookup.hash%cacheSlotCount]
		hash := slot.hash.Load()
		lookup.slotIsUsable = hash == 0 || hash == lookup.hash
		lookup.Matches, lookup.Err = nil, nil
		if hash == lookup.hash {
			lookup.Matches = slot.entry.Load()
		}
	}
	version := r.version.Load()
	for i := range lookups {
		lookup := &lookups[i]
		if cached := lookup.Matches; cached != nil && cached.version == version && cached.channel == lookup.channel {
			continue
		}
		lookup.Matches = nil
		lookup.Err = topic.CheckChannel(pattern, lookup.channel)
		if lookup.Err == nil {
			m := &lookup.uncached
			m.Ungrouped, m.Groups, m.grouped = m.Ungrouped[:0], m.Groups[:0], m.grouped[:0]
			lookup.Matches = m
			s.cursors = append(s.cursors, cursor[H]{node: &r.root, remaining: lookup.channel, matches: m})
		}
	}
	if len(s.cursors) == 0 {
		return lookups
	}
	version = s.traverseTrie()
	for i := range lookups {
		if lookup := &lookups[i]; lookup.Matches == &lookup.uncached {
			lookup.uncached.buildGroups()
			r.updateCache(lookup, version)
		}
	}
	return lookups
}

// traverseTrie advances all cursors to their ends, and returns the version of the trie.
func (s *Search[H]) traverseTrie() uint64 {
	s.router.mu.RLock()
	defer s.router.mu.RUnlock()
	for len(s.cursors) > 0 {
		next := s.nextCursors[:0]
		for _, c := range s.cursors {
			if c.remaining == "" {
				c.matches.addSubscribers(c.node)
				continue
			}
			if c.node.anySuffix != nil {
				c.matches.addSubscribers(c.node.anySuffix)
			}
			end := 0
			for end < len(c.remaining) && c.remaining[end] != '.' {
				end++
			}
			remaining := c.remaining[min(end+1, len(c.remaining)):]
			if child := c.node.children.Get(c.remaining[:end]); child != nil {
				next = append(next, cursor[H]{node: child, remaining: remaining, matches: c.matches})
			}
			if child := c.node.anySegment; child != nil {
				next = append(next, cursor[H]{node: child, remaining: remaining, matches: c.matches})
			}
		}
		s.cursors, s.nextCursors = next, s.cursors
	}
	return s.router.version.Load()
}

// updateCache stores a copy of lookup.uncached, subject to maxCachedSubscribers and evictionInterval.
func (r *Router[H]) updateCache(lookup *Lookup[H], version uint64) {
	m := &lookup.uncached
	if len(m.Ungrouped)+len(m.grouped) > maxCachedSubscribers || !lookup.slotIsUsable && rand.N(evictionInterval) != 0 {
		return
	}
	entry := &Matches[H]{
		channel: strings.Clone(lookup.channel), version: version,
		Ungrouped: slices.Clone(m.Ungrouped), grouped: slices.Clone(m.grouped),
	}
	entry.buildGroups()
	slot := &r.cache[lookup.hash%cacheSlotCount]
	slot.entry.Store(entry)
	slot.hash.Store(lookup.hash)
}

func (m *Matches[H]) addSubscribers(n *node[H]) {
	for _, s := range n.subscribers {
		if s.group == "" {
			m.Ungrouped = append(m.Ungrouped, s)
		} else {
			m.grouped = append(m.grouped, s)
		}
	}
}

func (m *Matches[H]) buildGroups() {
	if len(m.grouped) == 0 {
		return
	}
	slices.SortStableFunc(m.grouped, func(a, b *Subscriber[H]) int { return strings.Compare(a.group, b.group) })
	start := 0
	for i, s := range m.grouped {
		if i+1 == len(m.grouped) || m.grouped[i+1].group != s.group {
			m.Groups = append(m.Groups, m.grouped[start:i+1])
			start = i + 1
		}
	}
}
