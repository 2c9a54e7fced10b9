package shim_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// printingOutbox prints each packet. A real host encodes it into a bounded buffer.
type printingOutbox struct{}

func (printingOutbox) Deliver(deliveries []shim.Delivery) (int, error) {
	for _, d := range deliveries {
		fmt.Printf("PUBLISH %s %s\n", d.Topic, d.Payload)
	}
	return len(deliveries), nil
}
func (printingOutbox) Acknowledge(ack shim.Ack) { fmt.Println("PUBACK", ack.ID, ack.Err) }
func (printingOutbox) Flush()                   {}
func (printingOutbox) Disconnect(error)         {}

func Example() {
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = gateway.Shutdown(ctx) }()

	session, err := gateway.Connect(ctx, shim.ClientInfo{ID: "sensor"}, printingOutbox{})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer session.Detach(nil)
	session.Subscribe(ctx, shim.Subscription{Filter: "site/#"})
	session.Ready()
	session.Publish(shim.Publication{Topic: []byte("site/temp"), Payload: []byte("21"), QoS: 1, ID: 7})
	// Output:
	// PUBLISH site/temp 21
	// PUBACK 7 <nil>
}
