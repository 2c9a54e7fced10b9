package kubemq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxMessageBytes is safely below 64 MiB, above which KubeMQ confirms a message and then drops it.
const maxMessageBytes = 60 << 20

var (
	errTooLarge    = reason.Oversize("the message exceeds KubeMQ's limit of 60 MiB")
	errUnconfirmed = fmt.Errorf("kubemq: the server did not confirm the message: %w", backend.ErrOutcomeUnknown)
)

// checkMessage refuses a message that KubeMQ would lose, or whose channel name would disable the server.
func checkMessage(pattern topic.Pattern, m *backend.Message) error {
	size := len(m.Payload)
	if m.Native != nil {
		const tagOverhead = 16
		size += len(m.Native.ID) + len(m.Native.Metadata)
		for key, value := range m.Native.Tags {
			size += len(key) + len(value) + tagOverhead
		}
	}
	if size > maxMessageBytes {
		return errTooLarge
	}
	return topic.CheckChannel(pattern, m.Channel)
}

// Publish returns when KubeMQ has confirmed or refused each message. It sets
// neither Sequence nor Time, which KubeMQ does not report to a publisher.
func (b *Backend) Publish(ctx context.Context, pattern topic.Pattern, batch []backend.Message) []error {
	conn, err := b.currentConnection()
	if pattern > topic.Queues {
		err = fmt.Errorf("kubemq: cannot publish on the pattern %v", pattern)
	} else if err == nil {
		err = context.Cause(ctx)
	}
	p := publishCall{conn: conn, batch: batch, pending: make([]int, 0, len(batch))}
	for i := range batch {
		if err := cmp.Or(checkMessage(pattern, &batch[i]), err); err != nil {
			p.errs.Set(len(batch), i, err)
		} else {
			p.pending = append(p.pending, i)
		}
	}
	if len(p.pending) == 0 {
		return p.errs
	}

	ctx, cancel := context.WithTimeout(ctx, 2*b.options.Timeout)
	defer cancel()
	callCtx, cancelCall := conn.newCallContext(ctx)
	defer cancelCall()
	if pattern == topic.Queues {
		err = p.sendQueueMessages(callCtx)
	} else {
		err = p.sendEvents(callCtx, pattern == topic.Store)
	}
	switch {
	case err == nil:
		err = errUnconfirmed
	case isCallRefused(err, pattern == topic.Queues):
		err = parseServerError(status.Convert(err).Message())
	default:
		err = fmt.Errorf("%w: %w", conn.diagnoseError(ctx, err), backend.ErrOutcomeUnknown)
	}
	for len(p.pending) > 0 {
		p.recordResult(err)
	}
	return p.errs
}

// isCallRefused reports whether err shows that the server refused a whole call without any effect.
func isCallRefused(err error, isUnary bool) bool {
	switch s := status.Convert(err); s.Code() {
	case codes.Unauthenticated, codes.Unimplemented:
		return true
	case codes.PermissionDenied, codes.InvalidArgument, codes.ResourceExhausted:
		return isUnary
	case codes.Internal:
		return isUnary && strings.HasPrefix(s.Message(), "Error ") // KubeMQ's numbered validation errors
	}
	return false
}

// parseServerError converts the server's error text. It restores the two sentinel
// errors whose texts package grpcapi appends to its own.
func parseServerError(text string) error {
	for _, sentinel := range []error{backend.ErrOutcomeUnknown, reason.QuotaExceeded} {
		if prefix, ok := strings.CutSuffix(text, sentinel.Error()); ok {
			return fmt.Errorf("kubemq: %s%w", prefix, sentinel)
		}
	}
	return errors.New("kubemq: the server refused: " + text)
}

// publishCall is the state of one Publish.
type publishCall struct {
	conn  *connection
	batch []backend.Message
	errs  backend.BatchErrors
	// pending holds the indexes in batch of the valid messages that have no result yet.
	pending []int
}

// recordResult sets the result of the first pending message. It ignores surplus results.
func (p *publishCall) recordResult(err error) {
	if len(p.pending) == 0 {
		return
	}
	if err != nil {
		p.errs.Set(len(p.batch), p.pending[0], err)
	}
	p.pending = p.pending[1:]
}

func (p *publishCall) recordEventResult(result *pb.Result) {
	if result.Sent {
		p.recordResult(nil)
	} else {
		p.recordResult(parseServerError(result.Error))
	}
}

