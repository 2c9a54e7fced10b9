package kubemq_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
)

// fakeServer is a proxy for package grpcapi that behaves like KubeMQ 2.4. Its subscriptions become
// active late and without a signal, it drops and repeats stored events, and it reorders queue batches.
// fakeQueues implements its queues.
type fakeServer struct {
	pb.KubemqServer // nil, so a call that the back end must not make panics
	*fakeQueues
	bus      *embedded.Bus
	upstream pb.KubemqClient

	// clockSkew is how far the server's clock is ahead.
	clockSkew time.Duration
	// dropSequence is the sequence of a stored event that is dropped once, after its stream has stalled.
	dropSequence atomic.Uint64
	// discardEvents simulates a closed internal connection: every event is lost, and only SendEvent reports that.
	discardEvents atomic.Bool
	// onBatchResponse, if set, may modify the response to a queue batch, or delay it until ctx ends.
	onBatchResponse func(ctx context.Context, response *pb.QueueMessagesBatchResponse)

	usedClientIDs sync.Map
}

const (
	subscribeDelay = 15 * time.Millisecond
	// storeSubscribeDelay is longer than a probe, which uses commands, can detect.
	storeSubscribeDelay = 10 * subscribeDelay
)

func newFakeServer(t testing.TB) *fakeServer {
	return &fakeServer{fakeQueues: &fakeQueues{queues: map[string]*fakeQueue{}}, bus: newEmbeddedBus(t)}
}

func startFakeServer(t testing.TB) (address string) {
	address, _ = newFakeServer(t).start(t)
	return address
}

// start starts or restarts the server. Its messages persist across restarts.
func (f *fakeServer) start(t testing.TB) (address string, stop func()) {
	upstreamAddress, stopUpstream := serveAPI(t, f.bus, grpcapi.Options{})
	f.upstream = dialStub(t, upstreamAddress)
	listener := newListener(t)
	grpcServer := grpc.NewServer(grpc.MaxRecvMsgSize(100<<20), grpc.WaitForHandlers(true))
	pb.RegisterKubemqServer(grpcServer, f)
	go grpcServer.Serve(listener) //nolint:errcheck // it ends with Stop
	stop = func() {
		grpcServer.Stop()
		stopUpstream()
	}
	t.Cleanup(stop)
	return listener.Addr().String(), stop
}

func (f *fakeServer) Ping(context.Context, *pb.Empty) (*pb.PingResult, error) {
	return &pb.PingResult{Version: "v2.4.0", ServerStartTime: 1, ServerUpTimeSeconds: time.Now().Add(f.clockSkew).Unix() - 1}, nil
}

func (f *fakeServer) SendEvent(ctx context.Context, event *pb.Event) (*pb.Result, error) {
	if f.discardEvents.Load() {
		return &pb.Result{EventID: event.EventID, Error: "nats: connection closed"}, nil
	}
	return f.upstream.SendEvent(ctx, event)
}

func (f *fakeServer) SendEventsStream(stream pb.Kubemq_SendEventsStreamServer) error {
	if f.discardEvents.Load() {
		return relayStream(stream.Recv, func(*pb.Event) error { return nil })
	}
	upstream, err := f.upstream.SendEventsStream(stream.Context())
	if err != nil {
		return err
	}
	go func() {
		_ = relayStream(stream.Recv, upstream.Send) // the other direction fails too
		_ = upstream.CloseSend()
	}()
	return relayStream(upstream.Recv, stream.Send)
}

// relayStream passes each received message to send. It returns nil at io.EOF.
func relayStream[T any](receive func() (T, error), send func(T) error) error {
	for {
		message, err := receive()
		if err == nil {
			err = send(message)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

var validStoreClientID = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

func (f *fakeServer) SubscribeToEvents(request *pb.Subscribe, stream pb.Kubemq_SubscribeToEventsServer) error {
	time.Sleep(subscribeDelay)
	isStore := request.SubscribeTypeData == pb.Subscribe_EventsStore
	_, used := f.usedClientIDs.LoadOrStore(request.ClientID, nil)
	if isStore && (used || !validStoreClientID.MatchString(request.ClientID)) {
		return status.Error(codes.Internal, "clientID already registered, or invalid")
	}
	if isStore {
		time.Sleep(storeSubscribeDelay)
	}
	if request.EventsStoreTypeData == pb.Subscribe_StartAtTime {
		request.EventsStoreTypeValue += int64(storeSubscribeDelay - f.clockSkew)
	}
	upstream, err := f.upstream.SubscribeToEvents(stream.Context(), request)
	if err != nil {
		return err
	}
	if !isStore {
		return relayStream(upstream.Recv, stream.Send)
	}
	eventCount := 0
	return relayStream(upstream.Recv, func(event *pb.EventReceive) error {
		eventCount++
		event.Timestamp += int64(f.clockSkew)
		switch {
		case eventCount > 1 && event.Sequence%333 == 0, f.dropSequence.CompareAndSwap(event.Sequence, 0):
			return nil
		case event.Sequence+20 == f.dropSequence.Load():
			time.Sleep(2 * time.Second)
		case event.Sequence%50 == 0:
			_ = stream.Send(event) // a duplicate; if this fails, so does the next Send
		}
		return stream.Send(event)
	})
}

func (f *fakeServer) SubscribeToRequests(request *pb.Subscribe, stream pb.Kubemq_SubscribeToRequestsServer) error {
	time.Sleep(subscribeDelay)
	upstream, err := f.upstream.SubscribeToRequests(stream.Context(), request)
	if err != nil {
		return err
	}
	return relayStream(upstream.Recv, stream.Send)
}

// SendRequest reports a failure only after the full timeout.
func (f *fakeServer) SendRequest(ctx context.Context, request *pb.Request) (*pb.Response, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(request.Timeout)*time.Millisecond)
	defer cancel()
	response, err := f.upstream.SendRequest(ctx, request)
	if err != nil {
		<-ctx.Done()
		return nil, status.Error(codes.Internal, "Error 301: timeout for request message")
	}
	return response, nil
}

func (f *fakeServer) SendResponse(ctx context.Context, response *pb.Response) (*pb.Empty, error) {
	return f.upstream.SendResponse(ctx, response)
}

func (f *fakeServer) SendQueueMessage(_ context.Context, message *pb.QueueMessage) (*pb.SendQueueMessageResult, error) {
	return f.enqueueMessage(message), nil
}

// SendQueueMessagesBatch reorders concurrent batches with a random delay.
func (f *fakeServer) SendQueueMessagesBatch(
	ctx context.Context, batch *pb.QueueMessagesBatchRequest,
) (*pb.QueueMessagesBatchResponse, error) {
	time.Sleep(rand.N(5 * time.Millisecond))
	response := &pb.QueueMessagesBatchResponse{}
	for _, message := range batch.Messages {
		response.Results = append(response.Results, f.enqueueMessage(message))
	}
	if f.onBatchResponse != nil {
		f.onBatchResponse(ctx, response)
	}
	return response, ctx.Err()
}

func (f *fakeServer) QueuesInfo(context.Context, *pb.QueuesInfoRequest) (*pb.QueuesInfoResponse, error) {
	return &pb.QueuesInfoResponse{Info: f.getQueuesInfo()}, nil
}

func (f *fakeServer) QueuesDownstream(stream pb.Kubemq_QueuesDownstreamServer) error {
	return f.serveDownstream(stream)
}
