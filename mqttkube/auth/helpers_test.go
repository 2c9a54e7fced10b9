package auth_test

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
	"github.com/mqttkube/bridge/mqttkube/auth"
)

const secret = "correct horse battery staple, twice over"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func writeFile(t rapid.TB, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func createFile(t testing.TB, content string) string {
	t.Helper()
	return writeFile(t, filepath.Join(t.TempDir(), "file"), content)
}

func loadGuard(t testing.TB, files auth.Files) *auth.Guard {
	t.Helper()
	guard, err := auth.Load(files)
	if err != nil {
		t.Fatal(err)
	}
	return guard
}

func expectLoadError(t *testing.T, files auth.Files, parts ...string) {
	t.Helper()
	_, err := auth.Load(files)
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, expected one that contains %q", err, part)
		}
	}
}

// encodeFileVariants returns text with each encoding, line ending and indentation that an editor or shell may produce.
func encodeFileVariants(text string) map[string]string {
	text = strings.TrimSpace(text)
	crlf := strings.ReplaceAll(text+"\n", "\n", "\r\n")
	return map[string]string{
		"bare": text, "LF": text + "\n", "CRLF": crlf, "CR": strings.ReplaceAll(crlf, "\n", ""), "BOM": "\ufeff" + crlf,
		"indented": "\n  " + strings.ReplaceAll(text, "\n", " \n  ") + " \n\n",
		"UTF-16":   must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)),
	}
}

var getRSAKey = sync.OnceValue(func() *rsa.PrivateKey { return must(rsa.GenerateKey(rand.Reader, 2048)) })

func generateECKey(curve elliptic.Curve) *ecdsa.PrivateKey {
	return must(ecdsa.GenerateKey(curve, rand.Reader))
}

func encodePEM(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

func encodePublicKey(key crypto.Signer) string {
	return encodePEM("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(key.Public())))
}

func encodePrivateKey(key crypto.PrivateKey) string {
	return encodePEM("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(key)))
}

func signToken(algorithm string, key crypto.PrivateKey, claims jwt.MapClaims) string {
	return must(jwt.NewWithClaims(jwt.GetSigningMethod(algorithm), claims).SignedString(key))
}

func signWithSecret(claims jwt.MapClaims) string { return signToken("HS256", []byte(secret), claims) }

// createServerFiles writes a new certificate that authority has issued, and its key.
func createServerFiles(t testing.TB, authority *testcert.Certificate) auth.Files {
	c := authority.Issue()
	return auth.Files{TLSCert: createFile(t, c.PEM()), TLSKey: createFile(t, encodePrivateKey(c.PrivateKey))}
}
