// Package backend is the contract between the gateway and a message bus. A back
// end implements [Backend]; package backendtest checks that it meets the contract.
//
// A slice or pointer is "borrowed" if it is valid only until the call that
// passes it returns, and must not be modified.
package backend

import (
	"context"
	"errors"
	"time"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Backend is a message bus: it stores and routes messages, and applies no MQTT
// rules. Its methods may be called concurrently. Each refuses a channel that
// topic.CheckChannel (or, to subscribe, topic.CheckChannelFilter) refuses.
//
// A nil error means that the bus has the message. Any other error means that
// it does not, unless the error wraps ErrOutcomeUnknown. An error that wraps a
// reason.Code, such as QuotaExceeded for a full queue, gives clients that code;
// all others give 0x80.
//
// While the bus is unreachable, calls fail quickly. Existing subscriptions,
// consumers and responders recover by themselves.
type Backend interface {
	// Features returns the optional capabilities of the back end. They never change.
	Features() Features

	// Ready returns nil if the bus was reachable when last used. It does not block.
	Ready() error

	// Publish sends a batch on Events, Store or Queues, in order for each
	// channel, and returns when the result of each message is known or the back
	// end's own timeout has passed. Store and queue messages are persisted by
	// then. The result is nil if all succeeded, and otherwise has one entry for
	// each message; see BatchErrors. The batch is borrowed, but Publish may set
	// Sequence and Time in it.
	Publish(ctx context.Context, pattern topic.Pattern, batch []Message) []error

	// Subscribe calls handle with the Events or Store messages that source
	// selects. A message published after Subscribe returns is received. ctx
	// bounds only the setup. stop ends the subscription and does not wait: a
	// call of handle may still be in progress, and handle may itself call stop.
	Subscribe(ctx context.Context, source Source, handle Handler) (stop func(), err error)

	// Consume adds a consumer to a queue. ctx bounds only the setup.
	Consume(ctx context.Context, channel string) (Consumer, error)

	// Request sends a command or query, and returns without waiting for the
	// response. If it returns nil, it calls done exactly once, on any goroutine
	// and possibly before it returns: with the first response, or with an error
	// when ctx ends, the bus fails or the bus knows that no responder exists. The
	// deadline of ctx is the request's timeout. Several requests may share a ctx,
	// so it may outlive this request. done does not block.
	Request(ctx context.Context, pattern topic.Pattern, request *Message, done func(Response, error)) error

	// Respond calls handle with the Commands or Queries that source selects.
	// ctx and stop have the same meaning as in Subscribe.
	Respond(ctx context.Context, source Source, handle Responder) (stop func(), err error)

	// Close ends all subscriptions, requeues leased messages, fails pending
	// requests and waits for the back end's goroutines. Later calls fail.
	Close() error
}

var (
	// ErrOutcomeUnknown marks a failure after which the bus may still have the
	// message, so that a retry may duplicate it.
	ErrOutcomeUnknown = errors.New("outcome unknown")

	// ErrNoResponder ends a request for which the bus knows that no responder exists.
	ErrNoResponder = errors.New("no responder")

	// ErrClosed is wrapped by the error of a call after Backend.Close.
	ErrClosed = errors.New("the bus is closed")
)

// Features declares the optional capabilities of a Backend. The zero value declares none.
type Features struct {
	// Inline means that publishing Events does no I/O and never blocks: the back
	// end calls each Handler before Publish returns, on the caller's goroutine
	// and with the caller's context. The gateway then
	// neither copies nor queues events. Request, and Subscribe on Events, must
	// not block either.
	Inline bool
	// Replay means that Subscribe supports every Start. Without it, only FromNew
	// and FromSequence work, and the gateway offers neither replay nor retained messages.
	Replay bool
	// Respond means that Respond is supported.
	Respond bool
	// Concurrency is the useful number of concurrent Publish calls for one
	// pattern. Zero means one.
	Concurrency int
	// Retention is how long the store keeps a message. Zero means 24 hours.
	Retention time.Duration
}
