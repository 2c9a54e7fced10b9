package rapidtest_test

import (
	"flag"
	"fmt"

	_ "github.com/mqttkube/bridge/internal/testutil/rapidtest"
)

// Importing the package replaces rapid's default seed of 0, which selects a random seed.
func Example() {
	fmt.Println("seeded:", flag.Lookup("rapid.seed").Value.String() != "0")
	// Output: seeded: true
}
