//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// report writes the results of a plan as Markdown.
type report struct {
	*plan
	output    io.Writer
	allSeries []*series
}

func (r report) write() {
	fmt.Fprintf(r.output, "Machine: %s.\n\n", describeMachine())
	fmt.Fprintf(r.output, "Each figure is the median of %d runs of %v. Payloads have %d bytes unless stated. "+
		"CPU time is per delivered message, round trip, connection or subscription.\n", r.runCount, r.timing.duration, defaultPayloadSize)

	var brokers, goals, comparisons, details, memory, failures [][]string
	for _, b := range r.brokers {
		brokers = append(brokers, []string{b.name, b.version, b.settings})
	}
	for _, s := range r.allSeries {
		median, name := s.median(), s.scenario.name
		if len(s.failures) > 0 {
			failedRuns := fmt.Sprint(len(s.failures), " of ", len(s.failures)+len(s.results))
			failures = append(failures, []string{name, s.broker.name, failedRuns, s.failures[0].Error()})
		}
		if s.scenario.maxMemory > 0 {
			memory = append(memory, []string{s.scenario.title(), s.broker.name, formatBytes(median.memory), r.describeGoals(s)})
			continue
		}
		if s.broker.kind == subject {
			goals = append(goals, r.buildGoalRow(s))
			if baseline := r.findFastest(name, baselineName).median(); baseline.rate > 0 {
				comparisons = append(comparisons, []string{
					name, s.broker.name, formatRate(median.rate), formatRate(baseline.rate),
					formatRatio(divideOrZero(median.rate, baseline.rate)), formatRatio(divideOrZero(median.cpu, baseline.cpu)),
				})
			}
		}
		threads := ""
		if s.threads > 0 {
			threads = fmt.Sprint(s.threads)
		}
		details = append(details, []string{
			name, s.broker.name, threads, formatRate(median.rate), s.formatRateRange(),
			formatDuration(median.cpu), formatDuration(median.p50), formatDuration(median.p99), median.formatGeneratorLoad(),
		})
	}
	r.writeTable("Brokers", brokers, "Broker", "Version", "Settings")
	r.writeTable("Goals", goals, "Scenario", "Broker", "Rate", "Best peer", "Ratio to best", "Ratio to mochi", "Relative CPU", "Goal")
	r.writeTable("Baseline", comparisons, "Scenario", "Broker", "Rate", "Baseline rate", "Rate ratio", "CPU ratio")
	r.writeTable("Rates and latency", details, "Scenario", "Broker", "Threads", "Rate", "Rate range", "CPU", "p50", "p99", "Generator CPU")
	r.writeTable("Memory", memory, "Scenario", "Broker", "Resident memory per client", "Goal")
	r.writeTable("Failed runs", failures, "Scenario", "Broker", "Runs", "First error")
}

func (r report) writeTable(title string, rows [][]string, header ...string) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(r.output, "\n## %s\n\n", title)
	for _, row := range append([][]string{header, slices.Repeat([]string{"---"}, len(header))}, rows...) {
		for _, cell := range row {
			fmt.Fprintf(r.output, "| %s ", strings.ReplaceAll(cell, "|", `\|`))
		}
		fmt.Fprintln(r.output, "|")
	}
}

// findFastest returns the series of scenario on the named broker or, if broker is bestPeer,
// on the fastest peer. It returns nil if no such series has a successful run.
func (r report) findFastest(scenario, broker string) (best *series) {
	for _, s := range r.allSeries {
		matches := s.broker.name == broker || broker == bestPeer && s.broker.kind == peer
		if matches && s.scenario.name == scenario && s.median().rate > best.median().rate {
			best = s
		}
	}
	return best
}

// rateRatio returns the rate of s divided by the rate of peer, or zero if either is missing.
func (r report) rateRatio(s *series, peer string) float64 {
	return divideOrZero(s.median().rate, r.findFastest(s.scenario.name, peer).median().rate)
}

// cpuRatio returns the CPU time of s divided by that of its comparedTo scenario, or zero if either is missing.
func (r report) cpuRatio(s *series) float64 {
	return divideOrZero(s.median().cpu, r.findFastest(s.scenario.comparedTo, s.broker.name).median().cpu)
}

