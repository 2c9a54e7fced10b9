package main

import (
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"github.com/golang-jwt/jwt/v5"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
)

func writeFiles(t *testing.T, dir string, files map[string]string) {
	for name, text := range files {
		requireNoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
}

func signToken(t *testing.T, secret string) string {
	token, err := jwt.New(jwt.SigningMethodHS256).SignedString([]byte(secret))
	requireNoError(t, err)
	return token
}

func TestEveryListenerUsesJWTAndTLSSettings(t *testing.T) {
	dir, authority := t.TempDir(), testcert.New()
	serverCert, clientCert := authority.Issue(), authority.Issue()
	writeFiles(t, dir, map[string]string{
		"secret": "s3cret\r\n", "ca": authority.PEM(), "cert": serverCert.PEM(), "key": serverCert.KeyPEM(),
		"client-cert": clientCert.PEM(), "client-key": clientCert.KeyPEM(),
	})
	p := startProcess(t, dir, "MQTTKUBE_JWT_KEY_FILE=secret", "MQTTKUBE_JWT_ALGORITHM= hs256", "MQTTKUBE_TLS_CERT_FILE=cert",
		"MQTTKUBE_TLS_KEY_FILE=key", "MQTTKUBE_TLS_CLIENT_CA_FILE=ca")
	tlsConfig := authority.ClientConfig(clientCert)

	for scheme, dial := range map[string]func() (net.Conn, error){
		"mqtt":  func() (net.Conn, error) { return net.Dial("tcp", p.addresses["mqtt"]) },
		"mqtts": func() (net.Conn, error) { return tls.Dial("tcp", p.addresses["mqtts"], tlsConfig) },
		"wss": func() (net.Conn, error) {
			socket, _, err := websocket.Dial(t.Context(), "wss://"+p.addresses["wss"], &websocket.DialOptions{
				HTTPClient: &http.Client{Transport: &http.Transport{TLSClientConfig: tlsConfig}},
			})
			requireNoError(t, err)
			return websocket.NetConn(t.Context(), socket, websocket.MessageBinary), nil
		},
	} {
		for secret, expected := range map[string]byte{"s3cret": 0, "another": 0x86} {
			socket, err := dial()
			requireNoError(t, err)
			if _, got := connectWithToken(t, socket, "", signToken(t, secret)); got != expected {
				t.Errorf("%s with the key %q: got CONNACK %#x, expected %#x", scheme, secret, got, expected)
			}
		}
	}

	for secret, expected := range map[string]bool{"s3cret": true, "another": false} {
		gateway := startProcess(t, t.TempDir(), "--kubemq="+p.addresses["grpc"], "MQTTKUBE_KUBEMQ_TOKEN="+signToken(t, secret),
			"--kubemq-ca-file="+dir+"/ca", "--kubemq-cert-file="+dir+"/client-cert", "--kubemq-key-file="+dir+"/client-key")
		if err := gateway.connect(t, "device").publish(t.Context(), "queues/q", "message"); (err == nil) != expected {
			t.Errorf("through the gRPC port with the key %q: %v", secret, err)
		}
	}
}

func TestSIGHUPReloadsPolicyUnlessInvalid(t *testing.T) {
	dir := t.TempDir()
	policyAllowingRead := func(channel string) map[string]string {
		return map[string]string{"policy": `[{"ClientID": ".*", "Channel": ".*", "Events": true, "Write": true},
			{"ClientID": ".*", "Channel": "` + channel + `", "Events": true, "Read": true}]`}
	}
	writeFiles(t, dir, policyAllowingRead("a"))
	p := startProcess(t, dir, "--policy-file=policy", "--log-format=JSON")
	c := p.connect(t, "device")
	c.subscribe(t, "#")
	assertOnlyReceives := func(expected string) {
		t.Helper()
		for _, topic := range []string{"a", "b"} {
			requireNoError(t, c.publish(t.Context(), topic, ""))
		}
		if got := (<-c.messages).Topic; got != expected {
			t.Fatalf("got %s, expected only %s", got, expected)
		}
	}
	assertOnlyReceives("a")

	writeFiles(t, dir, policyAllowingRead("b"))
	requireNoError(t, p.Process.Signal(syscall.SIGHUP))
	p.waitForLog(t, `"msg":"reload.done"`)
	assertOnlyReceives("b")

	writeFiles(t, dir, policyAllowingRead("("))
	requireNoError(t, p.Process.Signal(syscall.SIGHUP))
	assertContains(t, p.waitForLog(t, "reload.error"), "rule 2")
	assertOnlyReceives("b")
}
