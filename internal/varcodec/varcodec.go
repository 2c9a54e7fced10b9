// Package varcodec encodes the unsigned varints and length-prefixed fields of the stored formats.
package varcodec

import (
	"encoding/binary"
	"slices"
	"time"
)

// AppendField appends the length of field as a varint, and then field.
func AppendField[T ~string | ~[]byte](dst []byte, field T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(field))), field...)
}

// AppendUints appends each value as a varint.
func AppendUints(dst []byte, values ...uint64) []byte {
	for _, value := range values {
		dst = binary.AppendUvarint(dst, value)
	}
	return dst
}

// AppendTime appends the Unix seconds of t, in two's complement, and its nanoseconds as varints.
func AppendTime(dst []byte, t time.Time) []byte {
	return AppendUints(dst, uint64(t.Unix()), uint64(t.Nanosecond()))
}

// AppendMap appends the length of pairs as a varint, and then each key and value as a field, sorted by key.
func AppendMap(dst []byte, pairs map[string]string) []byte {
	keys := make([]string, 0, 32) // on the stack, unless pairs has more keys
	for key := range pairs {
		keys = append(keys, key)
	}
	slices.Sort(keys)
	dst = AppendUints(dst, uint64(len(keys)))
	for _, key := range keys {
		dst = AppendField(AppendField(dst, key), pairs[key])
	}
	return dst
}

// Reader decodes what the Append functions wrote. A read of malformed or
// truncated data returns a zero value and sets Failed.
type Reader struct {
	// Remaining is the data that has not been read.
	Remaining []byte
	Failed    bool
}

// ReadUint reads a varint.
func (r *Reader) ReadUint() uint64 {
	value, size := binary.Uvarint(r.Remaining)
	if size <= 0 {
		r.Failed = true
		return 0
	}
	r.Remaining = r.Remaining[size:]
	return value
}

// ReadField reads a length-prefixed field. The result aliases the input, and is nil if it is empty.
func (r *Reader) ReadField() []byte { return r.readBytes(r.ReadUint()) }

// ReadTime reads what AppendTime wrote.
func (r *Reader) ReadTime() time.Time {
	seconds, nanoseconds := r.ReadUint(), r.ReadUint()
	if nanoseconds >= uint64(time.Second) {
		r.Failed = true
	}
	if r.Failed {
		return time.Time{}
	}
	return time.Unix(int64(seconds), int64(nanoseconds))
}

// ReadMap reads what AppendMap wrote, with the keys in any order. A repeated key is
// malformed. The result is nil if it is empty, and shares no memory with the input.
func (r *Reader) ReadMap() (pairs map[string]string) {
	for pairCount := r.ReadUint(); pairCount > 0; pairCount-- {
		key, value := string(r.ReadField()), string(r.ReadField())
		if _, isRepeated := pairs[key]; isRepeated || r.Failed {
			r.Failed = true
			return nil
		}
		if pairs == nil {
			pairs = map[string]string{}
		}
		pairs[key] = value
	}
	return pairs
}

// ReadRemaining reads all remaining bytes, with the same result as ReadField.
func (r *Reader) ReadRemaining() []byte { return r.readBytes(uint64(len(r.Remaining))) }

func (r *Reader) readBytes(size uint64) (field []byte) {
	if size > uint64(len(r.Remaining)) {
		r.Failed = true
	} else if size > 0 {
		field, r.Remaining = r.Remaining[:size:size], r.Remaining[size:]
	}
	return field
}
