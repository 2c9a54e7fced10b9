package topic

import (
	"strings"
	"unicode/utf8"
)

// Pattern is one of KubeMQ's five messaging patterns, or a kind of topic that the gateway handles itself.
type Pattern uint8

// The patterns. Events is the zero value, and therefore a Mapper's default.
const (
	Events Pattern = iota
	Store
	Queues
	Commands
	Queries
	Reply  // a client's own $reply topic, which never reaches the bus
	Answer // the Response Topic on which a $serve subscriber responds to a request
	None   // no pattern; as Mapper.Default, it rejects every topic without a prefix
)

var patternNames = [...]string{"events", "store", "queues", "commands", "queries", "reply", "answer", "none"}

// String returns the pattern's name, or "invalid". The names of KubeMQ's five patterns are their topic prefixes.
func (p Pattern) String() string {
	if p > None {
		return "invalid"
	}
	return patternNames[p]
}

func (p Pattern) isPersistent() bool { return p == Store || p == Queues }

// KubeMQ uses a store or queue channel as a directory name, and writes every
// channel in one line of its internal protocol.
const (
	maxPersistentChannelLength = 240
	maxChannelLength           = 1024
)

func (p Pattern) channelLimit() int {
	if p.isPersistent() {
		return maxPersistentChannelLength
	}
	return maxChannelLength
}

// Reserved reports whether channel is internal to KubeMQ. MQTT clients cannot use such a channel.
func Reserved(channel string) bool { return isReserved(channel) }

func isReserved[T string | []byte](channel T) bool {
	isBelow := func(prefix string) bool {
		return len(channel) > len(prefix) && string(channel[:len(prefix)]) == prefix
	}
	return len(channel) > 0 && channel[0] == 'k' &&
		(string(channel) == "kubemq_monitor" || isBelow("kubemq_reports.") || isBelow("kubemq.cluster.internal."))
}

// CheckChannel returns nil if a message can be published on channel, as on every
// channel from Mapper.Publish. With other names, KubeMQ rejects the message, loses
// it, or fails for all of its clients.
func CheckChannel(pattern Pattern, channel string) error {
	return checkChannel(pattern, channel, false)
}

// CheckChannelFilter is CheckChannel for a subscription, whose filter may contain
// wildcards except on Store and Queues.
func CheckChannelFilter(pattern Pattern, filter string) error {
	return checkChannel(pattern, filter, true)
}

func checkChannel(pattern Pattern, channel string, isFilter bool) error {
	switch {
	case pattern > Queries:
		return errNotBusPattern
	case len(channel) > pattern.channelLimit():
		return violationTooLong.toError(isFilter)
	case channel == "" || channel[0] == '.' || channel[len(channel)-1] == '.' || strings.Contains(channel, ".."):
		return violationEmptyLevel.toError(isFilter)
	case !utf8.ValidString(channel):
		return violationCharacter.toError(isFilter)
	}
	for i := range len(channel) {
		switch c := channel[i]; {
		case verbatimBytes[c]:
		case isFilter && (c == '*' || c == '>') && isValidWildcard(channel, i, '.', '*'):
			if pattern.isPersistent() {
				return errWildcard
			}
		case isUnsafeInChannel(c),
			c == '/' && pattern.isPersistent(),
			c == ':' && (pattern == Queues || isRoutingKeyword(channel[:i])):
			return violationCharacter.toError(isFilter)
		}
	}
	return nil
}
