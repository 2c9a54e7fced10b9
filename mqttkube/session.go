package mqttkube

import (
	"context"
	"time"

	"github.com/mqttkube/bridge/internal/core/session"
)

// Session is one connection's handle to a client's MQTT session. A host calls it for each
// packet from the client, and finally calls Detach. Its methods may be called concurrently.
// After Detach, or once another connection has taken the session over, they do nothing.
type Session struct{ conn *session.Conn }

// Terms returns the fields that the host sends in CONNACK.
func (s *Session) Terms() Terms { return s.conn.Terms() }

// Ready starts or resumes deliveries. The host calls it after CONNACK, after each SUBACK,
// and when the Outbox has capacity again after ErrFull. An extra call is harmless.
func (s *Session) Ready() { s.conn.Ready() }

// Publish handles the client's PUBLISH packets, in order. They are borrowed for the call.
// It is fastest to pass all packets of one socket read at once.
//
// Publish does not wait for the bus. Each QoS 1 or 2 publish gets one Outbox.Acknowledge, in
// publish order, when the bus has the message or it is refused. MQTT 3.1.1 has no failure
// code, so there a refusal calls Outbox.Disconnect instead. Publish blocks only while the
// gateway's buffer for the bus is full, or an MQTT 3.1.1 client is at Limits.ReceiveMaximum.
func (s *Session) Publish(publications ...Publication) {
	s.conn.Publish(context.Background(), publications)
}

// Acknowledge handles the client's PUBACK, PUBREC, PUBREL and PUBCOMP packets, in order.
// A packet with an unknown packet id acknowledges nothing.
func (s *Session) Acknowledge(acks ...Ack) { s.conn.Acknowledge(acks) }

// Subscribe handles the filters of one SUBSCRIBE packet, and returns a Grant for each. Any
// message that is published after it returns is received. Deliveries then wait for Ready, so
// that the host can send SUBACK first. A filter over 2048 bytes gets reason.QuotaExceeded.
func (s *Session) Subscribe(ctx context.Context, requests ...Subscription) []Grant {
	return s.conn.Subscribe(ctx, requests)
}

// Unsubscribe ends the subscription with that filter, and reports whether there was one.
// Its unacknowledged queue messages are requeued.
func (s *Session) Unsubscribe(filter string) (existed bool) { return s.conn.Unsubscribe(filter) }

// SetExpiry changes how long the session outlives the connection, as a DISCONNECT packet may.
// With zero, Detach ends the session. A session without an expiry cannot be given one.
func (s *Session) SetExpiry(expiry time.Duration) error { return s.conn.SetExpiry(expiry) }

// Drain prepares a graceful close. It makes the session ignore further publishes, fails the
// client's pending requests, and waits until their replies and all acknowledgements are in
// the Outbox, or ctx ends.
func (s *Session) Drain(ctx context.Context) { s.conn.Drain(ctx) }

// Detach reports that the connection has ended. A nil cause is a normal DISCONNECT; any other
// cause publishes the will. The session then remains until it expires. Publishes that were
// accepted still reach the bus.
func (s *Session) Detach(cause error) { s.conn.Detach(cause) }
