package testbus_test

import (
	"fmt"

	"github.com/mqttkube/bridge/internal/testutil/testbus"
)

func ExampleParseFeatures() {
	_, err := testbus.ParseFeatures("| Feature | mine |\n|---|---|\n| `DisconnectCodes` | yes |\n", "mine")
	fmt.Println(err)
	// Output: the feature table has neither yes nor no in row InvalidUTF8, column mine
}
