package metrics

import "github.com/mqttkube/bridge/mqttkube/topic"

// LifecycleEvent reports one change in a client's state, or one message that was refused or dropped.
type LifecycleEvent struct {
	Kind     LifecycleKind
	ClientID string
	// Topic is the topic or filter concerned, if any. Pattern and Channel are valid if Channel is not empty.
	Topic   string
	Pattern topic.Pattern
	Channel string
	// Err is the cause of a refusal, drop or abnormal disconnect. reason.Of returns its code.
	Err error
}

// LifecycleKind is the kind of a LifecycleEvent.
type LifecycleKind uint8

// The kinds of LifecycleEvent. The first four concern MQTT sessions, which Bridge does not have.
const (
	Connected LifecycleKind = iota
	ConnectRefused
	Disconnected
	SessionEnded
	Subscribed
	SubscribeRefused
	Unsubscribed // also reported for each subscription of a session that ends
	PublishRefused
	DeliveryDropped
)

// String returns a name such as "publish_refused".
func (k LifecycleKind) String() string {
	return lookUpName([]string{
		"connected", "connect_refused", "disconnected", "session_ended",
		"subscribed", "subscribe_refused", "unsubscribed", "publish_refused", "delivery_dropped",
	}, "lifecycle", uint8(k))
}
