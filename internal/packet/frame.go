// Package packet is a strict codec for MQTT 3.1.1 and 5.0. It has the whole server side, and
// the part of the client side that the sidecar and the tools need. It decodes into the types
// of package shim, and allocates nothing for a PUBLISH or an acknowledgement.
//
// Every decoding error has a reason code and a text for the peer, and must close the connection.
// Topics and filters are validated by package topic, not here. Encoders do not validate their
// input. Clause and section numbers are those of MQTT 5.0 unless marked 3.1.1.
package packet

import (
	"strconv"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Version is the protocol level in CONNECT.
type Version byte

// The protocol versions. The codec treats any other value as V311.
const (
	V311 Version = 4
	V5   Version = 5
)

// Type is the packet type in the fixed header.
type Type byte

// The packet types of section 2.1.2.
const (
	TypeConnect Type = iota + 1
	TypeConnack
	TypePublish
	TypePuback
	TypePubrec
	TypePubrel
	TypePubcomp
	TypeSubscribe
	TypeSuback
	TypeUnsubscribe
	TypeUnsuback
	TypePingreq
	TypePingresp
	TypeDisconnect
	TypeAuth
)

var typeNames = [...]string{
	"", "CONNECT", "CONNACK", "PUBLISH", "PUBACK", "PUBREC", "PUBREL", "PUBCOMP",
	"SUBSCRIBE", "SUBACK", "UNSUBSCRIBE", "UNSUBACK", "PINGREQ", "PINGRESP", "DISCONNECT", "AUTH",
}

// String returns the name of the type, such as "PUBLISH".
func (t Type) String() string {
	if t < TypeConnect || t > TypeAuth {
		return "packet type " + strconv.Itoa(int(t))
	}
	return typeNames[t]
}

// firstByte returns the first byte of every packet of type t, except for PUBLISH, whose flags vary.
func (t Type) firstByte() byte {
	if t == TypePubrel || t == TypeSubscribe || t == TypeUnsubscribe {
		return byte(t)<<4 | 2
	}
	return byte(t) << 4
}

// Frame is one packet, with its fixed header decoded.
type Frame struct {
	Type  Type
	Flags byte
	// Body is the part of Next's buffer that follows the fixed header.
	Body []byte
}

func newMalformedError(text string) error { return reason.New(reason.MalformedPacket, text) }
func newProtocolError(text string) error  { return reason.New(reason.ProtocolError, text) }

var (
	errQoS      = newMalformedError("QoS must be 0, 1 or 2")
	errVarint   = newMalformedError("a variable byte integer must be as short as possible, and at most 4 bytes")
	errPingBody = newMalformedError("PINGREQ and PINGRESP have no body")
	errTooLarge = reason.New(reason.PacketTooLarge, "the packet is larger than the Maximum Packet Size")
	// headerErrors maps the first byte of a packet to its error, or to nil if it is valid.
	headerErrors = buildHeaderErrorTable()
)

func buildHeaderErrorTable() (table [256]error) {
	errFlags := newMalformedError("the reserved flags of the fixed header have the wrong value")
	for first := range table {
		switch t := Type(first >> 4); {
		case t == 0:
			table[first] = newMalformedError("packet type 0 is reserved")
		case t != TypePublish && byte(first) != t.firstByte():
			table[first] = errFlags // [MQTT-2.1.3-1]
		case first&publishQoS == publishQoS:
			table[first] = errQoS // [MQTT-3.3.1-4]
		case first&(publishDup|publishQoS) == publishDup:
			table[first] = newMalformedError("a PUBLISH at QoS 0 must not set DUP") // [MQTT-3.3.1-2]
		}
	}
	return table
}

// Next returns the packet at the start of buffer and its total size. If the fixed header is
// incomplete, size is 0. If the body is incomplete, size exceeds len(buffer) and frame has no Body.
// An invalid header, or a size above sizeLimit, is an error even then. A sizeLimit of 0 means no limit.
func Next(buffer []byte, sizeLimit int) (frame Frame, size int, err error) {
	if len(buffer) == 0 {
		return Frame{}, 0, nil
	}
	if err := headerErrors[buffer[0]]; err != nil {
		return Frame{}, 0, err
	}
	bodyLength, lengthBytes := decodeVarint(buffer[1:])
	t, flags := Type(buffer[0]>>4), buffer[0]&0x0F
	size = 1 + lengthBytes + bodyLength
	switch {
	case lengthBytes == 0:
		return Frame{}, 0, nil
	case lengthBytes < 0:
		return Frame{}, 0, errVarint
	case size > sizeLimit && sizeLimit > 0:
		return Frame{}, 0, errTooLarge // [MQTT-3.2.2-15]
	case (t == TypePingreq || t == TypePingresp) && bodyLength > 0:
		return Frame{}, 0, errPingBody
	case size > len(buffer):
		return Frame{Type: t, Flags: flags}, size, nil
	}
	return Frame{Type: t, Flags: flags, Body: buffer[1+lengthBytes : size : size]}, size, nil
}

// decodeVarint decodes the variable byte integer at the start of data. byteCount is 0 if
// data ends first, and negative if the encoding is longer than allowed [MQTT-1.5.5-1].
func decodeVarint(data []byte) (value, byteCount int) {
	for i, b := range data {
		value |= int(b&0x7F) << (7 * i & 31)
		if b < 0x80 && (b > 0 || i == 0) {
			return value, i + 1
		}
		if b == 0 || i == 3 {
			return 0, -1
		}
	}
	return 0, 0
}
