package sidecar

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
)

const (
	maxBacklogBytes = 32 << 20 // at this size of the backlog, reading from the broker pauses
	messageOverhead = 256      // the estimated memory of an importedMessage without its contents
)

// importedMessage is a message from the broker.
type importedMessage struct {
	mqttkube.Publication
	brokerPacketID  uint16 // the packet id to acknowledge; zero at QoS 0, and after its connection has ended
	size            int    // the estimated memory when it was received
	expiresAt       time.Time
	isRequest       bool
	noRetry         bool // it is a request that was received at QoS 0, and so does not wait for the bus
	isErrorResponse bool // the request was rejected, and Publication is now the response that says so
	done            bool // it must not be passed to the gateway, or not again
}

// backlog holds the imports that are not yet both done and acknowledged, in the broker's order.
type backlog struct {
	mu       sync.Mutex
	changed  sync.Cond
	messages []*importedMessage
	bytes    int
	// closing means that the connection is ending, so waitForCapacity does not block. Instead, add
	// sets overflowed at the limit, and discards all later messages, which the broker will resend.
	closing, overflowed bool
}

func (b *backlog) add(message *importedMessage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.overflowed = b.overflowed || b.closing && b.bytes >= maxBacklogBytes
	if !b.overflowed {
		b.messages = append(b.messages, message)
		b.bytes += message.size
		b.changed.Broadcast()
	}
}

// waitForMessages waits until the backlog is not empty, and returns its messages without removing
// them. It returns nil if ctx has ended. Only the caller accesses them until the next connection.
func (b *backlog) waitForMessages(ctx context.Context) []*importedMessage {
	b.mu.Lock()
	defer b.mu.Unlock()
	wait.Until(ctx, &b.changed, func() bool { return len(b.messages) > 0 })
	if ctx.Err() != nil {
		return nil
	}
	return b.messages
}

func (b *backlog) removeOldest(count int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, message := range b.messages[:count] {
		b.bytes -= message.size
	}
	clear(b.messages[:count])
	b.messages = b.messages[count:]
	b.changed.Broadcast()
}

func (b *backlog) waitForCapacity(ctx context.Context) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wait.Until(ctx, &b.changed, func() bool { return b.bytes < maxBacklogBytes || b.closing })
}

func (b *backlog) unblockReader() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closing = true
	b.changed.Broadcast()
}

// resetForConnection removes the messages that the broker will resend on a new connection.
// If sessionPresent is false, the backlog has the only copies, and keeps them.
func (b *backlog) resetForConnection(sessionPresent bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.messages = slices.DeleteFunc(b.messages, func(m *importedMessage) bool { return sessionPresent && m.brokerPacketID != 0 })
	b.bytes, b.closing, b.overflowed = 0, false, false
	for _, message := range b.messages {
		message.brokerPacketID = 0
		b.bytes += message.size
	}
}
