package auth_test

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/kubemq-io/kubemq-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/auth"
)

func (f *fixture) newSDKClient(id, token string) *kubemq.Client {
	address := netip.MustParseAddrPort(f.grpc)
	c := must(kubemq.NewClient(f.t.Context(), kubemq.WithAddress("127.0.0.1", int(address.Port())),
		kubemq.WithClientId(id), kubemq.WithAuthToken(token), kubemq.WithTransportType(kubemq.TransportTypeGRPC)))
	f.t.Cleanup(func() { _ = c.Close() })
	return c
}

// runUnaryCalls publishes to channel on three patterns and pulls from it. It returns the error text of each call.
func runUnaryCalls(t *testing.T, c *kubemq.Client, channel string) map[string]string {
	ctx, body := t.Context(), []byte("x")
	errorTexts := map[string]string{}
	recordError := func(operation string, err error) {
		errorTexts[operation] = ""
		if err != nil {
			errorTexts[operation] = err.Error()
		}
	}
	recordError("event", c.E().SetChannel(channel).SetBody(body).Send(ctx))
	_, err := c.ES().SetChannel(channel).SetBody(body).Send(ctx)
	recordError("store", err)
	sent, err := c.QM().SetChannel(channel).SetBody(body).Send(ctx)
	recordError("queue", err)
	if err == nil {
		errorTexts["queue"] = sent.Error
	}
	pulled, err := c.RQM().SetChannel(channel).SetMaxNumberOfMessages(1).SetWaitTimeSeconds(1).Send(ctx)
	recordError("pull", err)
	if err == nil {
		errorTexts["pull"] = pulled.Error
	}
	return errorTexts
}

// collectRefusalErrors returns the errors of a query and of three subscriptions, all of which must fail.
func collectRefusalErrors(t *testing.T, c *kubemq.Client, channel string) []error {
	events, stored, commands := make(chan error, 1), make(chan error, 1), make(chan error, 1)
	must(c.SubscribeToEvents(t.Context(), channel, "", events))
	must(c.SubscribeToEventsStore(t.Context(), channel, "", stored, kubemq.StartFromFirstEvent()))
	must(c.SubscribeToCommands(t.Context(), channel, "", commands))
	_, query := c.Q().SetChannel(channel).SetBody([]byte("x")).SetTimeout(time.Second).Send(t.Context())
	return []error{query, testkit.Receive(t, events), testkit.Receive(t, stored), testkit.Receive(t, commands)}
}

func TestTokensOverGRPC(t *testing.T) {
	f := newFixture(t, auth.Files{JWTKey: createFile(t, encodePublicKey(getRSAKey()))})
	for _, c := range listInvalidTokens() {
		sdk := f.newSDKClient("alice", c.token)
		for operation, errorText := range runUnaryCalls(t, sdk, "a") {
			if !strings.Contains(errorText, c.cause) {
				t.Errorf("%s, %s: %q", c.name, operation, errorText)
			}
		}
		for _, err := range collectRefusalErrors(t, sdk, "a") {
			if status.Code(err) != codes.Unauthenticated {
				t.Errorf("%s: %v", c.name, err)
			}
		}
	}
	validToken := signToken("RS256", getRSAKey(), jwt.MapClaims{"sub": "alice"})
	for operation, errorText := range runUnaryCalls(t, f.newSDKClient("alice", validToken), "a") {
		if errorText != "" {
			t.Errorf("a valid token, %s: %s", operation, errorText)
		}
	}
}

func TestPolicyOverGRPC(t *testing.T) {
	policy := createFile(t, guestPolicy)
	f := newFixture(t, auth.Files{Policy: policy})
	root, guest := f.mustConnect("root"), f.newSDKClient("guest", "")
	for channel, denied := range map[string]bool{"public.a": false, "secret.a": true} {
		for operation, errorText := range runUnaryCalls(t, guest, channel) {
			if strings.Contains(errorText, "Error 412") != denied || !denied && errorText != "" {
				t.Errorf("%s on %s: %q", operation, channel, errorText)
			}
		}
	}
	for _, err := range collectRefusalErrors(t, guest, "secret.a") {
		if err == nil || !strings.Contains(err.Error(), "Error 412") {
			t.Errorf("secret.a: %v", err)
		}
	}

	// The SDK does not report when a subscription is active, so publish until an event arrives.
	events := must(guest.SubscribeToEvents(t.Context(), ">", "", make(chan error, 1)))
	for deadline := time.Now().Add(testkit.Timeout); len(events) == 0 && time.Now().Before(deadline); {
		root.publish("secret/a", "public/ready")
	}
	expectChannel := func(expected string) {
		t.Helper()
		got := "public.ready"
		for got == "public.ready" {
			got = testkit.Receive(t, events).Channel
		}
		if got != expected {
			t.Fatalf("received %q, expected %q", got, expected)
		}
	}
	root.publish("secret/a", "public/a")
	expectChannel("public.a")
	f.setPolicy(policy, narrowPolicy)
	root.publish("public/a", "public/b")
	expectChannel("public.b")
}
