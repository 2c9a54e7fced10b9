package sidecar_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
)

// mosquitto is a broker in a separate process, which keeps sessions across a restart.
type mosquitto struct {
	t          testing.TB
	address    string
	configPath string
	process    *exec.Cmd
}

// startMosquitto appends settings to the configuration of the listener.
func startMosquitto(t testing.TB, settings string) *mosquitto {
	if _, err := exec.LookPath("mosquitto"); err != nil {
		t.Skip("this test needs the mosquitto broker on the PATH: apt-get install mosquitto")
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	requireNoError(t, listener.Close())
	currentUser, err := user.Current()
	requireNoError(t, err)
	directory := t.TempDir()
	m := &mosquitto{t: t, address: listener.Addr().String(), configPath: filepath.Join(directory, "mosquitto.conf")}
	requireNoError(t, os.WriteFile(m.configPath, fmt.Appendf(nil, `user %s
persistence true
persistence_location %s/
max_queued_messages 0
set_tcp_nodelay true
allow_anonymous true
listener %d 127.0.0.1
%s
`, currentUser.Username, directory, listener.Addr().(*net.TCPAddr).Port, settings), 0o600))
	m.start()
	t.Cleanup(m.stop)
	return m
}

func (m *mosquitto) start() {
	m.process = exec.Command("mosquitto", "-c", m.configPath)
	requireNoError(m.t, m.process.Start())
	testkit.WaitUntil(m.t, "mosquitto listened", func() bool {
		conn, err := net.Dial("tcp", m.address)
		return err == nil && conn.Close() == nil
	})
}

func (m *mosquitto) stop() {
	_ = m.process.Process.Signal(syscall.SIGTERM)
	_ = m.process.Wait()
}

// brokerClient is an ordinary MQTT client of the broker.
type brokerClient struct {
	*paho.Client
	t        testing.TB
	received chan *paho.Publish
}

func (m *mosquitto) connect(filters ...string) brokerClient {
	conn, err := net.Dial("tcp", m.address)
	requireNoError(m.t, err)
	c := brokerClient{t: m.t, received: make(chan *paho.Publish, 1<<14)}
	c.Client = paho.NewClient(paho.ClientConfig{
		Conn: packets.NewThreadSafeConn(conn), PacketTimeout: testkit.Timeout,
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){func(r paho.PublishReceived) (bool, error) {
			c.received <- r.Packet
			return true, nil
		}},
	})
	_, err = c.Connect(m.t.Context(), &paho.Connect{CleanStart: true})
	requireNoError(m.t, err)
	m.t.Cleanup(func() { _ = c.Disconnect(new(paho.Disconnect)) })
	for _, filter := range filters {
		_, err := c.Subscribe(m.t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{
			{Topic: filter, QoS: 1, RetainAsPublished: true},
		}})
		requireNoError(m.t, err)
	}
	return c
}

func (c brokerClient) publish(name, payload string) {
	c.send(&paho.Publish{Topic: name, Payload: []byte(payload)})
}

func (c brokerClient) send(p *paho.Publish) {
	c.t.Helper()
	p.QoS = 1
	_, err := c.Publish(context.Background(), p)
	requireNoError(c.t, err)
}

func (c brokerClient) expectPublish(name, payload string) *paho.Publish {
	c.t.Helper()
	got := testkit.Receive(c.t, c.received)
	if got.Topic != name || string(got.Payload) != payload {
		c.t.Fatalf("the broker delivered %q on %s, expected %q on %s", got.Payload, got.Topic, payload, name)
	}
	return got
}
