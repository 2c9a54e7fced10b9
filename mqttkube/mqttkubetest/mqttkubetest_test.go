package mqttkubetest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/mqttkubetest"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var sender = mqttkube.Identity{ClientID: "sender"}

// runInBubble calls test in a synctest bubble, which fails if a goroutine outlives the cleanup.
func runInBubble(t *testing.T, test func(*testing.T, *mqttkubetest.Gateway, *mqttkube.Client)) {
	synctest.Test(t, func(t *testing.T) {
		gateway := mqttkubetest.New(t, mqttkube.Options{})
		client, err := mqttkube.Dial(t.Context(), gateway, mqttkube.ClientInfo{ID: sender.ClientID})
		assertError(t, err, nil)
		test(t, gateway, client)
	})
}

func assertError(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("the error is %v, expected %v", err, expected)
	}
}

func assertTopics(t *testing.T, gateway *mqttkubetest.Gateway, expected ...string) {
	t.Helper()
	var topics []string
	for _, m := range gateway.Published() {
		topics = append(topics, m.Topic)
	}
	if !slices.Equal(topics, expected) {
		t.Fatalf("the recorded topics are %q, expected %q", topics, expected)
	}
}

func TestRecordsCopiesOnEveryPatternWithoutTheRetainedLog(t *testing.T) {
	runInBubble(t, func(t *testing.T, gateway *mqttkubetest.Gateway, client *mqttkube.Client) {
		payload := []byte("x")
		assertError(t, client.Send(t.Context(), mqttkube.Publication{Topic: []byte("a/b"), Payload: payload, Retain: true}), nil)
		assertError(t, client.Publish(t.Context(), "store/c", payload), nil)
		assertError(t, client.Publish(t.Context(), "queues/d", payload), nil)
		for _, name := range []string{"commands/e", "queries/f"} {
			_, err := client.Request(t.Context(), name, payload)
			assertError(t, err, mqttkube.ErrNoResponder)
		}
		payload[0] = 'y'
		gateway.Published()[0].Payload[0] = 'z'

		var actual []string
		for _, m := range gateway.Published() {
			actual = append(actual, fmt.Sprintf("%s %v %s %s %s", m.Topic, m.Pattern, m.Channel, m.Sender, m.Payload))
		}
		expected := []string{
			"a/b events a.b sender x", "store/c store c sender x", "queues/d queues d sender x",
			"commands/e commands e sender x", "queries/f queries f sender x",
		}
		if !slices.Equal(actual, expected) {
			t.Errorf("recorded %q, expected %q", actual, expected)
		}
	})
}

func TestFaultsApplyToSingleMessagesInCallOrder(t *testing.T) {
	runInBubble(t, func(t *testing.T, gateway *mqttkubetest.Gateway, client *mqttkube.Client) {
		restore := gateway.FailTopic("queues/+/eu", reason.NotAuthorized)
		gateway.FailNext(2, reason.QuotaExceeded)
		var batch []mqttkube.Publication
		for _, name := range []string{"queues/a/eu", "queues/b", "queues/c", "queues/d", "queues/e/eu"} {
			batch = append(batch, mqttkube.Publication{Topic: []byte(name)})
		}
		err := gateway.Publish(t.Context(), sender, batch...)
		for i, expected := range []error{reason.NotAuthorized, reason.QuotaExceeded, reason.QuotaExceeded, nil, reason.NotAuthorized} {
			assertError(t, mqttkube.ErrorAt(err, i), expected)
		}
		restore()
		assertError(t, client.Publish(t.Context(), "queues/f/eu", nil), nil)
		assertTopics(t, gateway, "queues/d", "queues/f/eu")
	})
}

