//go:build unix

package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

const (
	requestTimeout = 2 * time.Second
	// responseMargin allows for the delay that a loaded machine adds to a response.
	responseMargin = 2 * time.Second
)

// fault is one kind of failure to inject.
type fault struct {
	name string
	// endFraction is the fraction of the run after which the fault is no longer injected.
	// Restarts end early, because a restart near the end would hide a resource leak.
	endFraction float64
	inject      func() (target string, err error)
	count       int
}

func (r *soakRun) planFaults(random *rand.Rand) {
	stallProxy := func(p *proxy) { p.stall(time.Duration(random.Int64N(int64(4 * r.Every)))) }
	restartOneOf := func(signal os.Signal, candidates ...*process) func() (string, error) {
		return func() (string, error) {
			p := candidates[random.IntN(len(candidates))]
			return p.name, r.restartProcess(p, signal, time.Duration(random.Int64N(int64(r.Every))))
		}
	}
	applyToRandomClients := func(apply func(*client)) func() (string, error) {
		return func() (ids string, _ error) {
			for _, i := range random.Perm(len(r.clients))[:len(r.clients)/3] {
				apply(r.clients[i])
				ids += r.clients[i].id + " "
			}
			return ids, nil
		}
	}
	r.faults = []*fault{
		{name: "kill -9 a gateway", endFraction: 0.6, inject: restartOneOf(os.Kill, r.gateways...)},
		{name: "stop and start a gateway", endFraction: 0.6, inject: restartOneOf(syscall.SIGTERM, r.gateways...)},
		{name: "drop client connections", endFraction: 1, inject: applyToRandomClients(func(c *client) { c.proxy.dropConnections() })},
		{name: "stall client connections", endFraction: 1, inject: applyToRandomClients(func(c *client) { stallProxy(c.proxy) })},
		{name: "take over sessions", endFraction: 1, inject: applyToRandomClients(func(c *client) { wait.Notify(c.takeover) })},
	}
	if r.bus == nil {
		return
	}
	applyToRandomBusProxy := func(apply func(*proxy)) func() (string, error) {
		return func() (string, error) {
			i := random.IntN(len(r.busProxies))
			apply(r.busProxies[i])
			return r.gateways[i].name, nil
		}
	}
	r.faults = append(r.faults,
		&fault{name: "kill -9 the bus", endFraction: 0.8, inject: restartOneOf(os.Kill, r.bus)},
		&fault{name: "stop and start the bus", endFraction: 0.8, inject: restartOneOf(syscall.SIGTERM, r.bus)},
		&fault{name: "drop a connection to the bus", endFraction: 1, inject: applyToRandomBusProxy((*proxy).dropConnections)},
		&fault{name: "stall a connection to the bus", endFraction: 1, inject: applyToRandomBusProxy(stallProxy)},
	)
}

// injectFaults repeatedly injects every kind of fault in a random order. The first round completes even in a short run.
func (r *soakRun) injectFaults() error {
	faultLog, err := os.Create(filepath.Join(r.dir, "faults.log"))
	if err != nil {
		return err
	}
	defer faultLog.Close()
	random := rand.New(rand.NewPCG(r.Seed, 0))
	r.planFaults(random)
	startedAt := time.Now()
	elapsedFraction := func() float64 { return time.Since(startedAt).Seconds() / r.Duration.Seconds() }
	for round := 0; round == 0 || elapsedFraction() < 1; round++ {
		for _, i := range random.Perm(len(r.faults)) {
			f := r.faults[i]
			if round > 0 && elapsedFraction() >= f.endFraction {
				continue
			}
			if !wait.Sleep(r.ctx, r.Every) {
				return nil
			}
			injectedAt := time.Now()
			target, err := f.inject()
			fmt.Fprintf(faultLog, "%s %s: %s\n", injectedAt.Format(time.RFC3339Nano), f.name, target)
			if err != nil {
				return err
			}
			f.count++
		}
	}
	return nil
}

func (r *soakRun) restartProcess(p *process, signal os.Signal, downtime time.Duration) error {
	if err := p.stop(signal); err != nil {
		return err
	}
	wait.Sleep(r.ctx, downtime)
	for _, c := range r.requesters {
		if c.gateway == p {
			c.ledger.recordSessionLoss(requestTimeout + responseMargin)
		}
	}
	return p.start()
}
