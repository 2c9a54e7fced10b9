package kubemq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"

	"github.com/mqttkube/bridge/internal/batchqueue"
	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxConcurrentSetups limits the streams that are being set up, so that the server has time for pings and messages.
	maxConcurrentSetups = 256
	maxGroupBytes       = 256
	// maxBatchBytes is the approximate limit of a read-ahead buffer, a queue poll and the result of a Receive.
	maxBatchBytes = 4 << 20
)

var subscribeTypes = [...]pb.Subscribe_SubscribeType{
	topic.Events: pb.Subscribe_Events, topic.Store: pb.Subscribe_EventsStore,
	topic.Commands: pb.Subscribe_Commands, topic.Queries: pb.Subscribe_Queries,
}

// Subscribe opens one gRPC stream, and reopens it whenever it fails. Plain events
// that are published while no stream is open are missed; stored events are not.
func (b *Backend) Subscribe(ctx context.Context, source backend.Source, handle backend.Handler) (func(), error) {
	switch {
	case source.Pattern > topic.Store:
		return nil, fmt.Errorf("kubemq: cannot subscribe on the pattern %v", source.Pattern)
	case source.Pattern == topic.Store && source.Group != "":
		return nil, errors.New("kubemq: a store subscription cannot have a group")
	case source.Start.From > backend.FromTime:
		return nil, fmt.Errorf("kubemq: unknown start position %d", source.Start.From)
	}
	s := newSubscription(b.connector, source)
	deliver := b.newReadAhead(s.ctx, handle)
	if source.Pattern == topic.Store {
		cursor := &storeCursor{deliver: deliver, start: source.Start, subscribedAt: b.clock.now()}
		return s.start(ctx, cursor.readStream)
	}
	return s.start(ctx, func(ctx context.Context, conn *connection, request *pb.Subscribe, onOpen func(grpc.ClientStream)) error {
		stream, err := conn.stub.SubscribeToEvents(ctx, request, callOptions...)
		if err != nil {
			return err
		}
		onOpen(stream)
		return receiveAll(stream.Recv, deliver)
	})
}

// newReadAhead returns a function that buffers an event for handle, blocks while the buffer is full, and fails
// once ctx has ended. A goroutine, which runs only while the buffer has events, passes them to handle in batches.
func (b *Backend) newReadAhead(ctx context.Context, handle backend.Handler) func(*pb.EventReceive) error {
	buffer := batchqueue.New[backend.Message](b.options.ReadAhead, maxBatchBytes)
	drainBuffer := func() {
		for batch, _ := buffer.TryTake(nil); len(batch) > 0; batch, _ = buffer.TryTake(batch) {
			for _, messages := range backend.ByChannel(batch) {
				if ctx.Err() == nil {
					handle(ctx, messages)
				}
			}
		}
	}
	return func(event *pb.EventReceive) error {
		if wasIdle := buffer.Push(kubewire.FromEventReceive(event), len(event.Body)); wasIdle {
			b.tasks.Go(drainBuffer)
		}
		if !buffer.WaitForCapacity(ctx) {
			return ctx.Err()
		}
		return nil
	}
}

// subscription keeps one stream open for a source, across connections, until stop ends ctx.
type subscription struct {
	connector *connector
	source    backend.Source
	ctx       context.Context
	stop      context.CancelFunc
}

// streamReader opens a stream for request, passes it to onOpen, and reads it until it fails.
// It returns errReopen to have the stream replaced without backoff.
type streamReader func(ctx context.Context, conn *connection, request *pb.Subscribe, onOpen func(grpc.ClientStream)) error

var errReopen = errors.New("the stream must be reopened")

func newSubscription(connector *connector, source backend.Source) *subscription {
	ctx, stop := context.WithCancel(connector.rootCtx)
	return &subscription{connector: connector, source: source, ctx: ctx, stop: stop}
}

// start runs the subscription, and waits until its first stream is active or ctx ends.
func (s *subscription) start(ctx context.Context, readStream streamReader) (stop func(), err error) {
	defer func() {
		if err != nil {
			s.stop()
		}
	}()
	if err := topic.CheckChannelFilter(s.source.Pattern, s.source.Channel); err != nil {
		return nil, err
	}
	if len(s.source.Group) > maxGroupBytes {
		return nil, fmt.Errorf("kubemq: the group name has %d bytes, but the limit is %d", len(s.source.Group), maxGroupBytes)
	}
	conn, err := s.connector.currentConnection()
	if err != nil {
		return nil, err
	}
	setupResult := make(chan error, 1)
	if !conn.tasks.TryGo(func() { s.runStreams(conn, readStream, setupResult) }) {
		return nil, errClosed
	}
	select {
	case err = <-setupResult:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		return nil, err
	}
	return s.stop, nil
}

// runStreams sends the result of the first setup to setupResult. If that is nil, it reopens streams until s is stopped.
func (s *subscription) runStreams(conn *connection, readStream streamReader, setupResult chan<- error) {
	var once sync.Once
	reportSetup := func(err error) {
		once.Do(func() {
			setupResult <- err
			if err != nil {
				s.stop()
			}
		})
	}
	for backoff := (wait.Backoff{}); conn != nil; conn = s.connector.waitForConnection(s.ctx) {
		startTime := time.Now()
		err := s.runStream(conn, readStream, func() { reportSetup(nil) })
		if errors.Is(err, errReopen) {
			continue
		}
		err = conn.diagnoseError(s.ctx, err)
		reportSetup(err)
		if s.ctx.Err() == nil && conn.ctx.Err() == nil {
			conn.log.Warn("a KubeMQ subscription ended; retrying", "channel", s.source.Channel, "error", err)
		}
		backoff.ResetAfter(startTime)
		backoff.Wait(s.ctx)
	}
	reportSetup(errClosed)
}

// runStream reads one stream until it fails, and calls onActive if it becomes active.
func (s *subscription) runStream(conn *connection, readStream streamReader, onActive func()) error {
	ctx, cancel := conn.newCallContext(s.ctx)
	defer cancel()
	select {
	case conn.setupSemaphore <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	releaseSemaphore := sync.OnceFunc(func() { <-conn.setupSemaphore })
	defer releaseSemaphore()
	request := &pb.Subscribe{
		SubscribeTypeData: subscribeTypes[s.source.Pattern], ClientID: conn.options.ClientID,
		Channel: s.source.Channel, Group: url.PathEscape(s.source.Group), // KubeMQ refuses white space in a group
	}
	return readStream(ctx, conn, request, func(stream grpc.ClientStream) {
		conn.tasks.Go(func() {
			defer releaseSemaphore()
			if waitUntilActive(ctx, conn, stream) {
				onActive()
			}
		})
	})
}
