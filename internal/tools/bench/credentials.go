//go:build linux

package main

import (
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
)

// Names of the credential files in brokerEnvironment.Dir.
const (
	certFile   = "cert.pem"
	keyFile    = "key.pem"
	secretFile = "secret"
	policyFile = "policy.json"
)

// issueCertificate writes a P-256 certificate for the broker, and makes the clients trust it.
func (env *brokerEnvironment) issueCertificate() error {
	cert := testcert.New()
	env.target.tlsConfig = cert.ClientConfig(nil)
	env.target.tlsConfig.MinVersion = tls.VersionTLS13
	return errors.Join(env.writeFile(certFile, []byte(cert.PEM())), env.writeFile(keyFile, []byte(cert.KeyPEM())))
}

// issueTokenAndPolicy gives the clients an HS256 token, and writes its secret and a policy of
// 1000 rules. Every rule matches the client ids, and only the last matches their channels.
func (env *brokerEnvironment) issueTokenAndPolicy() error {
	secret := []byte(rand.Text() + rand.Text())
	claims := jwt.RegisteredClaims{ExpiresAt: jwt.NewNumericDate(time.Now().Add(24 * time.Hour))}
	token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(secret)
	if err != nil {
		return err
	}
	env.target.username, env.target.password = "bench", []byte(token)

	type rule struct {
		Events, Read, Write bool
		ClientID, Channel   string
	}
	rules := make([]rule, 1000)
	for i := range rules {
		rules[i] = rule{Events: true, Read: true, Write: true, ClientID: "bench-.*", Channel: fmt.Sprintf(`site%d\..*`, i)}
	}
	rules[len(rules)-1].Channel = `bench\..*`
	policy, err := json.Marshal(rules)
	return errors.Join(err, env.writeFile(secretFile, secret), env.writeFile(policyFile, policy))
}
