package server

import "runtime"

const (
	// coalesceLimit is the number of queued bytes from which a write is never delayed.
	coalesceLimit = 4 << 10
	// initialDirectFlushes precede the first attempt at coalescing, and at most maxDirectFlushes separate two.
	initialDirectFlushes = 16
	maxDirectFlushes     = 255
)

// Flush starts writing the queued packets. It defers a small write to the end of the event
// loop's iteration, or a subscriber of many publishers would get one write for each of them.
func (c *conn) Flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if size := c.queuedBytes(); size >= coalesceLimit || size > 0 && (c.socket == nil || !c.socket.DeferFlush()) {
		c.flushLocked()
	}
}

// flushLocked writes the queued bytes, which must not be empty, and releases c.mu while it does. If
// possible it writes on the calling goroutine, the shortest path from a publisher to a subscriber.
//
// Without a busy event loop to defer to, it periodically tries to coalesce small writes instead: it
// starts a writer that yields before it writes. It keeps doing so while that combines several flushes.
func (c *conn) flushLocked() {
	c.flushCount++
	if c.writing {
		return
	}
	c.writing = true
	coalesce := c.directFlushesLeft == 0 && c.queuedBytes() < coalesceLimit && (c.socket == nil || !c.socket.LoopBusy())
	c.directFlushesLeft = max(c.directFlushesLeft, 1) - 1
	if coalesce || c.socket == nil || len(c.sealed) > 0 {
		go c.runWriter(nil, coalesce)
		return
	}
	current := c.takeChunk()
	c.mu.Unlock()
	if unsent, _, _ := c.socket.TryWrite(current.encoded, nil); len(unsent) > 0 {
		c.mu.Lock()
		go c.runWriter([]chunk{{encoded: current.encoded[:0], pooled: current.pooled, payload: unsent}}, false)
		return
	}
	current.releaseBuffer()
	c.mu.Lock()
	c.writing = c.queuedBytes() > 0 || c.full || c.closing.Load()
	if c.writing {
		go c.runWriter(nil, false)
	}
}

// runWriter writes unsent and then all queued bytes, without a timeout. On a closing connection
// it then detaches the session, which need not wait for the client to close, and closes the write side.
func (c *conn) runWriter(unsent []chunk, coalesce bool) {
	if coalesce {
		runtime.Gosched()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if coalesce {
		c.adjustCoalescingLocked()
	}
	if len(unsent) > 0 {
		c.writeChunksLocked(unsent)
	}
	for c.queuedBytes() > 0 || c.full {
		chunks := c.sealed
		if chunks == nil {
			chunks = make([]chunk, 0, 1) // stays on the stack
		}
		c.sealed, c.sealedBytes = nil, 0
		c.writeChunksLocked(append(chunks, c.takeChunk()))
	}
	if !c.closing.Load() {
		c.writing = false
		return
	}
	session := c.session
	c.mu.Unlock()
	if session != nil {
		session.Detach(c.closeCause)
	}
	c.transport.CloseWrite()
	c.mu.Lock()
	c.writeClosed = true
	c.changed.Broadcast()
}

// adjustCoalescingLocked backs off exponentially from coalescing while it combines no flushes.
func (c *conn) adjustCoalescingLocked() {
	if c.flushCount > 1 {
		c.directFlushes = 0
	} else {
		c.directFlushes = uint8(min(4*int(c.directFlushes)+3, maxDirectFlushes))
	}
	c.directFlushesLeft = c.directFlushes
}

// writeChunksLocked writes chunks, and then resumes deliveries if the queue is no longer full.
// It releases c.mu during both. A write error does not close the connection: the reader gets
// an error too, after it has handled the packets that arrived before the failure.
func (c *conn) writeChunksLocked(chunks []chunk) {
	c.mu.Unlock()
	var err error
	for i := range chunks {
		if err == nil {
			err = c.transport.Write(chunks[i].encoded, chunks[i].payload)
		}
		chunks[i].releaseBuffer()
	}
	c.mu.Lock()
	c.changed.Broadcast()
	c.writeFailed = c.writeFailed || err != nil
	if !c.full || c.queuedBytes() >= deliveryLimit {
		return
	}
	c.full = false
	if session := c.session; c.writableLocked() {
		c.mu.Unlock()
		session.Ready()
		c.mu.Lock()
	}
}
