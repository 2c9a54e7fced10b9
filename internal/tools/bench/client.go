//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// client is one MQTT connection. Its reader goroutine does all the work that results
// from a read, including publishing, so no goroutine has to wake another.
type client struct {
	run     *benchmarkRun
	id      string
	conn    *connection
	encoder packet.Encoder
	role

	// granted receives a value for the CONNACK and for each SUBACK.
	granted chan struct{}
	// receiveMaximum comes from the CONNACK, and is set before the send on granted.
	receiveMaximum int
	// controlSender is used by the workload's goroutine, and ackSender by the reader.
	controlSender, ackSender *sender
	// disconnecting means that the end of the connection is expected. The reader closes closed when it exits.
	disconnecting atomic.Bool
	closed        chan struct{}

	// Only the reader uses the remaining fields. finishRead resets output, ackCount and advancedCursors.
	output          []byte
	message         mqttkube.Publication
	ackCount        uint32
	responseCount   uint32
	advancedCursors []*cursor
	latencyBatch    latencyBatch
}

// role determines how a client handles the packets that it receives.
type role struct {
	// flow is the flow that the client publishes, if any.
	flow *flow
	// cursors track the flows that the client receives, which have consecutive indexes.
	cursors []*cursor
	// isResponder makes the client respond to each message.
	isResponder bool
}

const (
	// keepAliveSeconds is longer than any run, so no client has to send PINGREQ.
	keepAliveSeconds = 3600
	// maxPipelined limits the number of unacknowledged SUBSCRIBE packets.
	maxPipelined = 16
)

var (
	errUnexpectedMessage = errors.New("received a message for another subscriber")
	errUnexpectedPacket  = errors.New("unexpected packet")
	notExecutedProperty  = props.Block(nil).AppendUser(props.KeyExecuted, "false")
)

// connectClient returns when the broker has accepted the client. The connection closes when the run ends.
func (r *benchmarkRun) connectClient(name string, role role) (*client, error) {
	address := r.address
	if role.flow != nil && r.publisherAddress != nil {
		address = r.publisherAddress
	}
	conn, err := dial(r.ctx, address, r.tlsConfig)
	if err != nil {
		return nil, err
	}
	c := &client{
		run: r, id: "bench-" + r.runID + "-" + name, conn: conn, encoder: packet.Encoder{Version: r.version()}, role: role,
		granted: make(chan struct{}, maxPipelined), controlSender: conn.newSender(), ackSender: conn.newSender(), closed: make(chan struct{}),
	}
	stopAfterFunc := context.AfterFunc(r.ctx, func() { _ = conn.Close() })
	r.goroutines.Go(func() {
		defer close(c.closed)
		defer conn.Close()
		defer stopAfterFunc()
		if err := conn.readLoop(c.consume); !c.disconnecting.Load() {
			r.fail(fmt.Errorf("client %s: %w", name, err))
		}
	})
	// Receive Maximum is not set: with any value, mochi slows down and can deadlock.
	info := mqttkube.ClientInfo{ID: c.id, CleanStart: true, Username: r.username, Password: r.password}
	return c, c.sendAndWait(c.encoder.Connect(nil, packet.Connect{Info: info, KeepAlive: keepAliveSeconds}), 1)
}

// sendAndWait sends packetCount CONNECT or SUBSCRIBE packets, and waits until the broker has granted all of them.
func (c *client) sendAndWait(packets []byte, packetCount int) error {
	if err := c.controlSender.send(packets); err != nil {
		return err
	}
	for range packetCount {
		select {
		case <-c.granted:
			c.run.unmeasuredProgress.Add(1)
		case <-c.run.ctx.Done():
			return context.Cause(c.run.ctx)
		}
	}
	return nil
}

func (c *client) subscribe(subscriptions ...mqttkube.Subscription) error {
	return c.sendAndWait(c.encoder.Subscribe(nil, 1, subscriptions...), 1)
}

func (c *client) consume(data []byte) (consumed int, err error) {
	c.latencyBatch.receivedAt = readClock()
	for {
		frame, size, err := packet.Next(data[consumed:], 0)
		if err != nil {
			return 0, err
		}
		if size == 0 || size > len(data)-consumed {
			return consumed, c.finishRead()
		}
		consumed += size
		switch {
		case frame.Type == packet.TypePublish:
			err = c.handlePublish(frame)
		case frame.Type >= packet.TypePuback && frame.Type <= packet.TypePubcomp:
			err = c.handleAck(frame)
		default:
			err = c.handleControlPacket(frame)
		}
		if err != nil {
			return 0, err
		}
	}
}

// finishRead sends the buffered output, and refills the windows of the flows that have advanced.
func (c *client) finishRead() error {
	c.latencyBatch.flush(&c.run.latencies)
	err := c.ackSender.send(c.output)
	c.output = c.output[:0]
	if c.ackCount > 0 && err == nil {
		err = c.flow.advance(c.ackCount, nil)
		c.ackCount = 0
	}
	for _, advanced := range c.advancedCursors {
		advanced.reportPending = false
		if err == nil {
			err = advanced.flow.advance(0, advanced)
		}
	}
	c.advancedCursors = c.advancedCursors[:0]
	return err
}

