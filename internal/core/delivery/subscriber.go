package delivery

import (
	"iter"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Subscriber is the part of a subscription that all patterns share. Each pattern's
// subscription type embeds it. The fields that every message needs come first, so
// that they share few cache lines.
type Subscriber struct {
	Outbound *Outbound
	// FilterText is the topic filter as the client sent it, and Filter is its parsed form.
	FilterText string

	// The Outbound's lock guards the fields from here to HeldBytes.
	Options
	// Closed means that the subscription has ended.
	Closed bool
	// waitingForQuota means that the subscriber is in Outbound.waiting.
	waitingForQuota bool
	cache           channelCache
	// HeldBytes is this subscriber's part of the session's buffered bytes.
	HeldBytes int

	Filter topic.Filter
	// Resumer is set on a subscription that pulls its messages from the bus.
	Resumer Resumer
	// ReplaceTooLarge, if set, may return a message to send instead of one that exceeds
	// the client's Maximum Packet Size.
	ReplaceTooLarge func(*backend.Message) (replacement backend.Message, ok bool)
}

// Options holds the subscription options that a repeated SUBSCRIBE replaces.
type Options struct {
	// ID is the Subscription Identifier.
	ID                uint32
	QoS               byte
	NoLocal           bool
	RetainAsPublished bool
	// IncludeSequence adds the user property kubemq-sequence to each delivery.
	IncludeSequence bool
}

// Resumer is a subscription that stops pulling messages while its client has no send
// quota: a store cursor or a queue consumer.
type Resumer interface {
	// ResumeLocked is called after RegisterForResumeLocked, whenever the quota may have grown.
	// It returns false to keep waiting.
	ResumeLocked(call *CallState) bool
}

// channelCache holds the authorization and the topic that were computed for the last message.
type channelCache struct {
	channel, publishedTopic, deliveredTopic string
	policyGeneration                        uint32
	authorized                              bool
}

// Base returns sub. It gives the holder of an interface value access to the embedded Subscriber.
func (sub *Subscriber) Base() *Subscriber { return sub }

// RegisterForResumeLocked arranges for sub.Resumer to be resumed.
func (sub *Subscriber) RegisterForResumeLocked() {
	if !sub.waitingForQuota {
		sub.waitingForQuota = true
		sub.Outbound.waiting = append(sub.Outbound.waiting, sub)
	}
}

// AcceptsMessageLocked reports whether sub is open, and No Local and the policy let it receive m.
// No Local does not apply to a native client's message, which has no Topic.
func (sub *Subscriber) AcceptsMessageLocked(m *backend.Message) bool {
	return !sub.Closed && (!sub.NoLocal || m.Sender != sub.Outbound.ClientID || m.Topic == "") && sub.AuthorizedLocked(m.Channel)
}

// AcceptedRangesLocked yields each range of consecutive refs that sub accepts, with the
// index of its first element. All refs have the same channel.
func (sub *Subscriber) AcceptedRangesLocked(refs []MessageRef) iter.Seq2[int, []MessageRef] {
	return func(yield func(int, []MessageRef) bool) {
		for start := 0; start < len(refs); start++ {
			end := start
			for end < len(refs) && sub.AcceptsMessageLocked(refs[end].Message) {
				end++
				if !sub.NoLocal { // only No Local can tell the messages of one channel apart
					end = len(refs)
				}
			}
			if end > start && !yield(start, refs[start:end]) {
				return
			}
			start = end
		}
	}
}

// AuthorizedLocked reports whether the policy lets the client read channel.
func (sub *Subscriber) AuthorizedLocked(channel string) bool {
	service := sub.Outbound.service
	if service.Authorize == nil || sub.Filter.Pattern == topic.Reply {
		return true
	}
	if generation := service.Policy.Generation.Load(); sub.cache.channel != channel || sub.cache.policyGeneration != generation {
		authorized := service.Policy.Allows(sub.Outbound.Identity, sub.Filter.Pattern, channel, false)
		sub.cache = channelCache{channel: channel, policyGeneration: generation, authorized: authorized}
	}
	return sub.cache.authorized
}

// ResetAuthorizationLocked discards the cached authorization, after the session's identity has changed.
func (sub *Subscriber) ResetAuthorizationLocked() { sub.cache = channelCache{} }

// LogErrorLocked logs that m could not be delivered to sub.
func (sub *Subscriber) LogErrorLocked(call *CallState, m *backend.Message, cause error) {
	call.service.LogClientError("delivery.error", sub.Outbound.ClientID, call.builder.resolveTopicLocked(sub, m), cause)
}

// replayable reports whether sub's messages can be read from the bus again, so that they need not be buffered.
func (sub *Subscriber) replayable() bool { return sub.Filter.Pattern == topic.Store }

var deliveryOperations = [...]metrics.Operation{
	topic.Events: metrics.OpDeliverEvents, topic.Store: metrics.OpDeliverStore, topic.Queues: metrics.OpDeliverQueues,
	topic.Commands: metrics.OpServe, topic.Queries: metrics.OpServe, topic.Reply: metrics.OpResponse,
}

// metricOperation returns the operation under which a delivery to sub is counted.
func (sub *Subscriber) metricOperation(retained bool) metrics.Operation {
	if retained {
		return metrics.OpDeliverRetained
	}
	return deliveryOperations[sub.Filter.Pattern]
}
