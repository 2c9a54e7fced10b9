package server

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	// maxBatchPackets limits the packets in one call of Session.Publish or Session.Acknowledge.
	maxBatchPackets = 512
	// maxAliasBytes limits the total size of the topics of one client's aliases.
	maxAliasBytes = 1 << 20
)

var (
	errConnectFirst = reason.New(reason.ProtocolError, "the first packet must be CONNECT")
	errAuthMethod   = reason.New(reason.BadAuthenticationMethod, "enhanced authentication is not supported; send a token as the password")
	errVersion      = reason.New(reason.UnsupportedProtocolVersion, "this server accepts only MQTT 5")
	errQoS          = reason.New(reason.QoSNotSupported, "the QoS is above the Maximum QoS of CONNACK")
	errAliasBytes   = reason.New(reason.QuotaExceeded, "the topics of a client's aliases must not exceed 1 MiB in total")
)

// packetBatch collects the publishes and acknowledgements of one read, for one call of the session each.
type packetBatch struct {
	publications []mqttkube.Publication
	acks         []mqttkube.Ack
	// minPubrelID and maxPubrelID bound the packet ids of the PUBRELs in acks. Both are 0 if there is none.
	minPubrelID, maxPubrelID uint16
}

var batchPool = sync.Pool{New: func() any { return new(packetBatch) }}

// submitTo passes the batch to session and empties it.
func (b *packetBatch) submitTo(session *mqttkube.Session) {
	if len(b.publications) > 0 {
		session.Publish(b.publications...)
		clear(b.publications)
		b.publications = b.publications[:0]
	}
	if len(b.acks) > 0 {
		session.Acknowledge(b.acks...)
		b.acks = b.acks[:0]
		b.minPubrelID, b.maxPubrelID = 0, 0
	}
}

// handlePackets handles the complete packets in data. It returns their total size, and the size of
// the incomplete packet after them, if known. With an error, the earlier packets still take effect.
func (c *conn) handlePackets(data []byte) (consumed, packetSize int, err error) {
	batch := batchPool.Get().(*packetBatch)
	sizeLimit := c.server.options.MaxPacketSize
	for err == nil && consumed < len(data) {
		var frame packet.Frame
		frame, packetSize, err = packet.Next(data[consumed:], sizeLimit)
		if c.session == nil && packetSize > 0 && frame.Type != packet.TypeConnect {
			err = errConnectFirst
		}
		if err != nil || packetSize == 0 || packetSize > len(data)-consumed {
			break
		}
		consumed += packetSize

		switch frame.Type {
		case packet.TypePublish:
			err = c.batchPublish(batch, frame)
		case packet.TypePuback, packet.TypePubrec, packet.TypePubrel, packet.TypePubcomp:
			err = c.batchAck(batch, frame)
		default:
			batch.submitTo(c.session)
			err = c.handleControlPacket(frame)
			if c.closing.Load() {
				consumed = len(data)
			}
		}
		if len(batch.publications) == maxBatchPackets || len(batch.acks) == maxBatchPackets {
			batch.submitTo(c.session)
		}
	}
	batch.submitTo(c.session)
	batchPool.Put(batch)
	if c.needsFlush {
		c.needsFlush = false
		c.Flush()
	}
	return consumed, packetSize, err
}

// batchPublish decodes a PUBLISH directly into a new element of batch.
func (c *conn) batchPublish(batch *packetBatch, frame packet.Frame) error {
	index := len(batch.publications)
	batch.publications = append(batch.publications, mqttkube.Publication{})
	p := &batch.publications[index]
	alias, err := packet.DecodePublish(c.encoder.Version, frame, p)
	if err == nil && alias != 0 {
		p.Topic, err = c.aliases.resolveTopic(alias, p.Topic, c.server.options.TopicAliases)
	}
	if err == nil && p.QoS > c.server.maxQoS {
		err = errQoS
	}
	switch {
	case err != nil:
		batch.publications = slices.Delete(batch.publications, index, index+1)
	case p.QoS == 2 && batch.minPubrelID <= p.ID && p.ID <= batch.maxPubrelID:
		// Submit the PUBREL that frees p.ID first, or the session would drop p as a duplicate.
		postponed := *p
		batch.publications = slices.Delete(batch.publications, index, index+1)
		batch.submitTo(c.session)
		batch.publications = append(batch.publications, postponed)
	}
	return err
}

func (c *conn) batchAck(batch *packetBatch, frame packet.Frame) error {
	ack, err := packet.DecodeAck(c.encoder.Version, frame)
	if err != nil {
		return err
	}
	batch.acks = append(batch.acks, ack)
	if ack.Packet == reason.Pubrel {
		batch.minPubrelID = min(cmp.Or(batch.minPubrelID, ack.ID), ack.ID)
		batch.maxPubrelID = max(batch.maxPubrelID, ack.ID)
	}
	return nil
}

