package sidecar_test

import (
	"bytes"
	"io"
	"testing"

	"github.com/eclipse/paho.golang/packets"
)

// BenchmarkImport imports events from a fake broker whose own cost is negligible.
func BenchmarkImport(b *testing.B) {
	const batchSize, pubackBytes = 200, 4
	broker, bus := newFakeBroker(b), newTestBus(b)
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(b)
	var events bytes.Buffer
	for id := range uint16(batchSize) {
		_, err := (&packets.Publish{PacketID: id + 1, QoS: 1, Topic: "events/site/temp", Payload: make([]byte, 64)}).WriteTo(&events)
		requireNoError(b, err)
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if i%batchSize == 0 {
			_, err := broker.conn.Write(events.Bytes())
			requireNoError(b, err)
			_, err = io.CopyN(io.Discard, broker.conn, batchSize*pubackBytes)
			requireNoError(b, err)
		}
	}
}
