package main

import (
	"bufio"
	"bytes"
	"context"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/eclipse/paho.golang/paho"
)

const runMainVariable = "MQTTKUBE_TEST_AS_BINARY"

// TestMain runs main if runMainVariable is set, so that tests can start the test executable as mqttkube.
func TestMain(m *testing.M) {
	if os.Getenv(runMainVariable) != "" {
		main()
		return
	}
	m.Run()
}

// newCommand returns a command that runs mqttkube in dir, on free ports.
// An argument of the form NAME=value sets an environment variable.
func newCommand(t *testing.T, dir string, args ...string) *exec.Cmd {
	executable, err := os.Executable()
	requireNoError(t, err)
	cmd := exec.CommandContext(t.Context(), executable)
	cmd.Dir = dir
	cmd.Env = []string{
		runMainVariable + "=1", "GORACE=atexit_sleep_ms=0", "CONNECTORSMQTT_PORT=0", "CONNECTORSMQTT_TLS_PORT=0",
		"CONNECTORSMQTT_WS_PORT=0", "MQTTKUBE_GRPC_PORT=0", "MQTTKUBE_HTTP_PORT=0", "COLUMNS=400",
	}
	for _, arg := range args {
		if strings.Contains(arg, "=") && !strings.HasPrefix(arg, "-") {
			cmd.Env = append(cmd.Env, arg)
		} else {
			cmd.Args = append(cmd.Args, arg)
		}
	}
	return cmd
}

// runToExit runs mqttkube, and returns its combined output and whether its exit status is 0.
func runToExit(t *testing.T, dir string, args ...string) (output string, ok bool) {
	out, err := newCommand(t, dir, args...).CombinedOutput()
	return string(out), err == nil
}

// process is a running mqttkube or Mosquitto.
type process struct {
	*exec.Cmd
	// addresses maps each URL scheme to the host:port of its listener.
	addresses map[string]string
	log       *bufio.Scanner
}

// startProcess starts mqttkube, and returns when all of its listeners are open.
func startProcess(t *testing.T, dir string, args ...string) *process {
	t.Helper()
	p := &process{Cmd: newCommand(t, dir, args...), addresses: map[string]string{}}
	out, err := p.StdoutPipe()
	requireNoError(t, err)
	log, err := p.StderrPipe()
	requireNoError(t, err)
	p.log = bufio.NewScanner(log)
	requireNoError(t, p.Start())
	t.Cleanup(func() { _ = p.Wait() })
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if url, ok := strings.CutPrefix(lines.Text(), "listening on "); ok {
			scheme, address, _ := strings.Cut(url, "://")
			p.addresses[scheme] = address
			if scheme == "http" { // the last listener
				return p
			}
		}
	}
	t.Fatalf("the binary did not start: %s", p.waitForLog(t, ""))
	return nil
}

// waitForLog returns the next log line that contains text.
func (p *process) waitForLog(t *testing.T, text string) string {
	t.Helper()
	for p.log.Scan() {
		if bytes.Contains(p.log.Bytes(), []byte(text)) {
			return p.log.Text()
		}
	}
	t.Fatalf("the log ended without %q", text)
	return ""
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertContains(t *testing.T, output string, substrings ...string) {
	t.Helper()
	for _, expected := range substrings {
		if !strings.Contains(output, expected) {
			t.Errorf("%q is missing from:\n%s", expected, output)
		}
	}
}

// client is a connected paho.golang client.
type client struct {
	*paho.Client
	messages        chan *paho.Publish
	disconnectCodes chan byte
}

func (p *process) connect(t *testing.T, id string) *client {
	t.Helper()
	socket, err := net.Dial("tcp", p.addresses["mqtt"])
	requireNoError(t, err)
	c, code := connectWithToken(t, socket, id, "")
	if code != 0 {
		t.Fatalf("CONNACK %#x", code)
	}
	return c
}

// connectWithToken sends CONNECT on socket, and returns the client and the CONNACK reason code.
func connectWithToken(t *testing.T, socket net.Conn, id, token string) (*client, byte) {
	t.Helper()
	t.Cleanup(func() { _ = socket.Close() })
	c := &client{messages: make(chan *paho.Publish, 100), disconnectCodes: make(chan byte, 1)}
	c.Client = paho.NewClient(paho.ClientConfig{
		Conn:               socket,
		OnServerDisconnect: func(d *paho.Disconnect) { c.disconnectCodes <- d.ReasonCode },
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			select {
			case c.messages <- r.Packet:
			case <-t.Context().Done():
			}
			return true, nil
		}},
	})
	ack, err := c.Connect(t.Context(), &paho.Connect{ClientID: id, CleanStart: true, Password: []byte(token), PasswordFlag: token != ""})
	if ack == nil {
		t.Fatal(err)
	}
	return c, ack.ReasonCode
}

func (c *client) subscribe(t *testing.T, filter string, properties ...paho.UserProperty) {
	t.Helper()
	_, err := c.Subscribe(t.Context(), &paho.Subscribe{
		Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 1}}, Properties: &paho.SubscribeProperties{User: properties},
	})
	requireNoError(t, err)
}

func (c *client) publish(ctx context.Context, topic, payload string) error {
	_, err := c.Publish(ctx, &paho.Publish{Topic: topic, QoS: 1, Payload: []byte(payload)})
	return err
}
