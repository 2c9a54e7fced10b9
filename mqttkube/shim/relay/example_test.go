package relay_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

func Example() {
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = gateway.Shutdown(ctx) }()

	const packetID = 1 // a broker allocates one for each delivery
	socket := make(chan string, 1)
	client := relay.NewClient(ctx, gateway, relay.Options[uint16]{
		Identity: mqttkube.Identity{ClientID: "worker-1"},
		Deliver: func(client *relay.Client[uint16], m *mqttkube.Received) error {
			if err := client.Track(packetID, m); err != nil {
				return err
			}
			socket <- fmt.Sprintf("PUBLISH %s %s", m.Topic, m.Payload)
			return nil
		},
		Disconnect: func(cause error) { log.Print(cause) },
	}, nil)
	defer client.Close()

	client.Publish(mqttkube.Publication{Topic: []byte("queues/jobs"), Payload: []byte("resize"), QoS: 1}, func(err error) {
		fmt.Printf("PUBACK %02X\n", reason.Of(err))
	})
	client.Flush()
	qos, err := client.Subscribe(mqttkube.SubscribeOptions{Filter: "$share/workers/queues/jobs", QoS: 1}, 0)
	fmt.Println("SUBACK", qos, err)
	client.Start()
	fmt.Println(<-socket)
	fmt.Println("settled:", client.Settle(packetID, reason.Success))
	// Output:
	// PUBACK 00
	// SUBACK 1 <nil>
	// PUBLISH queues/jobs resize
	// settled: true
}
