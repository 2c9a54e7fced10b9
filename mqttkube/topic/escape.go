package topic

import (
	"strings"
	"unicode/utf8"
)

const (
	hexDigits    = "0123456789ABCDEF"
	escapeLength = len("_xHH_")
	// emptyLevel encodes an empty level if Mapper.Exact is set. It is unambiguous because no topic contains U+0000.
	emptyLevel = "_x00_"
)

// isUnsafeInChannel reports whether KubeMQ misinterprets c at any position in a channel.
func isUnsafeInChannel(c byte) bool {
	return c <= ' ' || c == 0x7F || c == '*' || c == '>' || c == ';'
}

// verbatimBytes marks the bytes that are copied from a topic to its channel in any context.
var verbatimBytes = func() (table [256]bool) {
	for c := range table {
		table[c] = !isUnsafeInChannel(byte(c)) && !strings.ContainsRune("/.+#:_", rune(c))
	}
	return table
}()

// isRoutingKeyword reports whether older KubeMQ servers interpret a channel that
// starts with word and a colon as an instruction to route the message elsewhere.
func isRoutingKeyword(word string) bool {
	return word == "events" || word == "events_store" || word == "queues" || word == "route"
}

// encoder converts the levels of a topic name or filter to a channel.
type encoder struct {
	pattern         Pattern
	exact, isFilter bool
}

// channelBuffer fits the longest channel, plus the escape sequence and separator that exceed the limit.
type channelBuffer [maxChannelLength + escapeLength + 1]byte

// encode writes the channel for levels, which must be valid UTF-8, to buffer.
func (e encoder) encode(buffer *channelBuffer, levels string) (channel []byte, hasWildcard bool, violated *violation) {
	limit := e.pattern.channelLimit()
	length, segmentStart := 0, 0
	for i := 0; i <= len(levels); i++ {
		for ; i < len(levels) && length <= limit && verbatimBytes[levels[i]]; i++ {
			buffer[length] = levels[i]
			length++
		}
		if length > limit {
			return nil, false, violationTooLong
		}
		c := byte('/') // ends the last level; the resulting dot is removed below
		if i < len(levels) {
			c = levels[i]
		}
		switch {
		case c == '/' || c == '.' && !e.exact:
			if length == segmentStart {
				if !e.exact {
					return nil, false, violationEmptyLevel
				}
				length += copy(buffer[length:], emptyLevel)
			}
			c = '.'
			segmentStart = length + 1
		case c == '+' || c == '#':
			if !e.isFilter || !isValidWildcard(levels, i, '/', '+') {
				return nil, false, violationWildcard
			}
			hasWildcard = true
			c = '*'
			if levels[i] == '#' {
				c = '>'
			}
		case e.needsEscape(levels, i):
			length = len(appendEscape(buffer[:length], c))
			continue
		}
		buffer[length] = c
		length++
	}
	if length-1 > limit {
		return nil, false, violationTooLong
	}
	return buffer[:length-1], hasWildcard, nil
}

// needsEscape reports whether levels[index] is written as _xHH_.
func (e encoder) needsEscape(levels string, index int) bool {
	switch levels[index] {
	case '.':
		return e.exact
	case ':':
		return e.pattern == Queues || isRoutingKeyword(levels[:index])
	case '_':
		// It would be decoded as an escape sequence if xHH follows, and then a byte whose encoding starts with _.
		_, ok := parseEscapePrefix(levels[index:])
		return ok && (levels[index+4] == '_' || e.needsEscape(levels, index+4))
	}
	return isUnsafeInChannel(levels[index])
}

// encodesTrivially reports whether levels is ASCII that needs no escaping and encodes to
// channel. It is a fast path for most topics; after false, only encode has the answer.
func encodesTrivially(levels, channel string) bool {
	if len(levels) != len(channel) || len(levels) > maxPersistentChannelLength {
		return false
	}
	previous := byte('/')
	for i := range len(levels) {
		c, encoded := levels[i], levels[i]
		switch {
		case verbatimBytes[c] && c < utf8.RuneSelf && (c != 'x' || previous != '_'), c == '_':
		case c == '/' && previous != '/':
			encoded = '.'
		default:
			return false
		}
		if channel[i] != encoded {
			return false
		}
		previous = c
	}
	return previous != '/'
}

func appendEscape(dst []byte, c byte) []byte {
	return append(dst, '_', 'x', hexDigits[c>>4], hexDigits[c&15], '_')
}

// parseEscapePrefix returns the value of _xHH at the start of s, if at least one more byte follows.
func parseEscapePrefix(s string) (c byte, ok bool) {
	if len(s) < escapeLength || s[0] != '_' || s[1] != 'x' {
		return 0, false
	}
	high, low := strings.IndexByte(hexDigits, s[2]), strings.IndexByte(hexDigits, s[3])
	return byte(high<<4 | low), high >= 0 && low >= 0
}

// appendLevel appends a channel segment to dst as one valid topic level. It decodes only
// the escape sequences that encode writes, and escapes the bytes that a native client can
// use in a channel but that a level cannot contain.
func appendLevel(dst []byte, segment string, exact bool) []byte {
	if exact && segment == emptyLevel {
		return dst
	}
	for len(segment) > 0 {
		r, size := utf8.DecodeRuneInString(segment)
		c, isEscape := parseEscapePrefix(segment)
		switch {
		case isEscape && segment[4] == '_':
			size = escapeLength
			if c != 0 && isUnsafeInChannel(c) || c == ':' || c == '_' || c == '.' && exact {
				dst = append(dst, c)
			} else {
				dst = append(dst, segment[:size]...)
			}
		case r == 0 || r == '/' || r == '+' || r == '#' || r == utf8.RuneError && size == 1:
			dst = appendEscape(dst, segment[0])
		default:
			dst = append(dst, segment[:size]...)
		}
		segment = segment[size:]
	}
	return dst
}