func divideOrZero(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

func (r report) buildGoalRow(s *series) []string {
	var best, relativeCPU string
	if b := r.findFastest(s.scenario.name, bestPeer); b != nil {
		best = b.broker.name + ", " + formatRate(b.median().rate)
	}
	if ratio := r.cpuRatio(s); ratio > 0 {
		relativeCPU = formatRatio(ratio) + " " + s.scenario.comparedTo
	}
	return []string{
		s.scenario.title(), s.broker.name, formatRate(s.median().rate),
		best, formatRatio(r.rateRatio(s, bestPeer)), formatRatio(r.rateRatio(s, "mochi")), relativeCPU, r.describeGoals(s),
	}
}

// describeGoals lists the goals of a subject, and whether each is met.
func (r report) describeGoals(s *series) string {
	if s.broker.kind != subject {
		return ""
	}
	if len(s.failures) > 0 {
		return "**failed**"
	}
	var descriptions []string
	addGoal := func(goal string, measured float64, met bool) {
		switch {
		case measured == 0:
			goal += ": not measured"
		case met:
			goal += ": met"
		default:
			goal += ": **missed**"
		}
		descriptions = append(descriptions, goal)
	}
	if g := s.broker.shimGoal; g != nil {
		ratio := r.rateRatio(s, g.peer)
		addGoal(fmt.Sprintf("%g× %s, at %.2f×", g.minRatio, g.peer, ratio), ratio, ratio >= g.minRatio)
		return descriptions[0]
	}
	for _, g := range s.scenario.goals {
		ratio := r.rateRatio(s, g.peer)
		addGoal(fmt.Sprintf("%g× %s", g.minRatio, g.peer), ratio, ratio >= g.minRatio)
	}
	if limit, ratio := s.scenario.maxCPURatio, r.cpuRatio(s); limit > 0 {
		addGoal(fmt.Sprintf("CPU within %g×", limit), ratio, ratio <= limit)
	}
	if limit, memory := s.scenario.maxMemory, s.median().memory; limit > 0 {
		addGoal(fmt.Sprintf("%g kB at most", limit/1000), memory, memory <= limit)
	}
	return strings.Join(descriptions, "; ")
}

func (s *series) formatRateRange() string {
	if len(s.results) < 2 {
		return ""
	}
	byRate := func(a, b result) int { return cmp.Compare(a.rate, b.rate) }
	return formatRate(slices.MinFunc(s.results, byRate).rate) + " to " + formatRate(slices.MaxFunc(s.results, byRate).rate)
}

// formatGeneratorLoad shows whether the load generator, and not the broker, limits the rate.
func (r result) formatGeneratorLoad() string {
	if r.rate == 0 {
		return ""
	}
	return fmt.Sprintf("%s, %.0f%% of a core", formatDuration(r.generatorCPU), 100*r.generatorCPU*r.rate/float64(time.Second))
}

func (r result) String() string {
	if r.rate == 0 {
		return formatBytes(r.memory) + " per client"
	}
	return fmt.Sprintf("%9s  CPU %-8s p50 %-8s p99 %-8s generator CPU %s",
		formatRate(r.rate), formatDuration(r.cpu), formatDuration(r.p50), formatDuration(r.p99), r.formatGeneratorLoad())
}

func formatRate(perSecond float64) string { return formatScaled(perSecond, "/s", " k/s", " M/s") }
func formatDuration(nanoseconds float64) string {
	return formatScaled(nanoseconds, " ns", " µs", " ms", " s")
}
func formatBytes(bytes float64) string { return formatScaled(bytes, " B", " kB", " MB") }
func formatRatio(ratio float64) string { return formatScaled(ratio, "×") }

// formatScaled formats value with three significant digits. Each of units is 1000 times the
// previous one. Zero means not measured, and is formatted as the empty string.
func formatScaled(value float64, units ...string) string {
	for value >= 999.5 && len(units) > 1 {
		value /= 1000
		units = units[1:]
	}
	switch {
	case value == 0:
		return ""
	case value < 9.995:
		return fmt.Sprintf("%.2f%s", value, units[0])
	case value < 99.95:
		return fmt.Sprintf("%.1f%s", value, units[0])
	}
	return fmt.Sprintf("%.0f%s", value, units[0])
}

var cpuModel = regexp.MustCompile(`(?m)^model name\s*: (.*)`)

// describeMachine describes the hardware and the kernel, and ignores errors in reading them.
func describeMachine() string {
	model := runtime.GOARCH
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	if match := cpuModel.FindSubmatch(cpuinfo); match != nil {
		model = string(match[1])
	}
	var (
		system unix.Sysinfo_t
		uname  unix.Utsname
		disk   unix.Statfs_t
	)
	_, _, _ = unix.Sysinfo(&system), unix.Uname(&uname), unix.Statfs(os.TempDir(), &disk)
	release, _, _ := strings.Cut(unix.ByteSliceToString(uname.Release[:]), "-")
	text := fmt.Sprintf("%d cores of %s, shared with the load generator; %.0f GiB; Linux %s; %s",
		runtime.NumCPU(), model, float64(system.Totalram)*float64(system.Unit)/(1<<30), release, runtime.Version())
	if disk.Type == unix.TMPFS_MAGIC {
		text += "; **data directories are in memory, so syncing is free: set TMPDIR to a disk**"
	}
	return text
}
