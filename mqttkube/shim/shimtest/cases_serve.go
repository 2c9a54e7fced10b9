package shimtest

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var serveCases = []testCase{
	{Name: "serve/native-requester", Run: testNativeRequester},
	{Name: "serve/mqtt-requester", Run: func(t *caseRun) {
		g := t.startGateway()
		checkMQTTRequester(t, g, g)
	}},
	{Name: "serve/unauthorized-channel", Run: testUnauthorizedResponderIsIgnored},
	{Name: "serve/only-receiver-responds", Run: testOnlyReceiverMayRespond},
	{Name: "serve/connection-lost", Run: testResponderConnectionLost},
	{Name: "serve/resumed", Run: testResumedResponder},
	{Name: "presence/events", Run: testPresenceEvents},
}

// makeResponse returns the PUBLISH that responds to request, with user properties written as key=value.
func makeResponse(request message, payload string, user ...string) message {
	return message{Topic: request.ResponseTopic, Correlation: request.Correlation, Payload: payload, QoS: 1, User: user}
}

func testNativeRequester(t *caseRun) {
	g := t.startGateway()
	c := g.connectResponder("$serve/queries/lamp/+")
	c.subscribe("$serve/commands/lamp/#", 1)
	t.expectFilterRefused(c.client, v5, "$serve/queries/denied", 1, 0x87)
	for i, row := range []struct {
		pattern  topic.Pattern
		user     []string
		expected mqttkube.Response
	}{
		{topic.Queries, []string{"kubemq-metadata=meta", "k=v"}, mqttkube.Response{
			Executed: true, Body: []byte("on"), Metadata: "meta", Tags: map[string]string{"k": "v"},
		}},
		{topic.Commands, nil, mqttkube.Response{Executed: true}},
		{topic.Commands, []string{"kubemq-executed=false", "kubemq-error=device fault"}, mqttkube.Response{Error: "device fault"}},
	} {
		t.SetStep("row %d", i)
		receiveResponse := t.sendNativeRequest(row.pattern, "lamp.1", "state?")
		request := c.receiveMessage()
		t.RequireEqual("the topic of the request", request.Topic, "$serve/"+row.pattern.String()+"/lamp/1")
		t.RequireEqual("the payload of the request", request.Payload, "state?")
		t.Require(request.ResponseTopic != "" && request.Correlation != "", "the request lacks a Response Topic or Correlation Data")
		c.publishMessage(makeResponse(request, "on", row.user...))
		got := receiveResponse()
		got.Sender = ""
		t.RequireEqual("the response", got, row.expected)
	}
}

// checkMQTTRequester sends queries from an MQTT client on local. With a responder on each of
// local and remote, exactly one responder must get each query.
func checkMQTTRequester(t *caseRun, local, remote *testGateway) {
	requester := local.connectRequester()
	a := remote.connectResponder("$serve/queries/lamp")
	requester.sendRequest("queries/lamp", "first", "id")
	a.publishMessage(makeResponse(a.receiveMessage(), "on"))
	requester.expectMessage(message{Topic: requester.replyTopic(), Payload: "on", QoS: 1, Correlation: "id"})

	b := local.connectResponder("$serve/queries/+")
	for _, n := range makePayloads(1, 10) {
		requester.sendRequest("queries/lamp", n, n)
		responder, request := receiveFromEither(a, b)
		t.RequireEqual("the next request to either responder", request.Payload, n)
		responder.publishMessage(makeResponse(request, n))
		requester.expectPayloads(requester.replyTopic(), n)
	}
}

// testUnauthorizedResponderIsIgnored subscribes a device that may read only its own channel to all
// commands. The gateway must not fail a command on another channel, which a native responder executes.
func testUnauthorizedResponderIsIgnored(t *caseRun) {
	receiveRequest := t.addNativeResponder(topic.Commands, "other")
	g := t.startGatewayWith(mqttkube.Options{Authorize: func(access mqttkube.Access) bool {
		// A wildcard filter is allowed, because each matching channel is authorized again on delivery.
		return access.ClientID != "device" || access.Channel == "device" || strings.ContainsAny(access.Channel, "*>")
	}})
	device := g.connect(connectOptions{clientID: "device"})
	device.subscribe("$serve/commands/#", 1)
	replyLate := func() {
		request := receiveRequest()
		// A round trip through the device lets any response of the gateway to request reach the bus first.
		receiveDeviceResponse := t.sendNativeRequest(topic.Commands, "device", "own")
		device.publishMessage(makeResponse(device.expectUnacked("own"), ""))
		t.Require(receiveDeviceResponse().Executed, "the command on the device's own channel has Executed false")
		request.reply(mqttkube.Response{Executed: true})
	}

	t.SetStep("a native requester")
	receiveResponse := t.sendNativeRequest(topic.Commands, "other", "not for the device")
	replyLate()
	response := receiveResponse()
	t.Require(response.Executed, "the response has Executed false and Error %q, expected the native responder's reply", response.Error)

	t.SetStep("an MQTT requester")
	requester := g.connectRequester()
	requester.sendRequest("commands/other", "not for the device", "id")
	replyLate()
	requester.expectMessage(message{Topic: requester.replyTopic(), QoS: 1, Correlation: "id", User: []string{"kubemq-executed=true"}})
	device.expectNoDelivery()
}

