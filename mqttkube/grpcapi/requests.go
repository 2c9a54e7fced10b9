package grpcapi

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// managementChannel receives the SDKs' requests to create, list and delete channels.
const managementChannel = "kubemq.cluster.internal.requests"

// requestExtras carries the fields that the bus lacks (spans and the response's timestamp) between
// two gRPC clients. It is a value of the request's context, which the bus passes to responders.
type requestExtras struct {
	span          []byte
	firstResponse atomic.Pointer[pb.Response]
}

type requestExtrasKey struct{}

func (h *handler) SendRequest(ctx context.Context, request *pb.Request) (*pb.Response, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.Response, error) {
		pattern, err := validateRequest(call, request)
		if err != nil {
			return nil, err
		}
		request.RequestID = kubewire.EnsureID(request.RequestID)
		extras := &requestExtras{span: request.Span}
		timeout := time.Duration(request.Timeout) * time.Millisecond
		ctx, cancel := context.WithTimeout(context.WithValue(call.Context, requestExtrasKey{}, extras), timeout)
		defer cancel()

		var busResponse backend.Response
		done := make(chan error, 1)
		err = h.bus.Request(ctx, pattern, new(kubewire.FromRequest(request)), func(response backend.Response, err error) {
			busResponse = response
			done <- err
		})
		if err == nil {
			err = <-done
		}
		switch {
		case errors.Is(err, backend.ErrNoResponder):
			return nil, errNoResponder
		case errors.Is(err, context.DeadlineExceeded):
			return nil, errRequestTimeout
		case err != nil:
			return nil, err
		}
		response := kubewire.ToResponse(busResponse, request)
		if original := extras.firstResponse.Load(); original != nil && original.ClientID == busResponse.Sender {
			response.Timestamp, response.Span = original.Timestamp, original.Span
		}
		return response, nil
	})
}

// validateRequest authorizes and validates request, and returns its pattern.
func validateRequest(call *native.Call, request *pb.Request) (topic.Pattern, error) {
	pattern := topic.Commands
	if request.RequestTypeData == pb.Request_Query {
		pattern = topic.Queries
	} else if request.RequestTypeData != pb.Request_Command {
		return pattern, errRequestType
	}
	switch err := call.Authorize(shim.Access{ClientID: request.ClientID, Pattern: pattern, Channel: request.Channel, Write: true}); {
	case err != nil:
		return pattern, err
	case request.Channel == managementChannel:
		return pattern, errManagement
	case request.Timeout <= 0:
		return pattern, errInvalidTimeout
	case len(request.Body) == 0 && request.Metadata == "":
		return pattern, errEmptyRequest
	case request.CacheKey != "":
		return pattern, errCacheKey
	}
	return pattern, nil
}

func (h *handler) SubscribeToRequests(request *pb.Subscribe, stream pb.Kubemq_SubscribeToRequestsServer) error {
	return h.serveSubscription(request, stream, map[pb.Subscribe_SubscribeType]topic.Pattern{
		pb.Subscribe_Commands: topic.Commands, pb.Subscribe_Queries: topic.Queries,
	})
}

func (s *subscriptionStream) EncodeRequest(ctx context.Context, pattern topic.Pattern, m *backend.Message, replyChannel string) []byte {
	deadline, _ := ctx.Deadline()
	request := kubewire.ToRequest(pattern, m, m.Sender, time.Until(deadline))
	request.RequestID = kubewire.EnsureID(request.RequestID)
	request.ReplyChannel = replyChannel
	if extras, ok := ctx.Value(requestExtrasKey{}).(*requestExtras); ok {
		request.Span = extras.span
	}
	encoded, _ := request.Marshal() // never fails
	return encoded
}

// SendResponse accepts and drops a response to a request that has ended, as KubeMQ
// does, because a responder cannot know that another one has already responded.
func (h *handler) SendResponse(ctx context.Context, response *pb.Response) (*pb.Empty, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.Empty, error) {
		switch err := call.Authenticate(response.ClientID); {
		case err != nil:
			return nil, err
		case response.ClientID == "":
			return nil, native.ErrEmptyClientID
		case response.ReplyChannel == "":
			return nil, errEmptyReplyChannel
		case response.RequestID == "":
			return nil, errEmptyRequestID
		}
		inbox, err := native.TakeInbox(call, response.ClientID, response.ReplyChannel)
		if inbox != nil {
			extras, fromGRPC := inbox.Context.Value(requestExtrasKey{}).(*requestExtras)
			if !fromGRPC || extras.firstResponse.CompareAndSwap(nil, response) {
				inbox.Reply(kubewire.FromResponse(response))
			}
		}
		return &pb.Empty{}, err
	})
}
