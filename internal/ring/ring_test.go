package ring_test

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
)

func TestQueueKeepsOrderWhileItResizes(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		var queue ring.Queue[int]
		pushed, popped := 0, 0
		for _, length := range rapid.SliceOf(rapid.IntRange(0, 3000)).Draw(t, "lengths") {
			for ; queue.Len() < length; pushed++ {
				queue.Push(pushed)
			}
			for ; queue.Len() > length; popped++ {
				if value := queue.Pop(); value != popped {
					t.Fatalf("Pop returned %d, expected %d", value, popped)
				}
			}
			if length > 0 && *queue.At(length - 1) != pushed-1 {
				t.Fatalf("the newest element is %d, expected %d", *queue.At(length - 1), pushed-1)
			}
		}
	})
}
