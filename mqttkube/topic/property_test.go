package topic_test

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var mappers = []topic.Mapper{defaultMapper, exactMapper, storeMapper, prefixOnlyMapper, {Default: topic.Store, Exact: true}}

// generateConcatenation generates the concatenation of up to maxCount pieces.
func generateConcatenation(maxCount int, pieces ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, maxCount), func(s []string) string { return strings.Join(s, "") })
}

var (
	// validLevels generates valid topic levels with many bytes that need escaping.
	validLevels = generateConcatenation(4,
		"a", "b", "_", "x20", "_x20", "_x5F_", "_x00_", "_x2E_", " ", ":", ".", "*", ">", ";", "\t", "é", "$", "route", "events")
	// arbitraryNames generates names that may be invalid.
	arbitraryNames = generateConcatenation(7,
		"a", "/", "/", "/+", "/#", "+", "#", ".", "_x20", "_", " ", ":", "\x00", "\xff", "$", "$reply/", "$share/g/", "$share",
		"$serve/", "reply/", "events", "store/", "queues/", "commands/", "queries/", "kubemq_monitor", "kubemq_reports",
		makeName(236), makeName(1019))
	// nativeSegments generates channel segments that a native client could use.
	nativeSegments = generateConcatenation(3,
		"a", "/", "+", "#", "$", "\x00", "\xff", "\xc3", "_x2F_", "_x2B_", "_x23_", "_x00_", "_x2E_", "_xC3_", "_x20_", "_x5F_", "_x")
)

// checkRepeatedly is rapidtest.Check with many cases in each run, because most generated names are rejected.
func checkRepeatedly(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	rapidtest.Check(t, func(t *rapid.T) {
		for range 40 {
			property(t)
		}
	})
}

// drawTopicAndFilter draws a topic, and a filter that is similar to it.
func drawTopicAndFilter(t *rapid.T) (name, filter string) {
	prefix := rapid.SampledFrom([]string{"", "events/", "store/"}).Draw(t, "prefix")
	levels := rapid.SliceOfN(validLevels, 1, 4).Draw(t, "levels")
	name = prefix + strings.Join(levels, "/")
	for i := range levels {
		switch rapid.IntRange(0, 7).Draw(t, "change") {
		case 0, 1:
			levels[i] = "+"
		case 2:
			levels[i] = validLevels.Draw(t, "other")
		}
	}
	levels = levels[:len(levels)-rapid.IntRange(0, 1).Draw(t, "cut")]
	levels = append(levels, rapid.SampledFrom([][]string{nil, {"#"}, {"+"}, {"+", "#"}}).Draw(t, "tail")...)
	return name, prefix + strings.Join(levels, "/")
}

// getPatternPrefix returns the pattern prefix of name, or "" if it has none.
func getPatternPrefix(name string) string {
	first, _, _ := strings.Cut(name, "/")
	if _, ok := patternsByPrefix[first]; ok {
		return first + "/"
	}
	return ""
}

// checkMapping compares the results of Publish and Subscribe for name with the model.
func checkMapping(t rapid.TB, m topic.Mapper, name string, qos byte) {
	route, err := m.Publish(name)
	if expected, code := publishWithModel(m, name); reason.Of(err) != code || err == nil && route != expected {
		t.Fatalf("%+v.Publish(%q) = %+v, %v; the model returns %+v, %v", m, name, route, err, expected, code)
	}
	if err == nil && route.Pattern <= topic.Queries {
		if !isSupportedChannel(route.Pattern, route.Channel) || topic.CheckChannel(route.Pattern, route.Channel) != nil {
			t.Fatalf("%q maps to %+v, which KubeMQ does not support", name, route)
		}
	}
	f, err := m.Subscribe(name, qos)
	expected, code := subscribeWithModel(m, name, qos)
	if reason.Of(err) != code || f.Pattern != expected.Pattern || f.Channel != expected.Channel {
		t.Fatalf("%+v.Subscribe(%q, %d) = %+v, %v; the model returns %+v, %v", m, name, qos, f, err, expected, code)
	}
	if err == nil && f.Pattern <= topic.Queries && topic.CheckChannelFilter(f.Pattern, f.Channel) != nil {
		t.Fatalf("%q maps to %+v, to which KubeMQ cannot subscribe", name, f)
	}
	for p := topic.Events; p <= topic.Queries; p++ {
		if err := topic.CheckChannel(p, name); (err == nil) != isSupportedChannel(p, name) {
			t.Fatalf("CheckChannel(%v, %q) = %v", p, name, err)
		}
	}
}

