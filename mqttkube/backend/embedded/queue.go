package embedded

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/storage"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxReceiveBytes is the size at which Receive stops adding messages to its result.
	maxReceiveBytes = 2 << 20
	// maxReceiveCapacity bounds the initial capacity of that result.
	maxReceiveCapacity = 512
)

var errConsumerClosed = errors.New("the consumer is closed")

// Consume adds a consumer to a queue. The Receive calls on a queue are served in FIFO order.
// In addition to what backend.Consumer requires, all calls on the result may overlap.
func (b *Bus) Consume(ctx context.Context, channel string) (backend.Consumer, error) {
	if err := b.checkSubscription(ctx, topic.Queues, channel); err != nil {
		return nil, err
	}
	queue, err := b.channels.acquire(storage.NewChannelKey(topic.Queues, channel))
	if err != nil {
		return nil, err
	}
	queue.consumerCount.Add(1)
	c := &consumer{bus: b, queue: queue, leases: map[backend.Lease]uint64{}}
	c.ctx, c.cancel = context.WithCancel(b.ctx)
	return c, nil
}

// Purge removes the messages of a queue that are not leased, and returns their number.
func (b *Bus) Purge(channel string) (removed uint64, err error) {
	if err := topic.CheckChannel(topic.Queues, channel); err != nil {
		return 0, err
	}
	queue, err := b.channels.acquire(storage.NewChannelKey(topic.Queues, channel))
	if err != nil {
		return 0, err
	}
	defer b.channels.release(queue.key)

	var purged storage.RangeSet
	queue.mu.Lock()
	last := queue.lastSequence.Load()
	for gap := queue.unavailable.FirstGap(); gap.First <= last; gap = queue.unavailable.FirstGap() {
		gap.Last = min(gap.Last, last)
		queue.unavailable.Add(gap.First, gap.Last)
		purged = append(purged, gap)
		removed += gap.Len()
	}
	queue.mu.Unlock()
	if err := b.committer.deleteMessages(queue.key, purged); err != nil {
		return 0, err
	}
	return removed, b.committer.flush()
}

// QueueStats describes a queue.
type QueueStats = backend.QueueStats

// Queues describes the named queues, or all queues if none is named. It omits those
// that have never had a message.
func (b *Bus) Queues(channels ...string) (queues []QueueStats, err error) {
	if err := b.Sync(); err != nil && !errors.Is(err, storage.ErrDiskFull) {
		return nil, err
	}
	if len(channels) == 0 {
		channels, err = b.db.ListQueues()
	}
	for _, channel := range channels {
		key := storage.NewChannelKey(topic.Queues, channel)
		metadata, err := b.db.Metadata(key)
		if err != nil {
			return nil, err
		}
		stats := QueueStats{
			Channel: channel, Jobs: metadata.LastSequence, Bytes: metadata.Bytes,
			First: metadata.Deleted.FirstGap().First, Last: metadata.LastSequence, Consumers: b.channels.countConsumers(key),
		}
		for _, deleted := range metadata.Deleted {
			stats.Jobs -= deleted.Len()
		}
		if stats.Last > 0 {
			queues = append(queues, stats)
		}
	}
	return queues, err
}

// consumer keeps only leases. A requeued message is read from the data file again.
type consumer struct {
	bus    *Bus
	queue  *channelState
	ctx    context.Context // ends when the consumer or the bus is closed
	cancel context.CancelFunc

	// These fields are guarded by queue.mu.
	leases    map[backend.Lease]uint64 // the values are sequences; nil after Close
	lastLease backend.Lease
	hasAcked  bool
}

func (c *consumer) Receive(ctx context.Context, limit int) ([]backend.Job, error) {
	if limit < 1 {
		return nil, fmt.Errorf("cannot receive %d messages: the limit must be at least 1", limit)
	}
	// After either context has ended, leaseAvailable returns the error.
	select {
	case c.queue.receiveLock <- struct{}{}:
		defer func() { <-c.queue.receiveLock }()
	case <-ctx.Done():
	case <-c.ctx.Done():
	}
	for {
		signal := *c.queue.signal.Load()
		if jobs, err := c.leaseAvailable(ctx, limit); len(jobs) > 0 || err != nil {
			return jobs, err
		}
		select {
		case <-signal:
		case <-ctx.Done():
		case <-c.ctx.Done():
		}
	}
}

// leaseAvailable leases up to limit messages without waiting, and deletes the expired ones that it finds.
func (c *consumer) leaseAvailable(ctx context.Context, limit int) ([]backend.Job, error) {
	q := c.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.checkOpenLocked(); err != nil {
		return nil, err
	}
	last := q.lastSequence.Load()
	gap := q.unavailable.FirstGap()
	if err := ctx.Err(); err != nil || gap.First > last {
		return nil, err
	}
	jobs := make([]backend.Job, 0, min(uint64(limit), last-gap.First+1, maxReceiveCapacity))
	var expired storage.RangeSet
	reader := storage.Reader{MaxCount: limit, MaxBytes: maxReceiveBytes, Accept: func(m *backend.Message) bool {
		if m.Expired() {
			expired.Add(m.Sequence, m.Sequence)
			return false
		}
		c.lastLease++
		c.leases[c.lastLease] = m.Sequence
		jobs = append(jobs, backend.Job{Message: *m, Lease: c.lastLease})
		return true
	}}
	for ; gap.First <= last && !reader.Full(); gap = q.unavailable.FirstGap() {
		next, err := c.bus.db.Read(q.key, storage.Range{First: gap.First, Last: min(gap.Last, last)}, &reader)
		if err != nil {
			clear(c.leases) // the bus has stopped, and Close must not requeue sequences that q.unavailable lacks
			return nil, err
		}
		q.unavailable.Add(gap.First, next-1)
	}
	if len(expired) > 0 {
		if err := c.bus.committer.deleteMessages(q.key, expired); err != nil {
			return nil, err
		}
	}
	return jobs, nil
}

func (c *consumer) checkOpenLocked() error {
	switch {
	case c.bus.closed.Load():
		return ErrClosed
	case c.leases == nil:
		return errConsumerClosed
	}
	return nil
}

func (c *consumer) Settle(_ context.Context, acked, requeued []backend.Lease) error {
	q := c.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := c.checkOpenLocked(); err != nil {
		return err
	}
	deleted := make(storage.RangeSet, 0, 4)
	for _, lease := range acked {
		if sequence, ok := c.leases[lease]; ok {
			delete(c.leases, lease)
			deleted.Add(sequence, sequence)
		}
	}
	for _, lease := range requeued {
		if sequence, ok := c.leases[lease]; ok {
			delete(c.leases, lease)
			q.unavailable.Remove(sequence)
		}
	}
	if len(requeued) > 0 {
		q.wakeReaders()
	}
	if len(deleted) == 0 {
		return nil
	}
	c.hasAcked = true
	return c.bus.committer.deleteMessages(q.key, deleted)
}

func (c *consumer) Close() error {
	q := c.queue
	q.mu.Lock()
	leases, hasAcked := c.leases, c.hasAcked
	for _, sequence := range slices.Sorted(maps.Values(leases)) {
		q.unavailable.Remove(sequence)
	}
	c.leases = nil
	q.mu.Unlock()
	if leases == nil {
		return nil
	}
	c.cancel()
	q.wakeReaders()
	q.consumerCount.Add(-1)
	c.bus.channels.release(q.key)
	if !hasAcked {
		return nil
	}
	return c.bus.committer.flush()
}
