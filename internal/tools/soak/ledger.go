//go:build unix

package main

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// ledger records the messages of one publisher, with their acknowledgements and deliveries. Sequence numbers
// start at 0, and each message is sent once. An unacknowledged message may be delivered at any time, or never.
type ledger struct {
	topic string

	mu        sync.Mutex
	entries   []ledgerEntry // indexed by sequence number
	receivers []*receiver
}

type ledgerEntry struct {
	acknowledged, refused bool
	sentAt, pubackAt      time.Time
	// sessionLost marks a request whose session was lost before its response was due.
	sessionLost bool
}

// receiver records the deliveries to one subscriber, or to all consumers of one queue.
type receiver struct {
	name string
	guarantees
	deliveries []delivery
}

type guarantees struct {
	// complete means that every acknowledged message is delivered.
	complete bool
	// ordered means that the first deliveries of acknowledged messages are in publish order.
	ordered bool
	// noDuplicates means that a message is delivered again only as an MQTT retransmission, with DUP.
	noDuplicates bool
}

type delivery struct {
	sequence int
	dup      bool
	// failed marks a response that reports that the request was not executed.
	failed bool
}

// summary holds the message counts of one receiver.
type summary struct {
	sent, acknowledged, refused, delivered, redelivered, failed, sessionLost int
	// These are the sequence numbers of the messages that violate a guarantee.
	missing, outOfOrder, duplicated, neverSent []int
}

func (l *ledger) addReceiver(name string, g guarantees) *receiver {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := &receiver{name: name, guarantees: g}
	l.receivers = append(l.receivers, r)
	return r
}

func (l *ledger) recordPublish() (sequence int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, ledgerEntry{sentAt: time.Now()})
	return len(l.entries) - 1
}

func (l *ledger) recordAck(sequence int, success bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := &l.entries[sequence]
	entry.acknowledged, entry.refused = success, !success
	entry.pubackAt = time.Now()
}

func (l *ledger) recordDelivery(r *receiver, d delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.deliveries = append(r.deliveries, d)
}

// recordSessionLoss exempts the requests whose responses were not yet due when the requester lost its session.
// A session delivers in order, so the response to a request was due if a response has arrived for another
// request that was sent more than timeout after the PUBACK of the first.
func (l *ledger) recordSessionLoss(timeout time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var cutoff time.Time
	for _, d := range l.receivers[0].deliveries {
		if l.wasSentLocked(d.sequence) && l.entries[d.sequence].sentAt.Add(-timeout).After(cutoff) {
			cutoff = l.entries[d.sequence].sentAt.Add(-timeout)
		}
	}
	for i := range l.entries {
		entry := &l.entries[i]
		entry.sessionLost = entry.sessionLost || !entry.acknowledged || entry.pubackAt.After(cutoff)
	}
}

func (l *ledger) wasSentLocked(sequence int) bool { return sequence >= 0 && sequence < len(l.entries) }

// hasDeliveredSince reports whether every receiver has received a message that was sent after since.
func (l *ledger) hasDeliveredSince(since time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	isRecent := func(d delivery) bool {
		return !d.failed && l.wasSentLocked(d.sequence) && l.entries[d.sequence].sentAt.After(since)
	}
	return !slices.ContainsFunc(l.receivers, func(r *receiver) bool { return !slices.ContainsFunc(r.deliveries, isRecent) })
}

func (l *ledger) summarize(r *receiver) summary {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := summary{sent: len(l.entries)}
	seen, seenWithoutDup := make([]bool, s.sent), make([]bool, s.sent)
	maxSequence := -1
	for _, d := range r.deliveries {
		if !l.wasSentLocked(d.sequence) {
			s.neverSent = append(s.neverSent, d.sequence)
			continue
		}
		if !d.dup {
			if r.noDuplicates && seenWithoutDup[d.sequence] {
				s.duplicated = append(s.duplicated, d.sequence)
			}
			seenWithoutDup[d.sequence] = true
		}
		if seen[d.sequence] {
			s.redelivered++
			continue
		}
		seen[d.sequence] = true
		s.delivered++
		if d.failed {
			s.failed++
		}
		if l.entries[d.sequence].acknowledged {
			if r.ordered && d.sequence < maxSequence {
				s.outOfOrder = append(s.outOfOrder, d.sequence)
			}
			maxSequence = max(maxSequence, d.sequence)
		}
	}
	for sequence, entry := range l.entries {
		if entry.refused {
			s.refused++
		}
		if !entry.acknowledged {
			continue
		}
		s.acknowledged++
		switch {
		case seen[sequence] || !r.complete:
		case entry.sessionLost:
			s.sessionLost++
		default:
			s.missing = append(s.missing, sequence)
		}
	}
	return s
}

// checkGuarantees returns an error that lists every violated guarantee.
func (l *ledger) checkGuarantees() (err error) {
	for _, r := range l.receivers {
		s := l.summarize(r)
		addViolation := func(description string, sequences []int) {
			if count := len(sequences); count > 0 {
				first := sequences[:min(count, 8)]
				err = errors.Join(err, fmt.Errorf("%s, %s: %d %s, starting with %v", l.topic, r.name, count, description, first))
			}
		}
		addViolation("acknowledged but missing", s.missing)
		addViolation("out of order", s.outOfOrder)
		addViolation("duplicated", s.duplicated)
		addViolation("never sent", s.neverSent)
	}
	return err
}

// hasUndelivered reports whether an acknowledged message has yet to be delivered.
func (l *ledger) hasUndelivered() bool {
	return slices.ContainsFunc(l.receivers, func(r *receiver) bool { return len(l.summarize(r).missing) > 0 })
}
