// Package props converts between MQTT 5 user properties and KubeMQ tags, and
// keeps a message's properties in wire format so that forwarding them does not
// allocate. It has no third-party dependencies.
package props

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// The limits on the user properties of one message. Duplicate keys count each time.
const (
	MaxCount = 32   // the number of user properties
	MaxBytes = 4096 // the total length of their keys and values
)

// The keys of the user properties that the gateway itself reads or writes.
const (
	KeyMetadata = "kubemq-metadata" // the Metadata of a native client's message or of a query's response
	KeyExecuted = "kubemq-executed" // on a response, "true" or "false"
	KeyError    = "kubemq-error"    // on a response, why the request failed
	KeyStart    = "kubemq-start"    // on a SUBSCRIBE, the start position of a store subscription
	KeySequence = "kubemq-sequence" // a stored message's sequence number, on a subscription with KeyStart
)

// maxFieldLength is the maximum length of an MQTT string or binary field.
const maxFieldLength = 65535

var (
	errTooMany  = reason.Oversize("a message may have at most 32 user properties")
	errTooLarge = reason.Oversize("a message's user properties may have at most 4096 bytes of keys and values")
)

// UserProperty is an MQTT 5 User Property.
type UserProperty struct {
	Key, Value string
}

// ToTags returns a tag with the last value of each key, or nil if properties is empty.
// It returns a reason.QuotaExceeded error if properties exceeds MaxCount or MaxBytes.
func ToTags(properties []UserProperty) (map[string]string, error) {
	size := 0
	for _, p := range properties {
		size += len(p.Key) + len(p.Value)
	}
	if err := checkLimits(len(properties), size); err != nil || len(properties) == 0 {
		return nil, err
	}
	tags := make(map[string]string, len(properties))
	for _, p := range properties {
		tags[p.Key] = p.Value
	}
	return tags, nil
}

// FromTags returns a user property for each tag, sorted by key. It omits a tag whose
// key or value is not Legal; the difference in length is the number omitted.
func FromTags(tags map[string]string) []UserProperty {
	if len(tags) == 0 {
		return nil
	}
	properties := make([]UserProperty, 0, len(tags))
	for key, value := range tags {
		if Legal(key) && Legal(value) {
			properties = append(properties, UserProperty{Key: key, Value: value})
		}
	}
	slices.SortFunc(properties, func(a, b UserProperty) int { return strings.Compare(a.Key, b.Key) })
	return properties
}

// Legal reports whether s is a valid MQTT string: at most 65,535 bytes of
// UTF-8 without U+0000 [MQTT-1.5.4-1] [MQTT-1.5.4-2].
func Legal(s string) bool {
	return len(s) <= maxFieldLength && strings.IndexByte(s, 0) < 0 && utf8.ValidString(s)
}

// Portable reports whether every client accepts s: it is Legal, and contains no
// control character or non-character. MQTT allows a receiver to close the
// connection for those, and libmosquitto does.
func Portable(s string) bool {
	return Legal(s) && !strings.ContainsFunc(s, func(r rune) bool {
		return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.Is(unicode.Noncharacter_Code_Point, r)
	})
}

func checkLimits(count, size int) error {
	switch {
	case count > MaxCount:
		return errTooMany
	case size > MaxBytes:
		return errTooLarge
	}
	return nil
}
