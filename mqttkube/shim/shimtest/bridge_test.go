package shimtest_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

func TestReferenceBrokerPassesBridgeProfile(t *testing.T) {
	shimtest.RunBridge(t, shimtest.BridgeHarness{Broker: startBroker})
}

// faultyBridge violates the contract of the Bridge that it wraps. A nil hook changes nothing.
type faultyBridge struct {
	mqttkube.Bridge
	publish func(ctx context.Context, next mqttkube.Bridge, sender mqttkube.Identity, p mqttkube.Publication) error
	// filterMessage may change m, and returns false to drop it.
	filterMessage func(m *mqttkube.Received) bool
	editOptions   func(*mqttkube.SubscribeOptions)
	ignoreClose   bool
}

func (b faultyBridge) Publish(ctx context.Context, sender mqttkube.Identity, messages ...mqttkube.Publication) error {
	if b.publish == nil {
		return b.Bridge.Publish(ctx, sender, messages...)
	}
	return b.publish(ctx, b.Bridge, sender, messages[0]) // the reference broker passes one message in each call
}

func (b faultyBridge) Subscribe(
	ctx context.Context, identity mqttkube.Identity, options mqttkube.SubscribeOptions, handle mqttkube.MessageHandler,
) (mqttkube.Subscriber, error) {
	if b.editOptions != nil {
		b.editOptions(&options)
	}
	subscriber, err := b.Bridge.Subscribe(ctx, identity, options, func(ctx context.Context, m *mqttkube.Received) {
		if b.filterMessage == nil || b.filterMessage(m) {
			handle(ctx, m)
		}
	})
	if err == nil && b.ignoreClose {
		subscriber = unclosableSubscriber{Subscriber: subscriber}
	}
	return subscriber, err
}

type unclosableSubscriber struct{ mqttkube.Subscriber }

func (unclosableSubscriber) Close() error { return nil }

type nackAsAckSettler struct{ mqttkube.Settler }

func (s nackAsAckSettler) Nack(time.Duration) { s.Ack() }

func publishWithoutWaiting(ctx context.Context, next mqttkube.Bridge, sender mqttkube.Identity, p mqttkube.Publication) error {
	mqttkube.NewPipeline(ctx, next, sender).Publish(p, nil)
	return nil
}

func publishWithoutReasonCode(ctx context.Context, next mqttkube.Bridge, sender mqttkube.Identity, p mqttkube.Publication) error {
	if next.Publish(ctx, sender, p) != nil {
		return errors.New("the publish failed")
	}
	return nil
}

func ackOnReceipt(m *mqttkube.Received) bool {
	m.Ack()
	return true
}

const timeoutText = "timeout after"

var faultyBridges = []struct {
	name, detectedBy, expectedText string
	bridge                         faultyBridge
}{
	{"acknowledges early", "acks/after-bus-accepts/v5", "before the bus accepted", faultyBridge{publish: publishWithoutWaiting}},
	{"acknowledges early in MQTT 3.1.1", "acks/after-bus-accepts/v311", "before the bus accepted", faultyBridge{publish: publishWithoutWaiting}},
	{"hides bus failures", "acks/none-when-bus-fails/v311", "expected a failure", faultyBridge{publish: publishWithoutWaiting}},
	{"drops reason codes", "refusals/puback-codes", "is 0x80", faultyBridge{publish: publishWithoutReasonCode}},
	{"acknowledges on receipt", "queues/removed-by-puback", timeoutText, faultyBridge{filterMessage: ackOnReceipt}},
	{"never redelivers", "queues/redelivered/connection-lost", timeoutText, faultyBridge{filterMessage: ackOnReceipt}},
	{"treats Nack as Ack", "queues/redelivered/failure-puback", timeoutText, faultyBridge{filterMessage: func(m *mqttkube.Received) bool {
		m.Settler = nackAsAckSettler{Settler: m.Settler}
		return true
	}}},
	{"drops a stored event", "store/slow-subscriber-receive-maximum", `expected "300"`, faultyBridge{
		filterMessage: func(m *mqttkube.Received) bool { return string(m.Payload) != "300" },
	}},
	{"drops properties", "properties/from-tags", "the user properties", faultyBridge{filterMessage: func(m *mqttkube.Received) bool {
		m.Properties = nil
		return true
	}}},
	{"ignores the replay position", "store/replay", timeoutText, faultyBridge{
		editOptions: func(options *mqttkube.SubscribeOptions) { options.Properties = nil },
	}},
	{"leaks subscriptions", "subscriptions/unsubscribe", timeoutText, faultyBridge{ignoreClose: true}},
}

func TestKitDetectsFaultyBridges(t *testing.T) {
	var running []<-chan error
	for _, row := range faultyBridges {
		h := shimtest.BridgeHarness{Broker: func(bridge mqttkube.Bridge, listener net.Listener) (func(context.Context) error, error) {
			row.bridge.Bridge = bridge
			return startBroker(row.bridge, listener)
		}}
		if row.expectedText == timeoutText {
			h.Timeout = 3 * time.Second
		}
		result := make(chan error, 1)
		go func() { result <- shimtest.CheckBridge(t, h, row.detectedBy) }()
		running = append(running, result)
	}
	for i, row := range faultyBridges {
		if err := <-running[i]; err == nil || !strings.Contains(err.Error(), row.expectedText) {
			t.Errorf("%s: %s returned %v, expected a failure that contains %q", row.name, row.detectedBy, err, row.expectedText)
		}
	}
}

func TestExceptionSkipsOnlyItsCase(t *testing.T) {
	startErr := errors.New("the broker did not start")
	h := shimtest.BridgeHarness{
		Broker:     func(mqttkube.Bridge, net.Listener) (func(context.Context) error, error) { return nil, startErr },
		Exceptions: map[string]string{"order/per-client/v5": "the hook is asynchronous"},
	}
	if err := shimtest.CheckBridge(t, h, "order/per-client/v5"); err != nil {
		t.Errorf("the excepted case returned %v, expected nil", err)
	}
	if err := shimtest.CheckBridge(t, h, "order/per-client/v311"); !errors.Is(err, startErr) {
		t.Errorf("another case returned %v, expected %v", err, startErr)
	}
}

func TestInvalidExceptionIsAnError(t *testing.T) {
	for name, reason := range map[string]string{"order/per-client": "only a prefix", "store/replay": ""} {
		h := shimtest.BridgeHarness{Broker: startBroker, Exceptions: map[string]string{name: reason}}
		if err := shimtest.CheckBridge(t, h, "subscriptions/wildcard"); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("got %v, expected an error that names %q", err, name)
		}
	}
}
