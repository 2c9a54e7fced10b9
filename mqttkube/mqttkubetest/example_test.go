package mqttkubetest_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/mqttkubetest"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

func Example() {
	t := new(testing.T) // a test passes its own, which also shuts the gateway down
	gateway := mqttkubetest.New(t, mqttkube.Options{})
	client := mqttkube.NewClient(gateway, mqttkube.Identity{ClientID: "shop"})
	defer client.Close()

	gateway.FailNext(1, reason.QuotaExceeded)
	for range 2 {
		fmt.Println(reason.Of(client.Publish(context.Background(), "queues/orders/eu", []byte("bolts"))))
	}
	for _, m := range gateway.Published() {
		fmt.Println(m.Sender, m.Pattern, m.Channel, string(m.Payload))
	}
	// Output:
	// quota exceeded (0x97)
	// success (0x00)
	// shop queues orders.eu bolts
}
