// Package topic maps MQTT topic names and filters to KubeMQ's patterns and channels,
// and back. It has no third-party dependencies.
//
// The first level selects the pattern, and the other levels, joined with dots, are the
// channel: events/a/b is the Events channel a.b. Bytes that KubeMQ does not support are
// escaped as _xHH_. [reason.Of] and [reason.Text] convert every error of this package
// to a reason code and a Reason String.
package topic

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	maxTopicLength = 65535
	sharePrefix    = "$share/"
	replyPrefix    = "$reply/"
	servePrefix    = "$serve/"
)

// AnswerPrefix is the prefix of the Response Topic of a request that is delivered to a $serve subscriber.
const AnswerPrefix = "$serve/reply/"

// Mapper maps topic names and filters. The zero value uses KubeMQ's grammar, and defaults to Events.
type Mapper struct {
	// Default is the pattern of a topic without a prefix: Events, Store or None.
	Default Pattern
	// Exact also escapes dots and empty levels, so that no two topics share a
	// channel and wildcards match as on any MQTT broker.
	Exact bool
}

// Route is the destination of a published message.
type Route struct {
	Pattern Pattern
	// Channel is empty for Reply. For Answer, it is the part of the topic after AnswerPrefix.
	Channel string
}

// Publish maps a topic name. With an error, the Route has only the Pattern that
// topic selects, or None. For a Reply, the caller must also call CheckReply.
func (m Mapper) Publish(topic string) (Route, error) {
	var buffer channelBuffer
	parsed, err := m.parseTopic(&buffer, topic, false)
	switch {
	case err != nil:
		return Route{Pattern: parsed.pattern}, err
	case parsed.pattern == None && len(topic) > len(AnswerPrefix) && strings.HasPrefix(topic, AnswerPrefix):
		return Route{Pattern: Answer, Channel: topic[len(AnswerPrefix):]}, nil
	case parsed.pattern == None:
		return Route{Pattern: None}, errReservedTopic
	case isReserved(parsed.channel):
		return Route{Pattern: parsed.pattern}, errReservedChannel
	}
	return Route{Pattern: parsed.pattern, Channel: string(parsed.channel)}, nil
}

// Topic is the inverse of Publish: it returns the topic name that maps to channel in pattern. The
// name always has the pattern's prefix, and a slash for each dot of channel. It returns an error if no topic
// maps to channel, as for a native channel with a slash; Filter.Topic gives the topic of a delivery from any channel.
func (m Mapper) Topic(pattern Pattern, channel string) (string, error) {
	if err := CheckChannel(pattern, channel); err != nil {
		return "", err
	}
	var buffer [256]byte
	encoded := append(buffer[:0], pattern.String()...)
	for segment := range strings.SplitSeq(channel, ".") {
		encoded = appendLevel(append(encoded, '/'), segment, m.Exact)
	}
	name := string(encoded)
	switch route, err := m.Publish(name); {
	case Reserved(channel):
		return "", errReservedChannel
	case err != nil || route.Channel != channel:
		return "", errUnmappedChannel
	}
	return name, nil
}

var errUnmappedChannel = reason.New(reason.TopicNameInvalid,
	"no topic maps to the channel: it has /, + or #, or an escape sequence that the mapping does not produce")

// Subscribe maps a topic filter that is requested at qos. For a Reply, the caller must also
// call CheckReply. For Queues, Commands and Queries, it must check that the client uses MQTT 5.
func (m Mapper) Subscribe(filter string, qos byte) (Filter, error) {
	group, text, err := cutSharePrefix(filter)
	if err != nil {
		return Filter{}, err
	}
	body, isResponder := cutServePrefix(text)
	var buffer channelBuffer
	parsed, err := m.parseTopic(&buffer, body, true)
	if err == nil {
		err = parsed.checkSubscription(group != "", isResponder, qos)
	}
	if err != nil {
		return Filter{}, err
	}
	channel := string(parsed.channel)
	parent, hasParent := strings.CutSuffix(channel, ".>")
	if !hasParent || text == "/#" { // the parent of /# is the empty string, which is not a topic
		parent = ""
	}
	return Filter{
		Pattern: parsed.pattern, Channel: channel, Parent: parent, Group: group, Wildcard: parsed.hasWildcard,
		mapper: m, text: text, prefixLength: len(text) - len(parsed.levels),
	}, nil
}

// CheckReply returns nil if topic, a topic name or filter, is below $reply/<clientID>/.
func CheckReply(topic, clientID string) error {
	rest, hasPrefix := strings.CutPrefix(topic, replyPrefix)
	suffix, hasClientID := strings.CutPrefix(rest, clientID)
	if !hasPrefix || !hasClientID || len(suffix) < 2 || suffix[0] != '/' || clientID == "" || strings.ContainsAny(clientID, "+#") {
		return errForeignReply
	}
	return nil
}

