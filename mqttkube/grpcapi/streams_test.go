package grpcapi_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestEventsStreamReportsStoreAndRefusedEventsInOrder(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	subscription := f.subscribe(f.ctx, newEventsSubscription("c", "a", ""))
	stream, err := f.SendEventsStream(f.ctx)
	requireNoError(t, err)
	for i, channel := range []string{"a", "a", "a*", "a.", "a", "a"} {
		requireNoError(t, stream.Send(&pb.Event{EventID: strconv.Itoa(i), ClientID: "c", Channel: channel, Metadata: "m", Store: i%2 == 1}))
	}
	requireNoError(t, stream.CloseSend())
	for _, expected := range []string{"1 true ", "2 false Error 107", "3 false Error 119", "5 true "} {
		result := mustReceive(t, stream)
		expectContains(t, fmt.Sprintf("%s %v %s", result.EventID, result.Sent, result.Error), expected)
	}
	_, err = stream.Recv()
	expectEqual(t, "the final stream error", err, io.EOF)
	expectEqual(t, "the non-store events", mustReceive(t, subscription).EventID+mustReceive(t, subscription).EventID, "04")
}

func TestEnvelopeIsDecodedAndEncoded(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	sent := backend.Message{
		Channel: "a.b", Topic: "events/a/b", Sender: "device", QoS: 2, Retain: true, Properties: props.Block{}.AppendUser("k", "v"),
	}
	busMessages := make(chan backend.Message, 1)
	_, err := f.bus.Subscribe(f.ctx, backend.Source{Channel: "a.b"}, func(_ context.Context, m []backend.Message) {
		busMessages <- m[0].Clone()
	})
	requireNoError(t, err)
	subscription := f.subscribe(f.ctx, newEventsSubscription("c", "a.>", ""))
	_, err = f.SendEvent(f.ctx, kubewire.ToEvent(&sent, "gateway", false))
	requireNoError(t, err)
	for _, got := range []backend.Message{testkit.Receive(t, busMessages), kubewire.FromEventReceive(mustReceive(t, subscription))} {
		expectEqual(t, "the difference", cmp.Diff(sent, got, cmpopts.EquateEmpty()), "")
	}
}

func TestSlowSubscriberIsCanceledWithoutAffectingOthers(t *testing.T) {
	f := newFixture(t, grpcapi.Options{SubscriberBytes: 256 << 10})
	slow, err := f.dial(grpc.WithStaticStreamWindowSize(64<<10)).SubscribeToEvents(f.ctx, newEventsSubscription("slow", "a", ""))
	requireNoError(t, err)
	waitUntilReady(t, slow)
	healthy := f.subscribe(f.ctx, newEventsSubscription("healthy", "a", ""))
	for i := range 200 {
		payload := make([]byte, 10<<10)
		payload[0] = byte(i)
		requireNoError(t, f.bus.Publish(f.ctx, topic.Events, []backend.Message{{Channel: "a", Payload: payload}})...)
		expectEqual(t, "the event", mustReceive(t, healthy).Body[0], byte(i))
	}
	expectStatus(t, readUntilError(slow), codes.ResourceExhausted, "too far behind")
}

func TestStoreGroupSharesEventsAndKeepsItsPosition(t *testing.T) {
	f := newFixture(t, grpcapi.Options{MaxStreams: 2})
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	got := make(chan uint64, 1000)
	for _, id := range []string{"a", "b"} {
		member := f.subscribe(ctx, newStoreSubscription(id, "log", "g"))
		go func() {
			for e, err := member.Recv(); err == nil; e, err = member.Recv() {
				got <- e.Sequence
			}
		}()
	}
	f.publishRange(topic.Store, "log", 1, 500)
	seen := map[uint64]bool{}
	for range 500 {
		seen[testkit.Receive(t, got)] = true
	}
	expectEqual(t, "distinct events", len(seen), 500)

	// MaxStreams is 2, so both members have left once two other streams are accepted.
	cancel()
	ctx, cancel = context.WithCancel(f.ctx)
	f.subscribeWithRetry(ctx, newEventsSubscription("c", "x", ""))
	f.subscribeWithRetry(ctx, newEventsSubscription("c", "x", ""))
	cancel()
	f.publishRange(topic.Store, "log", 501, 502)
	member := f.subscribeWithRetry(f.ctx, newStoreSubscription("c", "log", "g"))
	expectEqual(t, "the next events", fmt.Sprint(mustReceive(t, member).Sequence, mustReceive(t, member).Sequence), "501 502")
}

