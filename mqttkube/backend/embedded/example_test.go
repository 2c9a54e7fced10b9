package embedded_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func Example() {
	ctx := context.Background()
	directory, err := os.MkdirTemp("", "bus")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(directory)
	bus, err := embedded.Open(directory, embedded.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()

	if errs := bus.Publish(ctx, topic.Queues, []backend.Message{{Channel: "jobs", Payload: []byte("resize")}}); errs != nil {
		log.Fatal(errors.Join(errs...))
	}
	consumer, err := bus.Consume(ctx, "jobs")
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close()
	jobs, err := consumer.Receive(ctx, 10)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(jobs[0].Sequence, string(jobs[0].Payload))
	fmt.Println(consumer.Settle(ctx, []backend.Lease{jobs[0].Lease}, nil))
	// Output:
	// 1 resize
	// <nil>
}
