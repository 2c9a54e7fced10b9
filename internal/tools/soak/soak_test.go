//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestShortSoak(t *testing.T) {
	var report strings.Builder
	short := settings{Duration: 3 * time.Second, Every: 150 * time.Millisecond, Rate: 100, Bus: []string{"embedded", "kubemq"}, Seed: 1}
	runs, err := short.runSoak(t.Context(), &report)
	t.Log(&report)
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range runs {
		for _, f := range r.faults {
			if f.count == 0 {
				t.Errorf("%s: fault %q was never injected", r.topology, f.name)
			}
		}
		for _, l := range r.ledgers {
			for _, receiver := range l.receivers {
				assertDetectsViolations(t, l, receiver)
			}
		}
	}
}

// assertDetectsViolations modifies the recorded deliveries of r to violate each guarantee, and expects l to report it.
func assertDetectsViolations(t *testing.T, l *ledger, r *receiver) {
	original := r.deliveries
	defer func() { r.deliveries = original }()
	acknowledged := slices.DeleteFunc(slices.Clone(original), func(d delivery) bool { return !l.entries[d.sequence].acknowledged })
	if len(acknowledged) == 0 {
		t.Fatalf("%s, %s: no acknowledged message was delivered", l.topic, r.name)
	}
	last := slices.MaxFunc(acknowledged, func(a, b delivery) int { return a.sequence - b.sequence })
	duplicate := delivery{sequence: last.sequence}
	withoutLast := slices.DeleteFunc(slices.Clone(original), func(d delivery) bool { return d.sequence == last.sequence })
	for violation, c := range map[string]struct {
		guaranteed bool
		deliveries []delivery
	}{
		"1 acknowledged but missing": {r.complete, withoutLast},
		"out of order":               {r.ordered && acknowledged[0].sequence != last.sequence, append([]delivery{last}, original...)},
		"duplicated":                 {r.noDuplicates, append(slices.Clone(original), duplicate, duplicate)},
		"1 never sent":               {true, append(slices.Clone(original), delivery{sequence: parsePayload(buildPayload(7)[1:])})},
	} {
		r.deliveries = c.deliveries
		if err := l.checkGuarantees(); c.guaranteed && (err == nil || !strings.Contains(err.Error(), violation)) {
			t.Errorf("%s, %s: injected %q, and got the error %v", l.topic, r.name, violation, err)
		}
	}
}

func TestSoakRefusesInvalidSettings(t *testing.T) {
	for _, s := range []settings{{Every: 1, Rate: 1}, {Duration: 1, Rate: 1}, {Duration: 1, Every: 1, Rate: 10_001}} {
		if _, err := s.runSoak(t.Context(), t.Output()); err == nil {
			t.Errorf("%+v was accepted", s)
		}
	}
}
