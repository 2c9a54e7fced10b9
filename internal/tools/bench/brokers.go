//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
)

// broker describes a broker to measure. To add one, add an entry to listBrokers.
type broker struct {
	name     string
	kind     brokerKind
	features features
	// settings describes the configuration, for the report.
	settings string
	// tuneThreads means that several thread counts are measured, and the fastest is used.
	tuneThreads bool
	// shimGoal, if set, limits the broker to the stream scenarios, and replaces their goals.
	shimGoal *goal
	// locate finds or builds the broker, and returns its version. Its error wraps
	// exec.ErrNotFound if the broker is not installed.
	locate func(context.Context) (version string, err error)
	// start spawns the broker's processes, configured for the environment's port and features.
	start func(*brokerEnvironment) error

	version string
}

type brokerKind int

const (
	// A subject is checked against the goals, and its failed runs fail the command.
	subject brokerKind = iota
	// Goals are multiples of the rate of a peer.
	peer
	// A reference only appears in the report.
	reference
)

// baselineName is the name of the broker that --baseline adds.
const baselineName = "baseline"

const standardFeatures = fullMQTT | measurableMemory | overTLS | overWebSocket

// listBrokers returns all known brokers. If binary is empty, mqttkube is built into buildDir.
func listBrokers(binary, buildDir string) []*broker {
	return []*broker{
		newMqttkubeBroker("mqttkube", subject, binary, buildDir),
		newSidecarBroker(),
		{
			name: "relay", kind: reference, tuneThreads: true,
			settings: "no broker: a Go program that only copies and acknowledges packets",
			locate:   func(context.Context) (string, error) { return runtime.Version(), nil },
			start:    func(env *brokerEnvironment) error { return env.spawnChild("relay") },
		},
		{
			name: "flashmq", kind: peer, features: standardFeatures | mqtt5, tuneThreads: true,
			settings: "in memory, no log, TCP no-delay, 65,535 messages and 64 MiB pending for a client",
			locate:   newCommandLocator("flashmq", "--version"), start: startFlashMQ,
		},
		{
			name: "nats", kind: peer, features: standardFeatures | persistent, tuneThreads: true,
			settings: "JetStream on disk and not synced, no log, 8192 acknowledgements pending",
			locate:   newCommandLocator("nats-server", "--version"), start: startNATS,
		},
		{
			name: "mochi", kind: peer, features: standardFeatures | mqtt5, tuneThreads: true,
			settings: "in memory, no log, 64 KiB buffers except for idle clients and storms",
			locate:   newModuleLocator("github.com/mochi-mqtt/server/v2"),
			start:    func(env *brokerEnvironment) error { return env.spawnChild("mochi") },
		},
		{
			name: "mochi-hook", kind: reference, features: standardFeatures | mqtt5 | persistent | gatewayExtensions, tuneThreads: true,
			settings: "mochi as above, with the mqttkube hook on the embedded bus",
			locate:   newModuleLocator("github.com/mochi-mqtt/server/v2"),
			start:    func(env *brokerEnvironment) error { return env.spawnChild("mochi-hook") },
		},
		{
			name: "mosquitto", kind: peer, features: standardFeatures | mqtt5,
			settings: "in memory, no log, TCP no-delay, no limit on messages in flight or queued",
			locate:   newCommandLocator("mosquitto", "-h"), start: startMosquitto,
		},
	}
}

func (b *broker) supports(s *scenario) bool {
	return b.features.has(s.required) && (b.shimGoal == nil || strings.HasPrefix(s.name, "stream-"))
}

func newMqttkubeBroker(name string, kind brokerKind, binary, buildDir string) *broker {
	return &broker{
		name: name, kind: kind, features: standardFeatures | mqtt5 | persistent | gatewayExtensions | accessControl,
		settings: "defaults: metrics on; store, queues and retained messages synced to disk",
		locate: func(ctx context.Context) (string, error) {
			if binary == "" {
				binary = filepath.Join(buildDir, "mqttkube")
				build := exec.CommandContext(ctx, "go", "build", "-o", binary, "github.com/mqttkube/bridge/cmd/mqttkube")
				if output, err := build.CombinedOutput(); err != nil {
					return "", fmt.Errorf("go build failed (%s); run this in the repository, or pass --binary\n%s", err.Error(), output)
				}
			}
			output, err := exec.CommandContext(ctx, binary, "--version").Output()
			return strings.TrimSpace(strings.TrimPrefix(string(output), "mqttkube")), err
		},
		start: func(env *brokerEnvironment) error {
			port := strconv.Itoa(env.Port)
			tcpPort, tlsPort, webSocketPort := port, "", "0"
			args := []string{"--data-dir", env.path("data"), "--grpc-port=0", "--http-port=0"}
			switch {
			case env.Required.has(overWebSocket):
				tcpPort, webSocketPort = "0", port
			case env.Required.has(overTLS):
				tcpPort, tlsPort = "0", port
				args = append(args, "--tls-cert-file", env.path(certFile), "--tls-key-file", env.path(keyFile))
			case env.Required.has(accessControl):
				args = append(args, "--jwt-key-file", env.path(secretFile), "--jwt-algorithm", "HS256", "--policy-file", env.path(policyFile))
			}
			return env.spawn(binary, append(args, "--port="+tcpPort, "--tls-port="+tlsPort, "--ws-port="+webSocketPort)...)
		},
	}
}

