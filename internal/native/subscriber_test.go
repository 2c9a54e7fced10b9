package native

import (
	"log/slog"
	"math"
	"sync"
	"testing"

	"github.com/mqttkube/bridge/internal/batchqueue"
)

// The bus may still call a handler after its subscription has stopped. Package grpcapi has the end-to-end tests.
func TestDiscardBacklogDuringEnqueueLeavesTotalAtZero(t *testing.T) {
	service := NewService(nil, Options{Logger: slog.New(slog.DiscardHandler), MaxStreams: 1, SubscriberBytes: 1 << 20})
	defer service.Close()
	for range 100 {
		call, err := service.StartCall(t.Context(), nil)
		if err != nil {
			t.Fatal(err)
		}
		subscriber := &Subscriber{call: call, backlog: batchqueue.New[[]byte](math.MaxInt, math.MaxInt)}
		var publishers sync.WaitGroup
		for range 4 {
			publishers.Go(func() {
				for range 100 {
					subscriber.enqueueMessage([]byte("event"))
				}
			})
		}
		subscriber.enqueueMessage([]byte("event"))
		subscriber.discardBacklog()
		publishers.Wait()
		call.Finish()
	}
	if bytes, count := service.backlog.bytes.Load(), service.backlog.subscriberCount.Load(); bytes != 0 || count != 0 {
		t.Errorf("the total backlog has %d bytes and %d subscribers, expected 0 and 0", bytes, count)
	}
}
