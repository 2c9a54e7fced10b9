package props

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Block is the properties of a message in MQTT 5 wire format, without the length
// prefix: Payload Format Indicator, Content Type, Response Topic, Correlation Data
// and User Properties. An empty Block has no properties.
type Block []byte

// Properties is a decoded Block.
type Properties struct {
	UTF8Payload     bool // the Payload Format Indicator
	ContentType     string
	ResponseTopic   string
	CorrelationData []byte
	User            []UserProperty
}

// The property identifiers of MQTT 5.0, section 2.2.2.2.
const (
	idPayloadFormat   = 0x01
	idContentType     = 0x03
	idResponseTopic   = 0x08
	idCorrelationData = 0x09
	idUser            = 0x26
)

// wildcards are not allowed in a Response Topic [MQTT-3.3.2-14].
const wildcards = "+#"

var (
	errMalformed = reason.New(reason.ImplementationSpecific,
		"a property is malformed or repeated; strings are UTF-8 without U+0000, of at most 65535 bytes")
	errResponseTopic = reason.New(reason.ImplementationSpecific, "a Response Topic must not be empty or contain + or #")
)

// Block encodes p, keeping the order of p.User. It returns an error for a value that MQTT does not allow.
func (p Properties) Block() (Block, error) {
	if !Legal(p.ContentType) || !Legal(p.ResponseTopic) || len(p.CorrelationData) > maxFieldLength {
		return nil, errMalformed
	}
	if strings.ContainsAny(p.ResponseTopic, wildcards) {
		return nil, errResponseTopic
	}
	b := p.allocateBlock()
	if p.UTF8Payload {
		b = append(b, idPayloadFormat, 1)
	}
	if p.ContentType != "" {
		b = appendField(append(b, idContentType), p.ContentType)
	}
	if p.ResponseTopic != "" {
		b = appendField(append(b, idResponseTopic), p.ResponseTopic)
	}
	if p.CorrelationData != nil {
		b = appendField(append(b, idCorrelationData), p.CorrelationData)
	}
	for _, user := range p.User {
		if !Legal(user.Key) || !Legal(user.Value) {
			return nil, errMalformed
		}
		b = b.AppendUser(user.Key, user.Value)
	}
	return b, nil
}

// allocateBlock returns an empty Block with capacity for p, or nil if p has no strings or data.
func (p *Properties) allocateBlock() Block {
	const userOverhead, otherOverhead = 5, 2 + 3*3 // identifiers, length prefixes and the payload format
	size := len(p.ContentType) + len(p.ResponseTopic) + len(p.CorrelationData)
	for _, user := range p.User {
		size += userOverhead + len(user.Key) + len(user.Value)
	}
	if size == 0 {
		return nil
	}
	return make(Block, 0, size+otherOverhead)
}

// AppendUser appends a user property, whose key and value must be Legal.
func (b Block) AppendUser(key, value string) Block {
	return appendField(appendField(append(b, idUser), key), value)
}

// appendField appends value with a two-byte length prefix.
func appendField[T string | []byte](b Block, value T) Block {
	return append(binary.BigEndian.AppendUint16(b, uint16(len(value))), value...)
}

// User returns the value of the user property key, without decoding the rest of b. If key occurs
// more than once, the last value wins. ok is false if key is absent or b is malformed.
func (b Block) User(key string) (value string, ok bool) {
	var lastValue []byte
	for len(b) > 0 {
		property, valid := b.readProperty()
		if !valid {
			return "", false
		}
		if property.id == idUser && string(property.key) == key {
			lastValue, ok = property.value, true
		}
		b = b[property.size:]
	}
	return string(lastValue), ok
}

// Decode returns the properties in b. The result shares no memory with b.
func (b Block) Decode() (Properties, error) {
	var p Properties
	for len(b) > 0 {
		property, ok := b.readProperty()
		if !ok {
			return Properties{}, errMalformed
		}
		switch property.id {
		case idPayloadFormat:
			p.UTF8Payload = property.value[0] == 1
		case idContentType:
			p.ContentType = string(property.value)
		case idResponseTopic:
			p.ResponseTopic = string(property.value)
		case idCorrelationData:
			p.CorrelationData = bytes.Clone(property.value)
		case idUser:
			p.User = append(p.User, UserProperty{Key: string(property.key), Value: string(property.value)})
		}
		b = b[property.size:]
	}
	return p, nil
}

