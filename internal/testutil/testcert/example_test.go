package testcert_test

import (
	"crypto/x509"
	"fmt"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
)

func Example() {
	authority := testcert.New()
	client := authority.ClientConfig(nil)
	_, err := authority.Issue().Leaf.Verify(x509.VerifyOptions{Roots: client.RootCAs, DNSName: client.ServerName})
	fmt.Println(err)
	// Output: <nil>
}
