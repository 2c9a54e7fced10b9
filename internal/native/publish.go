package native

import (
	"cmp"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// PublishResult is the outcome for one message. If Err is nil, Message has the Sequence and Time that the bus set.
type PublishResult struct {
	Message *backend.Message
	Err     error
}

// Publish publishes items as one batch, and returns a result for each. It omits an item that is unauthorized or
// empty, or for which parse returns an error. It fails, and publishes nothing, only if authentication fails.
func Publish[T any](call *Call, pattern topic.Pattern, items []T,
	parse func(T) (clientID string, message backend.Message, err error)) ([]PublishResult, error) {
	results := make([]PublishResult, len(items))
	accepted := make([]backend.Message, 0, len(items))
	// Consecutive messages with the same client and channel are authorized once.
	var lastAccess shim.Access
	var accessErr error
	for i, item := range items {
		clientID, message, err := parse(item)
		if access := (shim.Access{ClientID: clientID, Pattern: pattern, Channel: message.Channel, Write: true}); access != lastAccess {
			lastAccess = access
			accessErr = call.Authorize(access)
			if IsUnauthenticated(accessErr) {
				return nil, accessErr
			}
		}
		if message.Native != nil && len(message.Payload) == 0 && message.Native.Metadata == "" {
			err = errEmptyMessage
		}
		results[i].Err = cmp.Or(accessErr, err)
		if results[i].Err == nil {
			accepted = append(accepted, message)
		}
	}
	errs := backend.BatchErrors(call.service.bus.Publish(call.Context, pattern, accepted))
	acceptedIndex := 0
	for i := range results {
		if results[i].Err == nil {
			results[i] = PublishResult{Message: &accepted[acceptedIndex], Err: errs.At(acceptedIndex)}
			acceptedIndex++
		}
	}
	return results, nil
}