// newExternalBroker describes a broker that is already running. Every scenario uses the transport of address.
func newExternalBroker(address string, isGateway bool, username, password string) (*broker, error) {
	if !strings.Contains(address, "://") {
		address = "mqtt://" + address
	}
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil {
		return nil, fmt.Errorf("--address: %w", err)
	}
	transport, ok := map[string]features{"mqtt": 0, "mqtts": overTLS, "ws": overWebSocket, "wss": overWebSocket}[u.Scheme]
	if !ok || u.Port() == "" {
		return nil, fmt.Errorf("--address %s must be HOST:PORT, optionally prefixed with mqtt://, mqtts://, ws:// or wss://", u.Redacted())
	}
	supported := fullMQTT | mqtt5 | persistent | transport
	if isGateway {
		supported |= gatewayExtensions
	}
	return &broker{
		name: u.Host, features: supported, settings: "running at " + u.Redacted(),
		locate: func(context.Context) (string, error) { return "", nil },
		start: func(env *brokerEnvironment) error {
			env.target = target{address: u, username: username, password: []byte(password), features: supported}
			return nil
		},
	}, nil
}

var versionNumber = regexp.MustCompile(`\d+\.\d+\.\d+`)

// newCommandLocator returns a broker.locate function that reads the version from the output of program.
func newCommandLocator(program, flag string) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		output, err := exec.CommandContext(ctx, program, flag).Output()
		if version := versionNumber.Find(output); version != nil {
			return string(version), nil // mosquitto -h prints its version and exits with an error
		}
		return "", err
	}
}

// newModuleLocator returns a broker.locate function for a module that is linked into this program.
func newModuleLocator(module string) func(context.Context) (string, error) {
	return func(context.Context) (string, error) {
		if info, ok := debug.ReadBuildInfo(); ok {
			for _, dep := range info.Deps {
				if dep.Path == module {
					return strings.TrimPrefix(dep.Version, "v"), nil
				}
			}
		}
		return "", nil
	}
}

func startFlashMQ(env *brokerEnvironment) error {
	transport := "protocol mqtt"
	switch {
	case env.Required.has(overWebSocket):
		transport = "protocol websockets"
	case env.Required.has(overTLS):
		transport += fmt.Sprintf("\nfullchain %s\nprivkey %s", env.path(certFile), env.path(keyFile))
	}
	return env.spawnWithConfig("flashmq", fmt.Sprintf(`log_level none
allow_anonymous true
thread_count %d
max_qos_msg_pending_per_client 65535
max_qos_bytes_pending_per_client 67108864
client_max_write_buffer_size 67108864
listen {
inet_protocol ip4
inet4_bind_address %s
port %d
tcp_nodelay true
%s
}
`, cmp.Or(env.Threads, runtime.NumCPU()), loopback, env.Port, transport))
}

func startNATS(env *brokerEnvironment) error {
	listen, extraConfig := env.hostPort(), ""
	switch {
	case env.Required.has(overWebSocket):
		env.target.address.Path = "/mqtt"
		listen, extraConfig = loopback+":-1", fmt.Sprintf("}\nwebsocket {\nlisten: %q\nno_tls: true", listen)
	case env.Required.has(overTLS):
		extraConfig = fmt.Sprintf("tls { cert_file: %q, key_file: %q }", env.path(certFile), env.path(keyFile))
	}
	return env.spawnWithConfig("nats-server", fmt.Sprintf(`server_name: bench
listen: "%s:-1"
jetstream { store_dir: %q }
mqtt {
listen: %q
max_ack_pending: 8192
%s
}
`, loopback, env.path("data"), listen, extraConfig))
}

func startMosquitto(env *brokerEnvironment) error {
	var transport string
	switch {
	case env.Required.has(overWebSocket):
		// Version 2.0.11 does not start with a WebSocket listener alone.
		transport = "protocol websockets\nsocket_domain ipv4\nlistener 0 " + env.path("socket")
	case env.Required.has(overTLS):
		transport = fmt.Sprintf("certfile %s\nkeyfile %s", env.path(certFile), env.path(keyFile))
	}
	// Without "user root", a Mosquitto that starts as root switches to a user that cannot read env.Dir.
	return env.spawnWithConfig("mosquitto", fmt.Sprintf(`user root
log_dest stderr
log_type error
allow_anonymous true
set_tcp_nodelay true
max_inflight_messages 0
max_queued_messages 0
listener %d %s
%s
`, env.Port, loopback, transport))
}
