// Package mqttkubetest provides an in-memory gateway for the tests of programs that use
// mqttkube. It is the real gateway on the embedded bus, with two additions: it records
// what is published, and it injects errors. It opens no socket, and works inside a
// testing/synctest bubble if New is called there.
package mqttkubetest

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const shutdownTimeout = 30 * time.Second

// Gateway is an [mqttkube.Gateway], and so both a Bridge and a Connector. Its methods may be called concurrently.
type Gateway struct {
	*mqttkube.Gateway
	t   testing.TB
	bus *recordingBus
}

// Message is an event, stored event, queue message, command or query that reached the bus.
type Message struct {
	Pattern topic.Pattern
	// Message has the Topic, Channel, Sender, Payload and Properties, after any interceptors.
	// Its Sequence and Time are not set.
	mqttkube.Message
}

// New returns a Gateway that is shut down when the test ends. It fails the test if options
// is invalid. A nil options.Logger discards the log.
func New(t testing.TB, options mqttkube.Options) *Gateway {
	t.Helper()
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	bus := &recordingBus{Backend: embedded.InMemory(embedded.Options{Logger: options.Logger})}
	gateway, err := mqttkube.New(bus, options)
	if err != nil {
		t.Fatalf("mqttkubetest.New: %v", errors.Join(err, bus.Close()))
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
		defer cancel()
		if err := errors.Join(gateway.Shutdown(ctx), bus.Close()); err != nil {
			t.Errorf("mqttkubetest: shutting down the gateway: %v", err)
		}
	})
	return &Gateway{Gateway: gateway, t: t, bus: bus}
}

// Published returns copies of the messages that have reached the bus, oldest first. A message is
// recorded before it is acknowledged or delivered. Responses and refused messages are not recorded.
//
// Recording stops at 10,000 messages or 64 MiB, and publishing continues. Published then
// marks the test as failed, because its result is incomplete. ClearPublished restarts the recording.
func (g *Gateway) Published() []Message {
	g.t.Helper()
	g.bus.mu.Lock()
	defer g.bus.mu.Unlock()
	if g.bus.overflowed {
		g.t.Errorf("mqttkubetest: the recording exceeded %d messages or %d bytes; call ClearPublished earlier", maxRecordedMessages, maxRecordedBytes)
	}
	var messages []Message
	for _, m := range g.bus.recorded {
		messages = append(messages, Message{Pattern: m.Pattern, Message: m.Clone()})
	}
	return messages
}

// ClearPublished discards the recorded messages. It does not remove them from the bus.
func (g *Gateway) ClearPublished() {
	g.bus.mu.Lock()
	defer g.bus.mu.Unlock()
	g.bus.recorded, g.bus.recordedBytes, g.bus.overflowed = nil, 0, false
}

// FailNext makes the bus fail the next count messages or requests with err, which must not be nil.
//
// If err is or wraps a reason.Code, such as reason.QuotaExceeded, the client receives that
// code, and otherwise 0x80. If err wraps [mqttkube.ErrOutcomeUnknown], the message still reaches the
// bus and is recorded, as when an acknowledgement is lost, so a retry duplicates it.
//
// If several calls of FailNext and FailTopic apply to a message, only the earliest is used.
func (g *Gateway) FailNext(count int, err error) {
	g.t.Helper()
	if count < 1 || err == nil {
		g.t.Fatalf("mqttkubetest.FailNext: count is %d and err is %v; expected a positive count and an error", count, err)
	}
	g.addFault(&fault{remainingCount: count, err: err})
}

// FailTopic is FailNext for every message whose topic, as published, matches filter, until
// restore is called. filter may have MQTT's wildcards on any pattern, as in "queues/#".
func (g *Gateway) FailTopic(filter string, err error) (restore func()) {
	g.t.Helper()
	if filter == "" || err == nil {
		g.t.Fatalf("mqttkubetest.FailTopic: filter is %q and err is %v; expected a topic filter and an error", filter, err)
	}
	return g.addFault(&fault{filter: filter, err: err})
}

// StartOutage makes the bus unreachable until restore is called: Ready, publishes, requests and
// new subscriptions fail, unless they share a bus subscription that is already open. Existing
// subscriptions remain, and still receive earlier messages.
func (g *Gateway) StartOutage() (restore func()) {
	return g.addFault(&fault{err: errOutage})
}

func (g *Gateway) addFault(added *fault) (remove func()) {
	g.bus.mu.Lock()
	defer g.bus.mu.Unlock()
	g.bus.faults = append(g.bus.faults, added)
	return func() {
		g.bus.mu.Lock()
		defer g.bus.mu.Unlock()
		g.bus.faults = slices.DeleteFunc(g.bus.faults, func(f *fault) bool { return f == added })
	}
}
