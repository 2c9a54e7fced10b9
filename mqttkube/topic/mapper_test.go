package topic_test

import (
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	defaultMapper    = topic.Mapper{}
	storeMapper      = topic.Mapper{Default: topic.Store}
	prefixOnlyMapper = topic.Mapper{Default: topic.None}
	exactMapper      = topic.Mapper{Exact: true}
)

func makeName(length int) string { return strings.Repeat("a", length) }

func TestEveryPatternHasAName(t *testing.T) {
	names := []string{"events", "store", "queues", "commands", "queries", "reply", "answer", "none"}
	for value := range 256 {
		expected := "invalid"
		if value < len(names) {
			expected = names[value]
		}
		if got := topic.Pattern(value).String(); got != expected {
			t.Errorf("Pattern(%d).String() = %q, expected %q", value, got, expected)
		}
	}
}

func TestPublish(t *testing.T) {
	for _, c := range []struct {
		mapper  topic.Mapper
		name    string
		pattern topic.Pattern
		channel string
	}{
		{defaultMapper, "events/a/b", topic.Events, "a.b"},
		{defaultMapper, "store/a/b", topic.Store, "a.b"},
		{defaultMapper, "queues/a/b", topic.Queues, "a.b"},
		{defaultMapper, "commands/a/b", topic.Commands, "a.b"},
		{defaultMapper, "queries/a/b", topic.Queries, "a.b"},
		{defaultMapper, "$reply/me/inbox", topic.Reply, ""},
		{defaultMapper, "$serve/reply/7f", topic.Answer, "7f"},
		{defaultMapper, "a/b", topic.Events, "a.b"},
		{storeMapper, "a/b", topic.Store, "a.b"},
		{storeMapper, "events/a/b", topic.Events, "a.b"},
		{prefixOnlyMapper, "queues/a", topic.Queues, "a"},
		{defaultMapper, "Events/a", topic.Events, "Events.a"},
		{defaultMapper, "QUEUES/a", topic.Events, "QUEUES.a"},
		{defaultMapper, "queues.a", topic.Events, "queues.a"},
		{defaultMapper, "events/queues/a", topic.Events, "queues.a"},
		{defaultMapper, "events/$SYS", topic.Events, "$SYS"},
		{defaultMapper, "events/a.b/c", topic.Events, "a.b.c"},
		{defaultMapper, "events/a/b.c", topic.Events, "a.b.c"},

		{defaultMapper, "zigbee2mqtt/Living Room", topic.Events, "zigbee2mqtt.Living_x20_Room"},
		{defaultMapper, "a\tb\r\n\x7f", topic.Events, "a_x09_b_x0D__x0A__x7F_"},
		{defaultMapper, "a/*/>", topic.Events, "a._x2A_._x3E_"},
		{defaultMapper, "x;queues:secret", topic.Events, "x_x3B_queues:secret"},
		{defaultMapper, "aa:bb:cc", topic.Events, "aa:bb:cc"},
		{defaultMapper, "relay/status/switch:0", topic.Events, "relay.status.switch:0"},
		{defaultMapper, "store/aa:bb", topic.Store, "aa:bb"},
		{defaultMapper, "queues/mac/0a:1b", topic.Queues, "mac.0a_x3A_1b"},
		{defaultMapper, "events:a:b", topic.Events, "events_x3A_a:b"},
		{defaultMapper, "store/events_store:a", topic.Store, "events_store_x3A_a"},
		{defaultMapper, "events/queues:a", topic.Events, "queues_x3A_a"},
		{defaultMapper, "route:a", topic.Events, "route_x3A_a"},
		{defaultMapper, "routes:a/route:b", topic.Events, "routes:a.route:b"},
		{defaultMapper, "température", topic.Events, "température"},
		{defaultMapper, "snake_case_x2", topic.Events, "snake_case_x2"},
		{defaultMapper, "_x2a_", topic.Events, "_x2a_"},
		{defaultMapper, "_x20_", topic.Events, "_x5F_x20_"},
		{defaultMapper, "_x20 ", topic.Events, "_x5F_x20_x20_"},

		{defaultMapper, "store/" + makeName(240), topic.Store, makeName(240)},
		{defaultMapper, "queues/" + makeName(235) + " ", topic.Queues, makeName(235) + "_x20_"},
		{defaultMapper, makeName(1024), topic.Events, makeName(1024)},
		{defaultMapper, "kubemq_monitor2", topic.Events, "kubemq_monitor2"},
		{defaultMapper, "kubemq_reports", topic.Events, "kubemq_reports"},

		{exactMapper, "sensors/10.0.0.7/temp", topic.Events, "sensors.10_x2E_0_x2E_0_x2E_7.temp"},
		{exactMapper, "/a/b", topic.Events, "_x00_.a.b"},
		{exactMapper, "a/b/", topic.Events, "a.b._x00_"},
		{exactMapper, "a//b", topic.Events, "a._x00_.b"},
		{exactMapper, "a/_x00_", topic.Events, "a._x5F_x00_"},
		{exactMapper, "events/", topic.Events, "_x00_"},
	} {
		route, err := c.mapper.Publish(c.name)
		if expected := (topic.Route{Pattern: c.pattern, Channel: c.channel}); err != nil || route != expected {
			t.Errorf("%+v.Publish(%q) = %+v, %v; expected %+v", c.mapper, c.name, route, err, expected)
		}
	}
}

