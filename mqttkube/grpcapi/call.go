package grpcapi

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/mqttkube/bridge/internal/batchqueue"
	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// These limit what a stream reads ahead while the bus syncs. Beyond them, the client blocks.
const (
	maxReadAheadMessages = 4096
	maxReadAheadBytes    = 4 << 20
)

// readyHeader tells the client that a subscription is active or, from Ping, that subscriptions send this header.
var readyHeader = metadata.Pairs(kubewire.ReadyHeader, "1")

// handler implements pb.KubemqServer.
type handler struct {
	service   *native.Service
	bus       Bus
	startTime time.Time
}

// Ping needs no token, so it reveals nothing about the machine.
func (h *handler) Ping(ctx context.Context, _ *pb.Empty) (*pb.PingResult, error) {
	if err := h.bus.Ready(); err != nil {
		return nil, toStatus(ctx, err)
	}
	return &pb.PingResult{
		Host: "mqttkube", Version: "mqttkube",
		ServerStartTime: h.startTime.Unix(), ServerUpTimeSeconds: time.Now().Unix() - h.startTime.Unix(),
	}, grpc.SetHeader(ctx, readyHeader)
}

// runUnary runs body as a native.Call, and converts its error to a status.
func runUnary[T any](ctx context.Context, h *handler, body func(*native.Call) (*T, error)) (*T, error) {
	call, err := h.service.StartCall(ctx, transport{})
	if err != nil {
		return nil, toStatus(ctx, err)
	}
	defer call.Finish()
	response, err := body(call)
	return response, toStatus(call.Context, err)
}

// runStream is runUnary for a stream. It runs body on another goroutine and returns when
// the call is canceled, because only the return of the gRPC handler unblocks Send and Recv.
func runStream(ctx context.Context, h *handler, body func(*native.Call) error) error {
	call, err := h.service.StartCall(ctx, transport{})
	if err != nil {
		return toStatus(ctx, err)
	}
	result := make(chan error, 1)
	go func() {
		defer call.Finish()
		result <- toStatus(call.Context, body(call))
	}()
	<-call.Context.Done()
	select {
	case err := <-result:
		return err
	default:
		return toStatus(call.Context, call.Context.Err())
	}
}

// startBatchReader calls receive on another goroutine, so that the messages that arrive
// during one batch form the next. It closes the queue with the error of receive.
func startBatchReader[T interface{ Size() int }](call *native.Call, receive func() (T, error)) *batchqueue.Queue[T] {
	queue := batchqueue.New[T](maxReadAheadMessages, maxReadAheadBytes)
	call.Go(func() {
		for queue.WaitForCapacity(call.Context) {
			message, err := receive()
			if err != nil {
				queue.Close(err)
				return
			}
			queue.Push(message, message.Size())
		}
	})
	return queue
}

// forEachBatch calls handle with batches of the messages from receive, until the client closes its side of the stream.
func forEachBatch[T interface{ Size() int }](call *native.Call, receive func() (T, error), handle func([]T) error) (err error) {
	queue := startBatchReader(call, receive)
	var batch []T
	for err == nil {
		batch, err = queue.Take(call.Context, batch)
		if err == nil {
			err = handle(batch)
		}
	}
	return ignoreEOF(err)
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// transport implements native.Transport with gRPC's metadata and peer.
type transport struct{}

func (transport) ClientInfo(ctx context.Context) *shim.ClientInfo {
	client := &shim.ClientInfo{}
	if tokens := metadata.ValueFromIncomingContext(ctx, "authorization"); len(tokens) > 0 {
		token := strings.TrimSpace(tokens[0])
		if scheme, rest, ok := strings.Cut(token, " "); ok && strings.EqualFold(scheme, "Bearer") {
			token = strings.TrimSpace(rest)
		}
		client.Password = []byte(token)
	}
	if remote, ok := peer.FromContext(ctx); ok {
		client.RemoteAddr = remote.Addr.String()
		if info, ok := remote.AuthInfo.(credentials.TLSInfo); ok {
			client.TLS = &info.State
		}
	}
	return client
}

func (transport) IsGateway(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, kubewire.GatewayHeader)) > 0
}
