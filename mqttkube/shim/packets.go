package shim

import (
	"time"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Publication is a PUBLISH packet from a client, with any topic alias resolved.
type Publication struct {
	Topic      []byte
	Payload    []byte
	Properties props.Block
	// Expiry is the Message Expiry Interval. Zero means none.
	Expiry time.Duration
	// ID is the packet id, which the Ack repeats. QoS 0 has neither.
	ID     uint16
	QoS    byte
	Retain bool
	// Denied means that the host's own access rules refuse the packet. The gateway
	// then acknowledges it in order, as if Options.Authorize had denied it.
	Denied bool
}

// Delivery is a PUBLISH packet to a client.
type Delivery struct {
	Topic   string
	Payload []byte
	// Properties is empty for MQTT 3.1.1.
	Properties props.Block
	// Expiry is the remaining Message Expiry Interval, in whole seconds. Zero means none.
	Expiry time.Duration
	// SubscriptionID is the Subscription Identifier. Zero means none.
	SubscriptionID uint32
	// ID is the packet id, which the client's Ack repeats. QoS 0 has none.
	ID      uint16
	QoS     byte
	Retain  bool
	Dup     bool
	Pattern topic.Pattern
	// Stable means that Payload is not borrowed: the host may keep it, unmodified.
	// It is set on every event or stored event of 64 KiB or more whose channel filter
	// has several subscribers. A single subscriber's payload may be borrowed at any size.
	Stable bool
}

// Ack is a PUBACK, PUBREC, PUBREL or PUBCOMP packet, in either direction.
type Ack struct {
	// Packet is reason.Puback, Pubrec, Pubrel or Pubcomp.
	Packet reason.Packet
	ID     uint16
	// Err is nil for success. From a client it is a failing reason.Code; to a
	// client, reason.Of and reason.Text give its code and Reason String.
	Err error
}

// Subscription is one topic filter of a SUBSCRIBE packet, with its options.
type Subscription struct {
	Filter string
	QoS    byte
	// ID is the Subscription Identifier. Zero means none.
	ID                uint32
	NoLocal           bool
	RetainAsPublished bool
	// RetainHandling is 0 to send retained messages, 1 to send them only to a
	// new subscription, and 2 not to send them.
	RetainHandling byte
	// Properties are the packet's user properties, such as kubemq-start.
	Properties []props.UserProperty
	// Denied means that the host's own access rules refuse the filter.
	Denied bool
}

// Grant is the SUBACK entry for one Subscription: the granted QoS, or the error.
type Grant struct {
	QoS byte
	Err error
}
