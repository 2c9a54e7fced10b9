package shimtest

// driver is an MQTT client implementation: one of Paho's clients, or a rawClient.
type driver interface {
	// trySubscribe subscribes to one filter, and returns the result in the SUBACK.
	trySubscribe(filter string, qos byte) ackResult
	// tryPublish publishes a message, and returns when its QoS exchange is complete.
	tryPublish(message) ackResult
	// receiveMessage waits for the next delivery, and acknowledges it.
	receiveMessage() message
}

// client adds assertions to a driver.
type client struct {
	driver
	t  *caseRun
	id string
}

// subscribe subscribes to filter, and expects qos to be granted.
func (c client) subscribe(filter string, qos byte) {
	c.t.expectCode("SUBACK for "+filter, c.trySubscribe(filter, qos), reasonCode(qos))
}

// publishMessage publishes m, and expects success.
func (c client) publishMessage(m message) {
	c.t.expectCode("the acknowledgement of "+m.String(), c.tryPublish(m), 0)
}

// publish publishes each payload at QoS 1.
func (c client) publish(topic string, payloads ...string) {
	for _, payload := range payloads {
		c.publishMessage(message{Topic: topic, Payload: payload, QoS: 1})
	}
}

func (c client) publishRetained(topic, payload string) {
	c.publishMessage(message{Topic: topic, Payload: payload, QoS: 1, Retain: true})
}

// expectPayloads expects the next deliveries to have topic, and payloads in order.
func (c client) expectPayloads(topic string, payloads ...string) {
	for _, payload := range payloads {
		got := c.receiveMessage()
		c.t.Require(got.Topic == topic && got.Payload == payload, "%s got %v, expected %v", c.id, got, message{Topic: topic, Payload: payload})
	}
}

// expectMessage compares every field of the next delivery except its packet id.
func (c client) expectMessage(expected message) {
	got := c.receiveMessage()
	got.ID = 0
	c.t.RequireEqual("the delivery to "+c.id, got, expected)
}

// expectInAnyOrder expects deliveries from different channels or filters, each written as "topic payload".
func (c client) expectInAnyOrder(expected ...string) {
	var got []string
	for range expected {
		m := c.receiveMessage()
		got = append(got, m.Topic+" "+m.Payload)
	}
	c.t.RequireEqual("the deliveries to "+c.id, sortStrings(got), sortStrings(expected))
}

// replyTopic is the Response Topic of the client's requests.
func (c client) replyTopic() string { return "$reply/" + c.id + "/r" }

// sendRequest publishes a request whose response is delivered on replyTopic.
func (c client) sendRequest(topic, payload, correlation string) {
	c.publishMessage(message{Topic: topic, Payload: payload, QoS: 1, ResponseTopic: c.replyTopic(), Correlation: correlation})
}

// expectErrorResponse expects the next delivery to report the failure of the request with correlation.
func (c client) expectErrorResponse(correlation string) {
	m := c.receiveMessage()
	isError := m.Payload == "" && m.findUserProperty("kubemq-executed") == "false" && m.findUserProperty("kubemq-error") != ""
	c.t.Require(isError && m.Topic == c.replyTopic() && m.Correlation == correlation,
		"the response is %v with Correlation Data %q and user properties %q, expected an error for %q", m, m.Correlation, m.User, correlation)
}
