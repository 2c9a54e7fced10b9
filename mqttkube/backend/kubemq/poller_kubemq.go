package kubemq

import (
	"slices"
	"time"
)

const (
	// maxRefetchBytes limits the size of the open transactions that refetchLeased fetches again.
	maxRefetchBytes = 32 << 20
	// maxReportDelay is how long after a redelivery the next poll waits for a depth report.
	maxReportDelay = lingerTime / 2
)

// kubeMQPoller fetches queue messages from a KubeMQ server. It works around three behaviours of that server:
//
//   - A poll returns only when it is full or its wait time has passed. So the poller requests
//     one message, unless the depth estimate shows a backlog.
//   - The server keeps an open transaction filled to its poll's size. After a partial acknowledgement, it
//     assigns further messages to the transaction without delivering them, which hides them until it closes.
//     So the poller acknowledges a whole transaction at once, and if possible before the next poll.
//   - The messages that a closing transaction hid move to other open transactions, where they may stay
//     hidden. So if a message stays leased while others are waiting, the poller calls refetchLeased.
type kubeMQPoller struct {
	*transactionSet
	depth depthEstimator
	// lastAdded holds the new messages of the last poll, which returned at lastPollAt.
	lastAdded  []*queueMessage
	lastPollAt time.Time
	// nonEmptyPolls counts the polls since the last empty one.
	nonEmptyPolls int
	// messageAvailable means that the idleQueueMonitor has detected a message since the last poll.
	messageAvailable bool
}

func newKubeMQPoller(s *transactionSet) *kubeMQPoller {
	return &kubeMQPoller{transactionSet: s, depth: depthEstimator{conn: s.conn, channel: s.consumer.channel, counts: &s.counts}}
}

// runStep closes the unused transactions, and then polls or waits once.
func (p *kubeMQPoller) runStep() error {
	p.depth.applyReport()
	hasOverdue, err := p.closeUnusedTransactions()
	if err != nil {
		return err
	}
	p.consumer.mu.Lock()
	needsMessages, gracePeriod := p.consumer.needsMessagesLocked(), p.remainingGracePeriodLocked()
	p.consumer.mu.Unlock()
	backlog := p.depth.estimateBacklog()
	reportDelay := maxReportDelay - time.Since(p.lastPollAt)
	expectsMessage := p.messageAvailable || p.nonEmptyPolls > 1 || backlog > 0
	switch {
	case needsMessages && gracePeriod > 0:
		return p.waitForChange(gracePeriod)
	case needsMessages && p.depth.sawRedelivery && p.depth.pendingReport != nil && reportDelay > 0:
		select {
		case <-p.depth.pendingReport.done:
		case <-time.After(reportDelay):
		}
		return nil
	case len(p.open) > 0 && p.canRefetch() && (hasOverdue || needsMessages && backlog > 0):
		return p.refetchLeased(nil)
	case !needsMessages:
		return p.waitForChange(time.Hour)
	case p.conn.pollLimiter.allowPoll(expectsMessage):
		return p.fetchMessages(backlog)
	}
	// The poll rate limit is reached, so the monitor watches this idle queue instead.
	watcher := &queueWatcher{channel: p.consumer.channel, heldCount: p.counts.held, signal: p.consumer.pollerSignal}
	p.conn.idleQueues.addWatcher(watcher)
	err = p.waitForChange(pollWaitTime)
	p.messageAvailable = p.conn.idleQueues.removeWatcher(watcher)
	return err
}

// closeUnusedTransactions also reports whether a transaction that remains open is
// overdue, which means that it hides a message or delays an acknowledgement.
func (p *kubeMQPoller) closeUnusedTransactions() (hasOverdue bool, err error) {
	isOld := func(t *transaction) bool { return time.Since(t.openedAt) > pollWaitTime }
	p.consumer.mu.Lock()
	for _, t := range p.open {
		if isOld(t) && p.depth.isQueueShared() {
			dropPrefetchedLocked(t)
		}
	}
	settlements := p.prepareCloseUnusedLocked()
	hasOverdue = slices.ContainsFunc(p.open, func(t *transaction) bool {
		return len(t.messages) > 0 && (t.hasStateLocked(stateUnused) || isOld(t) && (t.underfilled || t.hasStateLocked(stateAcked)))
	})
	p.consumer.mu.Unlock()
	return hasOverdue, p.sendSettlements(settlements)
}

// dropPrefetchedLocked withdraws the messages of t that were prefetched for a consumer
// that has since slowed down, so that t closes as soon as its leases are settled.
func dropPrefetchedLocked(t *transaction) {
	for _, m := range t.messages {
		if m.state == stateReady && !m.wasRequeued {
			m.state = stateUnused
		}
	}
}

// remainingGracePeriodLocked returns how much longer to wait for the messages of the
// last poll to be settled, so that their transaction closes before the next one opens.
func (p *kubeMQPoller) remainingGracePeriodLocked() time.Duration {
	if !slices.ContainsFunc(p.lastAdded, func(m *queueMessage) bool { return m.state == stateLeased }) {
		return 0
	}
	gracePeriod := 3 * time.Millisecond
	if p.depth.estimateBacklog() > 0 {
		gracePeriod = 25*time.Millisecond + time.Duration(len(p.lastAdded))*50*time.Microsecond
	}
	return gracePeriod - time.Since(p.consumer.lastLeaseAt)
}

