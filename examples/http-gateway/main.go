// Http-gateway publishes the JSON body of POST /{topic} on 127.0.0.1:8080, and consumes the queue "jobs".
// A request needs the bearer token that is in the environment variable API_TOKEN.
package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const maxBodyBytes = 64 << 10

var statusByCode = map[reason.Code]int{
	reason.Success: http.StatusNoContent, reason.NotAuthorized: http.StatusForbidden,
	reason.TopicNameInvalid: http.StatusBadRequest, reason.ImplementationSpecific: http.StatusBadRequest,
	reason.PayloadFormatInvalid: http.StatusUnprocessableEntity, reason.QuotaExceeded: http.StatusTooManyRequests,
}

// jsonValidator is a middleware that refuses a whole Publish call if any of its payloads is not JSON.
type jsonValidator struct{ mqttkube.Bridge }

func (v jsonValidator) Publish(ctx context.Context, sender mqttkube.Identity, messages ...mqttkube.Publication) error {
	for i, message := range messages {
		if !json.Valid(message.Payload) {
			return reason.New(reason.PayloadFormatInvalid, fmt.Sprintf("the payload at index %d is not JSON", i))
		}
	}
	return v.Bridge.Publish(ctx, sender, messages...)
}

// newHandler looks up identities by the SHA-256 of the token, so that timing reveals nothing about a token.
func newHandler(bridge mqttkube.Bridge, identities map[[sha256.Size]byte]mqttkube.Identity) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{topic...}", func(w http.ResponseWriter, r *http.Request) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		identity, isKnown := identities[sha256.Sum256([]byte(token))]
		if !isKnown || !strings.EqualFold(scheme, "Bearer") {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "the bearer token is missing or unknown", http.StatusUnauthorized)
			return
		}
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
		if err != nil {
			http.Error(w, fmt.Sprintf("the body is incomplete or exceeds %d bytes", maxBodyBytes), http.StatusRequestEntityTooLarge)
			return
		}
		err = bridge.Publish(r.Context(), identity, mqttkube.Publication{Topic: []byte(r.PathValue("topic")), Payload: body, QoS: 1})
		w.WriteHeader(cmp.Or(statusByCode[reason.Of(err)], http.StatusServiceUnavailable))
		fmt.Fprint(w, reason.Text(err))
	})
	return mux
}

// startWorker writes each job to output. A job is acknowledged after the write, and requeued if that fails.
func startWorker(ctx context.Context, bridge mqttkube.Bridge, output io.Writer) (mqttkube.Subscriber, error) {
	options := mqttkube.SubscribeOptions{Filter: "$share/workers/queues/jobs", QoS: 1}
	return bridge.Subscribe(ctx, mqttkube.Identity{ClientID: "worker"}, options, func(_ context.Context, job *mqttkube.Received) {
		if _, err := fmt.Fprintf(output, "job from %s: %s\n", job.Sender, job.Payload); err != nil {
			job.Nack(0)
			return
		}
		job.Ack()
	})
}

func main() {
	token := os.Getenv("API_TOKEN")
	if token == "" {
		log.Fatal("API_TOKEN is empty; set it to the bearer token that clients must send")
	}
	gateway, err := mqttkube.New(embedded.InMemory(embedded.Options{}), mqttkube.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if _, err := startWorker(context.Background(), gateway, os.Stdout); err != nil {
		log.Fatal(err)
	}
	identities := map[[sha256.Size]byte]mqttkube.Identity{sha256.Sum256([]byte(token)): {ClientID: "web", Username: "web"}}
	server := http.Server{Addr: "127.0.0.1:8080", Handler: newHandler(jsonValidator{Bridge: gateway}, identities), ReadTimeout: 10 * time.Second}
	log.Fatal(server.ListenAndServe())
}
