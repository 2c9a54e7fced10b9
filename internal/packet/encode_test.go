package packet_test

import (
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

func TestEncoder(t *testing.T) {
	denied := reason.New(reason.NotAuthorized, "no")
	const reasonProperty = "05 1F00026E6F"
	noProblemInfo := packet.Encoder{Version: packet.V5, NoProblemInfo: true}
	newLimitedEncoder := func(size int) packet.Encoder { return packet.Encoder{Version: packet.V5, MaxSize: size} }
	encodePuback := func(e packet.Encoder, err error) []byte {
		return e.Ack(nil, shim.Ack{Packet: reason.Puback, ID: 1, Err: err})
	}
	encodeHeader := func(d shim.Delivery) []byte {
		out, _ := v5.PublishHeader(nil, &d)
		return out
	}
	oversizedString := strings.Repeat("x", 65536)
	sessionPresent := shim.Terms{SessionPresent: true}
	grants := []shim.Grant{{QoS: 1}, {Err: denied}}
	for name, c := range map[string]struct {
		got      []byte
		expected string
	}{
		"PINGRESP":                          {v3.Pingresp(nil), "D0"},
		"a reason that just fits":           {encodePuback(newLimitedEncoder(11), denied), "40 0001 87" + reasonProperty},
		"a reason one byte too long":        {encodePuback(newLimitedEncoder(10), denied), "40 0001 87 00"},
		"a reason with a control character": {encodePuback(v5, reason.New(reason.NotAuthorized, "a\nb")), "40 0001 87 00"},
		"a reason above 65535 bytes":        {encodePuback(v5, reason.New(reason.NotAuthorized, oversizedString)), "40 0001 87 00"},
		"success with a code":               {encodePuback(v5, reason.NoMatchingSubscribers), "40 0001 10 00"},
		"a code invalid in PUBACK":          {encodePuback(noProblemInfo, reason.PacketTooLarge), "40 0001 80 00"},
		"no problem info in PUBACK":         {encodePuback(noProblemInfo, denied), "40 0001 87 00"},
		"no problem info in SUBACK":         {noProblemInfo.Suback(nil, 1, grants), "90 0001 00 01 87"},
		"no problem info in CONNACK":        {noProblemInfo.Connack(nil, packet.Connack{Err: denied}), "20 00 87" + reasonProperty},
		"no problem info in DISCONNECT":     {noProblemInfo.Disconnect(nil, denied), "E0 87" + reasonProperty},
		"DISCONNECT reason too large":       {newLimitedEncoder(8).Disconnect(nil, denied), "E0 87 00"},
		"SUBACK reason too large":           {newLimitedEncoder(11).Suback(nil, 1, grants), "90 0001 00 01 87"},
		"SUBACK too large":                  {newLimitedEncoder(6).Suback(nil, 1, grants), ""},
		"3.1.1 cannot refuse a publish":     {encodePuback(v3, denied), ""},
		"3.1.1 completes an unknown id":     {v3.Ack(nil, shim.Ack{Packet: reason.Pubcomp, ID: 1, Err: reason.PacketIDNotFound}), "70 0001"},
		"3.1.1 has no DISCONNECT":           {v3.Disconnect(nil, denied), ""},
		"3.1.1 closes on a bad CONNECT":     {v3.Connack(nil, packet.Connack{Err: reason.MalformedPacket}), ""},
		"an error clears Session Present":   {v3.Connack(nil, packet.Connack{Err: denied, Terms: sessionPresent}), "20 00 05"},
		"QoS 0 has no DUP or id":            {encodeHeader(shim.Delivery{Topic: "t", Dup: true, ID: 1}), "30 000174 00"},
		"a short expiry rounds up":          {encodeHeader(shim.Delivery{Topic: "t", Expiry: time.Millisecond}), "30 000174 05 0200000001"},
		"a long expiry saturates":           {encodeHeader(shim.Delivery{Topic: "t", Expiry: math.MaxInt64}), "30 000174 05 02FFFFFFFF"},
		"a topic above 65535 bytes":         {encodeHeader(shim.Delivery{Topic: oversizedString}), ""},
		"a payload too long for MQTT":       {encodeHeader(shim.Delivery{Topic: "t", Payload: make([]byte, 1<<28-4)}), ""},
	} {
		t.Run(name, func(t *testing.T) {
			var expected []byte
			if c.expected != "" {
				expected = packetFromHex(c.expected)
			}
			expectEqual(t, c.got, expected)
		})
	}
	if got := string(encodePuback(v5, errors.New("secret"))); got[4] != 0x80 || strings.Contains(got, "secret") {
		t.Errorf("an internal error was encoded as %q, expected code 0x80 without its text", got)
	}
}
