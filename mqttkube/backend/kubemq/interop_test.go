package kubemq_test

import (
	"context"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/paho"
	sdk "github.com/kubemq-io/kubemq-go"
	"github.com/kubemq-io/kubemq-go/queues_stream"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
)

// clientPair is a Paho client that is connected to a gateway, and a kubemq-go client that is connected to the gateway's server.
type clientPair struct {
	t             *testing.T
	ctx           context.Context
	mqtt          *paho.Client
	mqttMessages  chan *paho.Publish
	native        *sdk.Client
	host          string
	port          int
	channelPrefix string
	nativeErrors  chan error
}

func runInteropTest(t *testing.T, test func(*clientPair)) {
	t.Parallel()
	for name, getAddress := range (addressProviders{"grpcapi": startGRPCAPI, "real": requireRealServer}) {
		t.Run(name, func(t *testing.T) { test(newClientPair(t, getAddress(t))) })
	}
}

func newClientPair(t *testing.T, address string) *clientPair {
	p := &clientPair{
		t: t, ctx: newTimeoutContext(t), channelPrefix: newChannelName(),
		mqttMessages: make(chan *paho.Publish, 100), nativeErrors: make(chan error, 100),
	}
	conn, err := net.Dial("tcp", serveMQTT(t, dialBackend(t, address, kubemq.Options{})))
	requireNoError(t, err)
	p.mqtt = paho.NewClient(paho.ClientConfig{Conn: conn, OnPublishReceived: []func(paho.PublishReceived) (bool, error){
		func(received paho.PublishReceived) (bool, error) {
			// A request sent before its native responder was active fails, and is sent again.
			if received.Packet.Properties.User.Get("kubemq-executed") != "false" {
				p.mqttMessages <- received.Packet
			}
			return true, nil
		},
	}})
	_, err = p.mqtt.Connect(p.ctx, &paho.Connect{ClientID: "device", CleanStart: true})
	requireNoError(t, err)
	t.Cleanup(func() { _ = p.mqtt.Disconnect(&paho.Disconnect{}) })

	host, port, _ := net.SplitHostPort(address)
	p.host = host
	p.port, _ = strconv.Atoi(port)
	p.native, err = sdk.NewClient(p.ctx, sdk.WithAddress(p.host, p.port),
		sdk.WithClientId(p.channelPrefix), sdk.WithTransportType(sdk.TransportTypeGRPC))
	requireNoError(t, err)
	t.Cleanup(func() { p.native.Close() })
	return p
}

// messageView holds the fields of a message that both clients can observe. Name is the topic or channel.
type messageView struct {
	Name, Body, Metadata string
	Tags                 map[string]string
}

var (
	unitTags            = map[string]string{"unit": "°C"}
	unitAndMetadataTags = map[string]string{"unit": "°C", "kubemq-metadata": "of"}
)

// makeNames returns a topic that contains a space, and its channel.
func (p *clientPair) makeNames(prefix, leaf string) (name, channel string) {
	return prefix + "/" + p.channelPrefix + "/Living Room/" + leaf, p.channelPrefix + ".Living_x20_Room." + leaf
}

func (p *clientPair) subscribeMQTT(filter string) {
	_, err := p.mqtt.Subscribe(p.ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}})
	requireNoError(p.t, err)
}

func (p *clientPair) publishMQTT(name, payload string, properties paho.PublishProperties) {
	properties.User.Add("unit", "°C")
	_, err := p.mqtt.Publish(p.ctx, &paho.Publish{Topic: name, QoS: 1, Payload: []byte(payload), Properties: &properties})
	requireNoError(p.t, err)
}

func (p *clientPair) expectMQTTMessage(expected messageView) *paho.Publish {
	p.t.Helper()
	got, tags := testkit.Receive(p.t, p.mqttMessages), map[string]string{}
	for _, property := range got.Properties.User {
		tags[property.Key] = property.Value
	}
	requireEqual(p.t, "the MQTT client's message", expected, messageView{Name: got.Topic, Body: string(got.Payload), Tags: tags})
	return got
}

