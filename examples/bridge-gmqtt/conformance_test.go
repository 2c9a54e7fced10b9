package main

import (
	"testing"

	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

func TestConformance(t *testing.T) {
	shimtest.RunBridge(t, shimtest.BridgeHarness{Broker: startBroker})
}
