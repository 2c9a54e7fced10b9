package packet

import (
	"encoding/binary"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// The flags in the fixed header of a PUBLISH.
const (
	publishRetain = 0x01
	publishQoS    = 0x06
	publishDup    = 0x08
)

var (
	errNoTopic        = newProtocolError("a PUBLISH needs a topic or a Topic Alias")
	errSubscriptionID = newProtocolError("a client's PUBLISH must not have a Subscription Identifier")
)

// DecodePublish decodes a client's PUBLISH into p, which then borrows frame.Body. It may
// rearrange the properties in frame.Body, so a frame can be decoded only once. p.Topic is
// empty only if alias is not 0. A Message Expiry Interval of 0 is treated as absent.
func DecodePublish(version Version, frame Frame, p *shim.Publication) (alias uint16, err error) {
	return decodePublish(version, frame.Flags, frame.Body, p, false)
}

// DecodeDelivery is like DecodePublish, for a server's PUBLISH. It accepts and discards Subscription Identifiers.
func DecodeDelivery(version Version, frame Frame, p *shim.Publication) (alias uint16, err error) {
	return decodePublish(version, frame.Flags, frame.Body, p, true)
}

// decodePublish uses a reader only for properties, because it would double the time for a message without any.
func decodePublish(version Version, flags byte, body []byte, p *shim.Publication, fromServer bool) (alias uint16, err error) {
	if len(body) < 2 {
		return 0, errTruncated
	}
	topicEnd := 2 + int(binary.BigEndian.Uint16(body))
	if len(body) < topicEnd {
		return 0, errTruncated
	}
	p.Topic, body = body[2:topicEnd:topicEnd], body[topicEnd:]
	p.QoS, p.Retain = flags&publishQoS>>1, flags&publishRetain != 0
	p.ID, p.Properties, p.Expiry = 0, nil, 0
	if p.QoS > 0 {
		if len(body) < 2 {
			return 0, errTruncated
		}
		p.ID, body = binary.BigEndian.Uint16(body), body[2:]
		if p.ID == 0 {
			return 0, errZeroPacketID // [MQTT-2.2.1-3]
		}
	}
	switch {
	case version != V5:
	case len(body) > 0 && body[0] == 0: // no properties
		body = body[1:]
	default:
		r := reader{unread: body}
		hop := r.readMessageProperties(allowedInPublish, p)
		if hop.seen.contains(idSubscriptionID) && !fromServer {
			r.setError(errSubscriptionID) // [MQTT-3.3.4-6]
		}
		if r.err != nil {
			return 0, r.err
		}
		body = r.unread
		alias = hop.alias
	}
	if topicEnd == 2 && alias == 0 {
		return 0, errNoTopic // section 3.3.2.1
	}
	p.Payload = body
	return alias, nil
}

// PublishHeader appends a PUBLISH without its payload. If the whole packet would be
// too large for the peer or for MQTT, it appends nothing and ok is false.
func (e Encoder) PublishHeader(dst []byte, d *shim.Delivery) (extended []byte, ok bool) {
	firstByte := byte(TypePublish)<<4 | d.QoS<<1 | flagIf(d.Retain, publishRetain)
	bodyLength := 2 + len(d.Topic) + len(d.Payload)
	if d.QoS > 0 {
		firstByte |= flagIf(d.Dup, publishDup)
		bodyLength += 2
	}
	propertyLength := len(d.Properties)
	if e.Version == V5 {
		if d.Expiry > 0 {
			propertyLength += 5
		}
		if d.SubscriptionID > 0 {
			propertyLength += 1 + varintSize(int(d.SubscriptionID))
		}
		bodyLength += varintSize(propertyLength) + propertyLength
	}
	if !e.fitsSizeLimit(bodyLength) || len(d.Topic) > maxStringLength {
		return dst, false
	}

	dst = appendPrefixed(appendVarint(append(dst, firstByte), bodyLength), d.Topic)
	if d.QoS > 0 {
		dst = binary.BigEndian.AppendUint16(dst, d.ID)
	}
	if e.Version != V5 {
		return dst, true
	}
	dst = appendVarint(dst, propertyLength)
	if propertyLength == 0 {
		return dst, true
	}
	if d.Expiry > 0 {
		dst = appendUint32Property(dst, idMessageExpiry, toSeconds(d.Expiry))
	}
	if d.SubscriptionID > 0 {
		dst = appendVarint(append(dst, idSubscriptionID), int(d.SubscriptionID))
	}
	return append(dst, d.Properties...), true
}

// DecodeAck decodes a PUBACK, PUBREC, PUBREL or PUBCOMP. The result's Err is a failing reason.Code, or nil.
func DecodeAck(version Version, frame Frame) (shim.Ack, error) {
	if len(frame.Body) == 2 { // the fast path, for success without properties
		if id := binary.BigEndian.Uint16(frame.Body); id != 0 {
			return shim.Ack{Packet: reason.Packet(frame.Type), ID: id}, nil
		}
	}
	r := reader{unread: frame.Body}
	ack := shim.Ack{Packet: reason.Packet(frame.Type), ID: r.readPacketID()}
	if version == V5 && r.hasMore() {
		if code := r.readReasonCode(frame.Type); code.Failed() {
			ack.Err = code
		}
		if r.hasMore() {
			r.skipProperties(version, allowedInAck)
		}
	}
	return ack, r.checkEnd()
}

// Ack appends a PUBACK, PUBREC, PUBREL or PUBCOMP. It appends nothing for an error
// that an MQTT 3.1.1 peer would interpret as success.
func (e Encoder) Ack(dst []byte, ack shim.Ack) []byte {
	t, idHigh, idLow := Type(ack.Packet), byte(ack.ID>>8), byte(ack.ID)
	if ack.Err != nil {
		code, ok := e.encodeReasonCode(t, ack.Err)
		if !ok {
			return dst
		}
		if code != 0 {
			return e.appendWithReason(dst, t, []byte{idHigh, idLow, code}, ack.Err, nil)
		}
	}
	return append(dst, t.firstByte(), 2, idHigh, idLow)
}
