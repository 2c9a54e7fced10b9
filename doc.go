// Package bridge is the root of the mqttkube module, and has no code. Start with
// [github.com/mqttkube/bridge/mqttkube], which connects MQTT 3.1.1 and 5.0 clients to a
// message bus with KubeMQ's five patterns. docs/architecture.md lists all packages.
package bridge
