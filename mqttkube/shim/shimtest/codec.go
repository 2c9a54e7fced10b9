package shimtest

import (
	"bytes"
	"fmt"
	"io"

	"github.com/eclipse/paho.golang/packets"
	packets311 "github.com/eclipse/paho.mqtt.golang/packets"
)

// Cases use the packet types of MQTT 5 only. This file converts them to and from those of MQTT 3.1.1.

func (v version) encodePacket(p packets.Packet) ([]byte, error) {
	var wire bytes.Buffer
	var err error
	if v == v311 {
		err = toV311(p).Write(&wire)
	} else {
		_, err = p.WriteTo(&wire)
	}
	return wire.Bytes(), err
}

func toV311(p packets.Packet) packets311.ControlPacket {
	makeHeader := func(packetType, qos byte) packets311.FixedHeader {
		return packets311.FixedHeader{MessageType: packetType, Qos: qos}
	}
	switch p := p.(type) {
	case *packets.Connect:
		return &packets311.ConnectPacket{
			FixedHeader: makeHeader(packets.CONNECT, 0), ProtocolName: "MQTT", ProtocolVersion: 4,
			ClientIdentifier: p.ClientID, CleanSession: p.CleanStart, Keepalive: p.KeepAlive,
			UsernameFlag: p.UsernameFlag, Username: p.Username, PasswordFlag: p.PasswordFlag, Password: p.Password,
			WillFlag: p.WillFlag, WillTopic: p.WillTopic, WillMessage: p.WillMessage, WillQos: p.WillQOS, WillRetain: p.WillRetain,
		}
	case *packets.Publish:
		return &packets311.PublishPacket{
			MessageType: packets.PUBLISH, Qos: p.QoS, Dup: p.Duplicate, Retain: p.Retain,
			TopicName: p.Topic, MessageID: p.PacketID, Payload: p.Payload,
		}
	case *packets.Puback:
		return &packets311.PubackPacket{FixedHeader: makeHeader(packets.PUBACK, 0), MessageID: p.PacketID}
	case *packets.Pubrec:
		return &packets311.PubrecPacket{FixedHeader: makeHeader(packets.PUBREC, 0), MessageID: p.PacketID}
	case *packets.Pubrel:
		return &packets311.PubrelPacket{FixedHeader: makeHeader(packets.PUBREL, 1), MessageID: p.PacketID}
	case *packets.Pubcomp:
		return &packets311.PubcompPacket{FixedHeader: makeHeader(packets.PUBCOMP, 0), MessageID: p.PacketID}
	case *packets.Subscribe:
		subscribe := &packets311.SubscribePacket{FixedHeader: makeHeader(packets.SUBSCRIBE, 1), MessageID: p.PacketID}
		for _, s := range p.Subscriptions {
			subscribe.Topics = append(subscribe.Topics, s.Topic)
			subscribe.Qoss = append(subscribe.Qoss, s.QoS)
		}
		return subscribe
	case *packets.Unsubscribe:
		return &packets311.UnsubscribePacket{FixedHeader: makeHeader(packets.UNSUBSCRIBE, 1), MessageID: p.PacketID, Topics: p.Topics}
	case *packets.Pingreq:
		return packets311.NewControlPacket(packets.PINGREQ)
	}
	return packets311.NewControlPacket(packets.DISCONNECT)
}

func (v version) decodePacket(r io.Reader) (packets.Packet, error) {
	if v == v5 {
		p, err := packets.ReadPacket(r)
		return derefOrZero(p).Content, err
	}
	p, err := packets311.ReadPacket(r)
	if err != nil {
		return nil, err
	}
	switch p := p.(type) {
	case *packets311.ConnackPacket:
		return &packets.Connack{ReasonCode: p.ReturnCode, SessionPresent: p.SessionPresent, Properties: &packets.Properties{}}, nil
	case *packets311.PublishPacket:
		return &packets.Publish{
			Topic: p.TopicName, Payload: p.Payload, PacketID: p.MessageID, QoS: p.Qos, Duplicate: p.Dup, Retain: p.Retain,
		}, nil
	case *packets311.PubackPacket:
		return &packets.Puback{PacketID: p.MessageID}, nil
	case *packets311.PubrecPacket:
		return &packets.Pubrec{PacketID: p.MessageID}, nil
	case *packets311.PubrelPacket:
		return &packets.Pubrel{PacketID: p.MessageID}, nil
	case *packets311.PubcompPacket:
		return &packets.Pubcomp{PacketID: p.MessageID}, nil
	case *packets311.SubackPacket:
		return &packets.Suback{PacketID: p.MessageID, Reasons: p.ReturnCodes}, nil
	case *packets311.UnsubackPacket:
		return &packets.Unsuback{PacketID: p.MessageID}, nil
	case *packets311.PingrespPacket:
		return &packets.Pingresp{}, nil
	case *packets311.DisconnectPacket:
		return &packets.Disconnect{}, nil
	}
	return nil, fmt.Errorf("a server may not send %T", p)
}

// ack is a PUBACK, PUBREC, PUBREL or PUBCOMP.
type ack struct {
	packetType byte
	id         uint16
	result     ackResult
}

func (a ack) String() string {
	return fmt.Sprintf("%s %d with %v", packets.NewControlPacket(a.packetType).PacketType(), a.id, a.result.code)
}

func (a ack) toPacket() packets.Packet {
	code := byte(a.result.code)
	switch a.packetType {
	case packets.PUBACK:
		return &packets.Puback{PacketID: a.id, ReasonCode: code}
	case packets.PUBREC:
		return &packets.Pubrec{PacketID: a.id, ReasonCode: code}
	case packets.PUBREL:
		return &packets.Pubrel{PacketID: a.id, ReasonCode: code}
	}
	return &packets.Pubcomp{PacketID: a.id, ReasonCode: code}
}

func toAck(p packets.Packet) (a ack, ok bool) {
	switch p := p.(type) {
	case *packets.Puback:
		return ack{packetType: packets.PUBACK, id: p.PacketID, result: makeAckResult(p.ReasonCode, p.Properties)}, true
	case *packets.Pubrec:
		return ack{packetType: packets.PUBREC, id: p.PacketID, result: makeAckResult(p.ReasonCode, p.Properties)}, true
	case *packets.Pubrel:
		return ack{packetType: packets.PUBREL, id: p.PacketID, result: makeAckResult(p.ReasonCode, p.Properties)}, true
	case *packets.Pubcomp:
		return ack{packetType: packets.PUBCOMP, id: p.PacketID, result: makeAckResult(p.ReasonCode, p.Properties)}, true
	}
	return ack{}, false
}
