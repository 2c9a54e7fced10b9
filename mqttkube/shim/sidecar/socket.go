package sidecar

import (
	"bufio"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

const (
	maxQueuedBytes = 256 << 10 // at this size of the write queue, Deliver returns ErrFull
	readBufferSize = 64 << 10
	// From busyMessageCount messages per readInterval, the socket is read once per interval, unless a read fills the buffer.
	busyMessageCount = 10
	readInterval     = time.Millisecond
)

// bufferedSocket buffers a connection in both directions, because Paho makes three reads
// for each packet and an Outbox must not block. It is a sync.Locker, which makes Paho
// hold mu during all Write calls for one packet.
type bufferedSocket struct {
	net.Conn
	reader        *bufio.Reader
	beforeRead    func()       // if set, it blocks while no more data should be read from the network
	receivedCount atomic.Int32 // messages since intervalStart
	intervalStart time.Time
	busy          bool // the last interval reached the rate of busyMessageCount
	drained       bool // the last read emptied the kernel's buffer

	flushSignal chan struct{}

	mu     sync.Mutex
	queued []byte
	full   bool // Deliver has returned ErrFull, so the gateway waits for Session.Ready
}

func newBufferedSocket(conn net.Conn) *bufferedSocket {
	return &bufferedSocket{Conn: conn, reader: bufio.NewReaderSize(conn, readBufferSize), flushSignal: make(chan struct{}, 1)}
}

func (s *bufferedSocket) Read(p []byte) (int, error) {
	if s.beforeRead == nil || s.reader.Buffered() > 0 {
		return s.reader.Read(p)
	}
	s.beforeRead()
	s.delayReadIfBusy()
	n, err := s.reader.Read(p)
	s.drained = n+s.reader.Buffered() < readBufferSize
	return n, err
}

// delayReadIfBusy lets the packets of a busy connection accumulate in the kernel. A broker writes each
// packet separately, and a wakeup for each costs both processes more than handling the messages does.
func (s *bufferedSocket) delayReadIfBusy() {
	if elapsed := time.Since(s.intervalStart); elapsed >= readInterval {
		s.busy = time.Duration(s.receivedCount.Swap(0))*readInterval >= busyMessageCount*elapsed
		s.intervalStart = s.intervalStart.Add(elapsed)
	}
	if s.busy && s.drained {
		time.Sleep(readInterval)
	}
}

// Write queues p. The caller holds mu.
func (s *bufferedSocket) Write(p []byte) (int, error) {
	s.queued = append(s.queued, p...)
	return len(p), nil
}

func (s *bufferedSocket) Lock() { s.mu.Lock() }

func (s *bufferedSocket) Unlock() {
	s.mu.Unlock()
	s.flush()
}

func (s *bufferedSocket) flush() { wait.Notify(s.flushSignal) }

// runWriter writes the queued bytes until ctx ends or a write fails. It calls resumeDeliveries when it empties a full queue.
func (s *bufferedSocket) runWriter(ctx context.Context, resumeDeliveries func()) error {
	var buffer []byte
	for wait.ForSignal(ctx, s.flushSignal) {
		s.mu.Lock()
		buffer, s.queued = s.queued, buffer[:0]
		wasFull := s.full
		s.full = false
		s.mu.Unlock()
		if wasFull {
			resumeDeliveries()
		}
		if len(buffer) == 0 {
			continue
		}
		if _, err := s.Conn.Write(buffer); err != nil {
			return err
		}
		if cap(buffer) > 4*maxQueuedBytes {
			buffer = nil
		}
	}
	return ctx.Err()
}
