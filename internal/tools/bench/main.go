//go:build linux

// Bench compares mqttkube with other MQTT brokers or with another mqttkube binary, or measures
// a running broker, and prints Markdown tables. It runs on Linux.
//
//	go run ./internal/tools/bench                    # the core scenarios, on every installed broker
//	go run ./internal/tools/bench --scenarios all    # the core and wide scenarios
//	go run ./internal/tools/bench -s ping -b mqttkube --runs 1
//	go run ./internal/tools/bench -b mqttkube --baseline /path/to/older/mqttkube
//	go run ./internal/tools/bench --address 127.0.0.1:1883
//
// The load is closed-loop: a publisher has at most a window of messages unacknowledged or undelivered,
// and writes an eighth of the window at a time. Latency is measured from that write to the subscriber's
// read, so it includes queueing. A message that is lost, duplicated or reordered fails the run.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"slices"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
)

type flags struct {
	Scenarios []string      `short:"s" default:"core" help:"Scenario names, or the groups core, wide or all."`
	Brokers   []string      `short:"b" help:"Broker names, or the groups peers or all. The default is every installed broker, or none with --address."`
	Duration  time.Duration `short:"d" default:"2s" help:"Measurement time of each run. A warm-up of one fifth of it comes first."`
	Runs      int           `short:"r" default:"5" help:"Number of runs for each median."`
	Threads   int           `help:"Thread count of the peers. The default is the fastest count in a short run of each scenario."`
	List      bool          `help:"List the scenarios."`

	Binary   string `type:"existingfile" help:"Path of the mqttkube binary. By default it is built from this checkout."`
	Baseline string `type:"existingfile" help:"Path of a second mqttkube binary to compare with. The two binaries run alternately."`
	Address  string `help:"Address of a running broker: HOST:PORT, or an mqtt, mqtts, ws or wss URL. Stored and retained messages are not deleted from it."`
	Bridge   bool   `help:"The broker at --address is mqttkube, so it supports store replay and $serve responders."`
	Username string `help:"User name for --address."`
	Password string `env:"BENCH_PASSWORD" help:"Password or token for --address."`

	CPUProfile string `type:"path" help:"Write a CPU profile of the load generator to this file."`

	// Child and ChildEnvironment are set by spawnChild.
	Child            string `hidden:""`
	ChildEnvironment string `hidden:"" name:"child-site"`
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("bench"), kong.Description("Compare mqttkube with other MQTT brokers, and print Markdown tables."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if f.Child != "" {
		command.FatalIfErrorf(serveChild(ctx, f.Child, f.ChildEnvironment))
		return
	}
	runtime.GOMAXPROCS(max(runtime.NumCPU()/2, 1)) // the other half is for the broker
	command.FatalIfErrorf(f.run(ctx, os.Stdout, os.Stderr))
}

func (f *flags) run(ctx context.Context, output, progress io.Writer) (err error) {
	if f.List {
		for _, s := range scenarios {
			fmt.Fprintf(output, "%-19s %s\n", s.name, s.description)
		}
		return nil
	}
	if f.Runs < 1 || f.Duration <= 0 || f.Threads < 0 {
		return errors.New("--runs, --duration and --threads must be positive")
	}
	p := &plan{timing: timing{duration: f.Duration, stallTimeout: 5 * time.Second}, runCount: f.Runs, threads: f.Threads, progress: progress}
	p.scenarios, err = selectScenarios(f.Scenarios)
	if err != nil {
		return err
	}
	buildDir, err := os.MkdirTemp("", "mqttkube-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(buildDir)
	p.brokers, err = f.findBrokers(ctx, buildDir, progress)
	if err != nil {
		return err
	}
	if err := shareFileLimit(); err != nil {
		return err
	}
	if f.CPUProfile != "" {
		file, err := os.Create(f.CPUProfile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}

	allSeries := p.execute(ctx)
	if len(allSeries) == 0 {
		return errors.New("none of these brokers has the features that these scenarios require")
	}
	report{output: output, plan: p, allSeries: allSeries}.write()
	for _, s := range allSeries {
		if s.broker.kind == subject && len(s.failures) > 0 {
			return fmt.Errorf("%s failed on %s: %w", s.scenario.name, s.broker.name, s.failures[0])
		}
	}
	return context.Cause(ctx)
}

// findBrokers skips a broker that is not installed, unless --brokers names it.
func (f *flags) findBrokers(ctx context.Context, buildDir string, progress io.Writer) (found []*broker, err error) {
	if f.Address != "" {
		b, err := newExternalBroker(f.Address, f.Bridge, f.Username, f.Password)
		if err != nil {
			return nil, err
		}
		found = append(found, b)
	} else if len(f.Brokers) == 0 {
		f.Brokers = []string{"all"}
	}
	selected, err := selectByName("broker", listBrokers(f.Binary, buildDir), f.Brokers, func(b *broker) []string {
		if b.kind == peer {
			return []string{"all", "peers", b.name}
		}
		return []string{"all", b.name}
	})
	if err != nil {
		return nil, err
	}
	if f.Baseline != "" {
		selected = append(selected, newMqttkubeBroker(baselineName, reference, f.Baseline, buildDir))
	}
	for _, b := range selected {
		b.version, err = b.locate(ctx)
		switch {
		case err == nil:
			found = append(found, b)
		case errors.Is(err, exec.ErrNotFound) && !slices.Contains(f.Brokers, b.name):
			fmt.Fprintf(progress, "skipping %s: %v\n", b.name, err)
		default:
			return nil, fmt.Errorf("%s: %w", b.name, err)
		}
	}
	return found, nil
}

// shareFileLimit makes child processes inherit this process's RLIMIT_NOFILE. Go raises the
// limit at startup, and restores it for child processes unless the program has set it.
func shareFileLimit() error {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
}
