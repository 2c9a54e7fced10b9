// Package shimtest is the conformance kit for hosts: it checks over TCP that a host,
// such as a broker with a shim, gives MQTT clients all the guarantees of a gateway.
//
// Each case gets its own bus, gateway and host. The MQTT clients use Eclipse Paho's
// clients and codecs, and calls of the back end act as native (KubeMQ SDK) clients.
// Every channel gets a random prefix, so the bus may be shared and need not be empty.
//
// [Run] runs each case as a subtest. [Check] returns the failures as an error, so
// that a test can expect them.
//
// Those two are for a host that uses [mqttkube.Connector]. [RunBridge] and [CheckBridge]
// are for a broker that keeps its own sessions and uses [mqttkube.Bridge].
package shimtest

import (
	"context"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/testutil/suite"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
)

// Harness configures the kit for the host under test and the bus behind it. Run
// calls its functions from several goroutines.
type Harness struct {
	// Host starts serving gateway on listener, and returns without waiting. The host
	// accepts every MQTT 3.1.1 and 5.0 client, supports QoS 2 and topic aliases, and
	// announces a Maximum Packet Size of 1 to 16 MiB. The kit shuts the gateway down and
	// then calls stop, which closes the listener and waits for the host's goroutines.
	Host func(gateway mqttkube.Connector, listener net.Listener) (stop func(context.Context) error, err error)
	// Bus sets up a bus for one case, like backendtest.Harness.New. Nil means the embedded
	// bus in memory. If the result has no Join, all gateways of a case share its Backend.
	Bus func(t testing.TB) backendtest.Bus
	// Features declares the optional capabilities of the host.
	Features Features
	// Patience is the timeout of each wait for an expected event. Zero means 30 seconds.
	Patience time.Duration
}

// Features declares the optional capabilities of a host, which a broker's hooks may not
// allow. A case that needs a missing one is skipped. The zero value declares none.
type Features struct {
	// DisconnectCodes means that an MQTT 5 client gets a DISCONNECT with a reason code before
	// its connection is closed for a malformed or oversized packet, or a keep-alive timeout.
	DisconnectCodes bool
	// InvalidUTF8 means that an MQTT 5 topic or filter that is not UTF-8 is refused
	// with a reason code, and does not close the connection.
	InvalidUTF8 bool
	// EmptyWill means that a will may have an empty payload.
	EmptyWill bool
	// ShortDisconnect means that a DISCONNECT with a reason code and no property
	// length is decoded, so that the code 0x04 publishes the will.
	ShortDisconnect bool
	// SilentSockets means that stopping the host closes connections that never sent CONNECT.
	SilentSockets bool
}

const concurrentCases = 16

type testCase = suite.Case[*caseRun]

// allCases starts with the cases that wait for a timer, so that the others run meanwhile.
var allCases = slices.Concat(
	timerCases, loadCases, faultInjectionCases, topicCases, refusalCases, propertyCases, requestCases, ackCases, sessionCases,
	willCases, protocolCases, queueCases, storeCases, retainCases, serveCases, gatewayCases, interceptorCases,
)

// makeVersionCases returns one case for MQTT 5 and one for MQTT 3.1.1.
func makeVersionCases(name string, run func(*caseRun, version)) []testCase {
	return []testCase{
		{Name: name + "/v5", Run: func(t *caseRun) { run(t, v5) }},
		{Name: name + "/v311", Run: func(t *caseRun) { run(t, v311) }},
	}
}

// Run runs every case as a subtest, 16 at a time, and returns when all have ended.
func Run(t *testing.T, h Harness) {
	t.Helper()
	h.newSuite(allCases, h.serveConnector).Run(t, concurrentCases)
}

// Check runs the cases whose names start with prefix, such as "queues/", one at a
// time, and returns their failures, each prefixed with the name of its case. It
// passes t to Harness.Bus, and does not fail it.
func Check(t testing.TB, h Harness, prefix string) error {
	return h.newSuite(allCases, h.serveConnector).Check(t, prefix)
}

func (h Harness) serveConnector(gateway *mqttkube.Gateway, listener net.Listener) (func(context.Context) error, error) {
	return h.Host(gateway, listener)
}

func (h Harness) newSuite(cases []testCase, serveGateway serveFunc) suite.Suite[*caseRun] {
	setup := func(tb testing.TB, base *suite.T) *caseRun { return h.newCaseRun(tb, base, serveGateway) }
	return suite.Suite[*caseRun]{Cases: cases, Setup: setup, Timeout: h.Patience}
}
