package native

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/batchqueue"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// backlogEntryBytes estimates the memory that a buffered message uses in addition to its encoding.
	backlogEntryBytes = 48
	// backlogReleaseInterval is how many messages are sent between two updates of the backlog size.
	backlogReleaseInterval = 256
)

// Stream is the transport's side of a subscription. Messages are borrowed. The Send methods may block.
type Stream interface {
	// SendReady tells the client that it receives all messages published from now on.
	SendReady() error
	SendStoreEvent(*backend.Message) error
	// EncodeEvent and EncodeRequest are called concurrently. Their results are buffered for SendEncoded.
	EncodeEvent(*backend.Message) []byte
	EncodeRequest(ctx context.Context, pattern topic.Pattern, request *backend.Message, replyChannel string) []byte
	SendEncoded([]byte) error
}

// Subscriber is a subscription to events, store events, commands or queries.
type Subscriber struct {
	call   *Call
	access shim.Access
	source backend.Source
	stream Stream
	// backlog buffers events and requests, so that their publishers never wait for the client.
	backlog *batchqueue.Queue[[]byte]
	// backlogBytes includes the messages that are being sent. It is negative after discardBacklog.
	backlogBytes atomic.Int64
}

// NewSubscriber authorizes access, which is a read access.
func NewSubscriber(call *Call, access shim.Access, stream Stream) (*Subscriber, error) {
	// KubeMQ requires a new client id for each store subscription, so "<id>--<suffix>" may act as "<id>". This
	// grants nothing: the subscriber must pass every check as "<id>", and no other client sees its id.
	base := access
	base.ClientID, _, _ = strings.CutLast(access.ClientID, "--")
	if access.Pattern == topic.Store && base != access && base.ClientID != "" && call.checkAccess(base) == nil {
		access = base
	} else if err := call.Authorize(access); err != nil {
		return nil, err
	}
	access.Identity = call.LookupIdentity(access.ClientID)
	return &Subscriber{call: call, access: access, stream: stream}, nil
}

// Serve subscribes on the bus, and sends messages until the call ends. group may be empty; start applies only to Store.
func (s *Subscriber) Serve(group string, start backend.Start) error {
	s.source = backend.Source{Pattern: s.access.Pattern, Channel: s.access.Channel, Start: start}
	switch {
	case len(group) > maxNameBytes:
		return errNameTooLong
	case s.source.Pattern != topic.Store:
		s.source.Group = group
		return s.serveBuffered()
	case group != "":
		return s.serveStoreGroup(group)
	}
	return s.serveStore()
}

func (s *Subscriber) serveBuffered() (err error) {
	s.backlog = batchqueue.New[[]byte](math.MaxInt, math.MaxInt) // enqueueMessage enforces the limits
	defer s.discardBacklog()
	var stop func()
	if s.source.Pattern == topic.Events {
		stop, err = s.call.service.bus.Subscribe(s.call.Context, s.source, s.handleEvents)
	} else {
		stop, err = s.call.service.bus.Respond(s.call.Context, s.source, s.handleRequest)
	}
	if err != nil {
		return err
	}
	defer stop()
	if err := s.stream.SendReady(); err != nil {
		return err
	}
	var batch [][]byte
	for {
		batch, err = s.backlog.Take(s.call.Context, batch)
		if err != nil {
			return err
		}
		for chunk := range slices.Chunk(batch, backlogReleaseInterval) {
			sentBytes := 0
			for _, encoded := range chunk {
				if err := s.stream.SendEncoded(encoded); err != nil {
					return err
				}
				sentBytes += len(encoded) + backlogEntryBytes
			}
			clear(chunk)
			s.addBacklogBytes(-int64(sentBytes))
		}
	}
}

func (s *Subscriber) handleEvents(ctx context.Context, messages []backend.Message) {
	if s.authorizeDelivery(messages[0].Channel) {
		for i := range messages {
			s.enqueueMessage(s.stream.EncodeEvent(&messages[i]))
		}
	} else if s.source.Group != "" {
		backend.Decline(ctx)
	}
}

