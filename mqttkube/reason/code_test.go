package reason_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	paho "github.com/eclipse/paho.golang/packets"
	mochi "github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// specifiedCodes lists the codes of each packet type, from that type's section of MQTT 5.0.
var specifiedCodes = map[reason.Packet][]byte{
	reason.Connack: {
		0x00, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86, 0x87, 0x88, 0x89, 0x8A, 0x8C, 0x90, 0x95, 0x97, 0x99, 0x9A, 0x9B, 0x9C, 0x9D, 0x9F,
	},
	reason.Puback:  {0x00, 0x10, 0x80, 0x83, 0x87, 0x90, 0x91, 0x97, 0x99},
	reason.Pubrec:  {0x00, 0x10, 0x80, 0x83, 0x87, 0x90, 0x91, 0x97, 0x99},
	reason.Pubrel:  {0x00, 0x92},
	reason.Pubcomp: {0x00, 0x92},
	reason.Suback:  {0x00, 0x01, 0x02, 0x80, 0x83, 0x87, 0x8F, 0x91, 0x97, 0x9E, 0xA1, 0xA2},

	reason.Unsuback: {0x00, 0x11, 0x80, 0x83, 0x87, 0x8F, 0x91},
	// Section 2.4 allows 0x8C in DISCONNECT, although section 3.14.2.1 omits it.
	reason.Disconnect: {
		0x00, 0x04, 0x80, 0x81, 0x82, 0x83, 0x87, 0x89, 0x8B, 0x8C, 0x8D, 0x8E, 0x8F, 0x90, 0x93,
		0x94, 0x95, 0x96, 0x97, 0x98, 0x99, 0x9A, 0x9B, 0x9C, 0x9D, 0x9E, 0x9F, 0xA0, 0xA1, 0xA2,
	},
	reason.Auth: {0x00, 0x18, 0x19},
}

func TestPacketTypesAllowSpecifiedCodes(t *testing.T) {
	for packet, allowed := range specifiedCodes {
		for value := range 256 {
			code := reason.Code(value)
			isAllowed := bytes.IndexByte(allowed, byte(value)) >= 0
			if code.In(packet) != isAllowed {
				t.Errorf("%v in packet %d: expected %v", code, packet, isAllowed)
			}
			// AUTH has no failure code.
			sent := code.For(packet)
			if isAllowed && sent != code || sent.Failed() != (value >= 0x80) || !sent.In(packet) && packet != reason.Auth {
				t.Errorf("%v.For(%d) = %v", code, packet, sent)
			}
		}
	}
}

func TestAllowedCodesMatchPaho(t *testing.T) {
	for value := range 256 {
		b := byte(value)
		for packetType, description := range map[byte]string{
			paho.CONNACK:    (&paho.Connack{ReasonCode: b}).Reason(),
			paho.PUBACK:     (&paho.Puback{ReasonCode: b}).Reason(),
			paho.PUBREC:     (&paho.Pubrec{ReasonCode: b}).Reason(),
			paho.PUBCOMP:    (&paho.Pubcomp{ReasonCode: b}).Reason(),
			paho.SUBACK:     (&paho.Suback{Reasons: []byte{b}}).Reason(0),
			paho.UNSUBACK:   (&paho.Unsuback{Reasons: []byte{b}}).Reason(0),
			paho.DISCONNECT: (&paho.Disconnect{ReasonCode: b}).Reason(),
		} {
			packet := reason.Packet(packetType)
			known := description != "" && description != "Invalid Reason index" ||
				packet == reason.Disconnect && b == 0x8C ||
				packet == reason.Connack && b == paho.ConnackPayloadFormatInvalid // a constant without a description
			if reason.Code(b).In(packet) != known {
				t.Errorf("%v in packet %d: Paho's description is %q", reason.Code(b), packet, description)
			}
		}
	}
}

func TestCodeNamesMatchMochi(t *testing.T) {
	toMochiSpelling := strings.NewReplacer("user name", "username", "taken over", "takeover")
	for _, mochiCode := range []mochi.Code{
		mochi.CodeSuccess, mochi.CodeGrantedQos1, mochi.CodeGrantedQos2, mochi.CodeDisconnectWillMessage, mochi.CodeNoMatchingSubscribers,
		mochi.CodeNoSubscriptionExisted, mochi.CodeContinueAuthentication, mochi.CodeReAuthenticate, mochi.ErrUnspecifiedError,
		mochi.ErrMalformedPacket, mochi.ErrImplementationSpecificError, mochi.ErrUnsupportedProtocolVersion,
		mochi.ErrClientIdentifierNotValid,
		mochi.ErrBadUsernameOrPassword, mochi.ErrNotAuthorized, mochi.ErrServerUnavailable, mochi.ErrServerBusy, mochi.ErrBanned,
		mochi.ErrServerShuttingDown, mochi.ErrBadAuthenticationMethod, mochi.ErrKeepAliveTimeout, mochi.ErrSessionTakenOver,
		mochi.ErrTopicFilterInvalid, mochi.ErrTopicNameInvalid, mochi.ErrPacketIdentifierInUse, mochi.ErrPacketIdentifierNotFound,
		mochi.ErrReceiveMaximum, mochi.ErrTopicAliasInvalid, mochi.ErrPacketTooLarge, mochi.ErrMessageRateTooHigh, mochi.ErrQuotaExceeded,
		mochi.ErrAdministrativeAction, mochi.ErrPayloadFormatInvalid, mochi.ErrRetainNotSupported, mochi.ErrQosNotSupported,
		mochi.ErrUseAnotherServer, mochi.ErrServerMoved, mochi.ErrSharedSubscriptionsNotSupported, mochi.ErrConnectionRateExceeded,
		mochi.ErrMaxConnectTime, mochi.ErrSubscriptionIdentifiersNotSupported, mochi.ErrWildcardSubscriptionsNotSupported,
	} {
		name, _, _ := strings.Cut(reason.Code(mochiCode.Code).Error(), " (")
		if !strings.EqualFold(toMochiSpelling.Replace(name), mochiCode.Reason) {
			t.Errorf("0x%02X is %q, but %q in mochi", mochiCode.Code, name, mochiCode.Reason)
		}
	}
}

