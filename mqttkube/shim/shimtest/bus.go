package shimtest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// The wrappers in this file pass every context on unchanged, in both directions,
// because backend.Decline has no effect on a derived context.

// prefixedBackend adds a prefix to every channel, so that a case can use any name,
// and even the filter #, on a shared bus. A channel that already has the prefix is
// not changed, which lets a case reach the length limit exactly.
type prefixedBackend struct {
	backend.Backend
	prefix string
}

// addPrefix returns the name of channel on the bus, and the prefix that it added, if any.
func (b *prefixedBackend) addPrefix(channel string) (busChannel, added string) {
	if strings.HasPrefix(channel, b.prefix) {
		return channel, ""
	}
	return b.prefix + channel, b.prefix
}

func (b *prefixedBackend) Publish(ctx context.Context, pattern topic.Pattern, batch []backend.Message) []error {
	renamed := slices.Clone(batch)
	for i := range renamed {
		renamed[i].Channel, _ = b.addPrefix(batch[i].Channel)
	}
	errs := b.Backend.Publish(ctx, pattern, renamed)
	for i := range renamed {
		batch[i].Sequence, batch[i].Time = renamed[i].Sequence, renamed[i].Time
	}
	return errs
}

func (b *prefixedBackend) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (func(), error) {
	var added string
	source.Channel, added = b.addPrefix(source.Channel)
	return b.Backend.Subscribe(ctx, source, func(ctx context.Context, messages []backend.Message) {
		renamed := slices.Clone(messages)
		for i := range renamed {
			renamed[i].Channel = strings.TrimPrefix(messages[i].Channel, added)
		}
		handle(ctx, renamed)
	})
}

func (b *prefixedBackend) Consume(ctx context.Context, channel string) (backend.Consumer, error) {
	busChannel, _ := b.addPrefix(channel)
	consumer, err := b.Backend.Consume(ctx, busChannel)
	if err != nil {
		return nil, err
	}
	return prefixedConsumer{Consumer: consumer, channel: channel}, nil
}

func (b *prefixedBackend) Request(
	ctx context.Context, pattern topic.Pattern, request *backend.Message, done func(backend.Response, error),
) error {
	renamed := *request
	renamed.Channel, _ = b.addPrefix(request.Channel)
	return b.Backend.Request(ctx, pattern, &renamed, done)
}

func (b *prefixedBackend) Respond(ctx context.Context, source backend.Source, handle backend.Responder) (func(), error) {
	var added string
	source.Channel, added = b.addPrefix(source.Channel)
	return b.Backend.Respond(ctx, source, func(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
		renamed := *request
		renamed.Channel = strings.TrimPrefix(request.Channel, added)
		handle(ctx, &renamed, reply)
	})
}

// prefixedConsumer sets the channel of each message to the name that was passed to Consume.
type prefixedConsumer struct {
	backend.Consumer
	channel string
}

func (c prefixedConsumer) Receive(ctx context.Context, limit int) ([]backend.Job, error) {
	jobs, err := c.Consumer.Receive(ctx, limit)
	for i := range jobs {
		jobs[i].Channel = c.channel
	}
	return jobs, err
}

// errInjected is the error of a call that controlledBackend fails. No client may see its text.
var errInjected = errors.New("bus-internal-detail")

// controlledBackend is the back end of one gateway. A case can count, fail and block its calls.
type controlledBackend struct {
	backend.Backend
	features backend.Features

	// failCalls makes every new call but Respond fail, and failEvents only Publish on Events.
	failCalls, failEvents atomic.Bool
	// publishLock blocks store and queue publishes while it is write-locked, and blockedCount counts them.
	publishLock  sync.RWMutex
	blockedCount atomic.Int64
	// sentCount counts the messages and requests of clients that were passed on to the bus.
	sentCount atomic.Int64
	// subscriptionCount counts the open Events subscriptions, and consumerCount the open consumers.
	subscriptionCount, consumerCount atomic.Int64
}

func (b *controlledBackend) Features() backend.Features { return b.features }

func (b *controlledBackend) Ready() error {
	if b.failCalls.Load() {
		return errInjected
	}
	return b.Backend.Ready()
}

func (b *controlledBackend) Publish(ctx context.Context, pattern topic.Pattern, batch []backend.Message) []error {
	if pattern != topic.Events {
		b.blockedCount.Add(1)
		b.publishLock.RLock()
		b.blockedCount.Add(-1)
		b.publishLock.RUnlock()
	}
	if b.failCalls.Load() || pattern == topic.Events && b.failEvents.Load() {
		return backend.FailAll(len(batch), errInjected)
	}
	for i := range batch {
		if batch[i].Sender != "" && batch[i].Topic != "" { // excludes the gateway's own records
			b.sentCount.Add(1)
		}
	}
	return b.Backend.Publish(ctx, pattern, batch)
}

func (b *controlledBackend) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (func(), error) {
	if b.failCalls.Load() {
		return nil, errInjected
	}
	stop, err := b.Backend.Subscribe(ctx, source, handle)
	if err != nil || source.Pattern != topic.Events {
		return stop, err
	}
	b.subscriptionCount.Add(1)
	return sync.OnceFunc(func() {
		stop()
		b.subscriptionCount.Add(-1)
	}), nil
}

func (b *controlledBackend) Consume(ctx context.Context, channel string) (backend.Consumer, error) {
	if b.failCalls.Load() {
		return nil, errInjected
	}
	b.consumerCount.Add(1)
	consumer, err := b.Backend.Consume(ctx, channel)
	if err != nil {
		b.consumerCount.Add(-1)
		return nil, err
	}
	return countedConsumer{Consumer: consumer, openCount: &b.consumerCount}, nil
}

func (b *controlledBackend) Request(
	ctx context.Context, pattern topic.Pattern, request *backend.Message, done func(backend.Response, error),
) error {
	if b.failCalls.Load() {
		return errInjected
	}
	b.sentCount.Add(1)
	return b.Backend.Request(ctx, pattern, request, done)
}

// countedConsumer decrements openCount once Close has returned.
type countedConsumer struct {
	backend.Consumer
	openCount *atomic.Int64
}

func (c countedConsumer) Close() error {
	defer c.openCount.Add(-1)
	return c.Consumer.Close()
}
