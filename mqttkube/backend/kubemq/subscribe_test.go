package kubemq_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestStoreRecoversADroppedLastEvent(t *testing.T) {
	t.Parallel()
	fake := newFakeServer(t)
	fake.dropSequence.Store(30)
	address, _ := fake.start(t)
	bus := dialBackend(t, address, kubemq.Options{})
	payloads := subscribePayloads(t, bus, backend.Source{Pattern: topic.Store, Channel: "a"})
	publishBatch(t, bus, topic.Store, makeBatch("a", 1, 30))
	expectPayloads(t, payloads, 1, 30)
	requireEqual(t, "dropSequence, which the drop resets", 0, fake.dropSequence.Load())
}

func TestStoreStartPositionsSurviveAnOutage(t *testing.T) {
	runOnEachServer(t, func(t *testing.T, address string) {
		p := newProxy(t, address)
		emptyChannel, nonEmptyChannel := newChannelName(), newChannelName()
		bus, otherBus := dialBackend(t, p.address, kubemq.Options{}), dialBackend(t, address, kubemq.Options{})
		subscribeFrom := func(b backend.Backend, channel string, from backend.From, sequence uint64) <-chan string {
			start := backend.Start{From: from, Sequence: sequence}
			return subscribePayloads(t, b, backend.Source{Pattern: topic.Store, Channel: channel, Start: start})
		}
		publishBatch(t, otherBus, topic.Store, makeBatch(nonEmptyChannel, 1, 3))
		expectPayloads(t, subscribeFrom(otherBus, nonEmptyChannel, backend.FromFirst, 0), 1, 3)
		subscriptions := []struct {
			payloads                    <-chan string
			expectedFirst, expectedLast int
		}{
			{subscribeFrom(bus, emptyChannel, backend.FromLast, 0), 1, 3},
			{subscribeFrom(bus, emptyChannel, backend.FromSequence, 100), 1, 3},
			{subscribeFrom(bus, nonEmptyChannel, backend.FromSequence, 100), 4, 6},
			{subscribeFrom(bus, nonEmptyChannel, backend.FromSequence, 4), 4, 6},
			{subscribeFrom(bus, nonEmptyChannel, backend.FromSequence, 2), 2, 6},
			{subscribeFrom(bus, nonEmptyChannel, backend.FromLast, 0), 3, 6},
		}
		p.setMode(modeRefuse)
		publishBatch(t, otherBus, topic.Store, append(makeBatch(emptyChannel, 1, 3), makeBatch(nonEmptyChannel, 4, 6)...))
		p.setMode(modeForward)
		for _, s := range subscriptions {
			expectPayloads(t, s.payloads, s.expectedFirst, s.expectedLast)
		}
	})
}

func TestStoreWithClockSkew(t *testing.T) {
	t.Parallel()
	for _, skew := range []time.Duration{-time.Hour, time.Hour} {
		fake := newFakeServer(t)
		fake.clockSkew = skew
		address, _ := fake.start(t)
		bus := dialBackend(t, address, kubemq.Options{})
		publishBatch(t, bus, topic.Store, makeBatch("a", 1, 1))
		time.Sleep(1500 * time.Millisecond) // one ping gives the server's time only to within a second
		payloads := subscribePayloads(t, bus, backend.Source{Pattern: topic.Store, Channel: "a"})
		publishBatch(t, bus, topic.Store, makeBatch("a", 2, 3))
		expectPayloads(t, payloads, 2, 3)
	}
}

// A real server drops events for a reader that stalls for two seconds with its buffers full.
func TestStoreRecoversFromAStalledHandler(t *testing.T) {
	address := requireRealServer(t)
	t.Parallel()
	bus := dialBackend(t, address, kubemq.Options{})
	channel := newChannelName()
	payloads := subscribePayloads(t, bus, backend.Source{Pattern: topic.Store, Channel: channel})
	batch := makeBatch(channel, 1, 1000)
	for i := range batch {
		batch[i].Properties = batch[i].Properties.AppendUser("padding", strings.Repeat("p", 4000))
	}
	publishBatch(t, bus, topic.Store, batch)
	time.Sleep(5 * time.Second)
	expectPayloads(t, payloads, 1, 1000)
}

// This test is not parallel, because it measures the process's goroutines and memory.
func TestManySubscriptions(t *testing.T) {
	for name, getAddress := range (addressProviders{"grpcapi": startGRPCAPI, "real": requireRealServer}) {
		t.Run(name+"/events", func(t *testing.T) { checkManySubscriptions(t, getAddress(t), topic.Events, 10_000) })
		// KubeMQ keeps three files open for each store channel.
		t.Run(name+"/store", func(t *testing.T) { checkManySubscriptions(t, getAddress(t), topic.Store, 1000) })
	}
}

func checkManySubscriptions(t *testing.T, address string, pattern topic.Pattern, subscriptionCount int) {
	p := newProxy(t, address)
	channelPrefix := newChannelName()
	bus := dialBackend(t, p.address, kubemq.Options{Timeout: callTimeout, Logger: slog.New(slog.DiscardHandler)})
	initialGoroutines, initialMemory := runtime.NumGoroutine(), measureMemory()
	startTime := time.Now()
	stops := make([]func(), subscriptionCount)
	received := make([]atomic.Bool, subscriptionCount)
	batch := make([]backend.Message, subscriptionCount)
	var receivedCount atomic.Int64
	var group errgroup.Group
	group.SetLimit(1000)
	for i := range subscriptionCount {
		batch[i] = backend.Message{Channel: fmt.Sprint(channelPrefix, ".", i), Payload: []byte("x")}
		group.Go(func() (err error) {
			stops[i], err = bus.Subscribe(t.Context(), backend.Source{Pattern: pattern, Channel: batch[i].Channel},
				func(context.Context, []backend.Message) {
					if !received[i].Swap(true) {
						receivedCount.Add(1)
					}
				})
			return err
		})
	}
	requireNoError(t, group.Wait())
	t.Logf("%d subscriptions took %v, and %d bytes each in this process",
		subscriptionCount, time.Since(startTime), (measureMemory()-initialMemory)/subscriptionCount)
	publishBatch(t, bus, pattern, batch)
	testkit.WaitUntil(t, "every subscription has received its message", func() bool {
		return receivedCount.Load() == int64(subscriptionCount)
	})

	p.setMode(modeRefuse)
	waitForReadiness(t, bus, false)
	for i := range received {
		received[i].Store(false)
	}
	receivedCount.Store(0)
	p.setMode(modeForward)
	startTime = time.Now()
	waitForReadiness(t, bus, true)
	isFirstAttempt := true
	testkit.WaitUntil(t, "every subscription has recovered", func() bool {
		var missing []backend.Message
		for i := subscriptionCount - 1; i >= 0; i-- {
			if !received[i].Load() {
				missing = append(missing, batch[i])
			}
		}
		if pattern == topic.Events || isFirstAttempt {
			publishBatch(t, bus, pattern, missing)
		}
		isFirstAttempt = false
		time.Sleep(time.Duration(len(missing)) * 50 * time.Microsecond)
		return len(missing) == 0
	})
	t.Logf("the subscriptions recovered in %v", time.Since(startTime))
	requireEqual(t, "connections", 1, p.connectionCount())

	for _, stop := range stops {
		stop()
	}
	testkit.WaitUntil(t, "the goroutines have ended", func() bool { return runtime.NumGoroutine() < initialGoroutines+20 })
}

func measureMemory() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}
