package kubemq_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestStartsWhileTheServerIsDown(t *testing.T) {
	t.Parallel()
	for _, mode := range []proxyMode{modeRefuse, modeDrop} {
		p := newProxy(t, startGRPCAPI(t))
		p.setMode(mode)
		bus := dialBackend(t, p.address, kubemq.Options{Timeout: time.Second})
		err := errors.Join(bus.Publish(t.Context(), topic.Queues, makeBatch("a", 1, 1))...)
		if bus.Ready() == nil || err == nil || errors.Is(err, backend.ErrOutcomeUnknown) {
			t.Fatalf("with no server, Ready returned %v and Publish returned %v, expected definite failures", bus.Ready(), err)
		}
		p.setMode(modeForward)
		waitForReadiness(t, bus, true)
		publishBatch(t, bus, topic.Queues, makeBatch("a", 1, 1))
	}
}

func TestOutage(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]proxyMode{"server crash": modeRefuse, "network partition": modeDrop} {
		t.Run(name, func(t *testing.T) {
			runOnEachServer(t, func(t *testing.T, address string) { checkOutageRecovery(t, address, mode) })
		})
	}
}

// checkOutageRecovery disconnects one back end while another keeps publishing. Before the outage, the
// disconnected one has received stored events on activeChannel, and none on idleChannel.
func checkOutageRecovery(t *testing.T, address string, mode proxyMode) {
	p := newProxy(t, address)
	activeChannel, idleChannel := newChannelName(), newChannelName()
	bus := dialBackend(t, p.address, kubemq.Options{Timeout: 2 * time.Second})
	otherBus := dialBackend(t, address, kubemq.Options{})
	storedEarlier := subscribePayloads(t, otherBus, backend.Source{Pattern: topic.Store, Channel: idleChannel})
	publishBatch(t, otherBus, topic.Store, makeBatch(idleChannel, 1, 2))
	expectPayloads(t, storedEarlier, 1, 2)
	activePayloads := subscribePayloads(t, bus, backend.Source{Pattern: topic.Store, Channel: activeChannel})
	idlePayloads := subscribePayloads(t, bus, backend.Source{Pattern: topic.Store, Channel: idleChannel})
	events := subscribePayloads(t, bus, backend.Source{Channel: activeChannel})
	publishBatch(t, otherBus, topic.Store, makeBatch(activeChannel, 1, 3))
	expectPayloads(t, activePayloads, 1, 3)
	requestReceived, requestErr := make(chan struct{}), make(chan error, 1)
	_, err := otherBus.Respond(newTimeoutContext(t), backend.Source{Pattern: topic.Queries, Channel: activeChannel},
		func(context.Context, *backend.Message, func(backend.Response)) { close(requestReceived) })
	requireNoError(t, err)
	requestCtx, cancel := context.WithTimeout(t.Context(), 2*callTimeout)
	defer cancel()
	query := &makeBatch(activeChannel, 1, 1)[0]
	requireNoError(t, bus.Request(requestCtx, topic.Queries, query, func(_ backend.Response, err error) { requestErr <- err }))
	testkit.Receive(t, requestReceived)
	consumer := newTestConsumer(t, bus, activeChannel)

	p.setMode(mode)
	publishErr := errors.Join(bus.Publish(t.Context(), topic.Events, makeBatch(idleChannel, 1, 2))...)
	if publishErr == nil || mode == modeDrop && !errors.Is(publishErr, backend.ErrOutcomeUnknown) {
		t.Errorf("a publish during the outage returned %v", publishErr)
	}
	if testkit.Receive(t, requestErr) == nil {
		t.Error("a pending request succeeded during the outage")
	}
	waitForReadiness(t, bus, false)
	publishBatch(t, otherBus, topic.Store, append(makeBatch(activeChannel, 4, 6), makeBatch(idleChannel, 3, 5)...))
	publishBatch(t, otherBus, topic.Queues, makeBatch(activeChannel, 1, 2))

	p.setMode(modeForward)
	expectPayloads(t, activePayloads, 4, 6)
	expectPayloads(t, idlePayloads, 3, 5)
	consumer.expectMessages(1, 2)
	testkit.WaitUntil(t, "events are delivered again", func() bool {
		publishBatch(t, otherBus, topic.Events, makeBatch(activeChannel, 1, 1))
		return len(events) > 0
	})
	requireNoError(t, bus.Close())
	testkit.WaitUntil(t, "every connection is closed", func() bool { return p.connectionCount() == 0 })
}
