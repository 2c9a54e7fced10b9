// Package sidecar connects a gateway to an MQTT 5 broker that it cannot be embedded
// in, such as Mosquitto. To the broker, the sidecar is one client with a persistent
// session. To the gateway, it is one [mqttkube.Session].
//
// An import is a message from the broker to the bus, and is acknowledged only after the
// bus has accepted it. An export is a message from the bus to the broker. A sidecar does
// not know the identity of a publisher, and cannot report a rejected publish to it.
package sidecar

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Sidecar forwards messages between one broker and a gateway.
type Sidecar struct {
	config
	gateway mqttkube.Connector
	// gatewayClientID is unique among sidecars, so No Local suppresses only this sidecar's own imports.
	gatewayClientID string
	backlog         backlog
	log             *ratelog.Logger

	exportsSubscribed bool // the session on the gateway has a subscription for each export
	hasConnected      bool // a connection has succeeded, so the configuration is correct
	started           atomic.Bool
	notReadyError     atomic.Pointer[error] // the result of Ready

	imported, dropped, exported, rejected atomic.Uint64
}

// Stats is the message counts of a Sidecar since New.
type Stats struct {
	// Imported counts the imports that were passed to the gateway and, above QoS 0, reached the bus.
	Imported uint64
	// Dropped counts the imports that were acknowledged without reaching the bus: those that
	// can never be routed, those that expired in the backlog, and requests that the gateway rejected.
	Dropped uint64
	// Exported counts the exports and responses that the broker accepted.
	Exported uint64
	// Rejected counts the exports and responses that the broker rejected, and the queue
	// messages for which it had no subscriber. A rejected queue message stays in its queue.
	Rejected uint64
}

// maxBackoff bounds the delay before a reconnect or a retry.
const maxBackoff = 2 * time.Second

var errNotConnected = errors.New("not connected to the broker")

// New returns a Sidecar for broker, which is mqtt://host:port or mqtts://host:port.
// It validates options, and does not connect before Run.
func New(gateway mqttkube.Connector, broker string, options Options) (*Sidecar, error) {
	config, err := newConfig(broker, options)
	if err != nil {
		return nil, fmt.Errorf("sidecar: %w", err)
	}
	s := &Sidecar{config: config, gateway: gateway, gatewayClientID: config.ClientID + "-" + rand.Text()[:8]}
	s.log = ratelog.New(config.Logger, 1, time.Second)
	s.backlog.changed.L = &s.backlog.mu
	s.notReadyError.Store(&errNotConnected)
	return s, nil
}

// Run forwards messages, reconnecting as needed, until ctx ends. It then acknowledges
// the imports that the bus has accepted, disconnects from the broker and returns nil.
//
// It returns an error if the gateway shuts down, or if the first connection fails with a
// permanent error, such as a wrong password or a denied filter. It may be called only once.
// When it returns, its log records are written and its goroutines have ended.
func (s *Sidecar) Run(ctx context.Context) error {
	if s.started.Swap(true) {
		return errors.New("sidecar: Run was called twice")
	}
	defer s.log.Flush(context.Background())
	defer s.endGatewaySession()
	backoff := wait.Backoff{MaxDelay: maxBackoff}
	for loggedCause := ""; ; backoff.Wait(ctx) {
		attemptStart := time.Now()
		err := s.runConnection(ctx)
		s.notReadyError.Store(new(fmt.Errorf("%w: %w", errNotConnected, err)))
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, errGateway) && reason.Of(err) == reason.ServerShuttingDown, !s.hasConnected && isPermanentError(err):
			return fmt.Errorf("sidecar for %s: %w", s.address, err)
		case backoff.ResetAfter(attemptStart), err.Error() != loggedCause: // rapid repeats of one failure are logged once
			loggedCause = err.Error()
			s.log.Log(slog.LevelWarn, "sidecar.disconnected", "broker", s.address, "cause", loggedCause)
		}
	}
}

// Ready returns nil while the sidecar is connected and has all its subscriptions.
func (s *Sidecar) Ready() error {
	if err := s.notReadyError.Load(); err != nil {
		return *err
	}
	return nil
}

// Stats returns the current message counts.
func (s *Sidecar) Stats() Stats {
	return Stats{Imported: s.imported.Load(), Dropped: s.dropped.Load(), Exported: s.exported.Load(), Rejected: s.rejected.Load()}
}

// endGatewaySession replaces the session on the gateway with one that ends at once,
// so that the gateway buffers no exports for a sidecar that has stopped.
func (s *Sidecar) endGatewaySession() {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if client, err := mqttkube.Dial(ctx, s.gateway, mqttkube.ClientInfo{ID: s.gatewayClientID}); err == nil {
		client.Close()
	}
}

// isPermanentError reports whether a connection that failed with err would fail again with the same configuration.
func isPermanentError(err error) bool {
	switch reason.Of(err) {
	case reason.BadCredentials, reason.ClientIDInvalid, reason.UnsupportedProtocolVersion, reason.Banned:
		return true
	}
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return isUntrusted || reason.Permanent(err)
}
