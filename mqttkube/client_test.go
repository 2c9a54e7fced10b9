package mqttkube_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func dialClient(t *testing.T, gateway *mqttkube.Gateway, id string) *mqttkube.Client {
	t.Helper()
	client, err := mqttkube.Dial(t.Context(), gateway, mqttkube.ClientInfo{ID: id})
	expectEqual(t, "Dial", err, nil)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestClientRetriesAQueueMessageWhoseHandlerFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), "")
		attempts := make(chan bool, 10)
		expectEqual(t, "Subscribe", client.Subscribe(t.Context(), queueFilter, func(mqttkube.Delivery) error {
			attempts <- true
			if len(attempts) < 3 {
				return errors.New("not yet")
			}
			return nil
		}), nil)
		expectEqual(t, "Publish", client.Publish(t.Context(), queueTopic, []byte("job")), nil)
		time.Sleep(time.Hour)
		expectEqual(t, "attempts", len(attempts), 3)
	})
}

func TestClientReportsWhyAPublishFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		client := dialClient(t, gateway, "gateway")
		expectEqual(t, "a bad topic", reason.Of(client.Publish(t.Context(), "a//b", nil)), reason.TopicNameInvalid)

		defer bus.blockPublishes()()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		expectEqual(t, "a timeout has an unknown outcome", errors.Is(client.Publish(ctx, "store/s", nil), mqttkube.ErrOutcomeUnknown), true)

		dialClient(t, gateway, "gateway")
		<-client.Done()
		expectEqual(t, "after a takeover", reason.Of(client.Publish(t.Context(), "a", nil)), reason.SessionTakenOver)
	})
}

func TestClientPublishesConcurrentlyPastItsWindows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{ReceiveMaximum: 4}}), "")
		unblock, received := make(chan bool), make(chan bool, 3000)
		expectEqual(t, "Subscribe", client.Subscribe(t.Context(), "store/s", func(mqttkube.Delivery) error {
			<-unblock
			received <- true
			return nil
		}), nil)
		var publishers sync.WaitGroup
		for range 30 {
			publishers.Go(func() {
				for range 100 {
					if err := client.Publish(t.Context(), "store/s", []byte(kilobyte)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		publishers.Wait()
		close(unblock)
		synctest.Wait()
		expectEqual(t, "messages", len(received), cap(received))

		client.Unsubscribe("store/s")
		expectEqual(t, "Publish", client.Publish(t.Context(), "store/s", nil), nil)
		synctest.Wait() // a delivery would block on received, and Close with it
	})
}

func TestClientThatSubscribesAgainMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), "")
		received := make(chan string)
		handle := func(d mqttkube.Delivery) error {
			select {
			case received <- string(d.Payload):
			case <-t.Context().Done():
			}
			return nil
		}
		expectEqual(t, "Subscribe", client.Subscribe(t.Context(), "store/s", handle), nil)
		for _, payload := range []string{"1", "2"} {
			expectEqual(t, "Publish", client.Publish(t.Context(), "store/s", []byte(payload)), nil)
		}
		synctest.Wait()
		expectEqual(t, "Subscribe", client.Subscribe(t.Context(), "store/s", handle), nil)
		expectEqual(t, "Publish", client.Publish(t.Context(), "store/s", []byte("3")), nil)
		expectEqual(t, "messages", []string{<-received, <-received}, []string{"1", "2"})
	})
}

func TestClientRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		client := dialClient(t, newGateway(t, bus, mqttkube.Options{}), "gateway")
		stop, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: topic.Queries, Channel: "price"},
			mqttkube.Answer(func(_ context.Context, request mqttkube.Message) (mqttkube.Response, error) {
				return mqttkube.Response{Body: append(request.Payload, ": 4.20"...), Metadata: "EUR", Tags: map[string]string{"k": "v"}}, nil
			}))
		expectEqual(t, "Respond", err, nil)
		defer stop()

		response, err := client.Request(t.Context(), "queries/price", []byte("tea"))
		expectEqual(t, "error", err, nil)
		expectEqual(t, "response", response, mqttkube.Response{Executed: true, Body: []byte("tea: 4.20"), Metadata: "EUR", Tags: map[string]string{"k": "v"}})
		response, err = client.Request(t.Context(), "commands/price", nil)
		expectEqual(t, "the error wraps ErrNoResponder", errors.Is(err, mqttkube.ErrNoResponder), true)
		expectEqual(t, "response", response, mqttkube.Response{Error: "no responder is subscribed to this channel"})
		_, err = client.Request(t.Context(), "events/price", nil)
		expectEqual(t, "a topic that gets no reply", reason.Of(err), reason.TopicNameInvalid)
	})
}

func TestClientReturnsAtItsDeadlineWhileTheBusIsStalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		client, reader := dialClient(t, gateway, "app"), connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader"}, "store/s")
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "silent"}, "$serve/queries/q")
		synctest.Wait()
		release := bus.blockPublishes()
		defer release()
		expectTimeout := func(description string, call func(context.Context) error) {
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			start := time.Now()
			expectEqual(t, description+" times out", errors.Is(call(ctx), context.DeadlineExceeded), true)
			expectEqual(t, description+" duration", time.Since(start), 50*time.Millisecond)
		}
		publish := func(ctx context.Context) error { return client.Publish(ctx, "store/s", make([]byte, 1<<20)) }
		for range 12 { // eight fill the buffer, and the rest wait for capacity
			expectTimeout("Publish", publish)
		}
		go func() { _ = publish(t.Context()) }()
		synctest.Wait()
		expectTimeout("Publish behind one without a deadline", publish)
		expectTimeout("Request", func(ctx context.Context) error {
			_, err := client.Request(ctx, "queries/q", nil)
			return err
		})
		release()
		expectEqual(t, "messages that reach the bus", len(reader.acknowledgeAll()), 9)
		expectEqual(t, "a later Publish", publish(t.Context()), nil)
	})
}

func TestClientSendsNothingWithAnEndedContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		client := dialClient(t, gateway, "app")
		reader := connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader"}, "e", "$serve/commands/c")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		for range 100 {
			_, requestErr := client.Request(ctx, "commands/c", nil)
			for _, err := range []error{client.Publish(ctx, "e", nil), requestErr} {
				if !errors.Is(err, context.Canceled) || errors.Is(err, mqttkube.ErrOutcomeUnknown) {
					t.Fatalf("got %v, expected context.Canceled with a known outcome", err)
				}
			}
		}
		expectEqual(t, "deliveries", reader.acknowledgeAll(), nil)
	})
}