func TestShuttingDownBecomesUnavailableInConnack(t *testing.T) {
	if got := reason.ServerShuttingDown.For(reason.Connack); got != reason.ServerUnavailable {
		t.Errorf("got %v, expected %v", got, reason.ServerUnavailable)
	}
}

func TestV311(t *testing.T) {
	const closed = -1
	for _, c := range []struct {
		code     reason.Code
		packet   reason.Packet
		expected int
	}{
		{reason.Success, reason.Connack, 0},
		{reason.UnsupportedProtocolVersion, reason.Connack, 1},
		{reason.ClientIDInvalid, reason.Connack, 2},
		{reason.ServerShuttingDown, reason.Connack, 3},
		{reason.QuotaExceeded, reason.Connack, 3},
		{reason.BadCredentials, reason.Connack, 4},
		{reason.NotAuthorized, reason.Connack, 5},
		{reason.TopicNameInvalid, reason.Connack, 5},
		{reason.MalformedPacket, reason.Connack, closed},
		{reason.GrantedQoS2, reason.Suback, 2},
		{reason.NotAuthorized, reason.Suback, 0x80},
		{reason.WildcardsNotSupported, reason.Suback, 0x80},
		{reason.NoMatchingSubscribers, reason.Puback, 0},
		{reason.Unspecified, reason.Puback, closed},
		{reason.NotAuthorized, reason.Pubrec, closed},
		{reason.PacketIDNotFound, reason.Pubcomp, 0},
		{reason.TopicFilterInvalid, reason.Unsuback, 0},
		{reason.Success, reason.Disconnect, closed},
		{reason.SessionTakenOver, reason.Disconnect, closed},
	} {
		if value, ok := c.code.V311(c.packet); ok != (c.expected != closed) || ok && int(value) != c.expected {
			t.Errorf("%v in packet %d: got %d, %v; expected %d", c.code, c.packet, value, ok, c.expected)
		}
	}
}

func TestEveryCodeHasAName(t *testing.T) {
	for value := range 256 {
		text := reason.Code(value).Error()
		if name, ok := strings.CutSuffix(text, fmt.Sprintf(" (0x%02X)", value)); !ok || name == "" {
			t.Errorf("Code(%d).Error() = %q, expected a name and the value", value, text)
		}
	}
}

func TestFormat(t *testing.T) {
	for value := range 256 {
		code := reason.Code(value)
		for _, format := range []string{"%02X", "%x", "%#x", "%#04X", "% x", "%d", "%+d", "%-5d", "%.4d", "%08b", "%o", "%O", "%c", "%U", "%#v"} {
			if got, expected := fmt.Sprintf(format, code), fmt.Sprintf(format, byte(value)); got != expected {
				t.Errorf("%s of code %d: got %q, expected %q", format, value, got, expected)
			}
		}
		for _, format := range []string{"%v", "%+v", "%s", "%q", "%#q", "%-60v", "%.7s"} {
			if got, expected := fmt.Sprintf(format, code), fmt.Sprintf(format, code.Error()); got != expected {
				t.Errorf("%s of code %d: got %q, expected %q", format, value, got, expected)
			}
		}
		if err := fmt.Errorf("%w", code); err.Error() != code.Error() || reason.Of(err) != code {
			t.Errorf("%%w of code %d: got %q, expected %q", value, err, code.Error())
		}
	}
}

func TestCodesYieldsEachSpecifiedCodeInOrder(t *testing.T) {
	var expected, got []byte
	for _, codes := range specifiedCodes {
		expected = append(expected, codes...)
	}
	slices.Sort(expected)
	expected = slices.Compact(expected)
	seenNames := map[string]bool{"": true, reason.Code(0xFF).Name(): true}
	for code := range reason.Codes() {
		got = append(got, byte(code))
		if seenNames[code.Name()] {
			t.Errorf("the name %q of code %02X is empty or not unique", code.Name(), code)
		}
		seenNames[code.Name()] = true
	}
	if !bytes.Equal(got, expected) {
		t.Errorf("Codes yields % X, expected % X", got, expected)
	}
	for code := range reason.Codes() {
		if code != reason.Success {
			t.Errorf("the first code is %v, expected success", code)
		}
		break // the runtime panics if the iterator continues
	}
}
