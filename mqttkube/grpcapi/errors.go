package grpcapi

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/native"
)

var (
	errEmptyReplyChannel = native.NewNumberedError(102, "a response needs the request's ReplyChannel")
	errInvalidTimeout    = native.NewNumberedError(109, "a request needs a positive Timeout")
	errStartType         = native.NewNumberedError(111, "a store subscription needs a start position")
	errStartSequence     = native.NewNumberedError(112, "the start sequence must be positive")
	errStartTime         = native.NewNumberedError(113, "the start time must be positive")
	errStartDelta        = native.NewNumberedError(114, "the start time delta must be positive")
	errEmptyRequest      = native.NewNumberedError(115, "a request needs a Body or Metadata")
	errEmptyRequestID    = native.NewNumberedError(117, "a response needs the RequestID")
	errUnexpectedStart   = native.NewNumberedError(118, "only a store subscription has a start position")
	errMaxMessages       = native.NewNumberedError(122, "MaxNumberOfMessages must be positive")
	errNoLeasedMessage   = native.NewNumberedError(124, "this stream has no leased message; receive one first")
	errUnknownSequence   = native.NewNumberedError(125, "the sequence is not that of a message in this transaction")
	errVisibility        = native.NewNumberedError(127, "VisibilitySeconds is negative")
	errAlreadyLeased     = native.NewNumberedError(128, "this stream already has a leased message")
	errVisibilityExpired = native.NewNumberedError(129, "the visibility timeout expired, and the message was requeued")
	errNoModifiedMessage = native.NewNumberedError(131, "ModifiedMessage is missing")
	errEmptyBatch        = native.NewNumberedError(131, "the batch is empty")
	errStreamRequestType = native.NewNumberedError(132, "unknown request type")
	errExpiration        = native.NewNumberedError(133, "ExpirationSeconds is negative")
	errQueueEmpty        = native.NewNumberedError(138, "no new message in queue, wait time expired")
	errRequestType       = native.NewNumberedError(206, "a request must be a command or a query")
	errSubscribeType     = native.NewNumberedError(207, "this call does not serve that type of subscription")
	errRequestTimeout    = native.NewNumberedError(301, "timeout for request message")
	errNoResponder       = native.NewNumberedError(301, "timeout for request message: no responder is subscribed to the channel")

	errUnknownTransaction = native.NewError(codes.NotFound, "transaction is completed or transaction id not found")
	errDownstreamLimit    = native.NewError(codes.ResourceExhausted, "this stream has too many polls waiting or messages unsettled")

	errDelay      = newUnsupportedError("the queue policy DelaySeconds")
	errMaxReceive = newUnsupportedError("the queue policies MaxReceiveCount and MaxReceiveQueue")
	errPartition  = newUnsupportedError("a queue message's Topic, Partition or PartitionKey")
	errCacheKey   = newUnsupportedError("cached queries (CacheKey)")
	errManagement = newUnsupportedError("creating, listing or deleting channels: a channel exists once it is used")
)

func newUnsupportedError(feature string) error {
	return native.NewError(codes.Unimplemented, "mqttkube's embedded bus does not support "+feature)
}

// toStatus converts err to the gRPC status of a call. If ctx has ended, its cause
// replaces an error that is neither a status nor a native.Error.
func toStatus(ctx context.Context, err error) error {
	if _, isStatus := status.FromError(err); isStatus { // includes nil
		return err
	}
	if _, isClientErr := errors.AsType[*native.Error](err); !isClientErr {
		err = cmp.Or(context.Cause(ctx), err)
	}
	clientErr := native.ToError(err)
	return status.Error(clientErr.Code, clientErr.Text)
}

// toErrorFields converts err to the IsError and Error fields of a response.
func toErrorFields(err error) (isError bool, text string) {
	if err == nil {
		return false, ""
	}
	return true, native.ToError(err).Text
}

// onlyUnauthenticated returns err if it must end a call that reports its other errors in a response.
func onlyUnauthenticated(err error) error {
	if native.IsUnauthenticated(err) {
		return err
	}
	return nil
}