// checkDelivery checks the topic under which filter delivers a message from channel.
func checkDelivery(t rapid.TB, m topic.Mapper, filter, channel, published string) {
	f, err := m.Subscribe(filter, 1)
	if err != nil || f.Pattern == topic.Reply || !f.Matches(channel) {
		return
	}
	_, unsharedFilter, _ := cutSharePrefix(filter)
	delivered := f.Topic(channel, published)
	if !isValidTopic(delivered) || !matchWithModel(unsharedFilter, delivered) {
		t.Fatalf("%+v: filter %q delivers channel %q, published as %q, under %q", m, filter, channel, published, delivered)
	}
	route, code := publishWithModel(m, published)
	if code == 0 && route == (topic.Route{Pattern: f.Pattern, Channel: channel}) &&
		matchWithModel(unsharedFilter, published) && delivered != published {
		t.Fatalf("%+v: filter %q delivers %q as %q", m, filter, published, delivered)
	}
}

// checkForgedTopic passes name as the published topic of the channel that it would have without escaping
// or validation. Filter.Topic must ignore name unless it maps to that channel.
func checkForgedTopic(t rapid.TB, m topic.Mapper, name string) {
	channel := strings.ReplaceAll(strings.TrimPrefix(name, getPatternPrefix(name)), "/", ".")
	f, err := m.Subscribe("#", 0)
	if err != nil || !f.Matches(channel) {
		return
	}
	route, code := publishWithModel(m, name)
	mapsToChannel := code == 0 && route == (topic.Route{Channel: channel})
	if !mapsToChannel && f.Topic(channel, name) != f.Topic(channel, "") {
		t.Fatalf("%+v: the channel %q is delivered as %q, which maps to %+v, %v", m, channel, name, route, code)
	}
}

// checkTopicAndFilter checks that matching and delivery of name and filter agree with the model.
func checkTopicAndFilter(t rapid.TB, m topic.Mapper, name, filter string) {
	if !isValidTopic(name) || !isValidFilter(filter) {
		return
	}
	matches := matchWithModel(filter, name)
	if topic.Match(filter, name) != matches {
		t.Fatalf("Match(%q, %q) is not %v", filter, name, matches)
	}
	route, publishErr := m.Publish(name)
	f, subscribeErr := m.Subscribe(filter, 1)
	if publishErr != nil || subscribeErr != nil || route.Pattern != f.Pattern {
		return
	}
	checkDelivery(t, m, filter, route.Channel, name)
	sameSemantics := filter[0] != '$' && getPatternPrefix(name) == getPatternPrefix(filter) && (m.Exact || !strings.Contains(name+filter, "."))
	if sameSemantics && f.Matches(route.Channel) != matches {
		t.Fatalf("%+v: %q matches %q: %v, but the result differs for %q and %q", m, filter, name, matches, f.Channel, route.Channel)
	}
}

// checkReversible checks that a channel determines its topic, so that no two topics share one.
func checkReversible(t rapid.TB, m topic.Mapper, levels string) {
	route, err := m.Publish("queries/" + levels)
	if err != nil {
		return
	}
	if !m.Exact {
		levels = strings.ReplaceAll(levels, ".", "/")
	}
	matchAll, _ := m.Subscribe("$serve/queries/#", 1)
	if got := matchAll.Topic(route.Channel, ""); got != "$serve/queries/"+levels {
		t.Fatalf("%+v: %q maps to %q, and back to %q", m, levels, route.Channel, got)
	}
}

func TestMapperAgreesWithModel(t *testing.T) {
	checkRepeatedly(t, func(t *rapid.T) {
		m := rapid.SampledFrom(mappers).Draw(t, "mapper")
		name, filter := drawTopicAndFilter(t)
		for _, s := range []string{name, filter, "queues/" + name, arbitraryNames.Draw(t, "arbitrary name")} {
			checkMapping(t, m, s, rapid.ByteMax(2).Draw(t, "qos"))
		}
	})
}

func TestPublishedTopicIsUsedOnlyIfItMapsToItsChannel(t *testing.T) {
	simpleNames := generateConcatenation(6, "a", "x", "/", "/", "_", "_x20_", ".", "$", "events/", "store/", "é", "\xff", "+", "route:")
	checkRepeatedly(t, func(t *rapid.T) {
		name := rapid.OneOf(simpleNames, arbitraryNames).Draw(t, "name")
		checkForgedTopic(t, defaultMapper, name)
		checkForgedTopic(t, exactMapper, name)
	})
}

func TestChannelsMatchAsTopicsDo(t *testing.T) {
	checkRepeatedly(t, func(t *rapid.T) {
		name, filter := drawTopicAndFilter(t)
		checkTopicAndFilter(t, exactMapper, name, filter)
		checkTopicAndFilter(t, defaultMapper, name, filter)
		checkTopicAndFilter(t, defaultMapper, strings.ReplaceAll(name, ".", "-"), strings.ReplaceAll(filter, ".", "-"))
	})
}

func TestEscapingIsReversible(t *testing.T) {
	checkRepeatedly(t, func(t *rapid.T) {
		levels := strings.Join(rapid.SliceOfN(validLevels, 1, 3).Draw(t, "levels"), "/")
		checkReversible(t, defaultMapper, levels)
		checkReversible(t, exactMapper, levels)
	})
}

