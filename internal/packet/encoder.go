package packet

import (
	"encoding/binary"
	"math/bits"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	maxVarint       = 1<<28 - 1
	maxStringLength = 1<<16 - 1
)

// Encoder appends packets for one peer. It omits a Reason String that the peer has disabled or that
// would exceed MaxSize, and appends nothing for a packet that is still too large [MQTT-3.1.2-24].
type Encoder struct {
	Version Version
	// MaxSize is the peer's Maximum Packet Size. Zero means no limit.
	MaxSize int
	// NoProblemInfo restricts Reason Strings to CONNACK and DISCONNECT [MQTT-3.1.2-29].
	NoProblemInfo bool
}

// Pingresp appends a PINGRESP.
func (e Encoder) Pingresp(dst []byte) []byte { return append(dst, TypePingresp.firstByte(), 0) }

func (e Encoder) fitsSizeLimit(bodyLength int) bool {
	return bodyLength <= maxVarint && (e.MaxSize == 0 || 1+varintSize(bodyLength)+bodyLength <= e.MaxSize)
}

// appendPacket appends a packet whose body is header, properties (in MQTT 5 only) and payload.
func (e Encoder) appendPacket(dst []byte, t Type, header, properties, payload []byte) []byte {
	bodyLength := len(header) + len(payload)
	if e.Version == V5 {
		bodyLength += varintSize(len(properties)) + len(properties)
	}
	if !e.fitsSizeLimit(bodyLength) {
		return dst
	}
	dst = append(appendVarint(append(dst, t.firstByte()), bodyLength), header...)
	if e.Version == V5 {
		dst = append(appendVarint(dst, len(properties)), properties...)
	}
	return append(dst, payload...)
}

// appendWithReason is appendPacket with the Reason String of cause, if it may be sent, as the only property.
func (e Encoder) appendWithReason(dst []byte, t Type, header []byte, cause error, payload []byte) []byte {
	allowed := e.Version == V5 && (!e.NoProblemInfo || t == TypeConnack || t == TypeDisconnect)
	if allowed && reason.Of(cause).Failed() {
		if text := reason.Text(cause); text != "" && props.Portable(text) {
			property := appendPrefixed(append(make([]byte, 0, 256), idReasonString), text)
			if extended := e.appendPacket(dst, t, header, property, payload); len(extended) > len(dst) {
				return extended
			}
		}
	}
	return e.appendPacket(dst, t, header, nil, payload)
}

// encodeReasonCode returns the code for err in a packet of type t. ok is false if e.Version has none.
func (e Encoder) encodeReasonCode(t Type, err error) (code byte, ok bool) {
	if e.Version == V5 {
		return byte(reason.Of(err).For(reason.Packet(t))), true
	}
	return reason.Of(err).V311(reason.Packet(t))
}

func varintSize(value int) int { return (bits.Len(uint(value)|1) + 6) / 7 }

func appendVarint(dst []byte, value int) []byte { return binary.AppendUvarint(dst, uint64(value)) }

// appendPrefixed appends the two-byte length of value, and then value.
func appendPrefixed[T string | []byte](dst []byte, value T) []byte {
	return append(append(dst, byte(len(value)>>8), byte(len(value))), value...)
}

func appendUint16Property(dst []byte, id byte, value uint16) []byte {
	return binary.BigEndian.AppendUint16(append(dst, id), value)
}

func appendUint32Property(dst []byte, id byte, value uint32) []byte {
	return binary.BigEndian.AppendUint32(append(dst, id), value)
}

func encodePacketID(id uint16) []byte { return []byte{byte(id >> 8), byte(id)} }

// flagIf returns flag if condition is true, and otherwise 0.
func flagIf(condition bool, flag byte) byte {
	if condition {
		return flag
	}
	return 0
}
