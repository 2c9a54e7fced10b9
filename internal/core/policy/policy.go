// Package policy maps published topics to channels, through a cache, and authorizes
// the use of channels.
package policy

import (
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// A miss in a full cacheSet replaces an entry once in missesPerEviction times, so
	// that a stream of unique topics does not evict the frequent ones.
	missesPerEviction = 64
	// maxCachedTopicBytes bounds the memory of one cache entry.
	maxCachedTopicBytes = 512
)

var (
	// ErrDenied is the error for a use of a channel that is not authorized.
	ErrDenied = reason.New(reason.NotAuthorized, "the policy does not allow this client on this channel")

	errPresenceChannel = reason.New(reason.NotAuthorized, "only the server publishes on the presence channel")
)

// IsBatched reports whether pattern is Events, Store or Queues, whose messages go to Backend.Publish.
func IsBatched(pattern topic.Pattern) bool { return pattern <= topic.Queues }

// IsOnBus reports whether pattern is one of the bus's five, and not a reply or response topic.
func IsOnBus(pattern topic.Pattern) bool { return pattern <= topic.Queries }

// Route is the result of mapping Topic: a pattern and channel, or Err.
type Route struct {
	topic.Route
	Topic string
	Err   error
}

// Policy is the topic mapping and authorization of one gateway.
type Policy struct {
	env  *env.Env
	seed maphash.Seed
	// cache is a lock-free, two-way set-associative cache of fixed size.
	cache []cacheSet
	// Generation starts at 1, and is incremented to invalidate the results of Allows that callers have cached.
	Generation atomic.Uint32
}

type cacheSet struct {
	// hashes let a miss return without loading the routes, which are rarely in the CPU cache.
	hashes [2]atomic.Uint32
	routes [2]atomic.Pointer[Route]
}

// New returns a Policy with a cache of Limits.CachedRoutes entries.
func New(e *env.Env) *Policy {
	p := &Policy{env: e, seed: maphash.MakeSeed(), cache: make([]cacheSet, (e.Limits.CachedRoutes+1)/2)}
	p.Generation.Store(1)
	return p
}

// Allows reports whether client may read, or write, channel. The reply topics,
// which never reach the bus, need no authorization.
func (p *Policy) Allows(client *shim.Identity, pattern topic.Pattern, channel string, write bool) bool {
	return p.env.Authorize == nil || !IsOnBus(pattern) ||
		p.env.Authorize(shim.Access{ClientID: client.ClientID, Pattern: pattern, Channel: channel, Write: write, Identity: client})
}

// MapTopic returns the route of a published topic.
func (p *Policy) MapTopic(topicName []byte) Route {
	sum := maphash.Bytes(p.seed, topicName)
	// The high half of sum selects the set, and the low half identifies the topic within it.
	set, hash := &p.cache[sum>>32*uint64(len(p.cache))>>32], uint32(sum)
	for i := range set.hashes {
		if set.hashes[i].Load() == hash {
			if cached := set.routes[i].Load(); cached != nil && cached.Topic == string(topicName) {
				return *cached
			}
		}
	}
	route := Route{Topic: string(topicName)}
	route.Route, route.Err = p.env.Mapper.Publish(route.Topic)
	if route.Err == nil && route.Pattern == topic.Events && route.Channel == p.env.PresenceChannel {
		route.Err = errPresenceChannel
	}
	slot := rand.N(len(set.routes) * missesPerEviction)
	for i := range set.hashes {
		if set.hashes[i].Load() == 0 {
			slot = i
		}
	}
	// The topic of a response to a $serve request is used only once.
	if slot < len(set.routes) && len(topicName) <= maxCachedTopicBytes && route.Pattern != topic.Answer {
		set.routes[slot].Store(new(route))
		set.hashes[slot].Store(hash)
	}
	return route
}
