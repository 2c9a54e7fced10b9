package storage

import (
	"encoding/binary"
	"time"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// A record is an encoded message without its channel, sequence and time, which its
// chunk has. It starts with a 4-byte length, a byte of these flags, and the QoS.
const (
	flagRetain = 1 << iota
	flagExpires
	flagNative
	knownFlags = flagRetain | flagExpires | flagNative
)

func appendRecord(dst []byte, m *backend.Message) []byte {
	start := len(dst)
	dst = append(dst, 0, 0, 0, 0, 0, m.QoS)
	dst = varcodec.AppendField(dst, m.Topic)
	dst = varcodec.AppendField(dst, m.Sender)
	dst = varcodec.AppendField(dst, m.Properties)
	var flags byte
	if m.Retain {
		flags |= flagRetain
	}
	if !m.Expires.IsZero() {
		flags |= flagExpires
		dst = varcodec.AppendTime(dst, m.Expires)
	}
	if native := m.Native; native != nil {
		flags |= flagNative
		dst = varcodec.AppendField(varcodec.AppendField(dst, native.ID), native.Metadata)
		dst = varcodec.AppendMap(dst, native.Tags)
	}
	dst = append(dst, m.Payload...)
	binary.BigEndian.PutUint32(dst[start:], uint32(len(dst)-start-4))
	dst[start+4] = flags
	return dst
}

// cutRecord returns the first of records without its length prefix, and the records after it.
func cutRecord(records []byte) (record, remaining []byte, ok bool) {
	if len(records) < 4 {
		return nil, nil, false
	}
	end := 4 + uint64(binary.BigEndian.Uint32(records))
	if end > uint64(len(records)) {
		return nil, nil, false
	}
	return records[4:end:end], records[end:], true
}

// parseRecord decodes record into m, whose Payload and Properties then alias record.
// It keeps an unchanged Topic or Sender, so that consecutive similar messages do not allocate.
func parseRecord(record []byte, m *backend.Message) (ok bool) {
	if len(record) < 2 || record[0]&^knownFlags != 0 {
		return false
	}
	flags := record[0]
	m.QoS = record[1]
	m.Retain = flags&flagRetain != 0
	r := varcodec.Reader{Remaining: record[2:]}
	if topic := r.ReadField(); string(topic) != m.Topic {
		m.Topic = string(topic)
	}
	if sender := r.ReadField(); string(sender) != m.Sender {
		m.Sender = string(sender)
	}
	m.Properties = r.ReadField()
	m.Expires = time.Time{}
	if flags&flagExpires != 0 {
		m.Expires = r.ReadTime()
	}
	m.Native = nil
	if flags&flagNative != 0 {
		m.Native = &backend.Native{ID: string(r.ReadField()), Metadata: string(r.ReadField()), Tags: r.ReadMap()}
	}
	m.Payload = r.ReadRemaining()
	return !r.Failed
}
