package mqttkube

import (
	"bytes"
	"context"
	"errors"

	"github.com/mqttkube/bridge/internal/core/rpc"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// RequestReply performs an MQTT client's request for a broker that routes $reply topics itself.
// It checks the Response Topic, waits for the response, and returns the reply for the broker to
// deliver to that client alone. A timeout or a missing responder also gives a reply, with
// kubemq-executed set to false. An error means that the request was refused, or that ctx was canceled.
//
// A broker that passes $reply filters to Bridge.Subscribe needs only Bridge.Publish instead.
func RequestReply(ctx context.Context, bridge Bridge, sender Identity, request Publication) (reply Publication, err error) {
	address, err := rpc.ReadReplyAddress(request.Properties, sender.ClientID, "")
	if err != nil {
		return reply, err
	}
	response, err := bridge.Request(ctx, sender, request)
	switch {
	case err == nil || response.Error != "":
	case errors.Is(err, context.DeadlineExceeded):
		response.Error = reason.Text(rpc.ErrTimeout)
	case errors.Is(err, ErrNoResponder):
		response.Error = reason.Text(rpc.ErrNoResponder)
	default:
		return reply, err
	}
	return newReply(address, &response, bytes.HasPrefix(request.Topic, []byte(topic.Queries.String()+"/"))), nil
}

// NewResponse returns the message that answers request, which a $serve subscription has received.
// The responder passes it to Bridge.Publish, with the identity that it subscribed with.
func NewResponse(request *Received, response Response) (Publication, error) {
	properties, err := request.Properties.Decode()
	address := rpc.ReplyAddress{Topic: properties.ResponseTopic, CorrelationData: properties.CorrelationData}
	return newReply(address, &response, request.Pattern == topic.Queries), err
}

func newReply(address rpc.ReplyAddress, response *Response, isQuery bool) Publication {
	m, _ := rpc.BuildReply(address, response, isQuery)
	return Publication{Topic: []byte(m.Topic), Payload: m.Payload, Properties: m.Properties, QoS: m.QoS}
}
