//go:build unix

package main

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/mqttkube/bridge/internal/wait"
)

// proxy forwards TCP connections to one listener of a process, and can drop or stall them.
type proxy struct {
	address string
	target  *process

	mu sync.Mutex
	// Canceling ctx closes the current connections.
	ctx          context.Context
	cancel       context.CancelFunc
	stalledUntil time.Time
}

// startProxy starts a proxy to the listener of target that has the URL scheme. It stops when the run ends.
func startProxy(target *process, scheme string) (*proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	context.AfterFunc(target.run.ctx, func() { listener.Close() })
	p := &proxy{address: listener.Addr().String(), target: target}
	p.ctx, p.cancel = context.WithCancel(target.run.ctx)
	target.run.goroutines.Go(func() {
		for {
			downstream, err := listener.Accept()
			if err != nil {
				return
			}
			target.run.goroutines.Go(func() { p.forwardConnection(downstream, scheme) })
		}
	})
	return p, nil
}

func (p *proxy) forwardConnection(downstream net.Conn, scheme string) {
	defer downstream.Close()
	instance := p.target.instance.Load()
	if instance.stopping.Load() { // another process may have reused its port
		return
	}
	upstream, err := net.Dial("tcp", instance.addresses[scheme])
	if err != nil {
		return
	}
	p.mu.Lock()
	ctx, cancel := context.WithCancel(p.ctx)
	p.mu.Unlock()
	defer cancel()
	var copiers sync.WaitGroup
	for source, destination := range map[net.Conn]net.Conn{downstream: upstream, upstream: downstream} {
		copiers.Go(func() {
			defer cancel()
			p.copyBytes(ctx, destination, source)
		})
	}
	<-ctx.Done()
	downstream.Close()
	upstream.Close()
	copiers.Wait()
}

func (p *proxy) copyBytes(ctx context.Context, destination, source net.Conn) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := source.Read(buffer)
		for p.remainingStall() > 0 && ctx.Err() == nil {
			wait.Sleep(ctx, p.remainingStall())
		}
		if err != nil {
			return
		}
		if _, err := destination.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// dropConnections closes all current connections, and discards their data in transit.
func (p *proxy) dropConnections() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancel()
	p.ctx, p.cancel = context.WithCancel(p.target.run.ctx)
}

// stall delays all data, and the closing of connections, for duration.
func (p *proxy) stall(duration time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stalledUntil = time.Now().Add(duration)
}

func (p *proxy) remainingStall() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Until(p.stalledUntil)
}
