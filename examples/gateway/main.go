// Gateway publishes sensor readings from a source that is not MQTT, such as a serial port, through an in-process client.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"strings"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// serialInput has one sensor=value reading on each line. The second has no sensor name, so its topic is invalid.
var serialInput = []string{"boiler=71.5", "=3", "pump=on"}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	bus := embedded.InMemory(embedded.Options{}) // use embedded.Open for a data directory, or kubemq.Dial for a KubeMQ server
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gateway.Shutdown(ctx)) }()

	client := mqttkube.NewClient(gateway, mqttkube.Identity{ClientID: "serial-1"})
	defer client.Close()
	received := make(chan string, 1)
	err = client.Subscribe(ctx, "events/plant/#", func(delivery mqttkube.Delivery) error {
		received <- fmt.Sprintf("%s is %s", delivery.Topic, delivery.Payload)
		return nil
	})
	if err != nil {
		return err
	}

	for _, line := range serialInput {
		sensor, value, _ := strings.Cut(line, "=")
		// Publish returns nil when the bus has accepted the message. reason.Of returns the MQTT reason code of an error.
		if err := client.Publish(ctx, "events/plant/"+sensor, []byte(value)); err != nil {
			fmt.Printf("%q is refused: %v\n", line, reason.Of(err))
			continue
		}
		fmt.Println(<-received)
	}
	return nil
}
