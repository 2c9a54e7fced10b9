package mqttkube

import (
	"context"
	"sync"
)

// A Pipeline is full when the messages that wait for its next batch reach either limit.
const (
	maxPipelineMessages = 1024
	maxPipelineBytes    = 1 << 20
)

// Pipeline publishes one sender's messages in order, without waiting for each. It has one
// Bridge.Publish call in progress, and the messages that arrive during it form the next one. It has
// a goroutine only while it has messages. Its methods may be called concurrently.
type Pipeline struct {
	ctx    context.Context
	bridge Bridge
	sender Identity

	mu sync.Mutex
	// changed is signalled when next is taken, and when running becomes false.
	changed sync.Cond
	next    *pipelineBatch
	running bool
}

// pipelineBatch is pooled, so that an idle Pipeline keeps no buffer and a busy one allocates none.
type pipelineBatch struct {
	messages  []Publication
	callbacks []func(error)
	// arena holds the bytes of messages.
	arena []byte
}

var pipelineBatchPool = sync.Pool{New: func() any { return new(pipelineBatch) }}

func (b *pipelineBatch) copyBytes(data []byte) []byte {
	b.arena = append(b.arena, data...)
	return b.arena[len(b.arena)-len(data) : len(b.arena) : len(b.arena)]
}

// NewPipeline returns a Pipeline that passes ctx to bridge. When ctx ends, the remaining messages fail.
func NewPipeline(ctx context.Context, bridge Bridge, sender Identity) *Pipeline {
	p := &Pipeline{ctx: ctx, bridge: bridge, sender: sender}
	p.changed.L = &p.mu
	return p
}

// Publish copies message and returns. It blocks only while 1024 messages or 1 MiB are waiting.
//
// done, unless it is nil, is called once with the message's result. The calls are made in publish
// order, on one goroutine. They may block, but must not call Publish or Flush.
func (p *Pipeline) Publish(message Publication, done func(error)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.next != nil && (len(p.next.messages) >= maxPipelineMessages || len(p.next.arena) >= maxPipelineBytes) {
		p.changed.Wait()
	}
	if p.next == nil {
		p.next = pipelineBatchPool.Get().(*pipelineBatch)
	}
	b := p.next
	message.Topic, message.Payload, message.Properties = b.copyBytes(message.Topic), b.copyBytes(message.Payload), b.copyBytes(message.Properties)
	b.messages = append(b.messages, message)
	b.callbacks = append(b.callbacks, done)
	if !p.running {
		p.running = true
		go p.publishBatches()
	}
}

// Flush waits until the pipeline is empty, and every done function has returned.
func (p *Pipeline) Flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.running {
		p.changed.Wait()
	}
}

func (p *Pipeline) publishBatches() {
	for b := p.takeBatch(); b != nil; b = p.takeBatch() {
		err := p.bridge.Publish(p.ctx, p.sender, b.messages...)
		for i, done := range b.callbacks {
			if done != nil {
				done(ErrorAt(err, i))
			}
		}
		clear(b.messages)
		clear(b.callbacks)
		b.messages, b.callbacks, b.arena = b.messages[:0], b.callbacks[:0], b.arena[:0]
		pipelineBatchPool.Put(b)
	}
}

// takeBatch returns the next batch, or nil if the goroutine of publishBatches must end.
func (p *Pipeline) takeBatch() *pipelineBatch {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.next
	p.next, p.running = nil, b != nil
	p.changed.Broadcast()
	return b
}