// subscribeWithRetry subscribes as soon as the server has fewer than MaxStreams calls.
func (f *fixture) subscribeWithRetry(ctx context.Context, request *pb.Subscribe) pb.Kubemq_SubscribeToEventsClient {
	for {
		stream, err := f.SubscribeToEvents(ctx, request)
		requireNoError(f.t, err)
		if header, _ := stream.Header(); header != nil {
			return stream
		}
		expectStatus(f.t, readUntilError(stream), codes.ResourceExhausted, "too many calls")
	}
}

func TestUpstreamKeepsTheOrderOfPipelinedRequests(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	upstream, err := f.QueuesUpstream(f.ctx)
	requireNoError(t, err)
	for i := range 1000 {
		requireNoError(t, upstream.Send(&pb.QueuesUpstreamRequest{
			RequestID: strconv.Itoa(i), Messages: []*pb.QueueMessage{newQueueMessage("q", strconv.Itoa(i)), newQueueMessage("a b", "x")},
		}))
	}
	requireNoError(t, upstream.Send(&pb.QueuesUpstreamRequest{}))
	for i := range 1000 {
		response := mustReceive(t, upstream)
		expectEqual(t, "the response",
			fmt.Sprintln(response.RefRequestID, response.IsError, response.Results[0].SentAt > 0, response.Results[1].IsError),
			fmt.Sprintln(i, false, true, true))
	}
	expectContains(t, mustReceive(t, upstream).Error, "empty")
	for i, m := range f.openDownstream(f.ctx).getMessages("q", 0).Messages {
		expectEqual(t, "the message", string(m.Body), strconv.Itoa(i))
	}
}

func TestWaitingGetDoesNotBlockOtherRequests(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	f.publishRange(topic.Queues, "busy", 1, 3)
	d := f.openDownstream(f.ctx)
	d.sendGet("idle", 100)
	transaction := d.getMessages("busy", 100)
	d.sendRequest(pb.QueuesDownstreamRequestType_AckRange, transaction, 9, 2)
	expectContains(t, mustReceive(t, d).Error, "Error 125")
	d.sendRequest(pb.QueuesDownstreamRequestType_ActiveOffsets, transaction)
	expectEqual(t, "the unsettled sequences", fmt.Sprint(mustReceive(t, d).ActiveOffsets), "[1 3]")

	// An open transaction does not hide later messages.
	f.publishRange(topic.Queues, "busy", 4, 4)
	expectEqual(t, "the next message", joinBodies(d.getMessages("busy", 100).Messages), "4")
	d.sendRequest(pb.QueuesDownstreamRequestType_AckAll, transaction)
	d.sendRequest(pb.QueuesDownstreamRequestType_CloseByClient, transaction)
	d.sendRequest(pb.QueuesDownstreamRequestType_ActiveOffsets, transaction)
	barrier := mustReceive(t, d)
	expectEqual(t, "the only response", fmt.Sprint(barrier.RequestTypeData, barrier.IsError), "ActiveOffsets true")
	d.sendRequest(pb.QueuesDownstreamRequestType_TransactionStatus, transaction)
	expectEqual(t, "complete", mustReceive(t, d).TransactionComplete, true)

	f.publishRange(topic.Queues, "idle", 7, 7)
	expectEqual(t, "the message of the waiting Get", joinBodies(mustReceive(t, d).Messages), "7")
}

