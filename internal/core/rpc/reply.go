package rpc

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	errExecutedValue = reason.New(reason.ImplementationSpecific, "kubemq-executed is true or false")
	errResponseTopic = reason.New(reason.ImplementationSpecific, "a request needs a Response Topic under your own $reply/<client id>/")
)

// ReplyAddress is the Response Topic and Correlation Data of a request.
type ReplyAddress struct {
	Topic           string
	CorrelationData []byte
	// Callback, if set, receives the reply instead, and the error if no responder sent it.
	Callback func(reply backend.Message, err error)
}

// ReadReplyAddress returns the address in the properties of a request from clientID. It skips
// the check of the Response Topic if that equals validTopic, which an earlier call has accepted.
func ReadReplyAddress(block props.Block, clientID, validTopic string) (ReplyAddress, error) {
	properties, err := block.Decode()
	if err != nil {
		return ReplyAddress{}, err
	}
	if responseTopic := properties.ResponseTopic; responseTopic == "" || responseTopic != validTopic {
		// The mapping of a $reply topic does not depend on the Mapper's settings.
		if _, err := (topic.Mapper{}).Publish(responseTopic); err != nil || topic.CheckReply(responseTopic, clientID) != nil {
			return ReplyAddress{}, errResponseTopic
		}
	}
	return ReplyAddress{Topic: properties.ResponseTopic, CorrelationData: properties.CorrelationData}, nil
}

// ReplySubscription is a subscription to a filter under the client's own $reply topic.
type ReplySubscription struct {
	delivery.Subscriber
	endpoint *Endpoint
}

// NewReplySubscription returns a subscription that receives replies after Start.
func (e *Endpoint) NewReplySubscription(base delivery.Subscriber) *ReplySubscription {
	base.ReplaceTooLarge = buildTooLargeReply
	return &ReplySubscription{Subscriber: base, endpoint: e}
}

// Open does nothing, because replies do not pass through the bus.
func (s *ReplySubscription) Open(context.Context) error { return nil }

// Start begins to receive replies.
func (s *ReplySubscription) Start() {
	s.Outbound.Lock()
	defer s.Outbound.Unlock()
	s.endpoint.replySubscriptions = append(s.endpoint.replySubscriptions, s)
}

// Close undoes Start.
func (s *ReplySubscription) Close() {
	s.Outbound.Lock()
	defer s.Outbound.Unlock()
	s.endpoint.replySubscriptions = slices.DeleteFunc(s.endpoint.replySubscriptions, func(other *ReplySubscription) bool { return other == s })
}

// DeliverReply delivers m, which must not borrow any bytes, to the client's matching $reply subscriptions.
func (e *Endpoint) DeliverReply(call *delivery.CallState, m backend.Message) {
	refs, matched := []delivery.MessageRef{delivery.NewOwnedRef(m)}, false
	e.Service.delivery.Memory.EvictIfOverLimit(call)
	for target := range e.clientEndpoints {
		target.Outbound.Lock()
		for _, sub := range target.replySubscriptions {
			if sub.AcceptsMessageLocked(refs[0].Message) && topic.Match(sub.FilterText, m.Topic) {
				target.Outbound.SendOrEnqueueLocked(call, &sub.Subscriber, refs)
				matched = true
			}
		}
		target.Outbound.Unlock()
	}
	if !matched {
		call.AddCount(metrics.OpResponse, metrics.StatusDropped, 1)
	}
}

// BuildReply converts response to an MQTT message. Only an executed query has a payload.
// omittedTags counts the tags that MQTT cannot carry.
func BuildReply(to ReplyAddress, response *backend.Response, isQuery bool) (m backend.Message, omittedTags int) {
	m = backend.Message{Topic: to.Topic, QoS: 1}
	m.Properties, _ = props.Properties{CorrelationData: to.CorrelationData}.Block() // it was decoded from a Block
	if isQuery && response.Executed {
		m.Payload = response.Body
		m.Properties, omittedTags = delivery.AppendTags(m.Properties, response.Tags, response.Metadata)
		return m, omittedTags
	}
	if response.Error != "" {
		m.Properties = m.Properties.AppendUser(props.KeyError, sanitizeText(response.Error))
	}
	m.Properties = m.Properties.AppendUser(props.KeyExecuted, strconv.FormatBool(response.Executed))
	return m, 0
}

// buildTooLargeReply returns the failure that replaces a query's reply that is too large for the client.
func buildTooLargeReply(m *backend.Message) (replacement backend.Message, ok bool) {
	// A message with a Sender is no reply: the client published it to its own $reply topic.
	if m.Sender != "" || len(m.Payload) == 0 {
		return replacement, false
	}
	properties, _ := m.Properties.Decode() // BuildReply encoded them
	failure := backend.Response{Error: "the response is larger than your Maximum Packet Size"}
	replacement, _ = BuildReply(ReplyAddress{Topic: m.Topic, CorrelationData: properties.CorrelationData}, &failure, false)
	return replacement, true
}

// sanitizeText truncates text, and replaces the characters that a user property cannot hold with spaces.
func sanitizeText(text string) string {
	return strings.Map(func(r rune) rune {
		if props.Portable(string(r)) {
			return r
		}
		return ' '
	}, env.Truncate(text, props.MaxBytes/4))
}

// ParseResponse converts the properties and payload of an MQTT message to a response.
// It is the inverse of BuildReply.
func ParseResponse(block props.Block, body []byte) (backend.Response, error) {
	response, executed := backend.Response{Body: body}, ""
	properties, err := block.Decode()
	if err != nil {
		return response, err
	}
	for _, property := range properties.User {
		switch property.Key {
		case props.KeyExecuted:
			executed = strings.ToLower(strings.TrimSpace(property.Value))
		case props.KeyError:
			response.Error = property.Value
		case props.KeyMetadata:
			response.Metadata = property.Value
		default:
			if response.Tags == nil {
				response.Tags = map[string]string{}
			}
			response.Tags[property.Key] = property.Value
		}
	}
	if executed != "" && executed != "true" && executed != "false" {
		return response, errExecutedValue
	}
	response.Executed = executed == "true" || executed == "" && response.Error == ""
	return response, nil
}
