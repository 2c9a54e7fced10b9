package packet

import (
	"slices"
	"strings"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// The bits of the options byte that follows each filter in a SUBSCRIBE.
const (
	optionQoS               = 0x03
	optionNoLocal           = 0x04
	optionRetainAsPublished = 0x08
	optionRetainHandling    = 0x30
	optionReserved          = 0xC0
)

// DecodeSubscribe decodes a SUBSCRIBE. The subscriptions do not borrow body, and share one Properties slice.
func DecodeSubscribe(version Version, body []byte) (packetID uint16, subscriptions []shim.Subscription, err error) {
	r := reader{unread: body}
	packetID = r.readPacketID()
	var s shim.Subscription
	properties := r.readProperties(version, allowedInSubscribe)
	for properties.next() {
		if properties.id == idSubscriptionID {
			s.ID = properties.number
		} else {
			s.Properties = append(s.Properties, props.UserProperty{Key: string(properties.key), Value: string(properties.value)})
		}
	}
	r.setError(properties.err)
	s.Properties = slices.Clip(s.Properties)

	subscriptions = make([]shim.Subscription, 0, r.countFilters(1))
	for r.hasMore() {
		s.Filter = string(r.readBinary())
		options := r.readByte()
		s.QoS, s.RetainHandling = options&optionQoS, options&optionRetainHandling>>4
		s.NoLocal, s.RetainAsPublished = options&optionNoLocal != 0, options&optionRetainAsPublished != 0
		switch {
		case options&optionReserved != 0 || version != V5 && options > optionQoS:
			r.setError(newMalformedError("the reserved bits of a subscription's options must be 0")) // [MQTT-3.8.3-5]
		case s.QoS > 2 || s.RetainHandling > 2:
			r.setError(newProtocolError("a subscription's QoS and Retain Handling must be 0, 1 or 2")) // section 3.8.3.1
		case s.NoLocal && strings.HasPrefix(s.Filter, "$share/"):
			r.setError(newProtocolError("a shared subscription must not set No Local")) // [MQTT-3.8.3-4]
		}
		subscriptions = append(subscriptions, s)
	}
	return packetID, subscriptions, r.err
}

// Subscribe appends a SUBSCRIBE for one or more subscriptions, with the ID and Properties of the first.
func (e Encoder) Subscribe(dst []byte, packetID uint16, subscriptions ...shim.Subscription) []byte {
	var properties props.Block
	if subscriptions[0].ID > 0 {
		properties = appendVarint([]byte{idSubscriptionID}, int(subscriptions[0].ID))
	}
	for _, property := range subscriptions[0].Properties {
		properties = properties.AppendUser(property.Key, property.Value)
	}
	var filters []byte
	for _, s := range subscriptions {
		options := s.QoS
		if e.Version == V5 {
			options |= flagIf(s.NoLocal, optionNoLocal) | flagIf(s.RetainAsPublished, optionRetainAsPublished) | s.RetainHandling<<4
		}
		filters = append(appendPrefixed(filters, s.Filter), options)
	}
	return e.appendPacket(dst, TypeSubscribe, encodePacketID(packetID), properties, filters)
}

// DecodeSuback decodes a SUBACK. The Err of each grant is a failing reason.Code, or nil.
func DecodeSuback(version Version, body []byte) (packetID uint16, grants []shim.Grant, err error) {
	r := reader{unread: body}
	packetID = r.readPacketID()
	r.skipProperties(version, allowedInAck)
	if !r.hasMore() {
		r.setError(newProtocolError("SUBACK needs at least one reason code"))
	}
	grants = make([]shim.Grant, len(r.unread))
	for i := range grants {
		switch code := r.readReasonCode(TypeSuback); {
		case version != V5 && code > reason.Unspecified:
			r.setError(errReturnCode) // 3.1.1 [MQTT-3.9.3-2]
		case code.Failed():
			grants[i].Err = code
		default:
			grants[i].QoS = byte(code)
		}
	}
	return packetID, grants, r.err
}

// Suback appends a SUBACK. Its Reason String is that of the first error in grants.
func (e Encoder) Suback(dst []byte, packetID uint16, grants []shim.Grant) []byte {
	var firstErr error
	codes := make([]byte, len(grants))
	for i, grant := range grants {
		codes[i] = grant.QoS
		if grant.Err != nil {
			codes[i], _ = e.encodeReasonCode(TypeSuback, grant.Err) // both versions have a failure code
		}
		if firstErr == nil {
			firstErr = grant.Err
		}
	}
	return e.appendWithReason(dst, TypeSuback, encodePacketID(packetID), firstErr, codes)
}

// DecodeUnsubscribe decodes an UNSUBSCRIBE. The filters do not borrow body.
func DecodeUnsubscribe(version Version, body []byte) (packetID uint16, filters []string, err error) {
	r := reader{unread: body}
	packetID = r.readPacketID()
	r.skipProperties(version, allowedInUnsubscribe)
	filters = make([]string, r.countFilters(0))
	for i := range filters {
		filters[i] = string(r.readBinary())
	}
	return packetID, filters, r.err
}

// Unsuback appends an UNSUBACK, which in MQTT 5 reports whether each subscription existed.
func (e Encoder) Unsuback(dst []byte, packetID uint16, existed []bool) []byte {
	var codes []byte
	if e.Version == V5 {
		codes = make([]byte, len(existed))
		for i := range codes {
			codes[i] = flagIf(!existed[i], byte(reason.NoSubscriptionExisted))
		}
	}
	return e.appendPacket(dst, TypeUnsuback, encodePacketID(packetID), nil, codes)
}

// countFilters checks that the rest of the body consists of filters, each followed by
// optionBytes bytes. It returns their number without consuming them, or 0 after an error.
func (r *reader) countFilters(optionBytes int) (count int) {
	lookahead := *r
	for lookahead.hasMore() {
		lookahead.readBytes(int(lookahead.readUint16()) + optionBytes)
		count++
	}
	if count == 0 {
		lookahead.setError(newProtocolError("SUBSCRIBE and UNSUBSCRIBE need at least one filter")) // [MQTT-3.8.3-2] [MQTT-3.10.3-2]
	}
	r.setError(lookahead.err)
	if r.err != nil {
		return 0
	}
	return count
}
