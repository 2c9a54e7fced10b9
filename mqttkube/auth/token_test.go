package auth_test

import (
	"crypto"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

func authenticateClient(t testing.TB, guard *auth.Guard, id, password string) (mqttkube.Identity, error) {
	return guard.Authenticate(t.Context(), &mqttkube.ClientInfo{ID: id, Password: []byte(password)})
}

type invalidToken struct{ name, token, cause string }

// listInvalidTokens returns tokens that a guard with the key of getRSAKey refuses for the client id "alice".
func listInvalidTokens() []invalidToken {
	key := getRSAKey()
	past, future := time.Now().Add(-time.Minute).Unix(), time.Now().Add(time.Hour).Unix()
	valid := strings.Split(signToken("RS256", key, nil), ".")
	other := strings.Split(signToken("RS256", key, jwt.MapClaims{"sub": "alice"}), ".")
	return []invalidToken{
		{name: "none", token: "", cause: "send a token"},
		{name: "a password", token: "hunter2", cause: "well-formed"},
		{name: "wrong key", token: signToken("RS256", must(rsa.GenerateKey(rand.Reader, 1024)), nil), cause: "not signed"},
		{name: "changed claims", token: valid[0] + "." + other[1] + "." + valid[2], cause: "not signed"},
		{name: "no signature", token: valid[0] + "." + valid[1] + ".", cause: "not signed"},
		{name: "alg none", token: signToken("none", jwt.UnsafeAllowNoneSignatureType, nil), cause: "not signed"},
		{name: "public key as secret", token: signToken("HS256", []byte(encodePublicKey(key)), nil), cause: "not signed"},
		{name: "another hash", token: signToken("RS512", key, nil), cause: "not signed"},
		{name: "another padding", token: signToken("PS256", key, nil), cause: "not signed"},
		{name: "expired", token: signToken("RS256", key, jwt.MapClaims{"exp": past}), cause: "expired"},
		{name: "expired in 1970", token: signToken("RS256", key, jwt.MapClaims{"exp": 0}), cause: "expired"},
		{name: "exp is a word", token: signToken("RS256", key, jwt.MapClaims{"exp": "never"}), cause: "well-formed"},
		{name: "early", token: signToken("RS256", key, jwt.MapClaims{"nbf": future}), cause: "not valid yet"},
		{name: "another sub", token: signToken("RS256", key, jwt.MapClaims{"sub": "bob"}), cause: "sub claim"},
		{name: "sub in other case", token: signToken("RS256", key, jwt.MapClaims{"sub": "Alice"}), cause: "sub claim"},
		{name: "empty sub", token: signToken("RS256", key, jwt.MapClaims{"sub": ""}), cause: "sub claim"},
	}
}

func TestInvalidTokensAreRefusedAndNotQuoted(t *testing.T) {
	guard := loadGuard(t, auth.Files{JWTKey: createFile(t, encodePublicKey(getRSAKey()))})
	for _, c := range listInvalidTokens() {
		_, err := authenticateClient(t, guard, "alice", c.token)
		if reason.Of(err) != reason.BadCredentials || !strings.Contains(reason.Text(err), c.cause) {
			t.Fatalf("%s: got %v, expected %q", c.name, err, c.cause)
		}
		for part := range strings.SplitSeq(c.token, ".") {
			if part != "" && strings.Contains(err.Error(), part) {
				t.Errorf("%s: %q quotes the token", c.name, err)
			}
		}
	}
}

func TestIdentity(t *testing.T) {
	guard := loadGuard(t, auth.Files{JWTKey: createFile(t, secret)})
	expires := time.Now().Add(time.Hour).Truncate(time.Second)
	got, err := authenticateClient(t, guard, "alice", signWithSecret(jwt.MapClaims{"sub": "alice", "exp": expires.Unix()})+"\r\n")
	if err != nil || got.Subject != "alice" || !got.Expires.Equal(expires) {
		t.Errorf("with sub and exp: %+v, %v", got, err)
	}
	got, err = authenticateClient(t, guard, "anyone", signWithSecret(jwt.MapClaims{"aud": "x"}))
	if err != nil || got != (mqttkube.Identity{}) {
		t.Errorf("with neither: %+v, %v", got, err)
	}
}

func TestEachAlgorithmInEveryFileEncoding(t *testing.T) {
	p256, p384, p521 := generateECKey(elliptic.P256()), generateECKey(elliptic.P384()), generateECKey(elliptic.P521())
	certificate := testcert.New()
	for _, c := range []struct {
		configured, signed string
		private            crypto.PrivateKey
		content            string
	}{
		{"", "HS256", []byte(secret), secret},
		{"hs384", "HS384", []byte(secret), secret},
		{" HS512\n", "HS512", []byte("c2VjcmV0"), "c2VjcmV0"},
		{"", "RS256", getRSAKey(), encodePublicKey(getRSAKey())},
		{"RS384", "RS384", getRSAKey(), encodePEM("RSA PUBLIC KEY", x509.MarshalPKCS1PublicKey(&getRSAKey().PublicKey))},
		{"RS512", "RS512", getRSAKey(), encodePublicKey(getRSAKey())},
		{"ES256", "ES256", p256, encodePublicKey(p256)},
		{"", "ES256", certificate.PrivateKey, certificate.PEM()},
		{"", "ES384", p384, encodePublicKey(p384)},
		{"", "ES512", p521, encodePublicKey(p521)},
	} {
		signed := signToken(c.signed, c.private, nil)
		for encoding, content := range encodeFileVariants(c.content) {
			guard := loadGuard(t, auth.Files{JWTKey: createFile(t, content), JWTAlgorithm: c.configured})
			if _, err := authenticateClient(t, guard, "a", signed); err != nil {
				t.Errorf("%s, %s: %v", c.signed, encoding, err)
			}
		}
	}
}

func TestBinarySecretIsNotTrimmed(t *testing.T) {
	const binary = " \x80\x00\r\n\xfe\n"
	guard := loadGuard(t, auth.Files{JWTKey: createFile(t, binary)})
	if _, err := authenticateClient(t, guard, "a", signToken("HS256", []byte(binary), nil)); err != nil {
		t.Error(err)
	}
}

func TestInvalidKeys(t *testing.T) {
	public, der := encodePublicKey(getRSAKey()), must(x509.MarshalPKIXPublicKey(getRSAKey().Public()))
	for _, c := range []struct{ content, algorithm, cause string }{
		{"\r\n", "HS256", "empty"},
		{secret, "none", "HS256 or HS384 or HS512"},
		{secret, "RS256", "not PEM"},
		{public, "HS256", "RSA public key"},
		{encodeFileVariants(public)["UTF-16"], "HS256", "RSA public key"},
		{encodePublicKey(generateECKey(elliptic.P384())), "ES256", "must be ES384"},
		{encodePrivateKey(getRSAKey()), "", "private key"},
		{encodePublicKey(ed25519.NewKeyFromSeed(make([]byte, 32))), "", "no RSA or ECDSA"},
		{encodePublicKey(must(rsa.GenerateKey(rand.Reader, 1024))), "", "1024 bits"},
		{public[:100], "", "damaged"},
		{strings.ReplaceAll(public, "\n", `\n`), "HS256", "damaged"},
		{public[3:], "", "not in PEM"},
		{string(der), "", "not in PEM"},
		{base64.StdEncoding.EncodeToString(der), "HS256", "not in PEM"},
		{base64.StdEncoding.EncodeToString([]byte(public)), "", "not in PEM"},
		{`{"keys": [{"kty": "RSA", "n": "AQAB", "e": "AQAB"}]}`, "", "not in PEM"},
		{"ssh-rsa AAAAB3NzaC1yc2E me@host", "", "not in PEM"},
	} {
		path := createFile(t, c.content)
		expectLoadError(t, auth.Files{JWTKey: path, JWTAlgorithm: c.algorithm}, path, c.cause)
	}
	expectLoadError(t, auth.Files{JWTAlgorithm: "HS256"}, "no JWT key file")
	expectLoadError(t, auth.Files{JWTKey: "missing.key", Policy: "missing.json"}, "JWT key file", "missing.key", "policy file", "missing.json")
}

func BenchmarkAuthenticate(b *testing.B) {
	guard := loadGuard(b, auth.Files{JWTKey: createFile(b, secret)})
	signed := signWithSecret(jwt.MapClaims{"sub": "alice", "exp": time.Now().Add(time.Hour).Unix()})
	for b.Loop() {
		must(authenticateClient(b, guard, "alice", signed))
	}
}

func TestUnverifiedUsernameIsNotInTheIdentity(t *testing.T) {
	client := &mqttkube.ClientInfo{ID: "alice", Username: "admin", Password: []byte(signWithSecret(jwt.MapClaims{"sub": "alice"}))}
	for _, files := range []auth.Files{{}, {JWTKey: createFile(t, secret)}} {
		if got, err := loadGuard(t, files).Authenticate(t.Context(), client); err != nil || got.Username != "" {
			t.Errorf("with %+v, the identity is %+v, %v, expected an empty Username", files, got, err)
		}
	}
}
