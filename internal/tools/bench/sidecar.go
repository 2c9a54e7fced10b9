//go:build linux

package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/url"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/server"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
)

// newSidecarBroker connects publishers to Mosquitto, and subscribers to the gateway that a sidecar imports to.
func newSidecarBroker() *broker {
	return &broker{
		name: "sidecar", features: fullMQTT, shimGoal: &goal{minRatio: 0.7, peer: "mosquitto"},
		settings: "publishers on mosquitto, subscribers on the bus that a sidecar imports to; CPU time is that of both",
		locate:   newCommandLocator("mosquitto", "-h"),
		start: func(env *brokerEnvironment) (err error) {
			gatewayPort := env.Port
			env.Port, err = findFreePort()
			if err != nil {
				return err
			}
			err = startMosquitto(env)
			env.Upstream = env.hostPort()
			env.Port = gatewayPort
			env.target.publisherAddress = &url.URL{Scheme: "mqtt", Host: env.Upstream}
			return errors.Join(err, env.spawnChild("sidecar"))
		},
	}
}

// serveSidecar listens for subscribers only after the sidecar has subscribed to the upstream broker.
func serveSidecar(ctx context.Context, env *brokerEnvironment) error {
	bus, logger := embedded.InMemory(embedded.Options{}), slog.New(slog.DiscardHandler)
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{Logger: logger})
	if err != nil {
		return err
	}
	importer, err := sidecar.New(gateway, env.Upstream, sidecar.Options{Logger: logger})
	if err != nil {
		return err
	}
	mqttServer, err := server.New(gateway, server.Options{Logger: logger})
	if err != nil {
		return err
	}
	results := make(chan error, 2)
	go func() { results <- importer.Run(ctx) }()
	for importer.Ready() != nil && len(results) == 0 {
		time.Sleep(time.Millisecond)
	}
	listener, err := net.Listen("tcp", env.hostPort())
	if err != nil {
		return err
	}
	go func() { results <- mqttServer.Serve(listener) }()
	return <-results
}
