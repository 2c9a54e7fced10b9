//go:build linux

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net/url"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mqttkube/bridge/internal/wait"
)

// target holds what a client needs to connect to a running broker.
type target struct {
	address *url.URL
	// publisherAddress, if set, replaces address for publishers.
	publisherAddress *url.URL
	tlsConfig        *tls.Config
	username         string
	password         []byte
	features         features
	// pids are the broker's process ids, if they are known.
	pids []int
}

// timing holds the measurement duration of a run, and the time without progress after which it fails.
type timing struct{ duration, stallTimeout time.Duration }

// benchmarkRun is one run of one scenario on one target.
type benchmarkRun struct {
	scenario
	target
	timing
	// runID makes the topics and client ids of this run unique.
	runID string

	// ctx is canceled when the run ends. Its cause is the first failure.
	ctx        context.Context
	fail       context.CancelCauseFunc
	goroutines sync.WaitGroup

	latencies histogram
	// unmeasuredProgress counts the progress that latencies does not, such as connection setup.
	unmeasuredProgress atomic.Int64
	// describeStall holds a func() string. A nil function disables stall detection.
	describeStall atomic.Value
	// propertyBytes is the encoded size of the user properties of each message.
	propertyBytes int
}

// runScenario runs s on target. A message that is lost, duplicated, reordered or refused is an error.
func runScenario(ctx context.Context, s scenario, target target, timing timing) (result, error) {
	s.pattern = cmp.Or(s.pattern, "events")
	s.payloadSize = cmp.Or(s.payloadSize, defaultPayloadSize)
	s.fanOut = cmp.Or(s.fanOut, 1)
	if s.workload == nil {
		s.workload = measureStream
	}
	r := &benchmarkRun{scenario: s, target: target, timing: timing, runID: fmt.Sprintf("%04x", rand.N(1<<16))}
	r.ctx, r.fail = context.WithCancelCause(ctx)
	r.describeStall.Store(func() string { return "the broker did not respond" })
	r.goroutines.Go(r.detectStalls)
	measured, err := s.workload(r)
	err = cmp.Or(context.Cause(r.ctx), err)
	r.fail(nil)
	r.goroutines.Wait()
	return measured, err
}

func (r *benchmarkRun) disableStallDetection() { r.describeStall.Store((func() string)(nil)) }

// detectStalls fails the run if it makes no progress for stallTimeout.
func (r *benchmarkRun) detectStalls() {
	for lastProgress := int64(-1); ; {
		progress := r.unmeasuredProgress.Load() + r.latencies.total()
		if describe := r.describeStall.Load().(func() string); progress == lastProgress && describe != nil {
			r.fail(fmt.Errorf("%s for %v", describe(), r.stallTimeout))
		}
		lastProgress = progress
		if r.sleep(r.stallTimeout) != nil {
			return
		}
	}
}

// sleep returns early, with the cause, if the run ends.
func (r *benchmarkRun) sleep(duration time.Duration) error {
	wait.Sleep(r.ctx, duration)
	return context.Cause(r.ctx)
}

// waitUntil polls condition, so that the message path needs no signaling.
func (r *benchmarkRun) waitUntil(condition func() bool) error {
	for !condition() {
		if err := r.sleep(time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

func (r *benchmarkRun) takeSnapshot() *snapshot {
	s := &snapshot{takenAt: readClock(), cpu: readCPUTime(r.pids...), generatorCPU: readCPUTime(os.Getpid())}
	for i := range s.counts {
		s.counts[i] = r.latencies[i].Load()
	}
	return s
}

// measureSteadyState lets a running workload warm up, and then measures it for the run's duration.
func (r *benchmarkRun) measureSteadyState() (result, error) {
	if err := r.sleep(r.duration / 5); err != nil {
		return result{}, err
	}
	start := r.takeSnapshot()
	startCount := r.latencies.total()
	if err := cmp.Or(r.sleep(r.duration), r.waitUntil(func() bool { return r.latencies.total() > startCount })); err != nil {
		return result{}, err
	}
	return r.takeSnapshot().resultSince(start), nil
}

// setupConcurrency does not exceed the smallest listen backlog of the peers.
const setupConcurrency = 32

// runTasks calls task for each index below count, on up to concurrency goroutines. An error fails the run.
func (r *benchmarkRun) runTasks(count, concurrency int, task func(index int) error) error {
	var group errgroup.Group
	group.SetLimit(concurrency)
	for i := 0; i < count && r.ctx.Err() == nil; i++ {
		group.Go(func() error {
			err := task(i)
			if err != nil {
				r.fail(err)
			}
			return err
		})
	}
	return cmp.Or(group.Wait(), context.Cause(r.ctx))
}

func (r *benchmarkRun) topicPrefix() string { return r.pattern + "/bench/" + r.runID + "/" }

// buildTopic returns the first topic of a client.
func (r *benchmarkRun) buildTopic(clientIndex int) string {
	if r.topicCount > 0 {
		return r.buildNumberedTopic(clientIndex, 0)
	}
	return fmt.Sprintf("%s%d", r.topicPrefix(), clientIndex)
}

func (r *benchmarkRun) buildNumberedTopic(clientIndex, topicIndex int) string {
	var digits [topicDigits]byte
	putTopicNumber(digits[:], uint32(topicIndex))
	return fmt.Sprintf("%s%d/%s/v", r.topicPrefix(), clientIndex, digits)
}

// buildNumberedFilter returns a filter that matches one numbered topic. It has a wildcard if topicIndex is odd.
func (r *benchmarkRun) buildNumberedFilter(clientIndex, topicIndex int) string {
	topic := r.buildNumberedTopic(clientIndex, topicIndex)
	if topicIndex%2 == 1 {
		return topic[:len(topic)-1] + "+"
	}
	return topic
}
