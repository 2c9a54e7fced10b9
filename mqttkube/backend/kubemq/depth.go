package kubemq

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
)

const (
	// depthReportPauseFactor limits QueuesInfo calls to a tenth of the time; see startCoalescer.
	depthReportPauseFactor = 9
	// backlogValidity and sharedValidity are how long a reported backlog and another consumer are assumed to exist.
	backlogValidity = 3 * time.Second
	sharedValidity  = 2 * time.Second
)

// depthReport is the result of QueuesInfo by queue name, or nil if the call failed. The call costs the
// server time for each of its channels, whichever is requested, so all consumers share each report.
type depthReport map[string][]*pb.QueueInfo

func fetchDepthReport(conn *connection) depthReport {
	ctx, cancel := context.WithTimeout(conn.addMetadata(conn.ctx), conn.options.Timeout)
	defer cancel()
	response, err := conn.stub.QueuesInfo(ctx, &pb.QueuesInfoRequest{RequestID: conn.options.ClientID}, callOptions...)
	if err != nil {
		if conn.ctx.Err() == nil {
			conn.log.Warn("KubeMQ did not report on its queues, so jobs are fetched one at a time", "channel", "", "error", err)
		}
		return nil
	}
	report := depthReport{}
	for _, queue := range response.GetInfo().GetQueues() {
		report[queue.Name] = append(report[queue.Name], queue)
	}
	return report
}

// findCandidates returns the entries that may describe channel. There can be several, because
// KubeMQ 2.4 trims the characters of its internal prefix, _QUEUES_., from both ends of a name.
func (r depthReport) findCandidates(channel string) []*pb.QueueInfo {
	if queues, ok := r[channel]; ok {
		return queues
	}
	return r[strings.Trim(channel, "_QUES.")]
}

// mayHaveMoreThan returns false only if the queue is known to have at most count messages.
func (r depthReport) mayHaveMoreThan(channel string, count int) bool {
	return r == nil || slices.ContainsFunc(r.findCandidates(channel), func(q *pb.QueueInfo) bool { return q.Waiting > int64(count) })
}

// findQueue merges the candidates for channel that have reached minSequence, into the lowest depth and the most
// subscribers. Waiting includes the messages of transactions, and Subscribers counts transactions and waiting polls.
func (r depthReport) findQueue(channel string, minSequence uint64) (merged pb.QueueInfo, found bool) {
	for _, q := range r.findCandidates(channel) {
		if uint64(q.LastSequence) < minSequence {
			continue
		}
		if !found {
			merged = *q
			found = true
		}
		merged.Waiting = min(merged.Waiting, q.Waiting)
		merged.LastSequence = min(merged.LastSequence, q.LastSequence)
		merged.Subscribers = max(merged.Subscribers, q.Subscribers)
	}
	return merged, found
}

// depthEstimator estimates how many messages of a queue one consumer has not fetched.
// It prefers to underestimate, because KubeMQ delays a poll that it cannot fill.
type depthEstimator struct {
	conn    *connection
	channel string
	counts  *messageCounts

	// pendingReport was requested when counts was countsAtRequest. Since then, the consumer
	// has had at most maxOwnSubscribers transactions and polls at a time.
	pendingReport     *sharedCall[depthReport]
	countsAtRequest   messageCounts
	maxOwnSubscribers int

	// reportedTotal is what counts.held plus counts.acked would be with every message of the last report fetched.
	reportedTotal        int
	reportedLastSequence uint64
	reportedAt           time.Time
	// sharedUntil is when the queue stops counting as shared with another consumer. It is zero if it never was.
	sharedUntil time.Time
	// sawRedelivery means that the last poll was the first, or returned an earlier sequence. More such messages may follow.
	sawRedelivery bool
}

// requestReport requires that the server has handled every acknowledgement that was sent.
func (e *depthEstimator) requestReport(openTransactions int) {
	e.pendingReport = e.conn.depthReports.requestCall()
	e.countsAtRequest = *e.counts
	e.maxOwnSubscribers = max(openTransactions, 1)
}

// applyReport reads the pending report if it has arrived, and reports whether it shows no other consumer.
func (e *depthEstimator) applyReport() (isOnlyConsumer bool) {
	if e.pendingReport == nil || !e.pendingReport.finished.Load() {
		return false
	}
	queue, found := e.pendingReport.result.findQueue(e.channel, e.countsAtRequest.highestSequence)
	e.pendingReport = nil
	e.reportedTotal = int(queue.Waiting) + e.countsAtRequest.acked
	e.reportedLastSequence = uint64(queue.LastSequence)
	e.reportedAt = time.Now()
	if int(queue.Subscribers) > e.maxOwnSubscribers {
		e.markQueueShared()
	}
	return found && int(queue.Subscribers) == e.maxOwnSubscribers
}

func (e *depthEstimator) markQueueShared()    { e.sharedUntil = time.Now().Add(sharedValidity) }
func (e *depthEstimator) isQueueShared() bool { return time.Now().Before(e.sharedUntil) }

func (e *depthEstimator) estimateBacklog() int {
	backlog := max(e.reportedTotal-e.counts.held-e.counts.acked, 0)
	switch {
	case time.Since(e.reportedAt) > backlogValidity:
		return 0
	case !e.isQueueShared():
		return backlog
	case e.sawRedelivery: // the server passes on returned messages only ten times a second, so request more of them
		return backlog / 2
	}
	// Other consumers hold part of the backlog, and will fetch more.
	newerCount := e.reportedLastSequence - min(e.reportedLastSequence, e.counts.highestSequence)
	return min(backlog, int(newerCount)) / 4
}
