//go:build !386 && !s390x

package netpoll

import (
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/mqttkube/bridge/internal/taskgroup"
)

const (
	// slowHandlerTime is the duration from which a handler is worth waking another thread.
	slowHandlerTime = 120 * time.Microsecond
	// maxSpinTime limits busy-polling to about what parking and waking would cost.
	maxSpinTime = 50 * time.Microsecond
	// maxSpinPolls ends busy-polling under testing/synctest, whose clock does not advance.
	maxSpinPolls = 1000
	// yieldInterval is how long a loop runs without yielding. It may occupy the thread that was
	// running the Go runtime's poller, and all other connections would then wait 10 ms for the
	// runtime to notice, however many processors are idle. Yielding wakes one of them.
	yieldInterval = time.Millisecond
)

// Loops is a set of event loops, which start on demand. The zero value is ready to use.
// Calls of its methods other than Wait must not overlap.
type Loops struct {
	loops   []*loop
	runners taskgroup.Group
}

// Add moves conn to a loop, which passes its input to handler. It closes conn and keeps a
// duplicate of its descriptor. It returns false, with conn unchanged, if conn is not a plain
// TCP or Unix stream socket, or if no descriptor is available.
func (ls *Loops) Add(conn net.Conn, handler Handler) bool {
	fd, err := duplicateDescriptor(conn)
	if err != nil {
		return false
	}
	l := ls.selectLoop()
	if l == nil || l.addSocket(&socket{handler: handler, loop: l, fd: fd, remoteAddr: conn.RemoteAddr()}) != nil {
		_ = syscall.Close(fd)
		return false
	}
	_ = conn.Close()
	return true
}

// selectLoop returns the loop with the fewest sockets, or starts a new one if none is empty.
// It leaves one processor without a loop, for other goroutines and the garbage collector.
func (ls *Loops) selectLoop() (leastLoaded *loop) {
	for _, l := range ls.loops {
		if leastLoaded == nil || l.socketCount.Load() < leastLoaded.socketCount.Load() {
			leastLoaded = l
		}
	}
	if leastLoaded != nil && (leastLoaded.socketCount.Load() == 0 || len(ls.loops) >= runtime.GOMAXPROCS(0)-1) {
		return leastLoaded
	}
	poller, err := newPoller()
	if err != nil {
		return leastLoaded
	}
	l := &loop{runners: &ls.runners, poller: poller, startedAt: time.Now(), sockets: map[int32]*socket{}}
	ls.loops = append(ls.loops, l)
	l.requestRunner()
	return l
}

// DetachHandlers detaches every running handler from its loop. Call it periodically,
// to limit how long a handler that blocks without Socket.Detach delays other sockets.
func (ls *Loops) DetachHandlers() {
	for _, l := range ls.loops {
		if s := l.current.Load(); s != nil {
			s.Detach()
		}
	}
}

// Stop ends the loops, whose sockets must all be closed. A later Add starts new ones.
func (ls *Loops) Stop() {
	for _, l := range ls.loops {
		l.poller.interrupt()
	}
	ls.loops = nil
}

// Wait blocks until the goroutines of the stopped loops have ended.
func (ls *Loops) Wait() { ls.runners.Wait() }

// loop serves many sockets on one goroutine at a time, its runner. Before a handler blocks,
// it detaches its goroutine from the loop and sets needsRunner. The loop resumes on a new
// goroutine, or on a detached one whose handler returns first.
type loop struct {
	runners   *taskgroup.Group
	poller    *poller
	startedAt time.Time
	// current is the socket that the runner is serving, or nil.
	current atomic.Pointer[socket]
	// runnerStarting means that a new goroutine exists but has not yet checked needsRunner.
	needsRunner, runnerStarting atomic.Bool

	// Only the runner uses these fields.
	pendingEvents []syscall.EpollEvent // the rest of the iteration
	lastServedFD  int
	nextYieldAt   time.Duration
	spinBackoff   spinBackoff
	flushing      []*socket // swapped with deferred, so that neither allocates

	mu          sync.Mutex
	sockets     map[int32]*socket
	socketCount atomic.Int32
	// hasPendingEvents publishes len(pendingEvents) > 0 to DeferFlush. It is written under mu.
	hasPendingEvents atomic.Bool
	// deferred lists the sockets to flush at the end of the iteration.
	deferred []*socket
}

// now returns the monotonic time since the loop started.
func (l *loop) now() time.Duration { return time.Since(l.startedAt) }

func (l *loop) addSocket(s *socket) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.poller.add(s.fd); err != nil {
		return err
	}
	s.handler.SetSocket(s)
	l.sockets[int32(s.fd)] = s
	l.socketCount.Add(1)
	return nil
}

