package shim

import (
	"context"
	"iter"
	"maps"
	"time"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Identity says who a client is. It is the result of Options.Authenticate, or an argument
// of a Bridge call.
type Identity struct {
	// ClientID is the MQTT client id. The gateway sets it in the result of Options.Authenticate.
	ClientID string
	// Subject owns the session: no other subject can resume it or take it over.
	Subject string
	// Username is the verified user name. The gateway never copies it from CONNECT, where it is only a claim.
	Username string
	// Attributes holds the application's own data, such as a tenant or a role.
	Attributes Attributes
	// Expires is when the client's connection or subscriptions end, with 0xA0. Zero means never.
	Expires time.Time
}

// Attributes is an immutable set of key-value pairs. The zero value is empty. Unlike a map, it keeps Identity comparable.
type Attributes struct{ values *map[string]string }

// NewAttributes returns a copy of values.
func NewAttributes(values map[string]string) Attributes {
	return Attributes{values: new(maps.Clone(values))}
}

// Get returns the value of key, or "".
func (a Attributes) Get(key string) string { return a.toMap()[key] }

// All iterates over the pairs in no particular order.
func (a Attributes) All() iter.Seq2[string, string] { return maps.All(a.toMap()) }

// Equal reports whether a and b have the same pairs.
func (a Attributes) Equal(b Attributes) bool { return maps.Equal(a.toMap(), b.toMap()) }

func (a Attributes) toMap() map[string]string {
	if a.values == nil {
		return nil
	}
	return *a.values
}

// Access describes a client's use of a channel, for Options.Authorize and for interceptors.
type Access struct {
	ClientID string
	Pattern  topic.Pattern
	// Channel holds wildcards only when a client subscribes with them. Allowing it
	// then means that the client may read some matching channel; each channel is
	// authorized again before a message is delivered from it.
	Channel string
	// Write is true to publish or request, and false to subscribe, consume or respond.
	Write bool
	// Identity is the client's identity. The gateway always sets it, and it must not be modified.
	Identity *Identity
}

// PublishInterceptor inspects or changes a message after it is authorized, and before it
// is retained or sent to the bus. It sees the publishes, wills, requests and responses of
// every host and of Bridge. It must not block or call the gateway.
//
// It may replace p.Payload, p.Properties, p.Expiry and p.Retain, but must not write to the
// borrowed bytes. An error refuses the message, with the code that reason.Of returns. ctx has
// the values of the context that was passed to Connect or to the Bridge call.
type PublishInterceptor func(ctx context.Context, access Access, p *Publication) error

// DeliveryInterceptor inspects or changes one subscriber's copy of a message, just before it
// is sent. It sees live, stored, queued and retained messages, requests and replies, and it
// may see a message again if that has to be resent. It must not block or call the gateway.
//
// It may replace d.Payload and d.Properties, but must not write to the borrowed bytes. An
// error withholds the message from this subscriber; a queue message then stays in its queue.
// ctx has the values of the context that was passed to Connect or to the Bridge call.
type DeliveryInterceptor func(ctx context.Context, access Access, d *Delivery) error
