// Worker consumes a queue. A message is removed from the queue when its handler returns nil, and is requeued when the
// handler returns an error. An MQTT client subscribes to the same $share filter, and removes a message with PUBACK.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gateway.Shutdown(ctx)) }()
	client := mqttkube.NewClient(gateway, mqttkube.Identity{ClientID: "printer-1"})
	defer client.Close()

	// The queue keeps these messages until a consumer subscribes.
	var unprinted sync.WaitGroup
	for _, document := range []string{"invoice", "label"} {
		unprinted.Add(1)
		if err := client.Publish(ctx, "queues/print", []byte(document)); err != nil {
			return err
		}
	}

	options := mqttkube.ConsumeOptions{Filter: "$share/printers/queues/print"} // set Concurrency to run several handlers at once
	_, err = client.Consume(ctx, options, func(_ context.Context, message *mqttkube.Received) error {
		if string(message.Payload) == "label" && message.ReceiveCount == 1 {
			fmt.Printf("%s failed, and goes back to the queue\n", message.Payload)
			return errors.New("paper jam")
		}
		fmt.Printf("%s is printed\n", message.Payload)
		unprinted.Done()
		return nil
	})
	if err != nil {
		return err
	}
	unprinted.Wait()
	return nil
}
