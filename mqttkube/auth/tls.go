package auth

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
)

// tlsConfigs holds two server configurations that differ only in ALPN.
type tlsConfigs struct{ withoutALPN, grpc *tls.Config }

// selectConfig negotiates h2 only with a gRPC client, which requires it. A WebSocket
// client that offers h2 also offers HTTP/1.1, and must use the latter. An MQTT client
// may offer any protocol, and must not be refused for it.
func (c *tlsConfigs) selectConfig(hello *tls.ClientHelloInfo) *tls.Config {
	if slices.Contains(hello.SupportedProtos, "h2") && !slices.Contains(hello.SupportedProtos, "http/1.1") {
		return c.grpc
	}
	return c.withoutALPN
}

func loadTLS(files Files) (*tlsConfigs, error) {
	switch {
	case files.TLSCert == "" && files.TLSKey == "" && files.TLSClientCA == "":
		return nil, nil
	case files.TLSCert == "" || files.TLSKey == "":
		return nil, errors.New("TLS needs both a certificate file and a key file")
	}
	readPEM := func(content []byte) ([]byte, error) { return normalizePEM(content), nil }
	chain, chainErr := parseFile("TLS certificate file", files.TLSCert, readPEM)
	key, keyErr := parseFile("TLS key file", files.TLSKey, readPEM)
	if err := errors.Join(chainErr, keyErr); err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("TLS certificate file %s and key file %s (PEM, without a passphrase): %w", files.TLSCert, files.TLSKey, err)
	}
	clientCAs, err := parseFile("TLS client CA file", files.TLSClientCA, parseAuthorities)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{certificate}, ClientCAs: clientCAs}
	if clientCAs != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	grpc := config.Clone()
	grpc.NextProtos = []string{"h2"}
	return &tlsConfigs{withoutALPN: config, grpc: grpc}, nil
}

// parseAuthorities fails on a damaged certificate, which CertPool.AppendCertsFromPEM would skip.
func parseAuthorities(content []byte) (*x509.CertPool, error) {
	pool := x509.NewCertPool()
	count := 0
	for block, rest := pem.Decode(normalizePEM(content)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		count++
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", count, err)
		}
		pool.AddCert(certificate)
	}
	if count == 0 {
		return nil, errors.New("the file contains no PEM certificate")
	}
	return pool, nil
}
