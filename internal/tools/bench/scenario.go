//go:build linux

package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mqttkube/bridge/internal/packet"
)

// features is a set of capabilities that a broker supports or a scenario requires.
type features uint

const (
	// fullMQTT is all of MQTT 3.1.1, which the relay does not implement.
	fullMQTT features = 1 << iota
	// mqtt5 includes shared subscriptions.
	mqtt5
	overTLS
	overWebSocket
	// persistent means that the broker writes messages to disk.
	persistent
	// gatewayExtensions is mqttkube's $serve, $reply and kubemq-start.
	gatewayExtensions
	// accessControl is JWT authentication and an authorization policy.
	accessControl
	// measurableMemory means that the broker's process ids are known, so its resident memory can be read.
	measurableMemory
)

func (f features) has(subset features) bool { return f&subset == subset }

// scenario describes a workload. The defaults are MQTT 3.1.1, QoS 0, events of
// defaultPayloadSize bytes, and one topic and one subscriber for each publisher.
type scenario struct {
	name, description string
	// core puts the scenario in the group core; the others are in the group wide.
	core     bool
	required features
	// workload applies the load and measures it. Nil means measureStream.
	workload func(*benchmarkRun) (result, error)

	// pattern is the first level of each topic.
	pattern     string
	clientCount int
	// window limits the number of a publisher's messages that are unacknowledged or undelivered.
	window         int
	qos            byte
	payloadSize    int
	retain         bool
	userProperties int
	// fanOut is the number of subscribers for each publisher.
	fanOut int
	// fanIn means that one subscriber receives from all publishers.
	fanIn bool
	// topicCount is the total number of topics that the publishers cycle through.
	topicCount int
	// filterPerTopic creates one subscription for each topic, half of them with a wildcard.
	filterPerTopic bool
	// backlog is the number of queue messages to publish before the consumers connect.
	backlog int

	goals []goal
	// maxMemory is the goal for the resident memory per idle client, in bytes.
	maxMemory float64
	// comparedTo names another scenario. maxCPURatio is the goal for this scenario's CPU time
	// per operation, as a multiple of that scenario's.
	comparedTo  string
	maxCPURatio float64
}

// goal requires a rate of at least minRatio times the rate of peer.
type goal struct {
	minRatio float64
	peer     string
}

// bestPeer, as goal.peer, selects the fastest peer.
const bestPeer = "the best"

var matchMochi = []goal{{minRatio: 1, peer: "mochi"}}