func testOnlyReceiverMayRespond(t *caseRun) {
	g := t.startGateway()
	c := g.connectResponder("$serve/queries/lamp")
	other := g.connect(connectOptions{})
	receiveResponse := t.sendNativeRequest(topic.Queries, "lamp", "state?")
	request := c.receiveMessage()
	t.expectRefusal("PUBACK for another client's response", other.tryPublish(makeResponse(request, "forged")), 0x87)
	t.Require(other.trySubscribe(request.ResponseTopic, 1).code >= 0x80, "another client could subscribe to the Response Topic")
	c.publishMessage(makeResponse(request, "genuine"))
	t.expectRefusal("PUBACK for a second response", c.tryPublish(makeResponse(request, "again")), 0x87)
	t.RequireEqual("the response", string(receiveResponse().Body), "genuine")
}

// testResponderConnectionLost expects an error response without a timeout: RequestTimeout is longer than t.Timeout.
func testResponderConnectionLost(t *caseRun) {
	g := t.startGateway()
	requester := g.connectRequester()
	c := g.connectResponder("$serve/commands/lamp")
	requester.sendRequest("commands/lamp", "on", "id")
	c.expectUnacked("on")
	c.closeSocket()
	requester.expectErrorResponse("id")
}

func testResumedResponder(t *caseRun) {
	g := t.startGateway()
	options := connectOptions{clientID: "persistent", sessionExpiry: longExpiry}
	requester := g.connectRequester()
	c := g.connect(options)
	c.subscribe("$serve/queries/lamp", 1)
	c.disconnect()
	t.waitForNoResponder(topic.Queries, "lamp")
	replacement := g.connectResponder("$serve/queries/+")
	checkServes := func(responder *rawClient) {
		for _, n := range makePayloads(1, 4) {
			requester.sendRequest("queries/lamp", n, n)
			responder.publishMessage(makeResponse(responder.receiveMessage(), n))
			requester.expectPayloads(requester.replyTopic(), n)
		}
	}
	checkServes(replacement)
	replacement.disconnect()
	t.waitForNoResponder(topic.Queries, "lamp")
	checkServes(g.resumeSession(options))
}

func testPresenceEvents(t *caseRun) {
	options := mqttkube.Options{PresenceChannel: "mqtt.presence"}
	observer := t.startGatewayWith(options).connect(connectOptions{clientID: "observer"})
	observer.subscribe("events/mqtt/presence", 1)
	const id = "a \"quoted\"\nid"
	expectEvent := func(eventType string) (reason string) {
		var e struct {
			Event, Reason string
			ClientID      string `json:"client_id"`
			Time          time.Time
		}
		for e.ClientID == "" || e.ClientID == observer.id {
			t.RequireNoError("decoding a presence event", json.Unmarshal([]byte(observer.receiveMessage().Payload), &e))
		}
		t.Require(e.Event == eventType && e.ClientID == id && e.Reason != "" && !e.Time.IsZero(),
			"got %+v, expected a %s event for %q", e, eventType, id)
		return e.Reason
	}

	g := t.startGatewayWith(options)
	c := g.connect(connectOptions{clientID: id})
	expectEvent("connect")
	for _, name := range []string{"events/mqtt/presence", "mqtt.presence"} {
		t.expectRefusal("PUBACK for a forged event", c.tryPublish(message{Topic: name, Payload: "forged", QoS: 1}), 0x87)
	}
	c.disconnect()
	normalReason := expectEvent("disconnect")
	g.connect(connectOptions{clientID: id}).closeSocket()
	expectEvent("connect")
	t.Require(expectEvent("disconnect") != normalReason, "a lost connection and a DISCONNECT both have the reason %q", normalReason)
}
