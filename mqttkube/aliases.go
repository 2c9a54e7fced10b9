package mqttkube

import (
	"context"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/metrics"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// The types of package [backend], the contract of a message bus.
type (
	// Backend is a message bus.
	Backend = backend.Backend
	// Consumer receives leased messages from one queue.
	Consumer = backend.Consumer
	// Features declares the optional capabilities of a Backend.
	Features = backend.Features
	// From is the kind of a Start.
	From = backend.From
	// Handler receives events or stored events from a Backend.
	Handler = backend.Handler
	// Job is a queue message with its lease.
	Job = backend.Job
	// Lease identifies one delivery of a Job.
	Lease = backend.Lease
	// Message is a message on the bus.
	Message = backend.Message
	// Native holds the fields of a message from a KubeMQ client.
	Native = backend.Native
	// Responder receives requests from a Backend.
	Responder = backend.Responder
	// ResponderError is the failure that a responder reported.
	ResponderError = backend.ResponderError
	// Response is the response to a command or query.
	Response = backend.Response
	// Source selects the messages of a bus subscription.
	Source = backend.Source
	// Start is a position in a store channel.
	Start = backend.Start
)

// The types of package [shim], the contract of a host.
type (
	// Access describes a client's use of a channel.
	Access = shim.Access
	// Ack is a PUBACK, PUBREC, PUBREL or PUBCOMP packet.
	Ack = shim.Ack
	// Attributes holds an application's own data about a client.
	Attributes = shim.Attributes
	// ClientInfo holds the fields of a CONNECT packet.
	ClientInfo = shim.ClientInfo
	// Delivery is a PUBLISH packet to a client.
	Delivery = shim.Delivery
	// DeliveryInterceptor inspects or changes a message on its way to a subscriber.
	DeliveryInterceptor = shim.DeliveryInterceptor
	// Grant is one entry of a SUBACK packet.
	Grant = shim.Grant
	// Identity says who a client is.
	Identity = shim.Identity
	// Outbox is the output buffer of one connection.
	Outbox = shim.Outbox
	// Publication is a PUBLISH packet from a client.
	Publication = shim.Publication
	// PublishInterceptor inspects or changes a message on its way to the bus.
	PublishInterceptor = shim.PublishInterceptor
	// Subscription is one topic filter of a SUBSCRIBE packet.
	Subscription = shim.Subscription
	// Terms holds the fields of a CONNACK packet.
	Terms = shim.Terms
)

// The types of package [metrics].
type (
	// ActiveSubscription describes a granted subscription.
	ActiveSubscription = metrics.ActiveSubscription
	// Connection describes a connected client.
	Connection = metrics.Connection
	// LifecycleEvent reports a change in a client's state.
	LifecycleEvent = metrics.LifecycleEvent
	// Observation reports a count of operations.
	Observation = metrics.Observation
	// Operation is a kind of work that a gateway does.
	Operation = metrics.Operation
	// Stats is a snapshot of a gateway's gauges.
	Stats = metrics.Stats
	// Status is the result of an operation.
	Status = metrics.Status
)

// The errors of packages [backend] and [shim].
var (
	ErrOutcomeUnknown = backend.ErrOutcomeUnknown
	ErrNoResponder    = backend.ErrNoResponder
	ErrFull           = shim.ErrFull
)

// The constants of packages [backend] and [metrics].
const (
	RetainChannel = backend.RetainChannel

	FromNew      = backend.FromNew
	FromFirst    = backend.FromFirst
	FromLast     = backend.FromLast
	FromSequence = backend.FromSequence
	FromTime     = backend.FromTime

	StatusSuccess = metrics.StatusSuccess
	StatusError   = metrics.StatusError
	StatusDropped = metrics.StatusDropped

	OpPublishEvents   = metrics.OpPublishEvents
	OpPublishStore    = metrics.OpPublishStore
	OpPublishQueues   = metrics.OpPublishQueues
	OpCommand         = metrics.OpCommand
	OpQuery           = metrics.OpQuery
	OpDeliverEvents   = metrics.OpDeliverEvents
	OpDeliverStore    = metrics.OpDeliverStore
	OpDeliverQueues   = metrics.OpDeliverQueues
	OpResponse        = metrics.OpResponse
	OpPublishOther    = metrics.OpPublishOther
	OpConnect         = metrics.OpConnect
	OpSubscribe       = metrics.OpSubscribe
	OpDeliverTag      = metrics.OpDeliverTag
	OpRetain          = metrics.OpRetain
	OpDeliverRetained = metrics.OpDeliverRetained
	OpServe           = metrics.OpServe
	OpReplay          = metrics.OpReplay
	OpPresence        = metrics.OpPresence
)

// Answer calls [backend.Answer].
func Answer(answer func(ctx context.Context, request Message) (Response, error)) Responder {
	return backend.Answer(answer)
}

// NewAttributes calls [shim.NewAttributes].
func NewAttributes(values map[string]string) Attributes { return shim.NewAttributes(values) }

// Operations calls [metrics.Operations].
func Operations() []Operation { return metrics.Operations() }
