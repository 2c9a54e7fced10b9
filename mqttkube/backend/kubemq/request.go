package kubemq

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func checkRequestPattern(pattern topic.Pattern) error {
	if pattern != topic.Commands && pattern != topic.Queries {
		return fmt.Errorf("kubemq: the pattern %v does not support requests", pattern)
	}
	return nil
}

// Request makes one gRPC call for each request. KubeMQ does not report that no
// responder exists, so such a request fails only at its deadline.
func (b *Backend) Request(ctx context.Context, pattern topic.Pattern, request *backend.Message, done func(backend.Response, error)) error {
	deadline, ok := ctx.Deadline()
	if !ok {
		return errors.New("kubemq: the context of a request must have a deadline")
	}
	conn, err := b.currentConnection()
	if err := errors.Join(checkRequestPattern(pattern), checkMessage(pattern, request), err); err != nil {
		return err
	}
	wireRequest := kubewire.ToRequest(pattern, new(request.Clone()), b.options.ClientID, time.Until(deadline))
	started := b.tasks.TryGo(func() {
		callCtx, cancel := conn.newCallContext(ctx)
		defer cancel()
		response, err := conn.stub.SendRequest(callCtx, wireRequest, callOptions...)
		switch {
		case err == nil:
			done(kubewire.FromResponse(response), nil)
		case !time.Now().Before(deadline):
			done(backend.Response{}, context.DeadlineExceeded)
		case conn.isMQTTKubeServer && strings.Contains(err.Error(), backend.ErrNoResponder.Error()):
			done(backend.Response{}, backend.ErrNoResponder)
		default:
			done(backend.Response{}, conn.diagnoseError(ctx, err))
		}
	})
	if !started {
		return errClosed
	}
	return nil
}

// Respond opens one gRPC stream, as Subscribe does. It replaces the Sender of each response with Options.ClientID.
func (b *Backend) Respond(ctx context.Context, source backend.Source, handle backend.Responder) (func(), error) {
	if err := checkRequestPattern(source.Pattern); err != nil {
		return nil, err
	}
	s := newSubscription(b.connector, source)
	return s.start(ctx, func(ctx context.Context, conn *connection, subscribe *pb.Subscribe, onOpen func(grpc.ClientStream)) error {
		stream, err := conn.stub.SubscribeToRequests(ctx, subscribe, callOptions...)
		if err != nil {
			return err
		}
		onOpen(stream)
		return receiveAll(stream.Recv, func(request *pb.Request) error {
			if s.ctx.Err() == nil {
				b.handleRequest(request, handle)
			}
			return s.ctx.Err()
		})
	})
}

func (b *Backend) handleRequest(request *pb.Request, handle backend.Responder) {
	ctx, cancel := context.WithTimeout(b.rootCtx, time.Duration(request.Timeout)*time.Millisecond)
	// The reply function keeps these fields only, so that the request's body can be freed.
	replyTo := &pb.Request{RequestID: request.RequestID, ReplyChannel: request.ReplyChannel, Channel: request.Channel}
	handle(ctx, new(kubewire.FromRequest(request)), func(response backend.Response) {
		response.Sender = b.options.ClientID
		conn, err := b.currentConnection()
		sendResponse := func() {
			defer cancel()
			_, err := conn.stub.SendResponse(conn.addMetadata(ctx), kubewire.ToResponse(response, replyTo), callOptions...)
			if err != nil && ctx.Err() == nil {
				b.log.Warn("KubeMQ did not take a response", "channel", replyTo.Channel, "error", err)
			}
		}
		if err != nil || !b.tasks.TryGo(sendResponse) {
			cancel()
		}
	})
}
