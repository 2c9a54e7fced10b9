package mochi

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	mqtt "github.com/mochi-mqtt/server/v2"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	maxQueuedBytes    = 64 << 10    // at this size of the queued batch, Deliver returns ErrFull
	maxQueuedAckBytes = 256 << 10   // at this size of its acknowledgements, reading from the client pauses
	closeTimeout      = time.Second // how long a closing connection has to write its last packets
)

// clientConn connects a mochi client to its Session, and is the Outbox of that Session.
// It has its own write queue, because mochi's drops packets when it is full.
type clientConn struct {
	hook        *hook
	client      *mqtt.Client
	session     *mqttkube.Session
	encoder     packet.Encoder
	flushSignal chan struct{}
	// endHandshake closes handshakeDone, once CONNACK has been sent or never will be.
	endHandshake              func()
	handshakeDone, writerDone chan struct{}
	successor                 atomic.Pointer[clientConn] // a later connection with the same client id

	// Only mochi's reader goroutine uses these fields.
	publishBuffer [1]mqttkube.Publication // avoids an allocation for each Session.Publish
	filterResults []filterResult

	writeMu sync.Mutex // held from taking a batch until it is written; locked before mu

	mu         sync.Mutex
	queued     *batch
	full       bool  // Deliver has returned ErrFull, so the gateway waits for Session.Ready
	closeCause error // set by Disconnect; nothing is queued afterwards
	closeTimer *time.Timer
}

// batch is a sequence of encoded packets, with the positions of its PUBLISH packets.
type batch struct {
	encoded    []byte
	deliveries []deliverySpan
	ackBytes   int
}

type deliverySpan struct {
	start, end int // offsets in batch.encoded
	topic      string
	packetID   uint16
	qos        byte
}

var batchPool = sync.Pool{New: func() any { return new(batch) }}

func newClientConn(h *hook, client *mqtt.Client) *clientConn {
	p := &client.Properties.Props
	c := &clientConn{
		hook: h, client: client,
		flushSignal: make(chan struct{}, 1), handshakeDone: make(chan struct{}), writerDone: make(chan struct{}),
		encoder: packet.Encoder{
			Version: packet.Version(client.Properties.ProtocolVersion), MaxSize: int(p.MaximumPacketSize),
			NoProblemInfo: p.RequestProblemInfoFlag && p.RequestProblemInfo == 0,
		},
	}
	c.endHandshake = sync.OnceFunc(func() { close(c.handshakeDone) })
	return c
}

func (c *clientConn) ensureBatchLocked() *batch {
	if c.queued == nil {
		c.queued = batchPool.Get().(*batch)
	}
	return c.queued
}

func (c *clientConn) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeCause != nil {
		return 0, mqttkube.ErrFull
	}
	b := c.ensureBatchLocked()
	if len(b.encoded) >= maxQueuedBytes {
		c.full = true
		c.Flush()
		return 0, mqttkube.ErrFull
	}
	for i := range deliveries {
		d, start := &deliveries[i], len(b.encoded)
		withHeader, fits := c.encoder.PublishHeader(b.encoded, d)
		if !fits {
			return i, reason.PacketTooLarge
		}
		b.encoded = append(withHeader, d.Payload...)
		b.deliveries = append(b.deliveries, deliverySpan{start: start, end: len(b.encoded), topic: d.Topic, packetID: d.ID, qos: d.QoS})
	}
	return len(deliveries), nil
}

func (c *clientConn) Acknowledge(ack mqttkube.Ack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeCause == nil {
		b := c.ensureBatchLocked()
		withAck := c.encoder.Ack(b.encoded, ack)
		b.ackBytes += len(withAck) - len(b.encoded)
		b.encoded = withAck
	}
}

func (c *clientConn) Flush() { wait.Notify(c.flushSignal) }

func (c *clientConn) Disconnect(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeCause == nil {
		c.closeCause = cause
		c.closeTimer = time.AfterFunc(closeTimeout, func() { c.client.Stop(cause) })
		c.Flush()
	}
}