func TestSubscribe(t *testing.T) {
	type mapping struct {
		pattern                topic.Pattern
		channel, parent, group string
		wildcard               bool
	}
	for filter, expected := range map[string]mapping{
		"events/a/b":               {topic.Events, "a.b", "", "", false},
		"a/b":                      {topic.Events, "a.b", "", "", false},
		"events/+/b/+":             {topic.Events, "*.b.*", "", "", true},
		"events/a/#":               {topic.Events, "a.>", "a", "", true},
		"+/#":                      {topic.Events, "*.>", "*", "", true},
		"events/#":                 {topic.Events, ">", "", "", true},
		"#":                        {topic.Events, ">", "", "", true},
		"events/a/*":               {topic.Events, "a._x2A_", "", "", false},
		"events/a/>":               {topic.Events, "a._x3E_", "", "", false},
		"store/a/b":                {topic.Store, "a.b", "", "", false},
		"$share/g/queues/a/b":      {topic.Queues, "a.b", "", "g", false},
		"$share/my pool/queues/a":  {topic.Queues, "a", "", "my pool", false},
		"$reply/me/inbox":          {topic.Reply, "", "", "", false},
		"$reply/me/#":              {topic.Reply, "", "", "", true},
		"$serve/commands/door/+":   {topic.Commands, "door.*", "", "", true},
		"$serve/queries/meter/#":   {topic.Queries, "meter.>", "meter", "", true},
		"$serve/queries/meter/one": {topic.Queries, "meter.one", "", "", false},
	} {
		for _, qos := range []byte{1, 2} {
			f, err := defaultMapper.Subscribe(filter, qos)
			got := mapping{pattern: f.Pattern, channel: f.Channel, parent: f.Parent, group: f.Group, wildcard: f.Wildcard}
			if err != nil || got != expected {
				t.Errorf("Subscribe(%q, %d) = %+v, %v; expected %+v", filter, qos, got, err, expected)
			}
		}
	}
}

