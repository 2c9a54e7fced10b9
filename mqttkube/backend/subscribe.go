package backend

import (
	"context"
	"time"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Source selects the messages of a subscription.
type Source struct {
	Pattern topic.Pattern
	// Channel may hold the wildcards * and >, except on Store. As in KubeMQ,
	// "a.>" does not match "a".
	Channel string
	// Group, on Events, Commands and Queries, names subscribers that share one
	// copy of each message, even if their channels differ. Store refuses it.
	Group string
	// Start is where a Store subscription begins.
	Start Start
}

// Start is a position in a store channel. The zero value is FromNew.
type Start struct {
	From From
	// Sequence, for FromSequence, is the first sequence to deliver. If it has been
	// deleted, delivery starts at the oldest message; past the end, at the next one.
	Sequence uint64
	// Time, for FromTime, selects the first message stored at or after it.
	Time time.Time
}

// From is the kind of a Start.
type From uint8

// The kinds of Start: the next message, the oldest, the newest, a sequence and a time.
const (
	FromNew From = iota
	FromFirst
	FromLast
	FromSequence
	FromTime
)

// Handler receives one or more borrowed messages, all of one channel, in order.
//
// On Events it must not block, and calls may overlap if their messages come
// from different Publish calls; ctx is valid only until it returns. On Store,
// calls come one at a time, with no gap or duplicate in Sequence even across reconnects;
// only messages past the store's retention are skipped. A Store handler may block to
// slow its own subscription, until ctx ends with the subscription.
type Handler func(ctx context.Context, messages []Message)

// Responder receives a borrowed request. It must not block: it calls reply at
// most once, possibly later and from any goroutine. ctx has the request's deadline,
// and may end earlier once the request has a response. Answer adapts a blocking function.
type Responder func(ctx context.Context, request *Message, reply func(Response))

// Answer adapts a function that may block to a Responder. Each request gets a
// goroutine and its own copy of the message. The response counts as executed
// unless answer returns an error, whose text the requester then receives.
func Answer(answer func(ctx context.Context, request Message) (Response, error)) Responder {
	return func(ctx context.Context, request *Message, reply func(Response)) {
		owned := request.Clone()
		go func() {
			response, err := answer(ctx, owned)
			response.Executed = err == nil
			if err != nil {
				response.Error = err.Error()
			}
			reply(response)
		}()
	}
}

// Decline reports that a Responder, or a Handler in a group, does not take the
// message that it was called with. It is called with that call's ctx, before the
// call returns. If the back end passed a DeclineContext, it then tries the other
// members of the group, and a request that every responder declines ends with
// ErrNoResponder. On any other back end the message is just ignored.
func Decline(ctx context.Context) {
	if c, ok := ctx.(*DeclineContext); ok {
		c.Declined = true
	}
}

// DeclineContext is the context with which a back end that supports Decline calls
// a Responder, or a Handler in a group. The back end clears Declined before each
// call and reads it afterwards.
type DeclineContext struct {
	context.Context
	Declined bool
}
