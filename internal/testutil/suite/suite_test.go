package suite_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/suite"
)

// checkCase runs one case named "case", with a Timeout of a second and a HangTimeout of a minute.
func checkCase(run func(*suite.T)) error {
	return suite.Suite[*suite.T]{
		Cases:       []suite.Case[*suite.T]{{Name: "case", Run: run}},
		Setup:       func(_ testing.TB, t *suite.T) *suite.T { return t },
		Timeout:     time.Second,
		HangTimeout: time.Minute,
	}.Check(nil, "")
}

func TestCheckReturnsFirstFailure(t *testing.T) {
	for expected, run := range map[string]func(*suite.T){
		"case: row 2: Publish: refused": func(t *suite.T) {
			t.SetStep("row %d", 2)
			t.RequireNoError("Publish", errors.New("refused"))
		},
		"case: Publish succeeded":                    func(t *suite.T) { t.RequireError("Publish", nil) },
		"case: the count (-expected +got)":           func(t *suite.T) { t.RequireEqual("the count", 1, 2) },
		"case: timeout after 1s waiting for a value": func(t *suite.T) { t.Receive("a value", make(chan int)) },
		"case: timeout after 1s waiting until idle": func(t *suite.T) {
			t.WaitUntil("idle", func() bool { return false })
		},
		"case: the case did not return within 1m0s": func(t *suite.T) { <-t.Context().Done() },
		"case: on another goroutine": func(t *suite.T) {
			t.Go(func() { t.Fatalf("on another goroutine") })
			t.Receive("a value", make(chan int))
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			if err := checkCase(run); err == nil || !strings.HasPrefix(err.Error(), expected) {
				t.Errorf("got %v, expected an error that starts with %q", err, expected)
			}
		})
	}
}

func TestCleanupsRunInReverseOrderAfterFailure(t *testing.T) {
	var order []int
	err := checkCase(func(t *suite.T) {
		for i := range 3 {
			t.Cleanup(func() {
				order = append(order, i)
				t.Fatalf("a later failure")
			})
		}
		t.Fatalf("the first failure")
	})
	if err == nil || err.Error() != "case: the first failure" || !slices.Equal(order, []int{2, 1, 0}) {
		t.Errorf("got the error %v and the order %v, expected the first failure and [2 1 0]", err, order)
	}
}
