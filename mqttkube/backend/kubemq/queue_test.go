package kubemq_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type testConsumer struct {
	backend.Consumer
	t *testing.T
}

func newTestConsumer(t *testing.T, bus backend.Backend, channel string) testConsumer {
	consumer, err := bus.Consume(t.Context(), channel)
	requireNoError(t, err)
	return testConsumer{Consumer: consumer, t: t}
}

// expectMessages receives the payloads from first to last, in order, and leaves their messages leased.
func (c testConsumer) expectMessages(first, last int) (leases []backend.Lease) {
	c.t.Helper()
	for next := first; next <= last; {
		jobs, err := c.Receive(newTimeoutContext(c.t), min(last-next+1, 512))
		requireNoError(c.t, err)
		for _, job := range jobs {
			if string(job.Payload) != strconv.Itoa(next) {
				c.t.Fatalf("got the payload %s, expected %d", job.Payload, next)
			}
			leases = append(leases, job.Lease)
			next++
		}
	}
	return leases
}

func (c testConsumer) ackLeases(leases ...backend.Lease) {
	requireNoError(c.t, c.Settle(c.t.Context(), leases, nil))
}

func TestLeasedMessageNeitherHidesNorReordersOthers(t *testing.T) {
	runOnEachServer(t, func(t *testing.T, address string) {
		bus := dialBackend(t, address, kubemq.Options{})
		channel := newChannelName()
		publishBatch(t, bus, topic.Queues, makeBatch(channel, 1, 3000))
		consumer := newTestConsumer(t, bus, channel)
		consumer.expectMessages(1, 1)
		random := rand.New(rand.NewPCG(1, 1))
		var leases []backend.Lease
		for next := 2; next <= 3000; {
			last := min(next+random.IntN(200), 3000)
			leases = append(leases, consumer.expectMessages(next, last)...)
			next = last + 1
			random.Shuffle(len(leases), func(i, j int) { leases[i], leases[j] = leases[j], leases[i] })
			keepCount := min(random.IntN(20), len(leases))
			consumer.ackLeases(leases[keepCount:]...)
			leases = leases[:keepCount]
		}
		consumer.ackLeases(leases...)
		requireNoError(t, consumer.Close())

		publishBatch(t, bus, topic.Queues, makeBatch(channel, 3001, 3001))
		consumer = newTestConsumer(t, bus, channel)
		consumer.expectMessages(1, 1)
		consumer.expectMessages(3001, 3001)
	})
}

func TestSlowConsumersOnTwoGatewaysReceiveNoDuplicate(t *testing.T) {
	runOnEachServer(t, func(t *testing.T, address string) {
		const messageCount = 120
		channel := newChannelName()
		processed := make(chan int, 2*messageCount)
		ctx, cancel := context.WithCancel(t.Context())
		var tasks sync.WaitGroup
		defer tasks.Wait()
		defer cancel()
		for range 2 {
			consumer := newTestConsumer(t, dialBackend(t, address, kubemq.Options{}), channel)
			tasks.Go(func() { consumer.processConcurrently(ctx, 8, processed) })
		}
		producer := dialBackend(t, address, kubemq.Options{})
		for first := 1; first <= messageCount; first += 30 {
			publishBatch(t, producer, topic.Queues, makeBatch(channel, first, first+29))
		}
		var expected, got []int
		for i := range messageCount {
			expected = append(expected, i+1)
			got = append(got, testkit.Receive(t, processed))
		}
		requireEqual(t, "the processed messages", expected, slices.Sorted(slices.Values(got)))
	})
}

// processConcurrently processes up to concurrency messages at a time, and sends their numbers
// to processed. Each takes 10 ms, and one in 50 takes another 1.5 seconds.
func (c testConsumer) processConcurrently(ctx context.Context, concurrency int, processed chan<- int) {
	semaphore := make(chan struct{}, concurrency)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	var settleMu sync.Mutex
	for {
		semaphore <- struct{}{}
		jobs, err := c.Receive(ctx, 1+concurrency-len(semaphore))
		if err != nil {
			return
		}
		for i, job := range jobs {
			if i > 0 {
				semaphore <- struct{}{}
			}
			tasks.Go(func() {
				number, _ := strconv.Atoi(string(job.Payload))
				time.Sleep(10 * time.Millisecond)
				if number%50 == 1 {
					time.Sleep(1500 * time.Millisecond)
				}
				settleMu.Lock()
				defer settleMu.Unlock()
				_ = c.Settle(ctx, []backend.Lease{job.Lease}, nil) // a redelivery fails the test
				processed <- number
				<-semaphore
			})
		}
	}
}

