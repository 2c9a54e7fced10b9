package relay_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

// chunkedStream is a listener, and its connection, which returns data in reads of at most chunkSize bytes.
type chunkedStream struct {
	net.Conn
	data      *bytes.Reader
	chunkSize int
}

func (s *chunkedStream) Accept() (net.Conn, error) { return s, nil }
func (s *chunkedStream) Addr() net.Addr            { return nil }
func (s *chunkedStream) Read(buffer []byte) (int, error) {
	return s.data.Read(buffer[:min(len(buffer), s.chunkSize)])
}

func readThroughAckListener(t *testing.T, data []byte, chunkSize int) net.Conn {
	conn, err := relay.RecordAckErrors(&chunkedStream{data: bytes.NewReader(data), chunkSize: chunkSize}).Accept()
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, data) {
		t.Fatalf("read %x, %v; expected %x", got, err, data)
	}
	return conn
}

func FuzzRecordAckErrors(f *testing.F) {
	f.Add([]byte{}, byte(0))
	f.Add([]byte{0x40, 3, 0, 1, 0x80}, byte(2))
	f.Add(bytes.Repeat([]byte{0xFF}, 300), byte(255))
	f.Fuzz(func(t *testing.T, body []byte, chunkSize byte) {
		readThroughAckListener(t, body, int(chunkSize)+1)

		publish := append(binary.AppendUvarint([]byte{0x30}, uint64(len(body))), body...)
		conn := readThroughAckListener(t, slices.Concat(
			publish,
			[]byte{0xC0, 0},                // PINGREQ
			[]byte{0x40, 3, 0, 2, 0x80},    // PUBACK
			[]byte{0x40, 2, 0, 1},          // PUBACK without a reason code
			[]byte{0x50, 4, 1, 3, 0x97, 0}, // PUBREC
			[]byte{0x40, 3, 0, 4, 0x10},    // successful PUBACK
			[]byte{0x70, 3, 0, 5, 0x92},    // PUBCOMP
		), int(chunkSize)+1)
		for packetID, expected := range map[uint16]error{1: nil, 2: reason.Code(0x80), 0x103: reason.QuotaExceeded, 4: nil, 5: nil} {
			if got := relay.TakeAckError(conn, packetID); !errors.Is(got, expected) {
				t.Errorf("packet id %d: got %v, expected %v", packetID, got, expected)
			}
			if got := relay.TakeAckError(conn, packetID); got != nil {
				t.Errorf("packet id %d: the second call returned %v, expected nil", packetID, got)
			}
		}
	})
}
