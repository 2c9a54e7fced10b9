//go:build linux

package main

import (
	"fmt"
	"math/bits"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

var epoch = time.Now()

// readClock returns the monotonic time in nanoseconds.
func readClock() int64 { return int64(time.Since(epoch)) }

// histogram counts operations by latency, in logarithmic buckets that are less than 2% wide.
type histogram [bucketCount]atomic.Int64

const (
	// mantissaBits is the number of bits after the leading one of a latency that select its bucket.
	mantissaBits = 6
	bucketCount  = (41 - mantissaBits) << mantissaBits // up to 2^40 ns, which is 18 minutes
)

func (h *histogram) add(nanoseconds, count int64) {
	n := uint64(max(nanoseconds, 0))
	shift := max(bits.Len64(n)-mantissaBits-1, 0)
	h[min(shift<<mantissaBits+int(n>>shift), bucketCount-1)].Add(count)
}

func (h *histogram) total() (count int64) {
	for i := range h {
		count += h[i].Load()
	}
	return count
}

func bucketMidpoint(index int) time.Duration {
	shift := max(index>>mantissaBits-1, 0)
	return time.Duration((index-shift<<mantissaBits)<<shift + 1<<shift/2)
}

// latencyBatch counts the messages that were sent in one write and received in one read. They
// have the same latency, so each side reads the clock once for all of them.
type latencyBatch struct{ receivedAt, sentAt, count int64 }

func (b *latencyBatch) add(sentAt int64, h *histogram) {
	if sentAt != b.sentAt {
		b.flush(h)
		b.sentAt = sentAt
	}
	b.count++
}

func (b *latencyBatch) flush(h *histogram) {
	if b.count > 0 {
		h.add(b.receivedAt-b.sentAt, b.count)
		b.count = 0
	}
}

// result holds the measurements of one run. Zero means not measured.
type result struct {
	// rate is in operations per second.
	rate float64
	// cpu and generatorCPU are in nanoseconds per operation, and p50 and p99 in nanoseconds.
	cpu, generatorCPU, p50, p99 float64
	// memory is in bytes per client.
	memory float64
}

// snapshot holds the cumulative counters of a run at one time.
type snapshot struct {
	takenAt           int64
	cpu, generatorCPU time.Duration
	counts            [bucketCount]int64
}

// resultSince returns the result of the interval from start to s, which must contain at least one operation.
func (s *snapshot) resultSince(start *snapshot) result {
	var count float64
	for i := range s.counts {
		count += float64(s.counts[i] - start.counts[i])
	}
	quantile := func(fraction float64) float64 {
		i := -1
		for cumulative := 0.0; cumulative < fraction*count; cumulative += float64(s.counts[i] - start.counts[i]) {
			i++
		}
		return float64(bucketMidpoint(i))
	}
	return result{
		rate: count / time.Duration(s.takenAt-start.takenAt).Seconds(),
		cpu:  float64(s.cpu-start.cpu) / count, generatorCPU: float64(s.generatorCPU-start.generatorCPU) / count,
		p50: quantile(0.5), p99: quantile(0.99),
	}
}

// readCPUTime sums the user and system time of pids. It reads their CPU clocks, because /proc has a resolution of 10 ms.
func readCPUTime(pids ...int) (total time.Duration) {
	for _, pid := range pids {
		const cpuClockSched = 2 // the clock id is encoded as in clock_getcpuclockid(3)
		var spec unix.Timespec
		if unix.ClockGettime(int32(^pid<<3|cpuClockSched), &spec) == nil { // if the broker has exited, its clients fail the run
			total += time.Duration(spec.Nano())
		}
	}
	return total
}

func readResidentBytes(pids ...int) (total int, err error) {
	for _, pid := range pids {
		statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
		if err != nil {
			return 0, err
		}
		var virtualPages, residentPages int
		if _, err := fmt.Sscan(string(statm), &virtualPages, &residentPages); err != nil {
			return 0, err
		}
		total += residentPages * os.Getpagesize()
	}
	return total, nil
}
