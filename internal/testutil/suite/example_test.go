package suite_test

import (
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/suite"
)

func ExampleSuite_Check() {
	kit := suite.Suite[*suite.T]{
		Setup: func(_ testing.TB, t *suite.T) *suite.T { return t },
		Cases: []suite.Case[*suite.T]{
			{Name: "queues/order", Run: func(t *suite.T) { t.Fatalf("2 came before 1") }},
			{Name: "queues/reopen", Run: func(t *suite.T) { t.SkipUnless(false, "a data directory") }},
			{Name: "store/order", Run: func(t *suite.T) { t.Fatalf("not selected") }},
		},
	}
	fmt.Println(kit.Check(nil, "queues/"))
	// Output: queues/order: 2 came before 1
}
