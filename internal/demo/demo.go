// Package demo demonstrates the five patterns in both directions, between an MQTT client
// (paho.golang) and a native client (kubemq-go).
package demo

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/eclipse/paho.golang/paho"
	"github.com/kubemq-io/kubemq-go"
)

const stepTimeout = 10 * time.Second

// Target holds the addresses that the two clients connect to.
type Target struct {
	// MQTT and KubeMQ are host:port.
	MQTT, KubeMQ string
	// Token and CAFile are optional, and apply to KubeMQ.
	Token, CAFile string
}

type runner struct {
	// runID is the id of both clients and a level of every topic, which isolates runs that share a server.
	runID        string
	mqtt         *paho.Client
	mqttMessages chan *paho.Publish
	native       *kubemq.Client
	nativeErrors chan error
	output       io.Writer
}

// Run runs one step for each pattern and prints its messages to output. It stops at the first error.
func Run(ctx context.Context, target Target, output io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := &runner{runID: "demo-" + strings.ToLower(rand.Text()[:4]), mqttMessages: make(chan *paho.Publish, 256), output: output}
	if err := r.connectNative(ctx, target); err != nil {
		return fmt.Errorf("connect to KubeMQ at %s: %w", target.KubeMQ, err)
	}
	defer r.native.Close()
	if err := r.connectMQTT(ctx, target.MQTT); err != nil {
		return fmt.Errorf("connect to MQTT at %s: %w", target.MQTT, err)
	}
	defer func() { _ = r.mqtt.Disconnect(&paho.Disconnect{}) }()

	for _, step := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"Events", r.runEvents}, {"Events-Store", r.runStore}, {"Queues", r.runQueues},
		{"Commands", r.runCommands}, {"Queries", r.runQueries},
	} {
		fmt.Fprintln(output, step.name)
		stepCtx, cancelStep := context.WithTimeout(ctx, stepTimeout)
		r.nativeErrors = make(chan error, 16) // the previous channel receives the cancellation of the previous step
		err := step.run(stepCtx)
		cancelStep()
		if err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	fmt.Fprintln(output, "All five patterns work in both directions.")
	return nil
}

func (r *runner) connectNative(ctx context.Context, target Target) error {
	host, portText, err := net.SplitHostPort(target.KubeMQ)
	if err != nil {
		return err
	}
	port, err := strconv.Atoi(portText)
	if err != nil {
		return err
	}
	options := []kubemq.Option{
		kubemq.WithAddress(host, port), kubemq.WithClientId(r.runID), kubemq.WithAuthToken(target.Token),
		kubemq.WithTransportType(kubemq.TransportTypeGRPC), kubemq.WithCheckConnection(true),
	}
	if target.CAFile != "" {
		options = append(options, kubemq.WithCredentials(target.CAFile, ""))
	}
	r.native, err = kubemq.NewClient(ctx, options...)
	return err
}

func (r *runner) connectMQTT(ctx context.Context, address string) error {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	r.mqtt = paho.NewClient(paho.ClientConfig{Conn: socket})
	r.mqtt.AddOnPublishReceived(func(received paho.PublishReceived) (bool, error) {
		r.mqttMessages <- received.Packet
		return true, nil
	})
	if _, err := r.mqtt.Connect(ctx, &paho.Connect{ClientID: r.runID, CleanStart: true}); err != nil {
		return err
	}
	return r.subscribeMQTT(ctx, r.responseTopic())
}

func (r *runner) responseTopic() string { return "$reply/" + r.runID + "/r" }

// buildNames returns an MQTT topic of this run and the channel that it maps to.
func (r *runner) buildNames(prefix, name string) (topic, channel string) {
	return prefix + "/" + r.runID + "/" + name, r.runID + "." + name
}

func (r *runner) subscribeMQTT(ctx context.Context, filter string) error {
	_, err := r.mqtt.Subscribe(ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}})
	return err
}

func (r *runner) publishMQTT(ctx context.Context, topic, payload string, properties *paho.PublishProperties) error {
	_, err := r.mqtt.Publish(ctx, &paho.Publish{Topic: topic, QoS: 1, Payload: []byte(payload), Properties: properties})
	return err
}

// receiveNext returns the next of messages, or the error of a native subscription.
func (r *runner) receiveNext[T any](ctx context.Context, messages <-chan *T) (*T, error) {
	select {
	case message, open := <-messages:
		if !open {
			return nil, io.ErrUnexpectedEOF
		}
		return message, nil
	case err := <-r.nativeErrors:
		return nil, err
	case <-ctx.Done():
		return nil, fmt.Errorf("no message received: %w", ctx.Err())
	}
}

// reportDelivery prints a delivered message, or returns an error if its payload is not the expected one.
func (r *runner) reportDelivery(source, destination string, payload []byte, expected string) error {
	if string(payload) != expected {
		return fmt.Errorf("%s received %q, expected %q", destination, payload, expected)
	}
	fmt.Fprintf(r.output, "  %-36s -> %-43s %s\n", source, destination, payload)
	return nil
}