func TestOnlyAnUnknownOutcomeIsDelivered(t *testing.T) {
	for injectedErr, expectedCount := range map[error]int{mqttkube.ErrOutcomeUnknown: 2, reason.QuotaExceeded: 0} {
		runInBubble(t, func(t *testing.T, gateway *mqttkubetest.Gateway, client *mqttkube.Client) {
			deliveries := make(chan string, 2)
			for _, filter := range []string{"events/a", "$serve/queries/b"} {
				assertError(t, client.Subscribe(t.Context(), filter, func(d mqttkube.Delivery) error {
					deliveries <- d.Topic
					return nil
				}), nil)
			}
			gateway.FailNext(2, injectedErr)
			assertError(t, client.Send(t.Context(), mqttkube.Publication{Topic: []byte("events/a"), Payload: []byte("x"), Retain: true}), injectedErr)
			_, err := client.Request(t.Context(), "queries/b", nil)
			assertError(t, err, injectedErr)
			synctest.Wait()
			if recordedCount := len(gateway.Published()); len(deliveries) != expectedCount || recordedCount != expectedCount {
				t.Errorf("%v: %d delivered and %d recorded, expected %d", injectedErr, len(deliveries), recordedCount, expectedCount)
			}
		})
	}
}

func TestOutageFailsEveryOperationUntilRestored(t *testing.T) {
	runInBubble(t, func(t *testing.T, gateway *mqttkubetest.Gateway, client *mqttkube.Client) {
		gateway.FailNext(1, reason.QuotaExceeded)
		restore := gateway.StartOutage()
		_, requestErr := client.Request(t.Context(), "queries/a", nil)
		errs := map[string]error{"Ready": gateway.Ready(), "Publish": client.Publish(t.Context(), "events/a", nil), "Request": requestErr}
		for _, filter := range []string{"events/a", "store/a", "$share/g/queues/a", "$serve/queries/a"} {
			errs[filter] = client.Subscribe(t.Context(), filter, func(mqttkube.Delivery) error { return nil })
		}
		for operation, err := range errs {
			if reason.Of(err) != reason.Unspecified {
				t.Errorf("%s returned %v, expected a bus failure", operation, err)
			}
		}
		restore()
		assertError(t, gateway.Ready(), nil)
		assertError(t, client.Publish(t.Context(), "events/b", nil), reason.QuotaExceeded)
		assertError(t, client.Publish(t.Context(), "events/c", nil), nil)
		assertTopics(t, gateway, "events/c")
	})
}

func TestRedeliveryUsesTheFakeClock(t *testing.T) {
	runInBubble(t, func(t *testing.T, gateway *mqttkubetest.Gateway, client *mqttkube.Client) {
		start, redelivered := time.Now(), make(chan struct{})
		assertError(t, client.Publish(t.Context(), "queues/a", nil), nil)
		_, err := gateway.Subscribe(t.Context(), sender, mqttkube.SubscribeOptions{Filter: "$share/g/queues/a", QoS: 1}, func(_ context.Context, m *mqttkube.Received) {
			if m.ReceiveCount == 1 {
				m.Nack(time.Hour)
				return
			}
			m.Ack()
			close(redelivered)
		})
		assertError(t, err, nil)
		<-redelivered
		if elapsed := time.Since(start); elapsed.Round(time.Minute) != time.Hour {
			t.Errorf("redelivered after %v, expected 1h", elapsed)
		}
	})
}

// errorCounter counts the calls of Errorf instead of failing the test.
type errorCounter struct {
	testing.TB
	errorCount int
}

func (c *errorCounter) Errorf(string, ...any) { c.errorCount++ }

func TestRecordingIsBounded(t *testing.T) {
	for payloadBytes, expectedCount := range map[int]int{0: 10_000, 1 << 20: 63} {
		counter := &errorCounter{TB: t}
		gateway := mqttkubetest.New(counter, mqttkube.Options{})
		message := mqttkube.Publication{Topic: []byte("a"), Payload: make([]byte, payloadBytes)}
		for range expectedCount + 1 {
			assertError(t, gateway.Publish(t.Context(), sender, message), nil)
		}
		if count := len(gateway.Published()); count != expectedCount || counter.errorCount != 1 {
			t.Errorf("%d messages and %d test errors, expected %d and 1", count, counter.errorCount, expectedCount)
		}
		gateway.ClearPublished()
		assertError(t, gateway.Publish(t.Context(), sender, message), nil)
		assertTopics(t, gateway, "a")
		if counter.errorCount != 1 {
			t.Error("Published failed the test after ClearPublished")
		}
	}
}
