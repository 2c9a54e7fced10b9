package mochi_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	paho "github.com/eclipse/paho.mqtt.golang"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/hooks/auth"
	"github.com/mochi-mqtt/server/v2/listeners"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/mochi"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func Example() {
	exitOnError := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	exitOnError(err)

	broker := mqtt.New(&mqtt.Options{Logger: slog.New(slog.DiscardHandler)})
	listener := listeners.NewTCP(listeners.Config{ID: "tcp", Address: "127.0.0.1:0"})
	exitOnError(broker.AddHook(new(auth.AllowHook), nil))
	exitOnError(broker.AddHook(mochi.NewHook(broker, gateway, mochi.Options{Local: []string{"$SYS"}}), nil))
	exitOnError(broker.AddListener(listener))
	exitOnError(broker.Serve())
	defer broker.Close()
	defer func() { _ = gateway.Shutdown(ctx) }()

	device := paho.NewClient(paho.NewClientOptions().AddBroker(listener.Address()))
	device.Connect().Wait()
	defer device.Disconnect(1000)
	device.Publish("queues/plant/jobs", 1, false, "weld").Wait()

	consumer, err := bus.Consume(ctx, "plant.jobs")
	exitOnError(err)
	defer consumer.Close()
	messages, err := consumer.Receive(ctx, 1)
	exitOnError(err)
	fmt.Println(topic.Queues, messages[0].Channel, string(messages[0].Payload))
	// Output: queues plant.jobs weld
}
