//go:build unix

package main

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
)

// addTraffic adds publishers for each pattern on the gateway source, and their receivers on the gateway destination.
func (r *soakRun) addTraffic(source, destination *process) {
	events := r.addPublisher(source, "events/"+source.name)
	eventsReceiver := events.addReceiver("subscriber", guarantees{ordered: true, noDuplicates: true})
	r.clients = append(r.clients, newSubscriber(destination, events, eventsReceiver, events.topic+"/#"))

	store := r.addPublisher(source, "store/"+source.name)
	r.clients = append(r.clients, newStoreSubscriber(destination, store, "subscriber"))
	r.lateClients = append(r.lateClients, func() *client { return newStoreSubscriber(destination, store, "replay") })

	// Messages that are requeued to competing consumers have no order guarantee. A backlog with one consumer has.
	queue := r.addPublisher(source, "queues/"+source.name+"/busy")
	consumers := queue.addReceiver("two consumers", guarantees{complete: true})
	r.clients = append(r.clients, newSubscriber(source, queue, consumers, "$share/a/"+queue.topic))
	r.clients = append(r.clients, newSubscriber(destination, queue, consumers, "$share/b/"+queue.topic))
	backlog := r.addPublisher(source, "queues/"+source.name+"/idle")
	r.lateClients = append(r.lateClients, func() *client {
		consumer := backlog.addReceiver("late consumer", guarantees{complete: true, ordered: true})
		return newSubscriber(destination, backlog, consumer, "$share/a/"+backlog.topic)
	})

	for _, pattern := range []string{"commands", "queries"} {
		r.addRequester(source, pattern+"/"+source.name)
		r.clients = append(r.clients, newResponder(destination, "$serve/"+pattern+"/"+source.name))
	}
}

// buildPayload pads sequence to a varying length, so that TCP reads split packets at every offset.
func buildPayload(sequence int) []byte {
	return fmt.Appendf(nil, "%-*d", 16+sequence%200, sequence)
}

// parsePayload returns the sequence number of a payload, or -1 if the payload is truncated or corrupt.
func parsePayload(payload []byte) int {
	sequence, err := strconv.Atoi(string(bytes.TrimSpace(payload)))
	if err != nil || !bytes.Equal(payload, buildPayload(sequence)) {
		return -1
	}
	return sequence
}

func (r *soakRun) addPublisher(gateway *process, topic string) *ledger {
	l := &ledger{topic: topic}
	r.ledgers = append(r.ledgers, l)
	r.clients = append(r.clients, &client{gateway: gateway, ledger: l, buildMessage: func(sequence int) mqttkube.Delivery {
		return mqttkube.Delivery{Topic: topic, Payload: buildPayload(sequence)}
	}})
	return l
}

func newSubscriber(gateway *process, l *ledger, r *receiver, filter string) *client {
	return &client{
		gateway:           gateway,
		buildSubscription: func() mqttkube.Subscription { return mqttkube.Subscription{Filter: filter, QoS: 1} },
		handleMessage: func(message *mqttkube.Publication, dup bool) *mqttkube.Delivery {
			l.recordDelivery(r, delivery{sequence: parsePayload(message.Payload), dup: dup})
			return nil
		},
	}
}

// newStoreSubscriber returns a client that starts at the first message, and resumes after its last message in a new session.
func newStoreSubscriber(gateway *process, l *ledger, receiverName string) *client {
	r := l.addReceiver(receiverName, guarantees{complete: true, ordered: true, noDuplicates: true})
	var lastStoreSequence uint64
	return &client{
		gateway: gateway,
		buildSubscription: func() mqttkube.Subscription {
			start := props.UserProperty{Key: props.KeyStart, Value: fmt.Sprint("seq:", lastStoreSequence+1)}
			return mqttkube.Subscription{Filter: l.topic, QoS: 1, Properties: []props.UserProperty{start}}
		},
		handleMessage: func(message *mqttkube.Publication, dup bool) *mqttkube.Delivery {
			_, tags := decodeProperties(message)
			storeSequence, _ := strconv.ParseUint(tags[props.KeySequence], 10, 64)
			// The client repeats a SUBSCRIBE whose SUBACK was lost, which replays the in-flight messages.
			replayed := storeSequence > 0 && storeSequence <= lastStoreSequence
			l.recordDelivery(r, delivery{sequence: parsePayload(message.Payload), dup: dup || replayed})
			lastStoreSequence = max(lastStoreSequence, storeSequence)
			return nil
		},
	}
}

func (r *soakRun) addRequester(gateway *process, topic string) {
	l := &ledger{topic: topic}
	responses := l.addReceiver("responses", guarantees{complete: true, noDuplicates: true})
	c := &client{gateway: gateway, ledger: l}
	responseTopic := func() string { return "$reply/" + c.id + "/r" } // c.id is assigned when the client starts
	c.buildSubscription = func() mqttkube.Subscription { return mqttkube.Subscription{Filter: responseTopic(), QoS: 1} }
	c.buildMessage = func(sequence int) mqttkube.Delivery {
		properties, _ := props.Properties{ResponseTopic: responseTopic(), CorrelationData: buildPayload(sequence)}.Block()
		return mqttkube.Delivery{Topic: topic, Payload: buildPayload(sequence), Properties: properties}
	}
	c.handleMessage = func(message *mqttkube.Publication, dup bool) *mqttkube.Delivery {
		properties, tags := decodeProperties(message)
		d := delivery{sequence: parsePayload(properties.CorrelationData), dup: dup, failed: tags[props.KeyExecuted] == "false"}
		if strings.HasPrefix(topic, "queries/") && !d.failed && parsePayload(message.Payload) != d.sequence {
			d.sequence = -1 // the payload belongs to another query
		}
		l.recordDelivery(responses, d)
		return nil
	}
	r.ledgers = append(r.ledgers, l)
	r.clients = append(r.clients, c)
	r.requesters = append(r.requesters, c)
}

// newResponder returns a client that echoes the payload of each request.
func newResponder(gateway *process, filter string) *client {
	return &client{
		gateway:           gateway,
		buildSubscription: func() mqttkube.Subscription { return mqttkube.Subscription{Filter: filter, QoS: 1} },
		handleMessage: func(request *mqttkube.Publication, _ bool) *mqttkube.Delivery {
			requestProperties, _ := decodeProperties(request)
			properties, _ := props.Properties{CorrelationData: requestProperties.CorrelationData}.Block()
			return &mqttkube.Delivery{Topic: requestProperties.ResponseTopic, Payload: request.Payload, Properties: properties}
		},
	}
}

// decodeProperties returns zero values for malformed properties, which the ledger then reports as a violation.
func decodeProperties(message *mqttkube.Publication) (props.Properties, map[string]string) {
	properties, _ := message.Properties.Decode()
	tags, _ := props.ToTags(properties.User)
	return properties, tags
}
