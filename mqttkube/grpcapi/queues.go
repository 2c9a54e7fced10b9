package grpcapi

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// emptyPolicy is set on every delivery, because the SDK dereferences the policy without a nil check.
var emptyPolicy = &pb.QueueMessagePolicy{}

func fromSeconds(seconds int32) time.Duration { return time.Duration(seconds) * time.Second }

// parseQueueMessage converts wire and applies its policy. It returns the message even with
// an error, because an authorization error for its channel takes precedence.
func parseQueueMessage(wire *pb.QueueMessage) (clientID string, message backend.Message, err error) {
	wire.MessageID = kubewire.EnsureID(wire.MessageID)
	message = kubewire.FromQueueMessage(wire)
	switch policy := wire.Policy; {
	case policy.GetDelaySeconds() != 0:
		err = errDelay
	case policy.GetMaxReceiveCount() != 0 || policy.GetMaxReceiveQueue() != "":
		err = errMaxReceive
	case wire.Topic != "" || wire.Partition != 0 || wire.PartitionKey != "":
		err = errPartition
	case policy.GetExpirationSeconds() < 0:
		err = errExpiration
	case policy.GetExpirationSeconds() > 0:
		if expires := time.Now().Add(fromSeconds(policy.ExpirationSeconds)); message.Expires.IsZero() || expires.Before(message.Expires) {
			message.Expires = expires
		}
	}
	return wire.ClientID, message, err
}

func buildDeliveries(consumer *native.Consumer, jobs []backend.Job) []*pb.QueueMessage {
	deliveries := make([]*pb.QueueMessage, len(jobs))
	for i := range jobs {
		deliveries[i] = kubewire.ToQueueDelivery(&jobs[i].Message)
		deliveries[i].Policy = emptyPolicy
	}
	for i, rejections := range consumer.CountRejections(jobs) {
		deliveries[i].Attributes.ReceiveCount += rejections
	}
	return deliveries
}

// publishQueueMessages returns a result for each of messages. It fails only if authentication does.
func publishQueueMessages(call *native.Call, messages []*pb.QueueMessage) ([]*pb.SendQueueMessageResult, error) {
	published, err := native.Publish(call, topic.Queues, messages, parseQueueMessage)
	results := make([]*pb.SendQueueMessageResult, len(published))
	storage := make([]pb.SendQueueMessageResult, len(published)) // one allocation for all results
	for i, outcome := range published {
		result := &storage[i]
		results[i] = result
		result.MessageID = messages[i].MessageID
		result.IsError, result.Error = toErrorFields(outcome.Err)
		if outcome.Err == nil {
			result.SentAt, result.ExpirationAt = kubewire.ToUnixNanos(outcome.Message.Time), kubewire.ToUnixNanos(outcome.Message.Expires)
		}
	}
	return results, err
}

func (h *handler) SendQueueMessage(ctx context.Context, message *pb.QueueMessage) (*pb.SendQueueMessageResult, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.SendQueueMessageResult, error) {
		results, err := publishQueueMessages(call, []*pb.QueueMessage{message})
		if err != nil {
			return nil, err
		}
		return results[0], nil
	})
}

func (h *handler) SendQueueMessagesBatch(ctx context.Context,
	request *pb.QueueMessagesBatchRequest) (*pb.QueueMessagesBatchResponse, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.QueueMessagesBatchResponse, error) {
		results, err := publishQueueMessages(call, request.Messages)
		return &pb.QueueMessagesBatchResponse{
			BatchID: kubewire.EnsureID(request.BatchID), Results: results,
			HaveErrors: slices.ContainsFunc(results, (*pb.SendQueueMessageResult).GetIsError),
		}, err
	})
}

// QueuesUpstream publishes all requests that have arrived as one batch, and responds to them in order.
func (h *handler) QueuesUpstream(stream pb.Kubemq_QueuesUpstreamServer) error {
	return runStream(stream.Context(), h, func(call *native.Call) error {
		return forEachBatch(call, stream.Recv, func(requests []*pb.QueuesUpstreamRequest) error {
			var messages []*pb.QueueMessage
			for _, request := range requests {
				messages = append(messages, request.Messages...)
			}
			results, err := publishQueueMessages(call, messages)
			for i := 0; i < len(requests) && err == nil; i++ {
				count := len(requests[i].Messages)
				response := &pb.QueuesUpstreamResponse{RefRequestID: requests[i].RequestID, Results: results[:count]}
				results = results[count:]
				if count == 0 {
					response.IsError, response.Error = toErrorFields(errEmptyBatch)
				}
				err = stream.Send(response)
			}
			return err
		})
	})
}