func (s *Subscriber) handleRequest(ctx context.Context, request *backend.Message, reply func(backend.Response)) {
	if !s.authorizeDelivery(request.Channel) {
		backend.Decline(ctx)
		return
	}
	replyChannel := "_INBOX." + rand.Text()
	inboxes := &s.call.service.inboxes
	inboxes.Store(replyChannel, &Inbox{Context: ctx, Reply: reply, subject: s.access.Identity.Subject})
	context.AfterFunc(ctx, func() { inboxes.Delete(replyChannel) })
	s.enqueueMessage(s.stream.EncodeRequest(ctx, s.source.Pattern, request, replyChannel))
}

// authorizeDelivery reports whether the call is active and may read channel. A denial
// cancels the call, unless the subscription has wildcards that match other channels.
func (s *Subscriber) authorizeDelivery(channel string) bool {
	access := s.access
	access.Channel = channel
	isAllowed := s.call.Context.Err() == nil && s.call.PolicyAllows(access)
	if !isAllowed && channel == s.access.Channel {
		s.call.Cancel(errDenied)
	}
	return isAllowed
}

// totalBacklog counts the bytes buffered for all subscribers, and the subscribers that have any.
type totalBacklog struct{ bytes, subscriberCount atomic.Int64 }

// enqueueMessage buffers encoded, or cancels the call if that would exceed SubscriberBytes.
// While the total backlog exceeds four times that limit, each subscriber is limited to an
// equal share of that amount. An empty backlog accepts a message of any size.
func (s *Subscriber) enqueueMessage(encoded []byte) {
	limit, total := int64(s.call.service.options.SubscriberBytes), &s.call.service.backlog
	if total.bytes.Load() > 4*limit {
		limit = min(limit, 4*limit/max(total.subscriberCount.Load(), 1))
	}
	size := int64(len(encoded) + backlogEntryBytes)
	if current := s.backlogBytes.Load(); current > 0 && current+size > limit {
		s.call.Cancel(errSlowSubscriber)
	} else if s.call.Context.Err() == nil {
		s.addBacklogBytes(size)
		s.backlog.Push(encoded, 0)
	}
}

// addBacklogBytes adds delta, which is not zero, to backlogBytes and to the total backlog.
func (s *Subscriber) addBacklogBytes(delta int64) {
	total := &s.call.service.backlog
	switch current := s.backlogBytes.Add(delta); {
	case current < 0: // a handler is still running after discardBacklog
		return
	case current == 0:
		total.subscriberCount.Add(-1)
	case current == delta:
		total.subscriberCount.Add(1)
	}
	total.bytes.Add(delta)
}

// discardBacklog frees the buffered messages, and removes the subscriber from the total backlog.
func (s *Subscriber) discardBacklog() {
	service := s.call.service
	if errors.Is(context.Cause(s.call.Context), errSlowSubscriber) {
		service.log.Warn("grpc.slow_subscriber", "client", s.access.ClientID, "channel", s.access.Channel)
	}
	if remaining := s.backlogBytes.Swap(math.MinInt64); remaining > 0 {
		service.backlog.bytes.Add(-remaining)
		service.backlog.subscriberCount.Add(-1)
	}
	_, _ = s.backlog.TryTake(nil)
}

// Inbox is a request that was sent to one responder. Its reply channel is random, so no other client can respond.
type Inbox struct {
	// Context is the context of the request, and Reply sends its response.
	Context context.Context
	Reply   func(backend.Response)
	subject string
}

// TakeInbox removes and returns the inbox of replyChannel, or nil if there is none.
// It fails unless clientID has the subject of the responder that received the request.
func TakeInbox(call *Call, clientID, replyChannel string) (*Inbox, error) {
	identity, err := call.resolveIdentity(clientID)
	value, found := call.service.inboxes.Load(replyChannel)
	if err != nil || !found {
		return nil, err
	}
	inbox := value.(*Inbox)
	if inbox.subject != identity.Subject {
		call.logRefusal(errDenied, clientID)
		return nil, errDenied
	}
	if !call.service.inboxes.CompareAndDelete(replyChannel, inbox) {
		return nil, nil
	}
	return inbox, nil
}