// sendUntilReceived repeats send until a message arrives, because a kubemq-go subscription
// does not signal when it becomes active.
func sendUntilReceived[T any](p *clientPair, messages <-chan T, send func()) T {
	for {
		send()
		select {
		case message := <-messages:
			return message
		case err := <-p.nativeErrors:
			p.t.Fatal(err)
		case <-time.After(200 * time.Millisecond):
		}
	}
}

func TestInteropEvents(t *testing.T) {
	runInteropTest(t, func(p *clientPair) {
		name, channel := p.makeNames("events", "up")
		events, err := p.native.SubscribeToEvents(p.ctx, channel, "", p.nativeErrors)
		requireNoError(p.t, err)
		got := sendUntilReceived(p, events, func() { p.publishMQTT(name, "21", paho.PublishProperties{ContentType: "text/plain"}) })
		requireEqual(p.t, "the native event", messageView{Name: channel, Body: "21", Tags: unitTags},
			messageView{Name: got.Channel, Body: string(got.Body), Metadata: got.Metadata, Tags: got.Tags})

		name, channel = p.makeNames("events", "down")
		p.subscribeMQTT("events/" + p.channelPrefix + "/+/down")
		requireNoError(p.t, p.native.E().SetChannel(channel).SetBody([]byte("22")).SetMetadata("of").SetTags(unitTags).Send(p.ctx))
		p.expectMQTTMessage(messageView{Name: name, Body: "22", Tags: unitAndMetadataTags})
		p.publishMQTT(name, "", paho.PublishProperties{ContentType: "text/plain"})
		requireEqual(p.t, "the content type", "text/plain", p.expectMQTTMessage(messageView{Name: name, Tags: unitTags}).Properties.ContentType)
	})
}

func TestInteropStore(t *testing.T) {
	runInteropTest(t, func(p *clientPair) {
		name, channel := p.makeNames("store", "up")
		p.publishMQTT(name, "21", paho.PublishProperties{})
		events, err := p.native.SubscribeToEventsStore(p.ctx, channel, "", p.nativeErrors, sdk.StartFromFirstEvent())
		requireNoError(p.t, err)
		got := testkit.Receive(p.t, events)
		requireEqual(p.t, "the native event", messageView{Name: channel, Body: "21", Tags: unitTags},
			messageView{Name: got.Channel, Body: string(got.Body), Metadata: got.Metadata, Tags: got.Tags})

		name, channel = p.makeNames("store", "down")
		p.subscribeMQTT(name)
		_, err = p.native.ES().SetChannel(channel).SetBody([]byte("22")).SetMetadata("of").SetTags(unitTags).Send(p.ctx)
		requireNoError(p.t, err)
		p.expectMQTTMessage(messageView{Name: name, Body: "22", Tags: unitAndMetadataTags})
	})
}

func TestInteropQueues(t *testing.T) {
	runInteropTest(t, func(p *clientPair) {
		name, channel := p.makeNames("queues", "up")
		p.publishMQTT(name, "21", paho.PublishProperties{})
		queues, err := queues_stream.NewQueuesStreamClient(p.ctx, queues_stream.WithAddress(p.host, p.port),
			queues_stream.WithClientId(p.channelPrefix))
		requireNoError(p.t, err)
		defer queues.Close()
		request := queues_stream.NewPollRequest().SetChannel(channel).SetMaxItems(1).SetWaitTimeout(30_000).SetAutoAck(true)
		polled, err := queues.Poll(p.ctx, request)
		requireNoError(p.t, err)
		requireEqual(p.t, "the number of queue messages", 1, len(polled.Messages))
		got := polled.Messages[0]
		requireEqual(p.t, "the native queue message", messageView{Name: channel, Body: "21", Tags: unitTags},
			messageView{Name: got.Channel, Body: string(got.Body), Metadata: got.Metadata, Tags: got.Tags})

		name, channel = p.makeNames("queues", "down")
		p.subscribeMQTT("$share/workers/" + name)
		_, err = p.native.QM().SetChannel(channel).SetBody([]byte("22")).SetMetadata("of").SetTags(unitTags).Send(p.ctx)
		requireNoError(p.t, err)
		p.expectMQTTMessage(messageView{Name: name, Body: "22", Tags: unitAndMetadataTags})
	})
}

