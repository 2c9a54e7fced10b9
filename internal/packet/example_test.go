package packet_test

import (
	"fmt"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

func Example() {
	received := []byte("\x32\x0B\x00\x03a/b\x00\x0721.5")

	frame, size, err := packet.Next(received, 1<<20)
	if err != nil || size == 0 || size > len(received) {
		return // close the connection on an error; otherwise read more
	}
	var p shim.Publication
	if _, err := packet.DecodePublish(packet.V311, frame, &p); err != nil {
		return
	}
	fmt.Printf("%v %s %s\n", frame.Type, p.Topic, p.Payload)
	fmt.Printf("% X\n", packet.Encoder{Version: packet.V311}.Ack(nil, shim.Ack{Packet: reason.Puback, ID: p.ID}))
	// Output:
	// PUBLISH a/b 21.5
	// 40 02 00 07
}
