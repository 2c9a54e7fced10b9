package grpcapi_test

import (
	"io"
	"testing"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
)

// windowSize is the number of messages in a batch. In all benchmarks, one operation
// is one message, end to end, with the client in the same process.
const windowSize = 200

func newDiskFixture(b *testing.B) *fixture {
	bus, err := embedded.Open(b.TempDir(), embedded.Options{})
	requireNoError(b, err)
	b.ReportAllocs()
	return newFixtureWithBus(b, bus, grpcapi.Options{})
}

func BenchmarkEvents(b *testing.B) { benchmarkStream(b, newEventsSubscription("c", "a", ""), false) }
func BenchmarkStore(b *testing.B)  { benchmarkStream(b, newStoreSubscription("c", "a", ""), true) }

func benchmarkStream(b *testing.B, request *pb.Subscribe, store bool) {
	f := newDiskFixture(b)
	subscription := f.subscribe(f.ctx, request)
	stream, err := f.SendEventsStream(f.ctx)
	requireNoError(b, err)
	streamErr := make(chan error, 1)
	credit := make(chan struct{}, 10*windowSize)
	go func() { streamErr <- readUntilError(stream) }()
	b.ResetTimer()
	go func() {
		event := &pb.Event{ClientID: "c", Channel: "a", Body: make([]byte, 64), Store: store}
		for range b.N {
			credit <- struct{}{}
			_ = stream.Send(event) // streamErr reports a failure
		}
		_ = stream.CloseSend()
	}()
	for range b.N {
		if _, err := subscription.Recv(); err != nil {
			b.Fatal(err)
		}
		<-credit
	}
	expectEqual(b, "the final stream error", <-streamErr, io.EOF)
}

func BenchmarkQueue(b *testing.B) {
	f := newDiskFixture(b)
	upstream, err := f.QueuesUpstream(f.ctx)
	requireNoError(b, err)
	request := &pb.QueuesUpstreamRequest{}
	for range windowSize {
		request.Messages = append(request.Messages, newQueueMessage("q", string(make([]byte, 64))))
	}
	d := f.openDownstream(f.ctx)
	b.ResetTimer()
	go func() {
		for sent := 0; sent < b.N && upstream.Send(request) == nil; sent += windowSize {
			_, _ = upstream.Recv() // after a failure, the consumer times out
		}
	}()
	for received := 0; received < b.N; {
		transaction := d.getMessages("q", windowSize)
		d.sendRequest(pb.QueuesDownstreamRequestType_AckAll, transaction)
		received += len(transaction.Messages)
	}
}

func BenchmarkQuery(b *testing.B) {
	f := newDiskFixture(b)
	responder := f.subscribeToQueries(f.ctx, "r", "a")
	go func() {
		for q, err := responder.Recv(); err == nil; q, err = responder.Recv() {
			_, _ = f.SendResponse(f.ctx, &pb.Response{ClientID: "r", RequestID: q.RequestID, ReplyChannel: q.ReplyChannel})
		}
	}()
	for b.Loop() {
		requireNoError(b, discardValue(f.SendRequest(f.ctx, newQuery("c", "a"))))
	}
}
