package shimtest

import (
	"fmt"
	"strings"

	"github.com/eclipse/paho.golang/packets"
)

// version is an MQTT protocol version. The zero value is MQTT 5.
type version int

const (
	v5 version = iota
	v311
)

// selectCode returns the code that a case expects in version v.
func (v version) selectCode(v5Code, v311Code reasonCode) reasonCode {
	if v == v311 {
		return v311Code
	}
	return v5Code
}

// reasonCode is an MQTT 5 reason code or an MQTT 3.1.1 return code.
type reasonCode byte

// connectionClosed is a pseudo code: the host closed the connection instead of sending the expected packet.
const connectionClosed reasonCode = 0xFF

func (c reasonCode) String() string {
	if c == connectionClosed {
		return "a closed connection"
	}
	return fmt.Sprintf("0x%02X", byte(c))
}

// ackResult is the reason code and Reason String with which a host acknowledges a packet.
type ackResult struct {
	code   reasonCode
	reason string
}

func makeAckResult(code byte, properties *packets.Properties) ackResult {
	return ackResult{code: reasonCode(code), reason: derefOrZero(properties).ReasonString}
}

// message is a PUBLISH in either direction. Its fields are exported so that go-cmp can compare them.
type message struct {
	Topic, Payload string
	QoS            byte
	Retain, Dup    bool
	ID, Alias      uint16
	SubscriptionID int
	// User holds the user properties as key=value.
	User                                    []string
	ContentType, ResponseTopic, Correlation string
	UTF8                                    bool
	Expiry                                  uint32
}

func (m message) String() string { return fmt.Sprintf("%.60q on %.60q", m.Payload, m.Topic) }

// findUserProperty returns the value of the first user property with key, or "" if there is none.
func (m message) findUserProperty(key string) string {
	for _, pair := range m.User {
		if value, ok := strings.CutPrefix(pair, key+"="); ok {
			return value
		}
	}
	return ""
}

func (m message) toPacket() *packets.Publish {
	p := &packets.Publish{
		Topic: m.Topic, Payload: []byte(m.Payload), QoS: m.QoS, Retain: m.Retain, Duplicate: m.Dup, PacketID: m.ID,
		Properties: &packets.Properties{
			ContentType: m.ContentType, ResponseTopic: m.ResponseTopic, CorrelationData: []byte(m.Correlation),
			MessageExpiry: omitZero(m.Expiry), TopicAlias: omitZero(m.Alias),
		},
	}
	for _, pair := range m.User {
		key, value, _ := strings.Cut(pair, "=")
		p.Properties.User = append(p.Properties.User, packets.User{Key: key, Value: value})
	}
	if m.UTF8 {
		p.Properties.PayloadFormat = new(byte(1))
	}
	return p
}

func toMessage(p *packets.Publish) message {
	properties := derefOrZero(p.Properties)
	m := message{
		Topic: p.Topic, Payload: string(p.Payload), QoS: p.QoS, Retain: p.Retain, Dup: p.Duplicate, ID: p.PacketID,
		SubscriptionID: derefOrZero(properties.SubscriptionIdentifier), ContentType: properties.ContentType,
		ResponseTopic: properties.ResponseTopic, Correlation: string(properties.CorrelationData),
		UTF8: derefOrZero(properties.PayloadFormat) == 1, Expiry: derefOrZero(properties.MessageExpiry),
	}
	for _, u := range properties.User {
		m.User = append(m.User, u.Key+"="+u.Value)
	}
	return m
}

// connectOptions describes a CONNECT. The zero value is an MQTT 5 client with a clean session.
type connectOptions struct {
	version  version
	clientID string
	// sessionExpiry is in seconds. Zero requests a clean start, and any other value resumes the session.
	sessionExpiry  uint32
	password       string
	keepAlive      uint16
	receiveMaximum uint16
	maxPacketSize  uint32
	will           *message
	willDelay      uint32
}

// longExpiry is a number of seconds that is longer than any case takes.
const longExpiry = 600

func (o connectOptions) toPacket() *packets.Connect {
	p := &packets.Connect{
		ProtocolName: "MQTT", ProtocolVersion: 5, ClientID: o.clientID, CleanStart: o.sessionExpiry == 0, KeepAlive: o.keepAlive,
		Properties: &packets.Properties{
			SessionExpiryInterval: omitZero(o.sessionExpiry),
			ReceiveMaximum:        omitZero(o.receiveMaximum),
			MaximumPacketSize:     omitZero(o.maxPacketSize),
		},
	}
	if o.password != "" {
		p.UsernameFlag, p.Username = true, "label"
		p.PasswordFlag, p.Password = true, []byte(o.password)
	}
	if will := o.will; will != nil {
		p.WillFlag = true
		p.WillTopic, p.WillMessage = will.Topic, []byte(will.Payload)
		p.WillQOS, p.WillRetain = will.QoS, will.Retain
		p.WillProperties = will.toPacket().Properties
		p.WillProperties.WillDelayInterval = omitZero(o.willDelay)
	}
	return p
}

// omitZero returns a pointer to value, or nil for the zero value, which makes Paho omit a property.
func omitZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

func derefOrZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
