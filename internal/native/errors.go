package native

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Error is an error whose text may be sent to a client.
type Error struct {
	Code codes.Code // a google.rpc.Code, which defines a gRPC and an HTTP status
	Text string
}

// Error returns e.Text.
func (e *Error) Error() string { return e.Text }

// NewError returns an Error with code and text.
func NewError(code codes.Code, text string) *Error { return &Error{Code: code, Text: text} }

// NewNumberedError returns an error that KubeMQ also has, with KubeMQ's number and status code.
func NewNumberedError(number int, text string) *Error {
	return NewError(codes.Internal, fmt.Sprintf("Error %d: %s", number, text))
}

// ErrEmptyClientID refuses a message without a client id.
var ErrEmptyClientID = NewNumberedError(101, "the ClientID is empty")

var (
	errEmptyMessage   = NewNumberedError(110, "a message needs a Body or Metadata")
	errNegativeWait   = NewNumberedError(136, "the wait time is negative")
	errShutdown       = NewError(codes.Unavailable, "Error 409: the server is shutting down")
	errDenied         = NewError(codes.PermissionDenied, "Error 412: access denied to resource")
	errAuthentication = NewError(codes.Unauthenticated, "Error 421: authentication failed")
	errTokenExpired   = NewError(codes.Unauthenticated, "Error 421: authentication failed: the token has expired")
	errNameTooLong    = NewError(codes.InvalidArgument, fmt.Sprintf("a ClientID or group is at most %d bytes", maxNameBytes))
	errTooManyCalls   = NewError(codes.ResourceExhausted, "the server has too many calls and streams in progress")
	errSlowSubscriber = NewError(codes.ResourceExhausted, "the subscriber fell too far behind, and has missed messages")
)

// ToError converts a non-nil err for a client. It omits the text of a back end's error, which may name files.
func ToError(err error) *Error {
	if clientErr, ok := errors.AsType[*Error](err); ok {
		return clientErr
	}
	switch {
	case errors.Is(err, backend.ErrClosed):
		return errShutdown
	case errors.Is(err, context.DeadlineExceeded):
		return NewError(codes.DeadlineExceeded, err.Error())
	case errors.Is(err, context.Canceled):
		return NewError(codes.Canceled, err.Error())
	case errors.Is(err, backend.ErrOutcomeUnknown):
		return NewError(codes.Unavailable, "Error 402: the data file failed: "+backend.ErrOutcomeUnknown.Error())
	case reason.Of(err) == reason.QuotaExceeded:
		return NewError(codes.ResourceExhausted, reason.Text(err)+": "+reason.QuotaExceeded.Error())
	}
	return NewError(codes.Unavailable, "Error 402: "+reason.Text(err))
}

// IsUnauthenticated reports whether err is an authentication failure, which ends a whole call instead of one message.
func IsUnauthenticated(err error) bool {
	clientErr, ok := errors.AsType[*Error](err)
	return ok && clientErr.Code == codes.Unauthenticated
}
