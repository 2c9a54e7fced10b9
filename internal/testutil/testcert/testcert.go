// Package testcert generates short-lived certificates for 127.0.0.1, for tests and
// benchmarks. It panics if the system cannot generate a key.
package testcert

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"time"
)

// Certificate is a P-256 certificate with its key.
type Certificate struct{ tls.Certificate }

// New returns a self-signed certificate, for use by a server or as a certificate authority.
func New() *Certificate { return createCertificate(nil) }

// Issue returns a server or client certificate that is signed by c.
func (c *Certificate) Issue() *Certificate { return createCertificate(c) }

// createCertificate returns a certificate that is signed by issuer, or self-signed if issuer is nil.
func createCertificate(issuer *Certificate) *Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: issuer == nil, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = rand.Text()
	if issuer == nil {
		issuer = &Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	leaf := must(x509.ParseCertificate(der))
	return &Certificate{Certificate: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}}
}

// PEM returns the certificate in PEM encoding.
func (c *Certificate) PEM() string { return encodePEM("CERTIFICATE", c.Leaf.Raw) }

// KeyPEM returns the private key as PKCS #8 in PEM encoding.
func (c *Certificate) KeyPEM() string {
	return encodePEM("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(c.PrivateKey)))
}

// ClientConfig returns a TLS client configuration that trusts c, and presents clientCert unless it is nil.
func (c *Certificate) ClientConfig(clientCert *Certificate) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "127.0.0.1"}
	config.RootCAs.AddCert(c.Leaf)
	if clientCert != nil {
		// Unlike config.Certificates, the callback presents the certificate even if the server does not accept its issuer.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &clientCert.Certificate, nil }
	}
	return config
}

func encodePEM(blockType string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der}))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
