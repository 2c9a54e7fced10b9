package kubemq

import (
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

// maxPollsPerSecond is the poll rate of a connection at which its idle queues stop polling.
//
// KubeMQ assigns its 200 internal connections round-robin to the polls of all clients, and an empty
// poll occupies one for a second. If a cycle takes less than that, every idle poll stalls another poll.
const maxPollsPerSecond = 90

// pollRateLimiter is a ring buffer of the start times of a connection's latest polls.
type pollRateLimiter struct {
	mu          sync.Mutex
	startTimes  [maxPollsPerSecond]time.Time
	oldestIndex int
}

// allowPoll counts a poll and returns true, unless the rate limit is reached and the poll expects no message.
func (l *pollRateLimiter) allowPoll(expectsMessage bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !expectsMessage && time.Since(l.startTimes[l.oldestIndex]) < pollWaitTime {
		return false
	}
	l.startTimes[l.oldestIndex] = time.Now()
	l.oldestIndex = (l.oldestIndex + 1) % maxPollsPerSecond
	return true
}

// idleQueueMonitor replaces the polls that pollRateLimiter refuses. While it has
// watchers, it fetches depth reports, and signals those whose queue has a new message.
type idleQueueMonitor struct {
	checkSignal chan struct{}
	mu          sync.Mutex
	// watchers holds, for each watcher, whether a message has been detected.
	watchers map[*queueWatcher]bool
}

// queueWatcher waits for a queue to have more messages than the heldCount of its consumer.
type queueWatcher struct {
	channel   string
	heldCount int
	signal    chan<- struct{}
}

func startIdleQueueMonitor(conn *connection) *idleQueueMonitor {
	const checkInterval = 20 * time.Millisecond
	m := &idleQueueMonitor{checkSignal: make(chan struct{}, 1), watchers: map[*queueWatcher]bool{}}
	conn.tasks.Go(func() {
		for wait.Sleep(conn.ctx, checkInterval) && wait.ForSignal(conn.ctx, m.checkSignal) {
			if call := conn.depthReports.requestCall(); wait.ForSignal(conn.ctx, call.done) {
				m.notifyWatchers(call.result)
			}
		}
	})
	return m
}

func (m *idleQueueMonitor) notifyWatchers(report depthReport) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for w := range m.watchers {
		if report.mayHaveMoreThan(w.channel, w.heldCount) {
			m.watchers[w] = true
			wait.Notify(w.signal)
		}
		wait.Notify(m.checkSignal)
	}
}

func (m *idleQueueMonitor) addWatcher(w *queueWatcher) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.watchers[w] = false
	wait.Notify(m.checkSignal)
}

func (m *idleQueueMonitor) removeWatcher(w *queueWatcher) (messageAvailable bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	messageAvailable = m.watchers[w]
	delete(m.watchers, w)
	return messageAvailable
}
