package kubemq

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"

	"github.com/mqttkube/bridge/mqttkube/backend"
)

// KubeMQ drops an event that has waited two seconds for a subscriber's full buffer (100 events by default).
// A drop is therefore possible only after minLateEvents consecutive events that each lag by maxSafeLag or more.
const (
	maxSafeLag    = time.Second
	minLateEvents = 8
)

// storeCursor is a store subscription's position across streams. KubeMQ drops events for a slow
// reader and may repeat events, so the cursor checks each sequence and reopens the stream at a gap.
type storeCursor struct {
	deliver func(*pb.EventReceive) error
	// nextSequence is the sequence to deliver next. It is zero until start has been resolved.
	nextSequence uint64
	start        backend.Start
	// startOneEarlier means that delivery starts one event before the event that start selects.
	startOneEarlier bool
	// subscribedAt is the server's time at Subscribe. FromNew, FromLast and a sequence
	// past the end refer to that time, however much later a stream starts.
	subscribedAt time.Time
	streamCount  int
}

// readStream is the cursor's streamReader.
func (c *storeCursor) readStream(ctx context.Context, conn *connection, request *pb.Subscribe, onOpen func(grpc.ClientStream)) error {
	c.streamCount++
	// Only the first stream from package grpcapi is certain to start before Subscribe returns.
	exactStart := conn.isMQTTKubeServer && c.streamCount == 1
	// KubeMQ ignores the start position for a client id that it knows, so each stream has a new one.
	request.ClientID += "--" + rand.Text()
	setStartPosition(request, c.chooseStreamStart(exactStart), conn.storeSetups.addSetup())

	// No gap reveals a dropped last event, or an event stored before a stream past the end
	// started. While either is possible, idleTimer reopens a stream that delivers nothing.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	idleTimer := time.AfterFunc(math.MaxInt64, func() { cancel(errReopen) })
	defer idleTimer.Stop()
	if !exactStart && c.streamCount == 1 && c.start.From == backend.FromSequence {
		idleTimer.Reset(maxSafeLag)
	}

	isFirstEvent, lateEvents := true, 0
	handleEvent := func(event *pb.EventReceive) (err error) {
		idleTimer.Stop()
		storedAt := time.Unix(0, event.Timestamp)
		switch {
		case c.nextSequence != 0 && isFirstEvent:
			// This is the requested event, unless the store has deleted that, or has
			// lost its last events in a crash and reuses their sequences.
			c.nextSequence = event.Sequence
		case c.nextSequence == 0 && c.start.From == backend.FromTime && storedAt.Before(c.start.Time):
			return nil // the stream started early, by the margin
		case c.nextSequence == 0:
			c.resolveStart(event.Sequence, storedAt, exactStart)
		}
		isFirstEvent = false
		if event.Sequence > c.nextSequence {
			return errReopen
		}
		if event.Sequence == c.nextSequence {
			c.nextSequence++
			err = c.deliver(event)
		}
		lateEvents++
		if conn.isMQTTKubeServer || conn.clock.now().Sub(storedAt) < maxSafeLag {
			lateEvents = 0
		} else if lateEvents >= minLateEvents {
			idleTimer.Reset(maxSafeLag)
		}
		return err
	}
	stream, err := conn.stub.SubscribeToEvents(ctx, request, callOptions...)
	if err == nil {
		onOpen(stream)
		err = receiveAll(stream.Recv, handleEvent)
	}
	if errors.Is(context.Cause(ctx), errReopen) {
		return errReopen
	}
	return err
}

func (c *storeCursor) chooseStreamStart(exactStart bool) backend.Start {
	switch {
	case c.nextSequence != 0:
		return backend.Start{From: backend.FromSequence, Sequence: c.nextSequence}
	case c.start.From == backend.FromSequence && c.streamCount > 1:
		return backend.Start{From: backend.FromLast} // to learn whether the sequence is past the end
	case c.start.From == backend.FromNew && !exactStart:
		c.start = backend.Start{From: backend.FromTime, Time: c.subscribedAt}
	}
	return c.start
}

// resolveStart derives nextSequence from the first event of a stream. If that event
// is not enough, it leaves nextSequence zero and changes start for the next stream.
func (c *storeCursor) resolveStart(sequence uint64, storedAt time.Time, exactStart bool) {
	from := c.start.From
	isNewEvent := !storedAt.Before(c.subscribedAt)
	isPastEnd := from == backend.FromSequence && c.start.Sequence > sequence
	switch {
	case exactStart || sequence == 1 && isNewEvent: // in the second case, the channel was empty at subscribedAt
		c.nextSequence = sequence
	case from == backend.FromTime && c.startOneEarlier:
		c.nextSequence = max(sequence-1, 1)
	case from == backend.FromSequence && !isPastEnd && c.streamCount > 1: // the last event shows that the sequence exists
		c.nextSequence = max(c.start.Sequence, 1)
	case isPastEnd && !isNewEvent: // this was the last event at subscribedAt
		c.nextSequence = sequence + 1
	case isNewEvent && (isPastEnd || from == backend.FromLast): // the last event at subscribedAt is unknown
		c.start = backend.Start{From: backend.FromTime, Time: c.subscribedAt}
		c.startOneEarlier = from == backend.FromLast
	default:
		c.nextSequence = sequence
	}
}

var startTypes = [...]pb.Subscribe_EventsStoreType{
	backend.FromNew: pb.Subscribe_StartNewOnly, backend.FromFirst: pb.Subscribe_StartFromFirst, backend.FromLast: pb.Subscribe_StartFromLast,
	backend.FromSequence: pb.Subscribe_StartAtSequence, backend.FromTime: pb.Subscribe_StartAtTime,
}

// setStartPosition writes start to request. It makes a start time earlier by margin.
func setStartPosition(request *pb.Subscribe, start backend.Start, margin time.Duration) {
	request.EventsStoreTypeData = startTypes[start.From]
	switch start.From {
	case backend.FromSequence:
		request.EventsStoreTypeValue = int64(min(max(start.Sequence, 1), math.MaxInt64))
	case backend.FromTime:
		request.EventsStoreTypeValue = max(int64(start.Time.Add(-margin).Sub(time.Unix(0, 0))), 1)
	}
}

// storeSetupBacklog estimates how long a store subscription waits for the server to set it up. KubeMQ converts
// a start time to an age on arrival and back at setup, so the effective start is later by that wait.
type storeSetupBacklog struct {
	mu      sync.Mutex
	emptyAt time.Time
}

// addSetup counts a subscription, and returns the margin by which its start time must be earlier.
func (b *storeSetupBacklog) addSetup() (margin time.Duration) {
	const setupTime = 50 * time.Millisecond // several times what the server needs to create a channel
	b.mu.Lock()
	defer b.mu.Unlock()
	delay := max(time.Until(b.emptyAt), 0) + setupTime
	b.emptyAt = time.Now().Add(min(delay, time.Minute))
	return time.Second + delay
}
