package packet_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

func decodeHex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// packetFromHex builds a packet from its first byte and body, and inserts the Remaining Length.
func packetFromHex(s string) []byte {
	b := decodeHex(s)
	return buildPacket(b[0], b[1:])
}

func buildPacket(first byte, body []byte) []byte {
	return append(binary.AppendUvarint([]byte{first}, uint64(len(body))), body...)
}

// decodeFrame passes f to the decoder for its type.
func decodeFrame(v packet.Version, f packet.Frame) (err error) {
	switch f.Type {
	case packet.TypeConnect:
		_, err = packet.DecodeConnect(f.Body)
	case packet.TypeConnack:
		_, err = packet.DecodeConnack(v, f.Body)
	case packet.TypePublish:
		_, err = packet.DecodePublish(v, f, new(shim.Publication))
	case packet.TypePuback, packet.TypePubrec, packet.TypePubrel, packet.TypePubcomp:
		_, err = packet.DecodeAck(v, f)
	case packet.TypeSubscribe:
		_, _, err = packet.DecodeSubscribe(v, f.Body)
	case packet.TypeSuback:
		_, _, err = packet.DecodeSuback(v, f.Body)
	case packet.TypeUnsubscribe:
		_, _, err = packet.DecodeUnsubscribe(v, f.Body)
	case packet.TypeDisconnect:
		_, err = packet.DecodeDisconnect(v, f.Body)
	}
	return err
}

const (
	malformed     = reason.MalformedPacket
	protocolError = reason.ProtocolError

	connect3 = "10 0004 4D515454 04"
	connect5 = "10 0004 4D515454 05"
)

