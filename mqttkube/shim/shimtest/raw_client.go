package shimtest

import (
	"bufio"
	"cmp"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/eclipse/paho.golang/packets"
)

// rawClient is a packet-level MQTT client. It sends and acknowledges nothing unless the case tells it to.
type rawClient struct {
	client
	version version
	socket  net.Conn
	connack *packets.Connack
	// incoming carries the decoded packets, and is closed when the connection ends.
	incoming chan packets.Packet
	// buffered holds the deliveries that arrived while the client waited for another packet.
	buffered     []message
	lastPacketID uint16
}

// dialRaw returns a client that has not yet sent CONNECT.
func (g *testGateway) dialRaw(v version) *rawClient {
	c := &rawClient{version: v, socket: g.dialHost(), incoming: make(chan packets.Packet)}
	c.client = client{driver: c, t: g.t, id: "the client"}
	go func() {
		defer close(c.incoming)
		reader := bufio.NewReader(c.socket)
		for {
			p, err := v.decodePacket(reader)
			if err != nil {
				return
			}
			select {
			case c.incoming <- p:
			case <-g.t.Context().Done():
				return
			}
		}
	}()
	return c
}

// connect returns a client whose CONNECT was accepted. An empty options.clientID means a new id.
func (g *testGateway) connect(options connectOptions) *rawClient {
	options.clientID = cmp.Or(options.clientID, g.t.newClientID())
	c := g.dialRaw(options.version)
	c.id = options.clientID
	g.t.expectCode("CONNACK", c.tryConnect(options.toPacket()), 0)
	return c
}

// resumeSession connects, and expects Session Present.
func (g *testGateway) resumeSession(options connectOptions) *rawClient {
	c := g.connect(options)
	g.t.Require(c.connack.SessionPresent, "the session of %s is not present", options.clientID)
	return c
}

// connectConsumer connects a client that consumes the queue "orders".
func (g *testGateway) connectConsumer(options connectOptions) *rawClient {
	c := g.connect(options)
	c.subscribe("$share/g/queues/orders", 1)
	return c
}

// connectResponder connects a client that subscribes to filter, which starts with $serve.
func (g *testGateway) connectResponder(filter string) *rawClient {
	g.t.skipUnlessRespond()
	c := g.connect(connectOptions{})
	c.subscribe(filter, 1)
	return c
}

func (c *rawClient) tryConnect(connect *packets.Connect) ackResult {
	c.sendPackets(connect)
	p := c.readPacket("CONNACK")
	if p == nil {
		return ackResult{code: connectionClosed}
	}
	c.connack = c.requireType[*packets.Connack](p)
	return makeAckResult(c.connack.ReasonCode, c.connack.Properties)
}

func (c *rawClient) encodePacket(p packets.Packet) []byte {
	wire, err := c.version.encodePacket(p)
	c.t.RequireNoError("encoding a packet", err)
	return wire
}

// sendPackets sends batch in a single write.
func (c *rawClient) sendPackets(batch ...packets.Packet) {
	var wire []byte
	for _, p := range batch {
		wire = append(wire, c.encodePacket(p)...)
	}
	c.writeBytes(wire)
}

// writeBytes ignores errors, because the next read reports a broken connection.
func (c *rawClient) writeBytes(wire []byte) {
	_ = c.socket.SetWriteDeadline(time.Now().Add(c.t.Timeout))
	_, _ = c.socket.Write(wire)
}

// sendMessage sends a PUBLISH, and does not wait for its acknowledgement.
func (c *rawClient) sendMessage(m message) { c.sendPackets(m.toPacket()) }

func (c *rawClient) sendAck(packetType byte, id uint16, code reasonCode) {
	c.sendPackets(ack{packetType: packetType, id: id, result: ackResult{code: code}}.toPacket())
}

func (c *rawClient) newPacketID() uint16 {
	c.lastPacketID = c.lastPacketID%0xFFFF + 1
	return c.lastPacketID
}

// readPacket returns the next packet that is not a PUBLISH, or nil if the connection
// has ended. description names the expected packet if the read times out.
func (c *rawClient) readPacket(description string) packets.Packet {
	for {
		p := c.t.Receive(description+" for "+c.id, c.incoming)
		delivery, ok := p.(*packets.Publish)
		if !ok {
			return p
		}
		c.buffered = append(c.buffered, toMessage(delivery))
	}
}

