package grpcapi_test

import (
	"strings"
	"testing"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
)

func TestErrorsHaveKubeMQNumbers(t *testing.T) {
	f := newFixture(t, grpcapi.Options{})
	sendEvent := func(clientID, channel, metadata string) error {
		_, err := f.SendEvent(f.ctx, &pb.Event{ClientID: clientID, Channel: channel, Metadata: metadata})
		return err
	}
	subscribe := func(request *pb.Subscribe, start pb.Subscribe_EventsStoreType) error {
		request.EventsStoreTypeData = start
		stream, err := f.SubscribeToEvents(f.ctx, request)
		requireNoError(t, err)
		return readUntilError(stream)
	}
	sendRequest := func(modify func(*pb.Request)) error {
		q := newQuery("c", "a")
		modify(q)
		_, err := f.SendRequest(f.ctx, q)
		return err
	}
	_, responseErr := f.SendResponse(f.ctx, &pb.Response{ClientID: "c", ReplyChannel: "x"})
	for _, row := range []struct {
		number string
		err    error
	}{
		{"101", sendEvent("", "a", "m")},
		{"102", sendEvent("c", "", "m")},
		{"102", sendEvent("c", "a\nb", "m")},
		{"102", sendEvent("c", "\xff", "m")},
		{"102", sendEvent("c", strings.Repeat("a", 9000), "m")},
		{"107", sendEvent("c", "a.*", "m")},
		{"107", subscribe(newStoreSubscription("c", "a.>", ""), pb.Subscribe_StartNewOnly)},
		{"108", sendEvent("c", "a b", "m")},
		{"109", sendRequest(func(q *pb.Request) { q.Timeout = 0 })},
		{"110", sendEvent("c", "a", "")},
		{"111", subscribe(newStoreSubscription("c", "a", ""), pb.Subscribe_EventsStoreTypeUndefined)},
		{"112", subscribe(newStoreSubscription("c", "a", ""), pb.Subscribe_StartAtSequence)},
		{"113", subscribe(newStoreSubscription("c", "a", ""), pb.Subscribe_StartAtTime)},
		{"114", subscribe(newStoreSubscription("c", "a", ""), pb.Subscribe_StartAtTimeDelta)},
		{"115", sendRequest(func(q *pb.Request) { q.Body = nil })},
		{"117", responseErr},
		{"118", subscribe(newEventsSubscription("c", "a", ""), pb.Subscribe_StartNewOnly)},
		{"119", sendEvent("c", "a.", "m")},
		{"206", sendRequest(func(q *pb.Request) { q.RequestTypeData = 0 })},
		{"207", subscribe(&pb.Subscribe{ClientID: "c", Channel: "a"}, 0)},
	} {
		expectStatus(t, row.err, codes.Internal, "Error "+row.number)
	}

	for expected, modify := range map[string]func(*pb.QueueMessage){
		"Error 120":       func(q *pb.QueueMessage) { q.Channel = "a:b" },
		"Error 133":       func(q *pb.QueueMessage) { q.Policy = &pb.QueueMessagePolicy{ExpirationSeconds: -1} },
		"MaxReceiveQueue": func(q *pb.QueueMessage) { q.Policy = &pb.QueueMessagePolicy{MaxReceiveQueue: "dead"} },
		"PartitionKey":    func(q *pb.QueueMessage) { q.PartitionKey = "k" },
	} {
		q := newQueueMessage("q", "x")
		modify(q)
		result, err := f.SendQueueMessage(f.ctx, q)
		requireNoError(t, err)
		expectContains(t, result.Error, expected)
	}
	queues, err := f.bus.Queues()
	requireNoError(t, err)
	expectEqual(t, "the queue count", len(queues), 0)
}

func TestLimits(t *testing.T) {
	f := newFixture(t, grpcapi.Options{MaxMessageBytes: 1 << 20, MaxStreams: 1})
	_, err := f.SendEvent(f.ctx, &pb.Event{ClientID: "c", Channel: "a", Body: make([]byte, 1<<20)})
	expectStatus(t, err, codes.ResourceExhausted, "larger than max")
	_, err = f.SendEvent(f.ctx, &pb.Event{ClientID: strings.Repeat("c", 1025), Channel: "a", Metadata: "m"})
	expectStatus(t, err, codes.InvalidArgument, "1024 bytes")
	messages := make([]*pb.QueueMessage, 200_000)
	for i := range messages {
		messages[i] = &pb.QueueMessage{}
	}
	_, err = f.SendQueueMessagesBatch(f.ctx, &pb.QueueMessagesBatchRequest{Messages: messages})
	expectStatus(t, err, codes.Internal, "at most 100000 messages")

	f.subscribe(f.ctx, newEventsSubscription("c", "a", ""))
	_, err = f.SendRequest(f.ctx, newQuery("c", "a"))
	expectStatus(t, err, codes.ResourceExhausted, "too many calls")
	_, err = f.Ping(f.ctx, &pb.Empty{})
	requireNoError(t, err)

	_, err = grpcapi.New(f.bus, grpcapi.Options{MaxStreams: -1})
	expectStatus(t, err, codes.Unknown, "MaxStreams (-1)")
	for _, nilBus := range []grpcapi.Bus{nil, (*embedded.Bus)(nil)} {
		expectStatus(t, discardValue(grpcapi.New(nilBus, grpcapi.Options{})), codes.Unknown, "the bus is nil")
	}
}

// rawCodec sends bytes unchanged, and ignores the response.
type rawCodec struct{ kubewire.Codec }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(v.([]byte))}, nil
}
func (rawCodec) Unmarshal(mem.BufferSlice, any) error { return nil }

func FuzzCalls(fuzz *testing.F) {
	batch, _ := (&pb.QueueMessagesBatchRequest{Messages: []*pb.QueueMessage{newQueueMessage("q", "x")}}).Marshal()
	fuzz.Add(uint8(0), batch)
	fuzz.Add(uint8(1), []byte("\x12\x01c\x1a\x01a\x22\x01m\x3a\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	fuzz.Add(uint8(2), []byte("\x7a\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f := newFixture(fuzz, grpcapi.Options{})
	conn, err := grpc.NewClient(f.address.String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	requireNoError(fuzz, err)
	fuzz.Cleanup(func() { _ = conn.Close() })
	methods := []string{
		"SendQueueMessagesBatch", "SendEvent", "SendRequest", "SendResponse", "SendQueueMessage", "AckAllQueueMessages", "QueuesInfo",
	}
	fuzz.Fuzz(func(t *testing.T, method uint8, data []byte) {
		err := conn.Invoke(t.Context(), "/kubemq.kubemq/"+methods[int(method)%len(methods)], data, nil, grpc.ForceCodecV2(rawCodec{}))
		code := status.Code(err)
		if code == codes.Unavailable || code == codes.Unknown || err != nil && strings.Contains(err.Error(), "unknown service") {
			t.Fatal(err)
		}
	})
}