// rejectionCases has the expected reason code of each name as a filter and as a topic name. Zero means accepted.
var rejectionCases = []struct {
	mapper                     topic.Mapper
	name                       string
	subscribeCode, publishCode reason.Code
}{
	// Malformed.
	{defaultMapper, "", 0x8F, 0x90},
	{defaultMapper, "events//x", 0x8F, 0x90},
	{defaultMapper, "/x", 0x8F, 0x90},
	{defaultMapper, "x/", 0x8F, 0x90},
	{defaultMapper, "a..b", 0x8F, 0x90},
	{defaultMapper, "a./b", 0x8F, 0x90},
	{defaultMapper, ".a", 0x8F, 0x90},
	{defaultMapper, "events", 0x8F, 0x90},
	{defaultMapper, "events/", 0x8F, 0x90},
	{exactMapper, "queues", 0x8F, 0x90},
	{defaultMapper, "a/#/b", 0x8F, 0x90},
	{defaultMapper, "a#", 0x8F, 0x90},
	{defaultMapper, "a/+b", 0x8F, 0x90},
	{defaultMapper, "a.+", 0x8F, 0x90},
	{defaultMapper, "+.a", 0x8F, 0x90},
	{defaultMapper, "a/+", 0, 0x90},
	{defaultMapper, "#", 0, 0x90},
	{defaultMapper, "$share//queues/a", 0x8F, 0x90},
	{defaultMapper, "$share/+/queues/a", 0x8F, 0x90},
	{defaultMapper, "$share/g", 0x8F, 0x87},
	{defaultMapper, "$share/g/queues", 0x8F, 0x87},
	{defaultMapper, "$reply", 0x8F, 0x90},
	{defaultMapper, "$reply/me", 0x8F, 0x90},
	{defaultMapper, "$reply/me/", 0x8F, 0x90},
	{defaultMapper, "$serve/commands", 0x8F, 0x87},
	{defaultMapper, "a\xff", 0x8F, 0x90},
	{defaultMapper, "a\xed\xa0\x80", 0x8F, 0x90},
	{defaultMapper, "a\x00", 0x8F, 0x90},
	{defaultMapper, "$reply/me/" + makeName(65535), 0x8F, 0x90},
	// No prefix.
	{prefixOnlyMapper, "a/b", 0x8F, 0x90},
	{prefixOnlyMapper, "#", 0x8F, 0x90},
	// Too long.
	{defaultMapper, "store/" + makeName(241), 0x8F, 0x90},
	{storeMapper, makeName(241), 0x8F, 0x90},
	{defaultMapper, "store/" + makeName(236) + " ", 0x8F, 0x90},
	{defaultMapper, "$share/g/queues/" + makeName(241), 0x8F, 0x87},
	{defaultMapper, makeName(1025), 0x8F, 0x90},
	{defaultMapper, makeName(9000), 0x8F, 0x90},
	{exactMapper, makeName(1023) + "/", 0x8F, 0x90},
	{exactMapper, strings.Repeat("/", 1024), 0x8F, 0x90},
	// A wildcard for the client id.
	{defaultMapper, "$reply/+/x", 0x83, 0x90},
	// A wildcard on a pattern that does not support wildcards.
	{defaultMapper, "store/+", 0xA2, 0x90},
	{storeMapper, "#", 0xA2, 0x90},
	{defaultMapper, "$share/g/queues/a/#", 0xA2, 0x90},
	// The wrong kind of subscription.
	{defaultMapper, "queues/a", 0x83, 0},
	{defaultMapper, "$share/g/events/a", 0x83, 0x87},
	{defaultMapper, "$share/g/store/a", 0x83, 0x87},
	{defaultMapper, "$share/g/a", 0x83, 0x87},
	{defaultMapper, "$share/g/$serve/commands/a", 0x83, 0x87},
	{defaultMapper, "commands/a", 0x83, 0},
	{defaultMapper, "queries/a", 0x83, 0},
	// Reserved.
	{defaultMapper, "$SYS/uptime", 0x87, 0x87},
	{defaultMapper, "$SYS/#", 0x87, 0x90},
	{defaultMapper, "$serve/events/a", 0x87, 0x87},
	{defaultMapper, "$serve/reply/7f", 0x87, 0},
	{defaultMapper, "$serve/commands/a", 0, 0x87},
	{defaultMapper, "kubemq_monitor", 0x87, 0x87},
	{defaultMapper, "events/kubemq_reports/a", 0x87, 0x87},
	{defaultMapper, "kubemq_reports/#", 0x87, 0x90},
	{defaultMapper, "store/kubemq.cluster/internal.x", 0x87, 0x87},
	{defaultMapper, "$serve/queries/kubemq/cluster/internal/requests", 0x87, 0x87},
	// If two causes apply, the one listed first above takes precedence.
	{defaultMapper, "store/+//a", 0x8F, 0x90},
	{defaultMapper, "queues//a", 0x8F, 0x90},
	{defaultMapper, "$SYS//a", 0x8F, 0x90},
	{defaultMapper, "$reply/#", 0x8F, 0x90},
	{prefixOnlyMapper, "kubemq_monitor", 0x8F, 0x90},
	{prefixOnlyMapper, "$SYS/a", 0x87, 0x87},
	{defaultMapper, "store/+/" + makeName(240), 0x8F, 0x90},
	{defaultMapper, "commands/" + makeName(1025), 0x8F, 0x90},
	{defaultMapper, "kubemq_reports/" + makeName(1024), 0x8F, 0x90},
	{defaultMapper, "queues/+", 0xA2, 0x90},
	{defaultMapper, "commands/#", 0xA2, 0x90},
	{defaultMapper, "queries/+", 0xA2, 0x90},
	{defaultMapper, "$share/g/store/+", 0xA2, 0x90},
	{defaultMapper, "store/kubemq_reports/+", 0xA2, 0x90},
	{defaultMapper, "queries/kubemq.cluster.internal.requests", 0x83, 0x87},
	{defaultMapper, "$share/g/$SYS/a", 0x83, 0x87},
}

