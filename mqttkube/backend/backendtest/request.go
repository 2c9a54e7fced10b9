package backendtest

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// requestResult holds the arguments with which a request completed.
type requestResult struct {
	response backend.Response
	err      error
}

// sendRequest sends a request with the default timeout.
func (t *caseRun) sendRequest(pattern topic.Pattern, channel, payload string) <-chan requestResult {
	return t.sendRequestContext(t.ContextWithTimeout(t.Timeout), pattern, makeMessage(channel, payload))
}

// sendRequestContext sends a copy of request, and checks that it completes only
// once. An error that Request returns also counts as the result.
func (t *caseRun) sendRequestContext(ctx context.Context, pattern topic.Pattern, request backend.Message) <-chan requestResult {
	result := make(chan requestResult, 1)
	var completed atomic.Bool
	done := func(response backend.Response, err error) {
		if completed.Swap(true) {
			t.Errorf("a request on %s completed twice", request.Channel)
			return
		}
		result <- requestResult{response: response, err: err}
	}
	borrowed := request.Clone()
	if err := t.Backend.Request(ctx, pattern, &borrowed, done); err != nil {
		done(backend.Response{}, err)
	}
	overwriteBuffers(&borrowed)
	return result
}

// startPendingRequest sends a request that gets no response and does not time out during the case.
func (t *caseRun) startPendingRequest() <-chan requestResult {
	channel := t.qualifyChannel("no-response")
	if t.Backend.Features().Respond {
		received := make(chan struct{}, 1)
		t.addResponder(backend.Source{Pattern: topic.Queries, Channel: channel},
			func(context.Context, *backend.Message, func(backend.Response)) { received <- struct{}{} })
		defer t.Receive("the request to reach its responder", received)
	}
	return t.sendRequestContext(t.ContextWithTimeout(10*t.Timeout), topic.Queries, makeMessage(channel, "x"))
}

func (t *caseRun) expectResponse(pending <-chan requestResult) backend.Response {
	result := t.Receive("a response", pending)
	t.RequireNoError("Request", result.err)
	return result.response
}

func (t *caseRun) expectRequestError(description string, pending <-chan requestResult) {
	t.RequireError(description, t.Receive(description+" to fail", pending).err)
}

// addResponder calls Respond and then cancels its context, which must not stop
// the responder. It skips the case if the back end does not support Respond.
func (t *caseRun) addResponder(source backend.Source, handle backend.Responder) (stop func()) {
	t.SkipUnless(t.Backend.Features().Respond, "Features.Respond")
	ctx, cancel := context.WithTimeout(t.Context(), t.Timeout)
	defer cancel()
	stop, err := t.Backend.Respond(ctx, source, handle)
	t.RequireNoError("Respond", err)
	return stop
}

// addEchoResponder adds a responder that records each request and responds with its payload.
func (t *caseRun) addEchoResponder(pattern topic.Pattern, channel string) *inbox {
	in := t.newInbox(fmt.Sprintf("the responder on %v %s", pattern, channel))
	in.stop = t.addResponder(backend.Source{Pattern: pattern, Channel: channel}, in.echoRequest)
	return in
}