func TestExactTopicsNeverShareAChannel(t *testing.T) {
	pieces := []string{"/", ".", ":", " ", "_", "_x00", "x2E_", "x20", "_x3A_"}
	for _, prefix := range []string{"", "events/", "queues/"} {
		topicsByChannel := map[string]string{}
		var checkExtensions func(name string, remainingDepth int)
		checkExtensions = func(name string, remainingDepth int) {
			route, err := exactMapper.Publish(name)
			if otherTopic, exists := topicsByChannel[route.Channel]; err != nil || exists && otherTopic != name {
				t.Fatalf("%q and %q share %q (%v)", otherTopic, name, route.Channel, err)
			}
			topicsByChannel[route.Channel] = name
			for i := 0; remainingDepth > 0 && i < len(pieces); i++ {
				checkExtensions(name+pieces[i], remainingDepth-1)
			}
		}
		for _, piece := range pieces {
			checkExtensions(prefix+piece, 4)
		}
	}
}

func TestNativeChannelsAreDeliveredUnderValidTopics(t *testing.T) {
	filters := []string{"#", "+", "+/#", "+/+", "events/#", "events/+/+/#", "a/#", "+/a", "a.a/+", "$serve/commands/+/#"}
	checkRepeatedly(t, func(t *rapid.T) {
		channel := strings.Join(rapid.SliceOfN(nativeSegments, 1, 3).Draw(t, "channel"), ".")
		forged := arbitraryNames.Draw(t, "published")
		for _, filter := range filters {
			checkDelivery(t, defaultMapper, filter, channel, forged)
			checkDelivery(t, exactMapper, filter, channel, forged)
		}
	})
}

func FuzzMapper(f *testing.F) {
	for i, c := range rejectionCases {
		if len(c.name) < 300 {
			f.Add(c.name, "+/#", byte(i))
		}
	}
	f.Add("events/a_x20 /b:c", "events/+/b:c", byte(0))
	f.Add("a//1.0", "a/+/1.0/#", byte(1))
	f.Fuzz(func(t *testing.T, name, filter string, mapperIndex byte) {
		if len(name)+len(filter) > 4096 {
			t.Skip("the model takes quadratic time")
		}
		m := mappers[int(mapperIndex)%len(mappers)]
		checkMapping(t, m, name, mapperIndex%3)
		checkMapping(t, m, filter, mapperIndex%3)
		checkTopicAndFilter(t, m, name, filter)
		checkDelivery(t, m, filter, name, "")
		checkReversible(t, m, name)
	})
}

func TestTopicInvertsPublish(t *testing.T) {
	checkRepeatedly(t, func(t *rapid.T) {
		m := rapid.SampledFrom(mappers).Draw(t, "mapper")
		prefix := rapid.SampledFrom([]string{"", "events/", "store/", "queues/", "commands/", "queries/"}).Draw(t, "prefix")
		name := prefix + strings.Join(rapid.SliceOfN(validLevels, 1, 4).Draw(t, "levels"), "/")
		route, err := m.Publish(name)
		if err != nil {
			return
		}
		expected := route.Pattern.String() + "/" + strings.TrimPrefix(name, route.Pattern.String()+"/")
		if !m.Exact {
			expected = strings.ReplaceAll(expected, ".", "/")
		}
		if got, err := m.Topic(route.Pattern, route.Channel); got != expected || err != nil {
			t.Fatalf("%+v: Topic(%+v) = %q, %v, expected %q", m, route, got, err, expected)
		}
	})
}

func TestPublishInvertsTopic(t *testing.T) {
	checkRepeatedly(t, func(t *rapid.T) {
		m := rapid.SampledFrom(mappers).Draw(t, "mapper")
		expected := topic.Route{
			Pattern: topic.Pattern(rapid.ByteMax(byte(topic.None)).Draw(t, "pattern")),
			Channel: strings.Join(rapid.SliceOfN(rapid.OneOf(nativeSegments, validLevels), 1, 3).Draw(t, "channel"), "."),
		}
		name, err := m.Topic(expected.Pattern, expected.Channel)
		if err != nil {
			return
		}
		if got, err := m.Publish(name); got != expected || err != nil {
			t.Fatalf("%+v: Publish(%q) = %+v, %v, expected %+v", m, name, got, err, expected)
		}
	})
}

func TestTopicRejectsChannelsWithoutATopic(t *testing.T) {
	for _, route := range []topic.Route{
		{Channel: ""}, {Channel: "a..b"}, {Channel: "a.*"}, {Channel: "a/b"}, {Channel: "a#"}, {Channel: "kubemq_monitor"},
		{Pattern: topic.Store, Channel: "mqttkube_x2F_retained"}, {Pattern: topic.Reply, Channel: "a"},
	} {
		if name, err := defaultMapper.Topic(route.Pattern, route.Channel); name != "" || !reason.Of(err).Failed() {
			t.Errorf("Topic(%+v) = %q, %v, expected an error", route, name, err)
		}
	}
}
