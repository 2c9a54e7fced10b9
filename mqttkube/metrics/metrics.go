// Package metrics defines what a gateway reports about itself: the observations
// that Options.Observe receives, and the results of Gateway.Stats and
// Gateway.Connections. Package admin exports them to Prometheus.
package metrics

import (
	"fmt"
	"time"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Observation reports Count operations of one kind that ended with the same status.
type Observation struct {
	Operation Operation
	Status    Status
	Count     int
	// Duration is the round-trip time of a command or query. It is also set on the
	// OpResponse with a Count of zero that follows, to the time spent queueing the reply.
	Duration time.Duration
}

// Operation is a kind of work that a gateway does. Values count up from zero.
type Operation uint8

// The operations. The first five are in the order of package topic's patterns.
const (
	OpPublishEvents Operation = iota
	OpPublishStore
	OpPublishQueues
	OpCommand
	OpQuery
	OpDeliverEvents
	OpDeliverStore
	OpDeliverQueues
	OpResponse        // a reply delivered to the client that sent the request
	OpPublishOther    // a publish that maps to none of the five patterns
	OpConnect         // a CONNECT packet
	OpSubscribe       // one filter of a SUBSCRIBE packet
	OpDeliverTag      // a native client's tag that was omitted because MQTT does not allow it
	OpRetain          // an event that sets or clears a retained message
	OpDeliverRetained // a retained message sent to a new subscription
	OpServe           // a request delivered to a $serve subscriber
	OpReplay          // a store subscription with a start position
	OpPresence        // an event on Options.PresenceChannel
)

var operationNames = [...]string{
	"publish_events", "publish_store", "publish_queues", "rpc_command", "rpc_query",
	"deliver_events", "deliver_store", "deliver_queues", "rpc_response", "publish_other",
	"connect", "subscribe", "deliver_tag", "retain", "deliver_retained", "serve", "replay", "presence",
}

// OperationCount is the number of operations.
const OperationCount = len(operationNames)

// Operations lists every Operation, in order.
func Operations() []Operation {
	all := make([]Operation, OperationCount)
	for i := range all {
		all[i] = Operation(i)
	}
	return all
}

// String returns the value for a metric label, such as "publish_events".
func (o Operation) String() string { return lookUpName(operationNames[:], "operation", uint8(o)) }

// Status is the result of an operation.
type Status uint8

// The statuses.
const (
	StatusSuccess Status = iota
	StatusError          // the operation was refused or failed
	StatusDropped        // a subscriber did not receive the message
)

// String returns "success", "error" or "dropped".
func (s Status) String() string {
	return lookUpName([]string{"success", "error", "dropped"}, "status", uint8(s))
}

func lookUpName(names []string, kind string, value uint8) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", kind, value)
}

// Stats is a snapshot of a gateway's gauges.
type Stats struct {
	Connections     int
	OfflineSessions int
	PendingRequests int
	// HeldBytes is the memory of the messages that are buffered for all sessions.
	HeldBytes        int
	RetainedMessages int
	RetainedBytes    int
}

// Connection describes a connected client.
type Connection struct {
	ClientID      string
	V311          bool
	Username      string
	RemoteAddr    string
	ConnectedAt   time.Time
	CleanStart    bool
	Subscriptions []ActiveSubscription
}

// ActiveSubscription describes a granted subscription.
type ActiveSubscription struct {
	Filter  string
	QoS     byte
	Pattern topic.Pattern
	Channel string
	// Group is the $share group.
	Group string
}
