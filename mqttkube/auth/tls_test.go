package auth_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/eclipse/paho.mqtt.golang/packets"
	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
)

// expectTLSAccepted checks that all TLS listeners accept a client with config or, if accepted is false, that none does.
func (f *fixture) expectTLSAccepted(description string, config *tls.Config, accepted bool) {
	f.t.Helper()
	conn := must(grpc.NewClient(f.grpc, grpc.WithTransportCredentials(credentials.NewTLS(config))))
	defer conn.Close()
	_, err := pb.NewKubemqClient(conn).SendEvent(f.t.Context(), &pb.Event{ClientID: "a", Channel: "b", Body: []byte("x")})
	for listener, err := range map[string]error{
		"grpc": err, "tls": publishToSelf(f.t, "tls://"+f.tls, "", config), "wss": publishToSelf(f.t, "wss://"+f.wss, "", config),
	} {
		if (err == nil) != accepted {
			f.t.Errorf("%s, on %s: %v", description, listener, err)
		}
	}
}

func TestTLSCertificateReload(t *testing.T) {
	authority, next := testcert.New(), testcert.New()
	files := createServerFiles(t, authority)
	f := newFixture(t, files)
	f.expectTLSAccepted("a client that trusts the authority", authority.ClientConfig(nil), true)
	f.expectTLSAccepted("a client with other roots", next.ClientConfig(nil), false)
	old := authority.ClientConfig(nil)
	old.MinVersion, old.MaxVersion = tls.VersionTLS10, tls.VersionTLS11
	f.expectTLSAccepted("TLS 1.1", old, false)
	old.MaxVersion = tls.VersionTLS12
	f.expectTLSAccepted("TLS 1.2", old, true)

	renewed := next.Issue()
	writeFile(t, files.TLSCert, renewed.PEM())
	writeFile(t, files.TLSKey, encodePrivateKey(renewed.PrivateKey))
	if err := f.guard.Reload(); err != nil {
		t.Fatal(err)
	}
	f.expectTLSAccepted("the new certificate", next.ClientConfig(nil), true)
}

func TestMutualTLSClientCAReload(t *testing.T) {
	authority, next := testcert.New(), testcert.New()
	files := createServerFiles(t, authority)
	files.TLSClientCA = createFile(t, authority.PEM())
	f := newFixture(t, files)
	knownClient, unknownClient := authority.ClientConfig(authority.Issue()), authority.ClientConfig(next.Issue())
	knownClient.ClientSessionCache = tls.NewLRUClientSessionCache(4)
	f.expectTLSAccepted("a known client", knownClient, true)
	f.expectTLSAccepted("a resumed session", knownClient, true)
	f.expectTLSAccepted("a certificate from another authority", unknownClient, false)
	f.expectTLSAccepted("no certificate", authority.ClientConfig(nil), false)
	for _, url := range []string{"tcp://" + f.tcp, "ws://" + f.ws} {
		if err := publishToSelf(t, url, "", nil); !errors.Is(err, packets.ErrorRefusedBadUsernameOrPassword) {
			t.Errorf("%s: %v", url, err)
		}
	}

	writeFile(t, files.TLSClientCA, next.PEM())
	if err := f.guard.Reload(); err != nil {
		t.Fatal(err)
	}
	f.expectTLSAccepted("a ticket from the old authority", knownClient, false)
	f.expectTLSAccepted("the new authority", unknownClient, true)
}

func TestOnlyGRPCNegotiatesH2(t *testing.T) {
	authority := testcert.New()
	guard := loadGuard(t, createServerFiles(t, authority))
	for _, c := range []struct {
		offered  []string
		expected string
	}{{[]string{"grpc-exp", "h2"}, "h2"}, {[]string{"h2", "http/1.1"}, ""}, {[]string{"mqtt"}, ""}} {
		clientConn, serverConn := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, tls.Server(serverConn, guard.TLS())) }()
		config := authority.ClientConfig(nil)
		config.NextProtos = c.offered
		conn := tls.Client(clientConn, config)
		if err := conn.Handshake(); err != nil || conn.ConnectionState().NegotiatedProtocol != c.expected {
			t.Errorf("%q: got %q, %v", c.offered, conn.ConnectionState().NegotiatedProtocol, err)
		}
		clientConn.Close()
	}
}