func TestBacklogIsBatchedAndStreamsAreRotated(t *testing.T) {
	t.Parallel()
	fake := newFakeServer(t)
	address, _ := fake.start(t)
	bus := dialBackend(t, address, kubemq.Options{})
	const messageCount = 4000
	publishBatch(t, bus, topic.Queues, makeBatch("a", 1, messageCount))
	consumer := newTestConsumer(t, bus, "a")
	for first := 1; first < messageCount; first += 500 {
		consumer.ackLeases(consumer.expectMessages(first, first+499)...)
	}
	if polls := fake.getStats().totalPolls; polls > messageCount/2 {
		t.Errorf("%d messages took %d polls, expected at most half as many", messageCount, polls)
	}
	for range 5 {
		publishBatch(t, bus, topic.Queues, []backend.Message{{Channel: "a", Payload: make([]byte, 8<<20)}})
		jobs, err := consumer.Receive(newTimeoutContext(t), 1)
		requireNoError(t, err)
		consumer.ackLeases(jobs[0].Lease)
	}
	requireNoError(t, consumer.Close())
	if fake.getStats().totalStreams < 2 {
		t.Error("one stream carried 40 MiB without being rotated")
	}
	requireEqual(t, "the remaining messages", 0, fake.getQueuesInfo().Queues[0].Waiting)
	testkit.WaitUntil(t, "the streams are closed", func() bool { return fake.getStats().openStreams == 0 })
}

func TestRepeatedlyRequeuedMessageReachesAnotherGateway(t *testing.T) {
	runOnEachServer(t, func(t *testing.T, address string) {
		bus := dialBackend(t, address, kubemq.Options{})
		channel := newChannelName()
		publishBatch(t, bus, topic.Queues, makeBatch(channel, 1, 1))
		failingConsumer := newTestConsumer(t, bus, channel)
		leases := failingConsumer.expectMessages(1, 1)
		ctx, cancel := context.WithCancel(t.Context())
		var tasks sync.WaitGroup
		defer tasks.Wait()
		defer cancel()
		tasks.Go(func() {
			for failingConsumer.Settle(ctx, nil, leases) == nil {
				jobs, err := failingConsumer.Receive(ctx, 1)
				if err != nil {
					return
				}
				leases = []backend.Lease{jobs[0].Lease}
				time.Sleep(10 * time.Millisecond)
			}
		})
		newTestConsumer(t, dialBackend(t, address, kubemq.Options{}), channel).expectMessages(1, 1)
	})
}

func TestConsumerThatSlowsDownReturnsPrefetchedMessages(t *testing.T) {
	t.Parallel()
	address := startFakeServer(t)
	bus := dialBackend(t, address, kubemq.Options{})
	const fastCount, messageCount = 1500, 3000
	publishBatch(t, bus, topic.Queues, makeBatch("a", 1, messageCount))
	slowConsumer := newTestConsumer(t, bus, "a")
	for first := 1; first < fastCount; first += 500 {
		slowConsumer.ackLeases(slowConsumer.expectMessages(first, first+499)...)
	}
	// slowConsumer has now prefetched hundreds of messages. At its new rate, they would take longer than the test's timeout.
	ctx, cancel := context.WithCancel(t.Context())
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer cancel()
	processed := make(chan struct{}, 2*messageCount)
	processMessages := func(consumer testConsumer, limit int, delay time.Duration) {
		for jobs, err := consumer.Receive(ctx, limit); err == nil; jobs, err = consumer.Receive(ctx, limit) {
			time.Sleep(delay)
			for _, job := range jobs {
				_ = consumer.Settle(ctx, []backend.Lease{job.Lease}, nil) // it fails only when the test ends
				processed <- struct{}{}
			}
		}
	}
	fastConsumer := newTestConsumer(t, dialBackend(t, address, kubemq.Options{}), "a")
	tasks.Go(func() { processMessages(slowConsumer, 1, 500*time.Millisecond) })
	tasks.Go(func() { processMessages(fastConsumer, 500, 0) })
	testkit.WaitUntil(t, "every message is processed", func() bool { return len(processed) >= messageCount-fastCount })
}

// KubeMQ has 200 internal connections for all polls, and each idle poll occupies one.
func TestIdleQueuesLimitPollsAndStillReceiveMessages(t *testing.T) {
	t.Parallel()
	fake := newFakeServer(t)
	address, _ := fake.start(t)
	bus := dialBackend(t, address, kubemq.Options{})
	const queueCount = 400
	ctx := newTimeoutContext(t)
	received := make(chan []backend.Job, queueCount)
	for i := range queueCount {
		consumer := newTestConsumer(t, bus, "idle"+strconv.Itoa(i))
		go func() {
			jobs, _ := consumer.Receive(ctx, 1) // after an error, jobs is empty
			received <- jobs
		}()
	}
	testkit.WaitUntil(t, "the idle queues have made 200 polls", func() bool { return fake.getStats().totalPolls >= 200 })
	if maxWaiting := fake.getStats().maxWaitingPolls; maxWaiting >= 200 {
		t.Errorf("%d idle polls waited concurrently, expected fewer than 200", maxWaiting)
	}
	for i := range queueCount {
		publishBatch(t, bus, topic.Queues, makeBatch("idle"+strconv.Itoa(i), 1, 1))
	}
	for range queueCount {
		requireEqual(t, "the number of messages", 1, len(testkit.Receive(t, received)))
	}
}
