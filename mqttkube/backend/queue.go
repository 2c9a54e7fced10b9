package backend

import "context"

// Consumer receives messages from one queue. A received message is leased to it,
// and hidden from other consumers, until it is settled or the consumer is closed.
// Receive and Settle may overlap each other, but neither overlaps itself.
type Consumer interface {
	// Receive waits for a message, and returns between 1 and limit of them in queue
	// order without waiting for more. It limits a batch to a few MiB, unless one
	// message is larger. The caller owns the result. Receive keeps waiting through
	// an outage, and fails only when ctx ends, the consumer or back end is closed,
	// or the queue cannot be read.
	Receive(ctx context.Context, limit int) ([]Job, error)

	// Settle removes the messages in acked from the queue, and returns those in
	// requeued to its head, which never discards them. It ignores a lease that is
	// already settled or lost; the message of a lost lease is redelivered. It may
	// return before the bus has recorded the result.
	Settle(ctx context.Context, acked, requeued []Lease) error

	// Close waits until all settlements are recorded, and requeues all other leased messages.
	Close() error
}

// Job is a queue message with its lease. Its Sequence stays the same when it is
// redelivered, as far as the bus allows.
type Job struct {
	Message
	Lease Lease
}

// Lease identifies one delivery of a Job to one Consumer, which never reuses the value.
type Lease uint64

// QueueAdmin is the optional interface of a back end whose queues can be inspected and purged.
type QueueAdmin interface {
	// Sync returns when all earlier settlements are recorded.
	Sync() error
	// Purge removes the messages of a queue that are not leased, and returns their number.
	Purge(channel string) (removed uint64, err error)
	// Queues describes the named queues, or all queues if none is named. It omits
	// those that have never had a message.
	Queues(channels ...string) ([]QueueStats, error)
}

// QueueStats describes a queue.
type QueueStats struct {
	Channel string
	// Jobs counts the messages that are waiting or leased, and Bytes is their stored size.
	Jobs  uint64
	Bytes int64
	// First is the sequence of the oldest message, or Last+1 if the queue is empty.
	// Last is the sequence of the newest message ever published.
	First, Last uint64
	Consumers   int
}
