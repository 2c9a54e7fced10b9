//go:build !386 && !s390x

package netpoll

import (
	"errors"
	"os"
	"syscall"
	"time"
	"unsafe"
)

const (
	maxEventsPerPoll = 256

	edgeTriggered  = 1 << 31 // syscall.EPOLLET is negative on some platforms
	hangupEvents   = syscall.EPOLLRDHUP | syscall.EPOLLHUP | syscall.EPOLLERR
	readableEvents = syscall.EPOLLIN | hangupEvents
	writableEvents = syscall.EPOLLOUT | syscall.EPOLLHUP | syscall.EPOLLERR
)

// poller is an edge-triggered epoll set of sockets. It polls with a raw system call, because that
// call cannot block and the scheduler would give the processor to another thread during a long one.
//
// To wait, a goroutine parks in the Go runtime's poller on wakeupFile, a second epoll set whose
// only member is fd. That member is enabled only during a wait, or every event would wake a thread.
type poller struct {
	fd            int
	wakeupFile    *os.File
	wakeupConn    syscall.RawConn
	wakeupEnabled bool
	// onWakeup is the method value of checkReady, created once so that wait does not allocate.
	onWakeup    func(wakeupFD uintptr) bool
	readyEvents []syscall.EpollEvent
	eventBuffer [maxEventsPerPoll]syscall.EpollEvent
}

func newPoller() (*poller, error) {
	fd, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	p := &poller{fd: fd}
	p.onWakeup = p.checkReady
	if err := p.registerWakeup(); err != nil {
		p.interrupt()
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *poller) registerWakeup() error {
	wakeupFD, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	nonblockErr := syscall.SetNonblock(wakeupFD, true) // os.NewFile then registers it with the runtime's poller
	p.wakeupFile = os.NewFile(uintptr(wakeupFD), "epoll")
	p.wakeupConn, err = p.wakeupFile.SyscallConn()
	// SetDeadline fails unless the runtime polls the file.
	return errors.Join(nonblockErr, err, epollControl(wakeupFD, syscall.EPOLL_CTL_ADD, p.fd, 0), p.wakeupFile.SetDeadline(time.Time{}))
}

func (p *poller) add(fd int) error {
	return epollControl(p.fd, syscall.EPOLL_CTL_ADD, fd, readableEvents|edgeTriggered)
}

// modify sets the events to report for fd. Those whose condition already holds are reported again.
func (p *poller) modify(fd int, events uint32) {
	_ = epollControl(p.fd, syscall.EPOLL_CTL_MOD, fd, events|edgeTriggered) // it cannot fail for a member of the set
}

func epollControl(epollFD, operation, fd int, events uint32) error {
	return syscall.EpollCtl(epollFD, operation, fd, &syscall.EpollEvent{Events: events, Fd: int32(fd)})
}

// poll returns the available events without blocking. The result is valid until the next call.
func (p *poller) poll() []syscall.EpollEvent {
	count, _, errno := syscall.RawSyscall6(syscall.SYS_EPOLL_PWAIT,
		uintptr(p.fd), uintptr(unsafe.Pointer(&p.eventBuffer[0])), maxEventsPerPoll, 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return p.eventBuffer[:count]
}

// wait is like poll, but blocks until there is an event. After interrupt it returns none.
func (p *poller) wait() []syscall.EpollEvent {
	p.readyEvents = nil
	_ = p.wakeupConn.Read(p.onWakeup)
	return p.readyEvents
}

// checkReady is the callback of wakeupConn.Read, which parks and calls it again until it returns true.
func (p *poller) checkReady(wakeupFD uintptr) bool {
	if !p.wakeupEnabled {
		_ = epollControl(int(wakeupFD), syscall.EPOLL_CTL_MOD, p.fd, syscall.EPOLLIN)
	}
	// Poll after enabling the wakeup, which may not fire for a socket that was ready earlier.
	p.readyEvents = p.poll()
	p.wakeupEnabled = len(p.readyEvents) == 0
	if !p.wakeupEnabled {
		_ = epollControl(int(wakeupFD), syscall.EPOLL_CTL_MOD, p.fd, 0)
	}
	return len(p.readyEvents) > 0
}

func (p *poller) interrupt() { _ = p.wakeupFile.Close() }

func (p *poller) close() { _ = syscall.Close(p.fd) }
