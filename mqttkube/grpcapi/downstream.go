package grpcapi

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"golang.org/x/sync/errgroup"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The limits of one QueuesDownstream stream. A Get is refused beyond either of the first two.
const (
	maxDownstreamTasks = 4096
	maxUnsettledBytes  = 256 << 20
	// maxCachedConsumers is how many consumers stay open between transactions, because closing one waits for a sync.
	maxCachedConsumers = 64
	// unsettledEntryBytes estimates the memory that an unsettled message uses in addition to its encoding.
	unsettledEntryBytes = 256
)

// downstream is a QueuesDownstream stream. Its requests take effect in order,
// except that each Get polls on its own goroutine, so that it delays no other request.
type downstream struct {
	call    *native.Call
	bus     Bus
	stream  pb.Kubemq_QueuesDownstreamServer
	sendMu  sync.Mutex
	pollCtx context.Context // ends when the client has sent its last request
	// tasks bounds the goroutines. Their errors are ignored: Recv also reports a broken stream,
	// and the bus later records the settlements that Consumer.Close could not.
	tasks errgroup.Group

	mu             sync.Mutex
	consumers      map[shim.Access]*sharedConsumer
	transactions   map[string]*batchTransaction
	unsettledBytes int
}

// sharedConsumer is a consumer with the number of polls and transactions that use it.
type sharedConsumer struct {
	*native.Consumer
	refCount int
}

// batchTransaction holds the unsettled messages of one Get, by sequence.
type batchTransaction struct {
	consumer *sharedConsumer
	jobs     map[int64]backend.Job
	bytes    int
}

func serveDownstream(call *native.Call, bus Bus, stream pb.Kubemq_QueuesDownstreamServer) (err error) {
	pollCtx, cancelPolls := context.WithCancel(call.Context)
	d := &downstream{
		call: call, bus: bus, stream: stream, pollCtx: pollCtx,
		consumers: map[shim.Access]*sharedConsumer{}, transactions: map[string]*batchTransaction{},
	}
	d.tasks.SetLimit(maxDownstreamTasks)
	for err == nil {
		err = d.handleNextRequest()
	}
	err = ignoreEOF(err)
	if native.IsUnauthenticated(err) {
		call.Cancel(err)
	}
	cancelPolls()
	_ = d.tasks.Wait()
	for _, consumer := range d.consumers {
		err = cmp.Or(err, consumer.Close())
	}
	return err
}

// handleNextRequest responds only to Get, ActiveOffsets and TransactionStatus, and to a request that fails.
func (d *downstream) handleNextRequest() error {
	request, err := d.stream.Recv()
	if err != nil {
		return err
	}
	response := &pb.QueuesDownstreamResponse{
		TransactionId: request.RefTransactionId, RefRequestId: request.RequestID, RequestTypeData: request.RequestTypeData,
	}
	switch request.RequestTypeData {
	case pb.QueuesDownstreamRequestType_Get:
		response.TransactionId = kubewire.EnsureID("")
		err = d.startPoll(request, response)
	case pb.QueuesDownstreamRequestType_ActiveOffsets, pb.QueuesDownstreamRequestType_TransactionStatus:
		d.reportTransaction(response)
	default:
		err = d.settleMessages(request)
	}
	if err == nil || native.IsUnauthenticated(err) {
		return err
	}
	return d.sendResponse(response, err)
}

func (d *downstream) sendResponse(response *pb.QueuesDownstreamResponse, err error) error {
	response.IsError, response.Error = toErrorFields(err)
	d.sendMu.Lock()
	defer d.sendMu.Unlock()
	return d.stream.Send(response)
}

// runTask runs task on a new goroutine or, if maxDownstreamTasks are running, on the caller's.
func (d *downstream) runTask(task func() error) {
	if !d.tasks.TryGo(task) {
		_ = task()
	}
}

func (d *downstream) startPoll(request *pb.QueuesDownstreamRequest, response *pb.QueuesDownstreamResponse) error {
	consumer, err := d.acquireConsumer(request.ClientID, request.Channel)
	if err != nil {
		return err
	}
	started := d.tasks.TryGo(func() error {
		defer d.releaseConsumer(consumer)
		limit := cmp.Or(max(request.MaxItems, 0), native.MaxPollMessages)
		jobs, pollErr := consumer.Poll(d.pollCtx, limit, time.Duration(request.WaitTimeout)*time.Millisecond)
		response.Messages = buildDeliveries(consumer.Consumer, jobs)
		if len(jobs) > 0 && !request.AutoAck {
			d.openTransaction(response.TransactionId, consumer, jobs, response.Size())
		}
		// If sending or acknowledging fails, the stream or the bus has ended, which requeues the messages.
		if err := d.sendResponse(response, pollErr); err != nil || !request.AutoAck {
			return err
		}
		return consumer.Ack(jobs)
	})
	if !started {
		d.releaseConsumer(consumer)
		return errDownstreamLimit
	}
	return nil
}

