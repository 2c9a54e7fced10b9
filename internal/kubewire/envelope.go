package kubewire

import (
	"crypto/rand"
	"encoding/binary"
	"math"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
)

// The envelope carries the MQTT fields of a message in its KubeMQ id. It consists of
// the version, a unique part, and a URL query whose keys have a fixed order:
//
//	mqtt/1/K3JQ6ZP2XW4A-1f?q=1&r=1&t=events/a/b&s=sensor-7&x=1800000000000000000&f=1&c=text/plain&p=a/reply&d=%01%02
const (
	versionPrefix = "mqtt/1/"
	// emptyPayloadMetadata is the Metadata of a message without a payload, because KubeMQ refuses one that has neither.
	emptyPayloadMetadata = versionPrefix + "empty"
)

// Property identifiers of MQTT 5.0, section 2.2.2.2.
const (
	payloadFormatID = 0x01
	userPropertyID  = 0x26
)

// lengthPrefixedProperties lists Content Type, Response Topic and Correlation Data, in canonical order, with their query keys.
var lengthPrefixedProperties = [...]struct{ id, key byte }{{id: 0x03, key: 'c'}, {id: 0x08, key: 'p'}, {id: 0x09, key: 'd'}}

var (
	processPrefix = rand.Text()[:12] + "-"
	idCounter     atomic.Uint64
)

func appendUniqueID(id []byte) []byte {
	return strconv.AppendUint(append(id, processPrefix...), idCounter.Add(1), 36)
}

// EnsureID returns id or, if it is empty, a new id that is unique but predictable.
func EnsureID(id string) string {
	if id != "" {
		return id
	}
	return string(appendUniqueID(make([]byte, 0, 32)))
}

// encodeMessage returns the KubeMQ id, metadata and tags of m. If isDelivery is set, the id of a
// stored message depends only on the message; any other id is unique to the call.
func encodeMessage(m *backend.Message, isDelivery bool) (wire backend.Native) {
	if m.Native != nil {
		return *m.Native
	}
	var buffer [256]byte
	id := append(buffer[:0], versionPrefix...)
	if isDelivery && m.Sequence != 0 {
		id = append(strconv.AppendInt(id, ToUnixNanos(m.Time), 36), '-')
		id = strconv.AppendUint(id, m.Sequence, 36)
	} else {
		id = appendUniqueID(id)
	}
	id = append(id, '?', 'q', '=', '0'+min(m.QoS, 2))
	if m.Retain {
		id = append(id, "&r=1"...)
	}
	if m.Topic != "" {
		id = appendField(id, 't', m.Topic)
	}
	if m.Sender != "" {
		id = appendField(id, 's', m.Sender)
	}
	if !m.Expires.IsZero() {
		id = strconv.AppendInt(append(id, "&x="...), ToUnixNanos(m.Expires), 10)
	}
	if len(m.Properties) > 0 {
		id, wire.Tags = appendProperties(id, string(m.Properties))
	}
	if len(m.Payload) == 0 {
		wire.Metadata = emptyPayloadMetadata
	}
	wire.ID = string(id)
	return wire
}

// appendProperties returns the user properties of a canonical block as tags, and appends the others to id.
func appendProperties(id []byte, block string) (_ []byte, tags map[string]string) {
	if len(block) > 1 && block[0] == payloadFormatID {
		id = append(id, '&', 'f', '=', '0'+block[1]&1)
		block = block[2:]
	}
	var key, value string
	for _, property := range lengthPrefixedProperties {
		if block != "" && block[0] == property.id {
			value, block = cutLengthPrefixed(block[1:])
			id = appendField(id, property.key, value)
		}
	}
	for block != "" && block[0] == userPropertyID {
		key, block = cutLengthPrefixed(block[1:])
		value, block = cutLengthPrefixed(block)
		if tags == nil {
			tags = map[string]string{}
		}
		tags[key] = value
	}
	return id, tags
}

func cutLengthPrefixed(s string) (value, rest string) {
	if len(s) < 2 {
		return "", ""
	}
	end := min(2+int(s[0])<<8+int(s[1]), len(s))
	return s[2:end], s[end:]
}

