package backendtest_test

import (
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

// The conformance test of a back end is a single call of Run.
func ExampleRun() {
	_ = func(t *testing.T) {
		backendtest.Run(t, backendtest.Harness{New: func(testing.TB) backendtest.Bus {
			return backendtest.Bus{Backend: embedded.InMemory(embedded.Options{})}
		}})
	}
}

func ExampleCheck() {
	t := new(testing.T) // a test passes its own
	fmt.Println(backendtest.Check(t, backendtest.Harness{New: func(testing.TB) backendtest.Bus {
		return backendtest.Bus{Backend: embedded.InMemory(embedded.Options{})}
	}}, "queues/again"))
	// Output: <nil>
}
