package auth

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/golang-jwt/jwt/v5"
)

const minRSABits = 2048

var curveAlgorithms = map[string]string{"P-256": "ES256", "P-384": "ES384", "P-521": "ES512"}

// tokenKey is a verification key. description names it in errors, and algorithms[0] is its default algorithm.
type tokenKey struct {
	key         jwt.VerificationKey
	description string
	algorithms  []string
}

func loadVerifier(path, algorithm string) (*tokenVerifier, error) {
	algorithm = strings.ToUpper(strings.TrimSpace(algorithm))
	if path == "" && algorithm != "" {
		return nil, fmt.Errorf("the JWT algorithm is %q, but there is no JWT key file", algorithm)
	}
	return parseFile("JWT key file", path, func(content []byte) (*tokenVerifier, error) {
		parsed, err := parseKey(content)
		if err != nil {
			return nil, err
		}
		if algorithm != "" && !slices.Contains(parsed.algorithms, algorithm) {
			return nil, fmt.Errorf("the file contains %s, so the JWT algorithm must be %s, not %q",
				parsed.description, strings.Join(parsed.algorithms, " or "), algorithm)
		}
		return &tokenVerifier{
			parser: jwt.NewParser(jwt.WithValidMethods([]string{cmp.Or(algorithm, parsed.algorithms[0])})),
			getKey: func(*jwt.Token) (any, error) { return parsed.key, nil },
		}, nil
	})
}

func parseKey(content []byte) (tokenKey, error) {
	if pemData := normalizePEM(content); bytes.Contains(pemData, []byte("-----BEGIN")) {
		return parsePublicKey(pemData)
	}
	// Only a text secret is trimmed: in a binary one, bytes that equal white space are data.
	secret := content
	if text := decodeText(content); utf8.ValidString(text) {
		secret = []byte(strings.TrimSpace(text))
	}
	switch {
	case len(secret) == 0:
		return tokenKey{}, errors.New("the file is empty")
	case resemblesPublicKey(secret):
		return tokenKey{}, errors.New("the file contains a key that is not in PEM format; convert it, or provide only the secret")
	}
	return tokenKey{key: secret, description: "a secret (it is not PEM)", algorithms: []string{"HS256", "HS384", "HS512"}}, nil
}

func parsePublicKey(pemData []byte) (tokenKey, error) {
	if key, err := jwt.ParseRSAPublicKeyFromPEM(pemData); err == nil {
		if bits := key.N.BitLen(); bits < minRSABits {
			return tokenKey{}, fmt.Errorf("the RSA key has %d bits, and needs at least %d", bits, minRSABits)
		}
		return tokenKey{key: key, description: "an RSA public key", algorithms: []string{"RS256", "RS384", "RS512"}}, nil
	}
	if key, err := jwt.ParseECPublicKeyFromPEM(pemData); err == nil {
		if curve := key.Params().Name; curveAlgorithms[curve] != "" {
			return tokenKey{key: key, description: "an ECDSA public key on " + curve, algorithms: []string{curveAlgorithms[curve]}}, nil
		}
	}
	if bytes.Contains(pemData, []byte("PRIVATE KEY-----")) {
		return tokenKey{}, errors.New("the file contains a private key; provide its public key, from `openssl pkey -pubout`")
	}
	return tokenKey{}, errors.New("the PEM data is damaged, or contains no RSA or ECDSA (P-256, P-384, P-521) public key or certificate")
}

// publicKeyPattern matches a JWK, an SSH key or a fragment of PEM.
var publicKeyPattern = regexp.MustCompile(`"kty"\s*:|^(ssh|ecdsa)-\S+ AAAA|(BEGIN|END) [A-Z0-9 ]*(PUBLIC KEY|CERTIFICATE)`)

// resemblesPublicKey reports whether secret is a public key in a format other
// than PEM. If it were used as an HMAC secret, anyone who has it could sign tokens.
func resemblesPublicKey(secret []byte) bool {
	if decoded, ok := decodeBase64(string(secret)); ok && resemblesPublicKey(decoded) {
		return true
	}
	_, pkixErr := x509.ParsePKIXPublicKey(secret)
	_, pkcs1Err := x509.ParsePKCS1PublicKey(secret)
	_, certificateErr := x509.ParseCertificate(secret)
	return pkixErr == nil || pkcs1Err == nil || certificateErr == nil || publicKeyPattern.Match(secret)
}

// decodeBase64 decodes text, which may be line-wrapped or unpadded. ok is false if the result is empty.
func decodeBase64(text string) (decoded []byte, ok bool) {
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.Join(strings.Fields(text), ""), "="))
	return decoded, err == nil && len(decoded) > 0
}
