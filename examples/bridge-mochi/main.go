// Bridge-mochi puts a mochi-mqtt broker on the five patterns with a small hook on Bridge.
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
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// startBroker serves mochi on listener, with acl as its access hook. If bridge is nil, it does not add the shim.
func startBroker(bridge mqttkube.Bridge, acl mqtt.Hook, listener net.Listener) (*mqtt.Server, error) {
	server := mqtt.New(&mqtt.Options{Logger: slog.New(slog.DiscardHandler)})
	err := errors.Join(server.AddHook(acl, nil), server.AddListener(listeners.NewNet("tcp", listener)))
	if bridge != nil {
		err = errors.Join(err, server.AddHook(&bridgeHook{server: server, bridge: bridge, acl: acl}, nil))
	}
	if err != nil {
		return nil, err
	}
	return server, server.Serve()
}

func run(ctx context.Context) (err error) {
	bus := embedded.InMemory(embedded.Options{}) // use embedded.Open for a data directory, or kubemq.Dial for a KubeMQ server
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gateway.Shutdown(ctx)) }()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server, err := startBroker(gateway, new(auth.AllowHook), listener)
	if err != nil {
		return err
	}
	defer server.Close()

	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	received := make(chan *paho.Publish, 1)
	client := paho.NewClient(paho.ClientConfig{Conn: conn, OnPublishReceived: []func(paho.PublishReceived) (bool, error){
		func(m paho.PublishReceived) (bool, error) {
			received <- m.Packet
			return true, nil
		},
	}})
	if _, err := client.Connect(ctx, &paho.Connect{ClientID: "till-7", CleanStart: true}); err != nil {
		return err
	}
	// The queue keeps the message until a consumer subscribes, which mochi alone would not do.
	if _, err := client.Publish(ctx, &paho.Publish{Topic: "queues/invoices", QoS: 1, Payload: []byte("invoice 17")}); err != nil {
		return err
	}
	if _, err := client.Subscribe(ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: "$share/printers/queues/invoices", QoS: 1}}}); err != nil {
		return err
	}
	m := <-received
	fmt.Printf("received %q from %s\n", m.Payload, m.Topic)
	return client.Disconnect(&paho.Disconnect{})
}
