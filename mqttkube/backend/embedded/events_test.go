package embedded_test

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestRoutingAgreesWithMatchChannel(t *testing.T) {
	generateChannel := func(segments ...string) *rapid.Generator[string] {
		return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(segments), 1, 3), func(s []string) string { return strings.Join(s, ".") })
	}
	type subscription struct {
		filter, owner string // owner is the group name, or a unique id if there is no group
		stop          func()
	}
	rapidtest.Check(t, func(t *rapid.T) {
		bus, actual := newInMemoryBus(t, embedded.Options{}), map[string]int{}
		var active []subscription
		serial := 0
		t.Repeat(map[string]func(*rapid.T){
			"subscribe": func(t *rapid.T) {
				source := backend.Source{
					Channel: generateChannel("a", "b", "*").Draw(t, "filter"),
					Group:   rapid.SampledFrom([]string{"", "", "g", "h"}).Draw(t, "group"),
				}
				if rapid.Bool().Draw(t, "suffixWildcard") {
					source.Channel = source.Channel[:len(source.Channel)-1] + ">"
				}
				s := subscription{filter: source.Channel, owner: source.Group}
				serial++
				if s.owner == "" {
					s.owner = fmt.Sprint(serial)
				}
				stopped := false
				stop := addSubscription(t, bus, source, func(_ context.Context, messages []backend.Message) {
					if stopped || !topic.MatchChannel(s.filter, messages[0].Channel) {
						t.Fatalf("filter %q (stopped: %v) received channel %q", s.filter, stopped, messages[0].Channel)
					}
					actual[s.owner] += len(messages)
				})
				s.stop = func() {
					stop()
					stop() // stop is idempotent
					stopped = true
				}
				active = append(active, s)
			},
			"stop": func(t *rapid.T) {
				if len(active) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(active)-1).Draw(t, "index")
				active[i].stop()
				active = append(active[:i], active[i+1:]...)
			},
			"publish": func(t *rapid.T) {
				channel, expected := generateChannel("a", "b").Draw(t, "channel"), map[string]int{}
				for _, s := range active {
					if topic.MatchChannel(s.filter, channel) {
						expected[s.owner] = 4
					}
				}
				clear(actual)
				for range 2 { // a cache miss, then a hit
					publishMessages(t, bus, topic.Events, makeNumberedMessages(channel, 0, 2, 0))
				}
				if !maps.Equal(actual, expected) {
					t.Fatalf("got %v, expected %v", actual, expected)
				}
			},
		})
	})
}

func TestCachedRouteDoesNotAllocate(t *testing.T) {
	bus, ctx := newInMemoryBus(t, embedded.Options{}), t.Context()
	batch, callCount := makeNumberedMessages("a.b", 0, 3, 0), 0
	for _, source := range []backend.Source{{Channel: "a.b"}, {Channel: "a.>"}, {Channel: "*.b", Group: "g"}} {
		addSubscription(t, bus, source, func(context.Context, []backend.Message) { callCount++ })
	}
	requireEqual(t, "allocations", testing.AllocsPerRun(99, func() { bus.Publish(ctx, topic.Events, batch) }), 0)
	requireEqual(t, "calls", callCount, 100*(1+1+3))
}

func TestHandlerMaySubscribeStopAndPublish(t *testing.T) {
	bus, receivedCount := newInMemoryBus(t, embedded.Options{}), 0
	var stop func()
	stop = addSubscription(t, bus, backend.Source{Channel: "a"}, func(_ context.Context, messages []backend.Message) {
		stop()
		addSubscription(t, bus, backend.Source{Channel: "*"}, func(_ context.Context, messages []backend.Message) {
			receivedCount += len(messages)
		})
		publishMessages(t, bus, topic.Events, messages)
	})
	publishMessages(t, bus, topic.Events, makeNumberedMessages("a", 0, 2, 0))
	requireEqual(t, "messages for the new subscriber", receivedCount, 2)
}

// The batch has more channels than one router search takes.
func TestBatchOfManyChannelsReportsErrorsByIndex(t *testing.T) {
	bus := newInMemoryBus(t, embedded.Options{})
	var actual, expected []uint64
	addSubscription(t, bus, backend.Source{Channel: "a.*"}, func(_ context.Context, messages []backend.Message) {
		for i := range messages {
			actual = append(actual, parsePayloadNumber(t, &messages[i]))
		}
	})
	var batch []backend.Message
	for i := range 100 {
		channel := fmt.Sprint("a.", i)
		if i%7 == 0 {
			channel = "a.*" // invalid for publishing
		} else {
			expected = append(expected, uint64(2*i), uint64(2*i+1))
		}
		batch = append(batch, makeNumberedMessages(channel, 2*i, 2, 0)...)
	}
	errs := bus.Publish(t.Context(), topic.Events, batch)
	for index := range batch {
		requireEqual(t, fmt.Sprintf("message %d failed", index), errs[index] != nil, batch[index].Channel == "a.*")
	}
	requireEqual(t, "delivered payloads", fmt.Sprint(actual), fmt.Sprint(expected))
}
