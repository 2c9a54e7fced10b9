package main

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
)

func httpGet(t *testing.T, p *process, path string) string {
	t.Helper()
	response, err := http.Get("http://" + p.addresses["http"] + path)
	requireNoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	return response.Status + "\n" + string(body)
}

func TestServesOnLoopbackAndDrainsAtSIGTERM(t *testing.T) {
	dir := t.TempDir()
	p := startProcess(t, dir)
	for _, scheme := range []string{"mqtt", "ws", "grpc", "http"} {
		assertContains(t, p.addresses[scheme], "127.0.0.1:")
	}
	c := p.connect(t, "device")
	requireNoError(t, c.publish(t.Context(), "store/a", "1"))
	assertContains(t, httpGet(t, p, "/metrics"), `kubemq_mqtt_operations_total{operation="publish_store",status="success"} 1`)

	secondOutput, _ := runToExit(t, dir)
	assertContains(t, secondOutput, "--data-dir", "in use by another process")

	requireNoError(t, p.Process.Signal(syscall.SIGTERM))
	if code := <-c.disconnectCodes; code != 0x8B {
		t.Errorf("got DISCONNECT %#x, expected 0x8B", code)
	}
	requireNoError(t, p.Wait())
}

func TestStartsWhileKubeMQIsDown(t *testing.T) {
	p := startProcess(t, t.TempDir(), "--kubemq="+findUnusedAddress(t))
	assertContains(t, httpGet(t, p, "/readyz"), "503")
	ack, _ := p.connect(t, "device").Publish(t.Context(), &paho.Publish{Topic: "events/a", QoS: 1})
	if ack == nil || ack.ReasonCode != 0x80 || strings.Contains(ack.Properties.ReasonString, "127.0.0.1") {
		t.Errorf("got PUBACK %+v, expected 0x80 without the address of KubeMQ", ack)
	}
}

// publishUntilKilled keeps numbered publishes in flight to a store channel and a queue, and kills p after
// killAfterCount acknowledgements for each. It returns the number of acknowledgements that each received.
func publishUntilKilled(t *testing.T, p *process, killAfterCount int) (acknowledged int) {
	socket, err := net.Dial("tcp", p.addresses["mqtt"])
	requireNoError(t, err)
	defer socket.Close()
	_, err = (&packets.Connect{ProtocolName: "MQTT", ProtocolVersion: 5, CleanStart: true, Properties: &packets.Properties{}}).WriteTo(socket)
	requireNoError(t, err)
	reader := bufio.NewReader(socket)
	for sent, acks := 0, -1; ; acks++ { // the first packet is CONNACK
		for ; sent-acks < 400; sent++ {
			_, _ = (&packets.Publish{ // after the kill, the read below reports the error
				Topic: [...]string{"store/s", "queues/q"}[sent%2], QoS: 1, PacketID: uint16(sent%60000 + 1),
				Payload: []byte(strconv.Itoa(sent / 2)), Properties: &packets.Properties{},
			}).WriteTo(socket)
		}
		packet, err := packets.ReadPacket(reader)
		if err != nil {
			return acks / 2
		}
		if ack, ok := packet.Content.(*packets.Puback); ok && ack.ReasonCode != 0 {
			t.Fatalf("PUBACK %#x", ack.ReasonCode)
		}
		if acks == 2*killAfterCount {
			requireNoError(t, p.Process.Kill())
		}
	}
}

func TestKillUnderLoadLosesNothingAcknowledged(t *testing.T) {
	dir := t.TempDir()
	p := startProcess(t, dir)
	acknowledged := publishUntilKilled(t, p, 3000)
	_ = p.Wait()
	if acknowledged < 3000 {
		t.Fatalf("the connection ended after %d acknowledgements", acknowledged)
	}

	p = startProcess(t, dir)
	for _, filter := range []string{"store/s", "$share/g/queues/q"} {
		c := p.connect(t, filter)
		if filter == "store/s" {
			c.subscribe(t, filter, paho.UserProperty{Key: "kubemq-start", Value: "first"})
		} else {
			c.subscribe(t, filter)
		}
		for expected := range acknowledged {
			if got := string((<-c.messages).Payload); got != strconv.Itoa(expected) {
				t.Fatalf("%s: got message %s, expected %d", filter, got, expected)
			}
		}
	}
}

func TestMosquittoClients(t *testing.T) {
	if _, err := exec.LookPath("mosquitto_sub"); err != nil {
		t.Skip("mosquitto-clients is not installed")
	}
	host, port, _ := net.SplitHostPort(startProcess(t, t.TempDir()).addresses["mqtt"])
	runProgram := func(program string, args ...string) string {
		output, err := exec.CommandContext(t.Context(), program, append(args, "-h", host, "-p", port, "-q", "1")...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v: %s", program, err, output)
		}
		return string(output)
	}
	for topic, filter := range map[string][]string{
		"events/Living Room": {"-V", "311", "-t", "events/#"},
		"store/audit":        {"-V", "311", "-t", "store/audit"},
		"queues/jobs":        {"-V", "5", "-t", "$share/g/queues/jobs"},
	} {
		sessionArgs := append(filter, "-c", "-i", topic)
		runProgram("mosquitto_sub", append(sessionArgs, "-E")...)
		runProgram("mosquitto_pub", "-t", topic, "-m", "hello")
		assertContains(t, runProgram("mosquitto_sub", append(sessionArgs, "-v", "-C", "1")...), topic+" hello\n")
	}
}

func TestDemo(t *testing.T) {
	for name, address := range map[string]string{
		"embedded": "", "gateway": startProcess(t, t.TempDir()).addresses["grpc"], "external": os.Getenv("MQTTKUBE_TEST_KUBEMQ"),
	} {
		if output, ok := runToExit(t, t.TempDir(), "demo", "--kubemq="+address); !ok || strings.Count(output, " -> ") != 10 {
			t.Errorf("%s:\n%s", name, output)
		}
	}
}

func TestDemoFailsWithoutItsServer(t *testing.T) {
	if output, ok := runToExit(t, t.TempDir(), "demo", "--kubemq="+findUnusedAddress(t)); ok {
		t.Errorf("the exit status is 0 after:\n%s", output)
	}
}

// findUnusedAddress returns a loopback host:port that has no listener.
func findUnusedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	requireNoError(t, listener.Close())
	return listener.Addr().String()
}
