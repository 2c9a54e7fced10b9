package topic

import "github.com/mqttkube/bridge/mqttkube/reason"

// violation is a syntax rule that a topic name or filter breaks. Its two errors,
// which differ in their reason code, are preallocated so that a rejection does not allocate.
type violation struct{ nameError, filterError error }

func newViolation(text string) *violation {
	return &violation{nameError: reason.New(reason.TopicNameInvalid, text), filterError: reason.New(reason.TopicFilterInvalid, text)}
}

func (v *violation) toError(isFilter bool) error {
	if isFilter {
		return v.filterError
	}
	return v.nameError
}

var (
	violationEmptyLevel = newViolation("a level, or a part between dots, is empty; remove the extra / or .")
	violationNoChannel  = newViolation("the prefix needs a channel after it, as in events/a/b")
	violationWildcard   = newViolation("+ and # belong only in filters, each as a whole level, and # only last")
	violationString     = newViolation("a topic is at most 65535 bytes of UTF-8, without U+0000")
	violationShare      = newViolation("a shared filter is $share/<group>/queues/<channel>, with no wildcard in the group name")
	violationReply      = newViolation("a reply topic is $reply/<client id>/<suffix>")
	violationNoPrefix   = newViolation("start with events/, store/, queues/, commands/ or queries/")
	violationTooLong    = newViolation("the channel is too long: 240 bytes on store and queues and 1024 elsewhere, after escaping")
	violationCharacter  = newViolation(
		"KubeMQ does not support this channel: it contains a space, a control byte, invalid UTF-8, ; or a misplaced * > : or /")
)

var (
	errForeignReply    = reason.New(reason.ImplementationSpecific, "use your own $reply/<client id>/..., with no wildcard in the client id")
	errWildcard        = reason.New(reason.WildcardsNotSupported, "wildcards work only on events; name one channel")
	errQueueUnshared   = reason.New(reason.ImplementationSpecific, "consume a queue as $share/<group>/queues/<channel>, with MQTT 5 at QoS 1")
	errShareQoS        = reason.New(reason.ImplementationSpecific, "consume a queue at QoS 1 or 2, so that its messages are acknowledged")
	errSharePattern    = reason.New(reason.ImplementationSpecific, "$share works only on queues/")
	errRequestFilter   = reason.New(reason.ImplementationSpecific, "to answer requests, subscribe to $serve/commands/... or $serve/queries/...")
	errReservedTopic   = reason.New(reason.NotAuthorized, "topics that start with $ are reserved")
	errReservedChannel = reason.New(reason.NotAuthorized, "this channel is reserved by KubeMQ")
	errNotBusPattern   = reason.New(reason.ImplementationSpecific, "the pattern has no channels")
)
