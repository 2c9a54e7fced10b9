package shimtest

import (
	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var requestCases = []testCase{
	{Name: "requests/responses", Run: testResponses},
	{Name: "requests/out-of-order", Run: testResponsesOutOfOrder},
	{Name: "requests/pending-limit", Run: testPendingRequestLimit},
	{Name: "requests/own-reply-topic", Run: testPublishToOwnReplyTopic},
	{Name: "requests/response-isolation", Run: testResponseIsolation},
	{Name: "requests/after-reconnect", Run: testResponseAfterReconnect},
}

func testResponses(t *caseRun) {
	c := t.startGateway().connectRequester()
	responders := map[string]func() nativeRequest{
		"commands/a/b": t.addNativeResponder(topic.Commands, "a.b"),
		"queries/a/b":  t.addNativeResponder(topic.Queries, "a.b"),
	}
	allFields := mqttkube.Response{Executed: true, Body: []byte("body"), Metadata: "meta", Tags: map[string]string{"k": "v"}}
	errorProperties := []string{"kubemq-error=device fault", "kubemq-executed=false"}
	for i, row := range []struct {
		topic    string
		response mqttkube.Response
		payload  string
		user     []string
	}{
		{"commands/a/b", allFields, "", []string{"kubemq-executed=true"}},
		{"commands/a/b", mqttkube.Response{Error: "device fault"}, "", errorProperties},
		{"queries/a/b", allFields, "body", []string{"k=v", "kubemq-metadata=meta"}},
		{"queries/a/b", mqttkube.Response{Executed: true}, "", nil},
		{"queries/a/b", mqttkube.Response{Error: "device fault", Body: []byte("body")}, "", errorProperties},
	} {
		t.SetStep("row %d", i)
		// The PUBACK must not wait for the response.
		c.publishMessage(message{
			Topic: row.topic, Payload: "do", QoS: 1, ResponseTopic: c.replyTopic(), Correlation: "\x00id", User: []string{"x=y"},
		})
		request := responders[row.topic]()
		t.RequireEqual("the tags of the request", t.decodeTags(request.Message), []string{"x=y"})
		t.RequireEqual("the channel of the request", request.Channel, "a.b")
		t.RequireEqual("the payload of the request", string(request.Payload), "do")
		request.reply(row.response)
		got := c.receiveMessage()
		got.ID = 0
		got.User = sortStrings(got.User)
		expected := message{Topic: c.replyTopic(), Payload: row.payload, QoS: 1, Correlation: "\x00id", User: row.user}
		t.RequireEqual("the response", got, expected)
	}
}

func testResponsesOutOfOrder(t *caseRun) {
	c := t.startGateway().connectRequester()
	receiveRequest := t.addNativeResponder(topic.Queries, "a")
	c.sendRequest("queries/a", "slow", "1")
	slow := receiveRequest()
	c.sendRequest("queries/a", "fast", "2")
	receiveRequest().echoPayload()
	c.expectMessage(message{Topic: c.replyTopic(), Payload: "fast", QoS: 1, Correlation: "2"})
	slow.echoPayload()
	c.expectMessage(message{Topic: c.replyTopic(), Payload: "slow", QoS: 1, Correlation: "1"})
}

func testPendingRequestLimit(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{Limits: mqttkube.Limits{PendingRequests: 1}})
	c := g.connectRequester()
	receiveRequest := t.addNativeResponder(topic.Queries, "a")
	c.sendRequest("queries/a", "first", "")
	first := receiveRequest()
	g.expectPublishRefused(v5, message{Topic: "queries/a", Payload: "x", ResponseTopic: "$reply/{own}/r"}, 0x97)
	first.echoPayload()
	c.expectPayloads(c.replyTopic(), "first")
	c.sendRequest("queries/a", "second", "")
	t.RequireEqual("the next request", string(receiveRequest().Payload), "second")
}

func testPublishToOwnReplyTopic(t *caseRun) {
	g := t.startGateway()
	for _, v := range []version{v5, v311} {
		c := g.connectPaho(v)
		c.subscribe("$reply/"+c.id+"/+/#", 1)
		c.publish("$reply/"+c.id+"/a/b", "to myself")
		c.expectPayloads("$reply/"+c.id+"/a/b", "to myself")
	}
	t.Require(g.backend.sentCount.Load() == 0, "a publish to $reply reached the bus")
}

func testResponseIsolation(t *caseRun) {
	g := t.startGateway()
	receiveRequest := t.addNativeResponder(topic.Queries, "q")
	var clients []*rawClient
	for _, id := range []string{"a", "a/b", "+", "#"} {
		c := g.connect(connectOptions{clientID: id})
		// Which filters are granted depends on the client id. None may deliver another client's response.
		for _, filter := range []string{"$reply/a/#", "$reply/a/b/#", "$reply/+/#", "$reply/+/b/r", "$reply/#", "#"} {
			c.trySubscribeAll(packets.Properties{}, packets.SubOptions{Topic: filter, QoS: 1})
		}
		clients = append(clients, c)
	}
	for _, c := range clients[:2] {
		c.publishMessage(message{Topic: "queries/q", Payload: c.id, QoS: 1, ResponseTopic: "$reply/a/b/r"})
		receiveRequest().echoPayload()
		c.expectPayloads("$reply/a/b/r", c.id)
	}
	t.publishNative(topic.Events, "last", sentinel)
	for _, c := range clients {
		for m := c.receiveMessage(); m.Payload != sentinel; m = c.receiveMessage() {
			t.Require(m.Payload == c.id, "%q got the response for %q", c.id, m.Payload)
		}
	}
}

func testResponseAfterReconnect(t *caseRun) {
	g := t.startGateway()
	receiveRequest := t.addNativeResponder(topic.Queries, "q")
	options := connectOptions{clientID: "requester", sessionExpiry: longExpiry}
	c := g.connect(options)
	c.subscribe(c.replyTopic(), 1)
	c.sendRequest("queries/q", "for the session", "")
	c.sendRequest("queries/q", "for the session", "")
	first, second := receiveRequest(), receiveRequest()
	c.disconnect()
	first.echoPayload()
	g.resumeSession(options).expectPayloads(c.replyTopic(), "for the session")

	newSession := g.connect(connectOptions{clientID: options.clientID})
	newSession.subscribe(c.replyTopic(), 1)
	second.echoPayload()
	t.WaitUntil("no request is pending", func() bool { return g.Stats().PendingRequests == 0 })
	newSession.publish(c.replyTopic(), sentinel)
	newSession.expectPayloads(c.replyTopic(), sentinel)
}
