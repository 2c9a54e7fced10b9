package grpcapi

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/internal/batchqueue"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

const defaultVisibilityTimeout = time.Minute

// messageTransaction is a StreamQueueMessage stream, which leases one queue message until
// a visibility timeout. Only the ClientID of the ReceiveMessage request is authenticated,
// because the SDK sets the ClientID of later requests to the message's sender.
type messageTransaction struct {
	call      *native.Call
	requests  *batchqueue.Queue[*pb.StreamQueueMessagesRequest]
	consumer  *native.Consumer
	leased    []backend.Job // nil, or one message
	visibleAt time.Time
	finished  bool
}

func serveMessageTransaction(call *native.Call, stream pb.Kubemq_StreamQueueMessageServer) error {
	t := &messageTransaction{call: call, requests: startBatchReader(call, stream.Recv)}
	defer func() { _ = t.finish() }() // if a message was settled, handleRequest has reported this error
	for {
		requests, err := t.waitForRequests()
		if errors.Is(err, errVisibilityExpired) {
			response := &pb.StreamQueueMessagesResponse{StreamRequestTypeData: pb.StreamRequestType_ModifyVisibility}
			response.IsError, response.Error = toErrorFields(cmp.Or(t.consumer.Reject(t.leased), err))
			return stream.Send(response)
		} else if err != nil {
			return ignoreEOF(err)
		}
		for _, request := range requests {
			response := &pb.StreamQueueMessagesResponse{RequestID: request.RequestID, StreamRequestTypeData: request.StreamRequestTypeData}
			err := t.handleRequest(request, response)
			if native.IsUnauthenticated(err) {
				return err
			}
			response.IsError, response.Error = toErrorFields(err)
			if err := stream.Send(response); err != nil || t.finished {
				return ignoreEOF(err)
			}
		}
	}
}

func (t *messageTransaction) waitForRequests() ([]*pb.StreamQueueMessagesRequest, error) {
	if t.leased == nil {
		return t.requests.Take(t.call.Context, nil)
	}
	ctx, cancel := context.WithDeadlineCause(t.call.Context, t.visibleAt, errVisibilityExpired)
	defer cancel()
	return t.requests.Take(ctx, nil)
}

// finish ends the transaction, and waits until its settlement is synced.
func (t *messageTransaction) finish() error {
	t.finished = true
	if t.consumer == nil {
		return nil
	}
	return t.consumer.Close()
}

func (t *messageTransaction) handleRequest(request *pb.StreamQueueMessagesRequest, response *pb.StreamQueueMessagesResponse) (err error) {
	switch kind := request.StreamRequestTypeData; {
	case request.VisibilitySeconds < 0:
		return errVisibility
	case kind == pb.StreamRequestType_ReceiveMessage && t.leased != nil:
		return errAlreadyLeased
	case kind == pb.StreamRequestType_ReceiveMessage:
		response.Message, err = t.receiveMessage(request)
		t.finished = err != nil // the SDK abandons the stream after such an error
		return err
	case t.leased == nil:
		return errNoLeasedMessage
	case kind == pb.StreamRequestType_ModifyVisibility:
		t.setVisibilityTimeout(request.VisibilitySeconds)
		return nil
	case kind == pb.StreamRequestType_ResendMessage:
		_, err = t.consumer.Replace(t.leased, native.CopyMessages(t.leased, request.Channel))
	case kind == pb.StreamRequestType_SendModifiedMessage:
		err = t.replaceMessage(request.ModifiedMessage)
	case kind != pb.StreamRequestType_AckMessage && kind != pb.StreamRequestType_RejectMessage:
		return errStreamRequestType
	case request.RefSequence != t.leased[0].Sequence:
		return errUnknownSequence
	case kind == pb.StreamRequestType_AckMessage:
		err = t.consumer.Ack(t.leased)
	default:
		err = t.consumer.Reject(t.leased)
	}
	if err != nil {
		return err
	}
	return t.finish()
}

func (t *messageTransaction) receiveMessage(request *pb.StreamQueueMessagesRequest) (_ *pb.QueueMessage, err error) {
	t.consumer, err = native.NewConsumer(t.call, request.ClientID, request.Channel)
	if err != nil {
		return nil, err
	}
	t.leased, err = t.consumer.Poll(t.call.Context, 1, fromSeconds(request.WaitTimeSeconds))
	if t.leased == nil {
		return nil, cmp.Or(err, error(errQueueEmpty))
	}
	t.setVisibilityTimeout(request.VisibilitySeconds)
	return buildDeliveries(t.consumer, t.leased)[0], nil
}

func (t *messageTransaction) setVisibilityTimeout(seconds int32) {
	t.visibleAt = time.Now().Add(cmp.Or(fromSeconds(seconds), defaultVisibilityTimeout))
}

func (t *messageTransaction) replaceMessage(modified *pb.QueueMessage) error {
	if modified == nil {
		return errNoModifiedMessage
	}
	modified.ClientID = t.consumer.Access.ClientID
	_, message, err := parseQueueMessage(modified)
	if err == nil {
		_, err = t.consumer.Replace(t.leased, []backend.Message{message})
	}
	return err
}