func (h *handler) QueuesDownstream(stream pb.Kubemq_QueuesDownstreamServer) error {
	return runStream(stream.Context(), h, func(call *native.Call) error { return serveDownstream(call, h.bus, stream) })
}

func (h *handler) StreamQueueMessage(stream pb.Kubemq_StreamQueueMessageServer) error {
	return runStream(stream.Context(), h, func(call *native.Call) error { return serveMessageTransaction(call, stream) })
}

// ReceiveQueueMessages has no acknowledgement: it removes the messages that it returns, unless IsPeak is set.
func (h *handler) ReceiveQueueMessages(ctx context.Context,
	request *pb.ReceiveQueueMessagesRequest) (*pb.ReceiveQueueMessagesResponse, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.ReceiveQueueMessagesResponse, error) {
		messages, err := pullMessages(call, request)
		response := &pb.ReceiveQueueMessagesResponse{
			RequestID: request.RequestID, Messages: messages, MessagesReceived: int32(len(messages)), IsPeak: request.IsPeak,
		}
		response.IsError, response.Error = toErrorFields(err)
		return response, onlyUnauthenticated(err)
	})
}

func pullMessages(call *native.Call, request *pb.ReceiveQueueMessagesRequest) ([]*pb.QueueMessage, error) {
	consumer, err := native.NewConsumer(call, request.ClientID, request.Channel)
	if err != nil {
		return nil, err
	}
	// Close waits for a sync. The response must not, or the client could time out and lose the messages.
	defer call.Go(func() { _ = consumer.Close() })
	if request.MaxNumberOfMessages <= 0 {
		return nil, errMaxMessages
	}
	jobs, err := consumer.Poll(call.Context, request.MaxNumberOfMessages, fromSeconds(request.WaitTimeSeconds))
	if err != nil {
		return nil, err
	}
	deliveries := buildDeliveries(consumer, jobs)
	settle := consumer.Ack
	if request.IsPeak {
		settle = consumer.Requeue
	}
	if err := settle(jobs); err != nil {
		return nil, err
	}
	return deliveries, nil
}

func (h *handler) AckAllQueueMessages(ctx context.Context, request *pb.AckAllQueueMessagesRequest) (*pb.AckAllQueueMessagesResponse, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.AckAllQueueMessagesResponse, error) {
		response := &pb.AckAllQueueMessagesResponse{RequestID: request.RequestID}
		err := call.Authorize(shim.Access{ClientID: request.ClientID, Pattern: topic.Queues, Channel: request.Channel})
		if err == nil {
			response.AffectedMessages, err = h.bus.Purge(request.Channel)
		}
		response.IsError, response.Error = toErrorFields(err)
		return response, onlyUnauthenticated(err)
	})
}

// QueuesInfo has no ClientID field, so it is authenticated and authorized with an empty client id.
func (h *handler) QueuesInfo(ctx context.Context, request *pb.QueuesInfoRequest) (*pb.QueuesInfoResponse, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.QueuesInfoResponse, error) {
		if err := call.Authenticate(""); err != nil {
			return nil, err
		}
		var channels []string
		if request.QueueName != "" {
			channels = slices.Compact(slices.Sorted(strings.SplitSeq(request.QueueName, ";")))
		}
		queues, err := h.bus.Queues(channels...)
		info := &pb.QueuesInfo{}
		for _, queue := range queues {
			if !call.PolicyAllows(shim.Access{Pattern: topic.Queues, Channel: queue.Channel, Identity: call.LookupIdentity("")}) {
				continue
			}
			sent, waiting := int64(queue.Last), int64(queue.Jobs)
			info.Queues = append(info.Queues, &pb.QueueInfo{
				Name: queue.Channel, Messages: waiting, Bytes: queue.Bytes, FirstSequence: int64(queue.First), LastSequence: sent,
				Sent: sent, Delivered: sent - waiting, Waiting: waiting, Subscribers: int64(queue.Consumers),
			})
			info.TotalQueue++
			info.Sent += sent
			info.Delivered += sent - waiting
			info.Waiting += waiting
		}
		return &pb.QueuesInfoResponse{RefRequestID: request.RequestID, Info: info}, err
	})
}
