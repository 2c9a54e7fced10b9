package embedded_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// groupFilters all match the channel "a.b".
var groupFilters = []string{"a.b", "a.*", "a.>"}

func TestDeclinedEventGoesToAnotherGroupMember(t *testing.T) {
	const eventCount = 6
	// With acceptingIndex -1, every member declines.
	for acceptingIndex := -1; acceptingIndex < len(groupFilters); acceptingIndex++ {
		bus := newInMemoryBus(t, embedded.Options{})
		callCounts := map[[2]int]int{} // by member index and event number
		for index, filter := range groupFilters {
			addSubscription(t, bus, backend.Source{Channel: filter, Group: "g"}, func(ctx context.Context, messages []backend.Message) {
				callCounts[[2]int{index, int(parsePayloadNumber(t, &messages[0]))}]++
				if index != acceptingIndex {
					backend.Decline(ctx)
				}
			})
		}
		publishMessages(t, bus, topic.Events, makeNumberedMessages("a.b", 0, eventCount, 0))
		for event := range eventCount {
			for index := range groupFilters {
				actual := callCounts[[2]int{index, event}]
				if required := acceptingIndex < 0 || index == acceptingIndex; actual > 1 || required && actual == 0 {
					t.Errorf("acceptingIndex %d: member %d was called %d times for event %d", acceptingIndex, index, actual, event)
				}
			}
		}
	}
}

func TestUngroupedHandlerReceivesCallerContext(t *testing.T) {
	bus := newInMemoryBus(t, embedded.Options{})
	var actual context.Context
	addSubscription(t, bus, backend.Source{Channel: "a"}, func(ctx context.Context, _ []backend.Message) { actual = ctx })
	addSubscription(t, bus, backend.Source{Channel: "a", Group: "g"}, func(context.Context, []backend.Message) {})
	publishMessages(t, bus, topic.Events, makeNumberedMessages("a", 0, 1, 0))
	requireEqual(t, "context", actual, t.Context())
}

func TestDeclinedRequestGoesToAnotherResponder(t *testing.T) {
	for _, group := range []string{"", "g"} {
		// With acceptingIndex -1, every responder declines.
		for acceptingIndex := -1; acceptingIndex < len(groupFilters); acceptingIndex++ {
			t.Run(fmt.Sprintf("group=%s/acceptingIndex=%d", group, acceptingIndex), func(t *testing.T) {
				bus := newInMemoryBus(t, embedded.Options{})
				callCounts := make([]int, len(groupFilters))
				for index, filter := range groupFilters {
					source := backend.Source{Pattern: topic.Queries, Channel: filter, Group: group}
					_, err := bus.Respond(t.Context(), source, func(ctx context.Context, _ *backend.Message, reply func(backend.Response)) {
						callCounts[index]++
						if index != acceptingIndex {
							backend.Decline(ctx)
							return
						}
						reply(backend.Response{Executed: true})
					})
					requireNoError(t, err)
				}
				var expectedErr error
				if acceptingIndex < 0 {
					expectedErr = backend.ErrNoResponder
				}
				for range groupFilters { // one request for each round-robin position
					clear(callCounts)
					doneCount := 0
					request := &backend.Message{Channel: "a.b"}
					requireNoError(t, bus.Request(t.Context(), topic.Queries, request, func(response backend.Response, err error) {
						doneCount++
						requireErrorIs(t, err, expectedErr)
						requireEqual(t, "Executed", response.Executed, expectedErr == nil)
					}))
					requireEqual(t, "calls of done", doneCount, 1)
					for index, actual := range callCounts {
						if required := acceptingIndex < 0 || group == ""; actual > 1 || required && actual == 0 {
							t.Errorf("responder %d was called %d times for one request", index, actual)
						}
					}
				}
			})
		}
	}
}
