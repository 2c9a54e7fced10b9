package server_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/testbus"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/server"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

func TestConformance(t *testing.T) {
	testbus.RunShimKit(t, shimtest.Harness{
		Features: testbus.ReadDocumentedFeatures(t, "server"),
		Host: func(gateway mqttkube.Connector, listener net.Listener) (func(context.Context) error, error) {
			mqttServer, err := server.New(gateway, server.Options{})
			if err != nil {
				return nil, err
			}
			serveErr := make(chan error, 1)
			go func() { serveErr <- mqttServer.Serve(listener) }()
			return func(ctx context.Context) error { return errors.Join(mqttServer.Shutdown(ctx), <-serveErr) }, nil
		},
	})
}
