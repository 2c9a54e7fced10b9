package sidecar

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxBatchBytes keeps an importBatch within one batch of the bus, which usually succeeds or fails as a whole.
const maxBatchBytes = 1 << 20

// importBatch is the imports that are in flight to the gateway. The next batch starts only
// when every result is known, so that no later message overtakes one that must be retried.
type importBatch struct {
	// These slices are parallel. A message's packet id on the gateway is its index plus one.
	messages     []*importedMessage
	publications []mqttkube.Publication
	results      []error

	pendingAcks atomic.Int32
	completed   chan struct{} // signaled when pendingAcks reaches zero
}

// receiveImport is Paho's handler for PUBLISH packets. It adds the message to the backlog.
func (c *connection) receiveImport(received paho.PublishReceived) (bool, error) {
	c.socket.receivedCount.Add(1)
	p := received.Packet
	message := &importedMessage{
		Topic: []byte(p.Topic), Payload: p.Payload, QoS: p.QoS, Retain: p.Retain,
		brokerPacketID: p.PacketID, isRequest: topic.Match("commands/#", p.Topic) || topic.Match("queries/#", p.Topic),
	}
	if expiry := p.Properties.MessageExpiry; expiry != nil {
		message.expiresAt = time.Now().Add(time.Duration(max(*expiry, 1)) * time.Second)
	}
	properties := props.Properties{
		UTF8Payload: valueOr(p.Properties.PayloadFormat, 0) == 1, ContentType: p.Properties.ContentType,
		ResponseTopic: p.Properties.ResponseTopic, CorrelationData: p.Properties.CorrelationData,
	}
	for _, user := range p.Properties.User {
		message.done = message.done || user.Key == keyExported && user.Value == p.Topic
		properties.User = append(properties.User, props.UserProperty(user))
	}
	if message.isRequest {
		properties.ResponseTopic = c.encodeResponseTopic(properties.ResponseTopic)
		message.noRetry = p.QoS == 0
		message.QoS = 1 // the gateway does not report a rejection at QoS 0
	}
	block, err := properties.Block()
	if err != nil {
		c.dropImport(message, err.Error())
	}
	message.Properties = block
	message.size = messageOverhead + len(message.Topic) + cap(message.Payload) + len(block)
	c.backlog.add(message)
	return true, nil
}

// dropImport discards a message without passing it to the gateway, which therefore does not log it.
func (c *connection) dropImport(message *importedMessage, cause string) {
	message.done = true
	c.dropped.Add(1)
	c.log.Warn("import.error", "topic", string(message.Topic[:min(len(message.Topic), 256)]), "cause", cause)
}

// runImports publishes the backlog to the bus until ctx ends. It then completes
// the batch that is in flight, unless the connection ends.
func (c *connection) runImports(ctx context.Context) {
	session := c.session.Load()
	terms := session.Terms()
	backoff := wait.Backoff{MaxDelay: maxBackoff}
	for maxCount := int(terms.ReceiveMaximum); ; {
		messages := c.backlog.waitForMessages(ctx)
		if len(messages) == 0 {
			return
		}
		c.fillBatch(messages, maxCount, terms.RetainAvailable)
		if !c.batch.publishAndWait(c.ctx, session) {
			return
		}
		needsRetry := c.applyBatchResults()
		c.acknowledgeImports(messages)
		if needsRetry {
			maxCount = 1 // the other messages wait until the oldest succeeds
			backoff.Wait(ctx)
		} else {
			maxCount = int(terms.ReceiveMaximum)
			backoff.Reset()
		}
	}
}

// fillBatch adds to c.batch the first maxCount of messages that are neither done nor expired.
func (c *connection) fillBatch(messages []*importedMessage, maxCount int, retainAvailable bool) {
	b, batchBytes := &c.batch, 0
	for _, message := range messages {
		if !message.done && !message.expiresAt.IsZero() {
			message.Expiry = time.Until(message.expiresAt)
			if message.Expiry <= 0 {
				c.dropImport(message, "the message expired while it waited for the bus")
			}
		}
		if message.done {
			continue
		}
		batchBytes += message.size
		if len(b.messages) == maxCount || batchBytes > maxBatchBytes && len(b.messages) > 0 {
			return
		}
		message.ID = uint16(len(b.messages) + 1)
		message.Retain = message.Retain && retainAvailable
		b.messages = append(b.messages, message)
		b.publications = append(b.publications, message.Publication)
		b.results = append(b.results, nil)
	}
}

