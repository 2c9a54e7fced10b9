package kubemq

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/internal/kubewire"
)

const (
	// pollWaitTime is KubeMQ's minimum for the time that a poll waits for messages.
	pollWaitTime = time.Second
	maxPollSize  = 1024
	// lingerTime is how long ready messages that no Receive takes are withheld from other consumers.
	lingerTime = 100 * time.Millisecond
)

// transaction is the result of one poll. The server hides its messages from other polls until it is closed.
type transaction struct {
	id       string
	stream   *downstream
	messages []*queueMessage
	bytes    int
	openedAt time.Time
	// underfilled means that it has fewer messages than the poll requested.
	underfilled bool
}

func (t *transaction) hasStateLocked(state messageState) bool {
	return slices.ContainsFunc(t.messages, func(m *queueMessage) bool { return m.state == state })
}

// transactionSet holds the streams and open transactions of one consumer on one connection. Both pollers
// are built on it. Only the consumer's goroutine uses it, and the suffix Locked refers to consumer.mu.
type transactionSet struct {
	consumer *consumer
	conn     *connection
	// stream is for new polls. An open transaction may belong to an earlier stream.
	stream *downstream
	open   []*transaction
	counts messageCounts
	// pollSizeLimit grows with the number of messages per poll, as far as their recent size allows.
	pollSizeLimit int
}

// messageCounts summarizes the messages that a transactionSet has fetched.
type messageCounts struct {
	held            int // in open transactions
	acked           int // acknowledged to the server
	returned        int // returned to the queue unacknowledged
	highestSequence uint64
}

// pollRequest asks for up to size messages, for which the server waits up to waitTime.
type pollRequest struct {
	size     int
	waitTime time.Duration
	// refetched holds, by sequence, messages of closed transactions that are still in use. Those that the poll
	// returns move to the new transaction. If it is not nil, closing the consumer does not interrupt the poll.
	refetched map[uint64]*queueMessage
	// onChange, if set, is called during the poll when Receive or Settle has changed the consumer's state.
	onChange func() error
}

// openTransaction polls once. It returns the transaction, which stays open unless it is
// empty, and the messages that are new to the consumer, in queue order and in stateUnused.
func (s *transactionSet) openTransaction(request pollRequest) (t *transaction, added []*queueMessage, err error) {
	if err := s.prepareStream(); err != nil {
		return nil, nil, err
	}
	s.stream.sendPoll(request.size, request.waitTime)
	reply, err := s.waitForPollReply(request)
	if err != nil {
		return nil, nil, err
	}
	deliveries := sortAndDeduplicate(reply.Messages)
	t = &transaction{id: reply.TransactionId, stream: s.stream, openedAt: time.Now(), underfilled: len(deliveries) < request.size}
	if len(deliveries) == 0 {
		if t.id != "" {
			s.stream.sendClose(t.id) // an expired message leaves an empty transaction open on the server
		}
		return t, nil, nil
	}
	allocated := make([]queueMessage, len(deliveries))
	for i, delivery := range deliveries {
		sequence := delivery.Attributes.GetSequence()
		m := request.refetched[sequence]
		delete(request.refetched, sequence)
		if m == nil {
			m = &allocated[i]
			*m = queueMessage{Message: kubewire.FromQueueDelivery(delivery), fetchedAt: t.openedAt}
			added = append(added, m)
		}
		t.messages = append(t.messages, m)
		t.bytes += delivery.Size()
		s.counts.highestSequence = max(s.counts.highestSequence, sequence)
	}
	s.open = append(s.open, t)
	s.stream.receivedBytes += t.bytes
	s.counts.held += len(t.messages)
	limitByBytes := max(maxBatchBytes*len(t.messages)/max(t.bytes, 1), 1)
	s.pollSizeLimit = min(max(s.pollSizeLimit, 4*len(added)), limitByBytes, maxPollSize)
	return t, added, nil
}

// sortAndDeduplicate orders messages by sequence. KubeMQ can include a message twice in one reply.
func sortAndDeduplicate(messages []*pb.QueueMessage) []*pb.QueueMessage {
	compare := func(a, b *pb.QueueMessage) int {
		return cmp.Compare(a.Attributes.GetSequence(), b.Attributes.GetSequence())
	}
	slices.SortFunc(messages, compare)
	return slices.CompactFunc(messages, func(a, b *pb.QueueMessage) bool { return compare(a, b) == 0 })
}

func (s *transactionSet) waitForPollReply(request pollRequest) (*pb.QueuesDownstreamResponse, error) {
	var changed, closed <-chan struct{}
	if request.onChange != nil {
		changed = s.consumer.pollerSignal
	}
	if request.refetched == nil {
		closed = s.consumer.ctx.Done()
	}
	// The timeout is long, because a poll may have to wait for one of KubeMQ's 200 internal connections.
	timeout := time.After(12 * s.conn.options.Timeout)
	for {
		select {
		case reply, ok := <-s.stream.replies:
			if !ok {
				return nil, s.stream.err
			} else if reply.IsError {
				return nil, errors.New(reply.Error)
			}
			return reply, nil
		case <-changed:
			if err := request.onChange(); err != nil {
				return nil, err
			}
		case <-closed:
			return nil, errConsumerClosed
		case <-timeout:
			return nil, context.DeadlineExceeded
		}
	}
}

