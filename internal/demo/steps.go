package demo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/eclipse/paho.golang/paho"
	"github.com/kubemq-io/kubemq-go"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube/props"
)

func (r *runner) runEvents(ctx context.Context) error {
	topic, channel := r.buildNames("events", "temp")
	events, err := r.native.SubscribeToEvents(ctx, channel, "", r.nativeErrors)
	if err != nil {
		return err
	}
	if err := retryUntilSuccess(ctx, func() error {
		if err := r.publishMQTT(ctx, topic, "21.5", nil); err != nil {
			return err
		}
		attemptCtx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
		defer cancel()
		event, err := r.receiveNext(attemptCtx, events)
		if err != nil {
			return err
		}
		return r.reportDelivery("MQTT "+topic, "KubeMQ "+event.Channel, event.Body, "21.5")
	}); err != nil {
		return err
	}
	topic, channel = r.buildNames("events", "alarm")
	return r.sendNativeToMQTT(ctx, topic, channel, "door open", func(body []byte) error {
		return r.native.E().SetChannel(channel).SetBody(body).Send(ctx)
	})
}

func (r *runner) runStore(ctx context.Context) error {
	topic, channel := r.buildNames("store", "audit")
	if err := r.publishMQTT(ctx, topic, "badge 17", nil); err != nil {
		return err
	}
	events, err := r.native.SubscribeToEventsStore(ctx, channel, "", r.nativeErrors, kubemq.StartFromFirstEvent())
	if err != nil {
		return err
	}
	event, err := r.receiveNext(ctx, events)
	if err != nil {
		return err
	}
	if err := r.reportDelivery("MQTT "+topic, "KubeMQ "+event.Channel, event.Body, "badge 17"); err != nil {
		return err
	}
	topic, channel = r.buildNames("store", "config")
	return r.sendNativeToMQTT(ctx, topic, channel, "interval=5s", func(body []byte) error {
		_, err := r.native.ES().SetChannel(channel).SetBody(body).Send(ctx)
		return err
	})
}

func (r *runner) runQueues(ctx context.Context) error {
	topic, channel := r.buildNames("queues", "uploads")
	if err := r.publishMQTT(ctx, topic, "photo 1", nil); err != nil {
		return err
	}
	received, err := r.native.RQM().SetChannel(channel).SetMaxNumberOfMessages(1).SetWaitTimeSeconds(5).Send(ctx)
	if err != nil {
		return err
	}
	if len(received.Messages) == 0 {
		return fmt.Errorf("queue %s is empty %s", channel, received.Error)
	}
	if err := r.reportDelivery("MQTT "+topic, "KubeMQ "+received.Messages[0].Channel, received.Messages[0].Body, "photo 1"); err != nil {
		return err
	}
	topic, channel = r.buildNames("queues", "jobs")
	return r.sendNativeToMQTT(ctx, "$share/workers/"+topic, channel, "calibrate", func(body []byte) error {
		_, err := r.native.QM().SetChannel(channel).SetBody(body).Send(ctx)
		return err
	})
}

func (r *runner) runCommands(ctx context.Context) error {
	topic, channel := r.buildNames("commands", "reboot")
	commands, err := r.native.SubscribeToCommands(ctx, channel, "", r.nativeErrors)
	if err != nil {
		return err
	}
	go serveNativeRequests(ctx, commands, func(command *kubemq.CommandReceive) *kubemq.Response {
		return r.native.R().SetRequestId(command.Id).SetResponseTo(command.ResponseTo)
	})
	response, err := r.requestMQTTToNative(ctx, topic)
	if err != nil {
		return err
	}
	executed := "executed=" + response.Properties.User.Get(props.KeyExecuted)
	if err := r.reportDelivery("MQTT "+topic, "KubeMQ "+channel, []byte(executed), "executed=true"); err != nil {
		return err
	}
	return r.requestNativeToMQTT(ctx, "commands", "unlock", "", "executed=true", func(channel string) ([]byte, error) {
		response, err := r.native.C().SetChannel(channel).SetBody([]byte("now")).SetTimeout(stepTimeout).Send(ctx)
		if err != nil || !response.Executed {
			return nil, err
		}
		return []byte("executed=true"), nil
	})
}

