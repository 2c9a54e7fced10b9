package packet_test

import (
	"bytes"
	"io"
	"strings"
	"time"

	paho5 "github.com/eclipse/paho.golang/packets"
	paho3 "github.com/eclipse/paho.mqtt.golang/packets"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var (
	texts = rapid.OneOf(
		rapid.StringMatching(`[a-z/é😀 ]{1,12}`),
		rapid.Map(rapid.IntRange(100, 300), func(n int) string { return strings.Repeat("x", n) }),
	)
	optionalTexts = rapid.OneOf(rapid.Just(""), texts)
	binaryValues  = rapid.SliceOfN(rapid.Byte(), 1, 20)
	// payloads make the Remaining Length cross the boundaries between its encoded sizes.
	payloads = rapid.OneOf(rapid.SliceOfN(rapid.Byte(), 0, 20), rapid.Map(
		rapid.OneOf(rapid.IntRange(90, 130), rapid.IntRange(16_300, 16_390)),
		func(n int) []byte { return bytes.Repeat([]byte{0xFF}, n) },
	))
	nonZeroUint16s    = rapid.Uint16Min(1)
	qosLevels         = rapid.ByteMax(2)
	subscriptionIDs   = rapid.IntRange(1, 1<<28-1)
	userPropertyLists = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) paho5.User {
		return paho5.User{Key: draw(t, optionalTexts), Value: draw(t, optionalTexts)}
	}), 0, 3)
)

func draw[T any](t *rapid.T, g *rapid.Generator[T]) T          { return g.Draw(t, "") }
func drawOptional[T any](t *rapid.T, g *rapid.Generator[T]) *T { return draw(t, rapid.Ptr(g, true)) }
func drawBool(t *rapid.T) bool                                 { return draw(t, rapid.Bool()) }

func valueOrZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

func toDuration(seconds *uint32) time.Duration {
	return time.Duration(valueOrZero(seconds)) * time.Second
}

func reasonCodes(p reason.Packet) *rapid.Generator[reason.Code] {
	var all []reason.Code
	for c := range 256 {
		if reason.Code(c).In(p) {
			all = append(all, reason.Code(c))
		}
	}
	return rapid.SampledFrom(all)
}

// codeToError returns the error that a decoder reports for code.
func codeToError(code reason.Code) error {
	if code.Failed() {
		return code
	}
	return nil
}

// drawError returns an error to encode in packet p, with its expected code and Reason String.
func drawError(t *rapid.T, p reason.Packet) (code reason.Code, text string, err error) {
	code = draw(t, reasonCodes(p))
	if !code.Failed() {
		return 0, "", nil
	}
	text = draw(t, texts)
	return code, text, reason.New(code, text)
}

func convertUserProperties(list []paho5.User) (converted []props.UserProperty) {
	for _, u := range list {
		converted = append(converted, props.UserProperty(u))
	}
	return converted
}

// drawMessageProperties returns the same forwarded properties in Paho's type and as a props.Block.
func drawMessageProperties(t *rapid.T) (*paho5.Properties, props.Block) {
	p := &paho5.Properties{
		PayloadFormat: drawOptional(t, rapid.Just[byte](1)), ContentType: draw(t, optionalTexts), ResponseTopic: draw(t, optionalTexts),
		CorrelationData: valueOrZero(drawOptional(t, binaryValues)), User: draw(t, userPropertyLists),
	}
	block, err := props.Properties{
		UTF8Payload: p.PayloadFormat != nil, ContentType: p.ContentType, ResponseTopic: p.ResponseTopic,
		CorrelationData: p.CorrelationData, User: convertUserProperties(p.User),
	}.Block()
	requireNoError(t, err)
	return p, block
}

// fataler is the part of testing.TB that rapid.T also has.
type fataler interface {
	Helper()
	Fatalf(string, ...any)
}

func requireNoError(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func expectEqual[T any](t fataler, got, expected T) {
	t.Helper()
	diff := cmp.Diff(expected, got, cmpopts.EquateEmpty(), compareBytesAtOnce, cmpopts.IgnoreFields(paho3.FixedHeader{}, "RemainingLength"))
	if diff != "" {
		t.Fatalf("-expected +got:\n%s", diff)
	}
}

// parseFrame returns the frame of encoded, which must be exactly one packet.
func parseFrame(t fataler, encoded []byte) packet.Frame {
	t.Helper()
	f, size, err := packet.Next(encoded, len(encoded))
	requireNoError(t, err)
	expectEqual(t, size, len(encoded))
	return f
}

func encodePaho5(t fataler, p io.WriterTo) packet.Frame {
	var encoded bytes.Buffer
	_, err := p.WriteTo(&encoded)
	requireNoError(t, err)
	return parseFrame(t, encoded.Bytes())
}

func encodePaho3(t fataler, p paho3.ControlPacket) packet.Frame {
	var encoded bytes.Buffer
	requireNoError(t, p.Write(&encoded))
	return parseFrame(t, encoded.Bytes())
}

func decodePaho5(t fataler, encoded []byte) paho5.Packet {
	t.Helper()
	parseFrame(t, encoded)
	p, err := paho5.ReadPacket(bytes.NewReader(encoded))
	requireNoError(t, err)
	return p.Content
}

func decodePaho3(t fataler, encoded []byte) paho3.ControlPacket {
	t.Helper()
	parseFrame(t, encoded)
	p, err := paho3.ReadPacket(bytes.NewReader(encoded))
	requireNoError(t, err)
	return p
}

func newPaho3Header(t packet.Type) paho3.FixedHeader {
	h := paho3.FixedHeader{MessageType: byte(t)}
	if t == packet.TypePubrel || t == packet.TypeSubscribe || t == packet.TypeUnsubscribe {
		h.Qos = 1
	}
	return h
}

var (
	v3 = packet.Encoder{Version: packet.V311}
	v5 = packet.Encoder{Version: packet.V5}
)

// compareBytesAtOnce keeps cmp from comparing payloads byte by byte, which is slow.
var compareBytesAtOnce = cmp.FilterValues(func(a, b []byte) bool { return len(a)+len(b) > 0 }, cmp.Comparer(bytes.Equal))
