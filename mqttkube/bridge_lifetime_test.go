package mqttkube_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func isChannelClosed(done <-chan struct{}) bool {
	synctest.Wait()
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func TestClientCloseReturnsAfterTakeover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		client := dialClient(t, gateway, "app")
		subscriber, err := client.Consume(t.Context(), mqttkube.ConsumeOptions{Filter: "e"}, func(ctx context.Context, _ *mqttkube.Received) error {
			<-ctx.Done()
			return ctx.Err()
		})
		expectEqual(t, "Consume", err, nil)
		defer subscriber.Close()
		expectEqual(t, "Publish", client.Publish(t.Context(), "e", nil), nil)
		synctest.Wait()
		dialClient(t, gateway, "app")
		go client.Close()
		time.Sleep(time.Hour)
		expectEqual(t, "Done is closed an hour after Close", isChannelClosed(client.Done()), true)
	})
}

func TestTakenOverClientReceivesNoRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		respond := func(context.Context, *mqttkube.Received) (mqttkube.Response, error) { return mqttkube.Response{}, nil }
		options, unblocked := mqttkube.ConsumeOptions{Filter: "$serve/commands/c"}, make(chan struct{})
		previous := dialClient(t, gateway, "app")
		defer close(unblocked)
		_, err := previous.Respond(t.Context(), options, respond)
		expectEqual(t, "Respond", err, nil)
		expectEqual(t, "Subscribe", previous.Subscribe(t.Context(), "e", func(mqttkube.Delivery) error { <-unblocked; return nil }), nil)
		expectEqual(t, "Publish", previous.Publish(t.Context(), "e", nil), nil)
		synctest.Wait()
		_, err = dialClient(t, gateway, "app").Respond(t.Context(), options, respond)
		expectEqual(t, "Respond", err, nil)
		synctest.Wait()
		failureCount := 0
		for range 10 {
			if response, _ := gateway.Request(t.Context(), mqttkube.Identity{ClientID: "requester"}, newMessage("commands/c", "")); !response.Executed {
				failureCount++
			}
		}
		expectEqual(t, "failed requests", failureCount, 0)
	})
}

func TestClientCloseFailsAPublishAfterTakeover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		client, returned := dialClient(t, gateway, "app"), make(chan struct{})
		synctest.Wait()
		defer bus.blockPublishes()()
		go func() {
			defer close(returned)
			_ = client.Publish(context.Background(), "store/s", nil)
		}()
		synctest.Wait()
		dialClient(t, gateway, "app")
		expectEqual(t, "Close", client.Close(), nil)
		time.Sleep(time.Hour)
		expectEqual(t, "Publish has returned", isChannelClosed(returned), true)
	})
}

func TestTakenOverClientPublishesNothingAfterItsWill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		reader := connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader"}, "store/status")
		client, err := mqttkube.Dial(t.Context(), gateway, mqttkube.ClientInfo{ID: "app", Will: new(newMessage("store/status", "offline"))})
		expectEqual(t, "Dial", err, nil)
		defer client.Close()
		synctest.Wait()
		release := bus.blockPublishes()
		defer release()
		for range 8 { // these fill the batcher
			go func() { _ = client.Publish(t.Context(), "store/bulk", make([]byte, 1<<20)) }()
		}
		synctest.Wait()
		go func() { _ = client.Publish(t.Context(), "store/status", []byte("online")) }()
		synctest.Wait()
		dialClient(t, gateway, "app")
		synctest.Wait()
		release()
		if payloads := reader.acknowledgeAll(); slices.Index(payloads, "offline") != len(payloads)-1 {
			t.Errorf("got %q, expected the will last", payloads)
		}
	})
}

func TestRespondSkipsARequestThatHasTimedOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{RequestTimeout: 3 * time.Second})
		client, start := dialClient(t, gateway, "app"), time.Now()
		lateStarts := make(chan string, 10)
		_, err := client.Respond(t.Context(), mqttkube.ConsumeOptions{Filter: "$serve/commands/c"}, func(ctx context.Context, _ *mqttkube.Received) (mqttkube.Response, error) {
			if elapsed := time.Since(start); elapsed > 3*time.Second && ctx.Err() == nil {
				lateStarts <- elapsed.String()
			}
			time.Sleep(2 * time.Second)
			return mqttkube.Response{}, nil
		})
		expectEqual(t, "Respond", err, nil)
		for range 5 {
			go func() { _, _ = client.Request(t.Context(), "commands/c", nil) }()
		}
		time.Sleep(time.Minute)
		for len(lateStarts) > 0 {
			t.Errorf("the handler started with a live context after %s; the request timed out after 3s", <-lateStarts)
		}
	})
}