// parsedTopic is a well-formed topic name or filter.
type parsedTopic struct {
	pattern     Pattern // None for a $ topic other than $reply
	levels      string  // the text after the prefix, if there is one
	channel     []byte
	hasWildcard bool
}

// cutPattern returns the pattern that text selects or defaults to, and the levels
// after any prefix. The prefix of a $ topic is its first level.
func (m Mapper) cutPattern(text string) (pattern Pattern, levels string) {
	firstLevel, rest, _ := strings.Cut(text, "/")
	switch index := slices.Index(patternNames[:Queries+1], firstLevel); {
	case index >= 0:
		return Pattern(index), rest
	case firstLevel == "$reply":
		return Reply, rest
	case text == "" || text[0] == '$' || m.Default != Events && m.Default != Store:
		return None, rest
	}
	return m.Default, text
}

// parseTopic checks the syntax of text and writes its channel to buffer. Its errors take precedence over all others.
func (m Mapper) parseTopic(buffer *channelBuffer, text string, isFilter bool) (parsed parsedTopic, err error) {
	parsed.pattern, parsed.levels = m.cutPattern(text)
	var violated *violation
	switch {
	case text == "":
		violated = violationEmptyLevel
	case !isValidString(text):
		violated = violationString
	case text[0] == '$':
		parsed.hasWildcard, violated = m.checkDollarTopic(text, isFilter)
		if violated == nil && parsed.pattern == Reply && !strings.Contains(parsed.levels, "/") {
			violated = violationReply
		}
	case parsed.pattern == None:
		violated = violationNoPrefix
	case parsed.levels == "" && !strings.HasSuffix(text, "/"):
		violated = violationNoChannel
	default:
		e := encoder{pattern: parsed.pattern, exact: m.Exact, isFilter: isFilter}
		parsed.channel, parsed.hasWildcard, violated = e.encode(buffer, parsed.levels)
	}
	if violated != nil {
		return parsed, violated.toError(isFilter)
	}
	return parsed, nil
}

func isValidString(text string) bool {
	return len(text) <= maxTopicLength && strings.IndexByte(text, 0) < 0 && utf8.ValidString(text)
}

// checkDollarTopic checks the levels of a topic that starts with $, which has no channel.
func (m Mapper) checkDollarTopic(text string, isFilter bool) (hasWildcard bool, violated *violation) {
	if !m.Exact && (strings.Contains(text, "//") || strings.HasSuffix(text, "/")) {
		return false, violationEmptyLevel
	}
	for i := range len(text) {
		if text[i] == '+' || text[i] == '#' {
			if !isFilter || !isValidWildcard(text, i, '/', '+') {
				return false, violationWildcard
			}
			hasWildcard = true
		}
	}
	return hasWildcard, nil
}

func (p parsedTopic) checkSubscription(isShared, isResponder bool, qos byte) error {
	lacksServePrefix := (p.pattern == Commands || p.pattern == Queries) && !isResponder
	switch {
	case p.pattern == Reply && strings.HasPrefix(p.levels, "+"):
		return errForeignReply
	case p.hasWildcard && (p.pattern.isPersistent() || lacksServePrefix):
		return errWildcard
	case isShared && p.pattern != Queues:
		return errSharePattern
	case isShared && qos == 0:
		return errShareQoS
	case !isShared && p.pattern == Queues:
		return errQueueUnshared
	case lacksServePrefix:
		return errRequestFilter
	case p.pattern == None:
		return errReservedTopic
	case isReserved(p.channel):
		return errReservedChannel
	}
	return nil
}

// cutSharePrefix removes $share/<group>/ from filter, if it has that prefix.
func cutSharePrefix(filter string) (group, text string, err error) {
	rest, isShared := strings.CutPrefix(filter, sharePrefix)
	if !isShared && filter != "$share" {
		return "", filter, nil
	}
	group, text, _ = strings.Cut(rest, "/")
	if group == "" || text == "" || strings.ContainsAny(group, "+#") || !isValidString(filter) { // [MQTT-4.8.2-2]
		return "", "", violationShare.filterError
	}
	return group, text, nil
}

// cutServePrefix removes $serve/ from filter if commands or queries is its next level.
func cutServePrefix(filter string) (body string, found bool) {
	if rest, ok := strings.CutPrefix(filter, servePrefix); ok {
		if level, _, _ := strings.Cut(rest, "/"); level == "commands" || level == "queries" {
			return rest, true
		}
	}
	return filter, false
}
