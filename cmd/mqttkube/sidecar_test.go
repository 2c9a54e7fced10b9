package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
)

func TestSidecarRefusesInvalidSettingsAndCreatesNoFiles(t *testing.T) {
	for expected, args := range map[string][]string{
		"--broker":                        nil,
		"mqtt:// or mqtts://":             {"--broker", "http://127.0.0.1"},
		"--broker-ca-file":                {"--broker", "mqtts://127.0.0.1", "--broker-ca-file", "missing.pem"},
		`import "a,b/#/c"`:                {"--broker", "127.0.0.1", "--import", "a,b/#/c"},
		"also matches the exported queue": {"MQTTKUBE_BROKER=127.0.0.1", "--export", "queues/out"},
		"--allow-anonymous":               {"--broker", "127.0.0.1", "--bind", "0.0.0.0"},
	} {
		dir := t.TempDir()
		output, ok := runToExit(t, dir, append([]string{"sidecar"}, args...)...)
		assertContains(t, output, expected)
		if entries, _ := os.ReadDir(dir); ok || len(entries) > 0 {
			t.Errorf("%v: success is %v, and the directory contains %v", args, ok, entries)
		}
	}
}

func TestSidecarTrimsOnlyLineEndingFromPassword(t *testing.T) {
	broker, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer broker.Close()
	startProcess(t, t.TempDir(), "sidecar", "--broker", broker.Addr().String(),
		"MQTTKUBE_BROKER_USERNAME=u", "MQTTKUBE_BROKER_PASSWORD='a b' \r")
	socket, err := broker.Accept()
	requireNoError(t, err)
	defer socket.Close()
	packet, err := packets.ReadPacket(socket)
	requireNoError(t, err)
	if password := string(packet.Content.(*packets.Connect).Password); password != "'a b' " {
		t.Errorf("the password is %q", password)
	}
}

func TestSidecarKillLosesNoQueueMessage(t *testing.T) {
	broker := startMosquitto(t)
	gateway := startProcess(t, t.TempDir())
	startSidecar := func() *process {
		p := startProcess(t, t.TempDir(), "sidecar", "--broker", "mqtt://"+broker.addresses["mqtt"], "--kubemq", gateway.addresses["grpc"],
			"--import", "queues/in", "--export", "queues/out")
		p.waitForLog(t, "sidecar.connected")
		return p
	}
	sidecar, device, consumer := startSidecar(), broker.connect(t, "device"), gateway.connect(t, "consumer")
	const messageCount = 300
	for i := range messageCount {
		if i == messageCount/3 {
			requireNoError(t, sidecar.Process.Kill())
		}
		requireNoError(t, device.publish(t.Context(), "queues/in", strconv.Itoa(i)))
	}
	requireNoError(t, consumer.publish(t.Context(), "queues/out", "back"))
	device.subscribe(t, "queues/out")
	sidecar = startSidecar()

	consumer.subscribe(t, "$share/g/queues/in")
	for seen := map[string]bool{}; len(seen) < messageCount; {
		seen[string((<-consumer.messages).Payload)] = true
	}
	assertContains(t, string((<-device.messages).Payload), "back")
	requireNoError(t, sidecar.Process.Signal(syscall.SIGTERM))
	requireNoError(t, sidecar.Wait())
}

func startMosquitto(t *testing.T) *process {
	if _, err := exec.LookPath("mosquitto"); err != nil {
		t.Skip("this test needs the mosquitto broker on the PATH: apt-get install mosquitto")
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	requireNoError(t, listener.Close())
	config := filepath.Join(t.TempDir(), "mosquitto.conf")
	content := fmt.Appendf(nil, "allow_anonymous true\nlistener %d 127.0.0.1\n", listener.Addr().(*net.TCPAddr).Port)
	requireNoError(t, os.WriteFile(config, content, 0o600))
	p := &process{
		Cmd:       exec.CommandContext(t.Context(), "mosquitto", "-c", config),
		addresses: map[string]string{"mqtt": listener.Addr().String()},
	}
	requireNoError(t, p.Start())
	t.Cleanup(func() { _ = p.Wait() })
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		conn, err := net.Dial("tcp", p.addresses["mqtt"])
		if err == nil || time.Now().After(deadline) {
			requireNoError(t, err)
			requireNoError(t, conn.Close())
			return p
		}
	}
}