func TestShutdownCompletesABridgePublishInProgress(t *testing.T) {
	failureCount, firstErr := 0, error(nil)
	for range 30 {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{})
			gateway := newGateway(t, bus, mqttkube.Options{})
			synctest.Wait()
			release := bus.blockPublishes()
			message := mqttkube.Publication{Topic: []byte("store/s"), Payload: make([]byte, 1<<20)}
			result := make(chan error, 1)
			go func() {
				result <- gateway.Publish(t.Context(), appIdentity, slices.Repeat([]mqttkube.Publication{message}, 20)...)
			}()
			synctest.Wait()
			go func() { _ = gateway.Shutdown(context.Background()) }()
			synctest.Wait()
			release()
			if err := <-result; err != nil {
				failureCount, firstErr = failureCount+1, err
			}
		})
	}
	if failureCount > 0 {
		t.Errorf("%d of 30 calls failed although Shutdown had no deadline: %v", failureCount, firstErr)
	}
}

func TestShutdownWaitsForABridgePublishBeforeTheBus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unblocked := make(chan struct{})
		// The interceptor stands in for a preemption of the publishing goroutine.
		pause := func(context.Context, mqttkube.Access, *mqttkube.Publication) error { <-unblocked; return nil }
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{PublishInterceptors: []mqttkube.PublishInterceptor{pause}})
		result, stopped := make(chan error, 1), make(chan struct{})
		go func() {
			result <- gateway.Publish(t.Context(), appIdentity, newMessage("e", ""), newMessage("store/s", ""))
		}()
		synctest.Wait()
		go func() {
			defer close(stopped)
			_ = gateway.Shutdown(context.Background())
		}()
		returnedEarly := isChannelClosed(stopped)
		close(unblocked)
		if err := <-result; returnedEarly || err != nil {
			t.Errorf("Shutdown returned before Publish: %v; Publish returned %v", returnedEarly, err)
		}
	})
}

func TestShutdownCompletesPublishAsync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		client, result := dialClient(t, gateway, "app"), make(chan error, 1)
		synctest.Wait()
		release := bus.blockPublishes()
		client.PublishAsync(newMessage("store/s", ""), func(err error) { result <- err })
		synctest.Wait()
		go func() { _ = gateway.Shutdown(context.Background()) }()
		synctest.Wait()
		release()
		expectEqual(t, "result", fmt.Sprint(<-result), "<nil>")
	})
}

func TestClientSubscribeKeepsOrderWithinEachFilterUnderBackpressure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), "app")
		unblocked := make(chan struct{})
		var got []int
		for _, filter := range []string{"0", "1"} {
			expectEqual(t, "Subscribe", client.Subscribe(t.Context(), filter, func(d mqttkube.Delivery) error {
				<-unblocked
				index, err := strconv.Atoi(string(d.Payload[:4]))
				got = append(got, index)
				return err
			}), nil)
		}
		for i := range 3000 {
			expectEqual(t, "Publish", client.Publish(t.Context(), strconv.Itoa(i%2), fmt.Appendf(nil, "%04d%s", i, kilobyte)), nil)
		}
		close(unblocked)
		synctest.Wait()
		next := [2]int{0, 1}
		for _, index := range got {
			expectEqual(t, "the filter's next message", index, next[index%2])
			next[index%2] += 2
		}
		expectEqual(t, "messages", len(got), 3000)
	})
}

func TestTotalBytesBoundsHandlerQueues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{TotalBytes: 4 << 20}})
		for range 100 {
			_, err := gateway.Subscribe(t.Context(), appIdentity, mqttkube.SubscribeOptions{Filter: "e"}, func(ctx context.Context, _ *mqttkube.Received) { <-ctx.Done() })
			expectEqual(t, "Subscribe", err, nil)
		}
		before := measureLiveHeap()
		for range 40 {
			expectEqual(t, "Publish", gateway.Publish(t.Context(), appIdentity, mqttkube.Publication{Topic: []byte("e"), Payload: make([]byte, 32<<10)}), nil)
		}
		synctest.Wait()
		if growth := measureLiveHeap() - before; growth > 16<<20 {
			t.Errorf("the heap grew by %d MiB with TotalBytes of 4 MiB; HeldBytes is %d", growth>>20, gateway.Stats().HeldBytes)
		}
	})
}

// cycleDetectingContext ends a recursive call of Value, which would otherwise overflow the stack.
type cycleDetectingContext struct {
	context.Context
	depth    atomic.Int32
	hasCycle atomic.Bool
}

func (c *cycleDetectingContext) Value(key any) any {
	defer c.depth.Add(-1)
	if c.depth.Add(1) > 100 {
		c.hasCycle.Store(true)
		return nil
	}
	return c.Context.Value(key)
}

type tenantKey struct{}

