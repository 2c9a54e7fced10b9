package relay_test

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

func TestHandoffRetriesUntilTheBrokerReadsTheEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var handoff relay.Handoff[int]
		expected, enqueued, result := new(mqttkube.Received), make(chan struct{}), make(chan error)
		go func() { result <- handoff.Deliver(1, expected, func() error { enqueued <- struct{}{}; return nil }) }()
		<-enqueued
		handoff.Drop(2, false)
		handoff.Take(2, func(*mqttkube.Received) error { return io.EOF })
		handoff.Drop(1, true)
		<-enqueued
		var got *mqttkube.Received
		handoff.Take(1, func(m *mqttkube.Received) error { got = m; return nil })
		if err := <-result; err != nil || got != expected {
			t.Errorf("Deliver returned %v and tracked %p, expected nil and %p", err, got, expected)
		}
	})
}

func TestHandoffFailsIfTheEntryIsNeverRead(t *testing.T) {
	var handoff relay.Handoff[int]
	if err := handoff.Deliver(1, nil, func() error { return io.EOF }); !errors.Is(err, io.EOF) {
		t.Errorf("Deliver returned %v, expected the error of enqueue", err)
	}
	if handoff.Deliver(2, nil, func() error { handoff.Drop(2, false); return nil }) == nil {
		t.Error("Deliver succeeded after Drop")
	}
	if handoff.Deliver(3, nil, func() error { handoff.Close(); return nil }) == nil {
		t.Error("Deliver succeeded during Close")
	}
	if handoff.Deliver(4, nil, func() error { t.Error("enqueue was called after Close"); return nil }) == nil {
		t.Error("Deliver succeeded after Close")
	}
}