func describePacket(p packets.Packet) string {
	if p == nil {
		return connectionClosed.String()
	}
	if a, ok := toAck(p); ok {
		return a.String()
	}
	if d, ok := p.(*packets.Disconnect); ok {
		return fmt.Sprintf("DISCONNECT %v %s", reasonCode(d.ReasonCode), derefOrZero(d.Properties).ReasonString)
	}
	return fmt.Sprintf("%T", p)
}

// requireType returns p as a P, and fails the case if it has another type.
func (c *rawClient) requireType[P packets.Packet](p packets.Packet) P {
	typed, ok := p.(P)
	if !ok {
		c.t.Fatalf("%s got %s, expected %T", c.id, describePacket(p), typed)
	}
	return typed
}

// expectPacket returns the result of readPacket, which must be a P.
func (c *rawClient) expectPacket[P packets.Packet]() P {
	return c.requireType[P](c.readPacket(fmt.Sprintf("%T", *new(P))))
}

// receiveAck returns the result in the next packet, which must have packetType and id.
func (c *rawClient) receiveAck(packetType byte, id uint16) ackResult {
	p := c.readPacket("an acknowledgement")
	if p == nil {
		return ackResult{code: connectionClosed}
	}
	got, _ := toAck(p)
	if got.packetType != packetType || got.id != id {
		c.t.Fatalf("%s got %s, expected %s %d", c.id, describePacket(p), packets.NewControlPacket(packetType).PacketType(), id)
	}
	return got.result
}

func (c *rawClient) expectAck(packetType byte, id uint16, expected reasonCode) {
	c.t.expectCode("the acknowledgement", c.receiveAck(packetType, id), expected)
}

// ping sends PINGREQ and expects PINGRESP next. That proves that the host has read
// every earlier packet, and has sent no acknowledgement that the case has not read.
func (c *rawClient) ping() {
	c.sendPackets(&packets.Pingreq{})
	c.expectPacket[*packets.Pingresp]()
}

// expectNoDelivery checks that no unread delivery arrives before the response to a ping.
func (c *rawClient) expectNoDelivery() {
	c.ping()
	c.t.Require(len(c.buffered) == 0, "%s got %v, expected no delivery", c.id, c.buffered)
}

// trySubscribeAll sends one SUBSCRIBE, and returns the result for each filter.
func (c *rawClient) trySubscribeAll(properties packets.Properties, filters ...packets.SubOptions) (results []ackResult) {
	id := c.newPacketID()
	c.sendPackets(&packets.Subscribe{PacketID: id, Properties: &properties, Subscriptions: filters})
	suback := c.expectPacket[*packets.Suback]()
	c.t.Require(suback.PacketID == id && len(suback.Reasons) == len(filters),
		"got SUBACK %d with the codes %x, expected SUBACK %d with %d codes", suback.PacketID, suback.Reasons, id, len(filters))
	for _, code := range suback.Reasons {
		results = append(results, makeAckResult(code, suback.Properties))
	}
	return results
}

// subscribeWithOptions subscribes to filter, and expects its QoS to be granted. A subscriptionID of zero means none.
func (c *rawClient) subscribeWithOptions(subscriptionID int, filter packets.SubOptions) {
	results := c.trySubscribeAll(packets.Properties{SubscriptionIdentifier: omitZero(subscriptionID)}, filter)
	c.t.expectCode("SUBACK", results[0], reasonCode(filter.QoS))
}

func (c *rawClient) trySubscribe(filter string, qos byte) ackResult {
	return c.trySubscribeAll(packets.Properties{}, packets.SubOptions{Topic: filter, QoS: qos})[0]
}

// unsubscribe returns the codes in the UNSUBACK, which has none in MQTT 3.1.1.
func (c *rawClient) unsubscribe(filters ...string) []byte {
	c.sendPackets(&packets.Unsubscribe{PacketID: c.newPacketID(), Topics: filters})
	return c.expectPacket[*packets.Unsuback]().Reasons
}