// disconnectAndWait closes the connection before mochi does, so that the queued packets are written.
func (c *clientConn) disconnectAndWait(cause error) {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if errors.Is(cause, reason.ServerShuttingDown) {
		c.session.Drain(ctx)
	}
	c.Disconnect(cause)
	wait.ForSignal(ctx, c.writerDone)
}

// runWriter writes the queued packets until Disconnect, and then closes the connection.
func (c *clientConn) runWriter() {
	c.waitForHandshake()
	var cause error
	for cause == nil {
		<-c.flushSignal
		c.mu.Lock()
		cause = c.closeCause
		c.mu.Unlock()
		c.writeQueued()
	}
	c.writeMu.Lock()
	c.writePackets(c.encoder.Disconnect(nil, cause))
	c.client.Stop(cause)
	c.writeMu.Unlock()
	c.closeTimer.Stop()
	c.session.Detach(cause)
	close(c.writerDone)
}

// waitForHandshake polls, because mochi calls no hook when it fails to write CONNACK.
func (c *clientConn) waitForHandshake() {
	for {
		select {
		case <-c.handshakeDone:
			return
		case <-time.After(closeTimeout / 10):
			if c.client.Closed() {
				c.Disconnect(errConnectionLost)
				c.endHandshake()
				c.hook.conns.Delete(c.client)
			}
		}
	}
}

// writeQueued writes the queued batch. It blocks for as long as the client does not read.
func (c *clientConn) writeQueued() {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.mu.Lock()
	b, wasFull := c.queued, c.full
	c.queued, c.full = nil, false
	c.mu.Unlock()
	if wasFull {
		c.session.Ready()
	}
	if b == nil {
		return
	}
	c.writePackets(c.removeDeniedDeliveries(b))
	if cap(b.encoded) <= 4*maxQueuedBytes {
		clear(b.deliveries)
		*b = batch{encoded: b.encoded[:0], deliveries: b.deliveries[:0]}
		batchPool.Put(b)
	}
}

// removeDeniedDeliveries returns b.encoded without the deliveries that the server's access hooks deny,
// and rejects those on the client's behalf. The hooks may block, so Deliver cannot call them.
func (c *clientConn) removeDeniedDeliveries(b *batch) []byte {
	writeOffset, readOffset, sentCount := 0, 0, len(b.deliveries)
	for _, d := range b.deliveries {
		if c.hook.serverHooks.OnACLCheck(c.client, d.topic, false) {
			continue
		}
		writeOffset += copy(b.encoded[writeOffset:], b.encoded[readOffset:d.start])
		readOffset = d.end
		sentCount--
		if d.qos > 0 {
			ackType := [...]reason.Packet{1: reason.Puback, 2: reason.Pubrec}[d.qos]
			c.session.Acknowledge(mqttkube.Ack{Packet: ackType, ID: d.packetID, Err: reason.NotAuthorized})
		}
	}
	atomic.AddInt64(&c.hook.server.Info.MessagesSent, int64(sentCount))
	if readOffset == 0 {
		return b.encoded
	}
	return append(b.encoded[:writeOffset], b.encoded[readOffset:]...)
}

// writePackets writes whole packets, under the lock that mochi holds for its own writes.
func (c *clientConn) writePackets(encoded []byte) {
	if len(encoded) == 0 || c.client.Closed() {
		return
	}
	c.client.Lock()
	n, err := c.client.Net.Conn.Write(encoded)
	c.client.Unlock()
	atomic.AddInt64(&c.hook.server.Info.BytesSent, int64(n))
	// mochi's reader detects any other error itself, after it has read the packets that arrived earlier.
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.client.Stop(err)
	}
}

// limitQueuedAcks blocks mochi's reader while too many acknowledgements are queued for a client that
// does not read. Deliveries do not count, because a client may write before it reads them.
func (c *clientConn) limitQueuedAcks() {
	c.mu.Lock()
	overLimit := c.queued != nil && c.queued.ackBytes >= maxQueuedAckBytes
	c.mu.Unlock()
	if overLimit {
		c.writeQueued()
	}
}
