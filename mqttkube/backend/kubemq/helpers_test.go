package kubemq_test

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/server"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const callTimeout = time.Minute

func newTimeoutContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
	t.Cleanup(cancel)
	return ctx
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requireEqual[T any](t testing.TB, description string, expected, got T) {
	t.Helper()
	if diff := cmp.Diff(expected, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-expected +got):\n%s", description, diff)
	}
}

func newTestLogger(t testing.TB) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }

// newChannelName returns a name that no other test or test run uses.
func newChannelName() string { return "test-" + rand.Text()[:12] }

func newListener(t testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func dialBackend(t testing.TB, address string, options kubemq.Options) *kubemq.Backend {
	t.Helper()
	if options.Logger == nil {
		options.Logger = newTestLogger(t)
	}
	bus, err := kubemq.Dial(address, options)
	requireNoError(t, err)
	t.Cleanup(func() { bus.Close() })
	return bus
}

func dialStub(t testing.TB, address string) pb.KubemqClient {
	connectParams := grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second},
		MinConnectTimeout: callTimeout,
	}
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(100<<20)), grpc.WithConnectParams(connectParams))
	requireNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return pb.NewKubemqClient(conn)
}

func newEmbeddedBus(t testing.TB) *embedded.Bus {
	bus := embedded.InMemory(embedded.Options{})
	t.Cleanup(func() { bus.Close() })
	return bus
}

// serveAPI serves KubeMQ's API from bus until stop is called or the test ends.
func serveAPI(t testing.TB, bus *embedded.Bus, options grpcapi.Options) (address string, stop func()) {
	options.Logger = slog.New(slog.DiscardHandler)
	api, err := grpcapi.New(bus, options)
	requireNoError(t, err)
	listener := newListener(t)
	serveErr := make(chan error, 1)
	go func() { serveErr <- api.Serve(listener) }()
	stop = sync.OnceFunc(func() {
		if err := errors.Join(api.Shutdown(context.Background()), <-serveErr); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return listener.Addr().String(), stop
}

func startGRPCAPI(t testing.TB) (address string) {
	address, _ = serveAPI(t, newEmbeddedBus(t), grpcapi.Options{})
	return address
}

// requireRealServer returns the address of a real KubeMQ server, or skips the test.
func requireRealServer(t testing.TB) (address string) {
	address = os.Getenv("MQTTKUBE_TEST_KUBEMQ")
	if address == "" {
		t.Skip("set MQTTKUBE_TEST_KUBEMQ=host:port to run this against a KubeMQ server")
	}
	return address
}

// addressProviders maps a subtest's name to a function that returns a server's address.
type addressProviders map[string]func(testing.TB) string

// runOnEachServer runs test on package grpcapi, on fakeServer, and on a real server if there is one.
func runOnEachServer(t *testing.T, test func(t *testing.T, address string)) {
	t.Parallel()
	for name, getAddress := range (addressProviders{"grpcapi": startGRPCAPI, "fake": startFakeServer, "real": requireRealServer}) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, getAddress(t))
		})
	}
}

// serveMQTT runs a gateway on bus, and returns its MQTT address.
func serveMQTT(t testing.TB, bus backend.Backend) string {
	gateway, err := mqttkube.New(bus, mqttkube.Options{Logger: newTestLogger(t)})
	requireNoError(t, err)
	host, err := server.New(gateway, server.Options{})
	requireNoError(t, err)
	listener := newListener(t)
	serveErr := make(chan error, 1)
	go func() { serveErr <- host.Serve(listener) }()
	t.Cleanup(func() {
		requireNoError(t, host.Shutdown(context.Background()))
		requireNoError(t, <-serveErr)
		requireNoError(t, gateway.Shutdown(context.Background()))
	})
	return listener.Addr().String()
}

// makeBatch returns messages whose payloads are the numbers from first to last.
func makeBatch(channel string, first, last int) (batch []backend.Message) {
	for i := first; i <= last; i++ {
		batch = append(batch, backend.Message{Channel: channel, Payload: strconv.AppendInt(nil, int64(i), 10)})
	}
	return batch
}

func publishBatch(t testing.TB, bus backend.Backend, pattern topic.Pattern, batch []backend.Message) {
	t.Helper()
	for _, err := range bus.Publish(t.Context(), pattern, batch) {
		requireNoError(t, err)
	}
}

// subscribePayloads subscribes to source, and returns the delivered payloads.
func subscribePayloads(t testing.TB, bus backend.Backend, source backend.Source) <-chan string {
	t.Helper()
	payloads := make(chan string, 100)
	_, err := bus.Subscribe(newTimeoutContext(t), source, func(ctx context.Context, messages []backend.Message) {
		for _, m := range messages {
			select {
			case payloads <- string(m.Payload):
			case <-ctx.Done():
			}
		}
	})
	requireNoError(t, err)
	return payloads
}

// expectPayloads receives the numbers from first to last, in order.
func expectPayloads(t testing.TB, payloads <-chan string, first, last int) {
	t.Helper()
	for i := first; i <= last; i++ {
		if got := testkit.Receive(t, payloads); got != strconv.Itoa(i) {
			t.Fatalf("got the payload %.20q, expected %d", got, i)
		}
	}
}

func waitForReadiness(t *testing.T, bus backend.Backend, ready bool) {
	t.Helper()
	testkit.WaitUntil(t, "readiness is "+strconv.FormatBool(ready), func() bool { return (bus.Ready() == nil) == ready })
}
