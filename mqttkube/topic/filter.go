package topic

import "strings"

// Filter is a topic filter that has been mapped to a pattern and a channel filter. Its
// Pattern is Commands or Queries only for a $serve filter, which makes a client a responder.
type Filter struct {
	Pattern Pattern
	// Channel has * for +, and > for #. It is empty for Reply.
	Channel string
	// Parent is set for a filter such as a/#, which in MQTT also matches a. KubeMQ's
	// a.> does not, so a subscriber needs both Channel and Parent.
	Parent string
	// Group is the $share group.
	Group    string
	Wildcard bool

	mapper Mapper
	// text is the original filter without $share/<group>/. Channel encodes text[prefixLength:].
	text         string
	prefixLength int
}

// Matches reports whether f matches channel, a channel of f.Pattern. No filter matches a Reserved channel.
func (f *Filter) Matches(channel string) bool {
	return (MatchChannel(f.Channel, channel) || f.Parent != "" && MatchChannel(f.Parent, channel)) && !Reserved(channel)
}

// Topic returns the topic name under which to deliver a message from a channel that
// f Matches. The result is a valid topic name, and matches the filter by MQTT's rules.
//
// published is the topic under which the message was published, if known. It is the
// result if it matches the filter and maps to channel. Otherwise the result is the
// original filter, with its wildcards replaced by segments of channel.
func (f *Filter) Topic(channel, published string) string {
	if !f.Wildcard {
		return f.text
	}
	filter, isResponder := cutServePrefix(f.text)
	if published == "" || !Match(filter, published) || !f.mapsToChannel(published, channel) {
		return f.expandWildcards(channel)
	}
	if isResponder {
		return servePrefix + published
	}
	return published
}

func (f *Filter) mapsToChannel(published, channel string) bool {
	if pattern, levels := f.mapper.cutPattern(published); pattern == f.Pattern && encodesTrivially(levels, channel) {
		return true
	}
	var buffer channelBuffer
	parsed, err := f.mapper.parseTopic(&buffer, published, false)
	return err == nil && parsed.pattern == f.Pattern && string(parsed.channel) == channel
}

func (f *Filter) expandWildcards(channel string) string {
	var buffer [256]byte
	topic := append(buffer[:0], f.text[:f.prefixLength]...)
	if f.text == "#" {
		topic = append(topic, "events/"...)
	}
	hasSegments := true
	nextSegment := func() (segment string) {
		segment, channel, hasSegments = strings.Cut(channel, ".")
		return segment
	}
	for level := range strings.SplitSeq(f.text[f.prefixLength:], "/") {
		switch level {
		case "+":
			topic = append(appendLevel(topic, nextSegment(), f.mapper.Exact), '/')
		case "#":
			for hasSegments {
				topic = append(appendLevel(topic, nextSegment(), f.mapper.Exact), '/')
			}
		default:
			topic = append(append(topic, level...), '/')
			nextSegment()
			for dots := strings.Count(level, "."); dots > 0 && !f.mapper.Exact; dots-- {
				nextSegment()
			}
		}
	}
	topic = topic[:len(topic)-1]
	switch {
	case len(topic) == 0:
		return emptyLevel
	case topic[0] == '$' && f.prefixLength == 0: // a leading wildcard matches no $ topic [MQTT-4.7.2-1]
		return string(append(appendEscape(nil, '$'), topic[1:]...))
	}
	return string(topic)
}

// Match reports whether a topic name matches a well-formed filter by MQTT's rules.
func Match(filter, topic string) bool {
	if strings.HasPrefix(topic, "$") && !strings.HasPrefix(filter, "$") {
		return false // [MQTT-4.7.2-1]
	}
	return matchLevels(filter, topic, '/', '+', '#', true)
}

// MatchChannel reports whether a channel matches a well-formed channel filter by
// KubeMQ's rules: * matches one segment, and > matches one or more.
func MatchChannel(filter, channel string) bool {
	return matchLevels(filter, channel, '.', '*', '>', false)
}

// matchLevels matches name against a filter with the wildcards singleLevel and
// multiLevel. If matchParent is true, multiLevel also matches zero levels.
func matchLevels(filter, name string, separator, singleLevel, multiLevel byte, matchParent bool) bool {
	offset := 0
	for i := range len(filter) {
		switch c := filter[i]; {
		case c == multiLevel:
			return true
		case c == singleLevel:
			for offset < len(name) && name[offset] != separator {
				offset++
			}
		case offset == len(name):
			return matchParent && c == separator && i+2 == len(filter) && filter[i+1] == multiLevel
		case name[offset] != c:
			return false
		default:
			offset++
		}
	}
	return offset == len(name)
}

// isValidWildcard reports whether the wildcard at filter[index] is a whole level and, unless it is singleLevel, the last one.
func isValidWildcard(filter string, index int, separator, singleLevel byte) bool {
	startsLevel := index == 0 || filter[index-1] == separator
	return startsLevel && (index+1 == len(filter) || filter[index] == singleLevel && filter[index+1] == separator)
}
