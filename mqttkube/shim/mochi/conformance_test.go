package mochi_test

import (
	"context"
	"net"
	"testing"

	"github.com/mochi-mqtt/server/v2/hooks/auth"

	"github.com/mqttkube/bridge/internal/testutil/testbus"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/shim/mochi"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

func newHarness(t *testing.T, options mochi.Options) shimtest.Harness {
	return shimtest.Harness{
		Features: testbus.ReadDocumentedFeatures(t, "shim/mochi"),
		Host: func(gateway mqttkube.Connector, listener net.Listener) (func(context.Context) error, error) {
			broker := newBroker()
			return serveBroker(broker, listener, new(auth.AllowHook), mochi.NewHook(broker, gateway, options))
		},
	}
}

func TestConformance(t *testing.T) { testbus.RunShimKit(t, newHarness(t, mochi.Options{})) }

// With local topics, mochi and the gateway divide the packet ids between them.
func TestConformanceWithLocalTopics(t *testing.T) {
	t.Parallel()
	for _, prefix := range []string{"qos2/", "acks/", "queues/packet-ids", "queues/acknowledged"} {
		requireNoError(t, shimtest.Check(t, newHarness(t, mochi.Options{Local: []string{"local"}}), prefix))
	}
}

// The kit skips the features that docs/hosts.md lists as unsupported. This test checks that those really fail.
func TestUnsupportedFeaturesFail(t *testing.T) {
	t.Parallel()
	h := newHarness(t, mochi.Options{})
	documented := h.Features
	h.Features = shimtest.Features{DisconnectCodes: true, InvalidUTF8: true, EmptyWill: true, ShortDisconnect: true}
	for name, isSupported := range map[string]bool{
		"protocol/too-large": documented.DisconnectCodes, "refusals/invalid-utf8/v5": documented.InvalidUTF8,
		"wills/empty": documented.EmptyWill, "wills/short-disconnect": documented.ShortDisconnect,
	} {
		if err := shimtest.Check(t, h, name); (err == nil) != isSupported {
			t.Errorf("%s returned %v, and its documented support is %t", name, err, isSupported)
		}
	}
}
