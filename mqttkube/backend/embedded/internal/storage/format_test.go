package storage

import (
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// A fuzzer of whole files cannot reach these parsers through the checksums, so these tests call them directly.

func FuzzRecord(f *testing.F) {
	f.Add(appendRecord(nil, &backend.Message{Topic: "t", Sender: "s", Payload: []byte("p"), Retain: true, Expires: time.Unix(9, 9)}))
	f.Add(appendRecord(nil, &backend.Message{Native: &backend.Native{ID: "i", Tags: map[string]string{"k": "v"}}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		var expected, actual backend.Message
		if record, _, ok := cutRecord(data); !ok || !parseRecord(record, &expected) {
			return
		}
		record, remaining, ok := cutRecord(appendRecord(nil, &expected))
		if !ok || len(remaining) > 0 || !parseRecord(record, &actual) || !cmp.Equal(expected, actual) {
			t.Fatalf("round trip: got %+v, expected %+v", actual, expected)
		}
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add(varcodec.AppendUints(nil, 9, 1, 2, 3, 1, 2, 3, 1))
	f.Fuzz(func(t *testing.T, body []byte) {
		key := []byte("qa")
		expected, err := parseMetadata(key, appendChecksum(key, slices.Clone(body), 0))
		if err != nil {
			return
		}
		actual, err := parseMetadata(key, expected.encode(key))
		if err != nil || !cmp.Equal(expected, actual, cmp.AllowUnexported(ChannelMetadata{})) {
			t.Fatalf("round trip: got %+v and error %v, expected %+v", actual, err, expected)
		}
	})
}
