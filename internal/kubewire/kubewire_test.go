package kubewire_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	pb "github.com/kubemq-io/protobuf/go"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func requireEqual[T any](t rapid.TB, expected, got T) {
	t.Helper()
	if diff := cmp.Diff(expected, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("-expected +got:\n%s", diff)
	}
}

// roundTrip encodes and decodes v, as a gRPC call does.
func roundTrip[T any](t rapid.TB, v *T) *T {
	data, err := kubewire.Codec{}.Marshal(v)
	if err != nil {
		t.Fatal(err)
	}
	defer data.Free()
	got := new(T)
	if err := (kubewire.Codec{}).Unmarshal(data, got); err != nil {
		t.Fatal(err)
	}
	return got
}

var legalString = rapid.OneOf(rapid.String(), rapid.StringMatching(`[a&=%?+/ ]{0,8}`)).Filter(props.Legal)

func drawBlock(t *rapid.T) (block props.Block) {
	maybeAppend := func(id byte, value string) {
		if rapid.Bool().Draw(t, "present") {
			block = append(append(block, id, byte(len(value)>>8), byte(len(value))), value...)
		}
	}
	if rapid.Bool().Draw(t, "format") {
		block = append(block, 0x01, rapid.ByteMax(1).Draw(t, "format"))
	}
	maybeAppend(0x03, legalString.Draw(t, "content type"))
	maybeAppend(0x08, rapid.StringMatching(`[a-zé&%$/ ]{1,9}`).Draw(t, "response topic"))
	maybeAppend(0x09, string(rapid.SliceOf(rapid.Byte()).Draw(t, "correlation data")))
	for _, property := range props.FromTags(rapid.MapOfN(legalString, legalString, 0, 4).Draw(t, "user")) {
		block = block.AppendUser(property.Key, property.Value)
	}
	return block
}

func TestMQTTMessageRoundTrip(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		m := backend.Message{
			Channel: "a.b", Payload: rapid.SliceOfN(rapid.Byte(), 0, 2000).Draw(t, "payload"), Properties: drawBlock(t),
			Topic:  strings.NewReplacer("+", "", "#", "").Replace(legalString.Draw(t, "topic")),
			Sender: string(rapid.SliceOf(rapid.Byte()).Draw(t, "sender")),
			QoS:    rapid.ByteMax(2).Draw(t, "qos"), Retain: rapid.Bool().Draw(t, "retain"),
		}
		if rapid.Bool().Draw(t, "expires") {
			m.Expires = time.Unix(0, rapid.Int64Min(1).Draw(t, "expires"))
		}
		event := roundTrip(t, kubewire.ToEvent(&m, "gateway", true))
		requireEqual(t, m, kubewire.FromEvent(event))
		requireEqual(t, m, kubewire.FromQueueMessage(roundTrip(t, kubewire.ToQueueMessage(&m, "gateway"))))
		requireEqual(t, m, kubewire.FromRequest(roundTrip(t, kubewire.ToRequest(topic.Queries, &m, "gateway", time.Second))))
		m.Sequence, m.Time = 7, time.Unix(5, 6)
		requireEqual(t, m, kubewire.FromEventReceive(roundTrip(t, kubewire.ToEventReceive(&m))))
		requireEqual(t, m, kubewire.FromQueueDelivery(roundTrip(t, kubewire.ToQueueDelivery(&m))))

		// A native client receives these fields.
		decoded, _ := m.Properties.Decode()
		tags, _ := props.ToTags(decoded.User)
		requireEqual(t, tags, event.Tags)
		requireEqual(t, m.Payload, event.Body)
		requireEqual(t, len(m.Payload) == 0, event.Metadata != "")
		requireEqual(t, true, utf8.ValidString(event.EventID))
		_, query, _ := strings.Cut(event.EventID, "?")
		fields, err := url.ParseQuery(query)
		requireEqual(t, nil, err)
		requireEqual(t, []string{m.Topic, m.Sender, decoded.ContentType}, []string{fields.Get("t"), fields.Get("s"), fields.Get("c")})
	})
}

func TestNativeMessageRoundTrip(t *testing.T) {
	native := &backend.Native{ID: "id", Metadata: "\xff", Tags: map[string]string{"": "\x00"}}
	m := backend.Message{Channel: "a", Payload: []byte("body"), Sender: "worker", Native: native}
	requireEqual(t, m, kubewire.FromEvent(roundTrip(t, kubewire.ToEvent(&m, "worker", false))))
	requireEqual(t, m, kubewire.FromRequest(roundTrip(t, kubewire.ToRequest(topic.Commands, &m, "worker", time.Second))))
	m.Sequence, m.Time, m.Expires = 7, time.Unix(5, 6), time.Unix(8, 9)
	requireEqual(t, m, kubewire.FromQueueDelivery(roundTrip(t, kubewire.ToQueueDelivery(&m))))
}

func TestSentIDsAreUniqueAndDeliveredIDsAreStable(t *testing.T) {
	m := backend.Message{Channel: "a", Sequence: 1, Time: time.Now()}
	if id := kubewire.ToEvent(&m, "g", true).EventID; id == kubewire.ToEvent(&m, "g", true).EventID {
		t.Errorf("two sends share the id %s", id)
	}
	requireEqual(t, kubewire.ToQueueDelivery(&m).MessageID, kubewire.ToQueueDelivery(&m).MessageID)
}

