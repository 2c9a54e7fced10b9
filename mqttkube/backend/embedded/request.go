package embedded

import (
	"context"
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded/internal/router"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Respond calls handle with the Commands or Queries that source selects. handle may call backend.Decline.
func (b *Bus) Respond(ctx context.Context, source backend.Source, handle backend.Responder) (stop func(), err error) {
	responders, err := b.getResponders(source.Pattern)
	if err != nil {
		return nil, err
	}
	if err := b.checkSubscription(ctx, source.Pattern, source.Channel); err != nil {
		return nil, err
	}
	return responders.Add(source.Channel, source.Group, handle), nil
}

// Request passes a command or query to each ungrouped responder and to one member of
// each group, on the caller's goroutine. If no responder matches or all decline, done
// receives backend.ErrNoResponder before Request returns.
func (b *Bus) Request(ctx context.Context, pattern topic.Pattern, request *backend.Message, done func(backend.Response, error)) error {
	responders, err := b.getResponders(pattern)
	if err != nil {
		return err
	}
	search := responders.NewSearch()
	defer search.Release()
	search.Add(request.Channel)
	lookup := &search.Run(pattern)[0]
	if lookup.Err != nil {
		return lookup.Err
	}
	pending := &pendingRequest{bus: b, isCommand: pattern == topic.Commands, done: done}
	if err := b.addRequest(ctx, pending); err != nil {
		return err
	}

	accepted := false
	declineCtx, reply := &backend.DeclineContext{Context: ctx}, pending.reply
	tryResponder := func(handle backend.Responder) bool {
		declineCtx.Declined = false
		handle(declineCtx, request, reply)
		return !declineCtx.Declined
	}
	for _, subscriber := range lookup.Matches.Ungrouped {
		if handle := subscriber.Handler(); handle != nil && tryResponder(*handle) {
			accepted = true
		}
	}
	for _, group := range lookup.Matches.Groups {
		for handle := range group.Handlers() {
			if tryResponder(handle) {
				accepted = true
				break
			}
		}
	}
	if !accepted && b.removeRequest(pending) {
		pending.fail(backend.ErrNoResponder)
	}
	return nil
}

func (b *Bus) getResponders(pattern topic.Pattern) (*router.Router[backend.Responder], error) {
	switch pattern {
	case topic.Commands:
		return &b.commands, nil
	case topic.Queries:
		return &b.queries, nil
	}
	return nil, fmt.Errorf("%v has no requests: only commands and queries do", pattern)
}

// addRequest registers a request, which fails if it is still registered when ctx ends.
func (b *Bus) addRequest(ctx context.Context, request *pendingRequest) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed.Load() {
		return ErrClosed
	}
	b.requests.Add(ctx, request, request)
	return nil
}

// removeRequest reports whether request was registered. If so, the caller must complete it.
func (b *Bus) removeRequest(request *pendingRequest) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, registered := b.requests.Take(request)
	return registered
}

// pendingRequest is a request that waits for its first response.
type pendingRequest struct {
	bus       *Bus
	isCommand bool
	done      func(backend.Response, error)
}

func (r *pendingRequest) reply(response backend.Response) {
	if r.isCommand {
		response.Body, response.Metadata = nil, ""
	}
	if r.bus.removeRequest(r) {
		r.complete(response, nil)
	}
}

func (r *pendingRequest) fail(err error) { r.complete(backend.Response{}, err) }

// complete calls done and clears it, because responders and Bus.requests may still reference r.
func (r *pendingRequest) complete(response backend.Response, err error) {
	done := r.done
	r.done = nil
	done(response, err)
}