// choosePollSize returns the number of new messages to request, which is at most backlog.
// A queue's only consumer prefetches twice as many as last time, if it processed those quickly.
func (p *kubeMQPoller) choosePollSize(backlog int) int {
	p.consumer.mu.Lock()
	defer p.consumer.mu.Unlock()
	size := p.consumer.demand
	if size > 0 && !p.depth.isQueueShared() && time.Since(p.lastPollAt) < pollWaitTime/2 {
		size = max(size, 2*len(p.lastAdded))
	}
	return min(size, backlog, p.pollSizeLimit)
}

// fetchMessages polls for new messages, and makes them ready.
func (p *kubeMQPoller) fetchMessages(backlog int) error {
	if p.nonEmptyPolls == 0 {
		backlog = 1
	}
	hadOpenTransaction := len(p.open) > 0
	previousHighest := p.counts.highestSequence
	added, err := p.pollQueue(max(p.choosePollSize(backlog), 1), nil)
	if err != nil {
		return err
	}
	p.depth.sawRedelivery = len(added) > 0 && (previousHighest == 0 || added[0].Sequence <= previousHighest)
	hasGap := p.counts.highestSequence-previousHighest > uint64(len(added))
	if hasGap && hadOpenTransaction && p.canRefetch() {
		return p.refetchLeased(added) // if our transactions hide the missing messages, those must come first
	}
	p.consumer.addReady(added)

	mayHaveBacklog := p.depth.sawRedelivery || len(added) > 1 || p.nonEmptyPolls%8 == 7
	mayHideMessage := len(added) == 0 && len(p.open) > 0
	// Repeating a request that has not started keeps the estimator's snapshot close to the time of the report.
	report := p.depth.pendingReport
	if report == nil && (mayHaveBacklog || mayHideMessage) || report != nil && !report.started.Load() {
		p.depth.requestReport(len(p.open))
	}
	return nil
}

// pollQueue calls openTransaction, and updates the poller's statistics.
func (p *kubeMQPoller) pollQueue(size int, refetched map[uint64]*queueMessage) (added []*queueMessage, err error) {
	p.depth.maxOwnSubscribers = max(p.depth.maxOwnSubscribers, len(p.open)+1)
	p.messageAvailable = false
	t, added, err := p.openTransaction(pollRequest{size: size, waitTime: pollWaitTime, refetched: refetched})
	if err != nil {
		return nil, err
	}
	if t.underfilled {
		p.depth.reportedTotal = 0
	}
	p.lastAdded = added
	p.lastPollAt = t.openedAt
	p.nonEmptyPolls++
	if len(t.messages) == 0 {
		p.nonEmptyPolls = 0
	}
	return added, nil
}

func (p *kubeMQPoller) canRefetch() bool {
	openBytes := 0
	for _, t := range p.open {
		openBytes += t.bytes
	}
	return openBytes <= maxRefetchBytes && !p.depth.isQueueShared()
}

// refetchLeased closes every transaction, which returns their delivered and hidden messages to the queue in
// order. It then fetches the leased and ready messages again, with the next ones; the leases stay valid.
// Another consumer would receive those messages in between. So if the queue has one, refetchLeased
// only makes justFetched, the new messages of the caller's poll, ready.
func (p *kubeMQPoller) refetchLeased(justFetched []*queueMessage) error {
	isOnlyConsumer, err := p.checkOnlyConsumer()
	if isOnlyConsumer && !p.depth.sharedUntil.IsZero() {
		isOnlyConsumer, err = p.checkOnlyConsumer() // a consumer seen earlier may have been between two polls
	}
	if err != nil {
		return err
	}
	if !isOnlyConsumer {
		p.depth.markQueueShared()
		p.consumer.addReady(justFetched)
		return nil
	}

	inUse := map[uint64]*queueMessage{}
	p.consumer.mu.Lock()
	settlements, unacked := p.prepareCloseLocked(allTransactions)
	for _, m := range unacked {
		if m.state != stateUnused {
			inUse[m.Sequence] = m
		}
	}
	p.consumer.mu.Unlock()
	var added []*queueMessage
	err = p.sendSettlements(settlements)
	size := max(len(inUse)+p.choosePollSize(p.depth.estimateBacklog()-len(inUse)), len(unacked))
	if err == nil && size > 0 {
		added, err = p.pollQueue(size, inUse)
	}
	p.consumer.mu.Lock()
	defer p.consumer.mu.Unlock()
	for _, m := range inUse {
		m.state = stateRemoved // the poll did not return it: it has expired, or a new consumer has received it
	}
	p.consumer.pruneReadyLocked()
	p.consumer.addReadyLocked(added)
	return err
}

// checkOnlyConsumer asks the server whether all of the queue's transactions belong to this consumer.
func (p *kubeMQPoller) checkOnlyConsumer() (bool, error) {
	if err := p.stream.waitForBarrier(); err != nil {
		return false, err
	}
	p.depth.requestReport(len(p.open))
	select {
	case <-p.depth.pendingReport.done:
		return p.depth.applyReport(), nil
	case <-p.consumer.ctx.Done():
		return false, errConsumerClosed
	case <-p.conn.ctx.Done():
		return false, p.conn.ctx.Err()
	}
}
