package kubemq

import (
	"context"
	"errors"
	"io"
	"strconv"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
)

// KubeMQ keeps every closed transaction, bodies included, in memory until its stream ends.
// A stream is therefore rotated when it reaches one of these limits.
const (
	maxStreamPolls = 1000
	maxStreamBytes = 32 << 20
)

const (
	pollType    = pb.QueuesDownstreamRequestType_Get
	barrierType = pb.QueuesDownstreamRequestType_ActiveOffsets
)

// downstream is a QueuesDownstream stream. KubeMQ handles its requests one at a
// time, and replies only to polls, barriers and failed requests.
type downstream struct {
	conn    *connection
	channel string
	client  pb.Kubemq_QueuesDownstreamClient
	cancel  context.CancelFunc
	// replies receives the replies to polls and barriers. It is closed when the stream fails with err.
	replies chan *pb.QueuesDownstreamResponse
	err     error

	requestCount, pollCount, receivedBytes int
	// hasUnconfirmedAcks means that acknowledgements were sent after the last barrier.
	hasUnconfirmedAcks bool
}

func openDownstream(conn *connection, channel string) (*downstream, error) {
	ctx, cancel := context.WithCancel(conn.addMetadata(conn.ctx))
	client, err := conn.stub.QueuesDownstream(ctx, callOptions...)
	if err != nil {
		cancel()
		return nil, err
	}
	d := &downstream{conn: conn, channel: channel, client: client, cancel: cancel, replies: make(chan *pb.QueuesDownstreamResponse, 4)}
	conn.tasks.Go(func() {
		defer close(d.replies)
		d.err = receiveAll(client.Recv, func(reply *pb.QueuesDownstreamResponse) error {
			if reply.RequestTypeData == pollType || reply.RequestTypeData == barrierType {
				d.replies <- reply // never blocks: at most one poll and two barriers are outstanding
			}
			return nil
		})
		if errors.Is(d.err, io.EOF) {
			d.err = errors.New("the server ended the queue's stream")
		}
	})
	return d, nil
}

func (d *downstream) needsRotation() bool {
	return d.pollCount >= maxStreamPolls || d.receivedBytes >= maxStreamBytes
}

func (d *downstream) sendRequest(request *pb.QueuesDownstreamRequest) {
	d.requestCount++
	request.RequestID = strconv.Itoa(d.requestCount)
	request.ClientID = d.conn.options.ClientID
	request.Channel = d.channel
	_ = d.client.Send(request) // a failure also closes replies
}

func (d *downstream) sendPoll(size int, waitTime time.Duration) {
	d.pollCount++
	waitMillis := int32(min(waitTime, time.Minute).Milliseconds())
	d.sendRequest(&pb.QueuesDownstreamRequest{RequestTypeData: pollType, MaxItems: int32(size), WaitTimeout: waitMillis})
}

func (d *downstream) sendAcks(transactionID string, sequences []int64) {
	if len(sequences) > 0 {
		d.hasUnconfirmedAcks = true
		d.sendRequest(&pb.QueuesDownstreamRequest{
			RequestTypeData: pb.QueuesDownstreamRequestType_AckRange, RefTransactionId: transactionID, SequenceRange: sequences,
		})
	}
}

// sendClose returns a transaction's unacknowledged messages to the head of the queue, with their delivery counts unchanged.
func (d *downstream) sendClose(transactionID string) {
	d.sendRequest(&pb.QueuesDownstreamRequest{RequestTypeData: pb.QueuesDownstreamRequestType_CloseByClient, RefTransactionId: transactionID})
}

// waitForBarrier returns when the server has handled every earlier request. If an
// interrupted poll returns meanwhile, it closes that poll's transaction.
func (d *downstream) waitForBarrier() error {
	outstanding := 0
	sendBarrier := func() {
		// No transaction has this id, and the server's error reply is the confirmation.
		d.sendRequest(&pb.QueuesDownstreamRequest{RequestTypeData: barrierType, RefTransactionId: "barrier"})
		outstanding++
	}
	ctx, cancel := context.WithTimeout(d.conn.ctx, 2*d.conn.options.Timeout)
	defer cancel()
	sendBarrier()
	for outstanding > 0 {
		select {
		case reply, ok := <-d.replies:
			switch {
			case !ok:
				return d.err
			case reply.RequestTypeData == pollType:
				d.sendClose(reply.TransactionId)
				sendBarrier()
			default:
				outstanding--
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	d.hasUnconfirmedAcks = false
	return nil
}
