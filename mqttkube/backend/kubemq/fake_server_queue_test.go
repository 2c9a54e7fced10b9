package kubemq_test

import (
	"cmp"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
)

// fakeQueues simulates KubeMQ's queues, with shorter delays. Each poll opens a transaction, which is kept
// filled to the poll's size even after the reply. The messages of a closing transaction move to the other
// open ones, or to the next poll if there are none.
type fakeQueues struct {
	mu     sync.Mutex
	queues map[string]*fakeQueue
	stats  fakeQueueStats
}

type fakeQueueStats struct {
	totalStreams, openStreams                 int
	totalPolls, waitingPolls, maxWaitingPolls int
}

const (
	fakePollWaitTime    = 300 * time.Millisecond
	fakeRedeliveryDelay = 30 * time.Millisecond
)

type fakeQueue struct {
	messages []*pb.QueueMessage
	// lastAssigned is the highest sequence that has been assigned to a transaction.
	lastAssigned int64
	transactions []*fakeTransaction
	// returned holds the unacknowledged sequences of the last transaction to close.
	returned []int64
}

type fakeTransaction struct {
	queue *fakeQueue
	size  int
	// unacked holds its sequences. The value is true for one that is waiting to be redelivered.
	unacked map[int64]bool
	// reply holds the messages that the client receives. It does not change once replied is set.
	reply   []*pb.QueueMessage
	replied bool
	// full is closed when reply reaches size.
	full chan struct{}
}

func (f *fakeQueues) getQueueLocked(channel string) *fakeQueue {
	if f.queues[channel] == nil {
		f.queues[channel] = &fakeQueue{}
	}
	return f.queues[channel]
}

func (f *fakeQueues) enqueueMessage(message *pb.QueueMessage) *pb.SendQueueMessageResult {
	f.mu.Lock()
	defer f.mu.Unlock()
	q := f.getQueueLocked(message.Channel)
	q.messages = append(q.messages, message)
	message.Attributes = &pb.QueueMessageAttributes{Sequence: uint64(len(q.messages)), Timestamp: time.Now().UnixNano()}
	q.dispatchMessagesLocked()
	return &pb.SendQueueMessageResult{MessageID: message.MessageID, SentAt: message.Attributes.Timestamp}
}

func (f *fakeQueues) getQueuesInfo() *pb.QueuesInfo {
	f.mu.Lock()
	defer f.mu.Unlock()
	info := &pb.QueuesInfo{}
	for channel, q := range f.queues {
		lastSequence := int64(len(q.messages))
		waiting := lastSequence - q.lastAssigned + int64(len(q.returned))
		for _, t := range q.transactions {
			waiting += int64(len(t.unacked))
		}
		info.Queues = append(info.Queues, &pb.QueueInfo{
			Name: strings.Trim(channel, "_QUES."), LastSequence: lastSequence, Waiting: waiting, Subscribers: int64(max(len(q.transactions), 1)),
		})
	}
	return info
}

func (f *fakeQueues) getStats() fakeQueueStats {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stats
}

// findLeastLoadedLocked returns the transaction with the fewest messages among those that are not full, or nil.
func (q *fakeQueue) findLeastLoadedLocked() (best *fakeTransaction) {
	for _, t := range q.transactions {
		if len(t.unacked) < t.size && (best == nil || len(t.unacked) < len(best.unacked)) {
			best = t
		}
	}
	return best
}

func (q *fakeQueue) dispatchMessagesLocked() {
	for q.lastAssigned < int64(len(q.messages)) && q.findLeastLoadedLocked() != nil {
		q.lastAssigned++
		q.findLeastLoadedLocked().assignMessageLocked(q.lastAssigned)
	}
}

func (t *fakeTransaction) assignMessageLocked(sequence int64) {
	t.unacked[sequence] = false
	if t.replied {
		return // the message is now hidden
	}
	t.reply = append(t.reply, t.queue.messages[sequence-1])
	if len(t.reply) == t.size {
		t.replied = true
		close(t.full)
	}
}

