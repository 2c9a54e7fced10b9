package mqttkube

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// ConsumeOptions describes a subscription of Client.Consume or Client.Respond.
type ConsumeOptions struct {
	// SubscribeOptions has the filter and its options. A QoS of zero means 1.
	SubscribeOptions
	// Concurrency is how many calls of the handler may run at once. Zero means one, which keeps the messages in order.
	Concurrency int
}

// Consume calls handle with each message that matches options.Filter, until the result or the
// client is closed. ctx bounds only the setup, and gives its values to the handler's context.
//
// When handle returns nil, the message is acknowledged. When it returns an error, a queue message is
// redelivered after a backoff, and a $serve request fails with the error's text. handle may
// instead settle the message itself, with m.Nack or m.Reject.
func (c *Client) Consume(ctx context.Context, options ConsumeOptions, handle func(context.Context, *Received) error) (Subscriber, error) {
	options.QoS = cmp.Or(options.QoS, 1)
	slots := make(chan struct{}, max(options.Concurrency, 1))
	sub := &clientSubscriber{done: make(chan struct{})}
	var err error
	sub.Subscriber, err = c.bridge.Subscribe(ctx, c.identity, options.SubscribeOptions, func(ctx context.Context, m *Received) {
		if options.Concurrency <= 1 {
			c.runHandler(ctx, m, handle)
			return
		}
		select {
		case slots <- struct{}{}:
			sub.running.Go(func() {
				defer func() { <-slots }()
				if m.InProgress() { // the wait for a slot does not count against the ack timeout
					c.runHandler(ctx, m, handle)
				} else {
					m.Nack(0)
				}
			})
		case <-ctx.Done():
		}
	})
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	ended := c.Err() != nil
	if !ended {
		c.subscribers[sub] = true
	}
	c.mu.Unlock()
	if ended {
		return nil, errors.Join(c.Err(), sub.Close())
	}
	go c.waitForSubscriber(sub)
	return sub, nil
}

// clientSubscriber is a Subscriber whose Done also waits for concurrent handlers.
type clientSubscriber struct {
	Subscriber
	running sync.WaitGroup
	done    chan struct{}
}

func (s *clientSubscriber) Done() <-chan struct{} { return s.done }

func (c *Client) waitForSubscriber(sub *clientSubscriber) {
	<-sub.Subscriber.Done()
	sub.running.Wait()
	c.mu.Lock()
	delete(c.subscribers, sub)
	c.mu.Unlock()
	close(sub.done)
}

// runHandler calls handle and settles m. After the client has ended it does neither, so a queue message is requeued
// and a request fails when the subscription closes.
func (c *Client) runHandler(ctx context.Context, m *Received, handle func(context.Context, *Received) error) {
	if c.Err() != nil || !c.handlers.TryAdd() {
		return
	}
	defer c.handlers.Done()
	ctx, release := c.withClient(ctx)
	defer release()
	request := *m // handle may change m
	err := handle(ctx, m)
	if err == nil {
		request.Ack()
		return
	}
	if rpc.IsRequest(request.Pattern) {
		_ = c.sendResponse(ctx, &request, Response{Error: err.Error()}) // it fails if handle has already responded
	}
	request.Nack(0)
}

func (c *Client) sendResponse(ctx context.Context, request *Received, response Response) error {
	p, err := NewResponse(request, response)
	if err != nil {
		return err
	}
	return c.bridge.Publish(context.WithoutCancel(ctx), c.identity, p)
}

// Respond answers the requests that match options.Filter, such as "$serve/queries/price". A request
// counts as executed unless handle returns an error, whose text the requester then receives. The
// handler's context ends when the requester stops waiting. Otherwise Respond is like Consume.
func (c *Client) Respond(ctx context.Context, options ConsumeOptions, handle func(context.Context, *Received) (Response, error)) (Subscriber, error) {
	if !strings.HasPrefix(options.Filter, "$serve/") {
		return nil, reason.New(reason.TopicFilterInvalid, "a responder's filter starts with $serve/commands/ or $serve/queries/")
	}
	return c.Consume(ctx, options, func(ctx context.Context, m *Received) error {
		if !m.Expires.IsZero() {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, m.Expires)
			defer cancel()
		}
		request := *m
		response, err := handle(ctx, m)
		if err != nil {
			return err
		}
		response.Executed = response.Error == ""
		return c.sendResponse(ctx, &request, response)
	})
}

// filterSubscription is a subscription of Client.Subscribe.
type filterSubscription struct {
	handle atomic.Pointer[func(Delivery) error]
	// subscriber and err are set before opened is closed.
	opened     chan struct{}
	subscriber Subscriber
	err        error
}

// Subscribe is the simple form of Consume. All handlers of Subscribe run one at a time, as on a
// HandlerQueue, and own the Delivery that they receive. Subscribing to the same filter again only
// replaces its handler. If the gateway ends the subscription, the client ends with the same cause.
func (c *Client) Subscribe(ctx context.Context, filter string, handle func(Delivery) error) error {
	c.mu.Lock()
	f, exists := c.filters[filter]
	if !exists {
		f = &filterSubscription{opened: make(chan struct{})}
		f.handle.Store(&handle)
		c.filters[filter] = f
	}
	c.mu.Unlock()
	if exists {
		if !wait.ForSignal(ctx, f.opened) || ctx.Err() != nil {
			return ctx.Err()
		}
		f.handle.Store(&handle)
		return cmp.Or(f.err, c.Err())
	}

	defer close(f.opened)
	options := ConsumeOptions{SubscribeOptions: SubscribeOptions{Filter: filter, Prefetch: c.prefetch, HandlerQueue: &c.serialQueue}}
	f.subscriber, f.err = c.Consume(ctx, options, func(_ context.Context, m *Received) error { return (*f.handle.Load())(m.Delivery) })
	if f.err != nil {
		c.removeFilter(filter, f)
		return f.err
	}
	go func() {
		<-f.subscriber.Done()
		if err := f.subscriber.Err(); !errors.Is(err, context.Canceled) {
			c.cancel(err)
		}
	}()
	return nil
}

// Unsubscribe ends a subscription of Subscribe. Its handler may still be running.
func (c *Client) Unsubscribe(filter string) {
	c.mu.Lock()
	f := c.filters[filter]
	c.mu.Unlock()
	if f == nil {
		return
	}
	c.removeFilter(filter, f)
	<-f.opened
	if f.err == nil {
		_ = f.subscriber.Close() // the subscription has ended either way
	}
}

func (c *Client) removeFilter(filter string, f *filterSubscription) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.filters[filter] == f {
		delete(c.filters, filter)
	}
}
