//go:build unix

package main

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestCheckGuarantees(t *testing.T) {
	// Of five messages, 1 was refused and 3 received no PUBACK.
	for _, c := range []struct {
		name       string
		deliveries []delivery
		expected   string
	}{
		{"no violation", []delivery{{sequence: 0}, {sequence: 2}, {sequence: 4}}, "<nil>"},
		{"unacknowledged messages in any order", []delivery{{sequence: 3}, {sequence: 0}, {sequence: 2}, {sequence: 4}, {sequence: 1}}, "<nil>"},
		{"retransmissions", []delivery{{sequence: 0}, {sequence: 2, dup: true}, {sequence: 0, dup: true}, {sequence: 4}}, "<nil>"},
		{"loss", []delivery{{sequence: 0}, {sequence: 4}}, "t, r: 1 acknowledged but missing, starting with [2]"},
		{"reordering", []delivery{{sequence: 0}, {sequence: 4}, {sequence: 2}}, "t, r: 1 out of order, starting with [2]"},
		{"duplicate", []delivery{{sequence: 0}, {sequence: 2}, {sequence: 2}, {sequence: 4}}, "t, r: 1 duplicated, starting with [2]"},
		{"unknown sequence", []delivery{{sequence: 0}, {sequence: 2}, {sequence: 4}, {sequence: 5}}, "t, r: 1 never sent, starting with [5]"},
	} {
		l := &ledger{topic: "t"}
		r := l.addReceiver("r", guarantees{complete: true, ordered: true, noDuplicates: true})
		for range 5 {
			if n := l.recordPublish(); n != 3 {
				l.recordAck(n, n != 1)
			}
		}
		for _, d := range c.deliveries {
			l.recordDelivery(r, d)
		}
		if got := fmt.Sprint(l.checkGuarantees()); got != c.expected {
			t.Errorf("%s: got %q, expected %q", c.name, got, c.expected)
		}
	}
}

func TestSessionLossExemptsOnlyResponsesThatWereNotDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &ledger{topic: "t"}
		responses := l.addReceiver("r", guarantees{complete: true, noDuplicates: true})
		for range 6 {
			l.recordAck(l.recordPublish(), true)
			time.Sleep(time.Second)
		}
		l.recordDelivery(responses, delivery{sequence: 4})
		l.recordSessionLoss(2500 * time.Millisecond)
		l.recordAck(l.recordPublish(), true) // in the next session
		if got, expected := fmt.Sprint(l.checkGuarantees()), "t, r: 3 acknowledged but missing, starting with [0 1 6]"; got != expected {
			t.Errorf("got %q, expected %q", got, expected)
		}
	})
}

func TestLeakExceedsBaseline(t *testing.T) {
	baseline := resourceUsage{goroutines: 20, descriptors: 10, heapBytes: 2 << 20}
	for _, leaked := range []resourceUsage{
		{goroutines: 23, descriptors: 10, heapBytes: 2 << 20},
		{goroutines: 20, descriptors: 12, heapBytes: 2 << 20},
		{goroutines: 20, descriptors: 10, heapBytes: 7 << 20},
		{goroutines: 20, descriptors: 10, heapBytes: 2 << 20, sessions: 1},
	} {
		if leaked.isWithin(baseline) || !baseline.isWithin(leaked) {
			t.Errorf("%+v counts as within %+v", leaked, baseline)
		}
	}
}
