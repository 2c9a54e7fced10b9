//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
)

// plan lists the scenarios and brokers to measure.
type plan struct {
	scenarios []scenario
	brokers   []*broker
	timing    timing
	runCount  int
	// threads, if positive, is the thread count of the brokers that have tuneThreads set.
	threads  int
	progress io.Writer
}

// series holds all runs of one scenario on one broker.
type series struct {
	scenario *scenario
	broker   *broker
	threads  int
	results  []result
	failures []error
}

// execute runs the brokers round-robin, so that a slow period of the machine affects all of
// them equally. If ctx ends, it returns the results so far.
func (p *plan) execute(ctx context.Context) (allSeries []*series) {
	for i := range p.scenarios {
		firstIndex := len(allSeries)
		for _, b := range p.brokers {
			if b.supports(&p.scenarios[i]) {
				s := &series{scenario: &p.scenarios[i], broker: b}
				s.threads = p.selectThreadCount(ctx, s)
				allSeries = append(allSeries, s)
			}
		}
		for runIndex := range p.runCount {
			for _, s := range allSeries[firstIndex:] {
				measured, err := s.runOnce(ctx, s.threads, p.timing)
				if ctx.Err() != nil {
					return allSeries
				}
				summary := measured.String()
				if err != nil {
					s.failures = append(s.failures, err)
					summary = "FAILED: " + err.Error()
				} else {
					s.results = append(s.results, measured)
				}
				fmt.Fprintf(p.progress, "%-18s %-9s %d/%d  %s\n", s.scenario.name, s.broker.name, runIndex+1, p.runCount, summary)
			}
		}
	}
	return allSeries
}

// selectThreadCount returns the fastest of one thread, half the cores and all cores, measured in short runs.
func (p *plan) selectThreadCount(ctx context.Context, s *series) (best int) {
	if !s.broker.tuneThreads || s.scenario.maxMemory > 0 {
		return 0
	}
	if p.threads > 0 {
		return p.threads
	}
	short := timing{duration: p.timing.duration / 2, stallTimeout: p.timing.stallTimeout}
	var bestRate float64
	for _, threads := range slices.Compact([]int{1, max(runtime.NumCPU()/2, 1), runtime.NumCPU()}) {
		if measured, err := s.runOnce(ctx, threads, short); err == nil && measured.rate > bestRate {
			best, bestRate = threads, measured.rate
		}
	}
	return best
}

// runOnce starts a new broker, so that no run inherits the heap or files of another.
func (s *series) runOnce(ctx context.Context, threads int, timing timing) (result, error) {
	env, err := startBroker(ctx, s.broker, s.scenario, threads)
	if err != nil {
		return result{}, fmt.Errorf("start the broker: %w", err)
	}
	defer env.close()
	runtime.GC()
	measured, err := runScenario(env.ctx, *s.scenario, env.target, timing)
	return measured, cmp.Or(context.Cause(env.ctx), err)
}

// median returns the median of each field over the successful runs, or zeros if s is nil or has none.
func (s *series) median() result {
	if s == nil || len(s.results) == 0 {
		return result{}
	}
	medianOf := func(getField func(result) float64) float64 {
		values := make([]float64, len(s.results))
		for i, r := range s.results {
			values[i] = getField(r)
		}
		slices.Sort(values)
		return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
	}
	return result{
		rate:         medianOf(func(r result) float64 { return r.rate }),
		cpu:          medianOf(func(r result) float64 { return r.cpu }),
		generatorCPU: medianOf(func(r result) float64 { return r.generatorCPU }),
		p50:          medianOf(func(r result) float64 { return r.p50 }),
		p99:          medianOf(func(r result) float64 { return r.p99 }),
		memory:       medianOf(func(r result) float64 { return r.memory }),
	}
}