// samples are packets without their Remaining Length, and the expected error of each, if any.
var samples = []struct {
	version   packet.Version
	packet    string
	code      reason.Code
	errorText string
}{
	{4, connect3 + "02 003C 0000", 0, ""},
	{4, connect3 + "EE 003C 000161 000174 0000 000175 0001FF", 0, ""},
	{5, connect5 + "40 003C 00 0000 0001FF", 0, ""},
	{5, connect5 + "06 003C 07 150000 160001FF 0000 0E 0101 1800000001 0200000001 0101 000174 0000",
		protocolError, "0x01 must not be repeated"},
	{5, connect5 + "06 003C 07 150000 160001FF 0000 0C 1800000001 0200000001 0101 000174 0000", 0, ""},
	{4, "10", malformed, "ends in the middle"},
	{4, "10 0004 4D515454", malformed, "ends in the middle"},
	{4, "10 0004 6D717474 04 02 003C 0000", protocolError, "protocol name"},
	{4, "10 0006 4D5149736470 03 02 003C 000161", reason.UnsupportedProtocolVersion, "3.1.1 or 5.0"},
	{4, "10 0006 4D5149736470 05 02 003C 00 000161", reason.UnsupportedProtocolVersion, "3.1.1 or 5.0"},
	{4, "10 0004 4D515454 06", reason.UnsupportedProtocolVersion, "3.1.1 or 5.0"},
	{4, "10 0004 4D515454 84 02 003C 000161", reason.UnsupportedProtocolVersion, "3.1.1 or 5.0"},
	{4, connect3 + "03 003C 0000", malformed, "reserved flag"},
	{4, connect3 + "0A 003C 0000", malformed, "Will Flag"},
	{5, connect5 + "22 003C 00 0000", malformed, "Will Flag"},
	{4, connect3 + "1E 003C 0000 000174 0000", malformed, "QoS must be"},
	{4, connect3 + "42 003C 0000 0001FF", malformed, "needs a user name"},
	{4, connect3 + "00 003C 0000", reason.ClientIDInvalid, "clean session"},
	{4, connect3 + "02 003C", malformed, "ends in the middle"},
	{4, connect3 + "06 003C 0000 000174", malformed, "ends in the middle"},
	{4, connect3 + "82 003C 0000", malformed, "ends in the middle"},
	{4, connect3 + "C2 003C 0000 000175", malformed, "ends in the middle"},
	{4, connect3 + "00 003C 0000 000175", malformed, "after its last field"},
	{4, connect3 + "02 003C 000100", malformed, "UTF-8"},
	{4, connect3 + "02 003C 0003EDA080", malformed, "UTF-8"},
	{4, connect3 + "82 003C 0000 0002C080", malformed, "UTF-8"},
	{5, connect5 + "02 003C 03 210000 0000", protocolError, "0x21 must not be 0"},
	{5, connect5 + "02 003C 05 2700000000 0000", protocolError, "0x27 must not be 0"},
	{5, connect5 + "02 003C 02 1702 0000", protocolError, "0x17 must be 0 or 1"},
	{5, connect5 + "02 003C 02 1902 0000", protocolError, "0x19 must be 0 or 1"},
	{5, connect5 + "02 003C 06 210001 210001 0000", protocolError, "0x21 must not be repeated"},
	{5, connect5 + "02 003C 03 160000 0000", protocolError, "Authentication Method"},
	{5, connect5 + "02 003C 03 230001 0000", malformed, "0x23 is unknown or does not belong"},
	{5, connect5 + "06 003C 00 0000 03 230001 000174 0000", malformed, "0x23 is unknown or does not belong"},

	{4, "30 0003 2B00FF", 0, ""}, // package topic validates the topic, not the codec
	{5, "3B 0000 0001 03 230001 FF", 0, ""},
	{5, "30 000174 0A 2600000000 2600000000", 0, ""},
	{4, "30 00", malformed, "ends in the middle"},
	{4, "30 000274", malformed, "ends in the middle"},
	{4, "32 000174 00", malformed, "ends in the middle"},
	{4, "32 000174 0000", protocolError, "identifier must not be 0"},
	{4, "30 0000", protocolError, "needs a topic"},
	{5, "30 0000 00", protocolError, "needs a topic"},
	{5, "30 0000 02 0101", protocolError, "needs a topic"},
	{5, "30 000174", malformed, "ends in the middle"},
	{5, "30 000174 80", malformed, "ends in the middle"},
	{5, "30 000174 8000", malformed, "as short as possible"},
	{5, "30 000174 FFFFFF7F 0101", malformed, "ends in the middle"},
	{5, "30 000174 03 02000000 01", malformed, "ends in the middle"},
	{5, "30 000174 04 26000161 000162", malformed, "ends in the middle"},
	{5, "30 000174 03 230000", reason.TopicAliasInvalid, "must not be 0"},
	{5, "30 000174 06 230001 230001", protocolError, "0x23 must not be repeated"},
	{5, "30 000174 06 090000 090000", protocolError, "0x09 must not be repeated"},
	{5, "30 000174 02 0B01", protocolError, "Subscription Identifier"},
	{5, "30 000174 04 0B01 0B02", protocolError, "Subscription Identifier"},
	{5, "30 000174 02 0102", protocolError, "0x01 must be 0 or 1"},
	{5, "30 000174 04 030001FF", malformed, "UTF-8"},
	{5, "30 000174 04 08000100", malformed, "UTF-8"},
	{5, "30 000174 06 260001FF0000", malformed, "UTF-8"},
	{5, "30 000174 06 2600000001FF", malformed, "UTF-8"},
	{5, "30 000174 02 0000", malformed, "0x00 is unknown"},
	{5, "30 000174 02 4101", malformed, "0x41 is unknown"},
	{5, "30 000174 03 810001", malformed, "0x81 is unknown"},

	{5, "40 0001 10", 0, ""},
	{5, "62 0001 92 04 1F000178", 0, ""},
	{4, "40 00", malformed, "ends in the middle"},
	{4, "40 0000", protocolError, "identifier must not be 0"},
	{4, "40 0001 00", malformed, "after its last field"},
	{5, "40 0001 00 00 00", malformed, "after its last field"},
	{5, "50 0001 01", protocolError, "PUBREC cannot carry reason code 0x01"},
	{5, "70 0001 80", protocolError, "PUBCOMP cannot carry reason code 0x80"},
	{5, "40 0001 00 02 0101", malformed, "does not belong"},

	{4, "82 0001 0000 00 0001FF 02", 0, ""},
	{5, "82 0001 07 0B01 2600000000 000174 2E", 0, ""},
	{4, "82 0000 000174 00", protocolError, "identifier must not be 0"},
	{4, "82 0001", protocolError, "at least one filter"},
	{5, "82 0001 00", protocolError, "at least one filter"},
	{4, "82 0001 000174", malformed, "ends in the middle"},
	{4, "82 0001 000174 00 00", malformed, "ends in the middle"},
	{4, "82 0001 000174 04", malformed, "reserved bits"},
	{4, "82 0001 000174 03", protocolError, "must be 0, 1 or 2"},
	{5, "82 0001 00 000174 40", malformed, "reserved bits"},
	{5, "82 0001 00 000174 30", protocolError, "must be 0, 1 or 2"},
	{5, "82 0001 00 000A 2473686172652F672F74 05", protocolError, "No Local"},
	{5, "82 0001 02 0B00 000174 00", protocolError, "0x0B must not be 0"},
	{5, "82 0001 03 0B8100 000174 00", malformed, "as short as possible"},
	{5, "82 0001 04 0B01 0B02 000174 00", protocolError, "0x0B must not be repeated"},

	{5, "A2 0001 00 000174 0000", 0, ""},
	{4, "A2 0000 000174", protocolError, "identifier must not be 0"},
	{4, "A2 0001", protocolError, "at least one filter"},
	{4, "A2 0001 000274", malformed, "ends in the middle"},
	{5, "A2 0001 02 0B01 000174", malformed, "does not belong"},

	{5, "E0", 0, ""},
	{5, "E0 04", 0, ""},
	{5, "E0 00 05 1100000001", 0, ""},
	{4, "E0 00", malformed, "after its last field"},
	{5, "E0 01", protocolError, "DISCONNECT cannot carry reason code 0x01"},
	{5, "E0 00 00 00", malformed, "after its last field"},
	{5, "E0 00 0A 1100000001 1100000001", protocolError, "0x11 must not be repeated"},

	{5, "20 01 00 05 2401 210001", 0, ""},
	{4, "20 02 00", malformed, "reserved flags"},
	{4, "20 00 06", protocolError, "no such return code"},
	{5, "20 00 01 00", protocolError, "CONNACK cannot carry"},
	{5, "90 0001 00 01 87", 0, ""},
	{4, "90 0001", protocolError, "at least one reason code"},
	{4, "90 0001 87", protocolError, "no such return code"},
	{5, "90 0001 00 03", protocolError, "SUBACK cannot carry"},
}

