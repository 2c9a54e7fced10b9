// Responder is the MQTT 5 client of docs/tutorial.md that responds to commands and queries.
// Its argument is the address of the gateway.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/eclipse/paho.golang/paho"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: responder HOST:PORT")
	}
	ctx := context.Background()
	conn, err := net.Dial("tcp", os.Args[1])
	exitOnError(err)
	client := paho.NewClient(paho.ClientConfig{Conn: conn})
	client.AddOnPublishReceived(func(received paho.PublishReceived) (bool, error) {
		request := received.Packet
		fmt.Printf("%s %s\n", request.Topic, request.Payload)
		// The gateway discards the payload of a response to a command.
		_, err := client.Publish(ctx, &paho.Publish{Topic: request.Properties.ResponseTopic, Payload: []byte("locked")})
		return true, err
	})
	_, err = client.Connect(ctx, &paho.Connect{ClientID: "door", CleanStart: true})
	exitOnError(err)
	_, err = client.Subscribe(ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{
		{Topic: "$serve/commands/door/+"},
		{Topic: "$serve/queries/door/+"},
	}})
	exitOnError(err)
	fmt.Println("waiting for requests")
	<-client.Done()
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