// captureHandlerContext publishes an event with ctx, and returns the context of a bus handler that received it.
func captureHandlerContext(ctx context.Context, t *testing.T, bus *faultyBus, gateway *mqttkube.Gateway) (handlerCtx context.Context) {
	var once sync.Once
	stop, err := bus.Subscribe(ctx, mqttkube.Source{Pattern: topic.Events, Channel: "in"}, func(ctx context.Context, _ []mqttkube.Message) {
		once.Do(func() { handlerCtx = ctx })
	})
	expectEqual(t, "Subscribe", err, nil)
	defer stop()
	expectEqual(t, "Publish", gateway.Publish(ctx, appIdentity, newMessage("in", "")), nil)
	return handlerCtx
}

func TestPublishAcceptsTheContextOfABusHandler(t *testing.T) {
	readValue := func(ctx context.Context, _ mqttkube.Access, _ *mqttkube.Publication) error {
		_ = ctx.Value(tenantKey{})
		return nil
	}
	bus := newBus(t, embedded.Options{})
	gateway := newGateway(t, bus, mqttkube.Options{PublishInterceptors: []mqttkube.PublishInterceptor{readValue}})
	for range 20 {
		ctx := &cycleDetectingContext{Context: captureHandlerContext(t.Context(), t, bus, gateway)}
		expectEqual(t, "Publish", gateway.Publish(ctx, appIdentity, newMessage("out", "")), nil)
		expectEqual(t, "Value is infinitely recursive", ctx.hasCycle.Load(), false)
	}
}

func TestBusHandlerContextHasNoValuesOfAnotherPublisher(t *testing.T) {
	bus := newBus(t, embedded.Options{})
	gateway := newGateway(t, bus, mqttkube.Options{})
	for range 20 {
		handlerCtx := captureHandlerContext(context.WithValue(t.Context(), tenantKey{}, "a"), t, bus, gateway)
		expectEqual(t, "Publish", gateway.Publish(context.WithValue(t.Context(), tenantKey{}, "b"), mqttkube.Identity{ClientID: "b"}, newMessage("other", "")), nil)
		expectEqual(t, "tenant a's context has tenant b's value", handlerCtx.Value(tenantKey{}) == "b", false)
	}
}

func TestRequestTimeoutWithACustomCauseWrapsDeadlineExceeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "silent"}, "$serve/queries/q")
		for range 50 {
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, errors.New("custom cause"))
			_, err := gateway.Request(ctx, appIdentity, newMessage("queries/q", ""))
			cancel()
			expectEqual(t, fmt.Sprintf("%q wraps DeadlineExceeded", err), errors.Is(err, context.DeadlineExceeded), true)
		}
	})
}

func TestFailedClientSubscribeKeepsThePreviousHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), "app")
		canceled, cancel := context.WithCancel(t.Context())
		cancel()
		handled := make(chan string, 1)
		for range 50 {
			expectEqual(t, "Subscribe", client.Subscribe(t.Context(), "e", func(mqttkube.Delivery) error { handled <- "previous"; return nil }), nil)
			if client.Subscribe(canceled, "e", func(mqttkube.Delivery) error { handled <- "refused"; return nil }) != nil {
				expectEqual(t, "Publish", client.Publish(t.Context(), "e", nil), nil)
				expectEqual(t, "handler", <-handled, "previous")
			}
		}
	})
}

func TestConcurrentBridgeCallsEndAtShutdown(t *testing.T) {
	for iteration := range 20 {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		var workers sync.WaitGroup
		var callCount atomic.Int32
		busy := make(chan struct{})
		for range 4 {
			workers.Go(func() {
				for gateway.Ready() == nil {
					client := mqttkube.NewClient(gateway, appIdentity)
					ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
					_, _ = client.Respond(ctx, mqttkube.ConsumeOptions{Filter: "$serve/queries/q", Concurrency: 2},
						func(context.Context, *mqttkube.Received) (mqttkube.Response, error) { return mqttkube.Response{}, nil })
					for _, filter := range []string{"e", "store/s", queueFilter} {
						_ = client.Subscribe(ctx, filter, func(mqttkube.Delivery) error { return nil })
					}
					for _, name := range []string{"e", "store/s", queueTopic} {
						client.PublishAsync(newMessage(name, "x"), nil)
						_ = client.Publish(ctx, name, nil)
					}
					_, _ = client.Request(ctx, "queries/q", nil)
					client.Unsubscribe("e")
					if count := callCount.Add(1); count == int32(10+iteration) {
						close(busy)
					} else if count%7 == 0 {
						gateway.Disconnect(appIdentity.ClientID)
					}
					cancel()
					_ = client.Close()
				}
			})
		}
		<-busy
		expectEqual(t, "Shutdown", gateway.Shutdown(t.Context()), nil)
		workers.Wait()
		testkit.WaitUntil(t, "the handler queues are empty", func() bool { return gateway.Stats().HeldBytes == 0 })
	}
}
