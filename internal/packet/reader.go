package packet

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

var (
	errTruncated     = newMalformedError("the packet ends in the middle of a field")
	errTrailingBytes = newMalformedError("the packet has bytes after its last field")
	errInvalidString = newMalformedError("a string must be UTF-8 without U+0000")
	errZeroPacketID  = newProtocolError("a packet identifier must not be 0")
)

// reader decodes the fields of a packet body in order. After the first error its
// methods return zero values, so that a decoder checks for errors only at the end.
type reader struct {
	unread []byte
	err    error
}

// setError records err, unless it is nil or an error is already recorded.
func (r *reader) setError(err error) {
	if r.err == nil && err != nil {
		r.unread = nil
		r.err = err
	}
}

func (r *reader) hasMore() bool { return len(r.unread) > 0 }

// checkEnd returns the recorded error, or an error if part of the body is unread.
func (r *reader) checkEnd() error {
	if r.hasMore() {
		return errTrailingBytes
	}
	return r.err
}

func (r *reader) readBytes(count int) []byte {
	if count > len(r.unread) {
		r.setError(errTruncated)
		return nil
	}
	field := r.unread[:count:count]
	r.unread = r.unread[count:]
	return field
}

func (r *reader) readByte() byte {
	if field := r.readBytes(1); len(field) == 1 {
		return field[0]
	}
	return 0
}

func (r *reader) readUint16() uint16 {
	if field := r.readBytes(2); len(field) == 2 {
		return binary.BigEndian.Uint16(field)
	}
	return 0
}

func (r *reader) readUint32() uint32 {
	high := r.readUint16()
	return uint32(high)<<16 | uint32(r.readUint16())
}

func (r *reader) readVarint() int {
	value, byteCount := decodeVarint(r.unread)
	switch {
	case byteCount == 0:
		r.setError(errTruncated)
	case byteCount < 0:
		r.setError(errVarint)
	default:
		r.unread = r.unread[byteCount:]
	}
	return value
}

func (r *reader) readPacketID() uint16 {
	id := r.readUint16()
	if id == 0 {
		r.setError(errZeroPacketID) // [MQTT-2.2.1-3]
	}
	return id
}

// readReasonCode reads an MQTT 5 reason code, which must be valid for a packet of type t.
func (r *reader) readReasonCode(t Type) reason.Code {
	code := reason.Code(r.readByte())
	if !code.In(reason.Packet(t)) {
		r.setError(newProtocolError(fmt.Sprintf("%v cannot carry reason code 0x%02X", t, byte(code)))) // section 2.4
	}
	return code
}

// readBinary reads a two-byte length and then that many bytes.
func (r *reader) readBinary() []byte { return r.readBytes(int(r.readUint16())) }

// readString is readBinary with the checks for a UTF-8 string [MQTT-1.5.4-1] [MQTT-1.5.4-2].
func (r *reader) readString() []byte {
	text := r.readBinary()
	if !isNonZeroASCII(text) && (bytes.IndexByte(text, 0) >= 0 || !utf8.Valid(text)) {
		r.setError(errInvalidString)
		return nil
	}
	return text
}

// isNonZeroASCII reports whether every byte of text is from 1 to 127, checking
// eight at a time. For any other byte b, the top bit of b or of b-1 is set.
func isNonZeroASCII(text []byte) bool {
	const lowBits = 0x0101010101010101
	var combined uint64
	for len(text) >= 8 {
		word := binary.LittleEndian.Uint64(text)
		combined |= word | (word - lowBits)
		text = text[8:]
	}
	for _, b := range text {
		combined |= uint64(b | (b - 1))
	}
	return combined&(lowBits<<7) == 0
}
