//go:build unix

// Command soak injects faults into mqttkube under load, and checks its delivery guarantees.
//
// It sends numbered messages on all five patterns through gateway processes on loopback, while
// it kills gateways, restarts the bus, drops and stalls connections, and takes over sessions.
// It then compares the acknowledged messages with the delivered ones, prints the counts, and
// fails if a guarantee was violated or a process leaked resources.
//
//	go run ./internal/tools/soak --duration 10m
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
)

type settings struct {
	Duration time.Duration `default:"1m" help:"Duration of fault injection."`
	Every    time.Duration `default:"2s" help:"Interval between faults. A stall lasts up to four intervals."`
	Rate     int           `default:"100" help:"Messages per second from each publisher, up to 10000."`
	Bus      []string      `default:"embedded,kubemq" enum:"embedded,kubemq" help:"Topologies to run concurrently. embedded: one gateway on its embedded bus. kubemq: two gateways on the gRPC port of a third mqttkube."`
	Seed     uint64        `help:"Random seed, which repeats the faults of an earlier run."`
	Binary   string        `type:"existingfile" help:"Path of the mqttkube binary. By default it is built from this checkout."`
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var s settings
	parsed := kong.Parse(&s, kong.Name("soak"),
		kong.Description("Inject faults into mqttkube on loopback, and check its delivery guarantees."))
	_, err := s.runSoak(ctx, os.Stdout)
	parsed.FatalIfErrorf(err)
}

// runSoak runs each topology of s.Bus. It keeps its temporary directory, which has the process logs, only on an error.
func (s settings) runSoak(ctx context.Context, output io.Writer) (runs []*soakRun, err error) {
	if s.Duration <= 0 || s.Every <= 0 || s.Rate < 1 || s.Rate > 10_000 {
		return nil, errors.New("--duration and --every must be positive, and --rate from 1 to 10000")
	}
	s.Seed = cmp.Or(s.Seed, rand.Uint64N(1e9)+1)
	dir, err := os.MkdirTemp("", "mqttkube-soak-")
	if err != nil {
		return nil, err
	}
	if s.Binary == "" {
		s.Binary = filepath.Join(dir, "mqttkube")
		build := exec.CommandContext(ctx, "go", "build", "-o", s.Binary, "github.com/mqttkube/bridge/cmd/mqttkube")
		if buildOutput, err := build.CombinedOutput(); err != nil {
			err = fmt.Errorf("go build: %w; run this in the repository, or pass --binary\n%s", err, buildOutput)
			return nil, errors.Join(err, os.RemoveAll(dir))
		}
	}
	fmt.Fprintf(output, "Soaking for %v with seed %d, at %d messages per second from each publisher.\n", s.Duration, s.Seed, s.Rate)

	var goroutines sync.WaitGroup
	errs := make([]error, len(s.Bus))
	for i, bus := range s.Bus {
		r := &soakRun{settings: s, topology: bus, dir: filepath.Join(dir, fmt.Sprint(i, "-", bus))}
		runs = append(runs, r)
		goroutines.Go(func() { errs[i] = r.execute(ctx) })
	}
	goroutines.Wait()
	for i, r := range runs {
		r.writeReport(output)
		if errs[i] != nil {
			errs[i] = fmt.Errorf("%s: %w", r.topology, errs[i])
		}
	}
	if err := errors.Join(errs...); err != nil {
		return runs, fmt.Errorf("%w\nthe logs and the list of faults are in %s", err, dir)
	}
	fmt.Fprintln(output, "\nNo guarantee was violated.")
	return runs, os.RemoveAll(dir)
}
