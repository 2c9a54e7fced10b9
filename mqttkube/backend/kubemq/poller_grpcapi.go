package kubemq

import "time"

// grpcapiPoller fetches queue messages from a server that is package grpcapi. That server answers a poll as soon
// as it has a message, handles acknowledgements during a poll, and hides only the messages that it has delivered.
type grpcapiPoller struct{ *transactionSet }

// runStep sends the pending settlements, and then polls or waits once.
func (p grpcapiPoller) runStep() error {
	previouslyReturned := p.counts.returned
	if err := p.flushSettlements(); err != nil {
		return err
	}
	if p.counts.returned > previouslyReturned {
		// An immediate poll would fetch the returned messages again before the server wakes a waiting consumer.
		return p.stream.waitForBarrier()
	}
	p.consumer.mu.Lock()
	needsMessages, demand := p.consumer.needsMessagesLocked(), p.consumer.demand
	p.consumer.mu.Unlock()
	if !needsMessages {
		return p.waitForChange(time.Hour)
	}
	request := pollRequest{size: min(demand, p.pollSizeLimit), waitTime: pollWaitTime, onChange: p.flushSettlements}
	if len(p.open) == 0 { // no transaction can become due for closing during a long poll
		request.waitTime = max(pollWaitTime, 6*p.conn.options.Timeout)
	}
	_, added, err := p.openTransaction(request)
	p.consumer.addReady(added)
	return err
}

// flushSettlements closes the unused transactions, and sends the acknowledgements of the others.
func (p grpcapiPoller) flushSettlements() error {
	p.consumer.mu.Lock()
	settlements := p.prepareCloseUnusedLocked()
	for _, t := range p.open {
		if t.hasStateLocked(stateAcked) {
			settlements = append(settlements, p.prepareAcksLocked(t))
		}
	}
	p.consumer.mu.Unlock()
	return p.sendSettlements(settlements)
}
