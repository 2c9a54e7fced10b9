// Package mqttkube connects MQTT clients to a message bus that has KubeMQ's five patterns:
// Events, Events-Store, Queues, Commands and Queries. A success acknowledgement always
// means that the bus has the message.
//
// A [Gateway] sits between hosts, which speak MQTT to clients, and a [Backend], which
// stores and routes messages. It holds the MQTT sessions and applies all protocol rules.
//
//   - To serve MQTT clients, pass a Gateway to package server, or to a shim.
//   - To publish, subscribe and send requests from Go, use [NewClient] or [Dial].
//   - To connect a broker that keeps its own sessions, or another transport, call [Bridge].
//   - To connect a broker that leaves sessions to the gateway, implement [Outbox] and call a [Session].
//   - To use another bus, implement [Backend]; see package backend.
//
// The package depends only on the standard library.
package mqttkube
