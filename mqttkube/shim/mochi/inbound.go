package mochi

import (
	"context"
	"slices"
	"time"

	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// mochiPacketIDBit is set in the packet ids of mochi's deliveries on local topics, and in none of the gateway's.
const mochiPacketIDBit = 0x8000

var (
	errAliasUnknown  = reason.New(reason.ProtocolError, "the alias was never set on this connection")
	errNoLocalShared = reason.New(reason.ProtocolError, "a shared subscription cannot have No Local") // [MQTT-3.8.3-4]
)

// OnPacketRead intercepts the packets that the gateway handles. In place of each,
// it returns a PUBACK with packet id 0, which mochi ignores.
func (h *hook) OnPacketRead(client *mqtt.Client, pk packets.Packet) (_ packets.Packet, err error) {
	c := h.findConn(client)
	if c == nil {
		return pk, nil
	}
	intercepted := false
	switch pk.FixedHeader.Type {
	case packets.Publish:
		intercepted, err = c.interceptPublish(&pk)
	case packets.Puback, packets.Pubrec, packets.Pubrel, packets.Pubcomp:
		intercepted = c.interceptAck(&pk)
	case packets.Subscribe:
		if slices.ContainsFunc(pk.Filters, func(f packets.Subscription) bool { return f.NoLocal && mqtt.IsSharedFilter(f.Filter) }) {
			err = errNoLocalShared
		}
	case packets.Disconnect:
		err = c.handleDisconnect(&pk)
	}
	if err != nil {
		c.disconnectAndWait(err)
		return pk, packets.ErrRejectPacket // without an error, mochi would discard a will on a local topic
	}
	if !intercepted {
		return pk, nil
	}
	c.limitQueuedAcks()
	return packets.Packet{FixedHeader: packets.FixedHeader{Type: packets.Puback}}, nil
}

// interceptPublish resolves the topic alias of pk and, unless its topic is local, passes it to the session.
func (c *clientConn) interceptPublish(pk *packets.Packet) (intercepted bool, err error) {
	aliasMaximum := c.hook.topicAliasMaximum()
	// The gateway rejects a wildcard in a topic name itself.
	if code := pk.PublishValidate(aliasMaximum); code != packets.CodeSuccess && code != packets.ErrProtocolViolationSurplusWildcard {
		return false, reason.New(reason.Code(code.Code), code.Reason)
	}
	if alias := pk.Properties.TopicAlias; alias > aliasMaximum {
		return false, reason.TopicAliasInvalid
	} else if alias != 0 {
		pk.TopicName = c.client.State.TopicAliases.Inbound.Set(alias, pk.TopicName)
		if pk.TopicName == "" {
			return false, errAliasUnknown
		}
	}
	if c.hook.isLocal(pk.TopicName) {
		return false, nil
	}
	if pk.FixedHeader.Qos > c.hook.Opts.Capabilities.MaximumQos {
		return false, reason.QoSNotSupported
	}
	allowed := c.runPublishHooks(pk)
	c.publishBuffer[0], err = toPublication(pk, allowed)
	if err == nil {
		c.session.Publish(c.publishBuffer[:]...)
	}
	clear(c.publishBuffer[:])
	return true, err
}

// runPublishHooks calls the server's hooks as mochi would. They may modify pk, except for its packet id and QoS.
func (c *clientConn) runPublishHooks(pk *packets.Packet) (allowed bool) {
	if !c.hook.serverHooks.OnACLCheck(c.client, pk.TopicName, true) {
		return false
	}
	pk.Origin, pk.Created = c.client.ID, time.Now().Unix()
	modified, err := c.hook.serverHooks.OnPublish(c.client, *pk)
	modified.PacketID, modified.FixedHeader.Qos = pk.PacketID, pk.FixedHeader.Qos
	*pk = modified
	return err == nil
}

func toPublication(pk *packets.Packet, allowed bool) (mqttkube.Publication, error) {
	p := &pk.Properties
	block, err := props.Properties{
		UTF8Payload: p.PayloadFormat == 1, ContentType: p.ContentType, ResponseTopic: p.ResponseTopic,
		CorrelationData: p.CorrelationData, User: toUserProperties(p),
	}.Block()
	return mqttkube.Publication{
		Topic: []byte(pk.TopicName), Payload: pk.Payload, Properties: block, Expiry: toDuration(p.MessageExpiryInterval),
		ID: pk.PacketID, QoS: pk.FixedHeader.Qos, Retain: pk.FixedHeader.Retain, Denied: !allowed,
	}, err
}

func toUserProperties(p *packets.Properties) (properties []props.UserProperty) {
	for _, user := range p.User {
		properties = append(properties, props.UserProperty{Key: user.Key, Value: user.Val})
	}
	return properties
}

// interceptAck passes pk to the session, unless it is for a message on a local topic.
func (c *clientConn) interceptAck(pk *packets.Packet) (intercepted bool) {
	// mochi keeps the in-flight packets of both directions in one table, so their types must be compared too.
	isInflightInMochi := func(packetTypes ...byte) bool {
		inflight, ok := c.client.State.Inflight.Get(pk.PacketID)
		return ok && slices.Contains(packetTypes, inflight.FixedHeader.Type)
	}
	switch {
	case len(c.hook.localTopics) == 0:
	case pk.FixedHeader.Type == packets.Pubrel:
		if isInflightInMochi(packets.Pubrec) {
			return false
		}
	case pk.PacketID&mochiPacketIDBit != 0:
		if !isInflightInMochi(packets.Publish, packets.Pubrel) { // then OnPacketEncode has set the bit
			pk.PacketID &^= mochiPacketIDBit
		}
		return false
	}
	ack := mqttkube.Ack{Packet: reason.Packet(pk.FixedHeader.Type), ID: pk.PacketID}
	if code := reason.Code(pk.ReasonCode); code.Failed() {
		ack.Err = code
	}
	c.session.Acknowledge(ack)
	return true
}

func (c *clientConn) handleDisconnect(pk *packets.Packet) error {
	if pk.Properties.SessionExpiryIntervalFlag {
		if err := c.session.SetExpiry(toDuration(pk.Properties.SessionExpiryInterval)); err != nil {
			return err
		}
	}
	var cause error
	if pk.ReasonCode != 0 {
		cause = reason.Code(pk.ReasonCode)
	}
	c.session.Detach(cause)
	return nil
}

// filterResult is the gateway's result for the filter at index in the current SUBSCRIBE or UNSUBSCRIBE packet.
type filterResult struct {
	index        int
	code         reason.Code
	reasonString string
}

// OnSubscribe passes the non-local filters to the session, and replaces them with empty
// filters, which mochi rejects. rewriteReasonCodes then corrects the SUBACK.
func (h *hook) OnSubscribe(client *mqtt.Client, pk packets.Packet) packets.Packet {
	c := h.findConn(client)
	if c == nil {
		return pk
	}
	var subscriptions []mqttkube.Subscription
	properties := toUserProperties(&pk.Properties)
	for i, f := range pk.Filters {
		if h.isLocal(f.Filter) {
			continue
		}
		subscriptions = append(subscriptions, mqttkube.Subscription{
			Filter: f.Filter, QoS: min(f.Qos, h.Opts.Capabilities.MaximumQos), ID: uint32(f.Identifier), Properties: properties,
			NoLocal: f.NoLocal, RetainAsPublished: f.RetainAsPublished, RetainHandling: f.RetainHandling,
			Denied: !h.serverHooks.OnACLCheck(client, f.Filter, false),
		})
		c.filterResults = append(c.filterResults, filterResult{index: i})
		pk.Filters[i].Filter = ""
	}
	for i, grant := range c.session.Subscribe(context.Background(), subscriptions...) {
		result := &c.filterResults[i]
		result.code = reason.Code(grant.QoS)
		if grant.Err != nil {
			result.code, result.reasonString = reason.Of(grant.Err).For(reason.Suback), reason.Text(grant.Err)
		}
	}
	return pk
}

func (h *hook) OnUnsubscribe(client *mqtt.Client, pk packets.Packet) packets.Packet {
	c := h.findConn(client)
	for i, f := range pk.Filters {
		if c != nil && !h.isLocal(f.Filter) {
			result := filterResult{index: i}
			if !c.session.Unsubscribe(f.Filter) {
				result.code = reason.NoSubscriptionExisted
			}
			c.filterResults = append(c.filterResults, result)
		}
	}
	return pk
}

// rewriteReasonCodes moves c.filterResults into ack, mochi's SUBACK or UNSUBACK.
func (c *clientConn) rewriteReasonCodes(ack *packets.Packet) {
	// mochi later reads the original slice to select the retained messages to send.
	ack.ReasonCodes = slices.Clone(ack.ReasonCodes)
	ack.Properties = packets.Properties{}
	for _, result := range slices.Backward(c.filterResults) { // so that the first Reason String is kept
		if result.index >= len(ack.ReasonCodes) { // a later hook has removed filters
			continue
		}
		ack.ReasonCodes[result.index] = byte(result.code)
		if ack.ProtocolVersion < 5 {
			ack.ReasonCodes[result.index], _ = result.code.V311(reason.Suback)
		}
		if result.reasonString != "" {
			ack.Properties.ReasonString = result.reasonString
		}
	}
	// Without a Reason String, the packet fits any Maximum Packet Size that its SUBSCRIBE would fit.
	const maxOverhead = 16
	if limit := c.encoder.MaxSize; limit > 0 && limit < maxOverhead+len(ack.ReasonCodes)+len(ack.Properties.ReasonString) {
		ack.Properties.ReasonString = ""
	}
	c.filterResults = nil
}