// Canonical checks b against MQTT's rules, MaxCount and MaxBytes, and returns it as
// it is after conversion to KubeMQ tags and back: sorted by identifier, with user
// properties sorted by key and only the last value of each key. It returns b itself
// if b is already canonical. Otherwise it appends the result to *scratch, which may be nil.
func (b Block) Canonical(scratch *Block) (Block, error) {
	var (
		spanArray            [MaxCount + 4]span // each of the other four properties occurs at most once
		spans                = spanArray[:0]
		userCount, userBytes int
		seenIDs              uint16
		previous             rawProperty
		sorted               = true
	)
	for offset := 0; offset < len(b); offset += previous.size {
		property, ok := b[offset:].readProperty()
		switch {
		case !ok || seenIDs>>property.id&1 != 0:
			return nil, errMalformed
		case property.id == idResponseTopic && (len(property.value) == 0 || bytes.ContainsAny(property.value, wildcards)):
			return nil, errResponseTopic
		case property.id == idUser:
			userCount++
			userBytes += len(property.key) + len(property.value)
			if err := checkLimits(userCount, userBytes); err != nil {
				return nil, err
			}
		default:
			seenIDs |= 1 << property.id
		}
		sorted = sorted && (property.id > previous.id || property.id == previous.id && bytes.Compare(property.key, previous.key) > 0)
		spans = append(spans, span{offset: int32(offset), size: int32(property.size), keySize: int32(len(property.key))})
		previous = property
	}
	if sorted {
		return b, nil
	}
	return b.appendSorted(spans, scratch), nil
}

// span is the position of one property in a Block.
type span struct{ offset, size, keySize int32 }

// appendSorted appends the properties at spans to *scratch in canonical order, and returns the appended part.
func (b Block) appendSorted(spans []span, scratch *Block) Block {
	const keyOffset = 3 // after the identifier and the length prefix
	compare := func(x, y span) int {
		if b[x.offset] != b[y.offset] || b[x.offset] != idUser {
			return int(b[x.offset]) - int(b[y.offset])
		}
		return bytes.Compare(b[x.offset+keyOffset:][:x.keySize], b[y.offset+keyOffset:][:y.keySize])
	}
	slices.SortStableFunc(spans, compare)
	start := len(*scratch)
	for i, s := range spans {
		if i+1 == len(spans) || compare(s, spans[i+1]) != 0 {
			*scratch = append(*scratch, b[s.offset:][:s.size]...)
		}
	}
	return slices.Clip((*scratch)[start:])
}

// rawProperty is one property of a Block, whose memory it shares. Only a user property has a key.
type rawProperty struct {
	id         byte
	key, value []byte
	size       int // the encoded length
}

// readProperty reads the first property of b, which must not be empty. ok is false if it is malformed.
func (b Block) readProperty() (property rawProperty, ok bool) {
	property.id = b[0]
	rest := []byte(b[1:])
	switch property.id {
	case idPayloadFormat:
		ok = len(rest) > 0 && rest[0] <= 1
		if ok {
			property.value, rest = rest[:1], rest[1:]
		}
	case idCorrelationData:
		property.value, rest, ok = cutField(rest)
	case idContentType, idResponseTopic:
		property.value, rest, ok = cutString(rest)
	case idUser:
		property.key, rest, ok = cutString(rest)
		if ok {
			property.value, rest, ok = cutString(rest)
		}
	}
	property.size = len(b) - len(rest)
	return property, ok
}

// cutField splits b after a value with a two-byte length prefix.
func cutField(b []byte) (value, rest []byte, ok bool) {
	if len(b) >= 2 {
		if end := 2 + int(binary.BigEndian.Uint16(b)); end <= len(b) {
			return b[2:end], b[end:], true
		}
	}
	return nil, nil, false
}

// cutString is cutField for a value that must be Legal.
func cutString(b []byte) (value, rest []byte, ok bool) {
	value, rest, ok = cutField(b)
	return value, rest, ok && bytes.IndexByte(value, 0) < 0 && utf8.Valid(value)
}
