package embedded_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestEventsAndRequestsWorkAfterStorageFault(t *testing.T) {
	directory := t.TempDir()
	bus := openBus(t, directory, embedded.Options{})
	corruptOpenFile(t, bus, filepath.Join(directory, "bus.db"))
	requireErrorIs(t, bus.Ready(), embedded.ErrDamaged)

	eventCount := 0
	addSubscription(t, bus, backend.Source{Channel: "a"}, func(_ context.Context, events []backend.Message) { eventCount += len(events) })
	publishMessages(t, bus, topic.Events, makeNumberedMessages("a", 0, 2, 0))
	requireEqual(t, "event count", eventCount, 2)

	respond := func(_ context.Context, _ *backend.Message, reply func(backend.Response)) {
		reply(backend.Response{Executed: true})
	}
	for _, pattern := range []topic.Pattern{topic.Commands, topic.Queries} {
		_, err := bus.Respond(t.Context(), backend.Source{Pattern: pattern, Channel: "a"}, respond)
		requireNoError(t, err)
		executed := false
		requireNoError(t, bus.Request(t.Context(), pattern, &backend.Message{Channel: "a"}, func(response backend.Response, err error) {
			requireNoError(t, err)
			executed = response.Executed
		}))
		requireEqual(t, "Executed", executed, true)
	}
}

func TestGatewayGrantsEventSubscriptionAfterStorageFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory := t.TempDir()
		bus := openBus(t, directory, embedded.Options{})
		gateway, err := mqttkube.New(bus, mqttkube.Options{Logger: discardLogger})
		requireNoError(t, err)
		defer func() { requireNoError(t, gateway.Shutdown(t.Context())) }()
		client, err := mqttkube.Dial(t.Context(), gateway, mqttkube.ClientInfo{ID: "subscriber"})
		requireNoError(t, err)
		defer client.Close()
		synctest.Wait() // the gateway has loaded its retained messages
		corruptOpenFile(t, bus, filepath.Join(directory, "bus.db"))

		payloads := make(chan string, 1)
		requireNoError(t, client.Subscribe(t.Context(), "events/a", func(delivery mqttkube.Delivery) error {
			payloads <- string(delivery.Payload)
			return nil
		}))
		requireNoError(t, client.Publish(t.Context(), "events/a", []byte("after the fault")))
		requireEqual(t, "payload", <-payloads, "after the fault")
	})
}

// blockingWriter sends each write on its channel, and so blocks until the test receives it.
type blockingWriter chan string

func (w blockingWriter) Write(data []byte) (int, error) {
	w <- string(data)
	return len(data), nil
}

func TestSlowLogHandlerDelaysOnlyClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory, logLines := t.TempDir(), make(blockingWriter)
		bus, err := embedded.Open(directory, embedded.Options{Logger: slog.New(slog.NewTextHandler(logLines, nil))})
		requireNoError(t, err)
		corruptOpenFile(t, bus, filepath.Join(directory, "bus.db")) // returns although the log handler is blocked

		closeResult := make(chan error, 1)
		go func() { closeResult <- bus.Close() }()
		synctest.Wait()
		requireEqual(t, "results of Close before the log is flushed", len(closeResult), 0)
		requireEqual(t, "the log reports the fault", strings.Contains(<-logLines, "store and queues have stopped"), true)
		requireErrorIs(t, <-closeResult, embedded.ErrDamaged)
	})
}
