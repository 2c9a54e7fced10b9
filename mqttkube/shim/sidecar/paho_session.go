package sidecar

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho/log"
	"github.com/eclipse/paho.golang/paho/session"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// pahoSession implements Paho's session.SessionManager for one connection, with one SUBSCRIBE or
// UNSUBSCRIBE in flight at a time. Paho's implementation would resend queue messages that the gateway
// has requeued, hide the PUBACK code of a pipelined publish, and send acknowledgements only on a timer.
type pahoSession struct {
	conn *connection

	mu           sync.Mutex
	pendingAck   chan packets.ControlPacket // receives the SUBACK or UNSUBACK; nil if none is expected
	disconnected bool
}

var errQoSTwo = errors.New("the broker used QoS 2 on a subscription at QoS 1")

// ConAckReceived is called before Paho reads any message.
func (s *pahoSession) ConAckReceived(_ io.Writer, _ *packets.Connect, connack *packets.Connack) error {
	s.conn.backlog.resetForConnection(connack.SessionPresent)
	s.conn.socket.beforeRead = func() { s.conn.backlog.waitForCapacity(s.conn.ctx) }
	return nil
}

func (s *pahoSession) AddToSession(_ context.Context, packet session.Packet) (<-chan packets.ControlPacket, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.disconnected {
		return nil, session.ErrNoConnection
	}
	packet.SetIdentifier(1)
	s.pendingAck = make(chan packets.ControlPacket, 1)
	return s.pendingAck, nil
}

func (s *pahoSession) PacketReceived(packet *packets.ControlPacket, publishes chan<- *packets.Publish) error {
	switch content := packet.Content.(type) {
	case *packets.Publish:
		if content.QoS > 1 {
			return errQoSTwo
		}
		publishes <- content
	case *packets.Puback:
		s.conn.handlePuback(content.PacketID, reason.Code(content.ReasonCode))
	case *packets.Suback, *packets.Unsuback:
		s.completePendingAck(*packet, false)
	default:
		return errQoSTwo
	}
	return nil
}

// ConnectionLost unblocks Paho's reader, because Paho reports the cause only after the reader has returned.
func (s *pahoSession) ConnectionLost(*packets.Disconnect) error {
	s.completePendingAck(packets.ControlPacket{}, true)
	s.conn.backlog.unblockReader()
	return nil
}

func (s *pahoSession) completePendingAck(ack packets.ControlPacket, disconnected bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disconnected = s.disconnected || disconnected
	if s.pendingAck != nil {
		s.pendingAck <- ack
		s.pendingAck = nil
	}
}

// Ack does nothing: runImports acknowledges a message after the bus has accepted it.
func (*pahoSession) Ack(*packets.Publish) error { return nil }

func (*pahoSession) PacketNotSent(uint16, <-chan packets.ControlPacket) {}
func (*pahoSession) Close() error                                       { return nil }
func (*pahoSession) SetErrorLogger(log.Logger)                          {}
func (*pahoSession) SetDebugLogger(log.Logger)                          {}
