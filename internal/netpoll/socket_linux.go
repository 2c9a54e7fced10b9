//go:build !386 && !s390x

package netpoll

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/mqttkube/bridge/internal/wait"
)

const (
	// maxTransferSize keeps each system call short, because the runtime cannot preempt a raw one.
	maxTransferSize = 512 << 10
	// maxReadGap limits how long readInput waits for each further part of the input.
	maxReadGap = 20 * time.Microsecond
)

// socket implements Socket on a non-blocking descriptor.
type socket struct {
	handler    Handler
	loop       *loop
	fd         int
	remoteAddr net.Addr

	// The goroutine that raises readEventCount from 0 serves the socket and then resets the
	// count. Meanwhile it owns input and handlerTime, the estimated duration of HandleInput.
	input          Buffer
	handlerTime    time.Duration
	readEventCount atomic.Int32
	// flushDeferred means that the socket is in loop.deferred. It is guarded by loop.mu.
	flushDeferred bool

	// writable wakes a blocked Write. It is created when the first Write has to wait.
	writable atomic.Pointer[chan struct{}]
	// mu keeps rearm and Abort from using fd after Close.
	mu      sync.Mutex
	closed  bool
	aborted atomic.Bool
}

// duplicateDescriptor returns a second descriptor for conn, which the Go runtime does not poll. It
// rejects a wrapper, whose Read and Write must not be bypassed, and a Unix packet socket, which
// a short read does not empty.
func duplicateDescriptor(conn net.Conn) (fd int, err error) {
	_, isTCP := conn.(*net.TCPConn)
	_, isUnix := conn.(*net.UnixConn)
	isUnixStream := isUnix && conn.LocalAddr() != nil && conn.LocalAddr().Network() == "unix"
	if !isTCP && !isUnixStream {
		return 0, errors.ErrUnsupported
	}
	rawConn, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := rawConn.Control(func(original uintptr) {
		duplicate, _, errno := syscall.Syscall(syscall.SYS_FCNTL, original, syscall.F_DUPFD_CLOEXEC, 0)
		fd = int(duplicate)
		if errno != 0 {
			err = errno
		}
	})
	return fd, errors.Join(controlErr, err)
}

// readInput appends the bytes that have arrived to input, and reports whether the socket may have
// more. For a slow handler it keeps reading, so that one call of the handler does the work of
// several: until nothing has arrived for maxGap, and for at most 8*maxGap in total.
func (s *socket) readInput() (mayHaveMore bool, err error) {
	space := s.input.reserveSpace()
	maxGap := min(s.handlerTime/64, maxReadGap)
	var firstReadAt, lastDataAt time.Duration
	for attempt := 0; ; attempt++ {
		count, err := s.transferBytes(syscall.SYS_RECVFROM, space, 0)
		switch {
		case err == nil && count == 0:
			return false, io.EOF
		case err != nil && !errors.Is(err, syscall.EAGAIN):
			return false, err
		}
		s.input.extend(count)
		space = space[count:]
		mayHaveMore = len(space) == 0 || count == maxTransferSize
		if mayHaveMore || s.handlerTime < slowHandlerTime {
			return mayHaveMore, nil
		}
		now := s.loop.now()
		if attempt == 0 {
			firstReadAt, lastDataAt = now, now
		} else if count > 0 {
			lastDataAt = now
		}
		if now-lastDataAt >= maxGap || now-firstReadAt >= 8*maxGap {
			return false, nil
		}
	}
}

func (s *socket) Write(first, second []byte) (err error) {
	for {
		first, second, err = s.TryWrite(first, second)
		if !errors.Is(err, syscall.EAGAIN) {
			return err
		}
		if writable := s.writable.Load(); writable != nil {
			<-*writable
		} else {
			s.writable.Store(new(make(chan struct{}, 1)))
			s.rearm()
		}
	}
}

func (s *socket) TryWrite(first, second []byte) (firstRest, secondRest []byte, err error) {
	for err == nil && len(first)+len(second) > 0 {
		part, flags := &first, uintptr(syscall.MSG_NOSIGNAL)
		if len(first) == 0 {
			part = &second
		} else if len(second) > 0 {
			flags |= syscall.MSG_MORE
		}
		var count int
		count, err = s.transferBytes(syscall.SYS_SENDTO, *part, flags)
		*part = (*part)[count:]
	}
	return first, second, err
}

// transferBytes calls recvfrom or sendto, as syscallNumber selects. With an error, the count is 0.
func (s *socket) transferBytes(syscallNumber uintptr, data []byte, flags uintptr) (int, error) {
	for !s.aborted.Load() {
		count, _, errno := syscall.RawSyscall6(syscallNumber,
			uintptr(s.fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(min(len(data), maxTransferSize)), flags, 0, 0)
		if errno == 0 {
			return int(count), nil
		} else if errno != syscall.EINTR {
			return 0, errno
		}
	}
	return 0, net.ErrClosed
}

func (s *socket) wakeWriter() {
	if writable := s.writable.Load(); writable != nil {
		wait.Notify(*writable)
	}
}

// rearm makes the poller report the socket again if it is ready now.
func (s *socket) rearm() {
	s.mu.Lock()
	defer s.mu.Unlock()
	events := uint32(readableEvents)
	if s.writable.Load() != nil {
		events |= writableEvents
	}
	if !s.closed {
		s.loop.poller.modify(s.fd, events)
	}
}

func (s *socket) DeferFlush() bool {
	l := s.loop
	if !l.hasPendingEvents.Load() || l.current.Load() == s {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !s.flushDeferred && l.hasPendingEvents.Load() {
		s.flushDeferred = true
		l.deferred = append(l.deferred, s)
	}
	return s.flushDeferred
}

func (s *socket) Detach() {
	if s.loop.current.CompareAndSwap(s, nil) {
		s.loop.requestRunner()
	}
}

func (s *socket) LoopBusy() bool       { return s.loop.current.Load() != nil }
func (s *socket) RemoteAddr() net.Addr { return s.remoteAddr }
func (s *socket) CloseWrite()          { _ = syscall.Shutdown(s.fd, syscall.SHUT_WR) }

// Abort shuts the socket down. The hangup event then leads to HandleClose.
func (s *socket) Abort() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.aborted.Swap(true) {
		_ = syscall.Shutdown(s.fd, syscall.SHUT_RDWR) // it fails only if the peer has already disconnected
		s.wakeWriter()
	}
}

func (s *socket) Close() {
	s.loop.removeSocket(s)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.aborted.Store(true)
	s.closed = true
	_ = syscall.Close(s.fd)
}
