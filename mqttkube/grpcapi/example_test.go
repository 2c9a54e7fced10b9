package grpcapi_test

import (
	"context"
	"fmt"
	"log"
	"net"

	kubemq "github.com/kubemq-io/kubemq-go"

	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
)

func Example() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	server, err := grpcapi.New(bus, grpcapi.Options{})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = server.Serve(listener) }()
	defer func() { _ = server.Shutdown(ctx) }()

	port := listener.Addr().(*net.TCPAddr).Port
	client, err := kubemq.NewQueuesClient(ctx, kubemq.WithAddress("127.0.0.1", port), kubemq.WithClientId("worker"))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	if _, err := client.Send(ctx, kubemq.NewQueueMessage().SetChannel("jobs").SetBody([]byte("resize"))); err != nil {
		log.Fatal(err)
	}
	request := kubemq.NewReceiveQueueMessagesRequest().SetChannel("jobs").SetMaxNumberOfMessages(1).SetWaitTimeSeconds(5)
	pulled, err := client.Pull(ctx, request)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(pulled.Messages[0].Body))
	// Output: resize
}
