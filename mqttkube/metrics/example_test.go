package metrics_test

import (
	"fmt"

	"github.com/mqttkube/bridge/mqttkube/metrics"
)

func Example() {
	observe := func(o metrics.Observation) { fmt.Println(o.Operation, o.Status, o.Count) } // for Options.Observe
	observe(metrics.Observation{Operation: metrics.OpPublishQueues, Status: metrics.StatusSuccess, Count: 3})
	// Output: publish_queues success 3
}

// An unknown value has a name too.
func ExampleOperation_String() {
	fmt.Println(metrics.OpPresence, metrics.Operation(200), metrics.Status(3))
	// Output: presence operation(200) status(3)
}
