package sidecar_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
)

func Example() {
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = gateway.Shutdown(context.Background()) }()

	instance, err := sidecar.New(gateway, "mqtt://127.0.0.1:1883", sidecar.Options{
		Imports: []string{"events/#", "queues/orders"},
		Exports: []string{"events/alerts/#", "queues/print"},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(instance.Ready())

	// Run returns when its context ends, and this context is already canceled.
	ctx, stop := context.WithCancel(context.Background())
	stop()
	fmt.Println(instance.Run(ctx))
	// Output:
	// not connected to the broker
	// <nil>
}
