package shimtest

import (
	"slices"
	"strings"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var topicCases = slices.Concat(
	makeVersionCases("topics/to-channels", testTopicsToChannels),
	makeVersionCases("topics/delivered", testDeliveredTopics),
	makeVersionCases("topics/default-store", testDefaultPatternStore),
	makeVersionCases("topics/literal-asterisk", testAsteriskIsLiteral),
	makeVersionCases("topics/parent-level", testWildcardMatchesParentLevel),
	makeVersionCases("topics/multi-level-wildcard", testWildcardMatchesOnlyEvents),
	makeVersionCases("topics/overlapping-filters", testOverlappingFilters),
	makeVersionCases("topics/exact", testExactTopics),
	[]testCase{
		{Name: "topics/longest", Run: testLongestChannels},
		{Name: "topics/native-names", Run: testNativeChannelNames},
	},
)

func testTopicsToChannels(t *caseRun, v version) {
	g := t.startGateway()
	publisher := g.connectPaho(v)
	for _, row := range []struct {
		topic   string
		pattern topic.Pattern
		channel string
	}{
		{"events/a/b", topic.Events, "a.b"},
		{"store/a/b", topic.Store, "a.b"},
		{"queues/a/b", topic.Queues, "a.b"},
		{"bare/b", topic.Events, "bare.b"},
		{"Store/x", topic.Events, "Store.x"},
		{"events/d.b/c", topic.Events, "d.b.c"},
		{"events/e/b.c", topic.Events, "e.b.c"},
		{"home/Guest Room", topic.Events, "home.Guest_x20_Room"},
		{"relay/status/switch:0", topic.Events, "relay.status.switch:0"},
		{"queues/mac/0a:1b", topic.Queues, "mac.0a_x3A_1b"},
		{"events/aa:bb:cc/température", topic.Events, "aa:bb:cc.température"},
		{"events/queues:secret", topic.Events, "queues_x3A_secret"},
		{"events/x;y/a*b>", topic.Events, "x_x3B_y.a_x2A_b_x3E_"},
		{"events/a_x20_b/c_d", topic.Events, "a_x5F_x20_b.c_d"},
		{"events/tab\there", topic.Events, "tab_x09_here"},
		{"store/line\nfeed", topic.Store, "line_x0A_feed"},
	} {
		t.SetStep("%q", row.topic)
		filter := row.topic
		subscriber := g.connectPaho(v)
		if row.pattern == topic.Queues {
			filter = "$share/g/" + row.topic
			subscriber = g.connectPaho(v5)
			publisher.publish(row.topic, "first")
			subscriber.subscribe(filter, 1)
			subscriber.expectPayloads(row.topic, "first")
			// The native client needs its own queue, because each queue message goes to only one consumer.
			native := t.subscribeNative(row.pattern, row.channel+".n")
			publisher.publish(row.topic+"/n", "second")
			native.expectPayloads("second")
			continue
		}
		native := t.subscribeNative(row.pattern, row.channel)
		subscriber.subscribe(filter, 1)
		publisher.publish(row.topic, "from MQTT")
		native.expectPayloads("from MQTT")
		subscriber.expectPayloads(row.topic, "from MQTT")
		t.publishNative(row.pattern, row.channel, "from KubeMQ")
		subscriber.expectPayloads(row.topic, "from KubeMQ")
	}
}

func testDeliveredTopics(t *caseRun, v version) {
	g := t.startGateway()
	publisher := g.connectPaho(v)
	for _, row := range []struct{ nativeChannel, published, filter, expected string }{
		{nativeChannel: "s1.temp", filter: "events/s1/+", expected: "events/s1/temp"},
		{nativeChannel: "s2.temp", filter: "+/temp", expected: "s2/temp"},
		{nativeChannel: "s3.a.b", filter: "events/s3/#", expected: "events/s3/a/b"},
		{nativeChannel: "s4.x.a_x20_b", filter: "s4.x/+", expected: "s4.x/a b"},
		{published: "events/s5/temp", filter: "events/s5.temp", expected: "events/s5.temp"},
		{published: "events/s6/temp", filter: "s6/temp", expected: "s6/temp"},
		{published: "events/s7.a/b", filter: "events/s7/+/b", expected: "events/s7/a/b"},
		{published: "spBv1.0/g/NDATA/n1", filter: "spBv1.0/#", expected: "spBv1.0/g/NDATA/n1"},
		{published: "spBv1.0/g/NDATA/n2", filter: "#", expected: "spBv1.0/g/NDATA/n2"},
		{nativeChannel: "site1.temp", filter: "#", expected: "events/site1/temp"},
		{published: "s8/temp", filter: "events/#", expected: "events/s8/temp"},
	} {
		t.SetStep("%q through %q", row.nativeChannel+row.published, row.filter)
		subscriber := g.connectPaho(v)
		subscriber.subscribe(row.filter, 1)
		if row.nativeChannel != "" {
			t.publishNative(topic.Events, row.nativeChannel, "x")
		} else {
			publisher.publish(row.published, "x")
		}
		subscriber.expectPayloads(row.expected, "x")
	}
}

func testDefaultPatternStore(t *caseRun, v version) {
	c := t.startGatewayWith(mqttkube.Options{Mapper: topic.Mapper{Default: topic.Store}}).connectPaho(v)
	native := t.subscribeNative(topic.Store, "a.b")
	c.subscribe("a/b", 1)
	c.publish("a/b", "x")
	native.expectPayloads("x")
	c.expectPayloads("a/b", "x")
}

func testAsteriskIsLiteral(t *caseRun, v version) {
	c := t.startGateway().connectPaho(v)
	c.subscribe("events/a/*", 1)
	c.publish("events/a/b", "no")
	c.publish("events/a/*", "yes")
	c.expectPayloads("events/a/*", "yes")
}

func testWildcardMatchesParentLevel(t *caseRun, v version) {
	c := t.startGateway().connectPaho(v)
	c.subscribe("events/s1/#", 1)
	for _, payload := range []string{"x", sentinel} {
		for _, channel := range []string{"s10", "s1", "s1.t"} {
			t.publishNative(topic.Events, channel, payload)
		}
		c.expectInAnyOrder("events/s1 "+payload, "events/s1/t "+payload)
	}
}

func testWildcardMatchesOnlyEvents(t *caseRun, v version) {
	g := t.startGateway()
	c := g.connect(connectOptions{version: v})
	results := c.trySubscribeAll(packets.Properties{}, packets.SubOptions{Topic: "#", QoS: 1}, packets.SubOptions{Topic: "$SYS/#", QoS: 1})
	t.expectCode("SUBACK for #", results[0], 1)
	t.expectCode("SUBACK for $SYS/#", results[1], v.selectCode(0x87, 0x80))

	c.publish(c.replyTopic(), "a reply")
	c.publish("store/a", "stored")
	c.publish("queues/a", "queued")
	for _, channel := range []string{"kubemq_monitor", "kubemq_reports.x", "kubemq.cluster.internal.requests", "a.denied", "last"} {
		t.publishNative(topic.Events, channel, channel)
	}
	c.expectPayloads("events/last", "last")
	t.publishNative(topic.Events, "last", sentinel)
	c.expectPayloads("events/last", sentinel)
}

func testOverlappingFilters(t *caseRun, v version) {
	g := t.startGateway()
	twoFilters, oneFilter := g.connectPaho(v), g.connectPaho(v)
	twoFilters.subscribe("t/+/s", 0)
	twoFilters.subscribe("t/#", 1)
	oneFilter.subscribe("t/#", 1)
	for _, payload := range []string{"x", sentinel} {
		oneFilter.publish("t/a/s", payload)
		oneFilter.expectPayloads("t/a/s", payload)
		a, b := twoFilters.receiveMessage(), twoFilters.receiveMessage()
		t.Require(a.Payload == payload && b.Payload == payload && a.QoS+b.QoS == 1,
			"the copies are %v at QoS %d and %v at QoS %d, expected %q at 0 and 1", a, a.QoS, b, b.QoS, payload)
	}
}

func testExactTopics(t *caseRun, v version) {
	g := t.startGatewayWith(mqttkube.Options{Mapper: topic.Mapper{Exact: true}})
	for _, row := range []struct {
		filter, match string
		nonMatches    []string
	}{
		{"spBv1.0/+/NDATA/+", "spBv1.0/g.1/NDATA/n", []string{"spBv1/0/g/NDATA/n"}},
		{"sensors/+/temp", "sensors/10.0.0.7/temp", []string{"sensors/a/b/temp", "sensors.a.temp"}},
		{"/a/b", "/a/b", []string{"a/b", "a/b/", "a//b"}},
		{"a/b/", "a/b/", []string{"a/b", "/a/b", "a//b"}},
		{"a/+/b", "a//b", []string{"a/b", "/a/b", "a/b/"}},
	} {
		t.SetStep("%q", row.filter)
		c := g.connectPaho(v)
		c.subscribe(row.filter, 1)
		for _, name := range row.nonMatches {
			c.publish(name, "no")
		}
		c.publish(row.match, "yes")
		c.expectPayloads(row.match, "yes")
	}
}

func testLongestChannels(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	for pattern, length := range map[topic.Pattern]int{topic.Events: 1024, topic.Store: 240, topic.Queues: 240} {
		t.SetStep("%v", pattern)
		channel := t.nativeBackend.prefix + strings.Repeat("n", length-len(t.nativeBackend.prefix))
		native := t.subscribeNative(pattern, channel)
		c.publish(pattern.String()+"/"+channel, "x")
		native.expectPayloads("x")
	}
}

// testNativeChannelNames covers channels that no topic maps to.
func testNativeChannelNames(t *caseRun) {
	c := t.startGateway().connectPaho(v5)
	c.subscribe("events/n/+", 1)
	for _, segment := range []string{"a/b", "a+b", "#", "_x2F_", "_x2B_", "_x23_", "_x00_", "_xFF_"} {
		t.SetStep("%q", segment)
		t.publishNative(topic.Events, "n."+segment, segment)
		m := c.receiveMessage()
		level, hasPrefix := strings.CutPrefix(m.Topic, "events/n/")
		t.Require(m.Payload == segment && hasPrefix && !strings.ContainsAny(level, "/+#\x00\uFFFD"),
			"got %v, expected a valid topic that matches the filter", m)
	}
}
