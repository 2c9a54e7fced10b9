//go:build unix

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

// waitTimeout bounds each call of waitUntil.
const waitTimeout = time.Minute

// soakRun is the soak test of one topology, "embedded" or "kubemq".
type soakRun struct {
	settings
	topology, dir string
	// ctx is canceled when the run ends. Its cause is the first fatal error.
	ctx        context.Context
	fail       context.CancelCauseFunc
	goroutines sync.WaitGroup

	// bus is nil in the embedded topology. busProxies connect each of gateways to it.
	bus        *process
	gateways   []*process
	processes  []*process
	busProxies []*proxy

	clients, requesters []*client
	// lateClients create the clients that start after the last fault.
	lateClients []func() *client
	ledgers     []*ledger
	faults      []*fault
	publishing  atomic.Bool
}

func (r *soakRun) execute(ctx context.Context) error {
	r.ctx, r.fail = context.WithCancelCause(ctx)
	err := r.startProcesses()
	if err == nil {
		err = r.applyLoad()
	}
	if err == nil {
		err = r.waitForBaselineUsage()
	}
	err = cmp.Or(context.Cause(r.ctx), err)
	r.fail(nil)
	r.goroutines.Wait()
	if ctx.Err() != nil {
		return err
	}
	for _, l := range r.ledgers {
		err = errors.Join(err, l.checkGuarantees())
	}
	return err
}

func (r *soakRun) startProcesses() (err error) {
	if err := os.Mkdir(r.dir, 0o700); err != nil {
		return err
	}
	r.gateways = []*process{{run: r, name: "a"}}
	if r.topology == "kubemq" {
		r.bus = &process{run: r, name: "bus"}
		r.processes = []*process{r.bus}
		r.gateways = append(r.gateways, &process{run: r, name: "b"})
		for _, gateway := range r.gateways {
			busProxy, err := startProxy(r.bus, "grpc")
			if err != nil {
				return err
			}
			r.busProxies = append(r.busProxies, busProxy)
			gateway.args = []string{"--kubemq", busProxy.address}
		}
	}
	r.processes = append(r.processes, r.gateways...)
	for _, p := range r.processes {
		if err := p.start(); err != nil {
			return err
		}
		if err := r.waitUntil(p.name+" is ready", p.isReady); err != nil {
			return err
		}
	}
	// The bus is measured last, after the gateways have opened their long-lived streams.
	for _, p := range slices.Backward(r.processes) {
		p.usageBefore, err = p.measureUsage()
		if err != nil {
			return err
		}
	}
	return nil
}

// applyLoad returns when the ledgers are complete and every session has ended.
func (r *soakRun) applyLoad() error {
	var clientGoroutines sync.WaitGroup
	ctx, stopClients := context.WithCancel(r.ctx)
	defer clientGoroutines.Wait()
	defer stopClients()
	clientCount := 0
	startClient := func(c *client) (err error) {
		clientCount++
		c.run = r
		c.id = fmt.Sprint(c.gateway.name, clientCount)
		c.takeover = make(chan struct{}, 1)
		c.proxy, err = startProxy(c.gateway, "mqtt")
		if err == nil {
			clientGoroutines.Go(func() { c.runSession(ctx) })
		}
		return err
	}

	r.publishing.Store(true)
	for i, gateway := range r.gateways {
		r.addTraffic(gateway, r.gateways[(i+1)%len(r.gateways)])
	}
	for _, c := range r.clients {
		if err := startClient(c); err != nil {
			return err
		}
	}
	if err := r.waitForDeliveries("at the start"); err != nil {
		return err
	}
	if err := r.injectFaults(); err != nil {
		return err
	}
	if err := r.waitForDeliveries("after the last fault"); err != nil {
		return err
	}
	r.publishing.Store(false)
	for _, newClient := range r.lateClients {
		if err := startClient(newClient()); err != nil {
			return err
		}
	}
	return r.waitUntil("every acknowledged message is delivered", func() bool {
		// The clients are checked first, so that no acknowledgement can arrive after the ledgers are checked.
		return !slices.ContainsFunc(r.clients, (*client).isBusy) && !slices.ContainsFunc(r.ledgers, (*ledger).hasUndelivered)
	})
}

// waitForDeliveries waits for the stalls to end, and then until every receiver gets a new message.
func (r *soakRun) waitForDeliveries(phase string) error {
	for _, busProxy := range r.busProxies {
		wait.Sleep(r.ctx, busProxy.remainingStall())
	}
	for _, c := range r.clients {
		wait.Sleep(r.ctx, c.proxy.remainingStall())
	}
	since := time.Now()
	for _, l := range r.ledgers {
		if err := r.waitUntil(l.topic+" delivers "+phase, func() bool { return l.hasDeliveredSince(since) }); err != nil {
			return err
		}
	}
	return nil
}

func (r *soakRun) waitForBaselineUsage() (err error) {
	for _, p := range r.processes {
		err = errors.Join(err, r.waitUntil(p.name+" returns to its baseline resource usage", func() bool {
			usage, err := p.measureUsage()
			if err == nil {
				p.usageAfter = usage
			}
			return err == nil && usage.isWithin(p.usageBefore)
		}))
	}
	return err
}

func (r *soakRun) waitUntil(description string, condition func() bool) error {
	for deadline := time.Now().Add(waitTimeout); !condition(); {
		if !wait.Sleep(r.ctx, 2*tickInterval) || time.Now().After(deadline) {
			return cmp.Or(context.Cause(r.ctx), fmt.Errorf("timed out after %v waiting until %s", waitTimeout, description))
		}
	}
	return nil
}