// acquireConsumer authorizes a Get, and returns the stream's consumer for clientID and channel.
func (d *downstream) acquireConsumer(clientID, channel string) (*sharedConsumer, error) {
	access := shim.Access{ClientID: clientID, Pattern: topic.Queues, Channel: channel}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.unsettledBytes >= maxUnsettledBytes {
		return nil, errDownstreamLimit
	}
	shared := d.consumers[access]
	if shared == nil {
		consumer, err := native.NewConsumer(d.call, clientID, channel)
		if err != nil {
			return nil, err
		}
		shared = &sharedConsumer{Consumer: consumer}
		d.consumers[access] = shared
	} else if err := d.call.Authorize(access); err != nil {
		return nil, err
	}
	shared.refCount++
	return shared, nil
}

func (d *downstream) releaseConsumer(consumer *sharedConsumer) {
	d.mu.Lock()
	consumer.refCount--
	shouldClose := consumer.refCount == 0 && len(d.consumers) > maxCachedConsumers
	if shouldClose {
		delete(d.consumers, consumer.Access)
	}
	d.mu.Unlock()
	if shouldClose {
		d.runTask(consumer.Close)
	}
}

func (d *downstream) openTransaction(id string, consumer *sharedConsumer, jobs []backend.Job, encodedBytes int) {
	t := &batchTransaction{
		consumer: consumer, jobs: make(map[int64]backend.Job, len(jobs)), bytes: encodedBytes + len(jobs)*unsettledEntryBytes,
	}
	for _, job := range jobs {
		t.jobs[int64(job.Sequence)] = job
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.transactions[id] = t
	d.unsettledBytes += t.bytes
	consumer.refCount++
}

func (d *downstream) findTransaction(id string) *batchTransaction {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.transactions[id]
}

// reportTransaction responds after all earlier acknowledgements are synced, so a client can use it as a barrier.
func (d *downstream) reportTransaction(response *pb.QueuesDownstreamResponse) {
	var err error
	if t := d.findTransaction(response.TransactionId); t != nil {
		response.ActiveOffsets = slices.Sorted(maps.Keys(t.jobs))
	} else if response.RequestTypeData == pb.QueuesDownstreamRequestType_TransactionStatus {
		response.TransactionComplete = true
	} else {
		err = errUnknownTransaction
	}
	d.runTask(func() error { return d.sendResponse(response, cmp.Or(d.bus.Sync(), err)) })
}

func (d *downstream) settleMessages(request *pb.QueuesDownstreamRequest) (err error) {
	kind := request.RequestTypeData
	t := d.findTransaction(request.RefTransactionId)
	switch {
	case kind < pb.QueuesDownstreamRequestType_AckAll || kind > pb.QueuesDownstreamRequestType_CloseByClient:
		return errStreamRequestType
	case t == nil && kind == pb.QueuesDownstreamRequestType_CloseByClient:
		return nil
	case t == nil:
		return errUnknownTransaction
	}
	jobs, sequenceErr := t.takeJobs(request)
	switch kind {
	case pb.QueuesDownstreamRequestType_AckAll, pb.QueuesDownstreamRequestType_AckRange:
		err = t.consumer.Ack(jobs)
	case pb.QueuesDownstreamRequestType_NAckAll, pb.QueuesDownstreamRequestType_NAckRange:
		err = t.consumer.Reject(jobs)
	case pb.QueuesDownstreamRequestType_CloseByClient:
		err = t.consumer.Requeue(jobs)
	default:
		// The SDK treats a message as settled even after an error, so one that cannot be moved is requeued.
		unsettled, replaceErr := t.consumer.Replace(jobs, native.CopyMessages(jobs, request.ReQueueChannel))
		err = cmp.Or(replaceErr, t.consumer.Requeue(unsettled))
	}
	if len(t.jobs) == 0 {
		d.mu.Lock()
		delete(d.transactions, request.RefTransactionId)
		d.unsettledBytes -= t.bytes
		d.mu.Unlock()
		d.releaseConsumer(t.consumer)
	}
	return cmp.Or(err, sequenceErr)
}

// takeJobs removes and returns the messages that request selects. An unknown sequence sets err, but does not affect the others.
func (t *batchTransaction) takeJobs(request *pb.QueuesDownstreamRequest) (jobs []backend.Job, err error) {
	sequences := request.SequenceRange
	switch request.RequestTypeData {
	case pb.QueuesDownstreamRequestType_AckRange, pb.QueuesDownstreamRequestType_NAckRange, pb.QueuesDownstreamRequestType_ReQueueRange:
	default:
		sequences = slices.Sorted(maps.Keys(t.jobs))
	}
	jobs = make([]backend.Job, 0, min(len(sequences), len(t.jobs)))
	for _, sequence := range sequences {
		if job, ok := t.jobs[sequence]; ok {
			jobs = append(jobs, job)
			delete(t.jobs, sequence)
		} else {
			err = errUnknownSequence
		}
	}
	return jobs, err
}
