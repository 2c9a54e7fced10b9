package retain

import (
	"container/list"
	"strings"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/trie"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// table holds the retained messages in a trie of channel segments, so that a filter
// visits only the nodes that it matches. The zero value is empty.
type table struct {
	root node
	// byAge lists each *entry in the order of lastWritten.
	byAge list.List
	bytes int
}

type node struct {
	children trie.Children[node]
	entry    *entry
}

// entry is one retained message. Its Origin is the sequence of the recordSet that created it.
type entry struct {
	delivery.RetainedMessage
	// lastWritten is the position of the newest record that holds the message.
	lastWritten logPosition
	ageElement  *list.Element
}

type logPosition struct {
	sequence uint64
	// offset counts the bytes that this gateway has read from the log.
	offset int64
	time   time.Time
}

// retainedSize returns what m counts against Limits.RetainedBytes. Each segment of its channel may need a node.
func retainedSize(m *backend.Message) int {
	const nodeBytes = 48
	return m.Size() + nodeBytes*(strings.Count(m.Channel, ".")+1)
}

// findEntry returns the entry of channel, or nil.
func (t *table) findEntry(channel string) *entry {
	n := &t.root
	for segment := range strings.SplitSeq(channel, ".") {
		n = n.children.Get(segment)
		if n == nil {
			return nil
		}
	}
	return n.entry
}

// oldestEntry returns the entry that was written longest ago, or nil.
func (t *table) oldestEntry() *entry {
	if element := t.byAge.Front(); element != nil {
		return element.Value.(*entry)
	}
	return nil
}

// entriesByAge iterates over the entries, oldest first. The current one may be removed.
func (t *table) entriesByAge(yield func(*entry) bool) {
	for element := t.byAge.Front(); element != nil; {
		current := element.Value.(*entry)
		element = element.Next()
		if !yield(current) {
			return
		}
	}
}

// putMessage stores a copy of m, and returns the message that it replaces.
func (t *table) putMessage(m *backend.Message, origin uint64, position logPosition) (replaced retainedVersion) {
	n := &t.root
	for segment := range strings.SplitSeq(m.Channel, ".") {
		child := n.children.Get(segment)
		if child == nil {
			child = new(node)
			n.children.Add(segment, child)
		}
		n = child
	}
	e := &entry{lastWritten: position}
	e.Origin = origin
	shared := &delivery.SharedMessage{Message: m.Clone(), Bytes: retainedSize(m)}
	e.Message.Store(shared)
	t.bytes += shared.Bytes
	if n.entry == nil {
		e.ageElement = t.byAge.PushBack(e)
	} else {
		replaced = t.invalidateEntry(n.entry)
		e.ageElement = n.entry.ageElement
		e.ageElement.Value = e
		t.byAge.MoveToBack(e.ageElement)
	}
	n.entry = e
	return replaced
}

// retainedVersion is a retained message and its origin. If the channel has none, message is nil, and
// origin is that of the clear in Store.pendingClears, or zero.
type retainedVersion struct {
	message *delivery.SharedMessage
	origin  uint64
}

// invalidateEntry makes the new subscriptions that have yet to receive e skip it.
func (t *table) invalidateEntry(e *entry) retainedVersion {
	message := e.Message.Swap(nil)
	t.bytes -= message.Bytes
	return retainedVersion{message: message, origin: e.Origin}
}

// removeMessage removes and returns the message of channel, if there is one.
func (t *table) removeMessage(channel string) retainedVersion { return t.removeUnder(&t.root, channel) }

func (t *table) removeUnder(parent *node, path string) (removed retainedVersion) {
	segment, rest, hasRest := strings.Cut(path, ".")
	n := parent.children.Get(segment)
	switch {
	case n == nil:
		return removed
	case hasRest:
		removed = t.removeUnder(n, rest)
	case n.entry != nil:
		removed = t.invalidateEntry(n.entry)
		t.byAge.Remove(n.entry.ageElement)
		n.entry = nil
	}
	if n.entry == nil && n.children.Empty() {
		parent.children.Remove(segment)
	}
	return removed
}

func (t *table) removeExpired() {
	for e := range t.entriesByAge {
		if m := e.Message.Load(); m.Expired() {
			t.removeMessage(m.Channel)
		}
	}
}

// appendMatches appends the messages below n whose remaining segments match filter.
func (n *node) appendMatches(matches []*delivery.RetainedMessage, filter string) []*delivery.RetainedMessage {
	segment, rest, hasRest := strings.Cut(filter, ".")
	if segment == ">" {
		rest = segment
	}
	visitChild := func(child *node) bool {
		if !hasRest && child.entry != nil {
			matches = append(matches, &child.entry.RetainedMessage)
		}
		if rest != "" {
			matches = child.appendMatches(matches, rest)
		}
		return true
	}
	if segment == "*" || segment == ">" {
		n.children.All(visitChild)
	} else if child := n.children.Get(segment); child != nil {
		visitChild(child)
	}
	return matches
}
