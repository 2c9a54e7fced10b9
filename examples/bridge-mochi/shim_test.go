package main

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/paho"
	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/hooks/auth"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

func publishToBus(t *testing.T, bridge mqttkube.Bridge, topic, payload string) {
	message := mqttkube.Publication{Topic: []byte(topic), Payload: []byte(payload), QoS: 1}
	requireNoError(t, bridge.Publish(t.Context(), mqttkube.Identity{ClientID: "application"}, message))
}

func (c *rawClient) expectDelivery(t *testing.T, expectedPayload string) (packetID uint16) {
	t.Helper()
	requireNoError(t, c.readPacket(packet.TypePublish))
	var m mqttkube.Publication
	_, err := packet.DecodeDelivery(packet.V5, c.frame, &m)
	if err != nil || string(m.Payload) != expectedPayload {
		t.Fatalf("received %q and %v, expected %q", m.Payload, err, expectedPayload)
	}
	return m.ID
}

func TestResumedSessionReceivesUnacknowledgedAndOfflineMessages(t *testing.T) {
	for topic, filter := range map[string]string{"store/a": "store/a", "queues/a": "$share/g/queues/a"} {
		t.Run(topic, func(t *testing.T) {
			gateway := newGateway(t)
			address := serveLoopback(t, gateway)
			info := mqttkube.ClientInfo{ID: "device", SessionExpiry: time.Hour, ReceiveMaximum: 1}
			first := connectClient(t, address, info)
			first.subscribeFilter(t, filter, 1)
			publishToBus(t, gateway, topic, "acknowledged")
			first.queuePacket(encoder.Ack(nil, mqttkube.Ack{Packet: reason.Puback, ID: first.expectDelivery(t, "acknowledged")}))
			publishToBus(t, gateway, topic, "unacknowledged")
			expectedID := first.expectDelivery(t, "unacknowledged")
			requireNoError(t, first.conn.Close())
			publishToBus(t, gateway, topic, "offline")

			second := connectClient(t, address, info)
			id := second.expectDelivery(t, "unacknowledged")
			if topic == "store/a" && id != expectedID {
				t.Errorf("resent with packet id %d, expected %d", id, expectedID)
			}
			second.queuePacket(encoder.Ack(nil, mqttkube.Ack{Packet: reason.Puback, ID: id}))
			second.expectDelivery(t, "offline")
		})
	}
}

type denySecretHook struct{ auth.AllowHook }

func (*denySecretHook) OnACLCheck(_ *mqtt.Client, topic string, _ bool) bool {
	return topic != "events/secret"
}

func TestAccessHookChecksDeliveriesAndWillReachesTheBus(t *testing.T) {
	gateway := newGateway(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	server, err := startBroker(gateway, new(denySecretHook), listener)
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, server.Close()) })
	subscriber := connectClient(t, listener.Addr().String(), mqttkube.ClientInfo{ID: "subscriber", CleanStart: true})
	subscriber.subscribeFilter(t, "events/+", 1)
	publishToBus(t, gateway, "events/secret", "denied")

	conn, err := net.Dial("tcp", listener.Addr().String())
	requireNoError(t, err)
	will := &paho.WillMessage{Topic: "events/status", Payload: []byte("will")}
	_, err = paho.NewClient(paho.ClientConfig{Conn: conn}).Connect(t.Context(), &paho.Connect{ClientID: "device", CleanStart: true, WillMessage: will})
	requireNoError(t, errors.Join(err, conn.Close()))
	subscriber.expectDelivery(t, "will")
	publishToBus(t, gateway, "events/status", "no duplicate")
	subscriber.expectDelivery(t, "no duplicate")
}
