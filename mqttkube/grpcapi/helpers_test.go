package grpcapi_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// callTimeout bounds all calls of a fixture.
const callTimeout = time.Minute

// fixture is a server on a loopback port, with a client that does not use TLS.
type fixture struct {
	pb.KubemqClient
	t       testing.TB
	ctx     context.Context
	bus     *embedded.Bus
	server  *grpcapi.Server
	address *net.TCPAddr
}

func newFixture(t testing.TB, options grpcapi.Options) *fixture {
	return newFixtureWithBus(t, embedded.InMemory(embedded.Options{}), options)
}

func newFixtureWithBus(t testing.TB, bus *embedded.Bus, options grpcapi.Options) *fixture {
	t.Helper()
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	server, err := grpcapi.New(bus, options)
	requireNoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
	t.Cleanup(func() {
		cancel()
		requireNoError(t, server.Shutdown(context.Background()), <-served, bus.Close())
	})
	f := &fixture{t: t, ctx: ctx, bus: bus, server: server, address: listener.Addr().(*net.TCPAddr)}
	f.KubemqClient = f.dial()
	return f
}

func (f *fixture) dial(options ...grpc.DialOption) pb.KubemqClient {
	f.t.Helper()
	conn, err := grpc.NewClient(f.address.String(), append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodecV2(kubewire.Codec{})),
	}, options...)...)
	requireNoError(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close() })
	return pb.NewKubemqClient(conn)
}

func requireNoError(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func expectEqual[T comparable](t testing.TB, description string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Fatalf("%s is %v, expected %v", description, got, expected)
	}
}

func expectContains(t testing.TB, text, expected string) {
	t.Helper()
	if !strings.Contains(text, expected) {
		t.Fatalf("%q does not contain %q", text, expected)
	}
}

func expectStatus(t testing.TB, err error, code codes.Code, text string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, expected %v with %q", err, code, text)
	}
}

type receiver[T any] interface{ Recv() (T, error) }

func mustReceive[T any](t testing.TB, stream receiver[T]) T {
	t.Helper()
	value, err := stream.Recv()
	requireNoError(t, err)
	return value
}

func readUntilError[T any](stream receiver[T]) error {
	for {
		if _, err := stream.Recv(); err != nil {
			return err
		}
	}
}

// waitUntilReady waits for a subscription's ready header.
func waitUntilReady(t testing.TB, stream grpc.ClientStream) {
	t.Helper()
	if header, err := stream.Header(); err != nil || len(header["mqttkube-ready"]) != 1 {
		t.Fatalf("header %v, %v; then %v", header, err, stream.RecvMsg(&pb.Empty{}))
	}
}

func newEventsSubscription(clientID, channel, group string) *pb.Subscribe {
	return &pb.Subscribe{SubscribeTypeData: pb.Subscribe_Events, ClientID: clientID, Channel: channel, Group: group}
}

func newStoreSubscription(clientID, channel, group string) *pb.Subscribe {
	return &pb.Subscribe{
		SubscribeTypeData: pb.Subscribe_EventsStore, EventsStoreTypeData: pb.Subscribe_StartFromFirst,
		ClientID: clientID, Channel: channel, Group: group,
	}
}

func (f *fixture) subscribe(ctx context.Context, request *pb.Subscribe) pb.Kubemq_SubscribeToEventsClient {
	f.t.Helper()
	stream, err := f.SubscribeToEvents(ctx, request)
	requireNoError(f.t, err)
	waitUntilReady(f.t, stream)
	return stream
}

func (f *fixture) subscribeToQueries(ctx context.Context, clientID, channel string) pb.Kubemq_SubscribeToRequestsClient {
	f.t.Helper()
	stream, err := f.SubscribeToRequests(ctx, &pb.Subscribe{SubscribeTypeData: pb.Subscribe_Queries, ClientID: clientID, Channel: channel})
	requireNoError(f.t, err)
	waitUntilReady(f.t, stream)
	return stream
}

func newQuery(clientID, channel string) *pb.Request {
	return &pb.Request{RequestTypeData: pb.Request_Query, ClientID: clientID, Channel: channel, Body: []byte("?"), Timeout: 60_000}
}

// publishRange publishes directly on the bus, with the numbers from first to last as payloads.
func (f *fixture) publishRange(pattern topic.Pattern, channel string, first, last int) {
	f.t.Helper()
	var batch []backend.Message
	for i := first; i <= last; i++ {
		batch = append(batch, backend.Message{Channel: channel, Payload: []byte(strconv.Itoa(i))})
	}
	requireNoError(f.t, f.bus.Publish(f.ctx, pattern, batch)...)
}

func newQueueMessage(channel, body string) *pb.QueueMessage {
	return &pb.QueueMessage{ClientID: "c", Channel: channel, Body: []byte(body)}
}

// joinBodies joins the bodies of messages with spaces.
func joinBodies[T interface{ GetBody() []byte }](messages []T) string {
	var all []string
	for _, m := range messages {
		all = append(all, string(m.GetBody()))
	}
	return strings.Join(all, " ")
}

// downstream is a QueuesDownstream stream.
type downstream struct {
	pb.Kubemq_QueuesDownstreamClient
	t testing.TB
}

func (f *fixture) openDownstream(ctx context.Context) downstream {
	f.t.Helper()
	stream, err := f.QueuesDownstream(ctx)
	requireNoError(f.t, err)
	return downstream{Kubemq_QueuesDownstreamClient: stream, t: f.t}
}

func (d downstream) sendGet(channel string, maxItems int32) {
	d.t.Helper()
	requireNoError(d.t, d.Send(&pb.QueuesDownstreamRequest{
		RequestID: channel, ClientID: "c", RequestTypeData: pb.QueuesDownstreamRequestType_Get,
		Channel: channel, MaxItems: maxItems, WaitTimeout: 3_600_000,
	}))
}

func (d downstream) getMessages(channel string, maxItems int32) *pb.QueuesDownstreamResponse {
	d.t.Helper()
	d.sendGet(channel, maxItems)
	response := mustReceive(d.t, d)
	expectEqual(d.t, "the response", response.RequestTypeData.String()+response.Error, "Get")
	return response
}

func (d downstream) sendRequest(kind pb.QueuesDownstreamRequestType, transaction *pb.QueuesDownstreamResponse, sequences ...int64) {
	d.t.Helper()
	requireNoError(d.t, d.Send(&pb.QueuesDownstreamRequest{
		RequestTypeData: kind, RefTransactionId: transaction.TransactionId, SequenceRange: sequences,
	}))
}