const replyTopic = "$reply/device/answers"

// prepareRequest subscribes to replyTopic, and returns a function that sends a request to the topic name.
func (p *clientPair) prepareRequest(name string) func() {
	p.subscribeMQTT(replyTopic)
	return func() {
		p.publishMQTT(name, "21", paho.PublishProperties{ResponseTopic: replyTopic, CorrelationData: []byte{0, 0xFF}})
	}
}

// respondOnce makes the MQTT client respond to the request that sendRequest sends.
func (p *clientPair) respondOnce(pattern string, sendRequest func(channel string) error) {
	name, channel := p.makeNames("$serve/"+pattern, "down")
	p.subscribeMQTT(name)
	requestErr := make(chan error, 1)
	go func() { requestErr <- sendRequest(channel) }()
	request := p.expectMQTTMessage(messageView{Name: name, Body: "22", Tags: unitAndMetadataTags})
	p.publishMQTT(request.Properties.ResponseTopic, "23", paho.PublishProperties{CorrelationData: request.Properties.CorrelationData})
	requireNoError(p.t, testkit.Receive(p.t, requestErr))
}

func TestInteropCommands(t *testing.T) {
	runInteropTest(t, func(p *clientPair) {
		var response *sdk.CommandResponse
		p.respondOnce("commands", func(channel string) (err error) {
			response, err = p.native.C().SetChannel(channel).SetBody([]byte("22")).SetMetadata("of").SetTags(unitTags).
				SetTimeout(callTimeout).Send(p.ctx)
			return err
		})
		requireEqual(p.t, "executed", true, response.Executed)

		name, channel := p.makeNames("commands", "up")
		commands, err := p.native.SubscribeToCommands(p.ctx, channel, "", p.nativeErrors)
		requireNoError(p.t, err)
		got := sendUntilReceived(p, commands, p.prepareRequest(name))
		requireEqual(p.t, "the native command", messageView{Name: channel, Body: "21", Tags: unitTags},
			messageView{Name: got.Channel, Body: string(got.Body), Metadata: got.Metadata, Tags: got.Tags})
		requireNoError(p.t, p.native.R().SetRequestId(got.Id).SetResponseTo(got.ResponseTo).SetExecutedAt(time.Now()).Send(p.ctx))
		reply := p.expectMQTTMessage(messageView{Name: replyTopic, Tags: map[string]string{"kubemq-executed": "true"}})
		requireEqual(p.t, "the correlation data", []byte{0, 0xFF}, reply.Properties.CorrelationData)
	})
}

func TestInteropQueries(t *testing.T) {
	runInteropTest(t, func(p *clientPair) {
		var response *sdk.QueryResponse
		p.respondOnce("queries", func(channel string) (err error) {
			response, err = p.native.Q().SetChannel(channel).SetBody([]byte("22")).SetMetadata("of").SetTags(unitTags).
				SetTimeout(callTimeout).Send(p.ctx)
			return err
		})
		requireEqual(p.t, "the native response", messageView{Body: "23", Tags: unitTags},
			messageView{Body: string(response.Body), Metadata: response.Metadata, Tags: response.Tags})

		name, channel := p.makeNames("queries", "up")
		queries, err := p.native.SubscribeToQueries(p.ctx, channel, "", p.nativeErrors)
		requireNoError(p.t, err)
		got := sendUntilReceived(p, queries, p.prepareRequest(name))
		requireEqual(p.t, "the native query", messageView{Name: channel, Body: "21", Tags: unitTags},
			messageView{Name: got.Channel, Body: string(got.Body), Metadata: got.Metadata, Tags: got.Tags})
		requireNoError(p.t, p.native.R().SetRequestId(got.Id).SetResponseTo(got.ResponseTo).SetExecutedAt(time.Now()).
			SetBody([]byte("24")).SetMetadata("of").SetTags(unitTags).Send(p.ctx))
		p.expectMQTTMessage(messageView{Name: replyTopic, Body: "24", Tags: unitAndMetadataTags})
	})
}