func (r *runner) runQueries(ctx context.Context) error {
	topic, channel := r.buildNames("queries", "price")
	queries, err := r.native.SubscribeToQueries(ctx, channel, "", r.nativeErrors)
	if err != nil {
		return err
	}
	go serveNativeRequests(ctx, queries, func(query *kubemq.QueryReceive) *kubemq.Response {
		return r.native.R().SetRequestId(query.Id).SetResponseTo(query.ResponseTo).SetBody([]byte("4.20 EUR"))
	})
	response, err := r.requestMQTTToNative(ctx, topic)
	if err != nil {
		return err
	}
	if err := r.reportDelivery("MQTT "+topic, "KubeMQ "+channel, response.Payload, "4.20 EUR"); err != nil {
		return err
	}
	return r.requestNativeToMQTT(ctx, "queries", "battery", "87%", "87%", func(channel string) ([]byte, error) {
		response, err := r.native.Q().SetChannel(channel).SetBody([]byte("now")).SetTimeout(stepTimeout).Send(ctx)
		if err != nil {
			return nil, err
		}
		return response.Body, nil
	})
}

// retryUntilSuccess repeats attempt until it succeeds or ctx ends. KubeMQ's SDK does not report when a subscription is active.
func retryUntilSuccess(ctx context.Context, attempt func() error) error {
	for {
		if err := attempt(); err == nil || !wait.Sleep(ctx, 50*time.Millisecond) {
			return err
		}
	}
}

// sendNativeToMQTT subscribes the MQTT client to filter, calls sendNative with body, and reports the delivery.
func (r *runner) sendNativeToMQTT(ctx context.Context, filter, channel, body string, sendNative func(body []byte) error) error {
	if err := r.subscribeMQTT(ctx, filter); err != nil {
		return err
	}
	if err := sendNative([]byte(body)); err != nil {
		return err
	}
	message, err := r.receiveNext(ctx, r.mqttMessages)
	if err != nil {
		return err
	}
	return r.reportDelivery("KubeMQ "+channel, "MQTT "+message.Topic, message.Payload, body)
}

// serveNativeRequests responds to requests until ctx ends.
func serveNativeRequests[R any](ctx context.Context, requests <-chan R, buildResponse func(R) *kubemq.Response) {
	for {
		select {
		case request, open := <-requests:
			if !open {
				return
			}
			_ = buildResponse(request).SetExecutedAt(time.Now()).Send(ctx) // the requester reports a missing response
		case <-ctx.Done():
			return
		}
	}
}

// requestMQTTToNative publishes requests to topic from the MQTT client, and returns the first successful response.
func (r *runner) requestMQTTToNative(ctx context.Context, topic string) (response *paho.Publish, err error) {
	err = retryUntilSuccess(ctx, func() error {
		err := r.publishMQTT(ctx, topic, "now", &paho.PublishProperties{ResponseTopic: r.responseTopic(), MessageExpiry: new(uint32(1))})
		if err == nil {
			response, err = r.receiveNext(ctx, r.mqttMessages)
		}
		if err == nil && response.Properties.User.Get(props.KeyExecuted) == "false" {
			err = errors.New(response.Properties.User.Get(props.KeyError))
		}
		return err
	})
	return response, err
}

// requestNativeToMQTT calls sendRequest, responds from the MQTT client with responsePayload, and reports sendRequest's result.
func (r *runner) requestNativeToMQTT(
	ctx context.Context, pattern, name, responsePayload, expected string, sendRequest func(channel string) ([]byte, error),
) error {
	topic, channel := r.buildNames("$serve/"+pattern, name)
	if err := r.subscribeMQTT(ctx, topic); err != nil {
		return err
	}
	responderResult := make(chan error, 1)
	go func() {
		request, err := r.receiveNext(ctx, r.mqttMessages)
		if err == nil {
			properties := &paho.PublishProperties{CorrelationData: request.Properties.CorrelationData}
			err = r.publishMQTT(ctx, request.Properties.ResponseTopic, responsePayload, properties)
		}
		responderResult <- err
	}()
	result, err := sendRequest(channel)
	if err := errors.Join(err, <-responderResult); err != nil {
		return err
	}
	return r.reportDelivery("KubeMQ "+channel, "MQTT "+topic, result, expected)
}
