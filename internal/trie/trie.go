// Package trie has the child set of a node in a trie of channel segments.
package trie

// Children maps segments to child nodes of type N. Most nodes have one child, which
// is stored without a map. The zero value is empty.
type Children[N any] struct {
	// Either single is set, or multiple has at least two entries, or the set is empty.
	segment  string
	single   *N
	multiple map[string]*N
}

// Get returns the child for segment, or nil.
func (c *Children[N]) Get(segment string) *N {
	if c.single != nil && c.segment == segment {
		return c.single
	}
	return c.multiple[segment]
}

// Add adds a child for a segment that has none.
func (c *Children[N]) Add(segment string, child *N) {
	switch {
	case c.multiple != nil:
		c.multiple[segment] = child
	case c.single == nil:
		c.segment, c.single = segment, child
	default:
		*c = Children[N]{multiple: map[string]*N{c.segment: c.single, segment: child}}
	}
}

// Remove removes the child of a segment that has one.
func (c *Children[N]) Remove(segment string) {
	c.segment, c.single = "", nil
	delete(c.multiple, segment)
	if len(c.multiple) == 1 {
		for lastSegment, last := range c.multiple {
			*c = Children[N]{segment: lastSegment, single: last}
		}
	}
}

// Empty reports whether there is no child.
func (c *Children[N]) Empty() bool { return c.single == nil && c.multiple == nil }

// All iterates over the children in no particular order.
func (c *Children[N]) All(yield func(*N) bool) {
	if c.single != nil {
		yield(c.single)
	}
	for _, child := range c.multiple {
		if !yield(child) {
			return
		}
	}
}