func expectError(t *testing.T, input string, err error, code reason.Code, errorText string) {
	t.Helper()
	if reason.Of(err) != code || !strings.Contains(reason.Text(err), errorText) {
		t.Errorf("%s: got %v, expected %q: %v", input, err, errorText, code)
	}
}

func TestDecodeSamples(t *testing.T) {
	for _, s := range samples {
		f := parseFrame(t, packetFromHex(s.packet))
		if f.Type == packet.TypeConnect {
			c, _ := packet.DecodeConnect(bytes.Clone(f.Body))
			expectEqual(t, c.Version, s.version)
		}
		expectError(t, s.packet, decodeFrame(s.version, f), s.code, s.errorText)
	}
}

func TestNext(t *testing.T) {
	for _, c := range []struct {
		input       string
		limit, size int
		code        reason.Code
		errorText   string
	}{
		{input: ""},
		{input: "30"},
		{input: "30 FFFFFF"},
		{input: "C0 00 30", size: 2},
		{input: "30 7F", size: 129},
		{input: "30 8001", size: 131, limit: 131},
		{input: "30 808001", size: 4 + 1<<14},
		{input: "30 FFFFFF7F", size: 4 + 1<<28},
		{input: "30 8001", limit: 130, code: reason.PacketTooLarge, errorText: "Maximum Packet Size"},
		{input: "30 8000", code: malformed, errorText: "as short as possible"},
		{input: "30 FFFF8000", code: malformed, errorText: "as short as possible"},
		{input: "30 FFFFFFFF", code: malformed, errorText: "at most 4 bytes"},
		{input: "00", code: malformed, errorText: "type 0"},
		{input: "36", code: malformed, errorText: "QoS must be"},
		{input: "38", code: malformed, errorText: "DUP"},
		{input: "60", code: malformed, errorText: "reserved flags"},
		{input: "C0 01", code: malformed, errorText: "no body"},
		{input: "D0 01", code: malformed, errorText: "no body"},
	} {
		_, size, err := packet.Next(decodeHex(c.input), c.limit)
		expectError(t, c.input, err, c.code, c.errorText)
		if size != c.size {
			t.Errorf("%s: size %d, expected %d", c.input, size, c.size)
		}
	}
}

