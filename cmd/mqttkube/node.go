package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/admin"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// node owns the bus, the gateway and the servers of one process. A command opens all of its
// listeners before it starts any, so that a port conflict stops the process before it serves a client.
type node struct {
	bus            mqttkube.Backend
	busDescription string
	gateway        *mqttkube.Gateway
	options        mqttkube.Options
	metrics        *admin.Metrics
	listeners      []listener
	// shutdownSteps stop the MQTT server, the gateway and the other servers, in that order.
	shutdownSteps []func(context.Context) error
}

type listener struct {
	net.Listener
	flag, url string
	port      port
	serve     func(net.Listener) error
}

func openNode(settings busSettings, options mqttkube.Options) (*node, error) {
	bus, description, err := settings.openBus(options.Logger)
	if err != nil {
		return nil, err
	}
	n := &node{bus: bus, busDescription: description, options: options, metrics: admin.NewMetrics()}
	options.Observe = n.metrics.Observe
	n.gateway, err = mqttkube.New(bus, options)
	if err != nil {
		return nil, errors.Join(err, bus.Close())
	}
	n.shutdownSteps = append(n.shutdownSteps, n.gateway.Shutdown)
	return n, nil
}

// addMQTTServer creates an MQTT server that shuts down before the gateway.
func (n *node) addMQTTServer(options server.Options) (*server.Server, error) {
	mqttServer, err := server.New(n.gateway, options)
	if err == nil {
		n.shutdownSteps = append([]func(context.Context) error{mqttServer.Shutdown}, n.shutdownSteps...)
	}
	return mqttServer, err
}

// listen opens a TCP listener, unless p is empty. Errors name flag as the setting to change.
func (n *node) listen(scheme, host string, p port, flag string, serve func(net.Listener) error) error {
	if p == "" {
		return nil
	}
	for _, other := range n.listeners {
		if other.port == p {
			return fmt.Errorf("%s and %s are both %s; give each listener its own port", other.flag, flag, p)
		}
	}
	socket, err := net.Listen("tcp", net.JoinHostPort(host, string(p)))
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("port %s is in use; choose another with %s, or disable the listener with %[2]s=''", p, flag)
	} else if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	boundPort := strconv.Itoa(socket.Addr().(*net.TCPAddr).Port)
	url := scheme + "://" + net.JoinHostPort(host, boundPort)
	n.listeners = append(n.listeners, listener{Listener: socket, flag: flag, url: url, port: port(boundPort), serve: serve})
	return nil
}

// listenGRPC opens the gRPC API of the embedded bus, with the gateway's authorization. A KubeMQ server has its own port.
func (n *node) listenGRPC(host string, p port, options grpcapi.Options) error {
	bus, isEmbedded := n.bus.(*embedded.Bus)
	if !isEmbedded {
		return nil
	}
	options.Authorize, options.PresenceChannel, options.Logger = n.options.Authorize, n.options.PresenceChannel, n.options.Logger
	grpcServer, err := grpcapi.New(bus, options)
	if err != nil {
		return err
	}
	n.shutdownSteps = append(n.shutdownSteps, grpcServer.Shutdown)
	return n.listen("grpc", host, p, "--grpc-port", grpcServer.Serve)
}

// listenAdmin opens the HTTP port. Its /readyz checks the gateway and readinessChecks.
func (n *node) listenAdmin(settings adminSettings, readinessChecks ...func() error) error {
	httpServer := &http.Server{
		Handler:     admin.Handler(n.gateway, n.metrics, readinessChecks...),
		ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute,
	}
	n.shutdownSteps = append(n.shutdownSteps, func(context.Context) error { return httpServer.Close() })
	return n.listen("http", settings.HTTPBind, settings.HTTPPort, "--http-port", httpServer.Serve)
}

// serve starts the listeners and calls run, whose context also ends when a listener fails.
// It returns the errors of both.
func (n *node) serve(ctx context.Context, run func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	fmt.Printf("mqttkube %s on %s\n", readVersion(), n.busDescription)
	serveErrors := make(chan error, len(n.listeners))
	for _, l := range n.listeners {
		fmt.Printf("listening on %s\n", l.url)
		go func() {
			if err := l.serve(l.Listener); err != nil {
				serveErrors <- fmt.Errorf("%s: %w", l.url, err)
				cancel()
			}
		}()
	}
	err := run(ctx)
	if len(serveErrors) > 0 {
		return errors.Join(err, <-serveErrors)
	}
	return err
}

func (n *node) shutdown(timeout time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for _, step := range n.shutdownSteps {
		if stepErr := step(ctx); err == nil && stepErr != nil {
			err = fmt.Errorf("graceful shutdown did not complete: %w", stepErr)
		}
	}
	for _, l := range n.listeners {
		_ = l.Close() // a server that was started has already closed its listener
	}
	return errors.Join(err, n.bus.Close())
}
