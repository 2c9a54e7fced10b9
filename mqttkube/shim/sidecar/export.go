package sidecar

import (
	"context"
	"encoding/base64"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// keyExported is the user property that marks an exported event, so that no sidecar imports it. Its
// value is the topic, so that a client which copies the properties to another topic does not mark that message.
const keyExported = "mqttkube-exported"

// maxTopicLevels is the maximum number of levels that Mosquitto accepts in a topic.
const maxTopicLevels = 200

var (
	errTooLarge    = reason.New(reason.PacketTooLarge, "the message exceeds the broker's Maximum Packet Size")
	errNotPortable = reason.New(reason.TopicNameInvalid,
		"a broker may disconnect for this topic or these properties: they contain a control character or too many levels")
)

// exportState tracks the messages that one connection publishes to the broker.
type exportState struct {
	retainAvailable bool // from the broker's CONNACK
	maxPacketSize   int  // from the broker's CONNACK
	propertyBuffer  props.Block
	stopped         atomic.Bool

	mu       sync.Mutex
	inflight map[uint16]inflightExport // by packet id
	// busy stays true after the last export leaves inflight, until the gateway has its PUBACK.
	// If the session were detached in between, an exported queue message would be requeued.
	busy bool
	idle sync.Cond
}

type inflightExport struct {
	topic   string
	pattern topic.Pattern
}

func newExportState() *exportState {
	e := &exportState{inflight: map[uint16]inflightExport{}}
	e.idle.L = &e.mu
	return e
}

// Deliver implements mqttkube.Outbox.
func (c *connection) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	for i := range deliveries {
		if err := c.enqueueExport(deliveries[i]); err != nil {
			return i, err
		}
	}
	return len(deliveries), nil
}

func (c *connection) enqueueExport(d mqttkube.Delivery) error {
	exports, socket := c.exports, c.socket
	if exports.stopped.Load() {
		return mqttkube.ErrFull
	}
	if d.Pattern == topic.Reply {
		d.Topic = c.decodeResponseTopic(d.Topic)
	}
	// The broker would disconnect for such a message, and again each time it is resent.
	if !isPortableTopic(d.Topic) || !isPortableBlock(d.Properties) {
		return errNotPortable
	}
	if d.Pattern == topic.Events || d.Pattern == topic.Store {
		exports.propertyBuffer = append(exports.propertyBuffer[:0], d.Properties...).AppendUser(keyExported, d.Topic)
		d.Properties = exports.propertyBuffer
	}
	d.Retain = d.Retain && exports.retainAvailable

	socket.mu.Lock()
	defer socket.mu.Unlock()
	if len(socket.queued) >= maxQueuedBytes {
		socket.full = true
		socket.flush()
		return mqttkube.ErrFull
	}
	withHeader, fits := packet.Encoder{Version: packet.V5, MaxSize: exports.maxPacketSize}.PublishHeader(socket.queued, &d)
	if !fits {
		return errTooLarge
	}
	socket.queued = append(withHeader, d.Payload...)
	if d.QoS == 0 {
		c.exported.Add(1)
	} else {
		exports.addInflight(d.ID, inflightExport{topic: d.Topic, pattern: d.Pattern})
	}
	return nil
}

// handlePuback passes the broker's PUBACK for an export to the gateway.
func (c *connection) handlePuback(packetID uint16, code reason.Code) {
	export, found := c.exports.removeInflight(packetID)
	if !found {
		return
	}
	ack := mqttkube.Ack{Packet: reason.Puback, ID: packetID}
	switch {
	case code.Failed():
		ack.Err = code
		c.rejected.Add(1)
		c.log.Warn("export.error", "topic", export.topic, "cause", "the broker rejected the message: "+code.Error())
	case code == reason.NoMatchingSubscribers && export.pattern == topic.Queues:
		ack.Err = reason.Unspecified // requeues the message
		c.rejected.Add(1)
	default:
		c.exported.Add(1)
	}
	c.session.Load().Acknowledge(ack)
	c.exports.updateBusy()
}

func (e *exportState) addInflight(packetID uint16, export inflightExport) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.inflight[packetID] = export
	e.busy = true
}

func (e *exportState) removeInflight(packetID uint16) (export inflightExport, found bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	export, found = e.inflight[packetID]
	delete(e.inflight, packetID)
	return export, found
}

func (e *exportState) updateBusy() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.busy = len(e.inflight) > 0
	e.idle.Broadcast()
}

// stopAndWait stops exporting, and waits until the gateway has the PUBACK of every export, or ctx ends.
func (e *exportState) stopAndWait(ctx context.Context) {
	e.stopped.Store(true)
	e.mu.Lock()
	defer e.mu.Unlock()
	wait.Until(ctx, &e.idle, func() bool { return !e.busy })
}

func (s *Sidecar) replyPrefix() string { return "$reply/" + s.gatewayClientID + "/" }

// encodeResponseTopic embeds a requester's responseTopic in a topic below replyPrefix, the only topics
// on which the gateway responds to the sidecar. No state is therefore kept for a request. If the broker
// would not accept responseTopic, the result is empty, which makes the gateway reject the request.
func (s *Sidecar) encodeResponseTopic(responseTopic string) string {
	if !isPortableTopic(responseTopic) {
		return ""
	}
	return s.replyPrefix() + base64.RawURLEncoding.EncodeToString([]byte(responseTopic))
}

// decodeResponseTopic is the inverse of encodeResponseTopic. It returns "" for any other topic.
func (s *Sidecar) decodeResponseTopic(replyTopic string) string {
	decoded, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(replyTopic, s.replyPrefix()))
	if err != nil {
		return ""
	}
	return string(decoded)
}

// isPortableTopic reports whether every broker accepts name as a topic name.
func isPortableTopic(name string) bool {
	return name != "" && props.Portable(name) && !strings.ContainsAny(name, "+#") && strings.Count(name, "/") < maxTopicLevels
}

func isPortableBlock(block props.Block) bool {
	if len(block) == 0 {
		return true
	}
	p, err := block.Decode()
	return err == nil && props.Portable(p.ContentType) && (p.ResponseTopic == "" || isPortableTopic(p.ResponseTopic)) &&
		!slices.ContainsFunc(p.User, func(u props.UserProperty) bool { return !props.Portable(u.Key) || !props.Portable(u.Value) })
}
