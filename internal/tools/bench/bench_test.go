//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// testTiming has a long stall timeout for loaded machines. A successful run never waits for it.
var testTiming = timing{duration: 20 * time.Millisecond, stallTimeout: 30 * time.Second}

// TestMain runs main when spawnChild starts the test executable.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "--child") {
		main()
		return
	}
	m.Run()
}

func scaleDown(s scenario) scenario {
	s.clientCount = min(s.clientCount, 3)
	s.fanOut = min(s.fanOut, 3)
	s.window = min(s.window, 16)
	s.topicCount = min(s.topicCount, 120)
	s.backlog = min(s.backlog, 100)
	return s
}

func getScenario(t *testing.T, name string) scenario {
	t.Helper()
	selected, err := selectScenarios([]string{name})
	if err != nil {
		t.Fatal(err)
	}
	return scaleDown(selected[0])
}

// newInProcessBroker returns a broker that runs serve in this process.
func newInProcessBroker(name string, kind brokerKind, supported features, serve func(context.Context, *brokerEnvironment) error) *broker {
	return &broker{name: name, kind: kind, features: supported, start: func(env *brokerEnvironment) error {
		exited := make(chan struct{})
		env.exited = append(env.exited, exited)
		env.target.pids = []int{os.Getpid()}
		go func() {
			defer close(exited)
			env.cancel(serve(env.ctx, env))
		}()
		return nil
	}}
}

func serveMqttkube(ctx context.Context, env *brokerEnvironment) error {
	var files auth.Files
	if env.Required.has(overTLS) {
		files.TLSCert, files.TLSKey = env.path(certFile), env.path(keyFile)
	}
	if env.Required.has(accessControl) {
		files.JWTKey, files.Policy = env.path(secretFile), env.path(policyFile)
	}
	guard, err := auth.Load(files)
	if err != nil {
		return err
	}
	bus := embedded.InMemory(embedded.Options{})
	defer bus.Close()
	gateway, err := mqttkube.New(bus, mqttkube.Options{
		Authenticate: guard.Authenticate, Authorize: guard.Authorize, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return err
	}
	defer func() { _ = gateway.Shutdown(ctx) }()
	mqttServer, err := server.New(gateway, server.Options{})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", env.hostPort())
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = mqttServer.Shutdown(ctx) })
	switch {
	case env.Required.has(overWebSocket):
		return mqttServer.ServeWebSocket(listener)
	case env.Required.has(overTLS):
		listener = tls.NewListener(listener, guard.TLS())
	}
	return mqttServer.Serve(listener)
}

func TestScenarios(t *testing.T) {
	for _, b := range []*broker{
		newInProcessBroker("relay", reference, 0, childBrokers["relay"]),
		newInProcessBroker("mqttkube", subject, ^features(0), serveMqttkube),
	} {
		for _, s := range scenarios {
			s = scaleDown(s)
			if !b.features.has(s.required) {
				continue
			}
			t.Run(b.name+"/"+s.name, func(t *testing.T) {
				r, err := (&series{scenario: &s, broker: b}).runOnce(t.Context(), 0, testTiming)
				switch {
				case err != nil:
					t.Fatal(err)
				case s.maxMemory > 0: // the memory of three clients is too small to measure in this process
				case r.rate <= 0 || r.cpu <= 0 || r.generatorCPU <= 0 || r.p99 < r.p50 || r.p50 <= 0 && s.name != "replay" && s.backlog == 0:
					t.Errorf("measurements are missing: %#v", r)
				}
			})
		}
	}
}

// packetMutator returns the bytes to forward in place of a PUBLISH to a client. index counts the PUBLISH packets of the connection.
type packetMutator func(index int, publish []byte) []byte

// startProxy returns a target that reaches upstream through a proxy, with a new packetMutator for each connection.
func startProxy(t *testing.T, upstream target, newMutator func() packetMutator) target {
	listener, err := net.Listen("tcp", loopback+":0")
	if err != nil {
		t.Fatal(err)
	}
	var goroutines sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); goroutines.Wait() })
	forwardPackets := func(from, to net.Conn, mutate packetMutator) {
		defer to.Close()
		publishIndex := 0
		conn := connection{Conn: from, buffer: make([]byte, initialBufferSize)}
		_ = conn.readLoop(func(data []byte) (consumed int, err error) {
			for err == nil {
				frame, size, _ := packet.Next(data[consumed:], 0)
				if size == 0 || size > len(data)-consumed {
					break
				}
				output := data[consumed : consumed+size : consumed+size]
				consumed += size
				if frame.Type == packet.TypePublish && mutate != nil {
					output = mutate(publishIndex, output)
					publishIndex++
				}
				_, err = to.Write(output)
			}
			return consumed, err
		})
	}
	brokerAddress := upstream.address.Host
	goroutines.Go(func() {
		for {
			clientConn, err := listener.Accept()
			if err != nil {
				return
			}
			brokerConn, err := net.Dial("tcp", brokerAddress)
			if err != nil {
				_ = clientConn.Close()
				return
			}
			goroutines.Go(func() { forwardPackets(clientConn, brokerConn, nil) })
			goroutines.Go(func() { forwardPackets(brokerConn, clientConn, newMutator()) })
		}
	})
	upstream.address = &url.URL{Scheme: "mqtt", Host: listener.Addr().String()}
	return upstream
}

