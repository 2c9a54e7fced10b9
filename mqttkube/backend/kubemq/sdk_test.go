package kubemq_test

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/kubemq-io/kubemq-go/queues_stream"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const sdkClientID, sdkToken = "gateway-1", "valid-token"

// openSDKBackend starts a server that requires sdkClientID and sdkToken, and connects to it through kubemq-go with token.
func openSDKBackend(t *testing.T, token string) *kubemq.Backend {
	t.Helper()
	address, _ := serveAPI(t, newEmbeddedBus(t), grpcapi.Options{
		Authenticate: func(_ context.Context, client *shim.ClientInfo) (shim.Identity, error) {
			if client.ID != sdkClientID || string(client.Password) != sdkToken {
				return shim.Identity{}, errors.New("invalid client id or token")
			}
			return shim.Identity{Subject: client.ID}, nil
		},
	})
	server := netip.MustParseAddrPort(address)
	ctx, cancel := context.WithCancel(context.Background()) // t.Context would close the connection before bus.Close
	t.Cleanup(cancel)
	client, err := queues_stream.NewGrpcClient(ctx,
		queues_stream.WithAddress(server.Addr().String(), int(server.Port())),
		queues_stream.WithClientId(sdkClientID), queues_stream.WithAuthToken(token))
	requireNoError(t, err)
	bus, err := kubemq.New(client.KubemqClient, kubemq.Options{ClientID: client.GlobalClientId(), Logger: newTestLogger(t)})
	requireNoError(t, err)
	t.Cleanup(func() { requireNoError(t, errors.Join(bus.Close(), client.Close())) })
	return bus
}

func TestSDKConnectionServesAllPatterns(t *testing.T) {
	t.Parallel()
	bus := openSDKBackend(t, sdkToken)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	for pattern := range topic.Queries + 1 {
		expected, payloads := pattern.String(), make(chan string, 1)
		source := backend.Source{Pattern: pattern, Channel: "a"}
		batch := []backend.Message{{Channel: "a", Payload: []byte(expected)}}
		switch pattern {
		case topic.Events, topic.Store:
			_, err := bus.Subscribe(ctx, source, func(_ context.Context, messages []backend.Message) { payloads <- string(messages[0].Payload) })
			requireNoError(t, err)
			requireNoError(t, errors.Join(bus.Publish(ctx, pattern, batch)...))
		case topic.Queues:
			requireNoError(t, errors.Join(bus.Publish(ctx, pattern, batch)...))
			consumer, err := bus.Consume(ctx, "a")
			requireNoError(t, err)
			jobs, err := consumer.Receive(ctx, 1)
			requireNoError(t, err)
			payloads <- string(jobs[0].Payload)
			requireNoError(t, consumer.Settle(ctx, []backend.Lease{jobs[0].Lease}, nil))
		default:
			_, err := bus.Respond(ctx, source, func(_ context.Context, request *backend.Message, reply func(backend.Response)) {
				payloads <- string(request.Payload)
				reply(backend.Response{Executed: true})
			})
			requireNoError(t, err)
			results := make(chan error, 1)
			requireNoError(t, bus.Request(ctx, pattern, &batch[0], func(r backend.Response, err error) { results <- errors.Join(err, r.Err()) }))
			requireNoError(t, testkit.Receive(t, results))
		}
		if got := testkit.Receive(t, payloads); got != expected {
			t.Errorf("the payload is %q, expected %q", got, expected)
		}
	}
}

func TestSDKConnectionWithInvalidTokenIsRefused(t *testing.T) {
	t.Parallel()
	bus := openSDKBackend(t, "invalid-token")
	requireNoError(t, bus.Ready()) // a ping needs no token
	if errs := bus.Publish(t.Context(), topic.Queues, []backend.Message{{Channel: "a", Payload: []byte("x")}}); errs == nil {
		t.Error("Publish succeeded, expected an authentication error")
	}
}
