package delivery

import (
	"strconv"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// A batch for Outbox.Deliver ends at either of these limits.
	maxBatchDeliveries = 256
	maxBatchBytes      = 64 << 10
	// minStablePayload is the size from which subscribers share one copy of a payload up to the socket write.
	minStablePayload = 64 << 10
)

// deliveryBuilder converts messages to deliveries. The subscribers of one fan-out mostly
// have the same filter and options, so it caches its last results.
type deliveryBuilder struct {
	// borrowed and multipleSubscribers are set by CallState.BorrowMessages.
	borrowed            []MessageRef
	multipleSubscribers bool
	// backlogBatch and handlerRefs are reusable buffers for Outbound.
	backlogBatch, handlerRefs []MessageRef

	cacheKey   deliveryCacheKey
	deliveries []shim.Delivery
	// properties backs the Properties of deliveries that have a sequence added.
	properties props.Block

	topicCacheKey topicKey
	cachedTopic   string
}

// deliveryCacheKey is everything that a batch of deliveries depends on, except its packet ids.
type deliveryCacheKey struct {
	first   *backend.Message
	count   int
	filter  string
	options Options
	v311    bool
}

// topicKey is everything that the topic of a delivery depends on.
type topicKey struct {
	service                         *Service
	filter, channel, publishedTopic string
}

// buildDeliveriesLocked converts a prefix of refs, which is never empty, to deliveries
// without packet ids. They are valid until the next call.
func (b *deliveryBuilder) buildDeliveriesLocked(sub *Subscriber, refs []MessageRef, retained bool) []shim.Delivery {
	key := deliveryCacheKey{
		first: refs[0].Message, count: len(refs), filter: sub.FilterText, options: sub.Options, v311: sub.Outbound.conn.V311,
	}
	if b.cacheKey == key {
		return b.deliveries
	}
	b.cacheKey.first = nil
	// Cache only during BorrowMessages, when addresses are unique. A single delivery is as cheap to build again.
	if len(b.borrowed) > 1 {
		b.cacheKey = key
	}
	b.deliveries, b.properties = b.deliveries[:0], b.properties[:0]
	for i, size := 0, 0; i < min(len(refs), maxBatchDeliveries) && size < maxBatchBytes; i++ {
		ref := &refs[i]
		if i > 0 && ref.Expired() {
			break
		}
		if b.multipleSubscribers && len(ref.Payload) >= minStablePayload {
			ref.ensureOwned()
		}
		b.deliveries = append(b.deliveries, shim.Delivery{})
		d := &b.deliveries[i]
		d.Topic, d.Pattern = b.resolveTopicLocked(sub, ref.Message), sub.Filter.Pattern
		d.Payload, d.Stable = ref.Payload, ref.shared != nil
		d.SubscriptionID, d.QoS = sub.ID, min(sub.QoS, ref.QoS)
		d.Retain = retained || ref.Retain && sub.RetainAsPublished
		if !ref.Expires.IsZero() {
			d.Expiry = max(time.Until(ref.Expires)+time.Second-1, time.Second).Truncate(time.Second)
		}
		if !key.v311 {
			d.Properties = b.buildProperties(sub, ref.Message)
		}
		size += len(d.Topic) + len(d.Payload) + len(d.Properties)
	}
	return b.deliveries
}

func (b *deliveryBuilder) buildProperties(sub *Subscriber, m *backend.Message) props.Block {
	if !sub.IncludeSequence {
		return m.Properties
	}
	start := len(b.properties)
	b.properties = append(b.properties, m.Properties...).AppendUser(props.KeySequence, strconv.FormatUint(m.Sequence, 10))
	return b.properties[start:len(b.properties):len(b.properties)]
}

// resolveTopicLocked returns the topic under which sub receives m.
func (b *deliveryBuilder) resolveTopicLocked(sub *Subscriber, m *backend.Message) string {
	if sub.Filter.Pattern == topic.Reply {
		return m.Topic
	}
	cache := &sub.cache
	if cache.channel != m.Channel {
		*cache = channelCache{channel: m.Channel}
	}
	if cache.deliveredTopic == "" || cache.publishedTopic != m.Topic {
		key := topicKey{service: sub.Outbound.service, filter: sub.FilterText, channel: m.Channel, publishedTopic: m.Topic}
		if b.topicCacheKey != key {
			b.topicCacheKey, b.cachedTopic = key, sub.Filter.Topic(m.Channel, m.Topic)
		}
		cache.publishedTopic, cache.deliveredTopic = m.Topic, b.cachedTopic
	}
	return cache.deliveredTopic
}
