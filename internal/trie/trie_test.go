package trie_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/internal/trie"
)

func TestChildrenMatchAMap(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		var children trie.Children[int]
		expected := map[string]*int{}
		for _, segment := range rapid.SliceOf(rapid.SampledFrom([]string{"", "a", "b", "c"})).Draw(t, "segments") {
			if children.Get(segment) != expected[segment] {
				t.Fatalf("Get(%q) differs from the map", segment)
			}
			if expected[segment] == nil {
				expected[segment] = new(int)
				children.Add(segment, expected[segment])
			} else {
				delete(expected, segment)
				children.Remove(segment)
			}
			if count := len(slices.Collect(children.All)); count != len(expected) || children.Empty() != (count == 0) {
				t.Fatalf("%d children with Empty %v, expected %d", count, children.Empty(), len(expected))
			}
		}
	})
}
