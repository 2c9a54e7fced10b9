// Package rapidtest runs property tests with a fixed seed, so that a run can be
// repeated. Pass -rapid.seed to a test binary to explore other cases.
package rapidtest

import (
	"flag"

	"pgregory.net/rapid"
)

// Check calls rapid.Check with seed 1, unless -rapid.seed sets another seed.
func Check(t rapid.TB, property func(*rapid.T)) {
	t.Helper()
	rapid.Check(t, property)
}

func init() {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		_ = seed.Set("1") // a number always parses
	}
}
