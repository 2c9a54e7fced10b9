package mqttkube_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// newQuery returns a request from the client "caller", whose payload is also its Correlation Data.
func (p *testClient) newQuery(t testingT, payload string, expiry time.Duration) mqttkube.Publication {
	m := p.newPublication("queries/q", payload)
	var err error
	m.Properties, err = props.Properties{ResponseTopic: "$reply/caller/r", CorrelationData: m.Payload}.Block()
	expectEqual(t, "Block", err, nil)
	m.Expiry = expiry
	return m
}

func (p *testClient) takeReplies(t testingT) (correlations []string) {
	for _, d := range p.takeDeliveries() {
		properties, err := d.Properties.Decode()
		expectEqual(t, "Decode", err, nil)
		correlations = append(correlations, string(properties.CorrelationData))
	}
	return correlations
}

func newBusWithResponder(t *testing.T, handle mqttkube.Responder) *faultyBus {
	bus := newBus(t, embedded.Options{})
	_, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: topic.Queries, Channel: "q"}, handle)
	expectEqual(t, "Respond", err, nil)
	return bus
}

func TestRequestsOfOneReadKeepTheirOwnTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBusWithResponder(t, func(_ context.Context, request *mqttkube.Message, reply func(mqttkube.Response)) {
			if string(request.Payload) == "answered" {
				reply(mqttkube.Response{Executed: true})
			}
		})
		gateway := newGateway(t, bus, mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		p.mustPublish(t, p.newQuery(t, "answered", 0), p.newQuery(t, "default", 0), p.newQuery(t, "short", time.Second), p.newQuery(t, "long", 5*time.Second))
		for _, step := range []struct {
			after    time.Duration
			expected string
		}{{0, "answered"}, {time.Second, "short"}, {4 * time.Second, "long"}, {25 * time.Second, "default"}} {
			time.Sleep(step.after)
			expectEqual(t, "replies", p.takeReplies(t), []string{step.expected})
		}
		expectEqual(t, "pending requests", gateway.Stats().PendingRequests, 0)
	})
}

func TestRequestsAndResponsesOfOneReadShareAFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		device := connectClient(t, gateway, mqttkube.ClientInfo{ID: "device"}, "$serve/queries/q")
		caller := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		caller.mustPublish(t, caller.newQuery(t, "a", 0), caller.newQuery(t, "b", 0), caller.newQuery(t, "c", 0))
		expectEqual(t, "the device's flushes", device.flushes.Load(), 1)

		var answers []mqttkube.Publication
		for _, d := range device.takeDeliveries() {
			properties, err := d.Properties.Decode()
			expectEqual(t, "Decode", err, nil)
			answers = append(answers, device.newPublication(properties.ResponseTopic, "x"))
		}
		caller.flushes.Store(0)
		device.mustPublish(t, answers...)
		expectEqual(t, "replies", caller.takeReplies(t), []string{"a", "b", "c"})
		expectEqual(t, "the caller's flushes", caller.flushes.Load(), 1)
	})
}

func TestRequestAfterASlowOneInTheSameReadGetsItsOwnTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBusWithResponder(t, func(context.Context, *mqttkube.Message, func(mqttkube.Response)) { time.Sleep(2 * time.Second) })
		p := connectClient(t, newGateway(t, bus, mqttkube.Options{RequestTimeout: time.Second}), mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		p.mustPublish(t, p.newQuery(t, "a", 0), p.newQuery(t, "b", 0))
		expectEqual(t, "replies", p.takeReplies(t), []string{"a", "b"})
	})
}

func TestUnansweredRequestKeepsNoOtherResponseInMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBusWithResponder(t, func(_ context.Context, request *mqttkube.Message, reply func(mqttkube.Response)) {
			if string(request.Payload) == "answered" {
				reply(mqttkube.Response{Executed: true, Body: make([]byte, 1<<20)})
			}
		})
		p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "caller"})
		queries := []mqttkube.Publication{p.newQuery(t, "ignored", 0)}
		for range 50 {
			queries = append(queries, p.newQuery(t, "answered", 0))
		}
		before := measureLiveHeap()
		p.mustPublish(t, queries...)
		if heapGrowth := measureLiveHeap() - before; heapGrowth > 5<<20 {
			t.Errorf("%d bytes are held", heapGrowth)
		}
	})
}

func TestDeclinedRequestCountsOnceForEachFilter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var counter metricCounter
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Observe: counter.observe})
		device := connectClient(t, gateway, mqttkube.ClientInfo{ID: "device"}, "$serve/queries/q", "$serve/queries/+", "$serve/queries/#")
		device.setDeliverError(reason.PacketTooLarge)
		caller := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		caller.mustPublish(t, caller.newQuery(t, "a", 0))
		expectEqual(t, "error and dropped counts",
			[]int{counter.getCount(mqttkube.OpServe, mqttkube.StatusError), counter.getCount(mqttkube.OpServe, mqttkube.StatusDropped)}, []int{3, 3})
	})
}

func getGoroutineID() string {
	buffer := make([]byte, 64)
	return strings.Fields(string(buffer[:runtime.Stack(buffer, false)]))[1]
}

func TestBeforeWaitRunsOnCallerGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		for i := range 300 { // a fan-out of this size calls BeforeWait
			connectClient(t, gateway, mqttkube.ClientInfo{ID: fmt.Sprint(i)}, "audit")
		}
		answer := mqttkube.Answer(func(ctx context.Context, _ mqttkube.Message) (mqttkube.Response, error) {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			bus.Publish(ctx, topic.Events, []mqttkube.Message{{Channel: "audit", Payload: []byte("x")}})
			return mqttkube.Response{}, nil
		})
		_, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: topic.Queries, Channel: "q"}, func(ctx context.Context, m *mqttkube.Message, reply func(mqttkube.Response)) {
			answer(ctx, m, reply)
			time.Sleep(time.Millisecond) // simulates preemption before Backend.Request returns
		})
		expectEqual(t, "Respond", err, nil)
		callerID, foreignCallCount := getGoroutineID(), 0
		caller := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller", BeforeWait: func() {
			if getGoroutineID() != callerID {
				foreignCallCount++
			}
		}}, "$reply/caller/r")
		caller.mustPublish(t, caller.newQuery(t, "a", 0))
		expectEqual(t, "BeforeWait calls on another goroutine", foreignCallCount, 0)
	})
}
