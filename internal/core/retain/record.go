package retain

import (
	"bytes"
	"errors"
	"time"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	recordMagic   = "MKR"
	formatVersion = 1
)

var (
	errMalformedRecord = errors.New("not a retained-message record")
	errUnknownVersion  = reason.New(reason.ImplementationSpecific, "a newer gateway keeps this bus's retained messages; upgrade this one")
)

type recordKind uint8

const (
	// recordBarrier changes nothing. When its writer reads it back, it has read all earlier records.
	recordBarrier recordKind = iota
	// recordSet replaces a channel's retained message, or clears it if the payload is empty.
	recordSet
	// recordRenew repeats the message of origin. It applies unless the channel has a later origin.
	recordRenew
	// recordRevoke clears a channel's retained message if it has this origin.
	recordRevoke
)

// record is the payload of one message on backend.RetainChannel. docs/formats.md gives the format.
type record struct {
	kind recordKind
	// writerID identifies the gateway, and serial numbers that gateway's records, so that it can recognize them.
	writerID, serial uint64
	// minRequiredSequence is a sequence from which a reader finds every retained message. Zero means the first.
	minRequiredSequence uint64
	// origin is the sequence of the recordSet that a recordRenew or recordRevoke refers to.
	origin  uint64
	message backend.Message
}

func newRevokeRecord(channel string, origin uint64) record {
	return record{kind: recordRevoke, origin: origin, message: backend.Message{Channel: channel}}
}

func (r *record) appendTo(dst []byte) []byte {
	m := &r.message
	var expires uint64
	if !m.Expires.IsZero() {
		expires = uint64(m.Expires.UnixMilli())
	}
	dst = append(append(dst, recordMagic...), formatVersion, byte(r.kind), m.QoS)
	dst = varcodec.AppendUints(dst, r.writerID, r.serial, r.minRequiredSequence, r.origin, expires)
	for _, field := range [...]string{m.Channel, m.Topic, m.Sender} {
		dst = varcodec.AppendField(dst, field)
	}
	return append(varcodec.AppendField(dst, m.Properties), m.Payload...)
}

// parseRecord validates every field, because a native client may be able to write to the
// channel. The message's payload is borrowed from data.
func parseRecord(data []byte) (r record, err error) {
	data, hasMagic := bytes.CutPrefix(data, []byte(recordMagic))
	if hasMagic && len(data) > 0 && data[0] != formatVersion {
		return r, errUnknownVersion
	}
	if !hasMagic || len(data) < 3 || data[1] > byte(recordRevoke) || data[2] > 2 {
		return r, errMalformedRecord
	}
	m, reader := &r.message, varcodec.Reader{Remaining: data[3:]}
	r.kind, m.QoS = recordKind(data[1]), data[2]
	r.writerID, r.serial, r.minRequiredSequence, r.origin = reader.ReadUint(), reader.ReadUint(), reader.ReadUint(), reader.ReadUint()
	if expires := reader.ReadUint(); expires != 0 {
		m.Expires = time.UnixMilli(int64(expires))
	}
	m.Channel, m.Topic, m.Sender = string(reader.ReadField()), string(reader.ReadField()), string(reader.ReadField())
	m.Properties, err = props.Block(reader.ReadField()).Canonical(new(props.Block))
	m.Payload = reader.Remaining
	if reader.Failed || err != nil || r.kind != recordBarrier && topic.CheckChannel(topic.Events, m.Channel) != nil {
		return record{}, errMalformedRecord
	}
	return r, nil
}
