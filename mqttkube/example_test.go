package mqttkube_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

// A program with its own transport publishes and subscribes through a Client.
func Example() {
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = gateway.Shutdown(ctx) }()

	client, err := mqttkube.Dial(ctx, gateway, mqttkube.ClientInfo{ID: "app"})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	received := make(chan string, 1)
	if err := client.Subscribe(ctx, "events/+/temp", func(d mqttkube.Delivery) error {
		received <- d.Topic + " " + string(d.Payload)
		return nil
	}); err != nil {
		log.Fatal(err)
	}
	if err := client.Publish(ctx, "events/site1/temp", []byte("21.5")); err != nil {
		log.Fatal(err)
	}
	fmt.Println(<-received)
	// Output: events/site1/temp 21.5
}

// A Bridge needs no connection: each call names the client that it acts for.
func ExampleBridge() {
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = gateway.Shutdown(ctx) }()
	var bridge mqttkube.Bridge = gateway

	order := mqttkube.Publication{Topic: []byte("queues/orders"), Payload: []byte("2 teas")}
	if err := bridge.Publish(ctx, mqttkube.Identity{ClientID: "till-7"}, order); err != nil {
		log.Fatal(err)
	}

	received := make(chan *mqttkube.Received, 1)
	options := mqttkube.SubscribeOptions{Filter: "$share/kitchen/queues/orders", QoS: 1, Prefetch: 1}
	subscriber, err := bridge.Subscribe(ctx, mqttkube.Identity{ClientID: "cook"}, options, func(_ context.Context, m *mqttkube.Received) {
		received <- m
	})
	if err != nil {
		log.Fatal(err)
	}
	defer subscriber.Close()
	m := <-received
	fmt.Printf("%s from %s, delivery %d\n", m.Payload, m.Sender, m.ReceiveCount)
	m.Ack()
	// Output: 2 teas from till-7, delivery 1
}
