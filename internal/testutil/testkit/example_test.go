package testkit_test

import (
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

func ExampleReceive() {
	t := new(testing.T) // a test passes its own
	results := make(chan string)
	go func() { results <- "done" }()
	fmt.Println(testkit.Receive(t, results))
	// Output: done
}
