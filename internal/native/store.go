package native

import (
	"container/list"
	"context"
	"sync"

	"github.com/mqttkube/bridge/internal/ring"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
)

// maxIdleStoreGroups is how many store groups without members keep their position.
const maxIdleStoreGroups = 1024

// serveStore sends from the bus's handler, so that a slow client slows only its own subscription.
func (s *Subscriber) serveStore() error {
	readySent := make(chan struct{})
	var watchOnce sync.Once
	stop, err := s.call.service.bus.Subscribe(s.call.Context, s.source, func(ctx context.Context, messages []backend.Message) {
		// Backend.Close ends ctx and waits for this handler. Canceling the call unblocks SendStoreEvent.
		watchOnce.Do(func() { context.AfterFunc(ctx, func() { s.call.Cancel(errShutdown) }) })
		<-readySent
		if !s.authorizeDelivery(s.access.Channel) {
			return
		}
		for i := 0; i < len(messages) && s.call.Context.Err() == nil; i++ {
			if err := s.stream.SendStoreEvent(&messages[i]); err != nil {
				s.call.Cancel(context.Canceled)
			}
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	err = s.stream.SendReady()
	close(readySent)
	if err != nil {
		return err
	}
	<-s.call.Context.Done()
	return context.Cause(s.call.Context)
}

func (s *Subscriber) serveStoreGroup(name string) error {
	registry := &s.call.service.storeGroups
	group, err := registry.joinGroup(s.call, s.source, name)
	if err != nil {
		return err
	}
	defer registry.leaveGroup(group)
	if err := s.stream.SendReady(); err != nil {
		return err
	}
	var event backend.Message // declared here so that it is allocated once
	for {
		event, err = group.takeEvent(s.call.Context)
		if err != nil {
			return err
		}
		if s.authorizeDelivery(s.access.Channel) {
			err = s.stream.SendStoreEvent(&event)
		} else {
			err = context.Cause(s.call.Context)
		}
		if err != nil {
			group.requeueEvent(event)
			return err
		}
	}
}

// storeGroup is one store subscription on the bus, whose next event goes to any member
// that is ready for it. Without members its handler blocks, which keeps its position.
type storeGroup struct {
	key           storeGroupKey
	events        chan backend.Message
	requeueSignal chan struct{}
	stop          func()

	mu       sync.Mutex
	requeued ring.Queue[backend.Message] // at most one event from each member that has left

	// storeGroupRegistry.mu guards these fields.
	memberCount int
	idleElement *list.Element
}

type storeGroupKey struct{ channel, name string }

func (g *storeGroup) handleEvents(ctx context.Context, messages []backend.Message) {
	for i := range messages {
		select {
		case g.events <- messages[i].Clone():
		case <-ctx.Done():
			return
		}
	}
}

// takeEvent waits for the next event. Requeued events come first.
func (g *storeGroup) takeEvent(ctx context.Context) (backend.Message, error) {
	for {
		g.mu.Lock()
		if g.requeued.Len() > 0 {
			event := g.requeued.Pop()
			g.mu.Unlock()
			return event, nil
		}
		g.mu.Unlock()
		select {
		case event := <-g.events:
			return event, nil
		case <-g.requeueSignal:
		case <-ctx.Done():
			return backend.Message{}, context.Cause(ctx)
		}
	}
}

func (g *storeGroup) requeueEvent(event backend.Message) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.requeued.Push(event)
	wait.Notify(g.requeueSignal)
}

type storeGroupRegistry struct {
	mu     sync.Mutex
	groups map[storeGroupKey]*storeGroup
	idle   list.List // the groups without members, least recently used first
}

// joinGroup adds a member to a group. source.Start applies only if the group is new.
func (r *storeGroupRegistry) joinGroup(call *Call, source backend.Source, name string) (*storeGroup, error) {
	key := storeGroupKey{channel: source.Channel, name: name}
	r.mu.Lock()
	defer r.mu.Unlock()
	group := r.groups[key]
	if group == nil {
		group = &storeGroup{key: key, events: make(chan backend.Message), requeueSignal: make(chan struct{}, 1)}
		stop, err := call.service.bus.Subscribe(call.Context, source, group.handleEvents)
		if err != nil {
			return nil, err
		}
		group.stop = stop
		r.groups[key] = group
	} else if group.memberCount == 0 {
		r.idle.Remove(group.idleElement)
	}
	group.memberCount++
	return group, nil
}

func (r *storeGroupRegistry) leaveGroup(group *storeGroup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	group.memberCount--
	if group.memberCount == 0 {
		group.idleElement = r.idle.PushBack(group)
	}
	if r.idle.Len() > maxIdleStoreGroups {
		oldest := r.idle.Remove(r.idle.Front()).(*storeGroup)
		oldest.stop()
		delete(r.groups, oldest.key)
	}
}

func (r *storeGroupRegistry) stopAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, group := range r.groups {
		group.stop()
	}
}