// sendEvents opens a stream for the batch. KubeMQ confirms only stored events, but it
// handles a stream in order and ends it after the last event, which serves as a barrier.
//
// If the server's internal connection has closed, which is permanent, the stream discards
// plain events silently. The last one therefore uses the unary call, whose result confirms the
// others. A single event of either kind also uses that call.
func (p *publishCall) sendEvents(ctx context.Context, store bool) error {
	if len(p.pending) > 1 && (store || p.conn.isMQTTKubeServer) {
		ids, results, err := p.streamEvents(ctx, p.pending, store)
		if store {
			for _, result := range results {
				p.recordEventResult(result)
			}
		} else if err == nil {
			p.recordPlainEventResults(ids, results)
		}
		return err
	}
	streamed, last := p.pending[:len(p.pending)-1], &p.batch[p.pending[len(p.pending)-1]]
	ids, results, err := p.streamEvents(ctx, streamed, store)
	if err != nil {
		return err
	}
	lastResult, err := p.conn.stub.SendEvent(ctx, kubewire.ToEvent(last, p.conn.options.ClientID, store), callOptions...)
	switch {
	case err != nil && isCallRefused(err, true):
		lastResult = &pb.Result{Error: status.Convert(err).Message()}
	case err != nil:
		return err
	case !lastResult.Sent && len(streamed) > 0:
		return errors.New("the server cannot route events: " + lastResult.Error)
	}
	p.recordPlainEventResults(ids, results)
	if len(p.pending) == 1 { // otherwise some streamed events have no result, and this one is not theirs
		p.recordEventResult(lastResult)
	}
	return nil
}

// streamEvents sends the messages at indexes on a new stream. It returns the ids that it sent, and the server's results.
func (p *publishCall) streamEvents(ctx context.Context, indexes []int, store bool) (ids []string, results []*pb.Result, err error) {
	if len(indexes) == 0 {
		return nil, nil, nil
	}
	stream, err := p.conn.stub.SendEventsStream(ctx, callOptions...)
	if err != nil {
		return nil, nil, err
	}
	receiveErr := make(chan error)
	go func() {
		receiveErr <- receiveAll(stream.Recv, func(result *pb.Result) error {
			results = append(results, result)
			return nil
		})
	}()
	ids = make([]string, 0, len(indexes))
	for _, i := range indexes {
		event := kubewire.ToEvent(&p.batch[i], p.conn.options.ClientID, store)
		if stream.Send(event) != nil {
			break // Recv returns the cause
		}
		ids = append(ids, event.EventID)
	}
	_ = stream.CloseSend() // it never fails
	if err := <-receiveErr; !errors.Is(err, io.EOF) {
		return ids, results, err
	}
	return ids, results, nil
}

// recordPlainEventResults matches results to ids, since the server reports only the plain events that it
// refuses. Native ids may repeat: if only some events with an id were refused, all of them are unconfirmed.
func (p *publishCall) recordPlainEventResults(ids []string, results []*pb.Result) {
	refusals := map[string][]*pb.Result{}
	for _, result := range results {
		if !result.Sent {
			refusals[result.EventID] = append(refusals[result.EventID], result)
		}
	}
	sendCounts := map[string]int{}
	for _, id := range ids {
		if refusals[id] != nil {
			sendCounts[id]++
		}
	}
	if len(sendCounts) < len(refusals) {
		return // a refusal has an unknown id, so it may apply to any event
	}
	for _, id := range ids {
		switch len(refusals[id]) {
		case 0:
			p.recordResult(nil)
		case sendCounts[id]:
			p.recordEventResult(refusals[id][0])
		default:
			p.recordResult(errUnconfirmed)
		}
	}
}

// sendQueueMessages makes one call for the batch, because KubeMQ reorders pipelined requests. The server
// occasionally never answers a batch call, most often for a single message, which therefore uses SendQueueMessage.
func (p *publishCall) sendQueueMessages(ctx context.Context) error {
	messages := make([]*pb.QueueMessage, len(p.pending))
	for i, batchIndex := range p.pending {
		messages[i] = kubewire.ToQueueMessage(&p.batch[batchIndex], p.conn.options.ClientID)
	}
	if len(messages) == 1 {
		result, err := p.conn.stub.SendQueueMessage(ctx, messages[0], callOptions...)
		if err == nil {
			p.recordQueueResult(result)
		}
		return err
	}
	response, err := p.conn.stub.SendQueueMessagesBatch(ctx, &pb.QueueMessagesBatchRequest{Messages: messages}, callOptions...)
	if len(response.GetResults()) == len(messages) {
		for _, result := range response.Results {
			p.recordQueueResult(result)
		}
	}
	return err
}

func (p *publishCall) recordQueueResult(result *pb.SendQueueMessageResult) {
	switch {
	case result.IsError:
		p.recordResult(parseServerError(result.Error))
	case result.SentAt == 0: // KubeMQ can leave IsError unset for a failed message of a batch
		p.recordResult(errUnconfirmed)
	default:
		p.recordResult(nil)
	}
}
