package packet

import (
	"encoding/binary"
	"time"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// Connect holds the fields of a CONNECT.
type Connect struct {
	Version Version
	// Info.Password and Info.Will borrow the packet's body.
	Info shim.ClientInfo
	// KeepAlive is in seconds. Zero disables it.
	KeepAlive uint16
	// MaxPacketSize is the size of the largest packet that the client accepts. Zero means no limit.
	MaxPacketSize uint32
	// NoProblemInfo is set if Request Problem Information is 0.
	NoProblemInfo bool
	// HasAuthMethod is set if the client requests enhanced authentication, even with an empty AuthMethod.
	HasAuthMethod bool
	AuthMethod    string
}

// The Connect Flags of section 3.1.2.3.
const (
	connectReserved   = 0x01
	connectCleanStart = 0x02
	connectWill       = 0x04
	connectWillQoS    = 0x18
	connectWillRetain = 0x20
	connectPassword   = 0x40
	connectUsername   = 0x80
)

const (
	protocolName    = "MQTT"
	protocolNameV31 = "MQIsdp"
)

var errReturnCode = newProtocolError("MQTT 3.1.1 has no such return code")

// DecodeConnect decodes a CONNECT, and may rearrange body. With an error, the result has the fields
// before the error. Its Version is the one to respond in: V311, unless the client uses MQTT 5.
func DecodeConnect(body []byte) (Connect, error) {
	r := reader{unread: body}
	c := Connect{Version: V311}
	name := r.readBinary()
	switch version := Version(r.readByte()); {
	case string(name) != protocolName && string(name) != protocolNameV31:
		r.setError(newProtocolError(`the protocol name must be "MQTT"`)) // [MQTT-3.1.2-1]
	case string(name) != protocolName || version != V311 && version != V5:
		r.setError(reason.New(reason.UnsupportedProtocolVersion, "the protocol version must be MQTT 3.1.1 or 5.0")) // [MQTT-3.1.2-2]
	default:
		c.Version = version
	}
	flags := r.readByte()
	r.setError(checkConnectFlags(c.Version, flags))
	c.Info.V311 = c.Version == V311
	c.Info.CleanStart = flags&connectCleanStart != 0
	c.KeepAlive = r.readUint16()
	c.readProperties(&r)

	c.Info.ID = string(r.readString())
	if flags&connectWill != 0 {
		will := &shim.Publication{QoS: flags & connectWillQoS >> 3, Retain: flags&connectWillRetain != 0}
		if c.Version == V5 {
			c.Info.WillDelay = r.readMessageProperties(allowedInWill, will).willDelay
		}
		will.Topic = r.readBinary()
		will.Payload = r.readBinary()
		c.Info.Will = will
	}
	if flags&connectUsername != 0 {
		c.Info.Username = string(r.readString())
	}
	if flags&connectPassword != 0 {
		c.Info.Password = r.readBinary()
	}
	if !r.hasMore() && c.Info.V311 && c.Info.ID == "" && !c.Info.CleanStart { // 3.1.1 [MQTT-3.1.3-8]
		r.setError(reason.New(reason.ClientIDInvalid, "in MQTT 3.1.1 a client with no id must ask for a clean session"))
	}
	return c, r.checkEnd()
}

func checkConnectFlags(version Version, flags byte) error {
	switch {
	case flags&connectReserved != 0:
		return newMalformedError("the reserved flag of CONNECT must be 0") // [MQTT-3.1.2-3]
	case flags&connectWill == 0 && flags&(connectWillQoS|connectWillRetain) != 0:
		return newMalformedError("Will QoS and Will Retain need the Will Flag") // [MQTT-3.1.2-11] [MQTT-3.1.2-13]
	case flags&connectWillQoS == connectWillQoS:
		return errQoS // [MQTT-3.1.2-12]
	case version != V5 && flags&(connectUsername|connectPassword) == connectPassword:
		return newMalformedError("in MQTT 3.1.1 a password needs a user name") // 3.1.1 [MQTT-3.1.2-22]
	}
	return nil
}

func (c *Connect) readProperties(r *reader) {
	properties := r.readProperties(c.Version, allowedInConnect)
	for properties.next() {
		switch properties.id {
		case idSessionExpiry:
			c.Info.SessionExpiry = properties.duration()
		case idReceiveMaximum:
			c.Info.ReceiveMaximum = uint16(properties.number)
		case idMaximumPacketSize:
			c.MaxPacketSize = properties.number
		case idRequestProblemInfo:
			c.NoProblemInfo = properties.number == 0
		case idAuthMethod:
			c.HasAuthMethod, c.AuthMethod = true, string(properties.value)
		}
	}
	r.setError(properties.err)
	if properties.seen.contains(idAuthData) && !c.HasAuthMethod {
		r.setError(newProtocolError("Authentication Data needs an Authentication Method")) // section 3.1.2.11.10
	}
}

// Connect appends a CONNECT in e.Version. It ignores the will and the authentication method.
func (e Encoder) Connect(dst []byte, c Connect) []byte {
	var properties []byte
	if c.Info.SessionExpiry > 0 {
		properties = appendUint32Property(properties, idSessionExpiry, toSeconds(c.Info.SessionExpiry))
	}
	properties = appendLimits(properties, c.Info.ReceiveMaximum, c.MaxPacketSize)
	if c.NoProblemInfo {
		properties = append(properties, idRequestProblemInfo, 0)
	}
	flags := flagIf(c.Info.CleanStart, connectCleanStart)
	payload := appendPrefixed(nil, c.Info.ID)
	if c.Info.Username != "" || len(c.Info.Password) > 0 {
		flags |= connectUsername
		payload = appendPrefixed(payload, c.Info.Username)
	}
	if len(c.Info.Password) > 0 {
		flags |= connectPassword
		payload = appendPrefixed(payload, c.Info.Password)
	}
	header := append(appendPrefixed(nil, protocolName), byte(e.Version), flags)
	return e.appendPacket(dst, TypeConnect, binary.BigEndian.AppendUint16(header, c.KeepAlive), properties, payload)
}

// appendLimits appends the limits that both CONNECT and CONNACK have, unless they are zero.
func appendLimits(properties []byte, receiveMaximum uint16, maxPacketSize uint32) []byte {
	if receiveMaximum > 0 {
		properties = appendUint16Property(properties, idReceiveMaximum, receiveMaximum)
	}
	if maxPacketSize > 0 {
		properties = appendUint32Property(properties, idMaximumPacketSize, maxPacketSize)
	}
	return properties
}

// Connack holds the fields of a CONNACK. If Err is set, the other fields are not sent.
type Connack struct {
	Err   error
	Terms shim.Terms
	// AssignedID means that Terms.ClientID is sent as the Assigned Client Identifier.
	AssignedID bool
	MaxQoS     byte
	// MaxPacketSize is the size of the largest packet that the server accepts. Zero means no limit.
	MaxPacketSize     uint32
	TopicAliasMaximum uint16
}

// connackCodesV311 maps the return codes of an MQTT 3.1.1 CONNACK to reason codes.
var connackCodesV311 = [...]reason.Code{
	reason.Success, reason.UnsupportedProtocolVersion, reason.ClientIDInvalid,
	reason.ServerUnavailable, reason.BadCredentials, reason.NotAuthorized,
}

// DecodeConnack decodes a CONNACK. The result's Err is a failing reason.Code, or nil. An absent limit is zero.
func DecodeConnack(version Version, body []byte) (Connack, error) {
	r := reader{unread: body}
	flags := r.readByte()
	if flags > 1 {
		r.setError(newMalformedError("the reserved flags of CONNACK must be 0")) // [MQTT-3.2.2-1]
	}
	c := Connack{MaxQoS: 2, Terms: shim.Terms{SessionPresent: flags == 1, RetainAvailable: true}}
	var code reason.Code
	if version == V5 {
		code = r.readReasonCode(TypeConnack)
	} else if returnCode := int(r.readByte()); returnCode < len(connackCodesV311) {
		code = connackCodesV311[returnCode]
	} else {
		r.setError(errReturnCode)
	}
	if code.Failed() {
		c.Err = code
	}
	properties := r.readProperties(version, allowedInConnack)
	for properties.next() {
		switch properties.id {
		case idSessionExpiry:
			c.Terms.SessionExpiry = properties.duration()
		case idReceiveMaximum:
			c.Terms.ReceiveMaximum = uint16(properties.number)
		case idRetainAvailable:
			c.Terms.RetainAvailable = properties.number == 1
		case idAssignedClientID:
			c.AssignedID, c.Terms.ClientID = true, string(properties.value)
		case idMaximumQoS:
			c.MaxQoS = byte(properties.number)
		case idMaximumPacketSize:
			c.MaxPacketSize = properties.number
		case idTopicAliasMaximum:
			c.TopicAliasMaximum = uint16(properties.number)
		}
	}
	r.setError(properties.err)
	return c, r.checkEnd()
}

// Connack appends a CONNACK. For MQTT 3.1.1 it appends nothing if c.Err has no return code.
func (e Encoder) Connack(dst []byte, c Connack) []byte {
	code, ok := e.encodeReasonCode(TypeConnack, c.Err)
	if !ok {
		return dst
	}
	if code != 0 {
		return e.appendWithReason(dst, TypeConnack, []byte{0, code}, c.Err, nil) // [MQTT-3.2.2-6]
	}
	properties := appendUint32Property(make([]byte, 0, 128), idSessionExpiry, toSeconds(c.Terms.SessionExpiry))
	properties = appendLimits(properties, c.Terms.ReceiveMaximum, c.MaxPacketSize)
	if c.MaxQoS < 2 {
		properties = append(properties, idMaximumQoS, c.MaxQoS)
	}
	if !c.Terms.RetainAvailable {
		properties = append(properties, idRetainAvailable, 0)
	}
	if c.TopicAliasMaximum > 0 {
		properties = appendUint16Property(properties, idTopicAliasMaximum, c.TopicAliasMaximum)
	}
	if c.AssignedID {
		properties = appendPrefixed(append(properties, idAssignedClientID), c.Terms.ClientID)
	}
	return e.appendPacket(dst, TypeConnack, []byte{flagIf(c.Terms.SessionPresent, 1), 0}, properties, nil)
}

// Disconnect holds the fields of a DISCONNECT.
type Disconnect struct {
	Code reason.Code
	// SessionExpiry replaces the value from CONNECT, if HasSessionExpiry is set.
	SessionExpiry    time.Duration
	HasSessionExpiry bool
}

// DecodeDisconnect decodes a DISCONNECT from a client or a server.
func DecodeDisconnect(version Version, body []byte) (Disconnect, error) {
	var d Disconnect
	r := reader{unread: body}
	if version == V5 && r.hasMore() {
		d.Code = r.readReasonCode(TypeDisconnect)
	}
	if r.hasMore() {
		properties := r.readProperties(version, allowedInDisconnect)
		for properties.next() {
			if properties.id == idSessionExpiry {
				d.SessionExpiry, d.HasSessionExpiry = properties.duration(), true
			}
		}
		r.setError(properties.err)
	}
	return d, r.checkEnd()
}

// Disconnect appends a server's DISCONNECT. It appends nothing for MQTT 3.1.1, which has no such packet.
func (e Encoder) Disconnect(dst []byte, cause error) []byte {
	code, ok := e.encodeReasonCode(TypeDisconnect, cause)
	if !ok {
		return dst
	}
	return e.appendWithReason(dst, TypeDisconnect, []byte{code}, cause, nil)
}