func TestValidFirstBytes(t *testing.T) {
	var accepted []byte
	for b := range 256 {
		if _, _, err := packet.Next([]byte{byte(b)}, 0); !errors.Is(err, malformed) {
			accepted = append(accepted, byte(b))
		}
	}
	expectEqual(t, accepted, decodeHex("10 20 30 31 32 33 34 35 3A 3B 3C 3D 40 50 62 70 82 90 A2 B0 C0 D0 E0 F0"))
}

func TestForwardedPropertiesAreCompactedInPlace(t *testing.T) {
	var p shim.Publication
	encoded := packetFromHex("32 000174 0007 15 26000161000162 230009 0101 020000003C 09000100 7879")
	alias, err := packet.DecodePublish(packet.V5, parseFrame(t, encoded), &p)
	requireNoError(t, err)
	expectEqual(t, alias, 9)
	// Appending to one field must not overwrite the next.
	_, _ = append(p.Topic, 0xFF), append(p.Properties, make([]byte, 9)...)
	expectEqual(t, p, shim.Publication{
		Topic: []byte("t"), Payload: []byte("xy"), Properties: decodeHex("26000161000162 0101 09000100"), Expiry: time.Minute, ID: 7, QoS: 1,
	})
}

func TestWillProperties(t *testing.T) {
	encoded := packetFromHex(connect5 + "2E 003C 00 0000 18 180000003C 0101 0200000E10 03000161 08000172 09000100 000174 000178")
	c, err := packet.DecodeConnect(parseFrame(t, encoded).Body)
	requireNoError(t, err)
	expectEqual(t, c.Info.WillDelay, time.Minute)
	expectEqual(t, c.Info.Will, &shim.Publication{
		Topic: []byte("t"), Payload: []byte("x"), Properties: decodeHex("0101 03000161 08000172 09000100"),
		Expiry: time.Hour, QoS: 1, Retain: true,
	})
}

func TestEveryByteOfAStringIsChecked(t *testing.T) {
	for size := range 20 {
		for i := range size {
			for b := range 256 {
				id := bytes.Repeat([]byte{1}, size)
				id[i] = byte(b)
				_, err := packet.DecodeConnect(append(decodeHex(fmt.Sprintf("0004 4D515454 04 02 003C %04X", size)), id...))
				if (err == nil) != props.Legal(string(id)) {
					t.Fatalf("%q: %v", id, err)
				}
			}
		}
	}
}

func TestMemoryUseIsProportionalToPacketSize(t *testing.T) {
	const count = 20_000
	userProperties := hex.EncodeToString(binary.AppendUvarint(nil, 5*count)) + strings.Repeat("2600000000", count)
	for _, s := range []string{
		"82 0001" + userProperties + strings.Repeat("000000", count),
		"A2 0001 00" + strings.Repeat("0000", count),
		"30 000174" + userProperties,
		connect5 + "02 003C" + userProperties + "0000",
	} {
		f := parseFrame(t, packetFromHex(s))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := decodeFrame(packet.V5, f)
		runtime.ReadMemStats(&after)
		requireNoError(t, err)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 32*uint64(len(f.Body)) {
			t.Errorf("decoding a %v of %d bytes allocated %d bytes", f.Type, len(f.Body), allocated)
		}
	}
}
