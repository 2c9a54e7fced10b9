package server_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/server"
)

func Example() {
	ctx := context.Background()
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway := must(mqttkube.New(bus, mqttkube.Options{}))
	defer func() { _ = gateway.Shutdown(ctx) }()

	mqttServer := must(server.New(gateway, server.Options{}))
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = mqttServer.Serve(listener) }()
	defer func() { _ = mqttServer.Shutdown(ctx) }()

	client := paho.NewClient(paho.ClientConfig{Conn: must(net.Dial("tcp", listener.Addr().String()))})
	must(client.Connect(ctx, &paho.Connect{ClientID: "sensor", CleanStart: true}))
	ack := must(client.Publish(ctx, &paho.Publish{Topic: "queues/jobs", QoS: 1, Payload: []byte("calibrate")}))
	fmt.Println("PUBACK", ack.ReasonCode)
	// Output: PUBACK 0
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