func TestEndOfStreamRequeuesMessagesAtTheHead(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	f.publishRange(topic.Queues, "q", 1, 3)
	first := f.openDownstream(f.ctx)
	first.getMessages("q", 2)
	requireNoError(t, first.CloseSend())
	expectEqual(t, "the final stream error", readUntilError(first), io.EOF)

	ctx, cancel := context.WithCancel(f.ctx)
	second := f.openDownstream(ctx)
	expectEqual(t, "the messages", joinBodies(second.getMessages("q", 5).Messages), "1 2 3")
	second.sendGet("idle", 1)
	cancel()
	expectEqual(t, "the messages", joinBodies(f.openDownstream(f.ctx).getMessages("q", 5).Messages), "1 2 3")
}

func TestOneStreamServesManyQueues(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	d := f.openDownstream(f.ctx)
	for i := range 200 {
		f.publishRange(topic.Queues, fmt.Sprint("q", i), 1, 1)
		d.sendRequest(pb.QueuesDownstreamRequestType_AckAll, d.getMessages(fmt.Sprint("q", i), 1))
	}
	requireNoError(t, d.CloseSend())
	expectEqual(t, "the final stream error", readUntilError(d), io.EOF)
	queues, err := f.bus.Queues()
	requireNoError(t, err)
	expectEqual(t, "queues", len(queues), 200)
	for _, q := range queues {
		expectEqual(t, "message and consumer counts", fmt.Sprint(q.Jobs, q.Consumers), "0 0")
	}
}

func TestFullQueueRefusesAndLosesNothing(t *testing.T) {
	f := newFixtureWithBus(t, embedded.InMemory(embedded.Options{QueueBytes: 1500}), grpcapi.Options{})
	sendLarge := func(channel string) *pb.SendQueueMessageResult {
		result, err := f.SendQueueMessage(f.ctx, newQueueMessage(channel, string(make([]byte, 1000))))
		requireNoError(t, err)
		return result
	}
	expectEqual(t, "the errors", sendLarge("q").Error+sendLarge("other").Error, "")
	expectContains(t, sendLarge("q").Error, "the queue is full")

	d := f.openDownstream(f.ctx)
	d.sendRequest(pb.QueuesDownstreamRequestType_NAckAll, d.getMessages("q", 1))
	transaction := d.getMessages("q", 1)
	expectEqual(t, "sequence and count",
		fmt.Sprint(transaction.Messages[0].Attributes.Sequence, transaction.Messages[0].Attributes.ReceiveCount), "1 2")
	requireNoError(t, d.Send(&pb.QueuesDownstreamRequest{
		RequestTypeData: pb.QueuesDownstreamRequestType_ReQueueAll, RefTransactionId: transaction.TransactionId, ReQueueChannel: "other",
	}))
	expectContains(t, mustReceive(t, d).Error, "the queue is full")
	expectEqual(t, "the sequence", d.getMessages("q", 1).Messages[0].Attributes.Sequence, 1)
}

func TestRequestsBetweenGRPCAndBusClients(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	_, err := f.bus.Respond(f.ctx, backend.Source{Pattern: topic.Queries, Channel: "go"}, backend.Answer(
		func(_ context.Context, m backend.Message) (backend.Response, error) {
			return backend.Response{Body: []byte(m.Sender)}, nil
		}))
	requireNoError(t, err)
	response, err := f.SendRequest(f.ctx, newQuery("c", "go"))
	requireNoError(t, err)
	expectEqual(t, "the response", string(response.Body), "c")

	responder := f.subscribeToQueries(f.ctx, "r", "sdk")
	responses := make(chan string, 1)
	requireNoError(t, f.bus.Request(f.ctx, topic.Queries, &backend.Message{Channel: "sdk"}, func(response backend.Response, err error) {
		responses <- fmt.Sprintln(response.Sender, string(response.Body), err)
	}))
	request := mustReceive(t, responder)
	for _, body := range []string{"first", "second"} {
		_, err = f.SendResponse(f.ctx, &pb.Response{
			ClientID: "r", RequestID: request.RequestID, ReplyChannel: request.ReplyChannel, Body: []byte(body),
		})
		requireNoError(t, err)
	}
	expectEqual(t, "the response", testkit.Receive(t, responses), "r first <nil>\n")

	shortQuery := newQuery("c", "sdk")
	shortQuery.Timeout = 200
	shortQuery.Span = []byte("span")
	_, err = f.SendRequest(f.ctx, shortQuery)
	expectStatus(t, err, codes.Internal, "Error 301")
}

