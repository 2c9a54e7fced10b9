package ratelog_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/internal/ratelog"
)

func Example() {
	var output strings.Builder
	logger := ratelog.New(slog.New(slog.NewTextHandler(&output, nil)), 2, time.Hour)
	for range 1000 {
		logger.Warn("refused")
	}
	logger.Flush(context.Background())
	fmt.Println(strings.Count(output.String(), "refused"))
	// Output: 2
}

func TestNextRecordCountsSuppressedRecords(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output strings.Builder
		logger := ratelog.New(slog.New(slog.NewTextHandler(&output, nil)), 1, time.Second)
		for n := range 6 {
			logger.Warn("refused", "n", n)
			time.Sleep(time.Second / 4)
		}
		logger.Flush(t.Context())
		if got := output.String(); strings.Count(got, "\n") != 2 || !strings.Contains(got, "n=0\n") || !strings.HasSuffix(got, "n=4 suppressed=3\n") {
			t.Errorf("the log is:\n%s", got)
		}
	})
}

// slowWriter takes a second for each write.
type slowWriter struct{ strings.Builder }

func (w *slowWriter) Write(data []byte) (int, error) {
	time.Sleep(time.Second)
	return w.Builder.Write(data)
}

func TestSlowHandlerBlocksNoCallerAndTheQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output slowWriter
		logger := ratelog.New(slog.New(slog.NewTextHandler(&output, nil)), 1, time.Second)
		start := time.Now()
		logger.Log(slog.LevelInfo, "first")
		synctest.Wait()
		for range 2000 {
			logger.Log(slog.LevelInfo, "queued")
		}
		if elapsed := time.Since(start); elapsed != 0 {
			t.Errorf("Log blocked for %v", elapsed)
		}
		logger.Flush(t.Context())
		logger.Log(slog.LevelInfo, "last")
		logger.Flush(t.Context())
		if got := output.String(); strings.Count(got, "queued") != 1024 || !strings.HasSuffix(got, "msg=last suppressed=976\n") {
			t.Errorf("%d records were written, and the log ends with %q", strings.Count(got, "queued"), got[len(got)-60:])
		}
	})
}
