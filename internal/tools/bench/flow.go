//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/mqttkube/bridge/mqttkube"
)

// messageHeader identifies a message. It starts each payload, or is the Correlation Data of a request.
type messageHeader struct {
	flowIndex, sequence uint32
	sentAt              int64
}

const messageHeaderSize = 16

func decodeMessageHeader(b []byte) messageHeader {
	return messageHeader{
		flowIndex: binary.LittleEndian.Uint32(b), sequence: binary.LittleEndian.Uint32(b[4:]),
		sentAt: int64(binary.LittleEndian.Uint64(b[8:])),
	}
}

func (h messageHeader) encode(b []byte) {
	binary.LittleEndian.PutUint64(b[8:], uint64(h.sentAt))
	binary.LittleEndian.PutUint64(b, uint64(h.flowIndex)|uint64(h.sequence)<<32)
}

func toPacketID(sequence uint32) uint16 { return uint16(sequence%65535) + 1 }

// flow sends the numbered messages of one publisher, and tracks their acknowledgement and delivery.
type flow struct {
	index uint32

	mu                  sync.Mutex
	cursors             []*cursor
	sender              *sender
	running             bool
	window              uint32
	sentCount, ackCount uint32

	// batch holds the packets of one write, each of packetSize bytes. Before each write, every
	// packet is patched at the three offsets. An offset of zero means that the field does not vary.
	batch                                     []byte
	packetSize                                int
	topicOffset, packetIDOffset, headerOffset int
	topicCount                                uint32
}

// topicDigits is the width of the number in a numbered topic.
const topicDigits = 6

// putTopicNumber writes n in hexadecimal, which needs no division.
func putTopicNumber(b []byte, n uint32) {
	for i := range b[:topicDigits] {
		b[i] = "0123456789abcdef"[n>>(4*(topicDigits-1-i))&15]
	}
}

// prepareBatch encodes the packets that c will send. If the flow has several topics, template.Topic has its
// number at digitsOffset. For requests, the Correlation Data must be the last of template.Properties.
func (f *flow) prepareBatch(c *client, template mqttkube.Delivery, digitsOffset int) {
	f.sender = c.conn.newSender()
	f.window = uint32(c.run.window)
	f.topicCount = uint32(c.run.topicCount / c.run.clientCount)
	prefix, _ := c.encoder.PublishHeader(nil, &template)
	topicStart := bytes.Index(prefix, []byte(template.Topic))
	if f.topicCount > 0 {
		f.topicOffset = topicStart + digitsOffset
	}
	if template.QoS > 0 {
		f.packetIDOffset = topicStart + len(template.Topic)
		f.window = min(f.window, uint32(c.receiveMaximum))
	}
	f.headerOffset = len(prefix)
	if c.run.sendsRequests() {
		f.headerOffset -= messageHeaderSize
	}
	f.packetSize = len(prefix) + len(template.Payload)
	f.batch = bytes.Repeat(append(prefix, template.Payload...), max(1, int(f.window/8)))
}

// setRunning starts or stops publishing.
func (f *flow) setRunning(running bool) error {
	f.mu.Lock()
	f.running = running
	f.mu.Unlock()
	return f.advance(0, nil)
}

// advance records ackCount acknowledgements and the position of advanced, which may be nil. It then fills the window.
func (f *flow) advance(ackCount uint32, advanced *cursor) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if advanced != nil {
		advanced.reported = advanced.next
	}
	f.ackCount += ackCount
	if f.ackCount > f.sentCount {
		return fmt.Errorf("received %d acknowledgements for %d messages", f.ackCount, f.sentCount)
	}
	for f.running && f.countInflightLocked()+uint32(len(f.batch)/f.packetSize) <= f.window {
		f.patchBatchLocked()
		if err := f.sender.send(f.batch); err != nil {
			return err
		}
	}
	return nil
}

// countInflightLocked counts the messages from the oldest unacknowledged or undelivered one to the newest.
func (f *flow) countInflightLocked() uint32 {
	completed := f.sentCount
	if f.packetIDOffset > 0 {
		completed = f.ackCount
	}
	for _, c := range f.cursors {
		completed = min(completed, c.reported)
	}
	return f.sentCount - completed
}

func (f *flow) patchBatchLocked() {
	header := messageHeader{flowIndex: f.index, sequence: f.sentCount, sentAt: readClock()}
	for p := f.batch; len(p) > 0; p = p[f.packetSize:] {
		if f.topicOffset > 0 {
			putTopicNumber(p[f.topicOffset:], header.sequence%f.topicCount)
		}
		if f.packetIDOffset > 0 {
			binary.BigEndian.PutUint16(p[f.packetIDOffset:], toPacketID(header.sequence))
		}
		header.encode(p[f.headerOffset:])
		header.sequence++
	}
	f.sentCount = header.sequence
}

func (f *flow) hasInflight() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.countInflightLocked() > 0
}

func (f *flow) countAcknowledged() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return int(f.ackCount)
}

// cursor is the position of one subscriber in one flow. Only the subscriber's reader uses it,
// except for reported, which flow.mu guards.
type cursor struct {
	flow *flow
	// next is the sequence number of the first message that has not arrived, and reported is its value at the last flow.advance.
	next, reported uint32
	// receivedEarly is a ring that marks the messages after next that have arrived. It is nil if the flow is ordered.
	receivedEarly []bool
	// reportPending means that the cursor is in client.advancedCursors.
	reportPending bool
}

// addCursor adds a subscriber to the flow. A message may arrive up to reorderLimit positions early.
func (f *flow) addCursor(reorderLimit int) *cursor {
	c := &cursor{flow: f}
	if reorderLimit > 0 {
		c.receivedEarly = make([]bool, reorderLimit)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cursors = append(f.cursors, c)
	return c
}

// recordOutOfOrder records a message of an unordered flow. For an ordered flow it returns the error for sequence.
func (c *cursor) recordOutOfOrder(sequence uint32) error {
	ringSize := uint32(len(c.receivedEarly))
	switch {
	case sequence >= c.next && sequence-c.next >= ringSize:
		return fmt.Errorf("lost or reordered: received message %d, expected %d", sequence, c.next)
	case sequence < c.next || c.receivedEarly[sequence%ringSize]:
		return fmt.Errorf("duplicate: received message %d again", sequence)
	}
	c.receivedEarly[sequence%ringSize] = true
	for c.receivedEarly[c.next%ringSize] {
		c.receivedEarly[c.next%ringSize] = false
		c.next++
	}
	return nil
}
