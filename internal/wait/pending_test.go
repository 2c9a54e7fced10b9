package wait_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

func TestPendingExpiresWhatIsNotTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu      sync.Mutex
			expired []int
		)
		p := wait.Pending[int, int]{L: &mu, Expired: func(n int, err error) {
			mu.Lock()
			defer mu.Unlock()
			expired = append(expired, n)
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%d expired with %v", n, err)
			}
		}}
		shortCtx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		mu.Lock()
		for n := range 1000 {
			p.Add(shortCtx, n, n)
			if n%400 != 0 {
				if got, ok := p.Take(n); got != n || !ok {
					t.Fatalf("Take(%d) returned %d, %v", n, got, ok)
				}
			}
		}
		p.Add(t.Context(), 1, -1) // the key's first context must not end it
		mu.Unlock()

		time.Sleep(2 * time.Second)
		mu.Lock()
		defer mu.Unlock()
		slices.Sort(expired)
		if !slices.Equal(expired, []int{0, 400, 800}) {
			t.Errorf("%v expired", expired)
		}
		if remaining := p.TakeAll(); !slices.Equal(remaining, []int{-1}) || p.Len() != 0 {
			t.Errorf("TakeAll returned %v, and Len is then %d", remaining, p.Len())
		}
	})
}
