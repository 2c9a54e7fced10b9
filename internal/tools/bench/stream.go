//go:build linux

package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
)

// measureStream measures deliveries while every publisher keeps its window full.
func measureStream(r *benchmarkRun) (result, error) {
	flows, err := r.connectPublishers()
	if err != nil {
		return result{}, err
	}
	if err := r.connectSubscribers(flows, nil); err != nil {
		return result{}, err
	}
	if err := r.setFlowsRunning(flows, true); err != nil {
		return result{}, err
	}
	measured, err := r.measureSteadyState()
	return measured, cmp.Or(err, r.drainFlows(flows))
}

// measureReplay publishes to store channels for the run's duration, and measures reading them from the first message.
func measureReplay(r *benchmarkRun) (result, error) {
	flows, err := r.publishBacklog(func([]*flow) error {
		r.disableStallDetection() // without subscribers, no progress is counted
		return r.sleep(r.duration)
	})
	if err != nil {
		return result{}, err
	}
	return r.consumeBacklog(r.takeSnapshot(), flows, []props.UserProperty{{Key: props.KeyStart, Value: "first"}})
}

// measureBacklog measures filling queues and then draining them.
func measureBacklog(r *benchmarkRun) (result, error) {
	start := r.takeSnapshot()
	flows, err := r.publishBacklog(func(flows []*flow) error {
		return r.waitUntil(func() bool {
			total := 0
			for _, f := range flows {
				total += f.countAcknowledged()
			}
			r.unmeasuredProgress.Store(int64(total))
			return total >= r.backlog
		})
	})
	if err != nil {
		return result{}, err
	}
	return r.consumeBacklog(start, flows, nil)
}

// publishBacklog publishes without subscribers until waitUntilFull returns.
func (r *benchmarkRun) publishBacklog(waitUntilFull func([]*flow) error) ([]*flow, error) {
	flows, err := r.connectPublishers()
	if err != nil {
		return nil, err
	}
	if err := r.setFlowsRunning(flows, true); err != nil {
		return nil, err
	}
	return flows, cmp.Or(waitUntilFull(flows), r.drainFlows(flows))
}

// consumeBacklog receives everything that publishBacklog has published, and returns the result since start.
func (r *benchmarkRun) consumeBacklog(start *snapshot, flows []*flow, subscribeProperties []props.UserProperty) (result, error) {
	if err := cmp.Or(r.connectSubscribers(flows, subscribeProperties), r.drainFlows(flows)); err != nil {
		return result{}, err
	}
	measured := r.takeSnapshot().resultSince(start)
	measured.p50, measured.p99 = 0, 0 // these are the ages of the messages, not latencies
	return measured, nil
}

// setFlowsRunning enables stall detection, and starts or stops publishing.
func (r *benchmarkRun) setFlowsRunning(flows []*flow, running bool) error {
	// The function must not lock a flow: a write to a stalled broker can hold the lock until the run ends.
	r.describeStall.Store(func() string {
		return fmt.Sprintf("lost or stalled: after %d deliveries from %d publishers, nothing arrived", r.latencies.total(), len(flows))
	})
	return r.runTasks(len(flows), 1, func(i int) error { return flows[i].setRunning(running) })
}

// drainFlows stops publishing, and waits until every sent message is acknowledged and delivered.
func (r *benchmarkRun) drainFlows(flows []*flow) error {
	r.unmeasuredProgress.Add(1)
	err := r.setFlowsRunning(flows, false)
	return cmp.Or(err, r.waitUntil(func() bool { return !slices.ContainsFunc(flows, (*flow).hasInflight) }))
}

func (r *benchmarkRun) reorderLimit() int {
	if r.isOrdered() {
		return 0
	}
	return r.window
}

func (r *benchmarkRun) connectPublishers() ([]*flow, error) {
	var userProperties props.Block
	for i := range r.userProperties {
		userProperties = userProperties.AppendUser(fmt.Sprint("key-", i), fmt.Sprint("value-of-key-", i))
	}
	r.propertyBytes = len(userProperties)
	flows := make([]*flow, r.clientCount)
	return flows, r.runTasks(len(flows), setupConcurrency, func(i int) error {
		f := &flow{index: uint32(i)}
		flows[i] = f
		publisher := role{flow: f}
		if r.sendsRequests() {
			publisher.cursors = []*cursor{f.addCursor(r.reorderLimit())}
		}
		c, err := r.connectClient(fmt.Sprint("p", i), publisher)
		if err != nil {
			return err
		}
		template := mqttkube.Delivery{
			Topic: r.buildTopic(i), Payload: make([]byte, r.payloadSize), Properties: userProperties, QoS: r.qos, Retain: r.retain,
		}
		if r.sendsRequests() {
			template.Properties, err = c.subscribeToResponses()
			if err != nil {
				return err
			}
		}
		f.prepareBatch(c, template, len(template.Topic)-len("/v")-topicDigits)
		return nil
	})
}

// subscribeToResponses subscribes to the client's response topic, and returns the properties for its requests.
func (c *client) subscribeToResponses() (props.Block, error) {
	topic := "reply/" + c.id + "/r"
	if c.run.features.has(gatewayExtensions) {
		topic = "$" + topic
	}
	if err := c.subscribe(mqttkube.Subscription{Filter: topic, QoS: c.run.qos}); err != nil {
		return nil, err
	}
	return props.Properties{ResponseTopic: topic, CorrelationData: make([]byte, messageHeaderSize)}.Block()
}

func (r *benchmarkRun) connectSubscribers(flows []*flow, subscribeProperties []props.UserProperty) error {
	flowsPerSubscriber := 1
	if r.fanIn {
		flowsPerSubscriber = len(flows)
	}
	return r.runTasks(len(flows)/flowsPerSubscriber*r.fanOut, setupConcurrency, func(subscriberIndex int) error {
		publisherIndex := subscriberIndex / r.fanOut
		subscriber := role{isResponder: r.sendsRequests()}
		if !subscriber.isResponder {
			for _, f := range flows[publisherIndex:][:flowsPerSubscriber] {
				subscriber.cursors = append(subscriber.cursors, f.addCursor(r.reorderLimit()))
			}
		}
		c, err := r.connectClient(fmt.Sprint("s", subscriberIndex), subscriber)
		if err != nil {
			return err
		}
		var subscriptions []mqttkube.Subscription
		for _, filter := range r.buildFilters(publisherIndex) {
			subscriptions = append(subscriptions, mqttkube.Subscription{Filter: filter, QoS: r.qos, Properties: subscribeProperties})
		}
		const filtersPerPacket = 500
		for chunk := range slices.Chunk(subscriptions, filtersPerPacket) {
			if err := c.subscribe(chunk...); err != nil {
				return err
			}
		}
		return nil
	})
}

// buildFilters returns the topic filters that match the messages of one publisher, or of all with fanIn.
func (r *benchmarkRun) buildFilters(publisherIndex int) []string {
	switch {
	case r.filterPerTopic:
		filters := make([]string, r.topicCount/r.clientCount)
		for i := range filters {
			filters[i] = r.buildNumberedFilter(publisherIndex, i)
		}
		return filters
	case r.fanIn:
		return []string{r.topicPrefix() + "#"}
	case r.topicCount > 0:
		return []string{r.topicPrefix() + strconv.Itoa(publisherIndex) + "/#"}
	case r.pattern == "queues":
		return []string{"$share/bench/" + r.buildTopic(publisherIndex)}
	case r.sendsRequests() && r.features.has(gatewayExtensions):
		return []string{"$serve/" + r.buildTopic(publisherIndex)}
	}
	return []string{r.buildTopic(publisherIndex)}
}
