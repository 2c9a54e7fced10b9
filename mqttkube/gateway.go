package mqttkube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/core/session"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var errDisconnected = reason.New(reason.AdministrativeAction, "the server's operator or application ended the connection")

// Connector accepts client connections, for a host that leaves MQTT sessions to the gateway.
// It has one method so that it is easy to wrap. A broker that keeps its own sessions uses Bridge.
type Connector interface {
	Connect(context.Context, ClientInfo, Outbox) (*Session, error)
}

// Gateway connects MQTT clients to a Backend. It holds their sessions and applies all
// protocol rules, so a host only encodes and decodes packets. It implements both Connector
// and Bridge. Its methods may be called concurrently.
type Gateway struct{ registry *session.Registry }

// New returns a Gateway on bus. The caller closes bus after Gateway.Shutdown.
func New(bus Backend, options Options) (*Gateway, error) {
	config, err := options.buildConfig()
	if err != nil {
		return nil, fmt.Errorf("mqttkube: %w", err)
	}
	if bus == nil {
		return nil, errors.New("mqttkube: the back end is nil")
	}
	return &Gateway{registry: session.NewRegistry(env.New(bus, config, cmp.Or(options.Logger, slog.Default())))}, nil
}

// Connect authenticates a client, and starts or resumes its session. An existing
// connection with the same client id is disconnected, and its Session stops working.
//
// On success the host sends CONNACK with the Session's Terms, and then calls Ready. On an
// error it sends the code that reason.Of returns. outbox.Disconnect may be called before
// Connect returns.
func (g *Gateway) Connect(ctx context.Context, info ClientInfo, outbox Outbox) (*Session, error) {
	conn, err := g.registry.Connect(ctx, &info, outbox)
	if err != nil {
		return nil, err
	}
	return &Session{conn: conn}, nil
}

// Shutdown stops the gateway. It completes and acknowledges the publishes in progress,
// fails pending requests, disconnects every client with 0x8B, publishes their wills,
// requeues unacknowledged queue messages and flushes the log. If ctx ends first, it abandons
// the rest and returns ctx's error. Either way its goroutines have ended, except one that
// is blocked in the log handler.
func (g *Gateway) Shutdown(ctx context.Context) error {
	g.registry.Shutdown(ctx, g.registry.Close)
	return ctx.Err()
}

// Ready returns nil if the gateway is running and its bus is reachable.
func (g *Gateway) Ready() error {
	if g.registry.Closed() {
		return env.ErrShuttingDown
	}
	return g.registry.Backend.Ready()
}

// Reauthorize discards every cached result of Options.Authorize. A subscription that is
// now denied remains, and delivers nothing until it is allowed again.
func (g *Gateway) Reauthorize() { g.registry.Reauthorize() }

// Stats returns the gateway's current gauges.
func (g *Gateway) Stats() Stats { return g.registry.Stats() }

// Connections lists the connected clients, sorted by client id.
func (g *Gateway) Connections() []Connection { return g.registry.Connections() }

// Disconnect closes the connection of clientID, with 0x98, and ends its Bridge subscriptions.
// It reports whether there were any. As after any other failure of the connection, the will is
// published and a persistent session remains. Nothing prevents the client from reconnecting.
func (g *Gateway) Disconnect(clientID string) bool {
	return g.registry.Disconnect(clientID, errDisconnected)
}

// Publish implements [Bridge].
func (g *Gateway) Publish(ctx context.Context, sender Identity, messages ...Publication) error {
	switch errs := g.registry.Publish(ctx, &sender, messages); len(errs) {
	case 0:
		return nil
	case 1:
		return errs[0]
	default:
		return &BatchError{Errors: errs}
	}
}

// Subscribe implements [Bridge].
func (g *Gateway) Subscribe(ctx context.Context, subscriber Identity, options SubscribeOptions, handle MessageHandler) (Subscriber, error) {
	return openSubscription(ctx, g.registry, &subscriber, options, handle)
}

// Request implements [Bridge].
func (g *Gateway) Request(ctx context.Context, sender Identity, request Publication) (Response, error) {
	return g.registry.Request(ctx, &sender, request)
}
