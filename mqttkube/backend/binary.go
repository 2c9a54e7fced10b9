package backend

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/props"
)

// An encoded message starts with binaryMagic and one byte each for the version, the flags and the QoS.
const (
	binaryMagic   = "MKM"
	binaryVersion = 1
)

// The flags of an encoded message.
const (
	flagRetain = 1 << iota
	flagExpires
	flagNative
	flagTime
	knownFlags = flagRetain | flagExpires | flagNative | flagTime
)

// ErrUnknownVersion is wrapped by the error of Message.UnmarshalBinary for a version of the
// encoding that this release cannot read. Such data is not corrupt: a later release may read it.
var ErrUnknownVersion = errors.New("unknown version of the message encoding")

var errMalformedEncoding = errors.New("backend: the encoded message is truncated or malformed")

// MarshalBinary returns the encoding that AppendBinary appends.
func (m *Message) MarshalBinary() ([]byte, error) {
	data, err := m.AppendBinary(make([]byte, 0, m.Size()))
	if err != nil {
		return nil, err
	}
	return data, nil
}

// AppendBinary appends every field of m to dst, in the versioned encoding that docs/formats.md
// describes. Times keep their instant, but not their location. It returns dst unchanged
// and an error for a message that UnmarshalBinary would refuse.
func (m *Message) AppendBinary(dst []byte) ([]byte, error) {
	if err := validateMessage(m); err != nil {
		return dst, err
	}
	dst = append(append(dst, binaryMagic...), binaryVersion, 0, m.QoS)
	flagsIndex := len(dst) - 2
	if m.Retain {
		dst[flagsIndex] |= flagRetain
	}
	dst = varcodec.AppendUints(dst, m.Sequence, uint64(m.ReceiveCount))
	dst = varcodec.AppendField(dst, m.Channel)
	dst = varcodec.AppendField(dst, m.Topic)
	dst = varcodec.AppendField(dst, m.Sender)
	dst = varcodec.AppendField(dst, m.Properties)
	if !m.Expires.IsZero() {
		dst[flagsIndex] |= flagExpires
		dst = varcodec.AppendTime(dst, m.Expires)
	}
	if !m.Time.IsZero() {
		dst[flagsIndex] |= flagTime
		dst = varcodec.AppendTime(dst, m.Time)
	}
	if m.Native != nil {
		dst[flagsIndex] |= flagNative
		dst = varcodec.AppendField(varcodec.AppendField(dst, m.Native.ID), m.Native.Metadata)
		dst = varcodec.AppendMap(dst, m.Native.Tags)
	}
	return varcodec.AppendField(dst, m.Payload), nil
}

// UnmarshalBinary replaces m with the message that data encodes, or leaves m unchanged
// if it returns an error. The message shares no memory with data, and its empty slices and maps are nil.
//
// data may be untrusted: its structure and the QoS, Topic and Properties are validated.
// Channel is not, because its rules depend on the pattern; see topic.CheckChannel.
func (m *Message) UnmarshalBinary(data []byte) error {
	body, hasMagic := bytes.CutPrefix(data, []byte(binaryMagic))
	switch {
	case hasMagic && len(body) > 0 && body[0] != binaryVersion:
		return fmt.Errorf("backend: %w: got %d, expected %d", ErrUnknownVersion, body[0], binaryVersion)
	case !hasMagic || len(body) < 3 || body[1]&^knownFlags != 0:
		return errMalformedEncoding
	}
	flags, r := body[1], varcodec.Reader{Remaining: body[3:]}
	sequence, receiveCount := r.ReadUint(), r.ReadUint()
	decoded := Message{
		QoS: body[2], Retain: flags&flagRetain != 0, Sequence: sequence, ReceiveCount: uint32(receiveCount),
		Channel: string(r.ReadField()), Topic: string(r.ReadField()), Sender: string(r.ReadField()), Properties: r.ReadField(),
	}
	if flags&flagExpires != 0 {
		decoded.Expires = r.ReadTime()
	}
	if flags&flagTime != 0 {
		decoded.Time = r.ReadTime()
	}
	if flags&flagNative != 0 {
		decoded.Native = &Native{ID: string(r.ReadField()), Metadata: string(r.ReadField()), Tags: r.ReadMap()}
	}
	decoded.Payload = r.ReadField()
	if r.Failed || len(r.Remaining) > 0 || receiveCount > math.MaxUint32 {
		return errMalformedEncoding
	}
	if err := validateMessage(&decoded); err != nil {
		return err
	}
	*m = decoded.Clone()
	return nil
}

// validateMessage checks the fields of m that a gateway copies into MQTT packets.
func validateMessage(m *Message) error {
	var scratch props.Block
	switch canonical, err := m.Properties.Canonical(&scratch); {
	case err != nil:
		return fmt.Errorf("backend: Message.Properties is invalid: %w", err)
	case !bytes.Equal(canonical, m.Properties):
		return errors.New("backend: Message.Properties is not in canonical form")
	case m.QoS > 2:
		return fmt.Errorf("backend: Message.QoS is %d, expected 0, 1 or 2", m.QoS)
	case !props.Legal(m.Topic) || strings.ContainsAny(m.Topic, "+#"):
		return fmt.Errorf("backend: Message.Topic %.100q is not an MQTT topic name", m.Topic)
	case m.Native != nil && (m.Topic != "" || len(m.Properties) > 0):
		return errors.New("backend: Message.Topic and Message.Properties must be empty if Message.Native is set")
	}
	return nil
}
