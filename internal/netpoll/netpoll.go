// Package netpoll reads plain TCP and Unix stream sockets in epoll event loops, instead
// of with one goroutine for each. That saves every message a read that fails with EAGAIN
// and a thread wakeup, and an idle socket needs no goroutine and no buffer. The loops
// exist on Linux, except on 386 and s390x; elsewhere [Loops.Add] always returns false.
//
// In each iteration, a loop polls for ready sockets, reads each of them once and calls
// its [Handler]. These rules keep the latency and the number of system calls low:
//
//   - A handler that is about to block calls [Socket.Detach]. It keeps its goroutine and
//     the loop resumes on another, so that no socket delays the others.
//     [Loops.DetachHandlers] does the same for a handler that blocks without that call.
//   - A slow handler, one that takes 120 µs or more, is detached before it runs unless its
//     socket is the only active one. Expensive work thus spreads over all processors.
//   - A read for a slow handler waits up to 20 µs for each further part of the input, and
//     in total for an eighth of the handler's duration. A handler that forwards its input
//     to many sockets then writes once to each of them, not once for each part.
//   - [Socket.DeferFlush] postpones a write to the end of the iteration, so that a socket
//     that receives output from many handlers gets one write.
//   - When no socket is ready, a loop busy-polls for up to 50 µs before it parks in the Go
//     runtime's poller, because a response often arrives sooner than a thread wakes. Each
//     unsuccessful attempt doubles the number of waits that skip busy-polling, up to 255.
package netpoll

import "net"

// Handler processes the events of one socket.
type Handler interface {
	// SetSocket is called once, by Loops.Add, before the other methods. It must only store socket.
	SetSocket(socket Socket)
	// HandleInput is called after bytes were added to input. Those that it does not
	// consume stay for the next call. Calls do not overlap.
	HandleInput(input *Buffer)
	// HandleClose is called once, after the last HandleInput, with the read error or
	// io.EOF. It may block, and must call Socket.Close.
	HandleClose(readErr error)
	// Flush performs the write that Socket.DeferFlush postponed. It must not block,
	// and may overlap HandleInput and HandleClose.
	Flush()
}

// Conn has the operations of a connection other than reading.
type Conn interface {
	// RemoteAddr returns the peer's address.
	RemoteAddr() net.Addr
	// Write sends first and then second, either of which may be empty. It has no timeout.
	Write(first, second []byte) error
	// CloseWrite sends the end of the stream. Reading continues where possible: closing with
	// unread input would reset the connection, and could discard output that the peer has not read.
	CloseWrite()
	// Abort makes all current and later reads and writes fail.
	Abort()
	// Close releases the connection, which must no longer be read or written.
	Close()
}

// Socket is a Conn that an event loop reads. Any goroutine may write to it, one at a time.
type Socket interface {
	Conn
	// TryWrite is Write without blocking. It returns the parts that were not sent and, unless both
	// are empty, the error. A caller may ignore it and Write those parts, which reports a failure again.
	TryWrite(first, second []byte) (firstRest, secondRest []byte, err error)
	// DeferFlush schedules Handler.Flush for the end of the loop's iteration. It returns false
	// instead if no more events are pending, or if the loop is running this socket's handler.
	DeferFlush() bool
	// LoopBusy reports whether the loop is running the handler of any socket.
	LoopBusy() bool
	// Detach lets the loop continue on another goroutine, if it is running this socket's handler.
	Detach()
}
