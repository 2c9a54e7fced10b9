package backend

import (
	"slices"
	"time"

	"github.com/mqttkube/bridge/mqttkube/props"
)

// RetainChannel is the Store channel in which gateways keep retained messages. No
// topic maps to it, because the topic mapping never produces the escape _x2F_.
const RetainChannel = "mqttkube_x2F_retained"

// Message is a message on the bus. A back end preserves every field, and sets
// Sequence and Time on the store and queue messages that it delivers.
//
// Payload and Properties are borrowed for the call that passes the message.
// Clone makes a copy that can be kept.
type Message struct {
	Channel string
	Payload []byte

	// Topic is the MQTT topic as published. It is empty if Native is set.
	Topic string
	// Sender is the publisher's client id, if the bus knows it.
	Sender string
	// Properties is in canonical form (see props.Block.Canonical), and empty if Native is set.
	Properties props.Block
	// Expires is when the message stops being delivered. Zero means never.
	Expires time.Time
	// QoS is the publisher's QoS. It is ignored if Native is set: such a message counts as QoS 1.
	QoS byte
	// Retain is the publisher's retain flag.
	Retain bool
	// ReceiveCount is how often a queue message has been delivered, including this time. A back end may leave it zero.
	ReceiveCount uint32

	// Native is set if the message comes from a KubeMQ client instead of an MQTT client.
	Native *Native

	// Sequence numbers the messages of a store or queue channel from 1.
	Sequence uint64
	// Time is when a store or queue accepted the message.
	Time time.Time
}

// Native holds the fields of a message from a KubeMQ client. They may hold any
// bytes. A Native is shared, and is not modified once it is sent.
type Native struct {
	ID       string
	Metadata string
	Tags     map[string]string
}

// Clone returns a copy of m that owns its Payload and Properties.
func (m *Message) Clone() Message {
	clone := *m
	clone.Payload = slices.Clip(slices.Clone(m.Payload))
	clone.Properties = slices.Clip(slices.Clone(m.Properties))
	return clone
}

// Size estimates the bytes of memory that a clone of m uses.
func (m *Message) Size() int {
	const structBytes = 208
	size := structBytes + len(m.Payload) + len(m.Properties) + len(m.Channel) + len(m.Topic) + len(m.Sender)
	if m.Native != nil {
		size += len(m.Native.ID) + len(m.Native.Metadata)
		for key, value := range m.Native.Tags {
			size += len(key) + len(value)
		}
	}
	return size
}

// Expired reports whether m.Expires has passed.
func (m *Message) Expired() bool { return !m.Expires.IsZero() && !time.Now().Before(m.Expires) }

// Response is the response to a command or query. Its receiver owns it. The bus
// drops the Body and Metadata of a command's response.
type Response struct {
	Executed bool
	Error    string
	Metadata string
	Body     []byte
	Tags     map[string]string
	// Sender is the responder's client id, if the bus knows it.
	Sender string
}

// Err returns nil if the request was executed, and otherwise a *ResponderError.
func (r Response) Err() error {
	if r.Executed {
		return nil
	}
	return &ResponderError{Text: r.Error}
}

// ResponderError is the failure that a responder reported for a command or query.
type ResponderError struct{ Text string }

// Error returns Text, after the words "the request was not executed".
func (e *ResponderError) Error() string { return "the request was not executed: " + e.Text }
