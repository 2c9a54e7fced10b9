package shimtest

import (
	"slices"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var bridgeRequestCases = slices.Concat(
	makeRequestCases(topic.Commands), makeRequestCases(topic.Queries),
	[]testCase{
		{Name: "requests/timeout", Run: testReplyAfterTimeout},
		{Name: "requests/out-of-order", Run: testResponsesOutOfOrder},
		{Name: "requests/foreign-response-topic", Run: testForeignResponseTopic},
		{Name: "requests/reply-isolation", Run: testReplyIsolation},
	},
)

// makeRequestCases returns the cases that send requests on pattern between MQTT and native clients.
func makeRequestCases(pattern topic.Pattern) []testCase {
	name := pattern.String()
	expectedBody := map[topic.Pattern]string{topic.Queries: "on"}[pattern] // the response to a command has no body
	return []testCase{
		{Name: name + "/mqtt-to-native", Run: func(t *caseRun) {
			c := t.startGateway().connectRequester()
			receiveRequest := t.addNativeResponder(pattern, "lamp")
			c.sendRequest(name+"/lamp", "on", "id")
			receiveRequest().echoPayload()
			expected := message{Topic: c.replyTopic(), Payload: expectedBody, QoS: 1, Correlation: "id"}
			if pattern == topic.Commands {
				expected.User = []string{"kubemq-executed=true"}
			}
			c.expectMessage(expected)
		}},
		{Name: name + "/native-to-mqtt", Run: func(t *caseRun) {
			c := t.startGateway().connectResponder("$serve/" + name + "/lamp")
			receiveResponse := t.sendNativeRequest(pattern, "lamp", "state?")
			request := c.receiveMessage()
			t.RequireEqual("the topic of the request", request.Topic, "$serve/"+name+"/lamp")
			t.RequireEqual("the payload of the request", request.Payload, "state?")
			c.publishMessage(makeResponse(request, "on"))
			got := receiveResponse()
			got.Sender = ""
			t.RequireEqual("the response", got, mqttkube.Response{Executed: true, Body: []byte(expectedBody)})
		}},
	}
}

func testReplyAfterTimeout(t *caseRun) {
	t.addNativeResponder(topic.Queries, "no-response")
	c := t.startGatewayWith(mqttkube.Options{RequestTimeout: 300 * time.Millisecond}).connectRequester()
	c.sendRequest("queries/no-response", "x", "id")
	c.expectErrorResponse("id")
}

func testForeignResponseTopic(t *caseRun) {
	g := t.startGateway()
	request := message{Topic: "queries/a", Payload: "x", QoS: 1, ResponseTopic: "$reply/other/r"}
	t.expectCode("PUBACK", g.connect(connectOptions{}).tryPublish(request), 0x83)
	t.Require(g.backend.sentCount.Load() == 0, "a refused request reached the bus")
}

// testReplyIsolation checks that only the requester gets a reply. The broker may grant or refuse the other client's filters.
func testReplyIsolation(t *caseRun) {
	g := t.startGateway()
	receiveRequest := t.addNativeResponder(topic.Queries, "a")
	requester, other := g.connectRequester(), g.connect(connectOptions{})
	other.trySubscribe(requester.replyTopic(), 1)
	other.trySubscribe("$reply/#", 1)
	other.subscribe("events/p", 1)
	requester.sendRequest("queries/a", "private", "id")
	receiveRequest().echoPayload()
	requester.expectPayloads(requester.replyTopic(), "private")
	t.publishNative(topic.Events, "p", sentinel)
	other.expectPayloads("events/p", sentinel)
}