// publishAndWait publishes the batch. It returns false if ctx ends before all results are known.
func (b *importBatch) publishAndWait(ctx context.Context, session *mqttkube.Session) bool {
	var ackCount int32
	for _, message := range b.messages {
		ackCount += int32(message.QoS) // 0 or 1
	}
	b.pendingAcks.Store(ackCount)
	session.Publish(b.publications...)
	return ackCount == 0 || wait.ForSignal(ctx, b.completed)
}

// Acknowledge implements mqttkube.Outbox.
func (c *connection) Acknowledge(ack mqttkube.Ack) {
	c.batch.results[ack.ID-1] = ack.Err
	if c.batch.pendingAcks.Add(-1) == 0 {
		wait.Notify(c.batch.completed)
	}
}

// applyBatchResults marks the messages of c.batch that are done, and empties it.
func (c *connection) applyBatchResults() (needsRetry bool) {
	b := &c.batch
	failedTopics := map[string]bool{}
	for i, message := range b.messages {
		switch err := b.results[i]; {
		case message.isErrorResponse:
			message.done = true
		case reason.Permanent(err), message.isRequest && reason.Of(err) == reason.QuotaExceeded, message.noRetry && err != nil:
			// The gateway has logged and counted the error. A request over the limit on pending requests
			// is rejected, as for any client, so that unanswered requests do not block later imports.
			message.done = !message.convertToErrorResponse(err)
			c.dropped.Add(1)
		case err != nil:
			failedTopics[string(message.Topic)] = true
			if reason.Of(err) == reason.QuotaExceeded {
				message.Retain = false // the limit on retained messages must not block later imports
			}
		case failedTopics[string(message.Topic)] && message.QoS > 0 && !message.isRequest:
			// It overtook a failed message on its topic, and is published again after that one.
		default:
			message.done = true
			c.imported.Add(1)
		}
	}
	clear(b.messages)
	clear(b.publications)
	b.messages, b.publications, b.results = b.messages[:0], b.publications[:0], b.results[:0]
	return len(failedTopics) > 0
}

// convertToErrorResponse replaces a rejected request with a publish to its Response Topic, which the
// gateway delivers like any response. It returns false if m is not a request with a Response Topic.
func (m *importedMessage) convertToErrorResponse(cause error) bool {
	request, _ := m.Properties.Decode() // cannot fail, because this package encoded it
	if !m.isRequest || request.ResponseTopic == "" {
		return false
	}
	block, err := props.Properties{CorrelationData: request.CorrelationData, User: []props.UserProperty{
		{Key: props.KeyError, Value: reason.Text(cause)}, {Key: props.KeyExecuted, Value: "false"},
	}}.Block()
	m.Publication = mqttkube.Publication{Topic: []byte(request.ResponseTopic), Properties: block, QoS: 1}
	m.isErrorResponse = true
	m.expiresAt = time.Time{}
	return err == nil
}

// acknowledgeImports acknowledges messages and removes them from the backlog, up to the first that is not done [MQTT-4.6.0-2].
func (c *connection) acknowledgeImports(messages []*importedMessage) {
	doneCount, needsFlush := 0, false
	c.socket.mu.Lock()
	for ; doneCount < len(messages) && messages[doneCount].done; doneCount++ {
		if id := messages[doneCount].brokerPacketID; id != 0 {
			c.socket.queued = packet.Encoder{Version: packet.V5}.Ack(c.socket.queued, mqttkube.Ack{Packet: reason.Puback, ID: id})
			needsFlush = true
		}
	}
	c.socket.mu.Unlock()
	if needsFlush {
		c.socket.flush()
	}
	c.backlog.removeOldest(doneCount)
}