func (l *loop) removeSocket(s *socket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.sockets, int32(s.fd))
	l.socketCount.Add(-1)
}

func (l *loop) requestRunner() {
	l.needsRunner.Store(true)
	if !l.runnerStarting.Swap(true) {
		l.runners.Go(func() {
			l.runnerStarting.Store(false)
			if l.needsRunner.Swap(false) {
				l.run()
			}
		})
	}
}

// run serves events until the loop stops or another goroutine becomes its runner.
func (l *loop) run() {
	for len(l.pendingEvents) > 0 || l.waitForEvents() {
		event := l.pendingEvents[0]
		l.pendingEvents = l.pendingEvents[1:]
		l.mu.Lock()
		s := l.sockets[event.Fd]
		l.hasPendingEvents.Store(len(l.pendingEvents) > 0)
		l.mu.Unlock()
		if s == nil {
			continue
		}
		if event.Events&writableEvents != 0 {
			s.wakeWriter()
		}
		if event.Events&readableEvents == 0 || s.readEventCount.Add(1) > 1 {
			continue
		}
		if attached := l.serveSocket(s, event.Events&hangupEvents != 0); !attached && !l.needsRunner.Swap(false) {
			return
		}
	}
	l.poller.close()
}

// serveSocket reads s once and calls its handler. It returns false if the goroutine was detached.
func (l *loop) serveSocket(s *socket, hangup bool) (attached bool) {
	onlyActive := len(l.pendingEvents) == 0 && l.lastServedFD == s.fd
	l.lastServedFD = s.fd
	l.current.Store(s)
	if s.handlerTime >= slowHandlerTime && !onlyActive {
		s.Detach()
	}
	previousLength := len(s.input.data)
	mayHaveMore, err := s.readInput()
	if len(s.input.data) > previousLength {
		start := l.now()
		s.handler.HandleInput(&s.input)
		s.handlerTime = min(l.now()-start, 2*s.handlerTime+slowHandlerTime/8) // the cap filters out single slow calls
	}
	if err != nil {
		s.Detach()
		s.input.Release()
		s.handler.HandleClose(err)
		return false
	}
	if !mayHaveMore || len(s.input.data) == 0 {
		s.input.shrink()
	}
	attached = l.current.CompareAndSwap(s, nil)
	// A short read has emptied the socket, but after a hangup it takes one more read to get io.EOF.
	if missedEvent := s.readEventCount.Swap(0) > 1; missedEvent || mayHaveMore || hangup {
		s.rearm()
	}
	return attached
}

// waitForEvents ends an iteration and fills pendingEvents. It returns false once the loop is stopped.
func (l *loop) waitForEvents() bool {
	l.flushDeferred()
	start := l.now()
	if start >= l.nextYieldAt {
		runtime.Gosched()
		l.nextYieldAt = start + yieldInterval
	}
	l.pendingEvents = l.poller.poll()
	if len(l.pendingEvents) == 0 && l.spinBackoff.shouldSpin() {
		for pollCount := 0; len(l.pendingEvents) == 0 && pollCount < maxSpinPolls && l.now()-start < maxSpinTime; pollCount++ {
			l.pendingEvents = l.poller.poll()
		}
		l.spinBackoff.recordResult(len(l.pendingEvents) > 0)
	}
	if len(l.pendingEvents) == 0 {
		l.pendingEvents = l.poller.wait()
		l.nextYieldAt = l.now() + yieldInterval
	}
	return len(l.pendingEvents) > 0
}

func (l *loop) flushDeferred() {
	l.mu.Lock()
	l.flushing, l.deferred = l.deferred, l.flushing[:0]
	for _, s := range l.flushing {
		s.flushDeferred = false
	}
	l.mu.Unlock()
	for _, s := range l.flushing {
		s.handler.Flush() // no event is pending, so DeferFlush now returns false
	}
	clear(l.flushing)
}

// spinBackoff makes a loop skip busy-polling for skipCount waits after each unsuccessful
// attempt. A failure doubles skipCount, which saturates at 255, and a success halves it.
type spinBackoff struct{ skipCount, skipsLeft uint8 }

func (b *spinBackoff) shouldSpin() bool {
	if b.skipsLeft == 0 {
		return true
	}
	b.skipsLeft--
	return false
}

func (b *spinBackoff) recordResult(foundEvents bool) {
	if foundEvents {
		b.skipCount /= 2
	} else {
		b.skipCount = 2*b.skipCount + 1
		b.skipsLeft = b.skipCount
	}
}
