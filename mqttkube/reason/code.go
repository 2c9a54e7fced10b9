// Package reason defines MQTT's reason codes as values and as errors: which packet
// types allow each code, its MQTT 3.1.1 equivalent, and the Reason String that is
// sent to clients. It has no third-party dependencies.
package reason

import (
	"cmp"
	"fmt"
	"iter"
)

// Code is an MQTT 5 reason code. Codes from 0x80 up are failures. A Code is an
// error, so errors.Is(err, reason.NotAuthorized) works on any error of this module.
type Code byte

// The reason codes of MQTT 5.0, section 2.4.
const (
	Success                     Code = 0x00
	GrantedQoS1                 Code = 0x01
	GrantedQoS2                 Code = 0x02
	DisconnectWithWill          Code = 0x04
	NoMatchingSubscribers       Code = 0x10
	NoSubscriptionExisted       Code = 0x11
	ContinueAuthentication      Code = 0x18
	Reauthenticate              Code = 0x19
	Unspecified                 Code = 0x80
	MalformedPacket             Code = 0x81
	ProtocolError               Code = 0x82
	ImplementationSpecific      Code = 0x83
	UnsupportedProtocolVersion  Code = 0x84
	ClientIDInvalid             Code = 0x85
	BadCredentials              Code = 0x86
	NotAuthorized               Code = 0x87
	ServerUnavailable           Code = 0x88
	ServerBusy                  Code = 0x89
	Banned                      Code = 0x8A
	ServerShuttingDown          Code = 0x8B
	BadAuthenticationMethod     Code = 0x8C
	KeepAliveTimeout            Code = 0x8D
	SessionTakenOver            Code = 0x8E
	TopicFilterInvalid          Code = 0x8F
	TopicNameInvalid            Code = 0x90
	PacketIDInUse               Code = 0x91
	PacketIDNotFound            Code = 0x92
	ReceiveMaximumExceeded      Code = 0x93
	TopicAliasInvalid           Code = 0x94
	PacketTooLarge              Code = 0x95
	MessageRateTooHigh          Code = 0x96
	QuotaExceeded               Code = 0x97
	AdministrativeAction        Code = 0x98
	PayloadFormatInvalid        Code = 0x99
	RetainNotSupported          Code = 0x9A
	QoSNotSupported             Code = 0x9B
	UseAnotherServer            Code = 0x9C
	ServerMoved                 Code = 0x9D
	SharedNotSupported          Code = 0x9E
	ConnectionRateExceeded      Code = 0x9F
	MaximumConnectTime          Code = 0xA0
	SubscriptionIDsNotSupported Code = 0xA1
	WildcardsNotSupported       Code = 0xA2
)

// Packet is an MQTT packet type that has a reason code. Its value is the type's number on the wire.
type Packet byte

// The packet types that have a reason code.
const (
	Connack    Packet = 2
	Puback     Packet = 4
	Pubrec     Packet = 5
	Pubrel     Packet = 6
	Pubcomp    Packet = 7
	Suback     Packet = 9
	Unsuback   Packet = 11
	Disconnect Packet = 14
	Auth       Packet = 15
)

// Sets of packet types, as bit masks.
const (
	inConnack     = 1 << Connack
	inPuback      = 1<<Puback | 1<<Pubrec
	inPubrel      = 1<<Pubrel | 1<<Pubcomp
	inSuback      = 1 << Suback
	inUnsuback    = 1 << Unsuback
	inDisconnect  = 1 << Disconnect
	inAuth        = 1 << Auth
	inMostPackets = inConnack | inPuback | inSuback | inUnsuback | inDisconnect
)

