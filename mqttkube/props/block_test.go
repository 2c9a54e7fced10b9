package props_test

import (
	"bytes"
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/eclipse/paho.golang/packets"
	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var (
	sortedProperties = makeUserProperties(
		"firmware", "2.14.0", "site", "factory7", "trace-id", "4bf92f3577b34da6a3ce929d0e0e4736", "unit", "celsius")
	unsortedProperties = []props.UserProperty{sortedProperties[2], sortedProperties[3], sortedProperties[0], sortedProperties[1]}
)

func mustEncode(t rapid.TB, p props.Properties) props.Block {
	t.Helper()
	b, err := p.Block()
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestBlockRejectsInvalidValues(t *testing.T) {
	for name, p := range map[string]props.Properties{
		"content type":     {ContentType: "\xff"},
		"response topic":   {ResponseTopic: "\x00"},
		"wildcard":         {ResponseTopic: "a/#"},
		"correlation data": {CorrelationData: make([]byte, 65536)},
		"key":              {User: makeUserProperties("\x00", "")},
		"value":            {User: makeUserProperties("k", strings.Repeat("x", 65536))},
	} {
		if _, err := p.Block(); reason.Of(err) != reason.ImplementationSpecific {
			t.Errorf("%s: %v", name, err)
		}
	}
}

var malformedBlocks = map[string]string{
	"payload format 2":        "\x01\x02",
	"no payload format":       "\x01",
	"truncated length":        "\x03\x00",
	"truncated string":        "\x03\x00\x02a",
	"invalid UTF-8":           "\x03\x00\x01\xff",
	"U+0000":                  "\x26\x00\x01\x00\x00\x00",
	"key without value":       "\x26\x00\x01k",
	"topic alias":             "\x23\x00\x01",
	"repeated content type":   "\x03\x00\x01a\x03\x00\x01a",
	"empty response topic":    "\x08\x00\x00",
	"wildcard response topic": "\x08\x00\x01+",
}

func TestCanonicalRejectsMalformedBlocks(t *testing.T) {
	for name, encoded := range malformedBlocks {
		if _, err := props.Block(encoded).Canonical(new(props.Block)); reason.Of(err) != reason.ImplementationSpecific {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestCanonicalDoesNotOverwriteEarlierResults(t *testing.T) {
	scratch := make(props.Block, 0, 1024)
	first, _ := mustEncode(t, props.Properties{User: unsortedProperties}).Canonical(&scratch)
	second, _ := mustEncode(t, props.Properties{User: makeUserProperties("b", "", "a", "")}).Canonical(&scratch)
	_ = first.AppendUser("more", "text")
	if !bytes.Equal(first, mustEncode(t, props.Properties{User: sortedProperties})) ||
		!bytes.Equal(second, mustEncode(t, props.Properties{User: makeUserProperties("a", "", "b", "")})) {
		t.Errorf("got %q and %q", first, second)
	}
}

// decodeWithPaho decodes b with an independent MQTT implementation.
func decodeWithPaho(t rapid.TB, b props.Block) props.Properties {
	var decoded packets.Properties
	if err := decoded.Unpack(bytes.NewBuffer(append(binary.AppendUvarint(nil, uint64(len(b))), b...)), packets.PUBLISH); err != nil {
		t.Fatalf("Paho cannot read %q: %v", b, err)
	}
	p := props.Properties{
		UTF8Payload: decoded.PayloadFormat != nil && *decoded.PayloadFormat == 1,
		ContentType: decoded.ContentType, ResponseTopic: decoded.ResponseTopic, CorrelationData: decoded.CorrelationData,
	}
	for _, u := range decoded.User {
		p.User = append(p.User, props.UserProperty(u))
	}
	return p
}

// checkCanonical compares canonical with the result of decoding b with Paho and storing its user properties in a map.
func checkCanonical(t rapid.TB, b, canonical props.Block) {
	expected := decodeWithPaho(t, b)
	tags := map[string]string{}
	for _, u := range expected.User {
		tags[u.Key] = u.Value
	}
	converted, err := props.ToTags(expected.User)
	expected.User = nil
	for _, key := range slices.Sorted(maps.Keys(tags)) {
		expected.User = append(expected.User, makeUserProperties(key, tags[key])...)
	}
	if err != nil || !maps.Equal(converted, tags) || !slices.Equal(props.FromTags(tags), expected.User) {
		t.Fatalf("%q has the tags %q, %v; expected %q", b, converted, err, tags)
	}
	got, err := canonical.Decode()
	if diff := cmp.Diff(expected, got, cmp.Comparer(bytes.Equal)); err != nil || diff != "" {
		t.Fatalf("%q: %v\n%s", b, err, diff)
	}
	var scratch props.Block
	if again, err := canonical.Canonical(&scratch); err != nil || !bytes.Equal(again, canonical) || scratch != nil {
		t.Fatalf("%q is not a fixed point: %q, %v", canonical, again, err)
	}
}

func TestBlocksAgreeWithPahoAndTags(t *testing.T) {
	text := rapid.StringOfN(rapid.RuneFrom([]rune("abé ")), 0, 2, -1)
	user := rapid.Custom(func(t *rapid.T) props.UserProperty {
		return props.UserProperty{Key: text.Draw(t, "key"), Value: text.Draw(t, "value")}
	})
	rapidtest.Check(t, func(t *rapid.T) {
		p := props.Properties{
			UTF8Payload: rapid.Bool().Draw(t, "format"), ContentType: text.Draw(t, "type"), ResponseTopic: text.Draw(t, "topic"),
			CorrelationData: rapid.SliceOf(rapid.Byte()).Draw(t, "data"),
		}
		p.User = append(p.User, rapid.SliceOfN(user, 0, props.MaxCount).Draw(t, "user")...)
		b := mustEncode(t, p)
		if got, err := b.Decode(); err != nil || !cmp.Equal(got, p) {
			t.Fatalf("%+v decodes as %+v, %v", p, got, err)
		}
		// A client may write properties in any order.
		parts := []props.Properties{
			{UTF8Payload: p.UTF8Payload}, {ContentType: p.ContentType}, {ResponseTopic: p.ResponseTopic},
			{CorrelationData: p.CorrelationData}, {User: p.User},
		}
		var shuffled props.Block
		for _, part := range rapid.Permutation(parts).Draw(t, "order") {
			shuffled = append(shuffled, mustEncode(t, part)...)
		}
		canonical, err := b.Canonical(new(props.Block))
		if other, _ := shuffled.Canonical(new(props.Block)); err != nil || !bytes.Equal(other, canonical) {
			t.Fatalf("the same properties are encoded as %q and %q (%v)", canonical, other, err)
		}
		checkCanonical(t, b, canonical)
	})
}

func FuzzBlock(f *testing.F) {
	for _, encoded := range malformedBlocks {
		f.Add([]byte(encoded))
	}
	f.Add([]byte(mustEncode(f, props.Properties{
		UTF8Payload: true, ContentType: "t", ResponseTopic: "r", CorrelationData: []byte{0}, User: unsortedProperties,
	})))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		b := props.Block(bytes.Clone(encoded))
		_, decodeErr := b.Decode()
		canonical, err := b.Canonical(new(props.Block))
		if !bytes.Equal(b, encoded) || decodeErr != nil && err == nil {
			t.Fatalf("%q became %q; Decode: %v; Canonical: %v", encoded, b, decodeErr, err)
		}
		if err == nil {
			checkCanonical(t, b, canonical)
		}
	})
}

func TestCanonicalDoesNotAllocate(t *testing.T) {
	buffer := make(props.Block, 0, 1024)
	for _, user := range [][]props.UserProperty{
		nil, sortedProperties, unsortedProperties, slices.Repeat(unsortedProperties, 8), slices.Repeat(unsortedProperties, 9),
	} {
		b := mustEncode(t, props.Properties{ContentType: "text/plain", User: user})
		if got := testing.AllocsPerRun(10, func() { scratch := buffer; _, _ = b.Canonical(&scratch) }); got != 0 {
			t.Errorf("%d user properties: %v allocations", len(user), got)
		}
	}
}

func BenchmarkCanonical(b *testing.B) {
	buffer := make(props.Block, 0, 1024)
	for name, user := range map[string][]props.UserProperty{"empty": nil, "sorted": sortedProperties, "unsorted": unsortedProperties} {
		block := mustEncode(b, props.Properties{User: user})
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				scratch := buffer
				_, _ = block.Canonical(&scratch)
			}
		})
	}
}

func TestUserReadsOneProperty(t *testing.T) {
	block := mustEncode(t, props.Properties{ContentType: "text/plain", User: makeUserProperties("unit", "F", "empty", "", "unit", "C")})
	for _, test := range []struct {
		block         props.Block
		key, expected string
		found         bool
	}{
		{block: block, key: "unit", expected: "C", found: true},
		{block: block, key: "empty", found: true},
		{block: block, key: "Unit"},
		{block: block, key: ""}, // Content Type has no key, but is not a user property
		{block: block[:len(block)-1], key: "unit"},
		{block: nil, key: "unit"},
	} {
		if value, ok := test.block.User(test.key); value != test.expected || ok != test.found {
			t.Errorf("%q.User(%q) = %q, %v, expected %q, %v", test.block, test.key, value, ok, test.expected, test.found)
		}
	}
	if count := testing.AllocsPerRun(10, func() { block.User("absent") }); count != 0 {
		t.Errorf("User allocates %v times for an absent key, expected 0", count)
	}
}
