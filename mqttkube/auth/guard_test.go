package auth_test

import (
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestZeroFilesAcceptAllClients(t *testing.T) {
	guard := loadGuard(t, auth.Files{})
	if _, err := authenticateClient(t, guard, "a", "anything"); err != nil || guard.TLS() != nil || guard.Reload() != nil {
		t.Errorf("Authenticate: %v; TLS: %v", err, guard.TLS())
	}
}

func TestReloadIsAtomic(t *testing.T) {
	files := createServerFiles(t, testcert.New())
	files.JWTKey = createFile(t, secret)
	files.Policy = createFile(t, samplePolicy)
	guard := loadGuard(t, files)
	expectConfiguration := func(isOld bool) {
		t.Helper()
		_, oldErr := authenticateClient(t, guard, "a", signWithSecret(nil))
		_, newErr := authenticateClient(t, guard, "a", signToken("HS256", []byte("rotated"), nil))
		allowed := guard.Authorize(newReadAccess("a", topic.Events, "public.a"))
		if (oldErr == nil) != isOld || (newErr == nil) == isOld || allowed != isOld {
			t.Errorf("old token: %v; new token: %v; old policy: %v", oldErr, newErr, allowed)
		}
	}
	next := testcert.New()
	valid := map[string]string{
		files.JWTKey: "rotated", files.Policy: "[]", files.TLSCert: next.PEM(), files.TLSKey: encodePrivateKey(next.PrivateKey),
	}
	for path, content := range valid {
		writeFile(t, path, content)
	}
	for path, content := range valid {
		writeFile(t, path, "") // an editor truncates a file before it writes it
		if guard.Reload() == nil {
			t.Errorf("an empty file instead of %.30q was accepted", content)
		}
		expectConfiguration(true)
		writeFile(t, path, content)
	}
	if err := guard.Reload(); err != nil {
		t.Fatal(err)
	}
	expectConfiguration(false)
}

func TestTLSFiles(t *testing.T) {
	c := testcert.New()
	for encoding, chain := range encodeFileVariants(c.PEM()) {
		key := encodeFileVariants(encodePrivateKey(c.PrivateKey))[encoding]
		loadGuard(t, auth.Files{TLSCert: createFile(t, chain), TLSKey: createFile(t, key), TLSClientCA: createFile(t, chain)})
	}
	cert, key := createFile(t, c.PEM()), createFile(t, encodePrivateKey(c.PrivateKey))
	expectLoadError(t, auth.Files{TLSCert: cert}, "both")
	expectLoadError(t, auth.Files{TLSClientCA: cert}, "both")
	expectLoadError(t, auth.Files{TLSCert: key, TLSKey: cert}, key, "switched")
	expectLoadError(t, auth.Files{TLSCert: cert, TLSKey: createFile(t, encodePrivateKey(testcert.New().PrivateKey))}, "does not match")
	expectLoadError(t, auth.Files{TLSCert: cert, TLSKey: key, TLSClientCA: key}, "client CA", "no PEM certificate")
	damagedCA := createFile(t, c.PEM()+encodePEM("CERTIFICATE", []byte("junk")))
	expectLoadError(t, auth.Files{TLSCert: cert, TLSKey: key, TLSClientCA: damagedCA}, "certificate 2")
}
