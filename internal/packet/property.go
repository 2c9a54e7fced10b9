package packet

import (
	"fmt"
	"math"
	"time"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// The property identifiers of section 2.2.2.2.
const (
	idPayloadFormat            = 0x01
	idMessageExpiry            = 0x02
	idContentType              = 0x03
	idResponseTopic            = 0x08
	idCorrelationData          = 0x09
	idSubscriptionID           = 0x0B
	idSessionExpiry            = 0x11
	idAssignedClientID         = 0x12
	idServerKeepAlive          = 0x13
	idAuthMethod               = 0x15
	idAuthData                 = 0x16
	idRequestProblemInfo       = 0x17
	idWillDelay                = 0x18
	idRequestResponseInfo      = 0x19
	idResponseInfo             = 0x1A
	idServerReference          = 0x1C
	idReasonString             = 0x1F
	idReceiveMaximum           = 0x21
	idTopicAliasMaximum        = 0x22
	idTopicAlias               = 0x23
	idMaximumQoS               = 0x24
	idRetainAvailable          = 0x25
	idUser                     = 0x26
	idMaximumPacketSize        = 0x27
	idWildcardsAvailable       = 0x28
	idSubscriptionIDsAvailable = 0x29
	idSharedAvailable          = 0x2A
)

// propertySet is a bit set of property identifiers.
type propertySet uint64

func (s propertySet) contains(id byte) bool { return s>>id&1 != 0 }

const (
	// forwardedProperties pass unchanged from a publisher to its subscribers.
	forwardedProperties propertySet = 1<<idPayloadFormat | 1<<idContentType | 1<<idResponseTopic | 1<<idCorrelationData | 1<<idUser
	nonZeroProperties   propertySet = 1<<idSubscriptionID | 1<<idReceiveMaximum | 1<<idMaximumPacketSize
	handshakeProperties propertySet = 1<<idSessionExpiry | 1<<idAuthMethod | 1<<idAuthData | 1<<idReceiveMaximum |
		1<<idTopicAliasMaximum | 1<<idMaximumPacketSize | 1<<idUser

	allowedInPublish                 = forwardedProperties | 1<<idMessageExpiry | 1<<idTopicAlias | 1<<idSubscriptionID
	allowedInWill                    = forwardedProperties | 1<<idMessageExpiry | 1<<idWillDelay
	allowedInUnsubscribe propertySet = 1 << idUser
	allowedInSubscribe               = allowedInUnsubscribe | 1<<idSubscriptionID
	allowedInAck         propertySet = 1<<idReasonString | 1<<idUser
	allowedInDisconnect              = allowedInAck | 1<<idSessionExpiry | 1<<idServerReference
	allowedInConnect                 = handshakeProperties | 1<<idRequestProblemInfo | 1<<idRequestResponseInfo
	allowedInConnack                 = handshakeProperties | allowedInDisconnect | 1<<idAssignedClientID | 1<<idServerKeepAlive |
		1<<idResponseInfo | 1<<idMaximumQoS | 1<<idRetainAvailable | 1<<idWildcardsAvailable | 1<<idSubscriptionIDsAvailable |
		1<<idSharedAvailable
)

var errZeroAlias = reason.New(reason.TopicAliasInvalid, "a Topic Alias must not be 0")

// propertyIterator decodes and validates the properties of a packet, one for each call of next.
type propertyIterator struct {
	reader
	allowed, seen propertySet

	// These fields hold the current property. Only a user property has a key.
	id         byte
	number     uint32
	key, value []byte
}

// readProperties returns an iterator over the properties, of which MQTT 3.1.1 has none.
// After iterating, the caller passes the iterator's err to r.setError.
func (r *reader) readProperties(version Version, allowed propertySet) propertyIterator {
	if version != V5 {
		return propertyIterator{}
	}
	return propertyIterator{unread: r.readBytes(r.readVarint()), allowed: allowed}
}

// skipProperties validates the properties and discards them.
func (r *reader) skipProperties(version Version, allowed propertySet) {
	properties := r.readProperties(version, allowed)
	for properties.next() {
	}
	r.setError(properties.err)
}

// next advances to the next property. It returns false at the end or after an error.
func (it *propertyIterator) next() bool {
	if !it.hasMore() {
		return false
	}
	it.id = it.readByte()
	switch {
	case !it.allowed.contains(it.id):
		it.rejectProperty(reason.MalformedPacket, "is unknown or does not belong in this packet") // section 2.2.2.2
	case it.seen.contains(it.id) && it.id != idUser && (it.id != idSubscriptionID || it.allowed != allowedInPublish):
		it.rejectProperty(reason.ProtocolError, "must not be repeated")
	}
	it.seen |= 1 << it.id
	it.readValue()
	if nonZeroProperties.contains(it.id) && it.number == 0 {
		it.rejectProperty(reason.ProtocolError, "must not be 0")
	}
	return it.err == nil
}

func (it *propertyIterator) readValue() {
	switch it.id {
	case idUser:
		it.key = it.readString()
		it.value = it.readString()
	case idContentType, idResponseTopic, idAssignedClientID, idAuthMethod, idResponseInfo, idServerReference, idReasonString:
		it.value = it.readString()
	case idCorrelationData, idAuthData:
		it.value = it.readBinary()
	case idMessageExpiry, idSessionExpiry, idWillDelay, idMaximumPacketSize:
		it.number = it.readUint32()
	case idServerKeepAlive, idReceiveMaximum, idTopicAliasMaximum, idTopicAlias:
		it.number = uint32(it.readUint16())
	case idSubscriptionID:
		it.number = uint32(it.readVarint())
	default:
		it.number = uint32(it.readByte())
		if it.number > 1 {
			it.rejectProperty(reason.ProtocolError, "must be 0 or 1")
		}
	}
}

func (it *propertyIterator) rejectProperty(code reason.Code, problem string) {
	it.setError(reason.New(code, fmt.Sprintf("property 0x%02X %s", it.id, problem)))
}

func (it *propertyIterator) duration() time.Duration { return time.Duration(it.number) * time.Second }

// toSeconds converts duration to an MQTT interval. It rounds up, because 0 would mean no interval.
func toSeconds(duration time.Duration) uint32 {
	return uint32((min(max(duration, 0), math.MaxUint32*time.Second) + time.Second - 1) / time.Second)
}

// hopProperties are the properties of a message that a shim.Publication has no field for.
type hopProperties struct {
	seen      propertySet
	willDelay time.Duration
	alias     uint16
}

// readMessageProperties reads the properties of a PUBLISH or will into p. It compacts
// the forwardedProperties in place, so that p.Properties needs no allocation.
func (r *reader) readMessageProperties(allowed propertySet, p *shim.Publication) (hop hopProperties) {
	properties := r.readProperties(V5, allowed)
	block, keptBytes := properties.unread, 0
	for start := 0; properties.next(); start = len(block) - len(properties.unread) {
		switch properties.id {
		case idMessageExpiry:
			p.Expiry = properties.duration()
		case idWillDelay:
			hop.willDelay = properties.duration()
		case idTopicAlias:
			hop.alias = uint16(properties.number)
			if hop.alias == 0 {
				properties.setError(errZeroAlias) // [MQTT-3.3.2-8]
			}
		case idSubscriptionID:
		default:
			encoded := block[start : len(block)-len(properties.unread)]
			if keptBytes != start {
				copy(block[keptBytes:], encoded)
			}
			keptBytes += len(encoded)
		}
	}
	r.setError(properties.err)
	if keptBytes > 0 {
		p.Properties = block[:keptBytes:keptBytes]
	}
	hop.seen = properties.seen
	return hop
}

// RequestProperties returns the Response Topic and Correlation Data of a decoded message. Both borrow block.
func RequestProperties(block props.Block) (responseTopic, correlationData []byte) {
	properties := propertyIterator{unread: block, allowed: forwardedProperties}
	for (responseTopic == nil || correlationData == nil) && properties.next() {
		switch properties.id {
		case idResponseTopic:
			responseTopic = properties.value
		case idCorrelationData:
			correlationData = properties.value
		}
	}
	return responseTopic, correlationData
}
