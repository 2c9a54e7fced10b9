package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/mqttkubetest"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var identities = map[[sha256.Size]byte]mqttkube.Identity{sha256.Sum256([]byte("secret")): {ClientID: "web"}}

// fakeBridge records each message and returns err. The embedded nil Bridge supplies the unused methods.
type fakeBridge struct {
	mqttkube.Bridge
	err       error
	published string
}

func (f *fakeBridge) Publish(_ context.Context, sender mqttkube.Identity, messages ...mqttkube.Publication) error {
	for _, m := range messages {
		f.published += sender.ClientID + " " + string(m.Topic) + " " + string(m.Payload)
	}
	return f.err
}

func TestHandlerWithFakeBridge(t *testing.T) {
	const bearer, published = "Bearer secret", "web queues/jobs {}"
	for name, test := range map[string]struct {
		authorization, body string
		bridgeErr           error
		expectedStatus      int
		expectedPublished   string
	}{
		"accepted":      {authorization: bearer, body: "{}", expectedStatus: 204, expectedPublished: published},
		"no token":      {body: "{}", expectedStatus: 401},
		"unknown token": {authorization: "Bearer other", body: "{}", expectedStatus: 401},
		"other scheme":  {authorization: "Basic secret", body: "{}", expectedStatus: 401},
		"invalid JSON":  {authorization: bearer, body: "{", expectedStatus: 422},
		"large body":    {authorization: bearer, body: strings.Repeat("1", maxBodyBytes+1), expectedStatus: 413},
		"invalid topic": {authorization: bearer, body: "{}", bridgeErr: reason.TopicNameInvalid, expectedStatus: 400, expectedPublished: published},
		"denied":        {authorization: bearer, body: "{}", bridgeErr: reason.NotAuthorized, expectedStatus: 403, expectedPublished: published},
		"full queue":    {authorization: bearer, body: "{}", bridgeErr: reason.QuotaExceeded, expectedStatus: 429, expectedPublished: published},
		"bus failure":   {authorization: bearer, body: "{}", bridgeErr: errors.New("I/O error"), expectedStatus: 503, expectedPublished: published},
	} {
		bridge, response := &fakeBridge{err: test.bridgeErr}, httptest.NewRecorder()
		request := httptest.NewRequest(http.MethodPost, "/queues/jobs", strings.NewReader(test.body))
		request.Header.Set("Authorization", test.authorization)
		newHandler(jsonValidator{Bridge: bridge}, identities).ServeHTTP(response, request)
		if response.Code != test.expectedStatus || bridge.published != test.expectedPublished {
			t.Errorf("%s: status %d and published %q, expected %d and %q", name, response.Code, bridge.published, test.expectedStatus, test.expectedPublished)
		}
	}
}

func TestValidatorChecksEveryMessage(t *testing.T) {
	bridge := new(fakeBridge)
	err := jsonValidator{Bridge: bridge}.Publish(t.Context(), mqttkube.Identity{}, mqttkube.Publication{Payload: []byte("{}")}, mqttkube.Publication{Payload: []byte("{")})
	if !errors.Is(mqttkube.ErrorAt(err, 0), reason.PayloadFormatInvalid) || bridge.published != "" {
		t.Errorf("returned %v and published %q, expected the whole call to be refused", err, bridge.published)
	}
}

// flakyWriter fails its first write, and sends the others to lines.
type flakyWriter struct {
	hasFailed bool
	lines     chan string
}

func (w *flakyWriter) Write(line []byte) (int, error) {
	if !w.hasFailed {
		w.hasFailed = true
		return 0, errors.New("I/O error")
	}
	w.lines <- string(line)
	return len(line), nil
}

func TestPostedJobReachesTheWorker(t *testing.T) {
	gateway, output := mqttkubetest.New(t, mqttkube.Options{}), &flakyWriter{lines: make(chan string, 1)}
	if _, err := startWorker(t.Context(), gateway, output); err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(newHandler(jsonValidator{Bridge: gateway}, identities))
	defer server.Close()

	gateway.FailNext(1, reason.QuotaExceeded)
	for _, expectedStatus := range []int{http.StatusTooManyRequests, http.StatusNoContent} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL+"/queues/jobs", strings.NewReader(`{"id":1}`))
		if err != nil {
			t.Fatal(err)
		}
		request.Header.Set("Authorization", "Bearer secret")
		response, err := server.Client().Do(request)
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if response.StatusCode != expectedStatus {
			t.Fatalf("the status is %d, expected %d", response.StatusCode, expectedStatus)
		}
	}
	if line, expected := testkit.Receive(t, output.lines), "job from web: {\"id\":1}\n"; line != expected {
		t.Errorf("the worker wrote %q, expected %q", line, expected)
	}
	if published := gateway.Published(); len(published) != 1 || published[0].Channel != "jobs" {
		t.Errorf("published %v, expected one message on the channel jobs", published)
	}
}

func TestProgramHasFewerThan100Lines(t *testing.T) {
	source, err := os.ReadFile("main.go")
	if err != nil {
		t.Fatal(err)
	}
	if lineCount := bytes.Count(source, []byte("\n")); lineCount >= 100 {
		t.Errorf("main.go has %d lines, expected fewer than 100", lineCount)
	}
}
