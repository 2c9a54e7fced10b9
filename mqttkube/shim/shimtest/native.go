package shimtest

import (
	"context"
	"errors"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// trySend sends value unless buffer is full, because a handler must not block. Each
// buffer holds more than any case expects, and a dropped value fails the case later.
func trySend[T any](buffer chan<- T, value T) {
	select {
	case buffer <- value:
	default:
	}
}

func makeNativeMessage(channel, payload string) backend.Message {
	return backend.Message{Channel: channel, Payload: []byte(payload), Native: &backend.Native{}}
}

// publishNative publishes one batch as a native client, with a message for each payload.
func (t *caseRun) publishNative(pattern topic.Pattern, channel string, payloads ...string) {
	batch := make([]backend.Message, len(payloads))
	for i, payload := range payloads {
		batch[i] = makeNativeMessage(channel, payload)
	}
	t.publishNativeBatch(pattern, batch...)
}

func (t *caseRun) publishNativeBatch(pattern topic.Pattern, batch ...backend.Message) {
	t.RequireNoError("a native publish", errors.Join(t.nativeBackend.Publish(t.newContext(), pattern, batch)...))
}

// nativeSubscriber is a native client that receives the messages of one channel.
type nativeSubscriber struct {
	t        *caseRun
	messages chan backend.Message
}

// subscribeNative subscribes to channel as a native client. On Queues, it consumes and acknowledges every message.
func (t *caseRun) subscribeNative(pattern topic.Pattern, channel string) nativeSubscriber {
	s := nativeSubscriber{t: t, messages: make(chan backend.Message, 2048)}
	if pattern == topic.Queues {
		s.startConsumer(channel)
		return s
	}
	stop, err := t.nativeBackend.Subscribe(t.newContext(), backend.Source{Pattern: pattern, Channel: channel},
		func(_ context.Context, messages []backend.Message) {
			for _, m := range messages {
				trySend(s.messages, m.Clone())
			}
		})
	t.RequireNoError("a native subscription", err)
	t.Cleanup(stop)
	return s
}

func (s nativeSubscriber) startConsumer(channel string) {
	t := s.t
	consumer, err := t.nativeBackend.Consume(t.newContext(), channel)
	t.RequireNoError("a native consumer", err)
	ctx, cancel := context.WithCancel(context.Background())
	closeResult := make(chan error, 1)
	go func() {
		for {
			jobs, err := consumer.Receive(ctx, 256)
			var acked []backend.Lease
			for _, job := range jobs {
				trySend(s.messages, job.Message)
				acked = append(acked, job.Lease)
			}
			if err != nil || consumer.Settle(ctx, acked, nil) != nil {
				closeResult <- consumer.Close()
				return
			}
		}
	}()
	t.Cleanup(func() {
		cancel()
		t.RequireNoError("closing the native consumer", t.callWithTimeout(func(context.Context) error { return <-closeResult }))
	})
}

func (s nativeSubscriber) receiveMessage() backend.Message {
	return s.t.Receive("a message for the native client", s.messages)
}

func (s nativeSubscriber) expectPayloads(payloads ...string) {
	for _, expected := range payloads {
		s.t.RequireEqual("the native client's next payload", string(s.receiveMessage().Payload), expected)
	}
}

// nativeRequest is a request that a native responder has received and not yet responded to.
type nativeRequest struct {
	backend.Message
	reply func(backend.Response)
}

// echoPayload responds with the payload of the request.
func (r nativeRequest) echoPayload() { r.reply(backend.Response{Executed: true, Body: r.Payload}) }

// addNativeResponder adds a native responder on channel, and returns a function that waits for its next request.
func (t *caseRun) addNativeResponder(pattern topic.Pattern, channel string) (receiveRequest func() nativeRequest) {
	t.skipUnlessRespond()
	requests := make(chan nativeRequest, 64)
	stop, err := t.nativeBackend.Respond(t.newContext(), backend.Source{Pattern: pattern, Channel: channel},
		func(_ context.Context, request *backend.Message, reply func(backend.Response)) {
			trySend(requests, nativeRequest{Message: request.Clone(), reply: reply})
		})
	t.RequireNoError("a native responder", err)
	t.Cleanup(stop)
	return func() nativeRequest { return t.Receive("a request for the native responder", requests) }
}

// sendNativeRequest sends a request as a native client, and returns a function that waits for the response.
func (t *caseRun) sendNativeRequest(pattern topic.Pattern, channel, payload string) (receiveResponse func() backend.Response) {
	var response backend.Response
	result := make(chan error, 1)
	err := t.nativeBackend.Request(t.newContext(), pattern, new(makeNativeMessage(channel, payload)), func(r backend.Response, err error) {
		response = r
		result <- err
	})
	t.RequireNoError("a native request", err)
	return func() backend.Response {
		t.RequireNoError("a native request", t.Receive("the response to a native request", result))
		return response
	}
}

// waitForNoResponder waits until a remote bus has removed the last responder on channel,
// which it detects by a request that fails before its timeout. KubeMQ fails no request
// early, so on KubeMQ this takes two seconds.
func (t *caseRun) waitForNoResponder(pattern topic.Pattern, channel string) {
	const maxProbes, probeTimeout = 10, 200 * time.Millisecond
	for range maxProbes {
		start := time.Now()
		completed := make(chan struct{})
		probe := makeNativeMessage(channel, "probe")
		err := t.nativeBackend.Request(t.ContextWithTimeout(probeTimeout), pattern, &probe, func(backend.Response, error) { close(completed) })
		t.RequireNoError("a native request", err)
		t.Receive("a native request to complete", completed)
		if time.Since(start) < probeTimeout/2 {
			return
		}
	}
}

// decodeTags returns the tags that a native client sees on m, a message from an MQTT client, as key=value.
func (t *caseRun) decodeTags(m backend.Message) (tags []string) {
	properties, err := m.Properties.Decode()
	t.RequireNoError("decoding properties", err)
	for _, p := range properties.User {
		tags = append(tags, p.Key+"="+p.Value)
	}
	return tags
}