// codeTable has the name of each code, and the set of packet types that allow it.
var codeTable = [256]struct {
	name    string
	packets uint16
}{
	Success:                     {"success", inMostPackets | inPubrel | inAuth},
	GrantedQoS1:                 {"granted QoS 1", inSuback},
	GrantedQoS2:                 {"granted QoS 2", inSuback},
	DisconnectWithWill:          {"disconnect with will message", inDisconnect},
	NoMatchingSubscribers:       {"no matching subscribers", inPuback},
	NoSubscriptionExisted:       {"no subscription existed", inUnsuback},
	ContinueAuthentication:      {"continue authentication", inAuth},
	Reauthenticate:              {"re-authenticate", inAuth},
	Unspecified:                 {"unspecified error", inMostPackets},
	MalformedPacket:             {"malformed packet", inConnack | inDisconnect},
	ProtocolError:               {"protocol error", inConnack | inDisconnect},
	ImplementationSpecific:      {"implementation specific error", inMostPackets},
	UnsupportedProtocolVersion:  {"unsupported protocol version", inConnack},
	ClientIDInvalid:             {"client identifier not valid", inConnack},
	BadCredentials:              {"bad user name or password", inConnack},
	NotAuthorized:               {"not authorized", inMostPackets},
	ServerUnavailable:           {"server unavailable", inConnack},
	ServerBusy:                  {"server busy", inConnack | inDisconnect},
	Banned:                      {"banned", inConnack},
	ServerShuttingDown:          {"server shutting down", inDisconnect},
	BadAuthenticationMethod:     {"bad authentication method", inConnack | inDisconnect},
	KeepAliveTimeout:            {"keep alive timeout", inDisconnect},
	SessionTakenOver:            {"session taken over", inDisconnect},
	TopicFilterInvalid:          {"topic filter invalid", inSuback | inUnsuback | inDisconnect},
	TopicNameInvalid:            {"topic name invalid", inConnack | inPuback | inDisconnect},
	PacketIDInUse:               {"packet identifier in use", inPuback | inSuback | inUnsuback},
	PacketIDNotFound:            {"packet identifier not found", inPubrel},
	ReceiveMaximumExceeded:      {"receive maximum exceeded", inDisconnect},
	TopicAliasInvalid:           {"topic alias invalid", inDisconnect},
	PacketTooLarge:              {"packet too large", inConnack | inDisconnect},
	MessageRateTooHigh:          {"message rate too high", inDisconnect},
	QuotaExceeded:               {"quota exceeded", inConnack | inPuback | inSuback | inDisconnect},
	AdministrativeAction:        {"administrative action", inDisconnect},
	PayloadFormatInvalid:        {"payload format invalid", inConnack | inPuback | inDisconnect},
	RetainNotSupported:          {"retain not supported", inConnack | inDisconnect},
	QoSNotSupported:             {"QoS not supported", inConnack | inDisconnect},
	UseAnotherServer:            {"use another server", inConnack | inDisconnect},
	ServerMoved:                 {"server moved", inConnack | inDisconnect},
	SharedNotSupported:          {"shared subscriptions not supported", inSuback | inDisconnect},
	ConnectionRateExceeded:      {"connection rate exceeded", inConnack | inDisconnect},
	MaximumConnectTime:          {"maximum connect time", inDisconnect},
	SubscriptionIDsNotSupported: {"subscription identifiers not supported", inSuback | inDisconnect},
	WildcardsNotSupported:       {"wildcard subscriptions not supported", inSuback | inDisconnect},
}

// Codes iterates over the reason codes of MQTT 5 in ascending order.
func Codes() iter.Seq[Code] {
	return func(yield func(Code) bool) {
		for value := range len(codeTable) {
			if codeTable[value].name != "" && !yield(Code(value)) {
				return
			}
		}
	}
}

// Name returns the code's name, such as "not authorized", or "unknown reason" if MQTT 5 does not define c.
func (c Code) Name() string { return cmp.Or(codeTable[c].name, "unknown reason") }

// Error returns the code's name and value, such as "not authorized (0x87)".
func (c Code) Error() string {
	return fmt.Sprintf("%s (0x%02X)", c.Name(), byte(c))
}

// Format implements fmt.Formatter. The verbs %v, %s and %q format the text of Error.
// All others, including %#v, format the number, so that %02X of NotAuthorized is 87.
func (c Code) Format(state fmt.State, verb rune) {
	if verb == 's' || verb == 'q' || verb == 'v' && !state.Flag('#') {
		fmt.Fprintf(state, fmt.FormatString(state, verb), c.Error())
	} else {
		fmt.Fprintf(state, fmt.FormatString(state, verb), byte(c))
	}
}

// Failed reports whether c is a failure code.
func (c Code) Failed() bool { return c >= Unspecified }

// In reports whether MQTT 5 allows c in packet type p.
func (c Code) In(p Packet) bool { return codeTable[c].packets>>p&1 != 0 }

// For returns the code to send for c in packet type p: c itself if MQTT 5 allows
// it, and otherwise the generic success or failure code of p.
func (c Code) For(p Packet) Code {
	switch {
	case c.In(p):
		return c
	case !c.Failed():
		return Success
	case p == Pubrel || p == Pubcomp:
		return PacketIDNotFound
	case p == Connack && c == ServerShuttingDown:
		return ServerUnavailable
	}
	return Unspecified
}

// V311 returns the MQTT 3.1.1 return code for c in packet type p. If ok is false,
// MQTT 3.1.1 has no equivalent, and the connection is closed without sending the packet.
func (c Code) V311(p Packet) (value byte, ok bool) {
	switch {
	case p == Suback && c.In(Suback) && !c.Failed():
		return byte(c), true
	case !c.Failed():
		return 0, p != Disconnect && p != Auth
	case p == Suback:
		return 0x80, true
	case p != Connack:
		return 0, p == Unsuback || p == Pubrel || p == Pubcomp
	}
	switch c {
	case MalformedPacket, ProtocolError, PacketTooLarge: // [MQTT-3.1.4-1]
		return 0, false
	case UnsupportedProtocolVersion:
		return 1, true
	case ClientIDInvalid:
		return 2, true
	case BadCredentials:
		return 4, true
	case NotAuthorized, Banned, TopicNameInvalid, ImplementationSpecific, QoSNotSupported:
		return 5, true
	}
	return 3, true // server unavailable
}
