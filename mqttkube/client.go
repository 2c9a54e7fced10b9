package mqttkube

import (
	"context"
	"errors"
	"sync"

	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/internal/taskgroup"
)

// ErrClientClosed is the error of a Client after Close.
var ErrClientClosed = errors.New("mqttkube: the client is closed")

// Client publishes, subscribes, requests and responds from Go, as one identity on a Bridge. It uses
// QoS 1 throughout. Its methods may be called concurrently, and from its handlers unless they say otherwise.
type Client struct {
	bridge   Bridge
	identity Identity
	// ctx ends with the client, and done is closed when its handlers have returned.
	ctx    context.Context
	cancel context.CancelCauseFunc
	done   chan struct{}
	// session is set by Dial. It holds the client id, the will and the entry in Gateway.Connections.
	session  *Session
	prefetch int
	pipeline *Pipeline

	handlers taskgroup.Group
	// serialQueue runs the handlers of Subscribe.
	serialQueue HandlerQueue

	mu          sync.Mutex
	subscribers map[Subscriber]bool
	// filters holds the subscriptions of Subscribe.
	filters map[string]*filterSubscription
}

// NewClient returns a Client that acts as identity, which the application has authenticated.
// It has no MQTT session, so any number of clients may have the same identity.
func NewClient(bridge Bridge, identity Identity) *Client {
	c := newClient()
	c.start(bridge, identity)
	return c
}

// Dial connects a Client as an MQTT 5 client would connect: Options.Authenticate checks it, it takes
// over its client id, and it may have a will. Its session is always a new one, and ends with the Client.
// gateway is used only to connect: the Client then calls the Gateway behind it. To pass through a wrapper of Bridge, use NewClient.
func Dial(ctx context.Context, gateway Connector, info ClientInfo) (*Client, error) {
	c := newClient()
	info.V311, info.CleanStart, info.SessionExpiry = false, true, 0
	session, err := gateway.Connect(ctx, info, dialOutbox{cancel: c.cancel})
	if err != nil {
		c.cancel(err)
		return nil, err
	}
	c.session, c.prefetch = session, int(info.ReceiveMaximum)
	c.start(&Gateway{registry: session.conn.Registry()}, *session.conn.Identity)
	return c, nil
}

// dialOutbox is the Outbox of a session that neither publishes nor subscribes.
type dialOutbox struct{ cancel context.CancelCauseFunc }

func (o dialOutbox) Disconnect(cause error)        { o.cancel(cause) }
func (dialOutbox) Deliver([]Delivery) (int, error) { return 0, ErrFull }
func (dialOutbox) Acknowledge(Ack)                 {}
func (dialOutbox) Flush()                          {}

func newClient() *Client {
	c := &Client{done: make(chan struct{}), subscribers: map[Subscriber]bool{}, filters: map[string]*filterSubscription{}}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

func (c *Client) start(bridge Bridge, identity Identity) {
	c.bridge, c.identity = bridge, identity
	c.pipeline = NewPipeline(c.ctx, bridge, identity)
	context.AfterFunc(c.ctx, c.releaseResources)
}

// releaseResources ends the subscriptions and the session of a client that has ended.
func (c *Client) releaseResources() {
	defer close(c.done)
	c.handlers.Close()
	cause := c.Err()
	if errors.Is(cause, ErrClientClosed) {
		cause = nil
		c.handlers.Wait() // they can still settle their messages
	}
	c.mu.Lock()
	subscribers := c.subscribers
	c.subscribers = nil
	c.mu.Unlock()
	for subscriber := range subscribers {
		_ = subscriber.Close() // the client has ended either way
	}
	c.pipeline.Flush()
	if c.session != nil {
		c.session.Detach(cause)
	}
	c.handlers.Wait()
}

// Done returns a channel that is closed when the client has ended and its last handler has returned.
func (c *Client) Done() <-chan struct{} { return c.done }

// Err returns nil until the client ends, and then the cause, such as reason.SessionTakenOver.
func (c *Client) Err() error { return context.Cause(c.ctx) }

// Close ends the client and waits for its running handlers, so neither a handler nor a callback of PublishAsync may call it.
// Publishes and requests that are in progress fail; call Flush first to complete those of PublishAsync.
func (c *Client) Close() error {
	c.cancel(ErrClientClosed)
	<-c.done
	return nil
}

// withClient returns a context like ctx that also ends with the client. It is a child of c.ctx, so that it
// has ended before the gateway publishes the will, and a blocked publish cannot follow that.
func (c *Client) withClient(ctx context.Context) (context.Context, func()) {
	if ctx.Err() != nil {
		return ctx, func() {}
	}
	merged, cancel := context.WithCancelCause(env.WithValues(c.ctx, ctx))
	cancelDeadline := func() {}
	if deadline, ok := ctx.Deadline(); ok {
		merged, cancelDeadline = context.WithDeadline(merged, deadline)
	}
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			cancel(context.Cause(ctx))
		}
	})
	return merged, func() {
		stop()
		cancelDeadline()
		cancel(nil)
	}
}

// Publish sends a payload, and returns nil once the bus has it. If ctx has already ended, it
// sends nothing. If ctx ends later, it returns at once; the error then wraps
// ErrOutcomeUnknown if the message may still reach the bus.
func (c *Client) Publish(ctx context.Context, topic string, payload []byte) error {
	return c.Send(ctx, Publication{Topic: []byte(topic), Payload: payload})
}

// Send is Publish with properties, expiry and the retain flag.
func (c *Client) Send(ctx context.Context, p Publication) error {
	ctx, release := c.withClient(ctx)
	defer release()
	p.QoS = 1
	return c.bridge.Publish(ctx, c.identity, p)
}

// PublishAsync is Send without waiting for the result, which is passed to done; see Pipeline.Publish.
// Its messages keep their order among themselves, but not relative to those of Send.
func (c *Client) PublishAsync(p Publication, done func(error)) {
	p.QoS = 1
	c.pipeline.Publish(p, done)
}

// Flush waits for the results of all calls of PublishAsync.
func (c *Client) Flush() { c.pipeline.Flush() }

// Request sends a command or query, such as "queries/price", and waits for its response. A
// responder's failure is a Response whose Executed is false; see Response.Err. If there is no
// response, the error wraps ErrNoResponder, context.DeadlineExceeded or the cause of a refusal.
func (c *Client) Request(ctx context.Context, topic string, payload []byte) (Response, error) {
	return c.SendRequest(ctx, Publication{Topic: []byte(topic), Payload: payload})
}

// SendRequest is Request with properties, which a native responder receives as tags.
func (c *Client) SendRequest(ctx context.Context, request Publication) (Response, error) {
	ctx, release := c.withClient(ctx)
	defer release()
	request.QoS = 1
	return c.bridge.Request(ctx, c.identity, request)
}
