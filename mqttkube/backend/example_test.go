package backend_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/backend"
)

// A back end's Publish can process one channel at a time, and fail single messages.
func Example() {
	batch := []backend.Message{{Channel: "orders"}, {Channel: "orders"}, {Channel: "audit"}}
	var errs backend.BatchErrors
	for start, run := range backend.ByChannel(batch) {
		fmt.Println(run[0].Channel, len(run))
		if run[0].Channel == "audit" {
			errs.Set(len(batch), start, errors.New("the channel is full"))
		}
	}
	fmt.Println(errs.At(0), errs.At(2))
	// Output:
	// orders 2
	// audit 1
	// <nil> the channel is full
}

func ExampleDecline() {
	var responder backend.Responder = func(ctx context.Context, _ *backend.Message, _ func(backend.Response)) {
		backend.Decline(ctx)
	}
	ctx := &backend.DeclineContext{Context: context.Background()}
	responder(ctx, &backend.Message{Channel: "lamp"}, nil)
	fmt.Println(ctx.Declined)
	// Output: true
}

// A back end whose bus carries only bytes sends the encoding of each message.
func ExampleMessage_MarshalBinary() {
	sent := backend.Message{Channel: "jobs", Topic: "queues/jobs", QoS: 1, Payload: []byte("resize")}
	data, err := sent.MarshalBinary()
	fmt.Println(len(data), err)

	var received backend.Message
	err = received.UnmarshalBinary(data)
	fmt.Println(received.Topic, string(received.Payload), err)

	err = received.UnmarshalBinary([]byte("MKM\x02"))
	fmt.Println(errors.Is(err, backend.ErrUnknownVersion))
	// Output:
	// 34 <nil>
	// queues/jobs resize <nil>
	// true
}
