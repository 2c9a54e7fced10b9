package main

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

// bridgeHook passes the bus's topics to bridge. Add it to server after all other hooks.
type bridgeHook struct {
	mqtt.HookBase
	server   *mqtt.Server
	bridge   mqttkube.Bridge
	acl      mqtt.Hook // the server's access hook, which mochi does not call for this hook's deliveries
	sessions relay.Sessions[*mqtt.Client, uint16]
}

func (*bridgeHook) Provides(event byte) bool {
	return slices.Contains([]byte{
		mqtt.OnSessionEstablish, mqtt.OnSessionEstablished, mqtt.OnDisconnect, mqtt.OnClientExpired, mqtt.OnPacketRead,
		mqtt.OnPublish, mqtt.OnSubscribed, mqtt.OnUnsubscribed, mqtt.OnPacketProcessed, mqtt.OnWill,
	}, event)
}

func (h *bridgeHook) OnSessionEstablish(cl *mqtt.Client, pk packets.Packet) {
	old, exists := h.server.Clients.Get(cl.ID)
	resume := exists && !pk.Connect.Clean && (!old.Properties.Clean || old.Properties.ProtocolVersion == 5)
	h.sessions.Connect(context.Background(), h.bridge, cl, resume, relay.Options[uint16]{
		Identity: mqttkube.Identity{ClientID: cl.ID, Username: string(cl.Properties.Username)},
		V311:     pk.ProtocolVersion < 5, ReceiveMaximum: int(cl.Properties.Props.ReceiveMaximum), Resend: true,
		Deliver:    func(c *relay.Client[uint16], m *mqttkube.Received) error { return h.deliverMessage(cl, c, m) },
		Disconnect: func(err error) { h.disconnectClient(cl, err) },
	})
}

func (h *bridgeHook) OnSessionEstablished(cl *mqtt.Client, _ packets.Packet) {
	for filter, s := range cl.State.Subscriptions.GetAll() {
		if relay.IsBusTopic(filter) {
			h.sessions.Get(cl).Restore(toOptions(s, nil), uint32(s.Identifier))
		}
	}
	h.sessions.Get(cl).Start()
}

func (h *bridgeHook) OnDisconnect(cl *mqtt.Client, _ error, expire bool) { h.sessions.End(cl, expire) }
func (h *bridgeHook) OnClientExpired(cl *mqtt.Client)                    { h.sessions.End(cl, true) }

func (h *bridgeHook) disconnectClient(cl *mqtt.Client, err error) {
	if cl.Properties.ProtocolVersion == 5 {
		_ = h.server.DisconnectClient(cl, packets.Code{Code: byte(reason.Of(err).For(reason.Disconnect)), Reason: reason.Text(err)})
	}
	cl.Stop(err)
}

// OnPublish hides a bus message from mochi, and acknowledges it once the bus has it.
func (h *bridgeHook) OnPublish(cl *mqtt.Client, pk packets.Packet) (packets.Packet, error) {
	c, id, qos := h.sessions.Get(cl), pk.PacketID, pk.FixedHeader.Qos
	isLocal := cl.Net.Inline || !relay.IsBusTopic(pk.TopicName)
	if qos == 2 || qos == 1 && isLocal {
		defer c.Flush() // acknowledgements stay in order, and mochi can detect a repeated QoS 2 message
	}
	if isLocal {
		return pk, nil
	}
	p := &pk.Properties
	block, err := props.Properties{
		UTF8Payload: p.PayloadFormat == 1, ContentType: p.ContentType, ResponseTopic: p.ResponseTopic,
		CorrelationData: p.CorrelationData, User: toUser(p.User),
	}.Block()
	if err != nil {
		c.Flush()
		h.acknowledgePublish(cl, id, qos, err)
		return pk, packets.ErrRejectPacket
	}
	c.Publish(mqttkube.Publication{
		Topic: []byte(pk.TopicName), Payload: pk.Payload, Properties: block, QoS: qos, Retain: pk.FixedHeader.Retain,
		Expiry: time.Duration(p.MessageExpiryInterval) * time.Second,
	}, func(err error) { h.acknowledgePublish(cl, id, qos, err) })
	return pk, packets.ErrRejectPacket
}

func (h *bridgeHook) acknowledgePublish(cl *mqtt.Client, id uint16, qos byte, err error) {
	if qos == 0 {
		return
	}
	ack := packets.Packet{FixedHeader: packets.FixedHeader{Type: packets.Puback + qos - 1}, PacketID: id, Created: time.Now().Unix()}
	if err != nil && cl.Properties.ProtocolVersion < 5 {
		cl.Stop(err) // MQTT 3.1.1 has no failure code, so ack is not sent
	} else if err != nil {
		ack.ReasonCode, ack.Properties.ReasonString = byte(reason.Of(err).For(reason.Puback)), reason.Text(err)
	} else if qos == 2 && cl.State.Inflight.Set(ack) { // mochi answers the PUBREL
		atomic.AddInt64(&h.server.Info.Inflight, 1)
	}
	_ = cl.WritePacket(ack)
}

