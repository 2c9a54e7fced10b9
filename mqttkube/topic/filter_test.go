package topic_test

import (
	"testing"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func mustSubscribe(t testing.TB, m topic.Mapper, filter string) *topic.Filter {
	t.Helper()
	f, err := m.Subscribe(filter, 1)
	if err != nil {
		t.Fatalf("Subscribe(%q): %v", filter, err)
	}
	return &f
}

func TestMatches(t *testing.T) {
	for _, c := range []struct {
		filter, channel string
		expected        bool
	}{
		{"events/s1/#", "s1", true},
		{"events/s1/#", "s1.t", true},
		{"events/s1/#", "s1.t.u", true},
		{"events/s1/#", "s10", false},
		{"events/s1/+", "s1", false},
		{"events/s1/+", "s1.t.u", false},
		{"events/S1", "s1", false},
		{"events/a/*", "a.b", false},
		{"events/a/*", "a._x2A_", true},
		{"#", "kubemq_monitor", false},
		{"kubemq_monitor/#", "kubemq_monitor", false},
		{"+/+", "kubemq_reports.a", false},
		{"kubemq/#", "kubemq.cluster.internal.requests", false},
		{"kubemq/#", "kubemq.cluster", true},
	} {
		if got := mustSubscribe(t, defaultMapper, c.filter).Matches(c.channel); got != c.expected {
			t.Errorf("%q matches %q: %v", c.filter, c.channel, got)
		}
	}
}

func TestAnEmptyLevelIsAParentOnlyAfterAPrefix(t *testing.T) {
	for filter, expected := range map[string]bool{"/#": false, "events//#": true} {
		if f := mustSubscribe(t, exactMapper, filter); f.Matches("_x00_") != expected || !f.Matches("_x00_.a") {
			t.Errorf("%q is %+v", filter, f)
		}
	}
}

func TestDeliveredTopic(t *testing.T) {
	for _, c := range []struct {
		mapper                               topic.Mapper
		filter, channel, published, expected string
	}{
		{defaultMapper, "events/site1/+", "site1.temp", "", "events/site1/temp"},
		{defaultMapper, "#", "site1.temp", "", "events/site1/temp"},
		{defaultMapper, "events/site1.temp", "site1.temp", "events/site1/temp", "events/site1.temp"},
		{defaultMapper, "site1/temp", "site1.temp", "events/site1/temp", "site1/temp"},
		{defaultMapper, "spBv1.0/#", "spBv1.0.g.NDATA.n1", "spBv1.0/g/NDATA/n1", "spBv1.0/g/NDATA/n1"},
		{defaultMapper, "#", "spBv1.0.g.NDATA.n1", "spBv1.0/g/NDATA/n1", "spBv1.0/g/NDATA/n1"},
		{defaultMapper, "spBv1.0/+/#", "spBv1.0.g.NDATA.n1", "", "spBv1.0/g/NDATA/n1"},
		{defaultMapper, "events/#", "a.b", "a/b", "events/a/b"},
		{defaultMapper, "a/+/+", "a.b.c", "a/b.c", "a/b/c"},
		{defaultMapper, "a/#", "a", "", "a"},
		{defaultMapper, "$share/g/queues/a/b", "a.b", "queues/a.b", "queues/a/b"},
		{defaultMapper, "$serve/commands/+", "a", "commands/a", "$serve/commands/a"},
		{defaultMapper, "$serve/queries/#", "a.b", "", "$serve/queries/a/b"},
		{defaultMapper, "$reply/me/+", "", "$reply/me/x", "$reply/me/x"},
		// A published topic that does not map to the channel is forged.
		{defaultMapper, "#", "a", "secret", "events/a"},
		{defaultMapper, "#", "a", "store/a", "events/a"},
		{defaultMapper, "#", "a", "+", "events/a"},
		// Channels that only a native client can publish on.
		{defaultMapper, "home/+", "home.Guest_x20_Room", "", "home/Guest Room"},
		{defaultMapper, "a/+", "a.b/c", "", "a/b_x2F_c"},
		{defaultMapper, "a/+", "a.+#", "", "a/_x2B__x23_"},
		{defaultMapper, "a/+", "a._x2F__x2B__x23__x00__x2E__xFF_", "", "a/_x2F__x2B__x23__x00__x2E__xFF_"},
		{defaultMapper, "a/+", "a.\x00\xff", "", "a/_x00__xFF_"},
		{defaultMapper, "+/a", "$SYS.a", "", "_x24_SYS/a"},
		{exactMapper, "sensors/+/temp", "sensors.10_x2E_7.temp", "", "sensors/10.7/temp"},
		{exactMapper, "+/a/#", "_x00_.a._x00_", "", "/a/"},
		{exactMapper, "+", "_x00_", "events/", "_x00_"},
	} {
		if got := mustSubscribe(t, c.mapper, c.filter).Topic(c.channel, c.published); got != c.expected {
			t.Errorf("filter %q, channel %q, published %q: got %q, expected %q", c.filter, c.channel, c.published, got, c.expected)
		}
	}
}

func TestCheckChannel(t *testing.T) {
	for _, c := range []struct {
		pattern                    topic.Pattern
		channel                    string
		subscribeCode, publishCode reason.Code
	}{
		{topic.Events, "a.b/c:d$_+#,\\\"%é", 0, 0},
		{topic.Events, "a.*.>", 0, 0x90},
		{topic.Commands, "*", 0, 0x90},
		{topic.Store, "a.*", 0xA2, 0x90},
		{topic.Queues, ">", 0xA2, 0x90},
		{topic.Events, "a*b", 0x8F, 0x90},
		{topic.Events, "a.>.b", 0x8F, 0x90},
		{topic.Events, "", 0x8F, 0x90},
		{topic.Events, "a.", 0x8F, 0x90},
		{topic.Events, ".a", 0x8F, 0x90},
		{topic.Events, "a..b", 0x8F, 0x90},
		{topic.Events, "a b", 0x8F, 0x90},
		{topic.Events, "a\n", 0x8F, 0x90},
		{topic.Events, "a\xff", 0x8F, 0x90},
		{topic.Events, "x;queues:secret", 0x8F, 0x90},
		{topic.Events, "queues:secret", 0x8F, 0x90},
		{topic.Store, "a/b", 0x8F, 0x90},
		{topic.Store, "a:b", 0, 0},
		{topic.Queues, "a:b", 0x8F, 0x90},
		{topic.Store, makeName(241), 0x8F, 0x90},
		{topic.Reply, "a", 0x83, 0x83},
	} {
		subscribeErr, publishErr := topic.CheckChannelFilter(c.pattern, c.channel), topic.CheckChannel(c.pattern, c.channel)
		if reason.Of(subscribeErr) != c.subscribeCode || reason.Of(publishErr) != c.publishCode {
			t.Errorf("%v %q: subscribe: %v; publish: %v", c.pattern, c.channel, subscribeErr, publishErr)
		}
	}
}