func TestShutdownEndsWaitingCalls(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	idleConn, err := net.DialTCP("tcp", nil, f.address)
	requireNoError(t, err)
	defer idleConn.Close()
	_, err = idleConn.Read(make([]byte, 1)) // the server's HTTP/2 SETTINGS frame
	requireNoError(t, err)
	f.publishRange(topic.Queues, "q", 1, 1)
	d := f.openDownstream(f.ctx)
	subscription := f.subscribe(f.ctx, newStoreSubscription("c", "log", "g"))
	responder := f.subscribeToQueries(f.ctx, "r", "a")
	d.getMessages("q", 1)
	pending := make(chan error, 1)
	go func() {
		_, err := f.SendRequest(f.ctx, newQuery("c", "a"))
		pending <- err
	}()
	mustReceive(t, responder)

	requireNoError(t, f.server.Shutdown(f.ctx))
	for _, err := range []error{readUntilError(d), readUntilError(subscription), readUntilError(responder), testkit.Receive(t, pending)} {
		expectStatus(t, err, codes.Unavailable, "")
	}
	consumer, err := f.bus.Consume(f.ctx, "q")
	requireNoError(t, err)
	messages, err := consumer.Receive(f.ctx, 1)
	requireNoError(t, err)
	expectEqual(t, "the message", string(messages[0].Payload), "1")
}

func TestStalledStoreSubscriberLosesNothingAndDoesNotBlockClose(t *testing.T) {
	f := newFixture(t, grpcapi.Options{SubscriberBytes: 1})
	stalled, err := f.dial(grpc.WithStaticStreamWindowSize(64<<10)).SubscribeToEvents(f.ctx, newStoreSubscription("c", "log", ""))
	requireNoError(t, err)
	f.publishRange(topic.Store, "log", 1, 20_000)
	for sequence := range uint64(10_000) {
		expectEqual(t, "the sequence", mustReceive(t, stalled).Sequence, sequence+1)
	}
	requireNoError(t, f.bus.Close())
	expectStatus(t, readUntilError(stalled), codes.Unavailable, "Error 409")
}

func TestTotalSubscriberBacklogIsLimited(t *testing.T) {
	f := newFixture(t, grpcapi.Options{SubscriberBytes: 1 << 20})
	client := f.dial(grpc.WithStaticStreamWindowSize(64 << 10))
	streamErrors := make(chan error, 20)
	var stalled []pb.Kubemq_SubscribeToEventsClient
	for range cap(streamErrors) {
		stream, err := client.SubscribeToEvents(f.ctx, newEventsSubscription("c", "a", ""))
		requireNoError(t, err)
		waitUntilReady(t, stream)
		stalled = append(stalled, stream)
	}
	for range 90 { // less than SubscriberBytes in total
		requireNoError(t, f.bus.Publish(f.ctx, topic.Events, []backend.Message{{Channel: "a", Payload: make([]byte, 10<<10)}})...)
	}
	for _, stream := range stalled {
		go func() { streamErrors <- readUntilError(stream) }()
	}
	expectStatus(t, testkit.Receive(t, streamErrors), codes.ResourceExhausted, "too far behind")
}