// handleControlPacket handles the packets that are not batched. All but PINGREQ may block.
func (c *conn) handleControlPacket(frame packet.Frame) error {
	if frame.Type == packet.TypePingreq {
		c.queueResponse(c.encoder.Pingresp)
		return nil
	}
	c.detachFromLoop()
	switch {
	case c.session == nil:
		return c.handleConnect(frame.Body)
	case frame.Type == packet.TypeSubscribe:
		return c.handleSubscribe(frame.Body)
	case frame.Type == packet.TypeUnsubscribe:
		return c.handleUnsubscribe(frame.Body)
	case frame.Type == packet.TypeDisconnect:
		return c.handleDisconnect(frame.Body)
	}
	return reason.New(reason.ProtocolError, fmt.Sprintf("a connected client must not send %v", frame.Type))
}

// queueResponse queues the packet that encode appends. handlePackets flushes all responses together.
func (c *conn) queueResponse(encode func([]byte) []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writableLocked() {
		c.encoded = encode(c.ensureBuffer())
		c.needsFlush = true
	}
}

func (c *conn) handleConnect(body []byte) error {
	s := c.server
	request, err := packet.DecodeConnect(body)
	c.mu.Lock()
	c.encoder = packet.Encoder{Version: request.Version, MaxSize: int(request.MaxPacketSize), NoProblemInfo: request.NoProblemInfo}
	c.mu.Unlock()
	info := request.Info
	switch {
	case err != nil:
		return err
	case info.V311 && s.options.RequireV5:
		return errVersion
	case request.HasAuthMethod:
		return errAuthMethod
	case info.Will != nil && info.Will.QoS > s.maxQoS:
		return errQoS
	}
	info.RemoteAddr = c.transport.RemoteAddr().String()
	info.BeforeWait = c.detachFromLoop
	if stream, ok := c.transport.(*stream); ok && stream.tlsConn != nil {
		info.TLS = new(stream.tlsConn.ConnectionState())
	}
	session, err := s.gateway.Connect(s.ctx, info, c)
	if err != nil {
		return err
	}
	c.keepAlive = time.Duration(request.KeepAlive) * time.Second
	c.stackGrown = true
	c.attachSession(session, packet.Connack{
		Terms: session.Terms(), AssignedID: info.ID == "", MaxQoS: s.maxQoS,
		MaxPacketSize: uint32(s.options.MaxPacketSize), TopicAliasMaximum: s.options.TopicAliases,
	})
	session.Ready()
	c.Flush()
	return nil
}

// attachSession sets c.session and queues connack in one critical section, so that no DISCONNECT precedes it.
func (c *conn) attachSession(session *mqttkube.Session, connack packet.Connack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session = session
	if !c.closing.Load() {
		c.encoded = c.encoder.Connack(c.ensureBuffer(), connack)
	}
	if c.pendingDisconnect != nil {
		c.startCloseLocked(c.pendingDisconnect, true)
	}
}

func (c *conn) handleSubscribe(body []byte) error {
	packetID, subscriptions, err := packet.DecodeSubscribe(c.encoder.Version, body)
	if err != nil {
		return err
	}
	for i := range subscriptions {
		subscriptions[i].QoS = min(subscriptions[i].QoS, c.server.maxQoS)
	}
	grants := c.session.Subscribe(c.server.ctx, subscriptions...)
	c.queueResponse(func(dst []byte) []byte { return c.encoder.Suback(dst, packetID, grants) })
	c.session.Ready()
	c.stackGrown = true
	return nil
}

func (c *conn) handleUnsubscribe(body []byte) error {
	packetID, filters, err := packet.DecodeUnsubscribe(c.encoder.Version, body)
	if err != nil {
		return err
	}
	existed := make([]bool, len(filters))
	for i, filter := range filters {
		existed[i] = c.session.Unsubscribe(filter)
	}
	c.queueResponse(func(dst []byte) []byte { return c.encoder.Unsuback(dst, packetID, existed) })
	return nil
}

func (c *conn) handleDisconnect(body []byte) error {
	request, err := packet.DecodeDisconnect(c.encoder.Version, body)
	if err == nil && request.HasSessionExpiry {
		err = c.session.SetExpiry(request.SessionExpiry)
	}
	if err != nil {
		return err
	}
	var cause error
	if request.Code != reason.Success { // only 0x00 discards the will [MQTT-3.14.4-3]
		cause = request.Code
	}
	c.session.Detach(cause)
	c.startClose(cause, false)
	return nil
}

// aliasTable holds a client's topic aliases.
type aliasTable struct {
	topics     map[uint16][]byte
	totalBytes int
}

// resolveTopic returns the topic of a PUBLISH that has an alias. A non-empty topic sets the alias.
func (t *aliasTable) resolveTopic(alias uint16, topic []byte, maxAlias uint16) ([]byte, error) {
	stored := t.topics[alias]
	switch {
	case alias > maxAlias:
		return nil, reason.New(reason.TopicAliasInvalid, fmt.Sprintf("Topic Alias %d is above the Topic Alias Maximum, %d", alias, maxAlias))
	case len(topic) == 0 && stored == nil:
		return nil, reason.New(reason.ProtocolError, fmt.Sprintf("Topic Alias %d was never set on this connection", alias))
	case len(topic) == 0 || bytes.Equal(topic, stored):
		return stored, nil
	case t.topics == nil:
		t.topics = map[uint16][]byte{}
	}
	t.totalBytes += len(topic) - len(stored)
	if t.totalBytes > maxAliasBytes {
		return nil, errAliasBytes
	}
	t.topics[alias] = bytes.Clone(topic)
	return topic, nil
}
