package demo_test

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/mqttkube/bridge/internal/demo"
)

// The error names the step that failed. The tests of cmd/mqttkube run the whole demo.
func Example() {
	err := demo.Run(context.Background(), demo.Target{KubeMQ: "localhost"}, io.Discard)
	step, _, _ := strings.Cut(err.Error(), ":")
	fmt.Println(step)
	// Output: connect to KubeMQ at localhost
}
