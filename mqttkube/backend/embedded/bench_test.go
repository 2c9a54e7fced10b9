package embedded_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func newBusWithSubscriptions(b *testing.B, subscriptionCount int) *embedded.Bus {
	bus := newInMemoryBus(b, embedded.Options{})
	for i := range subscriptionCount {
		addSubscription(b, bus, backend.Source{Channel: fmt.Sprintf([]string{"site.%d.temp", "site.%d.*"}[i%2], i)}, ignoreMessages)
	}
	b.ReportAllocs()
	return bus
}

func BenchmarkEvent(b *testing.B) {
	for _, size := range []struct{ channels, subscriptions int }{{1, 1}, {1000, 1000}, {1_000_000, 1}, {1_000_000, 100_000}} {
		b.Run(fmt.Sprintf("channels=%d/subscriptions=%d", size.channels, size.subscriptions), func(b *testing.B) {
			bus, ctx, batch := newBusWithSubscriptions(b, size.subscriptions), b.Context(), make([]backend.Message, 1)
			channels := make([]string, size.channels)
			for i := range channels {
				channels[i] = fmt.Sprintf("site.%d.temp", i)
			}
			for i := 0; b.Loop(); i++ {
				if i == len(channels) {
					i = 0
				}
				batch[0].Channel = channels[i]
				bus.Publish(ctx, topic.Events, batch)
			}
		})
	}
}

func BenchmarkSubscribe(b *testing.B) {
	bus, batch := newBusWithSubscriptions(b, 100_000), makeNumberedMessages("site.0.temp", 0, 1, 0)
	for b.Loop() {
		stop := addSubscription(b, bus, backend.Source{Channel: "site.*.new"}, ignoreMessages)
		publishMessages(b, bus, topic.Events, batch)
		stop()
	}
}

func BenchmarkRequest(b *testing.B) {
	bus := newBusWithSubscriptions(b, 0)
	ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
	defer cancel()
	_, err := bus.Respond(ctx, backend.Source{Pattern: topic.Queries, Channel: "a"},
		func(_ context.Context, _ *backend.Message, reply func(backend.Response)) {
			reply(backend.Response{})
		})
	requireNoError(b, err)
	request := &backend.Message{Channel: "a"}
	for b.Loop() {
		requireNoError(b, bus.Request(ctx, topic.Queries, request, func(backend.Response, error) {}))
	}
}

// BenchmarkSynced is a closed loop: each channel has at most window undelivered
// messages, and one publisher sends all the messages for which it has credit.
func BenchmarkSynced(b *testing.B) {
	for _, pattern := range []topic.Pattern{topic.Store, topic.Queues} {
		for _, load := range []struct{ channels, window int }{{1, 1}, {4, 200}, {1000, 4}} {
			b.Run(fmt.Sprintf("%v/channels=%d/window=%d", pattern, load.channels, load.window), func(b *testing.B) {
				bus := openBus(b, b.TempDir(), embedded.Options{})
				credit := make(chan []backend.Message, load.channels*load.window)
				for i := range load.channels {
					window := makeNumberedMessages(fmt.Sprint("bench.", i), 0, load.window, 64)
					credit <- window
					startDraining(b, bus, pattern, window[0].Channel, func(count int) { credit <- window[:count] })
				}
				b.ReportAllocs()
				b.ResetTimer()
				var batch []backend.Message
				for sent := 0; sent < b.N; sent += len(batch) {
					batch = append(batch[:0], <-credit...)
					for len(credit) > 0 {
						batch = append(batch, <-credit...)
					}
					publishMessages(b, bus, pattern, batch)
				}
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
			})
		}
	}
}
