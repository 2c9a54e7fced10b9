package backend_test

import (
	"encoding"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
)

var _ interface {
	encoding.BinaryAppender
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
} = (*backend.Message)(nil)

// goldenMessages maps encodings of version 1 to their messages. Every release must decode them.
var goldenMessages = map[string]backend.Message{
	"MKM\x01\x00\x00" + "\x00\x00" + "\x00\x00\x00\x00" + "\x00": {},
	"MKM\x01\x0b\x02" + "\xac\x02\x03" + "\x03a.b\x09store/a/b\x02c1\x07\x26\x00\x01k\x00\x01v" + "\x80\x01\x05" + "\x7f\x00" + "\x02hi": {
		Retain: true, QoS: 2, Sequence: 300, ReceiveCount: 3, Channel: "a.b", Topic: "store/a/b", Sender: "c1",
		Properties: props.Block{}.AppendUser("k", "v"), Expires: time.Unix(128, 5), Time: time.Unix(127, 0), Payload: []byte("hi"),
	},
	"MKM\x01\x0c\x00" + "\x00\x00" + "\x01q\x00\x00\x00" + "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x00" +
		"\x02id\x01m\x02\x01a\x01\xff\x01b\x00" + "\x00": {
		Channel: "q", Time: time.Unix(-1, 0), Native: &backend.Native{ID: "id", Metadata: "m", Tags: map[string]string{"b": "", "a": "\xff"}},
	},
}

func TestBinaryEncodingMatchesVersion1(t *testing.T) {
	for encoded, expected := range goldenMessages {
		if got, err := expected.AppendBinary([]byte("prefix")); string(got) != "prefix"+encoded || err != nil {
			t.Errorf("AppendBinary returned %q, %v, expected %q", got, err, "prefix"+encoded)
		}
		data := []byte(encoded)
		got := backend.Message{Topic: "stale", Native: &backend.Native{}, Expires: time.Unix(1, 0)}
		err := got.UnmarshalBinary(data)
		clear(data) // the message must not alias data
		if diff := cmp.Diff(expected, got); diff != "" || err != nil {
			t.Errorf("UnmarshalBinary(%q): %v\n%s", encoded, err, diff)
		}
	}
}

func TestGoldenMessagesCoverEveryField(t *testing.T) {
	for field := range reflect.TypeFor[backend.Message]().Fields() {
		isCovered := false
		for _, message := range goldenMessages {
			isCovered = isCovered || !reflect.ValueOf(message).FieldByIndex(field.Index).IsZero()
		}
		if !isCovered {
			t.Errorf("no golden message sets Message.%s", field.Name)
		}
	}
}

func TestUnmarshalBinaryRejectsInvalidData(t *testing.T) {
	const emptyFields = "\x00\x00\x00\x00\x00\x00" // from the sequence number to the properties
	invalid := []string{
		"MKR\x01\x00\x00" + emptyFields + "\x00",                                          // another magic number
		"MKM\x01\x10\x00" + emptyFields + "\x00",                                          // an unknown flag
		"MKM\x01\x00\x03" + emptyFields + "\x00",                                          // QoS 3
		"MKM\x01\x02\x00" + emptyFields + "\x00\x80\x94\xeb\xdc\x03\x00",                  // 1e9 nanoseconds
		"MKM\x01\x04\x00" + emptyFields + "\x00\x00\x02\x01k\x00\x01k\x00\x00",            // a repeated tag key
		"MKM\x01\x04\x00" + emptyFields + "\x00\x00" + strings.Repeat("\xff", 9) + "\x01", // 2⁶⁴−1 tags
		"MKM\x01\x00\x00\x00\x80\x80\x80\x80\x10\x00\x00\x00\x00\x00",                     // a receive count of 2³²
		"MKM\x01\x00\x00\x00\x00\x00\x01#\x00\x00\x00",                                    // a wildcard in the topic
		"MKM\x01\x00\x00\x00\x00\x00\x00\x00\x01\x26\x00",                                 // truncated properties
	}
	for encoded := range goldenMessages {
		invalid = append(invalid, encoded+"\x00")
		for length := range len(encoded) {
			invalid = append(invalid, encoded[:length])
		}
	}
	for _, encoded := range invalid {
		message := backend.Message{Channel: "unchanged"}
		err := message.UnmarshalBinary([]byte(encoded))
		if err == nil || errors.Is(err, backend.ErrUnknownVersion) || message.Channel != "unchanged" {
			t.Errorf("UnmarshalBinary(%q) gave %+v, %v, expected a validation error and no change", encoded, message, err)
		}
	}
	for _, encoded := range []string{"MKM\x00", "MKM\x02\x00\x00" + emptyFields + "\x00"} {
		if err := new(backend.Message).UnmarshalBinary([]byte(encoded)); !errors.Is(err, backend.ErrUnknownVersion) {
			t.Errorf("UnmarshalBinary(%q) = %v, expected ErrUnknownVersion", encoded, err)
		}
	}
}

func TestMarshalBinaryRejectsInvalidMessages(t *testing.T) {
	for _, message := range []backend.Message{
		{QoS: 3},
		{Topic: "\xff"},
		{Properties: props.Block{}.AppendUser("b", "").AppendUser("a", "")},
		{Native: &backend.Native{}, Topic: "a"},
		{Native: &backend.Native{}, Properties: props.Block{}.AppendUser("a", "")},
	} {
		if data, err := message.MarshalBinary(); data != nil || err == nil {
			t.Errorf("MarshalBinary of %+v = %q, %v, expected an error", message, data, err)
		}
	}
}

func TestAppendBinaryDoesNotAllocate(t *testing.T) {
	buffer := make([]byte, 0, 256)
	for _, message := range goldenMessages {
		if count := testing.AllocsPerRun(10, func() { _, _ = message.AppendBinary(buffer) }); count != 0 {
			t.Errorf("AppendBinary of %+v allocates %v times, expected 0", message, count)
		}
	}
}

func FuzzUnmarshalBinary(f *testing.F) {
	for encoded := range goldenMessages {
		f.Add([]byte(encoded))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var expected, got backend.Message
		if expected.UnmarshalBinary(data) != nil {
			return
		}
		encoded, err := expected.MarshalBinary()
		if err := errors.Join(err, got.UnmarshalBinary(encoded)); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(expected, got); diff != "" {
			t.Fatalf("the round trip changed the message:\n%s", diff)
		}
	})
}
