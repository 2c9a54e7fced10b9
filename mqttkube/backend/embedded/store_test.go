package embedded_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestStoreAgeDeletesMessagesAndPreservesSequences(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory, options := t.TempDir(), embedded.Options{StoreAge: time.Minute}
		bus := openBus(t, directory, options)
		var batch []backend.Message
		for i := range 3000 { // more chunks than one commit deletes
			batch = append(batch, makeNumberedMessages(fmt.Sprint("c", i), 1, 1, 0)...)
		}
		publishMessages(t, bus, topic.Store, append(batch, makeNumberedMessages("log", 1, 3, 0)...))
		time.Sleep(40 * time.Second)
		publishMessages(t, bus, topic.Store, makeNumberedMessages("log", 4, 2, 0))
		requireEqual(t, "messages before expiry", len(replayStore(t, bus, "log", 5)), 5)
		time.Sleep(21*time.Second + time.Millisecond)
		requireEqual(t, "oldest remaining sequence", replayStore(t, bus, "log", 5)[0].Sequence, 4)

		time.Sleep(time.Minute)
		requireNoError(t, bus.Close())
		bus = openBus(t, directory, options)
		publishMessages(t, bus, topic.Store, makeNumberedMessages("log", 6, 1, 0))
		requireEqual(t, "messages after all earlier ones expired", len(replayStore(t, bus, "log", 6)), 1)
	})
}

func TestLargeChannelDoesNotEvictSmallChannel(t *testing.T) {
	const limit = 256 << 10
	bus := newInMemoryBus(t, embedded.Options{StoreBytes: limit})
	publishMessages(t, bus, topic.Store, makeNumberedMessages("small", 1, 20, 1000))
	for i := range 100 {
		batch := append(makeNumberedMessages("large", 1+20*i, 20, 1000), makeNumberedMessages("other", 1+40*i, 40, 1000)...)
		publishMessages(t, bus, topic.Store, batch)
	}
	requireEqual(t, "messages in the small channel", len(replayStore(t, bus, "small", 20)), 20)
	largeCount, otherCount := len(replayStore(t, bus, "large", 2000)), len(replayStore(t, bus, "other", 4000))
	totalBytes := (20 + largeCount + otherCount) * 1000
	if totalBytes > limit || totalBytes < limit*8/10 || min(largeCount, otherCount) < 80 {
		t.Errorf("the large channels have %d and %d messages", largeCount, otherCount)
	}
}

// Each channel keeps a contiguous suffix of its messages, the total is within the limit, and Open accepts the file.
func TestRetentionByBytes(t *testing.T) {
	const limit = 200 << 10
	directory := t.TempDir()
	rapidtest.Check(t, func(t *rapid.T) {
		bus, lastSequences := newInMemoryBus(t, embedded.Options{StoreBytes: limit}), map[string]int{}
		for range rapid.IntRange(1, 40).Draw(t, "commits") {
			channel, count := rapid.SampledFrom([]string{"a", "a.b", "ab"}).Draw(t, "channel"), rapid.IntRange(1, 30).Draw(t, "count")
			size := rapid.SampledFrom([]int{0, 700, 5000}).Draw(t, "size")
			publishMessages(t, bus, topic.Store, makeNumberedMessages(channel, lastSequences[channel]+1, count, size))
			lastSequences[channel] += count
		}
		totalBytes := 0
		for channel, last := range lastSequences {
			remaining := replayStore(t, bus, channel, uint64(last))
			for i, m := range remaining {
				expected := uint64(last - len(remaining) + i + 1)
				requireEqual(t, "sequence", m.Sequence, expected)
				requireEqual(t, "payload", parsePayloadNumber(t, &m), expected)
				totalBytes += len(m.Payload)
			}
		}
		requireEqual(t, "within the limit", totalBytes <= limit, true)
		writeDataFile(t, directory, backUpBus(t, bus))
		requireNoError(t, openBus(t, directory, embedded.Options{}).Close())
	})
}

func measureHeap() int {
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func checkHeapGrowth(t *testing.T, phase string, baseline int) {
	t.Helper()
	if growth := measureHeap() - baseline; growth > 4<<20 {
		t.Errorf("%s, the heap has grown by %d bytes", phase, growth)
	}
}

func TestBacklogAndReplayStayOffTheHeap(t *testing.T) {
	const count = 300_000
	directory, baseline := t.TempDir(), measureHeap()
	bus := openBus(t, directory, embedded.Options{})
	for range count / 10_000 {
		publishMessages(t, bus, topic.Queues, makeNumberedMessages("a", 0, 10_000, 64))
		publishMessages(t, bus, topic.Store, makeNumberedMessages("a", 0, 10_000, 64))
	}
	checkHeapGrowth(t, "with a backlog", baseline)
	requireNoError(t, bus.Close())
	bus = openBus(t, directory, embedded.Options{})
	checkHeapGrowth(t, "after a restart", baseline)

	done, next := make(chan struct{}), uint64(1)
	addSubscription(t, bus, backend.Source{Pattern: topic.Store, Channel: "a", Start: backend.Start{From: backend.FromFirst}},
		func(_ context.Context, messages []backend.Message) {
			if messages[0].Sequence != next {
				t.Errorf("got sequence %d, expected %d", messages[0].Sequence, next)
			}
			next += uint64(len(messages))
			if next > count {
				checkHeapGrowth(t, "at the end of a replay", baseline)
				close(done)
			}
		})
	<-done

	// This frees so many pages that commits omit the free list, so the backup is like the file after a crash.
	consumer := newConsumer(t, bus, "a")
	for range count/1000 - 1 {
		ackJobs(t, consumer, receiveJobs(t, consumer, 1000))
	}
	requireNoError(t, bus.Sync())
	ackJobs(t, consumer, receiveJobs(t, consumer, 1))
	crashDirectory := t.TempDir()
	writeDataFile(t, crashDirectory, backUpBus(t, bus))
	requireEqual(t, "messages after a crash", getQueueStats(t, openBus(t, crashDirectory, embedded.Options{}), "a").Jobs, 999)
}

func TestIdleChannelsUseNoMemory(t *testing.T) {
	bus, baseline := newInMemoryBus(t, embedded.Options{}), measureHeap()
	for site := range 40 {
		var batch []backend.Message
		var cleanups []func()
		for i := range 1000 {
			channel := fmt.Sprintf("site.%d.device.%d", site, i)
			consumer := newConsumer(t, bus, channel)
			cleanups = append(cleanups, func() { requireNoError(t, consumer.Close()) },
				addSubscription(t, bus, backend.Source{Channel: channel + ".*"}, ignoreMessages))
			batch = append(batch, backend.Message{Channel: channel})
		}
		publishMessages(t, bus, topic.Queues, batch)
		for _, cleanUp := range cleanups {
			cleanUp()
		}
	}
	checkHeapGrowth(t, "after many channels", baseline)
	republished := makeNumberedMessages("site.0.device.0", 0, 1, 0)
	publishMessages(t, bus, topic.Queues, republished)
	requireEqual(t, "sequence", republished[0].Sequence, 2)
}
