package mqttkube_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// interceptedBus is a remote bus that passes each Publish to intercept, if that is set.
type interceptedBus struct {
	*embedded.Bus
	intercept func(context.Context, topic.Pattern, []mqttkube.Message) []error
}

func (b *interceptedBus) Features() mqttkube.Features {
	features := b.Bus.Features()
	features.Inline = false
	return features
}

func (b *interceptedBus) Publish(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
	if b.intercept != nil {
		return b.intercept(ctx, pattern, batch)
	}
	return b.Bus.Publish(ctx, pattern, batch)
}

// refuseEventsAfter makes each Events publish wait for release and then fail with 0x87.
func (b *interceptedBus) refuseEventsAfter(release chan struct{}) {
	synctest.Wait()
	b.intercept = func(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
		if pattern != topic.Events {
			return b.Bus.Publish(ctx, pattern, batch)
		}
		<-release
		return backend.FailAll(len(batch), reason.NotAuthorized)
	}
}

func connectPublisher(t *testing.T, bus mqttkube.Backend) *testClient {
	return connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "publisher"})
}

func TestRefusedClearKeepsLaterClear(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := &interceptedBus{Bus: newBus(t, embedded.Options{}).Bus}
		first, second := connectPublisher(t, bus), connectPublisher(t, bus.Bus)
		first.mustPublish(t, first.newRetainedPublication("a", "old"))
		release := make(chan struct{})
		bus.refuseEventsAfter(release)
		first.Publish(first.newRetainedPublication("a", ""))
		synctest.Wait()
		second.mustPublish(t, second.newRetainedPublication("a", ""))
		close(release)
		time.Sleep(time.Minute)
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus.Bus, "a"), nil)
	})
}

func TestInterleavedPublishSurvivesRollback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := &interceptedBus{Bus: newBus(t, embedded.Options{}).Bus}
		first, second := connectPublisher(t, bus), connectPublisher(t, bus.Bus)
		first.mustPublish(t, first.newRetainedPublication("a", "old"))
		release, isSplit := make(chan struct{}), false
		bus.intercept = func(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
			if pattern == topic.Events {
				return backend.FailAll(len(batch), reason.NotAuthorized)
			}
			if !isSplit && len(batch) == 2 {
				isSplit = true
				bus.Bus.Publish(ctx, pattern, batch[:1])
				<-release
				batch = batch[1:]
			}
			return bus.Bus.Publish(ctx, pattern, batch)
		}
		first.Publish(first.newRetainedPublication("a", "refused 1"), first.newRetainedPublication("a", "refused 2"))
		synctest.Wait()
		second.mustPublish(t, second.newRetainedPublication("a", "acknowledged"))
		close(release)
		time.Sleep(time.Minute)
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus.Bus, "a"), []string{"acknowledged"})
	})
}

func TestRefusalThatAnotherRollbackMayUndoHasAnUnknownOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := newBus(t, embedded.Options{}).Bus
		firstBus, secondBus := &interceptedBus{Bus: shared}, &interceptedBus{Bus: shared}
		first, second := connectPublisher(t, firstBus), connectPublisher(t, secondBus)
		first.mustPublish(t, first.newRetainedPublication("a", "old"))
		releaseFirst, releaseSecond := make(chan struct{}), make(chan struct{})
		firstBus.refuseEventsAfter(releaseFirst)
		secondBus.refuseEventsAfter(releaseSecond)
		first.Publish(first.newRetainedPublication("a", "refused 1"))
		synctest.Wait()
		second.Publish(second.newRetainedPublication("a", "refused 2"))
		synctest.Wait()
		close(releaseFirst)
		expectEqual(t, "code", first.publishAndGetCodes(), []reason.Code{reason.Unspecified})
		close(releaseSecond)
		expectEqual(t, "code", second.publishAndGetCodes(), []reason.Code{reason.NotAuthorized})
		time.Sleep(time.Minute)
		expectEqual(t, "retained", readRetainedOnNewGateway(t, shared, "a"), []string{"refused 1"})
	})
}

func TestUnknownOutcomeKeepsRetainedMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := &interceptedBus{Bus: newBus(t, embedded.Options{}).Bus}
		gateway := newGateway(t, bus, mqttkube.Options{})
		will := &mqttkube.Publication{Topic: []byte("status"), Payload: []byte("offline"), QoS: 1, Retain: true}
		device := connectClient(t, gateway, mqttkube.ClientInfo{ID: "device", Will: will})
		device.mustPublish(t, device.newRetainedPublication("status", "online"))
		watcher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "watcher"}, "status")
		synctest.Wait()
		bus.intercept = func(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
			errs := bus.Bus.Publish(ctx, pattern, batch)
			if pattern == topic.Events {
				return backend.FailAll(len(batch), fmt.Errorf("no confirmation: %w", mqttkube.ErrOutcomeUnknown))
			}
			return errs
		}
		device.Detach(reason.Unspecified)
		time.Sleep(time.Minute)
		expectEqual(t, "live", watcher.acknowledgeAll(), []string{"online", "offline"})
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus.Bus, "status"), []string{"offline"})
	})
}

func TestRetryDuringDeferredRollback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := &interceptedBus{Bus: newBus(t, embedded.Options{}).Bus}
		publisher := connectPublisher(t, bus)
		publisher.mustPublish(t, publisher.newRetainedPublication("a", "old"))
		var storeDown, hasFailed atomic.Bool
		bus.intercept = func(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
			if pattern == topic.Events {
				storeDown.Store(!hasFailed.Swap(true))
				return backend.FailAll(len(batch), reason.NotAuthorized)
			}
			if storeDown.Load() {
				return backend.FailAll(len(batch), errBusDown)
			}
			return bus.Bus.Publish(ctx, pattern, batch)
		}
		expectEqual(t, "code", publisher.publishAndGetCodes(publisher.newRetainedPublication("a", "refused 1")), []reason.Code{reason.Unspecified})
		storeDown.Store(false)
		expectEqual(t, "code", publisher.publishAndGetCodes(publisher.newRetainedPublication("a", "refused 2")), []reason.Code{reason.NotAuthorized})
		time.Sleep(time.Minute)
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus.Bus, "a"), []string{"old"})
	})
}
