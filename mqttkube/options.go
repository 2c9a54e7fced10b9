package mqttkube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/mqttkube/bridge/internal/core/delivery"
	"github.com/mqttkube/bridge/internal/core/env"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Options configures a Gateway. The zero value works, and accepts every client.
type Options struct {
	// Mapper maps topics to patterns and channels.
	Mapper topic.Mapper
	Limits Limits

	// Authenticate decides whether a client may connect. An error without a
	// reason code gives CONNACK 0x86. Nil accepts every client.
	Authenticate func(context.Context, *ClientInfo) (Identity, error)
	// Authorize decides whether a client may use a channel. It must not block or call the
	// gateway. Its results are cached until Gateway.Reauthorize. Nil allows everything.
	Authorize func(Access) bool
	// Observe receives the counts of operations, on the goroutine that performed them.
	// It must not block or call the gateway.
	Observe func(Observation)
	// OnLifecycleEvent receives each connect, disconnect, subscription change, refusal and drop.
	// It may be called concurrently and with locks held, so it must not block or call the gateway.
	OnLifecycleEvent func(LifecycleEvent)
	// PublishInterceptors and DeliveryInterceptors are called in order for each message, until one returns an error.
	PublishInterceptors  []PublishInterceptor
	DeliveryInterceptors []DeliveryInterceptor
	// Logger receives refusals and failures, rate-limited and on a goroutine of its own,
	// so a slow handler delays no client. Nil means slog.Default.
	Logger *slog.Logger

	// QueueAckTimeout is how long a queue message may stay unacknowledged before it is
	// requeued. The default is 30 seconds.
	QueueAckTimeout time.Duration
	// RequestTimeout is how long a command or query waits for its response. The default is 30 seconds.
	RequestTimeout time.Duration
	// PresenceChannel, if set, is the Events channel that receives a JSON event for
	// each connect and disconnect. Clients cannot publish to it.
	PresenceChannel string
	// AckRefused acknowledges and drops an MQTT 3.1.1 publish that is refused permanently,
	// as KubeMQ does, instead of closing the connection.
	AckRefused bool
}

// Limits bounds the resources that clients can use. A zero field means its default.
type Limits struct {
	// Clients is how many clients may be connected; more get CONNACK 0x97. The default is no limit.
	Clients int
	// OfflineSessions is how many persistent sessions may be disconnected: 100,000 by default.
	// At the limit, a client that asks for a new persistent session gets CONNACK 0x97, and the
	// session of a client that disconnects ends at once.
	OfflineSessions int
	// Subscriptions is how many subscriptions one client id may have in its session, and how many
	// through Bridge: 10,000 by default. More get 0x97.
	Subscriptions int
	// ReceiveMaximum is how many of one client's publishes may be unacknowledged: 1024 by
	// default. Past it, an MQTT 5 client is disconnected with 0x93, and an MQTT 3.1.1 client waits.
	ReceiveMaximum int
	// Inflight is how many deliveries to one client may be unacknowledged: 8192 by default.
	Inflight int
	// PendingRequests is how many commands and queries of all clients may await a response:
	// 1024 by default. More get 0x97.
	PendingRequests int
	// SessionBytes bounds the messages that are buffered for one session or Bridge subscription: 64 MiB by default.
	// Past it, events are dropped, and a QoS 1 or 2 subscriber is disconnected with 0x97.
	SessionBytes int
	// TotalBytes bounds the messages that are buffered for all sessions: 256 MiB by default.
	// Near it, the slowest sessions lose their events in the same way.
	TotalBytes int
	// RetainedMessages and RetainedBytes bound the retained messages: 1,000,000 and 256 MiB
	// by default. More get 0x97.
	RetainedMessages int
	RetainedBytes    int
	// CachedRoutes is the number of entries in the cache of mapped topics: 16,384 by default.
	CachedRoutes int
	// SessionExpiry and MessageExpiry cap the intervals that a client asks for: one hour and
	// one day by default.
	SessionExpiry time.Duration
	MessageExpiry time.Duration
}

// buildConfig applies the defaults, and returns an error for each value that is out of range.
func (o Options) buildConfig() (env.Config, error) {
	limits := &o.Limits
	err := errors.Join(
		applyDefault("QueueAckTimeout", &o.QueueAckTimeout, 30*time.Second),
		applyDefault("RequestTimeout", &o.RequestTimeout, 30*time.Second),
		applyDefault("Limits.Clients", &limits.Clients, 0),
		applyDefault("Limits.OfflineSessions", &limits.OfflineSessions, 100_000),
		applyDefault("Limits.Subscriptions", &limits.Subscriptions, 10_000),
		applyDefault("Limits.ReceiveMaximum", &limits.ReceiveMaximum, 1024),
		applyDefault("Limits.Inflight", &limits.Inflight, 8192),
		applyDefault("Limits.PendingRequests", &limits.PendingRequests, 1024),
		applyDefault("Limits.SessionBytes", &limits.SessionBytes, 64<<20),
		applyDefault("Limits.TotalBytes", &limits.TotalBytes, 256<<20),
		applyDefault("Limits.RetainedMessages", &limits.RetainedMessages, 1_000_000),
		applyDefault("Limits.RetainedBytes", &limits.RetainedBytes, 256<<20),
		applyDefault("Limits.CachedRoutes", &limits.CachedRoutes, 16_384),
		applyDefault("Limits.SessionExpiry", &limits.SessionExpiry, time.Hour),
		applyDefault("Limits.MessageExpiry", &limits.MessageExpiry, 24*time.Hour),
	)
	if pattern := o.Mapper.Default; pattern != topic.Events && pattern != topic.Store && pattern != topic.None {
		err = errors.Join(err, fmt.Errorf("the default pattern is %v, and must be events, store or none", pattern))
	}
	if channel := o.PresenceChannel; channel != "" &&
		(topic.CheckChannel(topic.Events, channel) != nil || topic.Reserved(channel) || strings.ContainsAny(channel, "/+#")) {
		err = errors.Join(err, fmt.Errorf("the presence channel %q is not a channel such as mqtt.presence", channel))
	}
	if max(limits.ReceiveMaximum, limits.Inflight) > delivery.MaxPacketID {
		err = errors.Join(err, fmt.Errorf("neither Limits.ReceiveMaximum nor Limits.Inflight may exceed %d", delivery.MaxPacketID))
	}
	return env.Config{
		Mapper: o.Mapper, Limits: env.Limits(o.Limits), Authenticate: o.Authenticate, Authorize: o.Authorize, Observe: o.Observe,
		OnLifecycleEvent: o.OnLifecycleEvent, PublishInterceptors: o.PublishInterceptors, DeliveryInterceptors: o.DeliveryInterceptors,
		QueueAckTimeout: o.QueueAckTimeout, RequestTimeout: o.RequestTimeout, PresenceChannel: o.PresenceChannel, AckRefused: o.AckRefused,
	}, err
}

func applyDefault[T int | time.Duration](name string, value *T, defaultValue T) error {
	if *value < 0 {
		return fmt.Errorf("%s is %v, and must not be negative", name, *value)
	}
	*value = cmp.Or(*value, defaultValue)
	return nil
}
