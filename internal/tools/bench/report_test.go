//go:build linux

package main

import (
	"errors"
	"io"
	"math"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestReport(t *testing.T) {
	underTest, fast, mochi := &broker{name: "ours"}, &broker{name: "fast", kind: peer}, &broker{name: "mochi", kind: peer}
	relay := &broker{name: "relay", kind: reference}
	plain := &scenario{name: "plain", description: "p", goals: []goal{
		{minRatio: 2, peer: bestPeer}, {minRatio: 20, peer: "mochi"}, {minRatio: 3, peer: "absent"},
	}}
	wide := &scenario{name: "wide", description: "w", comparedTo: "plain", maxCPURatio: 2}
	broken := &scenario{name: "broken", description: "b", goals: matchMochi}
	idle := &scenario{name: "quiet", description: "q", maxMemory: 8000}
	var output strings.Builder
	report{output: &output, plan: &plan{runCount: 3}, allSeries: []*series{
		{scenario: plain, broker: underTest, results: []result{{rate: 9e6, cpu: 100}, {rate: 1e6, cpu: 900}, {rate: 3e6, cpu: 300}}},
		{scenario: plain, broker: relay, results: []result{{rate: 8e6}}},
		{scenario: plain, broker: fast, threads: 2, results: []result{{rate: 2e6, cpu: 450, p50: 12_340, p99: 999_700, generatorCPU: 100}}},
		{scenario: plain, broker: mochi, results: []result{{rate: 90e3}, {rate: 110e3}}},
		{scenario: wide, broker: underTest, results: []result{{rate: 1e6, cpu: 750}}},
		{scenario: broken, broker: underTest, results: []result{{rate: 5}}, failures: []error{errors.New("a|b")}},
		{scenario: idle, broker: underTest, results: []result{{memory: 4200}}},
	}}.write()
	for _, row := range []string{
		"| plain: p | ours | 3.00 M/s | fast, 2.00 M/s | 1.50× | 30.0× |  | 2× the best: **missed**; 20× mochi: met; 3× absent: not measured |",
		"| wide: w | ours | 1.00 M/s |  |  |  | 2.50× plain | CPU within 2×: **missed** |",
		"| broken: b | ours | 5.00/s |  |  |  |  | **failed** |",
		"| plain | ours |  | 3.00 M/s | 1.00 M/s to 9.00 M/s | 300 ns |",
		"| plain | fast | 2 | 2.00 M/s |  | 450 ns | 12.3 µs | 1.00 ms | 100 ns, 20% of a core |",
		"| quiet: q | ours | 4.20 kB | 8 kB at most: met |",
		`| broken | ours | 1 of 2 | a\|b |`,
	} {
		if !strings.Contains(output.String(), "\n"+row) {
			t.Errorf("no row %s in\n%s", row, &output)
		}
	}
}

func TestResultSince(t *testing.T) {
	for _, unit := range []time.Duration{1, time.Microsecond, 7 * time.Millisecond} {
		var run benchmarkRun
		run.latencies.add(int64(time.Hour), 500) // before the measurement
		start := run.takeSnapshot()
		for n := range int64(1000) {
			run.latencies.add((n+1)*int64(unit), 3)
		}
		end := run.takeSnapshot()
		end.takenAt = start.takenAt + int64(2*time.Second)
		end.cpu = start.cpu + 3*time.Millisecond
		r := end.resultSince(start)
		if r.rate != 1500 || r.cpu != 1000 || math.Abs(r.p50/float64(500*unit)-1) > 0.01 || math.Abs(r.p99/float64(990*unit)-1) > 0.01 {
			t.Errorf("in units of %v: %#v", unit, r)
		}
	}
}

func TestCommand(t *testing.T) {
	env, err := startBroker(t.Context(), newInProcessBroker("relay", reference, 0, serveRelay), &scenario{}, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer env.close()
	for expected, f := range map[string]flags{
		"| ping: QoS 1, 1 pair, window 1 | 127.0.0.1:":           {Scenarios: []string{" Ping"}, Address: env.hostPort()},
		`unknown scenario "pong"; choose from all, backlog-200k`: {Scenarios: []string{"ping", "pong"}},
		"| ping | mochi | 1 | ":                                  {Scenarios: []string{"ping"}, Brokers: []string{"mochi"}, Threads: 1},
		`unknown broker "emqx"`:                                  {Brokers: []string{"emqx"}},
		"must be HOST:PORT":                                      {Address: "http://127.0.0.1:1"},
		"none of these brokers":                                  {Scenarios: []string{"replay"}, Brokers: []string{"relay"}},
		// The relay does not support MQTT 5.
		"queue failed on " + env.hostPort(): {Scenarios: []string{"queue"}, Address: env.hostPort()},
	} {
		var output strings.Builder
		f.Runs = 1
		f.Duration = testTiming.duration
		if err := f.run(t.Context(), &output, io.Discard); err != nil {
			output.WriteString(err.Error())
		}
		got := output.String()
		if !strings.Contains(got, expected) || strings.Contains(got, "Failed runs") != strings.Contains(expected, "failed") {
			t.Errorf("no %q in\n%s", expected, &output)
		}
	}
}

func TestReportComparesWithBaseline(t *testing.T) {
	plain := &scenario{name: "plain"}
	var output strings.Builder
	report{output: &output, plan: &plan{runCount: 1}, allSeries: []*series{
		{scenario: plain, broker: &broker{name: "mqttkube"}, results: []result{{rate: 3e6, cpu: 300}}},
		{scenario: plain, broker: &broker{name: baselineName, kind: reference}, results: []result{{rate: 2e6, cpu: 400}}},
	}}.write()
	if expected := "| plain | mqttkube | 3.00 M/s | 2.00 M/s | 1.50× | 0.75× |"; !strings.Contains(output.String(), expected) {
		t.Errorf("no row %s in\n%s", expected, &output)
	}
}

func TestBaselineRunsAlternatelyWithBinary(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "mqttkube")
	build := exec.CommandContext(t.Context(), "go", "build", "-o", binary, "github.com/mqttkube/bridge/cmd/mqttkube")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, output)
	}
	f := flags{
		Scenarios: []string{"ping"}, Brokers: []string{"mqttkube"}, Binary: binary, Baseline: binary, Runs: 2, Duration: testTiming.duration,
	}
	var output, progress strings.Builder
	if err := f.run(t.Context(), &output, &progress); err != nil {
		t.Fatal(err)
	}
	var order []string
	for line := range strings.Lines(progress.String()) {
		order = append(order, strings.Fields(line)[1])
	}
	if expected := []string{"mqttkube", "baseline", "mqttkube", "baseline"}; !slices.Equal(order, expected) {
		t.Errorf("got runs %v, expected %v", order, expected)
	}
	if !strings.Contains(output.String(), "## Baseline") {
		t.Errorf("no baseline table in\n%s", &output)
	}
}
