// Request sends a query from an MQTT 5 client to a responder that uses kubemq-go.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"time"

	"github.com/eclipse/paho.golang/paho"
	"github.com/kubemq-io/kubemq-go"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/server"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	// Like the mqttkube binary, this program serves one bus on an MQTT port and on a gRPC port.
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	exitOnError(err)
	defer func() { exitOnError(gateway.Shutdown(ctx)) }()

	mqttServer, err := server.New(gateway, server.Options{})
	exitOnError(err)
	defer func() { exitOnError(mqttServer.Shutdown(ctx)) }()
	mqttAddress := serveOnFreePort(mqttServer.Serve)

	grpcServer, err := grpcapi.New(bus, grpcapi.Options{})
	exitOnError(err)
	defer func() { exitOnError(grpcServer.Shutdown(ctx)) }()
	grpcAddress := serveOnFreePort(grpcServer.Serve)

	responder, err := kubemq.NewQueriesClient(ctx, kubemq.WithAddress("127.0.0.1", grpcAddress.Port), kubemq.WithClientId("stock"))
	exitOnError(err)
	defer responder.Close()
	responderResult := make(chan error, 1)
	exitOnError(respondToQueries(ctx, responder, responderResult))
	exitOnError(sendQuery(ctx, mqttAddress.String()))
	exitOnError(<-responderResult)
}

// respondToQueries subscribes responder to the channel stock.level. The result of sending each response goes to results.
func respondToQueries(ctx context.Context, responder *kubemq.QueriesClient, results chan<- error) error {
	subscription := &kubemq.QueriesSubscription{Channel: "stock.level", ClientId: "stock"}
	return responder.Subscribe(ctx, subscription, func(query *kubemq.QueryReceive, err error) {
		if err != nil {
			return // the subscription has ended
		}
		response := kubemq.NewResponse().SetRequestId(query.Id).SetResponseTo(query.ResponseTo).SetExecutedAt(time.Now())
		results <- responder.Response(ctx, response.SetBody(fmt.Appendf(nil, "42 %s in stock", query.Body)))
	})
}

// sendQuery publishes a query from an MQTT 5 client, and prints the response.
func sendQuery(ctx context.Context, mqttAddress string) error {
	conn, err := net.Dial("tcp", mqttAddress)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := paho.NewClient(paho.ClientConfig{Conn: conn})
	responses := make(chan *paho.Publish, 1)
	client.AddOnPublishReceived(func(received paho.PublishReceived) (bool, error) {
		responses <- received.Packet
		return true, nil
	})
	if _, err := client.Connect(ctx, &paho.Connect{ClientID: "till-7", CleanStart: true}); err != nil {
		return err
	}
	const responseTopic = "$reply/till-7/stock" // the level after $reply must be the client's own id
	if _, err := client.Subscribe(ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: responseTopic, QoS: 1}}}); err != nil {
		return err
	}

	// kubemq-go's Subscribe returns before the subscription is active, so retry while the query has no responder.
	for ; ; time.Sleep(20 * time.Millisecond) {
		_, err := client.Publish(ctx, &paho.Publish{
			Topic: "queries/stock/level", QoS: 1, Payload: []byte("bolts"),
			Properties: &paho.PublishProperties{ResponseTopic: responseTopic, CorrelationData: []byte("q1")},
		})
		if err != nil {
			return err
		}
		// Every query gets a response. The gateway sends a failure response if there is no responder or on a timeout.
		if response := <-responses; response.Properties.User.Get(props.KeyExecuted) != "false" {
			fmt.Printf("%s on %s: %s\n", response.Properties.CorrelationData, response.Topic, response.Payload)
			return client.Disconnect(&paho.Disconnect{})
		}
	}
}

func serveOnFreePort(serve func(net.Listener) error) *net.TCPAddr {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	exitOnError(err)
	go func() { exitOnError(serve(listener)) }()
	return listener.Addr().(*net.TCPAddr)
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
