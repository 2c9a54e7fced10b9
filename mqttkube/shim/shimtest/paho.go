package shimtest

import (
	"net"
	"net/url"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
	paho311 "github.com/eclipse/paho.mqtt.golang"
)

// pahoInboxSize is more deliveries than any case leaves unread on a Paho client.
const pahoInboxSize = 256

// connectPaho connects Paho's client for v, with a new client id and a clean session.
func (g *testGateway) connectPaho(v version) client {
	c := client{t: g.t, id: g.t.newClientID()}
	if v == v311 {
		c.driver = connectPahoV311(g.t, c.id, g.dialHost())
	} else {
		c.driver = connectPahoV5(g.t, c.id, g.dialHost())
	}
	return c
}

// connectRequester connects an MQTT 5 client that subscribes to its replyTopic.
func (g *testGateway) connectRequester() client {
	c := g.connectPaho(v5)
	c.subscribe(c.replyTopic(), 1)
	return c
}

// pahoV5 is the driver for paho.golang, which implements MQTT 5.
type pahoV5 struct {
	t      *caseRun
	client *paho.Client
	inbox  chan message
}

func connectPahoV5(t *caseRun, clientID string, socket net.Conn) *pahoV5 {
	c := &pahoV5{t: t, inbox: make(chan message, pahoInboxSize)}
	c.client = paho.NewClient(paho.ClientConfig{
		Conn: packets.NewThreadSafeConn(socket), PacketTimeout: t.Timeout,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(received paho.PublishReceived) (bool, error) {
			m := toMessage(received.Packet.Packet())
			m.SubscriptionID = derefOrZero(received.Packet.Properties.SubscriptionIdentifier)
			trySend(c.inbox, m)
			return true, nil
		}},
	})
	_, err := c.client.Connect(t.newContext(), &paho.Connect{ClientID: clientID, CleanStart: true})
	t.RequireNoError("connecting paho.golang", err)
	return c
}

func (c *pahoV5) trySubscribe(filter string, qos byte) ackResult {
	suback, err := c.client.Subscribe(c.t.newContext(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: qos}}})
	c.t.Require(suback != nil && len(suback.Reasons) == 1, "paho.golang got no SUBACK with one code: %v", err)
	return ackResult{code: reasonCode(suback.Reasons[0]), reason: derefOrZero(suback.Properties).ReasonString}
}

func (c *pahoV5) tryPublish(m message) ackResult {
	response, err := c.client.Publish(c.t.newContext(), paho.PublishFromPacketPublish(m.toPacket()))
	c.t.Require(response != nil, "paho.golang got no acknowledgement of %v: %v", m, err)
	return ackResult{code: reasonCode(response.ReasonCode), reason: derefOrZero(response.Properties).ReasonString}
}

func (c *pahoV5) receiveMessage() message { return c.t.Receive("a delivery to paho.golang", c.inbox) }

// pahoV311 is the driver for paho.mqtt.golang, which implements MQTT 3.1.1.
type pahoV311 struct {
	t              *caseRun
	client         paho311.Client
	inbox          chan message
	connectionLost chan struct{}
}

func connectPahoV311(t *caseRun, clientID string, socket net.Conn) *pahoV311 {
	c := &pahoV311{t: t, inbox: make(chan message, pahoInboxSize), connectionLost: make(chan struct{})}
	c.client = paho311.NewClient(paho311.NewClientOptions().
		AddBroker("tcp://" + socket.RemoteAddr().String()).
		SetClientID(clientID).SetProtocolVersion(4).SetAutoReconnect(false).SetKeepAlive(0).
		SetCustomOpenConnectionFn(func(*url.URL, paho311.ClientOptions) (net.Conn, error) { return socket, nil }).
		SetConnectionLostHandler(func(paho311.Client, error) { close(c.connectionLost) }).
		SetDefaultPublishHandler(func(_ paho311.Client, m paho311.Message) {
			trySend(c.inbox, message{Topic: m.Topic(), Payload: string(m.Payload()), QoS: m.Qos(), Retain: m.Retained(), Dup: m.Duplicate()})
		}))
	t.Require(c.waitForToken(c.client.Connect()), "paho.mqtt.golang could not connect")
	return c
}

// waitForToken reports whether the operation of token succeeds before the connection is lost.
func (c *pahoV311) waitForToken(token paho311.Token) bool {
	select {
	case <-token.Done():
		return token.Error() == nil
	case <-c.connectionLost:
	case <-c.t.newContext().Done():
		c.t.Fatalf("timeout after %v waiting for paho.mqtt.golang to get an acknowledgement or lose its connection", c.t.Timeout)
	}
	return false
}

func (c *pahoV311) trySubscribe(filter string, qos byte) ackResult {
	token := c.client.Subscribe(filter, qos, nil)
	if c.waitForToken(token) {
		for _, granted := range token.(*paho311.SubscribeToken).Result() {
			return ackResult{code: reasonCode(granted)}
		}
	}
	return ackResult{code: connectionClosed}
}

func (c *pahoV311) tryPublish(m message) ackResult {
	if !c.waitForToken(c.client.Publish(m.Topic, m.QoS, m.Retain, m.Payload)) {
		return ackResult{code: connectionClosed}
	}
	return ackResult{}
}

func (c *pahoV311) receiveMessage() message {
	return c.t.Receive("a delivery to paho.mqtt.golang", c.inbox)
}
