package mqttkube

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mqttkube/bridge/mqttkube/props"
)

// Bridge is the gateway without MQTT sessions: three calls that take the client's identity
// as an argument. It is for brokers that keep their own sessions, for other transports, and for
// middleware. [Gateway] implements it, with the same topics, policy, limits, interceptors and
// reason codes as for an MQTT client. An application may wrap it, or replace it with a fake.
//
// The caller has authenticated the identity, whose ClientID must be set. Any number of
// goroutines may use one identity at once. Interceptors and the back end receive the values of ctx.
type Bridge interface {
	// Publish sends messages in order, and returns nil once the bus has all of them, whatever their
	// QoS. Their ID is ignored, and their bytes are borrowed for the call. ErrorAt returns the
	// error of one message, and reason.Of(err).For(reason.Puback) its PUBACK code. If ctx ends first, the error of a message
	// that may still reach the bus wraps ErrOutcomeUnknown.
	//
	// As in MQTT, a message may also be a request with a Response Topic, whose reply goes to the
	// sender's $reply subscriptions, or a response to the Response Topic of a $serve request.
	Publish(ctx context.Context, sender Identity, messages ...Publication) error

	// Subscribe calls handle with each message that matches options.Filter, which may be any filter
	// that an MQTT 5 client can use. reason.Of(err) is the SUBACK code. Each call creates an
	// independent subscription, which receives every message that is published after the call
	// returns. ctx bounds only the setup. handle may be called before Subscribe returns.
	Subscribe(ctx context.Context, subscriber Identity, options SubscribeOptions, handle MessageHandler) (Subscriber, error)

	// Request sends a command or query, which needs no Response Topic, and waits for the response
	// until the earliest of ctx's deadline, request.Expiry and Options.RequestTimeout.
	//
	// A responder's failure is a Response whose Executed is false, with a nil error. If the request is
	// sent but gets no response, the error wraps ErrNoResponder, context.DeadlineExceeded or the
	// bus's error. If it is refused, reason.Of(err) is the PUBACK code.
	Request(ctx context.Context, sender Identity, request Publication) (Response, error)
}

// SubscribeOptions describes a subscription through Bridge.
type SubscribeOptions struct {
	// Filter is the topic filter, such as "events/+/temp" or "$share/workers/queues/jobs".
	Filter string
	// QoS is the maximum QoS. A message that is received at QoS 1 or 2 must be settled. Queues need at least 1.
	QoS byte
	// NoLocal, RetainAsPublished, RetainHandling and Properties have the same meaning as in Subscription.
	NoLocal           bool
	RetainAsPublished bool
	RetainHandling    byte
	Properties        []props.UserProperty
	// Start replays a store channel from that position, as the property kubemq-start does.
	Start Start
	// Prefetch limits the messages that are received and not yet settled. Zero means Limits.Inflight.
	// A queue subscription is also limited by the gateway's adaptive prefetch limit.
	Prefetch int
	// HandlerQueue, if set, runs the handler in sequence with those of the other subscriptions that use it.
	HandlerQueue *HandlerQueue
}

// MessageHandler handles the messages of a subscription, one at a time and in order. It owns m.
// ctx has the values of the context of Subscribe, and ends with the subscription.
//
// A handler may block. That, or reaching the prefetch limit, pauses a store or queue subscription
// without loss. Events are buffered meanwhile; past Limits.SessionBytes they are dropped, and a
// QoS 1 or 2 subscription ends with reason.QuotaExceeded.
type MessageHandler func(ctx context.Context, m *Received)

// Received is a message from a subscription.
type Received struct {
	// Delivery has the topic, payload, properties, QoS and flags, as an MQTT 5 client would receive them.
	Delivery
	Channel string
	// Sender is the publisher's client id, if the bus knows it.
	Sender string
	// Sequence and Time say where and when a store or queue accepted the message. They are zero for other patterns.
	Sequence uint64
	Time     time.Time
	// Expires is when the message expires, or when the requester stops waiting. Zero means never.
	Expires time.Time
	// ReceiveCount is 1 for the first delivery, and higher for a redelivered queue message. Unless the
	// back end counts deliveries, it covers those on this gateway since the queue last had no consumer there.
	ReceiveCount int
	Settler
}

// Settler settles a received message. Its methods may be called at any time and from any
// goroutine; only the first of Ack, Nack and Reject counts. Only a queue message is ever
// redelivered. For any other, all three just free its place within the prefetch limit.
type Settler interface {
	// Ack removes the message from its queue.
	Ack()
	// Nack requeues the message after delay. With zero, the delay is 250 ms, doubled with each failure up to 30 s.
	Nack(delay time.Duration)
	// Reject removes a message that can never be processed from its queue. It is logged, and counted as dropped.
	Reject()
	// InProgress restarts Options.QueueAckTimeout, which first starts when the handler is called.
	// It returns false if the message has already been settled or requeued, or is a request that has timed out.
	InProgress() bool
}

// Subscriber is the handle of a subscription through Bridge.
type Subscriber interface {
	// Close ends the subscription, and requeues its unsettled queue messages. It does not wait for
	// a running handler, so a handler may call it.
	Close() error
	// QoS returns the granted QoS.
	QoS() byte
	// Done returns a channel that is closed when the subscription has ended and its handler has returned.
	Done() <-chan struct{}
	// Err returns nil until the subscription ends. It then returns context.Canceled after Close, and
	// otherwise the cause for which an MQTT client would be disconnected.
	Err() error
}

// BatchError is the error of a Bridge.Publish of several messages, of which at least one failed.
type BatchError struct {
	// Errors has one entry for each message, which is nil if that message succeeded.
	Errors []error
}

// Error describes the first failure.
func (e *BatchError) Error() string {
	failures := e.Unwrap()
	return fmt.Sprintf("%d of %d messages failed; the first: %v", len(failures), len(e.Errors), errors.Join(failures[:min(len(failures), 1)]...))
}

// Unwrap returns the entries that are not nil.
func (e *BatchError) Unwrap() (failures []error) {
	for _, err := range e.Errors {
		if err != nil {
			failures = append(failures, err)
		}
	}
	return failures
}

// ErrorAt returns the error of the message at index, given the result of Bridge.Publish. An
// error that is not a *BatchError applies to every message. A wrapper of Bridge that passes on
// only some of the messages must therefore build a BatchError with the caller's indexes.
func ErrorAt(err error, index int) error {
	if batch, ok := errors.AsType[*BatchError](err); ok && index < len(batch.Errors) {
		return batch.Errors[index]
	}
	return err
}