func TestRequestTimeoutAndResponseRoundTrip(t *testing.T) {
	for timeout, expected := range map[time.Duration]int32{-time.Second: 1, 1500 * time.Microsecond: 2, 1 << 62: 1<<31 - 1} {
		requireEqual(t, expected, kubewire.ToRequest(topic.Commands, &backend.Message{}, "g", timeout).Timeout)
	}
	response := backend.Response{Executed: true, Error: "e", Metadata: "m", Body: []byte("b"), Tags: map[string]string{"k": "v"}, Sender: "s"}
	wire := roundTrip(t, kubewire.ToResponse(response, &pb.Request{RequestID: "id", ReplyChannel: "inbox"}))
	requireEqual(t, "id inbox", wire.RequestID+" "+wire.ReplyChannel)
	requireEqual(t, response, kubewire.FromResponse(wire))
}

func TestVersion1Sample(t *testing.T) {
	data, err := os.ReadFile("testdata/v1.json")
	requireEqual(t, nil, err)
	var events []*pb.EventReceive
	requireEqual(t, nil, json.Unmarshal(data, &events))
	block, _ := props.Properties{
		UTF8Payload: true, ContentType: "text/plain; charset=utf-8", ResponseTopic: "$reply/a/b", CorrelationData: []byte{0, 0xFF},
		User: []props.UserProperty{{Key: "unit", Value: "°C"}},
	}.Block()
	expected := []backend.Message{
		{Channel: "a", Topic: "store/a", QoS: 0, Sequence: 1, Time: time.Unix(0, 36)},
		{
			Channel: "Living_x20_Room", Topic: "store/Living Room", Sender: "é&1", QoS: 2, Retain: true, Payload: []byte("21.5"),
			Properties: block, Expires: time.Unix(1_800_000_000, 0), Sequence: 36, Time: time.Unix(0, 37),
		},
	}
	requireEqual(t, len(expected), len(events))
	for i := range expected {
		requireEqual(t, expected[i], kubewire.FromEventReceive(events[i]))
		requireEqual(t, events[i], kubewire.ToEventReceive(&expected[i]))
	}
}

func TestInvalidEnvelopeIsANativeMessage(t *testing.T) {
	const id = "mqtt/1/u?q=1"
	tooManyTags := map[string]string{}
	for i := range props.MaxCount + 1 {
		tooManyTags[fmt.Sprint(i)] = ""
	}
	for name, native := range map[string]backend.Native{
		"a later version":           {ID: "mqtt/2/u?q=1", Tags: map[string]string{"k": "v"}},
		"no fields":                 {ID: "mqtt/1/u"},
		"an invalid QoS":            {ID: "mqtt/1/u?q=3"},
		"an unknown field":          {ID: id + "&z=1"},
		"a repeated field":          {ID: id + "&c=a&c=b"},
		"fields out of order":       {ID: id + "&s=a&t=b"},
		"an invalid escape":         {ID: id + "&t=%G0"},
		"a wildcard in a topic":     {ID: id + "&t=a/%23"},
		"NUL in a topic":            {ID: id + "&t=%00"},
		"an invalid expiry":         {ID: id + "&x=-1"},
		"an invalid payload format": {ID: id + "&f=2"},
		"an invalid content type":   {ID: id + "&c=%FF"},
		"an invalid response topic": {ID: id + "&p=a/%2B"},
		"a length overflow":         {ID: id + "&d=" + strings.Repeat("%01%01", 1<<15)},
		"other metadata":            {ID: id, Metadata: "mine"},
		"empty marker with a body":  {ID: id, Metadata: "mqtt/1/empty"},
		"an illegal tag":            {ID: id, Tags: map[string]string{"k": "\xff"}},
		"too many tags":             {ID: id, Tags: tooManyTags},
		"an oversized tag":          {ID: id, Tags: map[string]string{"k": strings.Repeat("v", props.MaxBytes)}},
	} {
		t.Run(name, func(t *testing.T) {
			event := &pb.Event{EventID: native.ID, Metadata: native.Metadata, Tags: native.Tags, Channel: "a", ClientID: "c", Body: []byte("b")}
			requireEqual(t, backend.Message{Channel: "a", Sender: "c", Payload: []byte("b"), Native: &native}, kubewire.FromEvent(event))
		})
	}
}

func TestAllocations(t *testing.T) {
	m := backend.Message{Channel: "a.b", Topic: "events/a/b", Sender: "sensor-7", QoS: 1, Payload: []byte("x")}
	var event *pb.Event
	requireEqual(t, 2, testing.AllocsPerRun(100, func() { event = kubewire.ToEvent(&m, "gateway", false) }))
	requireEqual(t, 0, testing.AllocsPerRun(100, func() { m = kubewire.FromEvent(event) }))
}

func FuzzDecode(f *testing.F) {
	f.Add("mqtt/1/u?q=2&r=1&t=a/b&s=%C3%A9&x=5&f=1&c=text&p=r&d=%00", "", "k", "v", []byte("body"))
	f.Add("mqtt/1/u?q=0", "mqtt/1/empty", "", "", []byte{})
	f.Fuzz(func(t *testing.T, id, metadata, key, value string, body []byte) {
		native := backend.Native{ID: id, Metadata: metadata, Tags: map[string]string{key: value}}
		m := kubewire.FromEvent(&pb.Event{EventID: id, Metadata: metadata, Tags: native.Tags, Body: body})
		if m.Native != nil {
			requireEqual(t, backend.Message{Payload: body, Native: &native}, m)
			return
		}
		var scratch props.Block
		canonical, err := m.Properties.Canonical(&scratch)
		requireEqual(t, nil, err)
		requireEqual(t, canonical, m.Properties)
		reencoded := kubewire.ToEvent(&m, "", false)
		requireEqual(t, native.Tags, reencoded.Tags)
		requireEqual(t, m, kubewire.FromEvent(reencoded))
	})
}
