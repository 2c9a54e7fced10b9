package kubemq_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"

	"github.com/kubemq-io/kubemq-go/queues_stream"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func Example() {
	address, stop := startTestServer() // or the address of a KubeMQ server, such as "localhost:50000"
	defer stop()

	bus, err := kubemq.Dial(address, kubemq.Options{ClientID: "gateway-1"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()

	// Most programs only pass bus to mqttkube.New. This one uses it directly.
	ctx := context.Background()
	batch := []backend.Message{{Channel: "jobs", Payload: []byte("resize")}}
	fmt.Println(bus.Ready(), bus.Publish(ctx, topic.Queues, batch))
	consumer, err := bus.Consume(ctx, "jobs")
	if err != nil {
		log.Fatal(err)
	}
	jobs, err := consumer.Receive(ctx, 10)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(jobs[0].Payload), consumer.Settle(ctx, []backend.Lease{jobs[0].Lease}, nil))
	// Output:
	// <nil> []
	// resize <nil>
}

// A program that configures its connection with kubemq-go passes the generated stub to New.
func ExampleNew() {
	address, stop := startTestServer()
	defer stop()
	server := netip.MustParseAddrPort(address)

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel() // kubemq-go keeps a goroutine until ctx ends, and then closes the connection
	client, err := queues_stream.NewGrpcClient(ctx,
		queues_stream.WithAddress(server.Addr().String(), int(server.Port())),
		queues_stream.WithClientId("gateway-1"),
		queues_stream.WithAuthToken("example-token"))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	bus, err := kubemq.New(client.KubemqClient, kubemq.Options{ClientID: client.GlobalClientId()})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()

	fmt.Println(bus.Ready(), bus.Publish(ctx, topic.Store, []backend.Message{{Channel: "orders", Payload: []byte("1")}}))
	// Output: <nil> []
}

// startTestServer serves KubeMQ's gRPC API from an in-memory bus.
func startTestServer() (address string, stop func()) {
	bus := embedded.InMemory(embedded.Options{})
	api, err := grpcapi.New(bus, grpcapi.Options{})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go api.Serve(listener) //nolint:errcheck // it ends with Shutdown
	return listener.Addr().String(), func() {
		_ = api.Shutdown(context.Background())
		bus.Close()
	}
}
