package shimtest

import (
	"bytes"
	"context"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var interceptorCases = []testCase{
	{Name: "interceptors/publish", Run: testPublishInterceptor},
	{Name: "interceptors/delivery", Run: testDeliveryInterceptor},
	{Name: "interceptors/identity", Run: testAuthorizeSeesIdentity},
	{Name: "sessions/disconnect", Run: testGatewayDisconnect},
}

func redactSecrets(payload []byte) []byte {
	return bytes.ReplaceAll(payload, []byte("secret"), []byte("***"))
}

func testPublishInterceptor(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGatewayWith(mqttkube.Options{PublishInterceptors: []mqttkube.PublishInterceptor{
		func(_ context.Context, _ mqttkube.Access, p *mqttkube.Publication) error {
			if string(p.Payload) == "invalid" {
				return reason.PayloadFormatInvalid
			}
			p.Payload = redactSecrets(p.Payload)
			return nil
		},
	}})
	live, publisher := g.connectPaho(v5), g.connectPaho(v5)
	live.subscribe("home/door/state", 1)
	t.expectRefusal("PUBACK", publisher.tryPublish(message{Topic: "home/door/state", Payload: "invalid", QoS: 1, Retain: true}), 0x99)
	publisher.publishRetained("home/door/state", "code secret")
	live.expectPayloads("home/door/state", "code ***")
	g.expectRetained(v5, "home/+/state", "home/door/state code ***")
	g.connect(connectOptions{will: &message{Topic: "home/door/state", Payload: "will secret", QoS: 1}}).closeSocket()
	live.expectPayloads("home/door/state", "will ***")
	checkRedactedRequest(t, g)
}

// checkRedactedRequest checks that both a query and its reply are redacted.
func checkRedactedRequest(t *caseRun, g *testGateway) {
	requester, responder := g.connectRequester(), g.connectResponder("$serve/queries/lamp")
	requester.sendRequest("queries/lamp", "request secret", "id")
	request := responder.receiveMessage()
	t.Require(request.Payload == "request ***", "the request's payload is %q", request.Payload)
	responder.publishMessage(makeResponse(request, "response secret"))
	requester.expectPayloads(requester.replyTopic(), "response ***")
}

func testDeliveryInterceptor(t *caseRun) {
	t.skipUnlessReplay()
	g := t.startGatewayWith(mqttkube.Options{DeliveryInterceptors: []mqttkube.DeliveryInterceptor{
		func(_ context.Context, access mqttkube.Access, d *mqttkube.Delivery) error {
			if access.ClientID != "trusted" {
				d.Payload = redactSecrets(d.Payload)
			}
			return nil
		},
	}})
	other, trusted := g.connectPaho(v5), g.connect(connectOptions{clientID: "trusted"})
	other.subscribe("home/door/state", 1)
	trusted.subscribe("home/door/state", 1)
	g.connectPaho(v5).publishRetained("home/door/state", "code secret")
	other.expectPayloads("home/door/state", "code ***")
	trusted.expectPayloads("home/door/state", "code secret")
	g.expectRetained(v5, "home/+/state", "home/door/state code ***")
	checkRedactedRequest(t, g)
}

func testAuthorizeSeesIdentity(t *caseRun) {
	g := t.startGatewayWith(mqttkube.Options{
		Authenticate: func(_ context.Context, info *mqttkube.ClientInfo) (mqttkube.Identity, error) {
			return mqttkube.Identity{Username: "user-" + info.ID, Attributes: mqttkube.NewAttributes(map[string]string{"site": "north"})}, nil
		},
		Authorize: func(a mqttkube.Access) bool {
			return a.Channel == a.Identity.Attributes.Get("site")+"."+a.Identity.Username
		},
	})
	c := g.connect(connectOptions{clientID: "pump"})
	c.subscribe("north/user-pump", 1)
	t.expectRefusal("PUBACK", c.tryPublish(message{Topic: "south/user-pump", Payload: "x", QoS: 1}), 0x87)
	c.publish("north/user-pump", "x")
	c.expectPayloads("north/user-pump", "x")
}

func testGatewayDisconnect(t *caseRun) {
	g := t.startGateway()
	observer := g.connectPaho(v5)
	observer.subscribe("status", 1)
	c := g.connect(connectOptions{clientID: "pump", will: &message{Topic: "status", Payload: "offline", QoS: 1}})
	t.Require(g.Disconnect("pump"), "Disconnect found no client")
	c.expectDisconnect(0x98)
	observer.expectPayloads("status", "offline")
}
