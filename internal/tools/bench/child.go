//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"

	mochi "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/hooks/auth"
	"github.com/mochi-mqtt/server/v2/listeners"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	mochihook "github.com/mqttkube/bridge/mqttkube/shim/mochi"
)

// childBrokers are the brokers that are linked into this program and run in a child process.
// Each serves on the environment's port until ctx ends.
var childBrokers = map[string]func(context.Context, *brokerEnvironment) error{
	"mochi":      func(ctx context.Context, env *brokerEnvironment) error { return serveMochi(ctx, env, nil) },
	"mochi-hook": serveMochiWithHook,
	"relay":      serveRelay,
	"sidecar":    serveSidecar,
}

func serveChild(ctx context.Context, name, environmentJSON string) error {
	serve, ok := childBrokers[name]
	if !ok {
		return fmt.Errorf("unknown child broker %q", name)
	}
	var env brokerEnvironment
	if err := json.Unmarshal([]byte(environmentJSON), &env); err != nil {
		return err
	}
	return serve(ctx, &env)
}

func serveMochiWithHook(ctx context.Context, env *brokerEnvironment) error {
	bus, err := embedded.Open(env.path("data"), embedded.Options{})
	if err != nil {
		return err
	}
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		return errors.Join(err, bus.Close())
	}
	return errors.Join(serveMochi(ctx, env, gateway), gateway.Shutdown(context.Background()), bus.Close())
}

// serveMochi runs mochi, with the mqttkube hook unless gateway is nil.
func serveMochi(ctx context.Context, env *brokerEnvironment, gateway mqttkube.Connector) error {
	options := &mochi.Options{Logger: slog.New(slog.DiscardHandler), Capabilities: mochi.NewDefaultServerCapabilities()}
	options.Capabilities.Compatibilities.NoInheritedPropertiesOnAck = true
	if env.Streaming {
		options.ClientNetReadBufferSize, options.ClientNetWriteBufferSize = 64<<10, 64<<10
	}
	server := mochi.New(options)
	if err := server.AddHook(new(auth.AllowHook), nil); err != nil {
		return err
	}
	if gateway != nil {
		if err := server.AddHook(mochihook.NewHook(server, gateway, mochihook.Options{}), nil); err != nil {
			return err
		}
	}
	config := listeners.Config{ID: "bench", Address: env.hostPort()}
	if env.Required.has(overTLS) {
		cert, err := tls.LoadX509KeyPair(env.path(certFile), env.path(keyFile))
		if err != nil {
			return err
		}
		config.TLSConfig = &tls.Config{Certificates: []tls.Certificate{cert}}
	}
	var listener listeners.Listener = listeners.NewTCP(config)
	if env.Required.has(overWebSocket) {
		listener = listeners.NewWebsocket(config)
	}
	if err := server.AddListener(listener); err != nil {
		return err
	}
	if err := server.Serve(); err != nil {
		return err
	}
	<-ctx.Done()
	return server.Close()
}
