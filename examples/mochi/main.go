// Mochi adds the five patterns to an existing mochi-mqtt broker with one hook.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"

	"github.com/eclipse/paho.golang/paho"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/hooks/auth"
	"github.com/mochi-mqtt/server/v2/listeners"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/mochi"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	bus := embedded.InMemory(embedded.Options{}) // use embedded.Open for a data directory, or kubemq.Dial for a KubeMQ server
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gateway.Shutdown(ctx)) }()

	broker := mqtt.New(&mqtt.Options{Logger: slog.New(slog.DiscardHandler)})
	defer broker.Close()
	listener := listeners.NewTCP(listeners.Config{ID: "tcp", Address: "127.0.0.1:0"})
	err = errors.Join(
		broker.AddHook(new(auth.AllowHook), nil),
		broker.AddHook(mochi.NewHook(broker, gateway, mochi.Options{}), nil), // add it after the broker's own hooks
		broker.AddListener(listener),
	)
	if err != nil {
		return err
	}
	if err := broker.Serve(); err != nil {
		return err
	}

	// The broker sends PUBACK only after the bus has accepted the message, so it is in the queue when publishInvoice returns.
	if err := publishInvoice(ctx, listener.Address()); err != nil {
		return err
	}
	consumer, err := bus.Consume(ctx, "print.invoices")
	if err != nil {
		return err
	}
	defer consumer.Close()
	messages, err := consumer.Receive(ctx, 1)
	if err != nil {
		return err
	}
	fmt.Printf("the queue %s has %q from %s\n", messages[0].Channel, messages[0].Payload, messages[0].Sender)
	return nil
}

// publishInvoice publishes one queue message from an ordinary MQTT client.
func publishInvoice(ctx context.Context, brokerAddress string) error {
	conn, err := net.Dial("tcp", brokerAddress)
	if err != nil {
		return err
	}
	client := paho.NewClient(paho.ClientConfig{Conn: conn})
	if _, err := client.Connect(ctx, &paho.Connect{ClientID: "till-7", CleanStart: true}); err != nil {
		return err
	}
	_, err = client.Publish(ctx, &paho.Publish{Topic: "queues/print/invoices", QoS: 1, Payload: []byte("invoice 17")})
	return errors.Join(err, client.Disconnect(&paho.Disconnect{}))
}
