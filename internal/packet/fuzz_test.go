package packet_test

import (
	"bytes"
	"reflect"
	"regexp"
	"testing"

	paho5 "github.com/eclipse/paho.golang/packets"
	paho3 "github.com/eclipse/paho.mqtt.golang/packets"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// FuzzNext checks that the result does not depend on how the bytes are split into reads.
func FuzzNext(f *testing.F) {
	for _, s := range samples {
		f.Add(packetFromHex(s.packet), uint16(20))
	}
	f.Fuzz(func(t *testing.T, data []byte, limit uint16) {
		whole, size, err := packet.Next(data, int(limit))
		if limit > 0 && size > int(limit) || size <= len(data) && !bytes.HasSuffix(data[:size], whole.Body) {
			t.Fatalf("size %d, body %x", size, whole.Body)
		}
		for n := range len(data) {
			_, prefixSize, prefixErr := packet.Next(data[:n], int(limit))
			headerIncomplete := prefixSize == 0 && prefixErr == nil && n < 5
			if !headerIncomplete && (prefixSize != size || reason.Text(prefixErr) != reason.Text(err)) {
				t.Fatalf("the first %d bytes returned %d, %v; all bytes returned %d, %v", n, prefixSize, prefixErr, size, err)
			}
		}
	})
}

// pahoTopicErrors matches Paho's errors for topics and filters, which this codec does not validate.
var pahoTopicErrors = regexp.MustCompile(`UTF-8|U\+0000|null|empty topic filter`)

// FuzzDecode runs every decoder. Each error must have a reason code and a text that
// can be sent to a client, and Paho must accept each packet that the decoder accepts.
func FuzzDecode(f *testing.F) {
	for _, s := range samples {
		b := decodeHex(s.packet)
		f.Add(s.version == packet.V5, b[0], b[1:])
	}
	f.Fuzz(func(t *testing.T, isV5 bool, first byte, body []byte) {
		whole := buildPacket(first, body)
		frame, _, err := packet.Next(bytes.Clone(whole), 0)
		if err != nil {
			return
		}
		e := v3
		if isV5 {
			e = v5
		}
		switch frame.Type {
		case packet.TypeConnect:
			c, _ := packet.DecodeConnect(bytes.Clone(body))
			e.Version = c.Version
		case packet.TypePublish:
			expectPublishRoundTrip(t, e, packet.Frame{Type: frame.Type, Flags: frame.Flags, Body: bytes.Clone(body)})
		case packet.TypeUnsuback, packet.TypeAuth:
			return // these have no decoder
		}
		packet.RequestProperties(body)

		err = decodeFrame(e.Version, frame)
		switch {
		case err != nil:
			if code := reason.Of(err); code == reason.Unspecified || !code.Failed() || !props.Portable(reason.Text(err)) {
				t.Fatalf("the error cannot be sent to a client: %v", err)
			}
			return
		case e.Version != packet.V5:
			_, err = paho3.ReadPacket(bytes.NewReader(whole))
		case len(body) > 0: // Paho cannot read MQTT 5's shortest DISCONNECT
			_, err = paho5.ReadPacket(bytes.NewReader(whole))
		}
		if err != nil && !pahoTopicErrors.MatchString(err.Error()) {
			t.Fatalf("Paho rejects the packet: %v", err)
		}
	})
}

// expectPublishRoundTrip checks that a valid PUBLISH is unchanged by encoding and decoding it again.
func expectPublishRoundTrip(t *testing.T, e packet.Encoder, f packet.Frame) {
	var p, decodedAgain shim.Publication
	if _, err := packet.DecodeDelivery(e.Version, f, &p); err != nil || len(p.Topic) == 0 {
		return
	}
	_, err := p.Properties.Decode()
	requireNoError(t, err)
	header, _ := e.PublishHeader(nil, &shim.Delivery{
		Topic: string(p.Topic), Payload: p.Payload, Properties: p.Properties, Expiry: p.Expiry, ID: p.ID, QoS: p.QoS, Retain: p.Retain,
	})
	f, _, err = packet.Next(append(header, p.Payload...), 0)
	requireNoError(t, err)
	_, err = packet.DecodePublish(e.Version, f, &decodedAgain)
	requireNoError(t, err)
	if !reflect.DeepEqual(decodedAgain, p) {
		t.Fatalf("%+v became %+v", p, decodedAgain)
	}
}