// isUnescaped is true for the bytes that are not percent-encoded in a field's value.
var isUnescaped = func() (table [256]bool) {
	for c := byte('!'); c <= '~'; c++ {
		table[c] = !strings.Contains(`"#%&'+;<=>\`, string(c))
	}
	return table
}()

func appendField(id []byte, key byte, value string) []byte {
	const hexDigits = "0123456789ABCDEF"
	id = append(id, '&', key, '=')
	start := 0
	for i := range len(value) {
		if c := value[i]; !isUnescaped[c] {
			id = append(append(id, value[start:i]...), '%', hexDigits[c>>4], hexDigits[c&15])
			start = i + 1
		}
	}
	return append(id, value[start:]...)
}

// decodeMessage returns an MQTT message if wire is a valid envelope, and otherwise a native message.
func decodeMessage(channel, clientID string, body []byte, wire backend.Native) backend.Message {
	m := backend.Message{Channel: channel, Payload: body}
	if parseEnvelope(&m, &wire) {
		return m
	}
	// With &wire, an MQTT message would cause an allocation too.
	return backend.Message{Channel: channel, Payload: body, Sender: clientID, Native: new(wire)}
}

// parseEnvelope sets the MQTT fields of m, and reports whether wire is a valid envelope with no other content.
func parseEnvelope(m *backend.Message, wire *backend.Native) bool {
	rest, ok := strings.CutPrefix(wire.ID, versionPrefix)
	if !ok || len(wire.Tags) > props.MaxCount || wire.Metadata != "" && (wire.Metadata != emptyPayloadMetadata || len(m.Payload) > 0) {
		return false
	}
	_, rest, _ = strings.Cut(rest, "?q=")
	if rest == "" || rest[0] < '0' || rest[0] > '2' {
		return false
	}
	m.QoS = rest[0] - '0'
	var p queryParser
	p.rest, m.Retain = strings.CutPrefix(rest[1:], "&r=1")
	m.Topic, _ = p.readField('t')
	m.Sender, _ = p.readField('s')
	if expires, ok := p.readField('x'); ok {
		nanos, err := strconv.ParseInt(expires, 10, 64)
		p.require(err == nil && nanos > 0)
		m.Expires = fromUnixNanos(nanos)
	}
	if p.rest != "" || len(wire.Tags) > 0 {
		m.Properties = p.readProperties(wire.Tags)
	}
	return !p.invalid && p.rest == "" && props.Legal(m.Topic) && strings.IndexByte(m.Topic, '+') < 0 && strings.IndexByte(m.Topic, '#') < 0
}

// queryParser reads the fields of an envelope in their fixed order.
type queryParser struct {
	rest    string
	invalid bool
}

func (p *queryParser) require(condition bool) { p.invalid = p.invalid || !condition }

// readField consumes the next field if its key is key.
func (p *queryParser) readField(key byte) (value string, ok bool) {
	if len(p.rest) < 3 || p.rest[0] != '&' || p.rest[1] != key || p.rest[2] != '=' {
		return "", false
	}
	value, _, _ = strings.Cut(p.rest[3:], "&")
	p.rest = p.rest[3+len(value):]
	if strings.IndexByte(value, '%') < 0 {
		return value, true
	}
	value, err := url.PathUnescape(value)
	p.require(err == nil)
	return value, true
}

// readProperties builds a canonical block from the remaining fields and tags.
func (p *queryParser) readProperties(tags map[string]string) props.Block {
	userProperties := props.FromTags(tags)
	size := len(p.rest)
	for _, property := range userProperties {
		size += 5 + len(property.Key) + len(property.Value) // an identifier and two lengths take 5 bytes
	}
	block := make(props.Block, 0, size)
	if format, ok := p.readField('f'); ok {
		if format != "0" && format != "1" {
			p.invalid = true
			return nil
		}
		block = append(block, payloadFormatID, format[0]-'0')
	}
	for _, property := range lengthPrefixedProperties {
		if value, ok := p.readField(property.key); ok {
			p.require(len(value) <= math.MaxUint16)
			block = append(binary.BigEndian.AppendUint16(append(block, property.id), uint16(len(value))), value...)
		}
	}
	for _, property := range userProperties {
		block = block.AppendUser(property.Key, property.Value)
	}
	block, err := block.Canonical(new(props.Block))
	p.require(err == nil && len(userProperties) == len(tags))
	return block
}
