package backendtest

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var requestPatterns = []topic.Pattern{topic.Commands, topic.Queries}

var requestCases = []testCase{
	{Name: "requests/fields", Run: func(t *caseRun) {
		for _, pattern := range requestPatterns {
			in := t.addEchoResponder(pattern, t.channel)
			samples := t.makeSamples()
			for _, sample := range samples {
				t.expectResponse(t.sendRequestContext(t.ContextWithTimeout(t.Timeout), pattern, sample))
			}
			t.requireSameMessages(in.receiveMessages(len(samples)), samples)
		}
	}},
	{Name: "requests/responses", Run: func(t *caseRun) {
		for i, sent := range []backend.Response{
			{Executed: true},
			{Executed: true, Metadata: "m", Body: []byte{0, 0xFF}, Tags: map[string]string{"k": "v"}},
			{Error: "it failed", Tags: map[string]string{"k": "v"}},
		} {
			channel := t.qualifyChannel(strconv.Itoa(i))
			for _, pattern := range requestPatterns {
				t.addResponder(backend.Source{Pattern: pattern, Channel: channel},
					func(_ context.Context, _ *backend.Message, reply func(backend.Response)) { go reply(sent) })
				got := t.expectResponse(t.sendRequest(pattern, channel, "x"))
				expected := sent
				expected.Sender = got.Sender
				if pattern == topic.Commands {
					expected.Body, expected.Metadata = nil, ""
				}
				t.RequireEqual("the response on "+pattern.String(), got, expected)
			}
		}
	}},
	{Name: "requests/concurrent", Run: func(t *caseRun) {
		const requestCount = 50
		replies := make(chan func(), 2*requestCount)
		t.addResponder(backend.Source{Pattern: topic.Queries, Channel: t.channel},
			func(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
				if deadline, ok := ctx.Deadline(); !ok || time.Until(deadline) > t.Timeout+time.Second || ctx.Err() != nil {
					t.Errorf("the responder's context has deadline %v and error %v, expected the request's deadline", deadline, ctx.Err())
				}
				body := request.Clone().Payload
				replies <- func() { reply(backend.Response{Executed: true, Body: body}) }
			})
		var pending []<-chan requestResult
		for _, payload := range makePayloads(1, requestCount) {
			pending = append(pending, t.sendRequest(topic.Queries, t.channel, payload))
		}
		var delayedReplies []func()
		for range requestCount {
			delayedReplies = append(delayedReplies, t.Receive("a request while others are pending", replies))
		}
		for _, reply := range slices.Backward(delayedReplies) {
			reply()
		}
		for i, expected := range makePayloads(1, requestCount) {
			t.RequireEqual("the response body", string(t.expectResponse(pending[i]).Body), expected)
		}
	}},
	{Name: "requests/routing", Run: func(t *caseRun) {
		channel := t.qualifyChannel("a.b")
		exact := t.addEchoResponder(topic.Queries, channel)
		wildcard := t.addEchoResponder(topic.Queries, t.qualifyChannel("a.>"))
		otherChannel := t.addEchoResponder(topic.Queries, t.qualifyChannel("a"))
		stopped := t.addEchoResponder(topic.Queries, channel)
		otherPattern := t.addEchoResponder(topic.Commands, channel)
		group := t.newInbox("a group of responders")
		for _, filter := range []string{channel, t.qualifyChannel("*.b")} {
			t.addResponder(backend.Source{Pattern: topic.Queries, Channel: filter, Group: t.namespace}, group.echoRequest)
		}
		stopped.stop()
		for _, payload := range makePayloads(1, 10) {
			t.RequireEqual("the response body", string(t.expectResponse(t.sendRequest(topic.Queries, channel, payload)).Body), payload)
		}
		for _, in := range []*inbox{exact, wildcard, group} {
			t.RequireEqual("the channel of the request", in.expectPayloadsInAnyOrder(makePayloads(1, 10)...)[0].Channel, channel)
		}
		t.expectNoMessages(exact, wildcard, group, otherChannel, stopped, otherPattern)
	}},
	{Name: "requests/decline", Run: testDecline},
	{Name: "requests/no-responder", Run: func(t *caseRun) {
		pending := t.sendRequestContext(t.ContextWithTimeout(t.quietPeriod), topic.Commands, makeMessage(t.channel, "x"))
		t.expectRequestError("a request without a responder", pending)
	}},
	{Name: "requests/cancel-and-timeout", Run: func(t *caseRun) {
		replies := make(chan func(backend.Response), 2)
		t.addResponder(backend.Source{Pattern: topic.Queries, Channel: t.channel},
			func(_ context.Context, _ *backend.Message, reply func(backend.Response)) { replies <- reply })
		ctx, cancel := context.WithTimeout(t.Context(), 10*t.Timeout)
		defer cancel()
		canceled := t.sendRequestContext(ctx, topic.Queries, makeMessage(t.channel, "x"))
		reply := t.Receive("the request to reach its responder", replies)
		cancel()
		t.expectRequestError("a canceled request", canceled)
		reply(backend.Response{Executed: true})
		expired := t.sendRequestContext(t.ContextWithTimeout(t.quietPeriod), topic.Queries, makeMessage(t.channel, "x"))
		t.expectRequestError("a request without a response", expired)
		time.Sleep(t.quietPeriod) // the late reply must not complete the canceled request again
	}},
}

// testDecline checks that responders that call backend.Decline do not prevent the later response
// of another, ungrouped responder. That holds whether or not the back end supports Decline.
func testDecline(t *caseRun) {
	for _, pattern := range requestPatterns {
		declined := t.newInbox("the responders that decline")
		decline := func(ctx context.Context, request *backend.Message, _ func(backend.Response)) {
			backend.Decline(ctx)
			declined.recordMessages(ctx, []backend.Message{*request})
		}
		replies := make(chan func(backend.Response), 1)
		// The responder that replies is added neither first nor last, because a back end may call them in order.
		source := backend.Source{Pattern: pattern, Channel: t.channel}
		t.addResponder(source, decline)
		t.addResponder(source, func(_ context.Context, _ *backend.Message, reply func(backend.Response)) { replies <- reply })
		t.addResponder(source, decline)
		t.addResponder(backend.Source{Pattern: pattern, Channel: t.channel, Group: t.namespace}, decline)

		pending := t.sendRequest(pattern, t.channel, "x")
		reply := t.Receive("the request to reach the responder that replies", replies)
		declined.expectPayloads("x", "x", "x")
		t.expectNoMessages(declined)
		reply(backend.Response{Executed: true})
		t.Require(t.expectResponse(pending).Executed, "the response on %v has Executed false, expected the responder's reply", pattern)
	}
}
