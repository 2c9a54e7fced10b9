// Package kubewire converts between backend.Message and KubeMQ's protobuf types, for
// the client and the server of the gRPC API. docs/formats.md describes the envelope.
//
// No function copies a payload or a native message's tags: the result shares them with
// the argument. Decoding never fails: a message without a valid envelope is a native message.
package kubewire

import (
	"math"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The gRPC metadata keys by which packages kubemq and grpcapi recognize each other.
const (
	// GatewayHeader marks a call from a gateway. KubeMQ ignores it.
	GatewayHeader = "mqttkube-gateway"
	// ReadyHeader is sent in reply to a Ping, and when a subscription becomes active. KubeMQ never sends it.
	ReadyHeader = "mqttkube-ready"
)

// ToEvent converts m to the event that a client sends.
func ToEvent(m *backend.Message, clientID string, store bool) *pb.Event {
	wire := encodeMessage(m, false)
	return &pb.Event{
		EventID: wire.ID, ClientID: clientID, Channel: m.Channel, Metadata: wire.Metadata, Body: m.Payload, Tags: wire.Tags, Store: store,
	}
}

// FromEvent converts an event that a client sent.
func FromEvent(e *pb.Event) backend.Message {
	return decodeMessage(e.Channel, e.ClientID, e.Body, backend.Native{ID: e.EventID, Metadata: e.Metadata, Tags: e.Tags})
}

// ToEventReceive converts m to the event that a server delivers. A stored message gets the same id each time.
func ToEventReceive(m *backend.Message) *pb.EventReceive {
	wire := encodeMessage(m, true)
	return &pb.EventReceive{
		EventID: wire.ID, Channel: m.Channel, Metadata: wire.Metadata, Body: m.Payload, Tags: wire.Tags,
		Sequence: m.Sequence, Timestamp: ToUnixNanos(m.Time),
	}
}

// FromEventReceive converts an event that a server delivered. A native event has no Sender.
func FromEventReceive(e *pb.EventReceive) backend.Message {
	m := decodeMessage(e.Channel, "", e.Body, backend.Native{ID: e.EventID, Metadata: e.Metadata, Tags: e.Tags})
	m.Sequence, m.Time = e.Sequence, fromUnixNanos(e.Timestamp)
	return m
}

// ToQueueMessage converts m to the queue message that a client sends. It has no policy.
func ToQueueMessage(m *backend.Message, clientID string) *pb.QueueMessage {
	return newQueueMessage(m, clientID, encodeMessage(m, false))
}

// ToQueueDelivery converts m to the queue message that a server delivers. It gets the
// same id each time, its ClientID is m.Sender, and its ReceiveCount is 1.
func ToQueueDelivery(m *backend.Message) *pb.QueueMessage {
	q := newQueueMessage(m, m.Sender, encodeMessage(m, true))
	q.Attributes = &pb.QueueMessageAttributes{
		Sequence: m.Sequence, Timestamp: ToUnixNanos(m.Time), ExpirationAt: ToUnixNanos(m.Expires), ReceiveCount: 1,
	}
	return q
}

func newQueueMessage(m *backend.Message, clientID string, wire backend.Native) *pb.QueueMessage {
	return &pb.QueueMessage{
		MessageID: wire.ID, ClientID: clientID, Channel: m.Channel, Metadata: wire.Metadata, Body: m.Payload, Tags: wire.Tags,
	}
}

// FromQueueMessage converts a queue message that a client sent. It ignores the policy,
// and the attributes, which only a server may set.
func FromQueueMessage(q *pb.QueueMessage) backend.Message {
	return decodeMessage(q.Channel, q.ClientID, q.Body, backend.Native{ID: q.MessageID, Metadata: q.Metadata, Tags: q.Tags})
}

// FromQueueDelivery converts a queue message that a server delivered.
func FromQueueDelivery(q *pb.QueueMessage) backend.Message {
	m := FromQueueMessage(q)
	m.Sequence, m.Time = q.Attributes.GetSequence(), fromUnixNanos(q.Attributes.GetTimestamp())
	if m.Expires.IsZero() {
		m.Expires = fromUnixNanos(q.Attributes.GetExpirationAt())
	}
	return m
}

// ToRequest converts m to a command or query. It rounds timeout up to a positive number of
// milliseconds. A server passes m.Sender as clientID, and then sets ReplyChannel.
func ToRequest(pattern topic.Pattern, m *backend.Message, clientID string, timeout time.Duration) *pb.Request {
	requestType := pb.Request_Command
	if pattern == topic.Queries {
		requestType = pb.Request_Query
	}
	wire := encodeMessage(m, false)
	return &pb.Request{
		RequestID: wire.ID, RequestTypeData: requestType, ClientID: clientID, Channel: m.Channel, Metadata: wire.Metadata, Body: m.Payload,
		Tags: wire.Tags, Timeout: int32(min(max(math.Ceil(float64(timeout)/float64(time.Millisecond)), 1), math.MaxInt32)),
	}
}

// FromRequest converts a command or query.
func FromRequest(r *pb.Request) backend.Message {
	return decodeMessage(r.Channel, r.ClientID, r.Body, backend.Native{ID: r.RequestID, Metadata: r.Metadata, Tags: r.Tags})
}

// ToResponse converts r to the response to request. Its ClientID is r.Sender.
func ToResponse(r backend.Response, request *pb.Request) *pb.Response {
	return &pb.Response{
		ClientID: r.Sender, RequestID: request.RequestID, ReplyChannel: request.ReplyChannel, Timestamp: time.Now().Unix(),
		Executed: r.Executed, Error: r.Error, Metadata: r.Metadata, Body: r.Body, Tags: r.Tags,
	}
}

// FromResponse converts a response.
func FromResponse(r *pb.Response) backend.Response {
	return backend.Response{Sender: r.ClientID, Executed: r.Executed, Error: r.Error, Metadata: r.Metadata, Body: r.Body, Tags: r.Tags}
}

// ToUnixNanos converts t to KubeMQ's representation, in which 0 stands for the zero time.
func ToUnixNanos(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return max(int64(t.Sub(time.Unix(0, 0))), 1) // Sub saturates where UnixNano overflows
}

func fromUnixNanos(nanos int64) time.Time {
	if nanos == 0 {
		return time.Time{}
	}
	return time.Unix(0, nanos)
}
