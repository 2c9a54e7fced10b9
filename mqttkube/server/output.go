package server

import (
	"sync"

	"github.com/mqttkube/bridge/internal/netpoll"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	// deliveryLimit is the number of queued bytes from which Deliver returns ErrFull.
	deliveryLimit = netpoll.ReadSize
	// responseLimit is the size of the current chunk from which the client is no longer read.
	responseLimit = 3 * deliveryLimit
	// largePayloadSize is the size from which Deliver avoids copying a payload.
	largePayloadSize = 64 << 10
)

var errDeliveryTooLarge = reason.New(reason.PacketTooLarge, "the message is larger than the client's Maximum Packet Size")

var writeBufferPool = sync.Pool{New: func() any { return new([]byte) }}

// outputQueue holds the packets that a connection has to write. It is guarded by conn.mu.
type outputQueue struct {
	// chunk is the current chunk, to which packets are appended.
	chunk
	// sealed holds the chunks that precede the current one. Each ends with a large payload.
	sealed      []chunk
	sealedBytes int
	// writing means that a goroutine is responsible for writing all queued bytes.
	writing bool
	// full means that Deliver has returned ErrFull, so the gateway waits for Session.Ready.
	full bool
	// writeFailed is set after a write error, and writeClosed after transport.CloseWrite.
	writeFailed, writeClosed bool

	// flushCount is the number of flushes that the next write combines.
	flushCount int32
	// directFlushes is how many flushes skip coalescing after each attempt at it; see flushLocked.
	directFlushes, directFlushesLeft uint8
}

// chunk is a pooled buffer of encoded packets, followed by the last packet's payload if that is not copied.
type chunk struct {
	encoded []byte
	pooled  *[]byte
	payload []byte
}

// ensureBuffer returns encoded, after taking a buffer from the pool if the chunk has none.
func (k *chunk) ensureBuffer() []byte {
	if k.pooled == nil {
		k.pooled = writeBufferPool.Get().(*[]byte)
		k.encoded = (*k.pooled)[:0]
	}
	return k.encoded
}

func (k *chunk) releaseBuffer() {
	if k.pooled != nil && cap(k.encoded) <= responseLimit {
		*k.pooled = k.encoded
		writeBufferPool.Put(k.pooled)
	}
}

func (q *outputQueue) queuedBytes() int { return len(q.encoded) + q.sealedBytes }

func (q *outputQueue) takeChunk() chunk {
	current := q.chunk
	q.chunk = chunk{}
	q.flushCount = 0
	return current
}

// sealChunk ends the current chunk with payload, which is not copied.
func (q *outputQueue) sealChunk(payload []byte) {
	q.payload = payload
	q.sealedBytes += len(q.encoded) + len(payload)
	q.sealed = append(q.sealed, q.takeChunk())
}

// writableLocked reports whether more packets may be queued.
func (c *conn) writableLocked() bool { return !c.writeFailed && !c.closing.Load() }

// Deliver implements mqttkube.Outbox.
func (c *conn) Deliver(deliveries []mqttkube.Delivery) (queuedCount int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queuedBytes() >= deliveryLimit {
		c.flushLocked()
	}
	if c.queuedBytes() >= deliveryLimit || !c.writableLocked() {
		c.full = true
		return 0, mqttkube.ErrFull
	}
	encoded := c.ensureBuffer()
	for i := range deliveries {
		delivery := &deliveries[i]
		var fits bool
		encoded, fits = c.encoder.PublishHeader(encoded, delivery)
		if !fits {
			err = errDeliveryTooLarge
			break
		}
		queuedCount++
		if len(delivery.Payload) < largePayloadSize {
			encoded = append(encoded, delivery.Payload...)
			continue
		}
		c.encoded = encoded
		c.queueLargePayloadLocked(delivery)
		encoded = c.ensureBuffer()
	}
	c.encoded = encoded
	if len(encoded) == 0 {
		c.releaseBuffer()
		c.chunk = chunk{}
	}
	return queuedCount, err
}

// queueLargePayloadLocked queues a stable payload by reference. It writes a borrowed
// payload directly to the socket if it can, and copies only the part that was not sent.
func (c *conn) queueLargePayloadLocked(delivery *mqttkube.Delivery) {
	encoded, payload := c.encoded, delivery.Payload
	switch {
	case delivery.Stable:
		c.sealChunk(payload)
		return
	case c.socket != nil && !c.writing && len(c.sealed) == 0:
		encoded, payload, _ = c.socket.TryWrite(encoded, payload)
	}
	c.encoded = append(c.encoded[:copy(c.encoded, encoded)], payload...)
	if len(c.encoded) > 2*deliveryLimit {
		c.sealChunk(nil) // so that the payload does not count toward responseLimit
	}
}

// Acknowledge implements mqttkube.Outbox.
func (c *conn) Acknowledge(ack mqttkube.Ack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writableLocked() {
		c.encoded = c.encoder.Ack(c.ensureBuffer(), ack)
	}
}

// waitForOutputCapacity blocks the reader, which bounds the responses to a client that does not read.
func (c *conn) waitForOutputCapacity() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.encoded) >= responseLimit && c.writableLocked() {
		c.detachFromLoop()
		c.changed.Wait()
	}
}
