package session

import (
	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

var errReceiveMaximum = reason.New(reason.ReceiveMaximumExceeded, "more publishes are unacknowledged than CONNACK's Receive Maximum allows")

// ackTarget says how to acknowledge a publish once its result is known.
type ackTarget struct {
	conn *Conn
	// ackIndex numbers, from 1, the publishes that conn has added to pendingAcks. It is zero for
	// a publish without an entry there, whose result is known before the next publish is handled.
	ackIndex uint64
	packetID uint16
	qos      byte
	// nonBlocking marks a will or a presence event, whose publisher cannot wait for capacity.
	nonBlocking bool
}

// pendingAck is an acknowledgement that waits for its result, or for earlier acknowledgements.
type pendingAck struct {
	err      error
	packetID uint16
	qos      byte
	complete bool
}

// registerQoS2ID reports whether a QoS 2 publish is new. A duplicate is only acknowledged
// again, once its original has reached the bus [MQTT-4.3.3-10].
func (c *Conn) registerQoS2ID(state *publishState, packetID uint16) bool {
	s := c.session
	s.outbound.Lock()
	defer s.outbound.Unlock()
	_, duplicate := s.qos2IDs[packetID]
	if duplicate {
		// If the original fails, its id is removed, and this publish counts as new.
		c.flushAndWaitLocked(state, func() (onBus bool) {
			onBus, duplicate = s.qos2IDs[packetID]
			return onBus || !duplicate
		})
	}
	switch {
	case c.PublishingStopped.Load():
		return false
	case duplicate:
		c.completePublishLocked(&state.call, ackTarget{packetID: packetID, qos: 2}, nil)
		return false
	case s.qos2IDs == nil:
		s.qos2IDs = map[uint16]bool{}
	}
	s.qos2IDs[packetID] = false
	return true
}

// updateQoS2IDLocked keeps the id of a QoS 2 publish until PUBREL if it succeeded, and otherwise frees it.
func (c *Conn) updateQoS2IDLocked(target ackTarget, err error) {
	if target.qos != 2 {
		return
	}
	if err == nil {
		c.session.qos2IDs[target.packetID] = true
	} else {
		delete(c.session.qos2IDs, target.packetID)
	}
	c.session.outbound.Changed.Broadcast()
}

// flushAndWaitLocked publishes the events in state and flushes it, and then blocks until
// condition returns true or the connection stops publishing. The lock is released meanwhile.
func (c *Conn) flushAndWaitLocked(state *publishState, condition func() bool) {
	outbound := &c.session.outbound
	outbound.Unlock()
	state.publishInline()
	state.flush()
	outbound.Lock()
	for !condition() && !c.PublishingStopped.Load() {
		state.call.NotifyBeforeBlock()
		outbound.Changed.Wait()
	}
}

// reserveAckIndex sets target.ackIndex for a QoS 1 or 2 publish. It returns false if the connection ends instead.
func (c *Conn) reserveAckIndex(state *publishState, target *ackTarget) bool {
	if target.qos == 0 {
		return true
	}
	c.session.outbound.Lock()
	defer c.session.outbound.Unlock()
	if !c.enforceReceiveMaximumLocked(state, 1) {
		c.updateQoS2IDLocked(*target, errReceiveMaximum)
		return false
	}
	c.pendingAcks.Push(pendingAck{})
	target.ackIndex = c.poppedAckCount + uint64(c.pendingAcks.Len())
	return true
}

// enforceReceiveMaximumLocked checks that extraCount more publishes fit the Receive Maximum. If not,
// it disconnects an MQTT 5 client, and makes an MQTT 3.1.1 client wait. It returns false if the connection ends.
func (c *Conn) enforceReceiveMaximumLocked(state *publishState, extraCount int) bool {
	withinLimit := func() bool { return c.pendingAcks.Len()+extraCount <= c.registry.Limits.ReceiveMaximum }
	switch {
	case withinLimit() || c.session.isBridge:
		return true
	case c.V311:
		c.flushAndWaitLocked(state, withinLimit)
	default:
		c.DisconnectLocked(errReceiveMaximum)
	}
	return !c.PublishingStopped.Load()
}

func (c *Conn) completePublish(call *delivery.CallState, target ackTarget, err error) {
	if target.qos > 0 {
		c.session.outbound.Lock()
		defer c.session.outbound.Unlock()
		c.completePublishLocked(call, target, err)
	}
}

// completePublishLocked records the result of a QoS 1 or 2 publish, and sends every
// acknowledgement that no incomplete publish precedes.
func (c *Conn) completePublishLocked(call *delivery.CallState, target ackTarget, err error) {
	c.updateQoS2IDLocked(target, err)
	if err != nil && c.V311 {
		if c.registry.AckRefused && reason.Permanent(err) {
			err = nil
		} else {
			c.PublishingStopped.Store(true)
		}
	}
	ack := pendingAck{err: err, packetID: target.packetID, qos: target.qos, complete: true}
	switch {
	case target.ackIndex != 0:
		*c.pendingAcks.At(int(target.ackIndex - c.poppedAckCount - 1)) = ack
	case c.pendingAcks.Len() > 0:
		c.pendingAcks.Push(ack)
	default:
		c.sendAckLocked(call, ack)
		return
	}
	for c.pendingAcks.Len() > 0 && c.pendingAcks.At(0).complete {
		c.poppedAckCount++
		c.sendAckLocked(call, c.pendingAcks.Pop())
	}
	c.session.outbound.Changed.Broadcast()
}

// sendAckLocked sends PUBACK or PUBREC. MQTT 3.1.1 has no failure code, so there a failure disconnects the client.
func (c *Conn) sendAckLocked(call *delivery.CallState, ack pendingAck) {
	if ack.err != nil && c.V311 {
		c.DisconnectLocked(ack.err)
	} else {
		c.WriteAckLocked(call, shim.Ack{Packet: delivery.FirstAckPacket(ack.qos), ID: ack.packetID, Err: ack.err})
	}
}

// Acknowledge handles PUBACK, PUBREC, PUBREL and PUBCOMP packets.
func (c *Conn) Acknowledge(acks []shim.Ack) {
	s := c.session
	call := c.registry.NewCallState()
	call.BeforeWait = c.beforeWait
	s.outbound.Lock()
	if s.conn == c {
		for _, ack := range acks {
			if ack.Packet == reason.Pubrel {
				c.handlePubrelLocked(call, ack.ID)
			} else {
				s.outbound.HandleAckLocked(call, ack)
			}
		}
	}
	s.outbound.ResumeAndUnlock(call)
	call.Release()
}

func (c *Conn) handlePubrelLocked(call *delivery.CallState, packetID uint16) {
	var err error
	if c.session.qos2IDs[packetID] {
		delete(c.session.qos2IDs, packetID)
	} else {
		err = delivery.ErrUnknownPacketID
	}
	c.WriteAckLocked(call, shim.Ack{Packet: reason.Pubcomp, ID: packetID, Err: err})
}
