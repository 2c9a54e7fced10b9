package kubemq_test

import (
	"net"
	"sync"
	"testing"
)

// proxy forwards TCP connections to a server, and simulates outages.
type proxy struct {
	address string

	mu     sync.Mutex
	target string
	mode   proxyMode
	conns  map[net.Conn]net.Conn // from the client's socket to the server's
	// dropping is true for the client sockets whose traffic is discarded, even after the mode changes.
	dropping map[net.Conn]bool
}

type proxyMode int

const (
	modeForward proxyMode = iota
	// modeRefuse closes every connection, like a server that has crashed.
	modeRefuse
	// modeDrop keeps connections open and discards their traffic, like a network partition.
	modeDrop
)

func newProxy(t testing.TB, target string) *proxy {
	listener := newListener(t)
	p := &proxy{address: listener.Addr().String(), target: target, conns: map[net.Conn]net.Conn{}, dropping: map[net.Conn]bool{}}
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			if server := p.connectToTarget(client); server != nil {
				tasks.Go(func() { p.forwardBytes(client, client, server) })
				tasks.Go(func() { p.forwardBytes(client, server, client) })
			}
		}
	})
	t.Cleanup(func() {
		listener.Close()
		p.setMode(modeRefuse)
		tasks.Wait()
	})
	return p
}

func (p *proxy) connectToTarget(client net.Conn) net.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode != modeRefuse {
		if server, err := net.Dial("tcp", p.target); err == nil {
			p.conns[client] = server
			p.dropping[client] = p.mode == modeDrop
			return server
		}
	}
	client.Close()
	return nil
}

func (p *proxy) forwardBytes(client, source, destination net.Conn) {
	buffer := make([]byte, 32<<10)
	var err error
	for err == nil {
		var n int
		n, err = source.Read(buffer)
		p.mu.Lock()
		dropping := p.dropping[client]
		p.mu.Unlock()
		if err == nil && !dropping {
			_, err = destination.Write(buffer[:n])
		}
	}
	source.Close()
	destination.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.conns, client)
}

func (p *proxy) setMode(mode proxyMode) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mode = mode
	for client, server := range p.conns {
		switch mode {
		case modeRefuse:
			client.Close()
			server.Close()
		case modeDrop:
			p.dropping[client] = true
		case modeForward:
		}
	}
}

func (p *proxy) connectionCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.conns)
}

// setTarget forwards new connections to the address of a restarted server.
func (p *proxy) setTarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}
