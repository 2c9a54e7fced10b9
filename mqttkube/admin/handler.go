// Package admin serves a gateway's connections, Prometheus metrics and health checks over HTTP.
package admin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/mqttkube/bridge/mqttkube"
)

// Handler returns an HTTP handler that serves GET requests for these paths:
//
//	/api/mqtt/connections  the connected clients and their subscriptions, as JSON
//	/metrics               metrics, the gateway's gauges, and the Go runtime and process metrics
//	/healthz               200 while the process runs
//	/readyz                200 while the bus is reachable and each of readinessChecks returns nil, and otherwise 503
//
// It has no authentication and exposes client ids and addresses, so serve it only
// on a trusted network. It does not use Prometheus's default registry.
func Handler(gateway *mqttkube.Gateway, metrics *Metrics, readinessChecks ...func() error) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{metrics: metrics, gateway: gateway}, metrics.durations,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /api/mqtt/connections", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(newConnectionsResponse(gateway.Connections())) // fails only if the client has disconnected
	})
	mux.Handle("GET /healthz", newHealthHandler(nil))
	mux.Handle("GET /readyz", newHealthHandler(append([]func() error{gateway.Ready}, readinessChecks...)))
	return mux
}

func newHealthHandler(checks []func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for _, check := range checks {
			if err := check(); err != nil {
				http.Error(w, "not ready: "+err.Error(), http.StatusServiceUnavailable)
				return
			}
		}
		fmt.Fprintln(w, "ok")
	}
}

// connectionsResponse has the envelope of KubeMQ's HTTP API.
type connectionsResponse struct {
	Error       bool   `json:"error"`
	ErrorString string `json:"error_string"`
	Data        struct {
		Connections []connectionJSON `json:"connections"`
		Total       int              `json:"total"`
	} `json:"data"`
}

type connectionJSON struct {
	ClientID        string             `json:"client_id"`
	ProtocolVersion int                `json:"protocol_version"`
	RemoteAddr      string             `json:"remote_addr"`
	ConnectedAt     string             `json:"connected_at"`
	CleanSession    bool               `json:"clean_session"`
	Username        string             `json:"username,omitempty"`
	Subscriptions   []subscriptionJSON `json:"subscriptions"`
}

type subscriptionJSON struct {
	Filter      string `json:"filter"`
	QoS         byte   `json:"qos"`
	Pattern     string `json:"pattern"`
	Channel     string `json:"channel"`
	SharedGroup string `json:"shared_group"`
}

// newConnectionsResponse allocates every slice, because a nil slice is encoded as null.
func newConnectionsResponse(connections []mqttkube.Connection) (response connectionsResponse) {
	response.Data.Total = len(connections)
	response.Data.Connections = make([]connectionJSON, len(connections))
	for i, c := range connections {
		entry := connectionJSON{
			ClientID: c.ClientID, ProtocolVersion: 5, RemoteAddr: c.RemoteAddr,
			ConnectedAt: c.ConnectedAt.UTC().Format(time.RFC3339), CleanSession: c.CleanStart,
			Username: c.Username, Subscriptions: make([]subscriptionJSON, len(c.Subscriptions)),
		}
		if c.V311 {
			entry.ProtocolVersion = 4
		}
		for j, s := range c.Subscriptions {
			entry.Subscriptions[j] = subscriptionJSON{
				Filter: s.Filter, QoS: s.QoS, Pattern: s.Pattern.String(), Channel: s.Channel, SharedGroup: s.Group,
			}
		}
		response.Data.Connections[i] = entry
	}
	return response
}