var scenarios = []scenario{
	{name: "stream-qos0", description: "4 pairs, window 400", core: true,
		clientCount: 4, window: 400, goals: []goal{{minRatio: 2, peer: bestPeer}, {minRatio: 20, peer: "mochi"}}},
	{name: "stream-qos1", description: "4 pairs, window 200", core: true,
		clientCount: 4, window: 200, qos: 1, goals: []goal{{minRatio: 1.5, peer: bestPeer}, {minRatio: 20, peer: "mochi"}}},
	{name: "fan-out", description: "QoS 0, 1 to 100, window 160", core: true,
		clientCount: 1, fanOut: 100, window: 160, goals: []goal{{minRatio: 3, peer: bestPeer}}},
	{name: "fan-in", description: "QoS 1, 1000 to 1 wildcard, window 1", core: true,
		clientCount: 1000, fanIn: true, window: 1, qos: 1, goals: []goal{{minRatio: 1.2, peer: bestPeer}}},
	{name: "large", description: "QoS 1, 2 pairs, 32 KiB, window 8", core: true,
		clientCount: 2, window: 8, qos: 1, payloadSize: 32 << 10, goals: []goal{{minRatio: 1, peer: bestPeer}}},
	{name: "ping", description: "QoS 1, 1 pair, window 1", core: true,
		clientCount: 1, window: 1, qos: 1, goals: []goal{{minRatio: 1, peer: bestPeer}}},
	{name: "store", description: "QoS 1, 4 pairs, window 200", core: true, required: persistent,
		pattern: "store", clientCount: 4, window: 200, qos: 1, goals: []goal{{minRatio: 3, peer: "nats"}}},
	{name: "queue", description: "MQTT 5, QoS 1, 4 pairs, window 200", core: true, required: mqtt5,
		pattern: "queues", clientCount: 4, window: 200, qos: 1, goals: []goal{{minRatio: 1.5, peer: "mochi"}}},
	{name: "idle", description: "9000 subscribed clients", core: true, required: fullMQTT | measurableMemory, workload: measureIdleMemory,
		clientCount: 9000, maxMemory: 8000},

	{name: "properties", description: "stream-qos1 in MQTT 5, with 4 user properties", required: mqtt5,
		clientCount: 4, window: 200, qos: 1, userProperties: 4, goals: matchMochi, comparedTo: "stream-qos1"},
	{name: "qos2", description: "stream-qos1 at QoS 2", required: fullMQTT,
		clientCount: 4, window: 200, qos: 2, goals: matchMochi, comparedTo: "stream-qos1"},
	{name: "tls", description: "stream-qos1 over TLS 1.3", required: overTLS,
		clientCount: 4, window: 200, qos: 1, goals: matchMochi, comparedTo: "stream-qos1"},
	{name: "websocket", description: "stream-qos1 over WebSocket", required: overWebSocket,
		clientCount: 4, window: 200, qos: 1, goals: matchMochi, comparedTo: "stream-qos1"},
	{name: "tls-fan-in", description: "fan-in over TLS 1.3", required: overTLS,
		clientCount: 1000, fanIn: true, window: 1, qos: 1, goals: matchMochi},
	{name: "tls-fan-out", description: "fan-out over TLS 1.3", required: overTLS,
		clientCount: 1, fanOut: 100, window: 160, goals: matchMochi},
	{name: "payload-100k", description: "QoS 1, 2 pairs, 100 kB, window 8", required: fullMQTT,
		clientCount: 2, window: 8, qos: 1, payloadSize: 100_000, goals: matchMochi},
	{name: "payload-1m", description: "QoS 1, 2 pairs, 1 MB, window 4", required: fullMQTT,
		clientCount: 2, window: 4, qos: 1, payloadSize: 1_000_000, goals: matchMochi},
	{name: "policy", description: "stream-qos1 with a token and 1000 rules", required: accessControl,
		clientCount: 4, window: 200, qos: 1, comparedTo: "stream-qos1"},
	{name: "topics-100k", description: "stream-qos0 over 100,000 topics", required: fullMQTT,
		clientCount: 4, window: 400, topicCount: 100_000, goals: matchMochi, comparedTo: "stream-qos0"},
	{name: "topics-1m", description: "stream-qos0 over a million topics", required: fullMQTT,
		clientCount: 4, window: 400, topicCount: 1_000_000, goals: matchMochi, comparedTo: "topics-100k", maxCPURatio: 2},
	{name: "subscriptions-10k", description: "QoS 0, 20 pairs, window 400, through 10,000 filters, half with wildcards",
		required: fullMQTT, clientCount: 20, window: 400,
		topicCount: 10_000, filterPerTopic: true, goals: matchMochi, comparedTo: "stream-qos0"},
	{name: "subscriptions-100k", description: "QoS 0, 20 pairs, window 400, through 100,000 filters, half with wildcards",
		required: fullMQTT, clientCount: 20, window: 400,
		topicCount: 100_000, filterPerTopic: true, goals: matchMochi, comparedTo: "subscriptions-10k", maxCPURatio: 2},
	{name: "queues-100", description: "100 queues, each with a producer and a consumer, window 16", required: mqtt5,
		pattern: "queues", clientCount: 100, window: 16, qos: 1, goals: matchMochi, comparedTo: "queue"},
	{name: "queues-1000", description: "1000 queues, each with a producer and a consumer, window 16", required: mqtt5,
		pattern: "queues", clientCount: 1000, window: 16, qos: 1, goals: matchMochi, comparedTo: "queues-100", maxCPURatio: 2},
	{name: "backlog-200k", description: "4 queues filled with 200,000 messages, then drained",
		required: mqtt5 | gatewayExtensions | persistent, workload: measureBacklog,
		pattern: "queues", clientCount: 4, window: 200, qos: 1, backlog: 200_000, comparedTo: "queue"},
	{name: "backlog-2m", description: "4 queues filled with 2 million messages, then drained",
		required: mqtt5 | gatewayExtensions | persistent, workload: measureBacklog,
		pattern: "queues", clientCount: 4, window: 200, qos: 1, backlog: 2_000_000, comparedTo: "backlog-200k", maxCPURatio: 2},
	{name: "connect-storm", description: "connections, 64 at a time", required: fullMQTT, workload: measureConnectStorm,
		clientCount: 64, goals: matchMochi},
	{name: "subscribe-storm", description: "up to 100,000 subscriptions, half with wildcards: 100 clients, 10 packets at a time",
		required: fullMQTT, workload: measureSubscribeStorm,
		clientCount: 100, window: 10, topicCount: 100_000, goals: matchMochi},
	{name: "commands", description: "round trips to a responder: MQTT 5, QoS 1, 4 pairs, window 200", required: mqtt5,
		pattern: "commands", clientCount: 4, window: 200, qos: 1, goals: matchMochi},
	{name: "queries", description: "round trips to a responder: MQTT 5, QoS 1, 4 pairs, window 200", required: mqtt5,
		pattern: "queries", clientCount: 4, window: 200, qos: 1, goals: matchMochi},
	{name: "retained", description: "stream-qos1, retained, over 10,000 topics", required: fullMQTT,
		clientCount: 4, window: 200, qos: 1, retain: true, topicCount: 10_000, goals: matchMochi, comparedTo: "stream-qos1"},
	{name: "replay", description: "4 store channels read from the first message: MQTT 5, QoS 1",
		required: mqtt5 | gatewayExtensions | persistent, workload: measureReplay,
		pattern: "store", clientCount: 4, window: 1000, qos: 1, comparedTo: "store"},
}