func (h *bridgeHook) OnWill(cl *mqtt.Client, will mqtt.Will) (mqtt.Will, error) {
	if !relay.IsBusTopic(will.TopicName) {
		return will, nil
	}
	block, err := props.Properties{User: toUser(will.User)}.Block()
	message := mqttkube.Publication{Topic: []byte(will.TopicName), Payload: will.Payload, Properties: block, QoS: will.Qos, Retain: will.Retain}
	if err == nil && h.acl.OnACLCheck(cl, will.TopicName, true) {
		h.sessions.Get(cl).PublishWill(message, time.Duration(will.WillDelayInterval)*time.Second)
	}
	return mqtt.Will{}, nil // an empty topic matches none of mochi's subscriptions
}

// OnSubscribed runs after mochi's access check, and before mochi sends codes in SUBACK.
func (h *bridgeHook) OnSubscribed(cl *mqtt.Client, pk packets.Packet, codes []byte) {
	for i, s := range pk.Filters {
		if c := h.sessions.Get(cl); codes[i] <= 2 && relay.IsBusTopic(s.Filter) {
			codes[i] = c.SubackCode(c.Subscribe(toOptions(s, pk.Properties.User), uint32(s.Identifier)))
			if codes[i] > 2 && h.server.Topics.Unsubscribe(s.Filter, cl.ID) {
				cl.State.Subscriptions.Delete(s.Filter)
				atomic.AddInt64(&h.server.Info.Subscriptions, -1)
			}
		}
	}
}

func (h *bridgeHook) OnUnsubscribed(cl *mqtt.Client, pk packets.Packet) {
	for _, s := range pk.Filters {
		h.sessions.Get(cl).Unsubscribe(s.Filter)
	}
}

func (h *bridgeHook) OnPacketProcessed(cl *mqtt.Client, pk packets.Packet, _ error) {
	if pk.FixedHeader.Type == packets.Subscribe {
		h.sessions.Get(cl).Start()
	}
}

func (h *bridgeHook) OnPacketRead(cl *mqtt.Client, pk packets.Packet) (packets.Packet, error) {
	if pk.FixedHeader.Type == packets.Puback && h.sessions.Get(cl).Settle(pk.PacketID, reason.Code(pk.ReasonCode)) {
		pk.PacketID = 0 // mochi ignores the packet
	}
	return pk, nil
}

// deliverMessage bypasses mochi's queue and in-flight table, which both drop messages.
func (h *bridgeHook) deliverMessage(cl *mqtt.Client, c *relay.Client[uint16], m *mqttkube.Received) error {
	p, err := m.Properties.Decode()
	if err != nil || !h.acl.OnACLCheck(cl, m.Topic, false) {
		return reason.NotAuthorized
	}
	if m.QoS > 0 {
		id, err := cl.NextPacketID()
		for n := 0; m.Dup && id != uint32(m.ID) && n < 1<<16; n++ { // a resent message keeps its id, so mochi's counter must pass it
			id, err = cl.NextPacketID()
		}
		m.ID = uint16(id)
		if err := errors.Join(err, c.Track(m.ID, m)); err != nil {
			return err
		}
	}
	pk := packets.Packet{PacketID: m.ID, TopicName: m.Topic, Payload: m.Payload, Properties: packets.Properties{
		PayloadFormat: 1, PayloadFormatFlag: p.UTF8Payload, ContentType: p.ContentType, ResponseTopic: p.ResponseTopic,
		CorrelationData: p.CorrelationData, MessageExpiryInterval: uint32(m.Expiry / time.Second),
		SubscriptionIdentifier: []int{int(m.SubscriptionID)}, // mochi omits a zero
	}, FixedHeader: packets.FixedHeader{Type: packets.Publish, Qos: m.QoS, Retain: m.Retain, Dup: m.Dup}}
	for _, user := range p.User {
		pk.Properties.User = append(pk.Properties.User, packets.UserProperty{Key: user.Key, Val: user.Value})
	}
	if err := cl.WritePacket(pk); errors.Is(err, packets.ErrPacketTooLarge) {
		return err
	}
	return nil // after any other error the connection ends, and m is still tracked
}

func toOptions(s packets.Subscription, user []packets.UserProperty) mqttkube.SubscribeOptions {
	return mqttkube.SubscribeOptions{
		Filter: s.Filter, QoS: min(s.Qos, 1), NoLocal: s.NoLocal, RetainAsPublished: s.RetainAsPublished,
		RetainHandling: s.RetainHandling, Properties: toUser(user),
	}
}

func toUser(properties []packets.UserProperty) (converted []props.UserProperty) {
	for _, p := range properties {
		converted = append(converted, props.UserProperty{Key: p.Key, Value: p.Val})
	}
	return converted
}