func (c *client) handlePublish(frame packet.Frame) error {
	m := &c.message
	if _, err := packet.DecodeDelivery(c.encoder.Version, frame, m); err != nil {
		return err
	}
	if m.QoS != c.run.qos {
		return fmt.Errorf("received a message with QoS %d, not %d", m.QoS, c.run.qos)
	}
	if m.QoS > 0 {
		c.appendAck(reason.Puback+reason.Packet(m.QoS-1), m.ID)
	}
	// A client without a flow is a subscriber. A client with a flow receives only the responses to its requests.
	switch {
	case c.isResponder:
		c.appendResponse(m)
		return nil
	case c.flow == nil && len(m.Payload) != c.run.payloadSize:
		return fmt.Errorf("received a payload of %d bytes, not %d", len(m.Payload), c.run.payloadSize)
	case c.flow == nil && len(m.Properties) < c.run.propertyBytes:
		return fmt.Errorf("received %d bytes of properties, expected at least %d", len(m.Properties), c.run.propertyBytes)
	case c.flow == nil:
		return c.recordDelivery(m.Payload)
	case bytes.Contains(m.Properties, notExecutedProperty):
		properties, _ := m.Properties.Decode() // DecodeDelivery has validated them
		return fmt.Errorf("a request failed: %v", properties.User)
	}
	_, correlationData := packet.RequestProperties(m.Properties)
	return c.recordDelivery(correlationData)
}

// recordDelivery checks the sequence number of the messageHeader at the start of data, and records its latency.
func (c *client) recordDelivery(data []byte) error {
	if len(data) < messageHeaderSize || len(c.cursors) == 0 {
		return errUnexpectedMessage
	}
	header := decodeMessageHeader(data)
	cursorIndex := header.flowIndex - c.cursors[0].flow.index
	if cursorIndex >= uint32(len(c.cursors)) {
		return errUnexpectedMessage
	}
	cursor := c.cursors[cursorIndex]
	if !cursor.reportPending {
		cursor.reportPending = true
		c.advancedCursors = append(c.advancedCursors, cursor)
	}
	c.latencyBatch.add(header.sentAt, &c.run.latencies)
	if header.sequence == cursor.next && cursor.receivedEarly == nil {
		cursor.next++
		return nil
	}
	return cursor.recordOutOfOrder(header.sequence)
}

// appendResponse echoes the payload of a query. The response to a command is empty.
func (c *client) appendResponse(request *mqttkube.Publication) {
	topic, correlationData := packet.RequestProperties(request.Properties)
	const correlationDataID = 0x09
	var buffer [128]byte
	properties := append(buffer[:0], correlationDataID, byte(len(correlationData)>>8), byte(len(correlationData)))
	response := mqttkube.Delivery{
		Topic: unsafe.String(unsafe.SliceData(topic), len(topic)), QoS: request.QoS, ID: toPacketID(c.responseCount),
		Properties: append(properties, correlationData...),
	}
	if c.run.pattern == "queries" {
		response.Payload = request.Payload
	}
	c.responseCount++
	c.output, _ = c.encoder.PublishHeader(c.output, &response)
	c.output = append(c.output, response.Payload...)
}

func (c *client) appendAck(packetType reason.Packet, id uint16) {
	c.output = c.encoder.Ack(c.output, mqttkube.Ack{Packet: packetType, ID: id})
}

func (c *client) handleAck(frame packet.Frame) error {
	if len(frame.Body) > 2 && !reason.Code(frame.Body[2]).Failed() {
		frame.Body = frame.Body[:2] // accept any success code: mochi's PUBACK has one that MQTT does not allow
	}
	ack, err := packet.DecodeAck(c.encoder.Version, frame)
	switch {
	case err != nil:
		return err
	case ack.Err != nil:
		return fmt.Errorf("%v: %w", frame.Type, ack.Err)
	case frame.Type == packet.TypePubrec || frame.Type == packet.TypePubrel:
		c.appendAck(ack.Packet+1, ack.ID)
	case c.flow != nil:
		c.ackCount++
	}
	return nil
}

// handleControlPacket handles CONNACK, SUBACK and DISCONNECT.
func (c *client) handleControlPacket(frame packet.Frame) error {
	var failure error
	switch version := c.encoder.Version; frame.Type {
	case packet.TypeConnack:
		connack, err := packet.DecodeConnack(version, frame.Body)
		c.receiveMaximum = int(cmp.Or(connack.Terms.ReceiveMaximum, 65535))
		failure = cmp.Or(err, connack.Err)
	case packet.TypeSuback:
		_, grants, err := packet.DecodeSuback(version, frame.Body)
		failure = err
		for _, grant := range grants {
			failure = cmp.Or(failure, grant.Err)
		}
	case packet.TypeDisconnect:
		disconnect, err := packet.DecodeDisconnect(version, frame.Body)
		failure = cmp.Or(err, error(disconnect.Code))
	default:
		failure = errUnexpectedPacket
	}
	if failure == nil {
		select {
		case c.granted <- struct{}{}:
			return nil
		default:
			failure = errUnexpectedPacket
		}
	}
	return fmt.Errorf("%v: %w", frame.Type, failure)
}
