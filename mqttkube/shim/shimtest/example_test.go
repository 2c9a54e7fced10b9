package shimtest_test

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/server"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

// startServer is a Harness.Host that starts the MQTT server of package server.
func startServer(gateway mqttkube.Connector, listener net.Listener) (stop func(context.Context) error, err error) {
	host, err := server.New(gateway, server.Options{})
	if err != nil {
		return nil, err
	}
	serveResult := make(chan error, 1)
	go func() { serveResult <- host.Serve(listener) }()
	return func(ctx context.Context) error { return errors.Join(host.Shutdown(ctx), <-serveResult) }, nil
}

// A test normally calls shimtest.Run(t, harness), which runs each case as a subtest.
func Example() {
	harness := shimtest.Harness{Host: startServer}
	fmt.Println(shimtest.Check(nil, harness, "qos2/"))
	fmt.Println(shimtest.Check(nil, harness, "qos3/"))
	// Output:
	// <nil>
	// no case name starts with "qos3/"
}

// A test normally calls shimtest.RunBridge(t, harness), which runs each case as a subtest.
func ExampleCheckBridge() {
	harness := shimtest.BridgeHarness{
		Broker:     startBroker,
		Exceptions: map[string]string{"queues/redelivered/failure-puback": "the broker's hook does not receive the code of a PUBACK"},
	}
	fmt.Println(shimtest.CheckBridge(nil, harness, "queues/redelivered/"))
	// Output: <nil>
}
