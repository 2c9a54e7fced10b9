package grpcapi

import (
	"context"
	"math"
	"slices"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/native"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// publishEvents publishes events, which all have the same Store flag.
func publishEvents(call *native.Call, events []*pb.Event) ([]native.PublishResult, error) {
	pattern := topic.Events
	if events[0].Store {
		pattern = topic.Store
	}
	return native.Publish(call, pattern, events, func(event *pb.Event) (string, backend.Message, error) {
		event.EventID = kubewire.EnsureID(event.EventID)
		return event.ClientID, kubewire.FromEvent(event), nil
	})
}

func (h *handler) SendEvent(ctx context.Context, event *pb.Event) (*pb.Result, error) {
	return runUnary(ctx, h, func(call *native.Call) (*pb.Result, error) {
		results, err := publishEvents(call, []*pb.Event{event})
		if err != nil {
			return nil, err
		}
		return &pb.Result{EventID: event.EventID, Sent: true}, results[0].Err
	})
}

// SendEventsStream sends a result for every store event, and for other events only if they
// fail. After CloseSend, the stream ends when all events are routed, which makes it a barrier.
func (h *handler) SendEventsStream(stream pb.Kubemq_SendEventsStreamServer) error {
	return runStream(stream.Context(), h, func(call *native.Call) error {
		return forEachBatch(call, stream.Recv, func(events []*pb.Event) (err error) {
			for len(events) > 0 && err == nil {
				end := slices.IndexFunc(events, func(event *pb.Event) bool { return event.Store != events[0].Store })
				if end < 0 {
					end = len(events)
				}
				var results []native.PublishResult
				results, err = publishEvents(call, events[:end])
				for i := 0; i < len(results) && err == nil; i++ {
					if isError, text := toErrorFields(results[i].Err); isError || events[i].Store {
						err = stream.Send(&pb.Result{EventID: events[i].EventID, Sent: !isError, Error: text})
					}
				}
				events = events[end:]
			}
			return err
		})
	})
}

func (h *handler) SubscribeToEvents(request *pb.Subscribe, stream pb.Kubemq_SubscribeToEventsServer) error {
	return h.serveSubscription(request, stream, map[pb.Subscribe_SubscribeType]topic.Pattern{
		pb.Subscribe_Events: topic.Events, pb.Subscribe_EventsStore: topic.Store,
	})
}

// serveSubscription serves request if its type is a key of patterns.
func (h *handler) serveSubscription(request *pb.Subscribe, stream grpc.ServerStream,
	patterns map[pb.Subscribe_SubscribeType]topic.Pattern) error {
	return runStream(stream.Context(), h, func(call *native.Call) error {
		pattern, ok := patterns[request.SubscribeTypeData]
		if !ok {
			return errSubscribeType
		}
		access := shim.Access{ClientID: request.ClientID, Pattern: pattern, Channel: request.Channel}
		subscriber, err := native.NewSubscriber(call, access, &subscriptionStream{stream: stream})
		if err != nil {
			return err
		}
		start, err := parseStart(pattern, request.EventsStoreTypeData, request.EventsStoreTypeValue)
		if err != nil {
			return err
		}
		return subscriber.Serve(request.Group, start)
	})
}

func parseStart(pattern topic.Pattern, startType pb.Subscribe_EventsStoreType, value int64) (start backend.Start, err error) {
	switch {
	case pattern != topic.Store && startType != pb.Subscribe_EventsStoreTypeUndefined:
		return start, errUnexpectedStart
	case pattern != topic.Store, startType == pb.Subscribe_StartNewOnly:
		return backend.Start{From: backend.FromNew}, nil
	case startType == pb.Subscribe_StartFromFirst:
		return backend.Start{From: backend.FromFirst}, nil
	case startType == pb.Subscribe_StartFromLast:
		return backend.Start{From: backend.FromLast}, nil
	case startType == pb.Subscribe_StartAtSequence:
		return backend.Start{From: backend.FromSequence, Sequence: uint64(value)}, requirePositive(value, errStartSequence)
	case startType == pb.Subscribe_StartAtTime:
		return backend.Start{From: backend.FromTime, Time: time.Unix(0, value)}, requirePositive(value, errStartTime)
	case startType == pb.Subscribe_StartAtTimeDelta:
		age := fromSeconds(int32(min(value, math.MaxInt32)))
		return backend.Start{From: backend.FromTime, Time: time.Now().Add(-age)}, requirePositive(value, errStartDelta)
	}
	return start, errStartType
}

func requirePositive(value int64, errNotPositive error) error {
	if value <= 0 {
		return errNotPositive
	}
	return nil
}

// subscriptionStream implements native.Stream.
type subscriptionStream struct {
	stream grpc.ServerStream
	// sending is the argument of SendMsg. As a field, it needs no allocation for each message.
	sending []byte
}

func (s *subscriptionStream) SendReady() error { return s.stream.SendHeader(readyHeader) }

func (s *subscriptionStream) SendStoreEvent(event *backend.Message) error {
	return s.stream.SendMsg(kubewire.ToEventReceive(event))
}

func (s *subscriptionStream) EncodeEvent(event *backend.Message) []byte {
	encoded, _ := kubewire.ToEventReceive(event).Marshal() // never fails
	return encoded
}

func (s *subscriptionStream) SendEncoded(encoded []byte) error {
	s.sending = encoded
	err := s.stream.SendMsg(&s.sending)
	s.sending = nil
	return err
}
