package delivery

import (
	"maps"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/props"
)

// MessageRef refers to a message that is being delivered. The message is borrowed from
// the bus until a subscriber must buffer it. All subscribers then share one copy.
type MessageRef struct {
	*backend.Message
	// shared is nil while the message is borrowed.
	shared *SharedMessage
}

// SharedMessage is an immutable copy of a message.
type SharedMessage struct {
	backend.Message
	// Bytes counts against Limits.TotalBytes while refCount is above zero.
	Bytes    int
	refCount atomic.Int32
}

// NewOwnedRef returns a reference to m, which must not borrow any bytes.
func NewOwnedRef(m backend.Message) MessageRef {
	shared := &SharedMessage{Message: m, Bytes: m.Size()}
	return MessageRef{Message: &shared.Message, shared: shared}
}

func (ref *MessageRef) ensureOwned() {
	if ref.shared == nil {
		*ref = NewOwnedRef(ref.Clone())
	}
}

// BorrowMessages returns references to the messages of one bus handler call, which has
// subscriberCount subscribers. They are valid until ReturnMessages.
func (call *CallState) BorrowMessages(messages []backend.Message, subscriberCount int) []MessageRef {
	b := &call.builder
	b.multipleSubscribers = subscriberCount > 1
	for i := range messages {
		b.borrowed = append(b.borrowed, MessageRef{Message: call.ConvertNative(&messages[i])})
	}
	return b.borrowed
}

// ReturnMessages ends BorrowMessages.
func (call *CallState) ReturnMessages() {
	b := &call.builder
	clear(b.borrowed)
	b.borrowed = b.borrowed[:0]
	b.multipleSubscribers = false
	b.cacheKey = deliveryCacheKey{}
}

// ConvertNative returns m, or for a native client's message a copy in the form of an MQTT message.
// The copy can be recognized by its empty Topic.
func (call *CallState) ConvertNative(m *backend.Message) *backend.Message {
	if m.Native == nil {
		return m
	}
	converted := *m
	converted.Native, converted.QoS = nil, 1
	properties, omittedCount := AppendTags(nil, m.Native.Tags, m.Native.Metadata)
	converted.Properties = properties
	call.AddCount(metrics.OpDeliverTag, metrics.StatusDropped, omittedCount)
	return &converted
}

// AppendTags appends a native client's tags and metadata to block as user properties.
// It omits, and counts, those that would make some MQTT clients disconnect.
func AppendTags(block props.Block, tags map[string]string, metadata string) (_ props.Block, omittedCount int) {
	if metadata != "" {
		merged := make(map[string]string, len(tags)+1)
		maps.Copy(merged, tags)
		merged[props.KeyMetadata] = metadata
		tags = merged
	}
	omittedCount = len(tags)
	for _, property := range props.FromTags(tags) {
		if props.Portable(property.Key) && props.Portable(property.Value) {
			block = block.AppendUser(property.Key, property.Value)
			omittedCount--
		}
	}
	return block, omittedCount
}