func (c *rawClient) tryPublish(m message) ackResult {
	if m.QoS > 0 && m.ID == 0 {
		m.ID = c.newPacketID()
	}
	c.sendMessage(m)
	switch m.QoS {
	case 0:
		return ackResult{}
	case 1:
		return c.receiveAck(packets.PUBACK, m.ID)
	}
	if pubrec := c.receiveAck(packets.PUBREC, m.ID); pubrec.code != 0 {
		return pubrec
	}
	c.sendAck(packets.PUBREL, m.ID, 0)
	return c.receiveAck(packets.PUBCOMP, m.ID)
}

// publishPipelined publishes payloads at QoS 1 with up to 500 in flight, and expects the acknowledgements in order.
func (c *rawClient) publishPipelined(topic string, payloads ...string) {
	for window := range slices.Chunk(payloads, 500) {
		var batch []packets.Packet
		for i, payload := range window {
			batch = append(batch, message{Topic: topic, Payload: payload, QoS: 1, ID: uint16(i + 1)}.toPacket())
		}
		c.sendPackets(batch...)
		for i := range window {
			c.expectAck(packets.PUBACK, uint16(i+1), 0)
		}
	}
}

// receiveUnacked waits for the next delivery, and does not acknowledge it.
func (c *rawClient) receiveUnacked() message {
	if len(c.buffered) == 0 {
		return toMessage(c.requireType[*packets.Publish](c.t.Receive("a delivery to "+c.id, c.incoming)))
	}
	m := c.buffered[0]
	c.buffered = c.buffered[1:]
	return m
}

// expectUnacked is like receiveUnacked, and expects the delivery to have payload.
func (c *rawClient) expectUnacked(payload string) message {
	m := c.receiveUnacked()
	c.t.Require(m.Payload == payload, "%s got %v, expected %q", c.id, m, payload)
	return m
}

func (c *rawClient) receiveMessage() message {
	m := c.receiveUnacked()
	switch m.QoS {
	case 1:
		c.sendAck(packets.PUBACK, m.ID, 0)
	case 2:
		c.sendAck(packets.PUBREC, m.ID, 0)
		c.expectAck(packets.PUBREL, m.ID, 0)
		c.sendAck(packets.PUBCOMP, m.ID, 0)
	}
	return m
}

// receiveFromEither waits for a delivery to a or b, and returns it, unacknowledged, with its receiver.
func receiveFromEither(a, b *rawClient) (*rawClient, message) {
	for _, c := range [...]*rawClient{a, b} {
		if len(c.buffered) > 0 {
			return c, c.receiveUnacked()
		}
	}
	select {
	case p := <-a.incoming:
		return a, toMessage(a.requireType[*packets.Publish](p))
	case p := <-b.incoming:
		return b, toMessage(b.requireType[*packets.Publish](p))
	case <-time.After(a.t.Timeout):
		a.t.Fatalf("timeout after %v waiting for a delivery to %s or %s", a.t.Timeout, a.id, b.id)
		return nil, message{}
	}
}

// closeSocket closes the connection without sending DISCONNECT.
func (c *rawClient) closeSocket() { c.t.RequireNoError("closing the socket", c.socket.Close()) }

// disconnect sends DISCONNECT, and waits for the host to close the connection.
func (c *rawClient) disconnect() {
	c.sendPackets(&packets.Disconnect{})
	c.expectClosed()
}

func (c *rawClient) expectClosed() {
	p := c.readPacket("the end of the connection")
	c.t.Require(p == nil, "%s got %s, expected %v", c.id, describePacket(p), connectionClosed)
}

// expectDisconnect expects the host to close the connection. In MQTT 5 it must first send a
// DISCONNECT with one of codes, which is optional if codes includes connectionClosed.
func (c *rawClient) expectDisconnect(codes ...reasonCode) {
	if c.version == v5 {
		p := c.readPacket("DISCONNECT")
		if p == nil && slices.Contains(codes, connectionClosed) {
			return
		}
		got := reasonCode(c.requireType[*packets.Disconnect](p).ReasonCode)
		c.t.Require(slices.Contains(codes, got), "%s got %s, expected one of %v", c.id, describePacket(p), codes)
	}
	c.expectClosed()
}

// expectDisconnectOrClose is like expectDisconnect, but only a host with Features.DisconnectCodes must send DISCONNECT.
func (c *rawClient) expectDisconnectOrClose(codes ...reasonCode) {
	if !c.t.Features.DisconnectCodes {
		codes = append(codes, connectionClosed)
	}
	c.expectDisconnect(codes...)
}
