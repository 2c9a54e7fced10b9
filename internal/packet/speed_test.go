package packet_test

import (
	"testing"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

type hotPathCase struct {
	name string
	// repeat runs the operation n times, and reports whether its result was correct.
	repeat func(n int) (ok bool)
}

func buildHotPathCases(t testing.TB) []hotPathCase {
	plain := shim.Delivery{Topic: "events/site1/line4/temp", Payload: make([]byte, 64), QoS: 1, ID: 7}
	withProperties := plain
	withProperties.Properties = props.Block(nil).AppendUser("site", "one").AppendUser("trace", "4bf92f3577b34da6a3ce929d0e0e4736")
	out := make([]byte, 0, 256)
	whole := encodePublish(t, v3, &plain)
	ack := parseFrame(t, packetFromHex("40 0007"))
	cases := []hotPathCase{
		{name: "Next", repeat: func(n int) (ok bool) {
			for range n {
				_, size, _ := packet.Next(whole, 1<<20)
				ok = size == len(whole)
			}
			return ok
		}},
		{name: "DecodeAck", repeat: func(n int) (ok bool) {
			for range n {
				a, _ := packet.DecodeAck(packet.V5, ack)
				ok = a.ID == 7
			}
			return ok
		}},
		{name: "Ack", repeat: func(n int) bool {
			for range n {
				out = v5.Ack(out[:0], shim.Ack{Packet: reason.Puback, ID: 7})
			}
			return len(out) == 4
		}},
	}
	for _, c := range []struct {
		name     string
		encoder  packet.Encoder
		delivery *shim.Delivery
	}{{"3.1.1", v3, &plain}, {"5", v5, &plain}, {"properties", v5, &withProperties}} {
		f := parseFrame(t, encodePublish(t, c.encoder, c.delivery))
		cases = append(cases, hotPathCase{name: "DecodePublish/" + c.name, repeat: func(n int) bool {
			var p shim.Publication
			for range n {
				_, _ = packet.DecodePublish(c.encoder.Version, f, &p)
			}
			return len(p.Payload) == 64
		}}, hotPathCase{name: "PublishHeader/" + c.name, repeat: func(n int) (ok bool) {
			for range n {
				out, ok = c.encoder.PublishHeader(out[:0], c.delivery)
			}
			return ok
		}})
	}
	return cases
}

func TestHotPathAllocatesNothing(t *testing.T) {
	for _, operation := range buildHotPathCases(t) {
		var ok bool
		if allocations := testing.AllocsPerRun(100, func() { ok = operation.repeat(1) }); allocations != 0 || !ok {
			t.Errorf("%s: %v allocations, correct result: %v", operation.name, allocations, ok)
		}
	}
}

func BenchmarkHotPath(b *testing.B) {
	for _, operation := range buildHotPathCases(b) {
		b.Run(operation.name, func(b *testing.B) {
			b.ReportAllocs()
			if !operation.repeat(b.N) {
				b.Fatal("the result is wrong")
			}
		})
	}
}