func TestRejections(t *testing.T) {
	for _, c := range rejectionCases {
		_, subscribeErr := c.mapper.Subscribe(c.name, 1)
		_, publishErr := c.mapper.Publish(c.name)
		if reason.Of(subscribeErr) != c.subscribeCode || reason.Of(publishErr) != c.publishCode {
			t.Errorf("%+v, %.60q: subscribe: %v; publish: %v; expected %v and %v",
				c.mapper, c.name, subscribeErr, publishErr, c.subscribeCode, c.publishCode)
		}
	}
	if _, err := defaultMapper.Subscribe("$share/g/queues/a", 0); reason.Of(err) != 0x83 || !strings.Contains(reason.Text(err), "QoS 1") {
		t.Errorf("a queue at QoS 0: %v", err)
	}
}

func TestRejectedPublishKeepsItsPattern(t *testing.T) {
	for name, expected := range map[string]topic.Pattern{"queues//a": topic.Queues, "a//b": topic.Events, "$SYS/a": topic.None} {
		if route, _ := defaultMapper.Publish(name); route != (topic.Route{Pattern: expected}) {
			t.Errorf("Publish(%q) = %+v, expected only %v", name, route, expected)
		}
	}
}

func TestCheckReply(t *testing.T) {
	for _, c := range []struct {
		name, clientID string
		expected       reason.Code
	}{
		{"$reply/a/x", "a", 0},
		{"$reply/a/#", "a", 0},
		{"$reply/a/b/x", "a/b", 0},
		{"$reply/b/x", "a", 0x83},
		{"$reply/ab/x", "a", 0x83},
		{"$reply/a/b", "a/b", 0x83},
		{"$reply/a/", "a", 0x83},
		{"$reply/+/x", "+", 0x83},
		{"$reply/#/x", "#", 0x83},
		{"$reply/a/+/x", "a/+", 0x83},
		{"$reply//x", "", 0x83},
		{"events/a/x", "a", 0x83},
		{"", "a", 0x83},
	} {
		if err := topic.CheckReply(c.name, c.clientID); reason.Of(err) != c.expected {
			t.Errorf("CheckReply(%q, %q) = %v, expected %v", c.name, c.clientID, err, c.expected)
		}
	}
}
