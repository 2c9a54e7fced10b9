// Package fanout shares one bus subscription among all local subscribers of the same
// channel filter. The type parameter M is the type of a subscriber.
package fanout

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Registry holds the groups of one pattern, by channel filter.
type Registry[M any] struct {
	// Subscribe creates the bus subscription of a new group.
	Subscribe func(context.Context, *Group[M]) (stop func(), err error)

	mu     sync.Mutex
	groups map[string]*Group[M]
}

// Group is one reference-counted bus subscription, and its local members.
type Group[M any] struct {
	// singleMember is used until a second member joins, so most groups need no slice.
	singleMember atomic.Pointer[M]
	// members is read without a lock. It is appended to in place, and keeps the entries in
	// removedMembers until they are half of it, so a change takes amortized constant time.
	members        atomic.Pointer[[]*M]
	mu             sync.Mutex
	removedMembers map[*M]bool

	// Channel is the channel filter.
	Channel string
	// LastSequence is for package store, and RoundRobinIndex for package rpc.
	LastSequence, RoundRobinIndex atomic.Uint64

	// registry.mu guards the rest. stop is nil until Registry.Subscribe returns; subscribed,
	// which the first waiter creates, is closed then.
	registry   *Registry[M]
	refCount   int
	subscribed chan struct{}
	stop       func()
}

// acquireGroup returns the group of channel, once its bus subscription is live.
func (r *Registry[M]) acquireGroup(ctx context.Context, channel string) (*Group[M], error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for g := r.groups[channel]; g != nil; g = r.groups[channel] {
		if g.stop != nil {
			g.refCount++
			return g, nil
		}
		if g.subscribed == nil {
			g.subscribed = make(chan struct{})
		}
		r.mu.Unlock()
		wait.ForSignal(ctx, g.subscribed)
		r.mu.Lock()
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}

	g := &Group[M]{registry: r, Channel: channel, refCount: 1}
	if r.groups == nil {
		r.groups = map[string]*Group[M]{}
	}
	r.groups[channel] = g
	r.mu.Unlock()
	stop, err := r.Subscribe(ctx, g)
	r.mu.Lock()
	if g.subscribed != nil {
		close(g.subscribed)
	}
	if err != nil {
		delete(r.groups, channel)
		return nil, err
	}
	g.stop = stop
	return g, nil
}

func (r *Registry[M]) releaseGroup(g *Group[M]) {
	r.mu.Lock()
	g.refCount--
	unused := g.refCount == 0
	if unused {
		delete(r.groups, g.Channel)
	}
	r.mu.Unlock()
	if unused {
		g.stop()
	}
}

// MatchingGroups returns the groups whose filter matches channel. It scans all groups.
func (r *Registry[M]) MatchingGroups(channel string) (groups []*Group[M]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for filter, g := range r.groups {
		if topic.MatchChannel(filter, channel) {
			groups = append(groups, g)
		}
	}
	return groups
}

// Members returns the members, which may include some that have left. The result
// may alias buffer, which avoids an allocation for a single member.
func (g *Group[M]) Members(buffer *[1]*M) []*M {
	buffer[0] = g.singleMember.Load()
	if buffer[0] != nil {
		return buffer[:]
	}
	if members := g.members.Load(); members != nil {
		return *members
	}
	return nil
}

func (g *Group[M]) addMember(member *M) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.removedMembers[member] {
		delete(g.removedMembers, member)
	} else if g.members.Load() != nil || !g.singleMember.CompareAndSwap(nil, member) {
		g.members.Store(new(append(g.Members(new([1]*M)), member)))
		g.singleMember.Store(nil)
	}
}

func (g *Group[M]) removeMember(member *M) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.singleMember.CompareAndSwap(member, nil) {
		return
	}
	if g.removedMembers == nil {
		g.removedMembers = map[*M]bool{}
	}
	g.removedMembers[member] = true
	if members := *g.members.Load(); 2*len(g.removedMembers) >= len(members) {
		g.members.Store(new(slices.DeleteFunc(slices.Clone(members), func(m *M) bool { return g.removedMembers[m] })))
		g.removedMembers = nil
	}
}

// Membership is one subscriber's reference to the groups of its topic filter. The
// caller serializes the calls of its methods.
type Membership[M any] struct {
	// Groups holds the groups of the filter's Channel and Parent. The filter "a/#" needs
	// both, because in MQTT it also matches "a", and the channel filter "a.>" does not.
	Groups [2]*Group[M]
	// Member is nil until Join.
	Member *M
}

// Open acquires the groups of filter from registry. It may wait for the bus.
func (m *Membership[M]) Open(ctx context.Context, registry *Registry[M], filter *topic.Filter) (err error) {
	m.Groups[0], err = registry.acquireGroup(ctx, filter.Channel)
	if err == nil && filter.Parent != "" {
		m.Groups[1], err = registry.acquireGroup(ctx, filter.Parent)
	}
	if err != nil {
		m.Close()
	}
	return err
}

// Join adds member to the groups that Open acquired.
func (m *Membership[M]) Join(member *M) {
	m.Member = member
	for _, g := range m.Groups {
		if g != nil {
			g.addMember(member)
		}
	}
}

// Close undoes Join and Open, if they were called.
func (m *Membership[M]) Close() {
	for _, g := range m.Groups {
		if g == nil {
			continue
		}
		if m.Member != nil {
			g.removeMember(m.Member)
		}
		g.registry.releaseGroup(g)
	}
	*m = Membership[M]{}
}
