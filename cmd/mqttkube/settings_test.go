package main

import (
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

func TestInvalidSettingsFailStartupWithReason(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer listener.Close()
	usedPort := strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	_, freePort, _ := net.SplitHostPort(findUnusedAddress(t))

	for name, c := range map[string]struct{ args, expected []string }{
		"choice":         {[]string{"CONNECTORSMQTT_DEFAULT_PATTERN=queues"}, []string{"CONNECTORSMQTT_DEFAULT_PATTERN", "events, store, none"}},
		"range":          {[]string{"--sub-buff-size=10001"}, []string{"--sub-buff-size", "from 1 to 10000"}},
		"unit":           {[]string{"CONNECTORSMQTT_RPC_TIMEOUT_SECONDS=30s"}, []string{"CONNECTORSMQTT_RPC_TIMEOUT_SECONDS", "an integer"}},
		"boolean":        {[]string{"MQTTKUBE_EXACT_TOPICS=maybe"}, []string{"MQTTKUBE_EXACT_TOPICS", "true or false"}},
		"port":           {[]string{"--ws-port=70000"}, []string{"--ws-port", "65535"}},
		"port in use":    {[]string{"--http-port=" + usedPort}, []string{"in use", "--http-port"}},
		"same ports":     {[]string{"--port=" + freePort, "--ws-port=" + freePort}, []string{"--port", "--ws-port", "its own port"}},
		"no listener":    {[]string{"--port=", "CONNECTORSMQTT_WS_PORT= "}, []string{"every MQTT listener is disabled"}},
		"public bind":    {[]string{"--bind=0.0.0.0"}, []string{"--jwt-key-file", "--allow-anonymous"}},
		"public bind v6": {[]string{"--bind=[::]"}, []string{"--allow-anonymous"}},
		"missing file":   {[]string{"--policy-file=absent.json"}, []string{"absent.json"}},
		"kubemq":         {[]string{"--kubemq=no-port"}, []string{"--kubemq", "host:port"}},
		"presence":       {[]string{"--presence-channel=a b"}, []string{"presence channel"}},
		"bind with port": {[]string{"--http-bind=127.0.0.1:9"}, []string{"--http-bind", "without a scheme or port"}},
		"home":           {[]string{"--policy-file=~/absent.json"}, []string{kong.ExpandPath("~/absent.json")}},
		"boolean false":  {[]string{"--bind", "0.0.0.0", "--allow-anonymous", "No"}, []string{"anyone on the network"}},
		"quoted file":    {[]string{"MQTTKUBE_POLICY_FILE=\"absent.json\"\r"}, []string{" absent.json"}},
	} {
		t.Run(name, func(t *testing.T) {
			output, ok := runToExit(t, t.TempDir(), c.args...)
			assertContains(t, output, c.expected...)
			if ok {
				t.Error("the exit status is 0")
			}
		})
	}
}

func TestMisspelledVariableFailsStartup(t *testing.T) {
	for name, expected := range map[string]string{
		"MQTTKUBE_POLICYFILE":        "did you mean MQTTKUBE_POLICY_FILE?",
		"MQTKUBE_POLICY_FILE":        "did you mean MQTTKUBE_POLICY_FILE?",
		"mqttkube_policy_file":       "did you mean MQTTKUBE_POLICY_FILE?",
		"MQTTKUBE_POLICY_FILE ":      "did you mean MQTTKUBE_POLICY_FILE?",
		"\ufeffMQTTKUBE_POLICY_FILE": "did you mean MQTTKUBE_POLICY_FILE?",
		"CONNECTORS_MQTT_PORT":       "did you mean CONNECTORSMQTT_PORT?",
		"MQTTKUBE_PORT":              "did you mean CONNECTORSMQTT_PORT?",
		"MQTTKUBE_MAX_CLIENTS":       "did you mean CONNECTORSMQTT_CAPABILITIES_MAX_CLIENTS?",
		"MQTTKUBE_ACL":               "unset it",
	} {
		output, ok := runToExit(t, t.TempDir(), "--enable=false", name+"=secret")
		assertContains(t, output, strconv.Quote(name), expected)
		if ok || strings.Contains(output, "secret") {
			t.Errorf("with %q, mqttkube exited with status 0 or printed the value: %s", name, output)
		}
	}
}

func TestUnrelatedVariablesAreIgnored(t *testing.T) {
	output, _ := runToExit(t, t.TempDir(), "--enable", "false",
		"MQTTKUBE_SERVICE_HOST=10.0.0.1", "MQTTKUBE_SERVICE_PORT=1883", "MQTTKUBE_SERVICE_PORT_MQTT=1883",
		"MQTTKUBE_PORT=tcp://10.0.0.1:1883", "MQTTKUBE_PORT_1883_TCP=tcp://10.0.0.1:1883", "MQTTKUBE_PORT_1883_TCP_PROTO=tcp",
		"MQTTKUBE_HTTP_SERVICE_HOST=10.0.0.2", "MQTTKUBE_HTTP_PORT=tcp://10.0.0.2:8080",
		"MQTTKUBE_BROKER=mqtt://127.0.0.1", "CONNECTORS_GRPC_PORT=50000", "MQTT_PORT=1883", "PORT=80")
	assertContains(t, output, "nothing to serve")
}

func TestQuotedValues(t *testing.T) {
	p := startProcess(t, t.TempDir(), "CONNECTORSMQTT_PORT=\"0\"\r", "--ws-port=''", "MQTTKUBE_LOG_LEVEL= 'Warn' ", `MQTTKUBE_POLICY_FILE=""`)
	if p.addresses["mqtt"] == "" || p.addresses["ws"] != "" {
		t.Errorf("got listeners %v, expected mqtt and no ws", p.addresses)
	}
}

func TestDisabledExitsWithAMessage(t *testing.T) {
	output, ok := runToExit(t, t.TempDir(), "CONNECTORSMQTT_ENABLE= FALSE\r")
	assertContains(t, output, "CONNECTORSMQTT_ENABLE is false")
	if !ok {
		t.Error("the exit status is not 0")
	}
}

func TestExplain(t *testing.T) {
	output, _ := runToExit(t, t.TempDir(), "explain", "events/Living Room, north", "s1/#", "$share/g/queues/a:b", "store/+", "$reply/me/x")
	assertContains(t, output,
		"publish:   pattern events, channel Living_x20_Room,_x20_north\n", "subscribe: pattern events, channel s1.> and s1\n",
		`subscribe: pattern queues, channel a_x3A_b, group "g"`, "subscribe: refused with 0xA2: wildcards work only on events",
		"never reaches the bus")

	output, _ = runToExit(t, t.TempDir(), "explain", "a.b", "CONNECTORSMQTT_DEFAULT_PATTERN= Store ", "MQTTKUBE_EXACT_TOPICS=Yes")
	assertContains(t, output, "pattern store, channel a_x2E_b")
}

func TestVersion(t *testing.T) {
	output, _ := runToExit(t, t.TempDir(), "--version")
	assertContains(t, output, "mqttkube (devel)")
}

func TestEverySettingIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	requireNoError(t, err)
	help, _ := runToExit(t, t.TempDir(), "--help")
	_, flagHelp, _ := strings.Cut(help, "\nListeners")
	settings := regexp.MustCompile(`(?s)\n +(--[a-z-]+)[^$]*?\(\$([A-Z_]+)\)`).FindAllStringSubmatch(flagHelp, -1)
	if len(settings) < 50 {
		t.Fatalf("only %d settings are in:\n%s", len(settings), help)
	}
	for _, match := range settings {
		flag, variable := match[1], match[2]
		if !regexp.MustCompile("`" + flag + "` \\| `" + variable + "`").Match(page) {
			t.Errorf("docs/configuration.md has no row for %s and %s", flag, variable)
		}
	}
}