func mutateAt(targetIndex int, mutate func(publish []byte) []byte) func() packetMutator {
	return func() packetMutator {
		return func(index int, publish []byte) []byte {
			if index == targetIndex {
				return mutate(publish)
			}
			return publish
		}
	}
}

// newSwapMutator returns a packetMutator that exchanges the PUBLISH packets at indexes 3 and 4.
func newSwapMutator() packetMutator {
	var delayed []byte
	return func(index int, publish []byte) []byte {
		switch index {
		case 3:
			delayed = append(delayed, publish...)
			return nil
		case 4:
			return append(publish, delayed...)
		}
		return publish
	}
}

// Every fault is in the first window, which is sent even on a slow machine.
func TestDetectsInjectedFaults(t *testing.T) {
	drop := mutateAt(3, func([]byte) []byte { return nil })
	duplicate := mutateAt(3, func(p []byte) []byte { return append(p, p...) })
	truncate := mutateAt(3, func(p []byte) []byte { p[1]--; return p[:len(p)-1] })
	for _, c := range []struct {
		name, scenario string
		newMutator     func() packetMutator
		expected       string
	}{
		{"none", "stream-qos1", func() packetMutator { return nil }, ""},
		{"loss", "stream-qos0", drop, "lost or reordered: received message 4, expected 3"},
		{"loss", "fan-out", drop, "lost or reordered: received message 4, expected 3"},
		{"reordering", "stream-qos1", newSwapMutator, "lost or reordered: received message 4, expected 3"},
		{"duplicate", "stream-qos0", duplicate, "duplicate: received message 3 again"},
		{"truncation", "stream-qos0", truncate, "63 bytes, not 64"},
		{"loss with nothing after", "ping", mutateAt(0, func([]byte) []byte { return nil }), "for 200ms"},
		{"loss", "topics-1m", drop, "for 200ms"},
		{"duplicate", "topics-1m", duplicate, "duplicate: received message 3 again"},
		{"reordering across topics", "topics-1m", newSwapMutator, ""},
	} {
		t.Run(c.name+"/"+c.scenario, func(t *testing.T) {
			s, timing := getScenario(t, c.scenario), testTiming
			if strings.HasPrefix(c.expected, "for ") {
				timing.stallTimeout = 200 * time.Millisecond
			}
			env, err := startBroker(t.Context(), newInProcessBroker("relay", reference, 0, serveRelay), &s, 0)
			if err != nil {
				t.Fatal(err)
			}
			defer env.close()
			_, err = runScenario(t.Context(), s, startProxy(t, env.target, c.newMutator), timing)
			if (err == nil) != (c.expected == "") || !strings.Contains(fmt.Sprint(err), c.expected) {
				t.Errorf("got %v, expected %q", err, c.expected)
			}
		})
	}
}

func TestGeneratorAllocatesNothing(t *testing.T) {
	s := getScenario(t, "stream-qos1")
	s.workload = func(run *benchmarkRun) (result, error) {
		flows, err := run.connectPublishers()
		if err != nil || run.connectSubscribers(flows, nil) != nil || run.setFlowsRunning(flows, true) != nil {
			return result{}, err
		}
		const messageCount = 5000
		allocations := testing.AllocsPerRun(1, func() {
			for endCount := run.latencies.total() + messageCount; run.latencies.total() < endCount && run.ctx.Err() == nil; {
				time.Sleep(time.Millisecond)
			}
		})
		if allocations > messageCount/100 { // a buffer may still grow
			t.Errorf("%v allocations for %d messages", allocations, messageCount)
		}
		return result{}, run.drainFlows(flows)
	}
	relaySeries := &series{scenario: &s, broker: newInProcessBroker("relay", reference, 0, serveRelay)}
	if _, err := relaySeries.runOnce(t.Context(), 0, testTiming); err != nil {
		t.Fatal(err)
	}
}