// waitForChange returns when the consumer is signaled or closed, when the stream fails, or after
// timeout. While a transaction is open, it waits at most lingerTime.
func (s *transactionSet) waitForChange(timeout time.Duration) error {
	if len(s.open) > 0 {
		timeout = min(timeout, lingerTime)
	}
	var replies <-chan *pb.QueuesDownstreamResponse
	if s.stream != nil {
		replies = s.stream.replies
	}
	select {
	case _, ok := <-replies:
		if !ok {
			return s.stream.err
		}
	case <-s.consumer.pollerSignal:
	case <-s.consumer.ctx.Done():
	case <-time.After(timeout):
	}
	return nil
}

// settlement is a change to a transaction. It is prepared with consumer.mu held, and sent after unlocking.
type settlement struct {
	transaction    *transaction
	ackedSequences []int64
	close          bool
}

// prepareAcksLocked removes the acknowledged messages from t.
func (s *transactionSet) prepareAcksLocked(t *transaction) settlement {
	result := settlement{transaction: t}
	t.messages = slices.DeleteFunc(t.messages, func(m *queueMessage) bool {
		if m.state == stateAcked {
			result.ackedSequences = append(result.ackedSequences, int64(m.Sequence))
			m.state = stateRemoved
		}
		return m.state == stateRemoved
	})
	s.counts.acked += len(result.ackedSequences)
	s.counts.held -= len(result.ackedSequences)
	return result
}

// prepareCloseLocked removes all messages from the transactions that shouldClose selects.
// It returns the unacknowledged messages, with their states unchanged.
func (s *transactionSet) prepareCloseLocked(shouldClose func(*transaction) bool) (settlements []settlement, unacked []*queueMessage) {
	for _, t := range s.open {
		if shouldClose(t) {
			closing := s.prepareAcksLocked(t)
			closing.close = true
			settlements = append(settlements, closing)
			unacked = append(unacked, t.messages...)
			t.messages = nil
		}
	}
	s.counts.held -= len(unacked)
	s.counts.returned += len(unacked)
	return settlements, unacked
}

func allTransactions(*transaction) bool { return true }

// prepareCloseUnusedLocked prepares to close the transactions that have no message in use.
// A ready message counts as in use until the consumer has been inactive for lingerTime.
func (s *transactionSet) prepareCloseUnusedLocked() []settlement {
	c := s.consumer
	isInactive := c.demand == 0 && time.Since(c.lastReadyAt) > lingerTime && time.Since(c.lastLeaseAt) > lingerTime
	settlements, unacked := s.prepareCloseLocked(func(t *transaction) bool {
		return !t.hasStateLocked(stateLeased) && (isInactive || !t.hasStateLocked(stateReady))
	})
	for _, m := range unacked {
		m.state = stateRemoved
	}
	c.pruneReadyLocked()
	return settlements
}

// sendSettlements also closes each earlier stream whose last transaction it closes.
func (s *transactionSet) sendSettlements(settlements []settlement) error {
	for _, settlement := range settlements {
		t := settlement.transaction
		t.stream.sendAcks(t.id, settlement.ackedSequences)
		if !settlement.close {
			continue
		}
		t.stream.sendClose(t.id)
		s.open = slices.DeleteFunc(s.open, func(other *transaction) bool { return other == t })
		if t.stream != s.stream {
			if err := s.closeStreamIfUnused(t.stream); err != nil {
				return err
			}
		}
	}
	return nil
}

// prepareStream opens a stream if there is none, or if the current one needs rotation.
func (s *transactionSet) prepareStream() (err error) {
	if s.stream != nil && s.stream.needsRotation() {
		err = s.closeStreamIfUnused(s.stream)
		s.stream = nil
	}
	if err == nil && s.stream == nil {
		s.stream, err = openDownstream(s.conn, s.consumer.channel)
	}
	return err
}

func (s *transactionSet) closeStreamIfUnused(stream *downstream) error {
	if slices.ContainsFunc(s.open, func(t *transaction) bool { return t.stream == stream }) {
		return nil
	}
	defer stream.cancel()
	return stream.waitForBarrier()
}

// closeAll closes every transaction, and waits until the server has recorded the acknowledgements.
func (s *transactionSet) closeAll() error {
	s.consumer.mu.Lock()
	settlements, _ := s.prepareCloseLocked(allTransactions)
	s.consumer.mu.Unlock()
	if err := s.sendSettlements(settlements); err != nil || s.stream == nil {
		return err
	}
	return s.stream.waitForBarrier()
}

// cancelStreams ends the streams, and with them all open transactions and leases.
// It reports whether the server may redeliver a message that Settle has acknowledged.
func (s *transactionSet) cancelStreams() (acksMayBeLost bool) {
	s.consumer.mu.Lock()
	defer s.consumer.mu.Unlock()
	if s.stream != nil {
		s.stream.cancel()
		acksMayBeLost = s.stream.hasUnconfirmedAcks
	}
	for _, t := range s.open {
		t.stream.cancel()
		acksMayBeLost = acksMayBeLost || t.hasStateLocked(stateAcked)
	}
	s.consumer.ready = nil
	clear(s.consumer.leases)
	return acksMayBeLost
}