func (f *fakeQueues) handlePoll(request *pb.QueuesDownstreamRequest) *fakeTransaction {
	f.mu.Lock()
	f.stats.totalPolls++
	f.stats.waitingPolls++
	f.stats.maxWaitingPolls = max(f.stats.maxWaitingPolls, f.stats.waitingPolls)
	q := f.getQueueLocked(request.Channel)
	t := &fakeTransaction{queue: q, size: int(request.MaxItems), unacked: map[int64]bool{}, full: make(chan struct{})}
	q.transactions = append(q.transactions, t)
	for _, sequence := range q.returned {
		t.assignMessageLocked(sequence)
	}
	q.returned = nil
	q.dispatchMessagesLocked()
	f.mu.Unlock()
	select {
	case <-t.full:
	case <-time.After(fakePollWaitTime):
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stats.waitingPolls--
	t.replied = true
	if len(t.reply) == 0 {
		f.closeTransactionLocked(t)
	}
	return t
}

func (f *fakeQueues) closeTransactionLocked(t *fakeTransaction) {
	q := t.queue
	index := slices.Index(q.transactions, t)
	if index < 0 {
		return
	}
	q.transactions = slices.Delete(q.transactions, index, index+1)
	unacked := slices.Sorted(maps.Keys(t.unacked))
	if len(q.transactions) == 0 {
		q.returned = unacked
		return
	}
	for i, sequence := range unacked {
		q.transactions[i%len(q.transactions)].unacked[sequence] = true
	}
	time.AfterFunc(fakeRedeliveryDelay, func() { f.redeliverMessages(q) })
}

// redeliverMessages assigns the messages that closed transactions have left with other transactions.
func (f *fakeQueues) redeliverMessages(q *fakeQueue) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, holder := range q.transactions {
		for _, sequence := range slices.Sorted(maps.Keys(holder.unacked)) {
			if holder.unacked[sequence] {
				delete(holder.unacked, sequence)
				cmp.Or(q.findLeastLoadedLocked(), holder).assignMessageLocked(sequence)
			}
		}
	}
}

// serveDownstream handles one request at a time, and replies only to polls and barriers.
func (f *fakeQueues) serveDownstream(stream pb.Kubemq_QueuesDownstreamServer) error {
	transactions := map[string]*fakeTransaction{}
	f.mu.Lock()
	f.stats.totalStreams++
	f.stats.openStreams++
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.stats.openStreams--
		for _, t := range transactions {
			f.closeTransactionLocked(t)
		}
	}()
	return relayStream(stream.Recv, func(request *pb.QueuesDownstreamRequest) error {
		response := &pb.QueuesDownstreamResponse{RefRequestId: request.RequestID, RequestTypeData: request.RequestTypeData}
		switch t := transactions[request.RefTransactionId]; {
		case stream.Context().Err() != nil:
			return stream.Context().Err() // a request sent just before the stream is canceled is lost
		case request.RequestTypeData == pb.QueuesDownstreamRequestType_Get:
			t = f.handlePoll(request)
			response.TransactionId, response.Messages = rand.Text(), t.reply
			transactions[response.TransactionId] = t
		case t == nil:
			response.IsError, response.Error = true, "transaction is completed or transaction id not found"
		default:
			f.handleSettlement(t, request)
			return nil
		}
		return stream.Send(response)
	})
}

func (f *fakeQueues) handleSettlement(t *fakeTransaction, request *pb.QueuesDownstreamRequest) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch request.RequestTypeData {
	case pb.QueuesDownstreamRequestType_AckRange:
		for _, sequence := range request.SequenceRange {
			delete(t.unacked, sequence)
		}
		t.queue.dispatchMessagesLocked()
	case pb.QueuesDownstreamRequestType_CloseByClient:
		f.closeTransactionLocked(t)
	default:
		panic("unexpected request type, such as a nack, which counts towards discarding a message: " + request.RequestTypeData.String())
	}
}
