// Package taskgroup tracks goroutines so that their owner can wait for them.
package taskgroup

import "sync"

// Group counts running tasks. Unlike with a sync.WaitGroup, a task may start at any
// time during Wait. The zero value is ready to use.
type Group struct {
	mu      sync.Mutex
	running int
	closed  bool
	idle    sync.Cond
}

// Go runs task on a new goroutine, even after Close.
func (g *Group) Go(task func()) {
	g.mu.Lock()
	g.running++
	g.mu.Unlock()
	go g.runTask(task)
}

// TryGo runs task on a new goroutine. After Close it returns false instead.
func (g *Group) TryGo(task func()) bool {
	added := g.TryAdd()
	if added {
		go g.runTask(task)
	}
	return added
}

func (g *Group) runTask(task func()) {
	defer g.Done()
	task()
}

// TryAdd counts a task that the caller runs itself, and ends with Done. After Close it returns false instead.
func (g *Group) TryAdd() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.running++
	}
	return !g.closed
}

// Done ends a task of TryAdd.
func (g *Group) Done() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running--
	if g.running == 0 {
		g.idle.Broadcast()
	}
}

// Close makes later calls of TryGo and TryAdd fail. It does not wait.
func (g *Group) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

// Wait blocks until no task is running.
func (g *Group) Wait() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.idle.L == nil {
		g.idle.L = &g.mu
	}
	for g.running > 0 {
		g.idle.Wait()
	}
}