const defaultPayloadSize = 64

func (s *scenario) title() string { return s.name + ": " + s.description }

func (s *scenario) version() packet.Version {
	if s.required.has(mqtt5) {
		return packet.V5
	}
	return packet.V311
}

// sendsRequests reports whether the messages are requests, to which their subscribers respond.
func (s *scenario) sendsRequests() bool { return s.pattern == "commands" || s.pattern == "queries" }

// isOrdered reports whether a publisher's messages must arrive in publish order. Responses
// may be reordered, and MQTT preserves order only within a topic. A publisher reuses a topic
// only after a whole window, so the window limit checks the order within each topic.
func (s *scenario) isOrdered() bool { return !s.sendsRequests() && s.topicCount == 0 }

// selectScenarios returns the scenarios whose name or group is in names.
func selectScenarios(names []string) ([]scenario, error) {
	listNames := func(s scenario) []string {
		if s.core {
			return []string{"all", "core", s.name}
		}
		return []string{"all", "wide", s.name}
	}
	return selectByName("scenario", scenarios, names, listNames)
}

// selectByName returns each item for which listNames returns one of names. It is an error if a name selects no item.
func selectByName[T any](kind string, items []T, names []string, listNames func(T) []string) ([]T, error) {
	var (
		selected []T
		known    []string
	)
	for i, name := range names {
		names[i] = strings.ToLower(strings.TrimSpace(name))
	}
	for _, item := range items {
		itemNames := listNames(item)
		known = append(known, itemNames...)
		if slices.ContainsFunc(itemNames, func(name string) bool { return slices.Contains(names, name) }) {
			selected = append(selected, item)
		}
	}
	slices.Sort(known)
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("unknown %s %q; choose from %s", kind, name, strings.Join(slices.Compact(known), ", "))
		}
	}
	return selected, nil
}
