package embedded_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// queueModel models a queue as a sorted list of sequences, and applies each operation to a bus too.
type queueModel struct {
	directory string
	bus       *embedded.Bus
	consumer  backend.Consumer
	last      int
	available []uint64
	leased    []backend.Job
}

func (m *queueModel) startBus(t *rapid.T) {
	m.bus = openBus(t, m.directory, embedded.Options{})
	m.consumer = newConsumer(t, m.bus, "q")
}

func (m *queueModel) requeueJobs(jobs []backend.Job) {
	for _, job := range jobs {
		m.available = append(m.available, job.Sequence)
	}
	slices.Sort(m.available)
}

func (m *queueModel) publishBatch(t *rapid.T) {
	count, size := rapid.IntRange(1, 12).Draw(t, "count"), rapid.SampledFrom([]int{0, 1000, 9000}).Draw(t, "size")
	batch := makeNumberedMessages("q", m.last+1, count, size)
	for i := range batch {
		m.last++
		if rapid.IntRange(0, 3).Draw(t, "expired") == 3 {
			batch[i].Expires = time.Unix(1, 0)
		} else {
			m.available = append(m.available, uint64(m.last))
		}
	}
	publishMessages(t, m.bus, topic.Queues, batch)
}

func (m *queueModel) receiveBatch(t *rapid.T) {
	if len(m.available) == 0 {
		t.Skip()
	}
	jobs := receiveJobs(t, m.consumer, rapid.IntRange(1, len(m.available)).Draw(t, "count"))
	for i, job := range jobs {
		requireEqual(t, "sequence", job.Sequence, m.available[i])
		requireEqual(t, "payload", parsePayloadNumber(t, &job.Message), m.available[i])
	}
	m.available = m.available[len(jobs):]
	m.leased = append(m.leased, jobs...)
}

func (m *queueModel) settleLeases(t *rapid.T) {
	const acked, requeued, unsettled = 0, 1, 2
	var byOutcome [3][]backend.Job
	for _, job := range m.leased {
		outcome := rapid.IntRange(acked, unsettled).Draw(t, "outcome")
		byOutcome[outcome] = append(byOutcome[outcome], job)
	}
	requireNoError(t, m.consumer.Settle(t.Context(), getLeases(byOutcome[acked]), getLeases(byOutcome[requeued])))
	m.requeueJobs(byOutcome[requeued])
	m.leased = byOutcome[unsettled]
}

func (m *queueModel) purgeQueue(t *rapid.T) {
	_, err := m.bus.Purge("q")
	requireNoError(t, err)
	m.available = nil
	requireEqual(t, "message count", getQueueStats(t, m.bus, "q").Jobs, uint64(len(m.leased)))
}

func (m *queueModel) restartBus(t *rapid.T) {
	requireNoError(t, m.bus.Close())
	m.requeueJobs(m.leased)
	m.leased = nil
	m.startBus(t)
}

func TestQueueAgreesWithAModel(t *testing.T) {
	root := t.TempDir()
	rapidtest.Check(t, func(t *rapid.T) {
		m := &queueModel{directory: filepath.Join(root, "data")}
		t.Cleanup(func() { _ = os.RemoveAll(m.directory) })
		m.startBus(t)
		t.Repeat(map[string]func(*rapid.T){
			"publish": m.publishBatch, "receive": m.receiveBatch, "settle": m.settleLeases,
			"restart": m.restartBus, "purge": m.purgeQueue,
		})
		ackJobs(t, m.consumer, m.leased)
		m.leased = nil
		m.purgeQueue(t)
		requireEqual(t, "bytes at the end", getQueueStats(t, m.bus, "q").Bytes, 0)
	})
}

func TestFullQueueRejectsAndDiscardsNothing(t *testing.T) {
	bus := newInMemoryBus(t, embedded.Options{QueueBytes: 64 << 10})
	errs := bus.Publish(t.Context(), topic.Queues, makeNumberedMessages("q", 1, 100, 1000))
	acceptedCount := slices.IndexFunc(errs, func(err error) bool { return err != nil })
	requireEqual(t, "about 64 messages are accepted", acceptedCount > 55 && acceptedCount < 65, true)
	for _, err := range errs[acceptedCount:] {
		requireEqual(t, "reason code", reason.Of(err), reason.QuotaExceeded)
		requireEqual(t, "the error is permanent", reason.Permanent(err), false)
	}
	publishMessages(t, bus, topic.Queues, makeNumberedMessages("other", 1, 1, 1000))
	errs = bus.Publish(t.Context(), topic.Queues, makeNumberedMessages("x", 1, 1, 64<<10))
	requireEqual(t, "the error for a message above QueueBytes is permanent", reason.Permanent(errs[0]), true)

	consumer := newConsumer(t, bus, "q")
	ackJobs(t, consumer, receiveJobs(t, consumer, acceptedCount))
	publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", acceptedCount+1, acceptedCount, 1000))
	for _, job := range receiveJobs(t, consumer, acceptedCount) {
		requireEqual(t, "payload", parsePayloadNumber(t, &job.Message), job.Sequence)
	}
}

