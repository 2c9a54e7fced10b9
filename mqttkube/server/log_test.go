package server_test

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// blockingHandler sends the message of each record on messages, and then blocks until release is closed.
type blockingHandler struct {
	slog.Handler
	messages chan string
	release  chan struct{}
}

func newBlockingHandler() *blockingHandler {
	return &blockingHandler{Handler: slog.DiscardHandler, messages: make(chan string, 100), release: make(chan struct{})}
}

func (*blockingHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h *blockingHandler) Handle(_ context.Context, record slog.Record) error {
	h.messages <- record.Message
	<-h.release
	return nil
}

func (h *blockingHandler) expectMessage(t *testing.T, expected string) {
	t.Helper()
	if got := testkit.Receive(t, h.messages); got != expected {
		t.Fatalf("got the log message %q, expected %q", got, expected)
	}
}

func TestBlockedLoggerDelaysNoClient(t *testing.T) {
	setProcessorCount(t, 2)
	handler := newBlockingHandler()
	defer close(handler.release)
	address := serveTCP(t, newTestServer(t, server.Options{Logger: slog.New(handler)}).Serve)
	subscriber := dialTCP(t, address).connect("", 0, "a")
	publisher := dialTCP(t, address).connect("", 0)
	for _, client := range []rawClient{subscriber, publisher} {
		requireNoError(t, client.SetDeadline(time.Now().Add(testkit.Timeout)))
	}

	publisher.send(newPublish("a//b", 1, nil))
	handler.expectMessage(t, "publish.error")
	if code := reason.Code(receivePacket[*packets.Puback](publisher).ReasonCode); !code.Failed() {
		t.Fatalf("got PUBACK %v for an invalid topic, expected an error", code)
	}
	subscriber.send(newPublish("a", 0, []byte("from another client")))
	subscriber.expectPayload([]byte("from another client"))
	publisher.send(newPublish("a", 0, []byte("from the client that caused the record")))
	subscriber.expectPayload([]byte("from the client that caused the record"))
}

func TestBlockedLoggerDelaysOnlyTheEndOfShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := newBlockingHandler()
		s := newTestServer(t, server.Options{Logger: slog.New(handler)})
		requireNoError(t, servePipes(s).dial(t).Close())
		handler.expectMessage(t, "connect.error")

		// Shutdown returns nil only if the connection was released before the deadline. It then waits for the logger.
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		requireNoError(t, s.Shutdown(ctx))
		if ctx.Err() == nil {
			t.Error("Shutdown returned before its deadline, although a log record was not yet written")
		}
		close(handler.release)
	})
}
