// Package auth authenticates clients with JSON Web Tokens or TLS certificates, and
// authorizes them with a policy in KubeMQ's format. Its files can be reloaded.
//
// Assign the Authenticate and Authorize methods of a [Guard] to the fields of the
// same names in mqttkube.Options and grpcapi.Options.
package auth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// Files is the configuration of a Guard. Every field is optional, and the zero
// value allows all clients to use all channels.
type Files struct {
	// JWTKey is the path of the key that verifies tokens: an RSA or ECDSA public
	// key or certificate in PEM, or else a shared secret.
	JWTKey string
	// JWTAlgorithm is the only algorithm that tokens may use: HS, RS or ES with
	// 256, 384 or 512. Empty means HS256 for a secret, RS256 for an RSA key, and
	// the algorithm of its curve for an ECDSA key.
	JWTAlgorithm string
	// Policy is the path of a list of rules in KubeMQ's JSON format, optionally base64-encoded.
	Policy string
	// TLSCert and TLSKey are the paths of the server's certificate chain and
	// private key, in PEM.
	TLSCert, TLSKey string
	// TLSClientCA is the path of PEM certificates, one of which must have issued
	// each TLS client's certificate.
	TLSClientCA string
}

// Guard authenticates and authorizes clients with the files that it last loaded.
// Its methods may be called concurrently.
type Guard struct {
	files    Files
	reloadMu sync.Mutex
	current  atomic.Pointer[configuration]
}

// configuration is the parsed content of all files. A field is nil if its file is not set.
type configuration struct {
	verifier *tokenVerifier
	policy   *policy
	tls      *tlsConfigs
}

var errNoCertificate = reason.New(reason.BadCredentials, "connect over TLS with a client certificate")

// Load reads the files. Its error gives the path and the cause for each invalid file.
func Load(files Files) (*Guard, error) {
	g := &Guard{files: files}
	if err := g.Reload(); err != nil {
		return nil, err
	}
	return g, nil
}

// Reload reads the files again and applies them atomically. If any is invalid, nothing
// changes. Call Gateway.Reauthorize afterwards to apply the policy to connected clients.
func (g *Guard) Reload() error {
	g.reloadMu.Lock()
	defer g.reloadMu.Unlock()
	verifier, verifierErr := loadVerifier(g.files.JWTKey, g.files.JWTAlgorithm)
	policy, policyErr := parseFile("policy file", g.files.Policy, parsePolicy)
	configs, tlsErr := loadTLS(g.files)
	if err := errors.Join(verifierErr, policyErr, tlsErr); err != nil {
		return err
	}
	g.current.Store(&configuration{verifier: verifier, policy: policy, tls: configs})
	return nil
}

// Authenticate checks the token in the client's password. With a client CA and
// no JWT key, it requires a client certificate instead, so that a listener without
// TLS cannot bypass the CA. Its errors have the code reason.BadCredentials, and
// contain no part of the token. The identity's Username is empty, because nothing verifies the user name of CONNECT.
func (g *Guard) Authenticate(_ context.Context, client *shim.ClientInfo) (shim.Identity, error) {
	if verifier := g.current.Load().verifier; verifier != nil {
		return verifier.verifyToken(client.Password, client.ID)
	}
	if g.files.TLSClientCA != "" && (client.TLS == nil || len(client.TLS.VerifiedChains) == 0) {
		return shim.Identity{}, errNoCertificate
	}
	return shim.Identity{}, nil
}

// Authorize reports whether a rule of the policy allows access. Without a policy it
// returns true. A rule allows reading a wildcard filter if the filter matches some
// channel that starts with the literal prefix of the rule's Channel, so the caller
// must also authorize the channel of each message that it delivers.
func (g *Guard) Authorize(access shim.Access) bool {
	policy := g.current.Load().policy
	return policy == nil || policy.allows(access)
}

// TLS returns a server configuration for MQTT, WebSocket and gRPC listeners, or
// nil if there is no certificate. Each handshake uses the files last loaded.
func (g *Guard) TLS() *tls.Config {
	if g.files.TLSCert == "" {
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			return g.current.Load().tls.selectConfig(hello), nil
		},
	}
}

// parseFile calls parse with the content of the file at path. Its errors name description
// and path. An empty path gives the zero value.
func parseFile[T any](description, path string, parse func([]byte) (T, error)) (value T, err error) {
	if path == "" {
		return value, nil
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return value, fmt.Errorf("%s: %w", description, err)
	}
	value, err = parse(content)
	if err != nil {
		return value, fmt.Errorf("%s %s: %w", description, path, err)
	}
	return value, nil
}

// decodeText removes a byte order mark, converts UTF-16 to UTF-8 and converts line endings to LF.
func decodeText(content []byte) string {
	decoded, _, _ := transform.String(unicode.BOMOverride(transform.Nop), string(content)) // these decoders never fail
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(decoded)
}

// normalizePEM applies decodeText and removes indentation, which encoding/pem does not accept.
func normalizePEM(content []byte) (normalized []byte) {
	for line := range strings.Lines(decodeText(content)) {
		normalized = append(normalized, strings.TrimSpace(line)+"\n"...)
	}
	return normalized
}
