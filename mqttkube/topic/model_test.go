package topic_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// This file is a reference implementation of the topic grammar, written for clarity instead of speed.

var (
	patternsByPrefix = map[string]topic.Pattern{
		"events": topic.Events, "store": topic.Store, "queues": topic.Queues, "commands": topic.Commands, "queries": topic.Queries,
	}
	escapeSuffix    = regexp.MustCompile(`^x[0-9A-F]{2}_`)
	routingKeyword  = regexp.MustCompile(`^(events|events_store|queues|route)$`)
	routingPrefix   = regexp.MustCompile(`^(events|events_store|queues|route):`)
	reservedChannel = regexp.MustCompile(`^(kubemq_monitor$|kubemq_reports\.|kubemq\.cluster\.internal\.)`)
	channelSyntax   = regexp.MustCompile(`^[^\x00-\x20\x7f*>;.]+(\.[^\x00-\x20\x7f*>;.]+)*$`)
)

func getChannelLimit(p topic.Pattern) int {
	if p == topic.Store || p == topic.Queues {
		return 240
	}
	return 1024
}

// isSupportedChannel reports whether a KubeMQ server is known to deliver messages on channel correctly.
func isSupportedChannel(p topic.Pattern, channel string) bool {
	return utf8.ValidString(channel) && len(channel) <= getChannelLimit(p) && channelSyntax.MatchString(channel) &&
		!routingPrefix.MatchString(channel) &&
		(getChannelLimit(p) != 240 || !strings.Contains(channel, "/")) && (p != topic.Queues || !strings.Contains(channel, ":"))
}

func isValidString(s string) bool {
	return s != "" && len(s) <= 65535 && utf8.ValidString(s) && !strings.Contains(s, "\x00")
}

func isValidTopic(s string) bool { return isValidString(s) && !strings.ContainsAny(s, "+#") }

func isValidFilter(s string) bool {
	levels := strings.Split(s, "/")
	for i, level := range levels {
		if strings.ContainsAny(level, "+#") && level != "+" && (level != "#" || i != len(levels)-1) {
			return false
		}
	}
	return isValidString(s)
}

func matchWithModel(filter, name string) bool {
	filterLevels, nameLevels := strings.Split(filter, "/"), strings.Split(name, "/")
	if strings.HasPrefix(name, "$") && (filterLevels[0] == "+" || filterLevels[0] == "#") {
		return false
	}
	for i, level := range filterLevels {
		if level == "#" {
			return true
		}
		if i == len(nameLevels) || level != "+" && level != nameLevels[i] {
			return false
		}
	}
	return len(filterLevels) == len(nameLevels)
}

// escapeLevel iterates backwards, because whether _ is escaped depends on the encoding of what follows it.
func escapeLevel(m topic.Mapper, p topic.Pattern, level string, isFirstLevel bool) string {
	switch {
	case level == "+":
		return "*"
	case level == "#":
		return ">"
	case level == "" && m.Exact:
		return "_x00_"
	}
	escaped := ""
	for i := len(level) - 1; i >= 0; i-- {
		c := level[i]
		if c <= ' ' || strings.IndexByte("\x7f*>;", c) >= 0 || c == '.' && m.Exact || c == '_' && escapeSuffix.MatchString(escaped) ||
			c == ':' && (p == topic.Queues || isFirstLevel && routingKeyword.MatchString(level[:i])) {
			escaped = fmt.Sprintf("_x%02X_", c) + escaped
		} else {
			escaped = level[i:i+1] + escaped
		}
	}
	return escaped
}

// parseWithModel maps a valid MQTT topic name or filter. ok is false if it violates KubeMQ's grammar.
func parseWithModel(m topic.Mapper, name string) (p topic.Pattern, channel string, ok bool) {
	levels := strings.Split(name, "/")
	if name[0] == '$' {
		ok = m.Exact || !slices.Contains(levels, "")
		if levels[0] == "$reply" {
			return topic.Reply, "", ok && len(levels) >= 3
		}
		return topic.None, "", ok
	}
	p, prefixed := patternsByPrefix[levels[0]]
	if prefixed {
		levels = levels[1:]
	} else {
		p = m.Default
	}
	for i := range levels {
		levels[i] = escapeLevel(m, p, levels[i], i == 0)
	}
	channel = strings.Join(levels, ".")
	return p, channel, p != topic.None && !slices.Contains(strings.Split(channel, "."), "") && len(channel) <= getChannelLimit(p)
}

func publishWithModel(m topic.Mapper, name string) (topic.Route, reason.Code) {
	if !isValidTopic(name) {
		return topic.Route{}, 0x90
	}
	p, channel, ok := parseWithModel(m, name)
	answer, isAnswer := strings.CutPrefix(name, "$serve/reply/")
	switch {
	case !ok:
		return topic.Route{}, 0x90
	case isAnswer && answer != "":
		return topic.Route{Pattern: topic.Answer, Channel: answer}, 0
	case p == topic.None || reservedChannel.MatchString(channel):
		return topic.Route{}, 0x87
	}
	return topic.Route{Pattern: p, Channel: channel}, 0
}

// cutSharePrefix removes $share/<group>/ from filter.
func cutSharePrefix(filter string) (group, rest string, shared bool) {
	parts := append(strings.SplitN(filter, "/", 3), "", "")
	if parts[0] != "$share" {
		return "", filter, false
	}
	return parts[1], parts[2], true
}

func subscribeWithModel(m topic.Mapper, filter string, qos byte) (topic.Route, reason.Code) {
	group, name, shared := cutSharePrefix(filter)
	if !isValidFilter(filter) || name == "" || shared && !isValidTopic(group) {
		return topic.Route{}, 0x8F
	}
	levels := append(strings.Split(name, "/"), "")
	isResponder := levels[0] == "$serve" && (levels[1] == "commands" || levels[1] == "queries")
	if isResponder {
		name = strings.TrimPrefix(name, "$serve/")
	}
	p, channel, ok := parseWithModel(m, name)
	lacksServePrefix := (p == topic.Commands || p == topic.Queries) && !isResponder
	switch {
	case !ok:
		return topic.Route{}, 0x8F
	case p == topic.Reply && levels[1] == "+":
		return topic.Route{}, 0x83
	case strings.ContainsAny(name, "+#") && (p == topic.Store || p == topic.Queues || lacksServePrefix):
		return topic.Route{}, 0xA2
	case shared != (p == topic.Queues) || shared && qos == 0 || lacksServePrefix:
		return topic.Route{}, 0x83
	case p == topic.None || reservedChannel.MatchString(channel):
		return topic.Route{}, 0x87
	}
	return topic.Route{Pattern: p, Channel: channel}, 0
}
