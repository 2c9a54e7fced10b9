package props_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// makeUserProperties returns user properties from alternating keys and values.
func makeUserProperties(keysAndValues ...string) (list []props.UserProperty) {
	for pair := range slices.Chunk(keysAndValues, 2) {
		list = append(list, props.UserProperty{Key: pair[0], Value: pair[1]})
	}
	return list
}

func TestToTags(t *testing.T) {
	tags, err := props.ToTags(makeUserProperties("a", "1", "", "", "A", "2", "a", "3"))
	if expected := map[string]string{"a": "3", "A": "2", "": ""}; err != nil || !maps.Equal(tags, expected) {
		t.Errorf("got %v, %v; expected %v", tags, err, expected)
	}
	if tags, err := props.ToTags(nil); tags != nil || err != nil {
		t.Errorf("ToTags(nil) = %v, %v", tags, err)
	}
}

func TestLimits(t *testing.T) {
	var distinct []props.UserProperty
	for i := range 33 {
		distinct = append(distinct, makeUserProperties(fmt.Sprint(i), "")...)
	}
	longValue := strings.Repeat("é", 1023) // 2046 bytes
	for name, c := range map[string]struct {
		user     []props.UserProperty
		expected reason.Code
	}{
		"32":                       {distinct[:32], 0},
		"33":                       {distinct, 0x97},
		"33 of one key":            {slices.Repeat(makeUserProperties("k", "v"), 33), 0x97},
		"4096 bytes":               {makeUserProperties("k1", longValue, "k2", longValue), 0},
		"4097 bytes":               {makeUserProperties("k1", longValue, "k22", longValue), 0x97},
		"4097 bytes under one key": {makeUserProperties("k1", longValue, "k1", longValue+"x"), 0x97},
	} {
		_, tagsErr := props.ToTags(c.user)
		properties := props.Properties{UTF8Payload: true, ContentType: "t", ResponseTopic: "r", CorrelationData: []byte{1}, User: c.user}
		_, blockErr := mustEncode(t, properties).Canonical(new(props.Block))
		for _, err := range []error{tagsErr, blockErr} {
			if reason.Of(err) != c.expected || reason.Permanent(err) != (c.expected != 0) {
				t.Errorf("%s: got %v, expected %v", name, err, c.expected)
			}
		}
	}
}

func TestFromTags(t *testing.T) {
	got := props.FromTags(map[string]string{
		"b": "2", "a": "1", "": "", "é": "\n",
		"nul": "\x00", "\xff": "key", "surrogate": "\xed\xa0\x80", "long": strings.Repeat("x", 65536),
	})
	if expected := makeUserProperties("", "", "a", "1", "b", "2", "é", "\n"); !slices.Equal(got, expected) {
		t.Errorf("got %q, expected %q", got, expected)
	}
}

func TestLegalAndPortable(t *testing.T) {
	for s, expected := range map[string][2]bool{
		"": {true, true}, "température 🌡": {true, true}, "\ufeff": {true, true}, strings.Repeat("x", 65535): {true, true},
		"a\n": {true, false}, "\x7f": {true, false}, "\u0085": {true, false}, "\ufdd0": {true, false}, "\U0001ffff": {true, false},
		"\x00": {}, "\xc3": {}, strings.Repeat("x", 65536): {},
	} {
		if got := [2]bool{props.Legal(s), props.Portable(s)}; got != expected {
			t.Errorf("%.20q: Legal and Portable are %v, expected %v", s, got, expected)
		}
	}
}

func BenchmarkToTags(b *testing.B) {
	for b.Loop() {
		_, _ = props.ToTags(unsortedProperties)
	}
}

func BenchmarkFromTags(b *testing.B) {
	tags, _ := props.ToTags(unsortedProperties)
	for b.Loop() {
		props.FromTags(tags)
	}
}