func TestQueueMessagesExpireIndependentlyOfStoreAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newInMemoryBus(t, embedded.Options{StoreAge: time.Minute})
		expiring := makeNumberedMessages("expiring", 1, 10, 0)
		for i := range expiring {
			expiring[i].Expires = time.Now().Add(time.Duration(i+1) * time.Second)
		}
		publishMessages(t, bus, topic.Queues, append(expiring, makeNumberedMessages("permanent", 1, 1, 0)...))
		time.Sleep(9 * time.Second)
		requireEqual(t, "messages before the last expiry", getQueueStats(t, bus, "expiring").Jobs, 10)
		time.Sleep(2 * time.Minute)
		expected := embedded.QueueStats{Channel: "expiring", First: 11, Last: 10}
		requireEqual(t, "statistics after expiry", getQueueStats(t, bus, "expiring"), expected)
		requireEqual(t, "messages without expiry", getQueueStats(t, bus, "permanent").Jobs, 1)
	})
}

func TestLeasedMessageDoesNotPinLaterChunks(t *testing.T) {
	bus := newInMemoryBus(t, embedded.Options{})
	consumer := newConsumer(t, bus, "q")
	publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", 1, 1, 0))
	receiveJobs(t, consumer, 1)
	initialBytes := getQueueStats(t, bus, "q").Bytes
	for range 500 {
		publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", 1, 100, 100))
		ackJobs(t, consumer, receiveJobs(t, consumer, 100))
	}
	expected := embedded.QueueStats{Channel: "q", Jobs: 1, Bytes: initialBytes, First: 1, Last: 50_001, Consumers: 1}
	requireEqual(t, "statistics", getQueueStats(t, bus, "q"), expected)
	var file bytes.Buffer
	requireNoError(t, bus.Backup(&file))
	requireEqual(t, "the file stays under 256 KiB", file.Len() < 256<<10, true)
}

func TestAcknowledgementIsCommittedWithoutAnAppend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory := t.TempDir()
		bus := openBus(t, directory, embedded.Options{})
		publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", 1, 2, 0))
		consumer := newConsumer(t, bus, "q")
		ackJobs(t, consumer, receiveJobs(t, consumer, 1))
		time.Sleep(100 * time.Millisecond)
		crashDirectory := t.TempDir()
		requireNoError(t, os.CopyFS(crashDirectory, os.DirFS(directory)))
		requireEqual(t, "first sequence after a crash", getQueueStats(t, openBus(t, crashDirectory, embedded.Options{}), "q").First, 2)
	})
}

func TestWaitingConsumersAreServedRoundRobin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus, receivedCounts := newInMemoryBus(t, embedded.Options{}), make([]int, 5)
		for i := range receivedCounts {
			startDraining(t, bus, topic.Queues, "q", func(count int) { receivedCounts[i] += count })
		}
		for range 50 {
			synctest.Wait()
			publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", 1, 1, 0))
		}
		synctest.Wait()
		requireEqual(t, "messages per consumer", fmt.Sprint(receivedCounts), "[10 10 10 10 10]")
	})
}

func TestReceiveDoesNotOvertakeAWaitingReceive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newInMemoryBus(t, embedded.Options{})
		requeuer, waiter := newConsumer(t, bus, "q"), newConsumer(t, bus, "q")
		publishMessages(t, bus, topic.Queues, makeNumberedMessages("q", 1, 1, 0))
		leased := receiveJobs(t, requeuer, 1)
		received := make(chan []backend.Job, 1)
		go func() {
			jobs, _ := waiter.Receive(t.Context(), 1)
			received <- jobs
		}()
		synctest.Wait()

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		requireNoError(t, requeuer.Settle(ctx, nil, getLeases(leased)))
		_, err := requeuer.Receive(ctx, 1)
		requireErrorIs(t, err, context.DeadlineExceeded)
		requireEqual(t, "message count of the waiting Receive", len(<-received), 1)
	})
}

func TestQueuedReceiveEndsWithItsContextConsumerOrBus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newInMemoryBus(t, embedded.Options{})
		startReceive := func(ctx context.Context, consumer backend.Consumer) <-chan error {
			result := make(chan error, 1)
			go func() {
				_, err := consumer.Receive(ctx, 1)
				result <- err
			}()
			synctest.Wait()
			return result
		}
		ctx, cancel := context.WithCancel(t.Context())
		openConsumer, closedConsumer := newConsumer(t, bus, "q"), newConsumer(t, bus, "q")
		first, second := startReceive(t.Context(), openConsumer), startReceive(t.Context(), openConsumer)
		canceled, closed := startReceive(ctx, openConsumer), startReceive(t.Context(), closedConsumer)

		cancel()
		requireErrorIs(t, <-canceled, context.Canceled)
		requireNoError(t, closedConsumer.Close())
		requireEqual(t, "Receive on a closed consumer fails", <-closed != nil, true)
		requireNoError(t, bus.Close())
		requireErrorIs(t, <-first, embedded.ErrClosed)
		requireErrorIs(t, <-second, embedded.ErrClosed)
	})
}

func TestNegativeOptionIsRejected(t *testing.T) {
	_, err := embedded.Open(t.TempDir(), embedded.Options{QueueBytes: -1})
	requireEqual(t, "the error names the option", strings.Contains(fmt.Sprint(err), "QueueBytes (-1)"), true)
}
