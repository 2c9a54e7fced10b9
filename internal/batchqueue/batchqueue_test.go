package batchqueue_test

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"

	"github.com/mqttkube/bridge/internal/batchqueue"
)

func TestConsumerReceivesAllItemsInOrderInBoundedBatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const itemCount, maxItems = 1000, 7
		queue := batchqueue.New[int](maxItems, 1<<20)
		go func() {
			for i := 0; i < itemCount && queue.WaitForCapacity(t.Context()); i++ {
				queue.Push(i, 1)
			}
			queue.Close(io.EOF)
		}()
		var batch []int
		var err error
		next := 0
		for err == nil {
			synctest.Wait()
			batch, err = queue.Take(t.Context(), batch)
			for i, item := range batch {
				if item != next || i >= maxItems {
					t.Fatalf("index %d of a batch is %d, expected %d", i, item, next)
				}
				next++
			}
		}
		if next != itemCount || !errors.Is(err, io.EOF) {
			t.Errorf("received %d items and %v, expected %d and EOF", next, err, itemCount)
		}
	})
}

func TestPushReportsAnIdleConsumer(t *testing.T) {
	queue := batchqueue.New[int](10, 10)
	if !queue.Push(1, 5) || queue.Full() || queue.Push(2, 5) || !queue.Full() {
		t.Error("expected only the first Push to find the consumer idle, and the second to fill the queue")
	}
	batch, _ := queue.TryTake(nil)
	if queue.Push(3, 1) {
		t.Error("the consumer is idle while it processes a batch")
	}
	batch, _ = queue.TryTake(batch)
	batch, _ = queue.TryTake(batch)
	if len(batch) != 0 || !queue.Push(4, 1) {
		t.Error("the consumer is not idle after an empty TryTake")
	}
}
