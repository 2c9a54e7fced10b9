package main

import (
	"context"
	"net"
	"testing"

	"github.com/mochi-mqtt/server/v2/hooks/auth"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

func TestConformance(t *testing.T) {
	shimtest.RunBridge(t, shimtest.BridgeHarness{
		Broker: func(bridge mqttkube.Bridge, listener net.Listener) (func(context.Context) error, error) {
			server, err := startBroker(bridge, new(auth.AllowHook), listener)
			return func(context.Context) error { return server.Close() }, err
		},
	})
}
