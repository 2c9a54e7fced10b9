package main

import (
	"context"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/DrmagicE/gmqtt/config"
	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

const receiveTimeout = 20 * time.Second

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startTestBroker(t *testing.T) (address string) {
	bus := embedded.InMemory(embedded.Options{})
	t.Cleanup(func() { requireNoError(t, bus.Close()) })
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, gateway.Shutdown(context.Background())) })
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	shutdown, err := startBroker(gateway, listener)
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, shutdown(context.Background())) })
	return listener.Addr().String()
}

// testClient acknowledges a message only in receiveMessage.
type testClient struct {
	*paho.Client
	t        *testing.T
	conn     net.Conn
	messages chan *paho.Publish
}

func connectClient(t *testing.T, address string, connect paho.Connect) *testClient {
	conn, err := net.Dial("tcp", address)
	requireNoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	c := &testClient{t: t, conn: conn, messages: make(chan *paho.Publish, 256)}
	c.Client = paho.NewClient(paho.ClientConfig{
		Conn: conn, EnableManualAcknowledgment: true, SendAcksInterval: time.Millisecond,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			c.messages <- r.Packet
			return true, nil
		}},
	})
	_, err = c.Connect(t.Context(), &connect)
	requireNoError(t, err)
	return c
}

func (c *testClient) subscribeTo(filter string) {
	_, err := c.Subscribe(c.t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}})
	requireNoError(c.t, err)
}

func (c *testClient) publishPayload(topic, payload string) {
	_, err := c.Publish(c.t.Context(), &paho.Publish{Topic: topic, QoS: 1, Payload: []byte(payload)})
	requireNoError(c.t, err)
}

func (c *testClient) receiveMessage() *paho.Publish {
	c.t.Helper()
	select {
	case m := <-c.messages:
		requireNoError(c.t, c.Ack(m))
		return m
	case <-time.After(receiveTimeout):
		c.t.Fatalf("no message arrived within %v", receiveTimeout)
		return nil
	}
}

func (c *testClient) expectPayload(expected string) *paho.Publish {
	c.t.Helper()
	m := c.receiveMessage()
	if string(m.Payload) != expected {
		c.t.Fatalf("got the payload %q, expected %q", m.Payload, expected)
	}
	return m
}

func TestStoredEventsSurviveAFullBrokerQueue(t *testing.T) {
	const storedCount = 5
	address := startTestBroker(t)
	consumer := connectClient(t, address, paho.Connect{ClientID: "consumer", Properties: &paho.ConnectProperties{ReceiveMaximum: new(uint16(100))}})
	consumer.subscribeTo("store/a")
	consumer.subscribeTo("local")
	producer := connectClient(t, address, paho.Connect{ClientID: "producer"})
	for range storedCount {
		for range config.DefaultMQTTConfig.MaxQueuedMsg / 2 {
			producer.publishPayload("local", "filler")
		}
		producer.publishPayload("store/a", "stored")
	}
	for index := range storedCount {
		producer.publishPayload("store/a", strconv.Itoa(index))
	}
	for index := -storedCount; index < storedCount; {
		m := consumer.receiveMessage()
		if m.Topic == "local" {
			continue
		}
		expected := "stored"
		if index >= 0 {
			expected = strconv.Itoa(index)
		}
		if string(m.Payload) != expected {
			t.Fatalf("got the payload %q, expected %q", m.Payload, expected)
		}
		index++
	}
}

func TestQueueMessageAboveTheMaximumPacketSizeIsRequeued(t *testing.T) {
	address := startTestBroker(t)
	limited := connectClient(t, address, paho.Connect{ClientID: "limited", Properties: &paho.ConnectProperties{MaximumPacketSize: new(uint32(100))}})
	limited.subscribeTo("$share/g/queues/a")
	producer, large := connectClient(t, address, paho.Connect{ClientID: "producer"}), string(make([]byte, 200))
	producer.publishPayload("queues/a", large)
	producer.publishPayload("queues/a", "small")
	limited.expectPayload("small")
	producer.subscribeTo("$share/g/queues/a")
	producer.expectPayload(large)
}

func TestWillReachesTheBus(t *testing.T) {
	address := startTestBroker(t)
	client := connectClient(t, address, paho.Connect{ClientID: "sensor", WillMessage: &paho.WillMessage{Topic: "queues/wills", QoS: 1, Payload: []byte("offline")}})
	requireNoError(t, client.conn.Close())
	consumer := connectClient(t, address, paho.Connect{ClientID: "consumer"})
	consumer.subscribeTo("$share/g/queues/wills")
	consumer.expectPayload("offline")
}

func TestRetainedEventIsDeliveredOnceWithItsExpiry(t *testing.T) {
	client := connectClient(t, startTestBroker(t), paho.Connect{ClientID: "client"})
	_, err := client.Publish(t.Context(), &paho.Publish{
		Topic: "events/a", QoS: 1, Retain: true, Payload: []byte("retained"), Properties: &paho.PublishProperties{MessageExpiry: new(uint32(600))},
	})
	requireNoError(t, err)
	client.subscribeTo("events/a")
	m := client.expectPayload("retained")
	if expiry := m.Properties.MessageExpiry; !m.Retain || expiry == nil || *expiry < 500 || *expiry > 600 {
		t.Errorf("got %v, expected Retain and an expiry interval from 500 to 600", m)
	}
	client.subscribeTo("#")
	client.publishPayload("local", "live")
	client.expectPayload("live")
}
