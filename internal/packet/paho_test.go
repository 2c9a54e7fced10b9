package packet_test

import (
	"testing"

	paho5 "github.com/eclipse/paho.golang/packets"
	paho3 "github.com/eclipse/paho.mqtt.golang/packets"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// Each test decodes what both Paho codecs encode, and has them decode what this package encodes.

func TestPublishWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		d := shim.Delivery{Topic: draw(t, texts), Payload: draw(t, payloads), QoS: draw(t, qosLevels), Retain: drawBool(t)}
		if d.QoS > 0 {
			d.ID, d.Dup = draw(t, nonZeroUint16s), drawBool(t)
		}
		p3 := &paho3.PublishPacket{
			MessageType: paho3.Publish, Dup: d.Dup, Qos: d.QoS, Retain: d.Retain,
			TopicName: d.Topic, MessageID: d.ID, Payload: d.Payload,
		}
		p5 := &paho5.Publish{Topic: d.Topic, Payload: d.Payload, PacketID: d.ID, QoS: d.QoS, Duplicate: d.Dup, Retain: d.Retain}
		p5.Properties, d.Properties = drawMessageProperties(t)
		p5.Properties.MessageExpiry = drawOptional(t, rapid.Uint32Min(1))
		p5.Properties.TopicAlias = drawOptional(t, nonZeroUint16s)
		d.Expiry = toDuration(p5.Properties.MessageExpiry)

		var got shim.Publication
		expected := shim.Publication{
			Topic: []byte(d.Topic), Payload: d.Payload, Properties: d.Properties, Expiry: d.Expiry, ID: d.ID, QoS: d.QoS, Retain: d.Retain,
		}
		alias, err := packet.DecodePublish(packet.V5, encodePaho5(t, p5), &got)
		requireNoError(t, err)
		expectEqual(t, got, expected)
		expectEqual(t, alias, valueOrZero(p5.Properties.TopicAlias))
		responseTopic, correlation := packet.RequestProperties(got.Properties)
		expectEqual(t, string(responseTopic), p5.Properties.ResponseTopic)
		expectEqual(t, correlation, p5.Properties.CorrelationData)

		p5.Properties.TopicAlias = nil
		p5.Properties.SubscriptionIdentifier = drawOptional(t, subscriptionIDs)
		d.SubscriptionID = uint32(valueOrZero(p5.Properties.SubscriptionIdentifier))
		_, err = packet.DecodeDelivery(packet.V5, encodePaho5(t, p5), &got)
		requireNoError(t, err)
		expectEqual(t, got, expected)

		expected.Properties, expected.Expiry = nil, 0
		_, err = packet.DecodePublish(packet.V311, encodePaho3(t, p3), &got)
		requireNoError(t, err)
		expectEqual(t, got, expected)

		expectEqual(t, decodePaho5(t, encodePublish(t, v5, &d)), paho5.Packet(p5))
		expectEqual(t, decodePaho3(t, encodePublish(t, v3, &d)), paho3.ControlPacket(p3))
	})
}

// encodePublish encodes d, and checks that Encoder.MaxSize is applied to the exact byte.
func encodePublish(t fataler, e packet.Encoder, d *shim.Delivery) []byte {
	header, _ := e.PublishHeader(nil, d)
	e.MaxSize = len(header) + len(d.Payload) - 1
	out, ok := e.PublishHeader([]byte("prefix"), d)
	expectEqual(t, ok, false)
	expectEqual(t, string(out), "prefix")
	e.MaxSize++
	out, ok = e.PublishHeader([]byte("prefix"), d)
	expectEqual(t, ok, true)
	expectEqual(t, string(out), "prefix"+string(header))
	return append(header, d.Payload...)
}

func TestAckWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		ackType, id := reason.Packet(draw(t, rapid.ByteRange(4, 7))), draw(t, nonZeroUint16s)
		newPaho5Ack := func(code reason.Code, p *paho5.Properties) paho5.Packet {
			ack := paho5.Puback{PacketID: id, ReasonCode: byte(code), Properties: p}
			return [...]paho5.Packet{&ack, (*paho5.Pubrec)(&ack), (*paho5.Pubrel)(&ack), (*paho5.Pubcomp)(&ack)}[ackType-reason.Puback]
		}
		ack3 := paho3.PubackPacket{FixedHeader: newPaho3Header(packet.Type(ackType)), MessageID: id}
		p3 := [...]paho3.ControlPacket{
			&ack3, (*paho3.PubrecPacket)(&ack3), (*paho3.PubrelPacket)(&ack3), (*paho3.PubcompPacket)(&ack3),
		}[ackType-reason.Puback]

		code := draw(t, reasonCodes(ackType))
		p5 := newPaho5Ack(code, &paho5.Properties{ReasonString: draw(t, optionalTexts), User: draw(t, userPropertyLists)})
		got, err := packet.DecodeAck(packet.V5, encodePaho5(t, p5))
		requireNoError(t, err)
		expectEqual(t, got, shim.Ack{Packet: ackType, ID: id, Err: codeToError(code)})
		got, err = packet.DecodeAck(packet.V311, encodePaho3(t, p3))
		requireNoError(t, err)
		expectEqual(t, got, shim.Ack{Packet: ackType, ID: id})

		expectEqual(t, decodePaho3(t, v3.Ack(nil, got)), p3)
		code, text, cause := drawError(t, ackType)
		p5 = newPaho5Ack(code, &paho5.Properties{ReasonString: text})
		expectEqual(t, decodePaho5(t, v5.Ack(nil, shim.Ack{Packet: ackType, ID: id, Err: cause})), p5)
	})
}

func TestConnectWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		p := &paho5.Properties{
			SessionExpiryInterval: drawOptional(t, rapid.Uint32Min(1)), ReceiveMaximum: drawOptional(t, nonZeroUint16s),
			MaximumPacketSize: drawOptional(t, rapid.Uint32Min(1)), RequestProblemInfo: drawOptional(t, rapid.Just[byte](0)),
		}
		info := shim.ClientInfo{
			ID: draw(t, optionalTexts), Username: draw(t, optionalTexts), Password: valueOrZero(drawOptional(t, binaryValues)),
			SessionExpiry: toDuration(p.SessionExpiryInterval), ReceiveMaximum: valueOrZero(p.ReceiveMaximum),
		}
		info.CleanStart = drawBool(t) || info.ID == ""
		c := packet.Connect{
			Version: packet.V5, Info: info, KeepAlive: draw(t, rapid.Uint16()),
			MaxPacketSize: valueOrZero(p.MaximumPacketSize), NoProblemInfo: p.RequestProblemInfo != nil,
		}
		p5 := &paho5.Connect{
			ProtocolName: "MQTT", ProtocolVersion: 5, ClientID: info.ID, CleanStart: info.CleanStart, KeepAlive: c.KeepAlive, Properties: p,
			UsernameFlag: info.Username != "" || info.Password != nil, Username: info.Username,
			PasswordFlag: info.Password != nil, Password: info.Password,
		}
		p3 := &paho3.ConnectPacket{
			FixedHeader: newPaho3Header(packet.TypeConnect), ProtocolName: "MQTT", ProtocolVersion: 4,
			ClientIdentifier: info.ID, CleanSession: info.CleanStart, Keepalive: c.KeepAlive,
			UsernameFlag: p5.UsernameFlag, Username: info.Username, PasswordFlag: p5.PasswordFlag, Password: info.Password,
		}
		expectEqual(t, decodePaho5(t, v5.Connect(nil, c)), paho5.Packet(p5))
		expectEqual(t, decodePaho3(t, v3.Connect(nil, c)), paho3.ControlPacket(p3))

		p5.UsernameFlag = info.Username != ""
		p.User = draw(t, userPropertyLists)
		p.TopicAliasMaximum = drawOptional(t, rapid.Uint16())
		p.RequestResponseInfo = drawOptional(t, rapid.ByteMax(1))
		if !c.NoProblemInfo {
			p.RequestProblemInfo = drawOptional(t, rapid.Just[byte](1))
		}
		c.HasAuthMethod = drawBool(t)
		if c.HasAuthMethod {
			c.AuthMethod = draw(t, texts)
			p.AuthMethod, p.AuthData = c.AuthMethod, valueOrZero(drawOptional(t, binaryValues))
		}
		if drawBool(t) {
			will := &shim.Publication{Topic: []byte(draw(t, texts)), Payload: draw(t, payloads), QoS: draw(t, qosLevels), Retain: drawBool(t)}
			p5.WillFlag, p5.WillQOS, p5.WillRetain = true, will.QoS, will.Retain
			p5.WillTopic, p5.WillMessage = string(will.Topic), will.Payload
			p3.WillFlag, p3.WillQos, p3.WillRetain = true, will.QoS, will.Retain
			p3.WillTopic, p3.WillMessage = string(will.Topic), will.Payload
			// Paho writes no other property of a will; TestWillProperties has the rest.
			p5.WillProperties = &paho5.Properties{WillDelayInterval: drawOptional(t, rapid.Uint32()), User: draw(t, userPropertyLists)}
			for _, u := range p5.WillProperties.User {
				will.Properties = will.Properties.AppendUser(u.Key, u.Value)
			}
			c.Info.Will, c.Info.WillDelay = will, toDuration(p5.WillProperties.WillDelayInterval)
		}
		got, err := packet.DecodeConnect(encodePaho5(t, p5).Body)
		requireNoError(t, err)
		expectEqual(t, got, c)

		info.V311, info.SessionExpiry, info.ReceiveMaximum = true, 0, 0
		info.Will = c.Info.Will
		if info.Will != nil {
			info.Will.Properties = nil
		}
		got, err = packet.DecodeConnect(encodePaho3(t, p3).Body)
		requireNoError(t, err)
		expectEqual(t, got, packet.Connect{Version: packet.V311, Info: info, KeepAlive: c.KeepAlive})
	})
}

func TestConnackWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		p := &paho5.Properties{
			SessionExpiryInterval: new(draw(t, rapid.Uint32())), ReceiveMaximum: drawOptional(t, nonZeroUint16s),
			AssignedClientID: draw(t, optionalTexts),
			MaximumQOS:       drawOptional(t, rapid.ByteMax(1)), RetainAvailable: drawOptional(t, rapid.Just[byte](0)),
			MaximumPacketSize: drawOptional(t, rapid.Uint32Min(1)), TopicAliasMaximum: drawOptional(t, nonZeroUint16s),
		}
		c := packet.Connack{
			Terms: shim.Terms{
				ClientID: p.AssignedClientID, SessionPresent: drawBool(t), SessionExpiry: toDuration(p.SessionExpiryInterval),
				ReceiveMaximum: valueOrZero(p.ReceiveMaximum), RetainAvailable: p.RetainAvailable == nil,
			},
			AssignedID: p.AssignedClientID != "", MaxQoS: 2,
			MaxPacketSize: valueOrZero(p.MaximumPacketSize), TopicAliasMaximum: valueOrZero(p.TopicAliasMaximum),
		}
		if p.MaximumQOS != nil {
			c.MaxQoS = *p.MaximumQOS
		}
		p5 := &paho5.Connack{SessionPresent: c.Terms.SessionPresent, Properties: p}
		p3 := &paho3.ConnackPacket{FixedHeader: newPaho3Header(packet.TypeConnack), SessionPresent: p5.SessionPresent}
		expectEqual(t, decodePaho5(t, v5.Connack(nil, c)), paho5.Packet(p5))
		expectEqual(t, decodePaho3(t, v3.Connack(nil, c)), paho3.ControlPacket(p3))

		p.ServerKeepAlive = drawOptional(t, nonZeroUint16s)
		p.ResponseInfo = draw(t, optionalTexts)
		p.SharedSubAvailable = drawOptional(t, rapid.ByteMax(1))
		p.User = draw(t, userPropertyLists)
		got, err := packet.DecodeConnack(packet.V5, encodePaho5(t, p5).Body)
		requireNoError(t, err)
		expectEqual(t, got, c)

		code, text, cause := drawError(t, reason.Connack)
		c.Err = cause
		if cause != nil {
			p5 = &paho5.Connack{ReasonCode: byte(code), Properties: &paho5.Properties{ReasonString: text}}
			expectEqual(t, decodePaho5(t, v5.Connack(nil, c)), paho5.Packet(p5))
			got, err = packet.DecodeConnack(packet.V5, encodePaho5(t, p5).Body)
			requireNoError(t, err)
			expectEqual(t, got.Err, codeToError(code))
		}
		p3.SessionPresent = false
		p3.ReturnCode = draw(t, rapid.ByteMax(5))
		got, err = packet.DecodeConnack(packet.V311, encodePaho3(t, p3).Body)
		requireNoError(t, err)
		expectEqual(t, decodePaho3(t, v3.Connack(nil, got)), paho3.ControlPacket(p3))
	})
}

func TestSubscribeWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		id := draw(t, nonZeroUint16s)
		p := &paho5.Properties{SubscriptionIdentifier: drawOptional(t, subscriptionIDs), User: draw(t, userPropertyLists)}
		p5 := &paho5.Subscribe{PacketID: id, Properties: p}
		p3 := &paho3.SubscribePacket{FixedHeader: newPaho3Header(packet.TypeSubscribe), MessageID: id}
		var subscriptionsV5, subscriptionsV3 []shim.Subscription
		for _, filter := range draw(t, rapid.SliceOfN(texts, 1, 5)) {
			o := paho5.SubOptions{
				Topic: filter, QoS: draw(t, qosLevels), RetainHandling: draw(t, qosLevels),
				NoLocal: drawBool(t), RetainAsPublished: drawBool(t),
			}
			p5.Subscriptions = append(p5.Subscriptions, o)
			p3.Topics = append(p3.Topics, filter)
			p3.Qoss = append(p3.Qoss, o.QoS)
			subscriptionsV3 = append(subscriptionsV3, shim.Subscription{Filter: filter, QoS: o.QoS})
			subscriptionsV5 = append(subscriptionsV5, shim.Subscription{
				Filter: filter, QoS: o.QoS, NoLocal: o.NoLocal, RetainAsPublished: o.RetainAsPublished, RetainHandling: o.RetainHandling,
				ID: uint32(valueOrZero(p.SubscriptionIdentifier)), Properties: convertUserProperties(p.User),
			})
		}
		expectEqual(t, decodePaho5(t, v5.Subscribe(nil, id, subscriptionsV5...)), paho5.Packet(p5))
		expectEqual(t, decodePaho3(t, v3.Subscribe(nil, id, subscriptionsV5...)), paho3.ControlPacket(p3))

		for v, f := range map[packet.Version]packet.Frame{packet.V5: encodePaho5(t, p5), packet.V311: encodePaho3(t, p3)} {
			gotID, got, err := packet.DecodeSubscribe(v, f.Body)
			requireNoError(t, err)
			clear(f.Body)
			expectEqual(t, gotID, id)
			expectEqual(t, got, map[packet.Version][]shim.Subscription{packet.V5: subscriptionsV5, packet.V311: subscriptionsV3}[v])
		}
		for v, f := range map[packet.Version]packet.Frame{
			packet.V5: encodePaho5(t, &paho5.Unsubscribe{PacketID: id, Topics: p3.Topics, Properties: &paho5.Properties{User: p.User}}),
			packet.V311: encodePaho3(t, &paho3.UnsubscribePacket{
				FixedHeader: newPaho3Header(packet.TypeUnsubscribe), MessageID: id, Topics: p3.Topics,
			}),
		} {
			gotID, got, err := packet.DecodeUnsubscribe(v, f.Body)
			requireNoError(t, err)
			clear(f.Body)
			expectEqual(t, gotID, id)
			expectEqual(t, got, p3.Topics)
		}
	})
}

func TestSubackWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		id := draw(t, nonZeroUint16s)
		p5 := &paho5.Suback{PacketID: id, Properties: &paho5.Properties{}}
		p3 := &paho3.SubackPacket{FixedHeader: newPaho3Header(packet.TypeSuback), MessageID: id}
		var sent, expectedV5, expectedV3 []shim.Grant
		for _, code := range draw(t, rapid.SliceOfN(reasonCodes(reason.Suback), 1, 200)) {
			p5.Reasons = append(p5.Reasons, byte(code))
			p3.ReturnCodes = append(p3.ReturnCodes, min(byte(code), 0x80))
			grants := [3]shim.Grant{{QoS: byte(code)}, {QoS: byte(code)}, {QoS: byte(code)}}
			if code.Failed() {
				text := draw(t, texts)
				if p5.Properties.ReasonString == "" {
					p5.Properties.ReasonString = text
				}
				grants = [3]shim.Grant{{Err: reason.New(code, text)}, {Err: code}, {Err: reason.Unspecified}}
			}
			sent = append(sent, grants[0])
			expectedV5 = append(expectedV5, grants[1])
			expectedV3 = append(expectedV3, grants[2])
		}
		expectEqual(t, decodePaho5(t, v5.Suback(nil, id, sent)), paho5.Packet(p5))
		expectEqual(t, decodePaho3(t, v3.Suback(nil, id, sent)), paho3.ControlPacket(p3))

		gotID, got, err := packet.DecodeSuback(packet.V5, encodePaho5(t, p5).Body)
		requireNoError(t, err)
		expectEqual(t, gotID, id)
		expectEqual(t, got, expectedV5)
		_, got, err = packet.DecodeSuback(packet.V311, encodePaho3(t, p3).Body)
		requireNoError(t, err)
		expectEqual(t, got, expectedV3)

		existed := []bool{true, false, true}
		expectEqual(t, decodePaho5(t, v5.Unsuback(nil, id, existed)),
			paho5.Packet(&paho5.Unsuback{PacketID: id, Reasons: []byte{0, 0x11, 0}, Properties: &paho5.Properties{}}))
		expectEqual(t, decodePaho3(t, v3.Unsuback(nil, id, existed)),
			paho3.ControlPacket(&paho3.UnsubackPacket{FixedHeader: newPaho3Header(packet.TypeUnsuback), MessageID: id}))
	})
}

func TestDisconnectWithPaho(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		p := &paho5.Properties{
			SessionExpiryInterval: drawOptional(t, rapid.Uint32()), ReasonString: draw(t, optionalTexts), User: draw(t, userPropertyLists),
		}
		code := draw(t, reasonCodes(reason.Disconnect))
		got, err := packet.DecodeDisconnect(packet.V5, encodePaho5(t, &paho5.Disconnect{ReasonCode: byte(code), Properties: p}).Body)
		requireNoError(t, err)
		expectEqual(t, got, packet.Disconnect{
			Code: code, SessionExpiry: toDuration(p.SessionExpiryInterval), HasSessionExpiry: p.SessionExpiryInterval != nil,
		})
		got, err = packet.DecodeDisconnect(packet.V311, encodePaho3(t, paho3.NewControlPacket(paho3.Disconnect)).Body)
		requireNoError(t, err)
		expectEqual(t, got, packet.Disconnect{})

		code, text, cause := drawError(t, reason.Disconnect)
		expectEqual(t, decodePaho5(t, v5.Disconnect(nil, cause)),
			paho5.Packet(&paho5.Disconnect{ReasonCode: byte(code), Properties: &paho5.Properties{ReasonString: text}}))
	})
}
