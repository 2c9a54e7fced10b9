package topic_test

import "testing"

const (
	typicalTopic   = "events/factory7/line3/press12/temperature"
	typicalChannel = "factory7.line3.press12.temperature"
	typicalFilter  = "events/factory7/+/+/temperature"
)

func TestRejectionsDoNotAllocate(t *testing.T) {
	for _, c := range rejectionCases {
		allocations := testing.AllocsPerRun(10, func() {
			if c.publishCode != 0 {
				_, _ = c.mapper.Publish(c.name)
			}
			if c.subscribeCode != 0 {
				_, _ = c.mapper.Subscribe(c.name, 1)
			}
		})
		if allocations != 0 {
			t.Errorf("rejecting %.60q allocates %v times", c.name, allocations)
		}
	}
}

func TestAllocations(t *testing.T) {
	f := mustSubscribe(t, defaultMapper, typicalFilter)
	longest := makeName(1024)
	for name, c := range map[string]struct {
		limit float64
		run   func()
	}{
		"Publish":         {1, func() { _, _ = defaultMapper.Publish(typicalTopic) }},
		"Publish escaped": {1, func() { _, _ = exactMapper.Publish("a b//1.0") }},
		"Publish longest": {1, func() { _, _ = defaultMapper.Publish(longest) }},
		"Subscribe":       {1, func() { _, _ = defaultMapper.Subscribe("events/a/+/#", 1) }},
		"Matches":         {0, func() { f.Matches(typicalChannel) }},
		"Topic published": {0, func() { f.Topic(typicalChannel, typicalTopic) }},
		"Topic expanded":  {1, func() { f.Topic(typicalChannel, "") }},
	} {
		if got := testing.AllocsPerRun(10, c.run); got > c.limit {
			t.Errorf("%s allocates %v times, expected at most %v", name, got, c.limit)
		}
	}
}

func BenchmarkPublish(b *testing.B) {
	for name, text := range map[string]string{"typical": typicalTopic, "escaped": "zigbee2mqtt/Living Room/set", "refused": "events/a//b"} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, _ = defaultMapper.Publish(text)
			}
		})
	}
}

func BenchmarkSubscribe(b *testing.B) {
	for b.Loop() {
		_, _ = defaultMapper.Subscribe(typicalFilter, 1)
	}
}

func BenchmarkMatches(b *testing.B) {
	f := mustSubscribe(b, defaultMapper, typicalFilter)
	for b.Loop() {
		f.Matches(typicalChannel)
	}
}

func BenchmarkTopic(b *testing.B) {
	f := mustSubscribe(b, defaultMapper, typicalFilter)
	for name, published := range map[string]string{"published": typicalTopic, "filled": ""} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				f.Topic(typicalChannel, published)
			}
		})
	}
}
