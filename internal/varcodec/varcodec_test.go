package varcodec_test

import (
	"bytes"
	"testing"

	"github.com/mqttkube/bridge/internal/varcodec"
)

func FuzzReader(f *testing.F) {
	f.Add(uint64(300), []byte("field"))
	f.Add(uint64(0), []byte{0xFF, 0xFF, 0x03})
	f.Fuzz(func(t *testing.T, value uint64, field []byte) {
		encoded := varcodec.AppendField(varcodec.AppendUints(nil, value), field)
		r := varcodec.Reader{Remaining: encoded}
		if r.ReadUint() != value || !bytes.Equal(r.ReadField(), field) || r.ReadRemaining() != nil || r.Failed {
			t.Errorf("%x does not decode to %d and %x", encoded, value, field)
		}
		r = varcodec.Reader{Remaining: encoded[:len(encoded)-1]}
		r.ReadUint()
		r.ReadField()
		if !r.Failed {
			t.Errorf("%x decodes without its last byte", encoded)
		}
		r = varcodec.Reader{Remaining: field}
		if decoded := r.ReadField(); len(decoded)+len(r.Remaining) > len(field) {
			t.Errorf("%x decodes to more bytes than it has", field)
		}
	})
}
