package kubemq_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"go.uber.org/goleak"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent()) // importing KubeMQ's SDK starts a goroutine
}

func TestInvalidAddressOrOptions(t *testing.T) {
	for _, c := range []struct {
		address  string
		options  kubemq.Options
		expected string
	}{
		{"localhost", kubemq.Options{}, "host:port"},
		{"grpc://localhost:50000", kubemq.Options{}, "host:port"},
		{"localhost:70000", kubemq.Options{}, "host:port"},
		{"localhost:1", kubemq.Options{ReadAhead: -1}, "ReadAhead"},
		{"localhost:1", kubemq.Options{ClientID: strings.Repeat("a", 129)}, "client id"},
		{"localhost:1", kubemq.Options{Token: "sec\nret"}, "one line"},
	} {
		_, err := kubemq.Dial(c.address, c.options)
		if err == nil || !strings.Contains(err.Error(), c.expected) || strings.Contains(err.Error(), "sec\n") {
			t.Errorf("Dial(%q, %+v) returned %v, expected an error about %s", c.address, c.options, err, c.expected)
		}
	}
	if _, err := kubemq.New(nil, kubemq.Options{}); err == nil {
		t.Error("New accepted a nil stub")
	}
}

func TestTokenAndClientCertificate(t *testing.T) {
	t.Parallel()
	certificateSource := httptest.NewTLSServer(nil)
	certificateSource.Close()
	clientIDs := make(chan string, 100)
	address, _ := serveAPI(t, newEmbeddedBus(t), grpcapi.Options{
		TLS: &tls.Config{Certificates: certificateSource.TLS.Certificates, ClientAuth: tls.RequireAnyClientCert},
		Authenticate: func(_ context.Context, info *shim.ClientInfo) (shim.Identity, error) {
			if string(info.Password) != "secret" {
				return shim.Identity{}, errors.New("wrong token")
			}
			clientIDs <- info.ID
			return shim.Identity{}, nil
		},
	})
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(certificateSource.Certificate())
	if dialBackend(t, address, kubemq.Options{TLS: config.Clone()}).Ready() == nil {
		t.Error("ready without a client certificate")
	}
	config.Certificates = certificateSource.TLS.Certificates

	var log bytes.Buffer
	unauthorized := dialBackend(t, address, kubemq.Options{TLS: config, Token: "guess", Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for _, pattern := range []topic.Pattern{topic.Events, topic.Store, topic.Queues} {
		err := errors.Join(unauthorized.Publish(t.Context(), pattern, makeBatch("a", 1, 2))...)
		if err == nil || errors.Is(err, backend.ErrOutcomeUnknown) {
			t.Errorf("a publish on %v with a wrong token returned %v, expected a definite refusal", pattern, err)
		}
	}
	if _, err := unauthorized.Subscribe(newTimeoutContext(t), backend.Source{Channel: "a"}, nil); err == nil {
		t.Error("subscribed with a wrong token")
	}
	requireNoError(t, unauthorized.Close())
	requireEqual(t, "the log contains the token", false, strings.Contains(log.String(), "guess"))

	authorized := dialBackend(t, " "+address+"\n", kubemq.Options{TLS: config, Token: "secret\r\n", ClientID: "gate way\xff"})
	stored := subscribePayloads(t, authorized, backend.Source{Pattern: topic.Store, Channel: "a"})
	requireEqual(t, "a store subscription's id, without its suffix", "gate_way_", testkit.Receive(t, clientIDs))
	batch := makeBatch("a", 1, 1)
	batch[0].Sender = "a client\xff"
	publishBatch(t, authorized, topic.Store, batch)
	requireEqual(t, "a publisher's id", "gate_way_", testkit.Receive(t, clientIDs))
	expectPayloads(t, stored, 1, 1)
}

func TestUnconfirmedQueueBatch(t *testing.T) {
	t.Parallel()
	fake := newFakeServer(t)
	fake.onBatchResponse = func(ctx context.Context, response *pb.QueueMessagesBatchResponse) {
		switch results := response.Results; len(results) {
		case 2:
			<-ctx.Done()
		case 3:
			results[1].SentAt = 0
			results[2].IsError = true
		case 4:
			response.Results = results[:3]
		}
	}
	address, _ := fake.start(t)
	bus := dialBackend(t, address, kubemq.Options{Timeout: 2 * time.Second})
	for _, expected := range [][]string{{"sent", "unknown", "refused"}, slices.Repeat([]string{"unknown"}, 4), {"unknown", "unknown"}} {
		waitForReadiness(t, bus, true)
		var got []string
		for _, err := range bus.Publish(t.Context(), topic.Queues, makeBatch("a", 1, len(expected))) {
			switch {
			case err == nil:
				got = append(got, "sent")
			case errors.Is(err, backend.ErrOutcomeUnknown):
				got = append(got, "unknown")
			default:
				got = append(got, "refused")
			}
		}
		requireEqual(t, "the outcomes", expected, got)
	}
}

func TestEventsFailWhenTheServerDiscardsThem(t *testing.T) {
	t.Parallel()
	fake := newFakeServer(t)
	fake.discardEvents.Store(true)
	address, _ := fake.start(t)
	bus := dialBackend(t, address, kubemq.Options{})
	for _, size := range []int{1, 2, 50} {
		if errs := bus.Publish(t.Context(), topic.Events, makeBatch("a", 1, size)); errs == nil || slices.Contains(errs, nil) {
			t.Errorf("a batch of %d returned %v, expected a failure for each", size, errs)
		}
	}
}

func TestPartlyRefusedBatch(t *testing.T) {
	runOnEachServer(t, func(t *testing.T, address string) {
		bus := dialBackend(t, address, kubemq.Options{})
		channel := newChannelName()
		for _, pattern := range []topic.Pattern{topic.Events, topic.Store} {
			payloads := subscribePayloads(t, bus, backend.Source{Pattern: pattern, Channel: channel})
			empty := backend.Message{Channel: channel, Native: &backend.Native{ID: "empty"}}
			oversized := backend.Message{Channel: channel, Payload: make([]byte, 61<<20)}
			errs := bus.Publish(t.Context(), pattern, slices.Insert(makeBatch(channel, 1, 2), 1, empty, oversized))
			if len(errs) != 4 || errs[0] != nil || errs[3] != nil || errs[1] == nil || !reason.Permanent(errs[2]) ||
				errors.Is(errors.Join(errs...), backend.ErrOutcomeUnknown) {
				t.Errorf("%v returned %v, expected two definite refusals between two successes", pattern, errs)
			}
			errs = bus.Publish(t.Context(), pattern, append(makeBatch(channel, 3, 4), empty))
			if len(errs) != 3 || errs[0] != nil || errs[1] != nil || errs[2] == nil || errors.Is(errs[2], backend.ErrOutcomeUnknown) {
				t.Errorf("%v returned %v, expected a definite refusal after two successes", pattern, errs)
			}
			expectPayloads(t, payloads, 1, 4)
		}
	})
}

func TestGRPCAPIErrorsAreRestored(t *testing.T) {
	t.Parallel()
	embeddedBus := embedded.InMemory(embedded.Options{QueueBytes: 1 << 20})
	defer embeddedBus.Close()
	address, _ := serveAPI(t, embeddedBus, grpcapi.Options{})
	bus := dialBackend(t, address, kubemq.Options{})
	publishErr := errors.Join(bus.Publish(t.Context(), topic.Queues, []backend.Message{{Channel: "a", Payload: make([]byte, 2<<20)}})...)
	requireEqual(t, "the code for a full queue", reason.QuotaExceeded, reason.Of(publishErr))
	requestErr := make(chan error, 1)
	command := &makeBatch("a", 1, 1)[0]
	requireNoError(t, bus.Request(newTimeoutContext(t), topic.Commands, command, func(_ backend.Response, err error) { requestErr <- err }))
	if err := testkit.Receive(t, requestErr); !errors.Is(err, backend.ErrNoResponder) {
		t.Errorf("a request with no responder returned %v, expected ErrNoResponder", err)
	}
}

// blockingWriter collects log output. Write blocks until unblock is closed.
type blockingWriter struct {
	unblock chan struct{}
	output  bytes.Buffer
}

func (w *blockingWriter) Write(data []byte) (int, error) {
	<-w.unblock
	return w.output.Write(data)
}

func TestBlockedLogHandlerDelaysOnlyClose(t *testing.T) {
	t.Parallel()
	p := newProxy(t, startGRPCAPI(t))
	log := &blockingWriter{unblock: make(chan struct{})}
	bus := dialBackend(t, p.address, kubemq.Options{Logger: slog.New(slog.NewTextHandler(log, nil))})
	unblockLog := sync.OnceFunc(func() { close(log.unblock) })
	defer unblockLog()

	p.setMode(modeRefuse)
	waitForReadiness(t, bus, false)
	p.setMode(modeForward)
	waitForReadiness(t, bus, true)
	publishBatch(t, bus, topic.Events, makeBatch("a", 1, 1))

	time.AfterFunc(50*time.Millisecond, unblockLog) // Close must wait for this
	requireNoError(t, bus.Close())
	for _, expected := range []string{"KubeMQ is unreachable; retrying", "KubeMQ is reachable"} {
		if !strings.Contains(log.output.String(), expected) {
			t.Errorf("after Close, the log is %q, expected it to contain %q", log.output.String(), expected)
		}
	}
}

func TestCallsAfterCloseReturnErrClosed(t *testing.T) {
	t.Parallel()
	bus := dialBackend(t, startGRPCAPI(t), kubemq.Options{})
	consumer := newTestConsumer(t, bus, "a")
	requireNoError(t, bus.Close())

	ctx, batch := newTimeoutContext(t), makeBatch("a", 1, 1)
	errs := map[string]error{
		"Ready":   bus.Ready(),
		"Publish": errors.Join(bus.Publish(ctx, topic.Events, batch)...),
		"Request": bus.Request(ctx, topic.Commands, &batch[0], nil),
		"Settle":  consumer.Settle(ctx, nil, nil),
	}
	_, errs["Subscribe"] = bus.Subscribe(ctx, backend.Source{Channel: "a"}, nil)
	_, errs["Respond"] = bus.Respond(ctx, backend.Source{Pattern: topic.Commands, Channel: "a"}, nil)
	_, errs["Consume"] = bus.Consume(ctx, "a")
	_, errs["Receive"] = consumer.Receive(ctx, 1)
	for method, err := range errs {
		if !errors.Is(err, backend.ErrClosed) {
			t.Errorf("%s returned %v, expected ErrClosed", method, err)
		}
	}
}
