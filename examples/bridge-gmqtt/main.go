// Bridge-gmqtt runs the gmqtt broker on a loopback port, joined to an in-memory bus by the shim in shim.go.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"log"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/DrmagicE/gmqtt/config"
	"github.com/DrmagicE/gmqtt/persistence"
	"github.com/DrmagicE/gmqtt/server"
	_ "github.com/DrmagicE/gmqtt/topicalias/fifo" // registers gmqtt's default topic alias manager

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

const shutdownTimeout = 10 * time.Second

func main() {
	port := flag.Int("port", 1883, "the TCP port on 127.0.0.1")
	flag.Parse()
	if err := run(*port); err != nil {
		log.Fatal(err)
	}
}

func run(port int) error {
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		return err
	}
	defer listener.Close()
	bus := embedded.InMemory(embedded.Options{}) // use embedded.Open for a data directory, or kubemq.Dial for a KubeMQ server
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	if err != nil {
		return err
	}
	shutdown, err := startBroker(gateway, listener)
	if err != nil {
		return errors.Join(err, gateway.Shutdown(interrupted))
	}
	log.Printf("listening on %s", listener.Addr())
	<-interrupted.Done()
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	return errors.Join(shutdown(ctx), gateway.Shutdown(ctx))
}

// initMu guards gmqtt's global table of persistence factories, which has no lock of its own.
var initMu sync.Mutex

// startBroker serves MQTT on listener with gmqtt's default configuration, until shutdown is called.
func startBroker(bridge mqttkube.Bridge, listener net.Listener) (shutdown func(context.Context) error, err error) {
	initMu.Lock()
	defer initMu.Unlock()
	settings := config.DefaultConfig()
	storage, err := persistence.NewMemory(settings)
	if err != nil {
		return nil, err
	}
	broker := server.New(server.WithTCPListener(relay.RecordAckErrors(listener)))
	s := &shim{Persistence: storage, bridge: bridge, broker: broker}
	settings.Persistence.Type = "mqttkube-" + rand.Text() // gmqtt takes a persistence only by a unique, registered name
	server.RegisterPersistenceFactory(settings.Persistence.Type, func(config.Config) (server.Persistence, error) { return s, nil })
	if err := broker.Init(server.WithConfig(settings), server.WithHook(s.newHooks())); err != nil {
		return nil, err
	}
	result := make(chan error, 1)
	go func() { result <- broker.Run() }()
	return func(ctx context.Context) error { return errors.Join(broker.Stop(ctx), <-result) }, nil
}
