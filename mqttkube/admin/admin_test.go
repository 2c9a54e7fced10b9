package admin_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
	"github.com/eclipse/paho.golang/paho"
	paho311 "github.com/eclipse/paho.mqtt.golang"
	"github.com/google/go-cmp/cmp"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/admin"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/server"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fixture is a gateway with an MQTT listener and a Handler. It also wraps the
// gateway's back end, so that it can report the bus as unavailable.
type fixture struct {
	*embedded.Bus
	busUnavailable atomic.Bool
	t              *testing.T
	address        string
	metrics        *admin.Metrics
	handler        http.Handler
}

func (f *fixture) Ready() error {
	if f.busUnavailable.Load() {
		return errors.New("injected bus failure")
	}
	return f.Bus.Ready()
}

func newFixture(t *testing.T) *fixture {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	f := &fixture{Bus: embedded.InMemory(embedded.Options{}), t: t, address: listener.Addr().String(), metrics: admin.NewMetrics()}
	gateway := must(mqttkube.New(f, mqttkube.Options{Observe: f.metrics.Observe, Logger: slog.New(slog.DiscardHandler)}))
	mqttServer := must(server.New(gateway, server.Options{}))
	go func() { _ = mqttServer.Serve(listener) }()
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = mqttServer.Shutdown(ctx)
		_ = gateway.Shutdown(ctx)
		_ = f.Close()
	})
	f.handler = admin.Handler(gateway, f.metrics)
	return f
}

func (f *fixture) sendGet(path string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	f.handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, path, nil))
	return response
}

func (f *fixture) connectClient(id string, filters ...string) (*paho.Client, net.Addr) {
	conn := must(net.Dial("tcp", f.address))
	f.t.Cleanup(func() { conn.Close() })
	c := paho.NewClient(paho.ClientConfig{Conn: packets.NewThreadSafeConn(conn)})
	must(c.Connect(f.t.Context(), &paho.Connect{ClientID: id, CleanStart: true}))
	for _, filter := range filters {
		must(c.Subscribe(f.t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: filter, QoS: 2}}}))
	}
	return c, conn.LocalAddr()
}

// waitForSeries waits until /metrics has each of lines, because a counter may be updated after its packet is sent.
func (f *fixture) waitForSeries(lines ...string) {
	f.t.Helper()
	deadline := time.Now().Add(20 * time.Second)
	body := f.sendGet("/metrics").Body.String()
	for _, line := range lines {
		for !strings.Contains(body, "\n"+line+"\n") {
			if time.Now().After(deadline) {
				f.t.Fatalf("expected %s in:\n%s", line, body)
			}
			body = f.sendGet("/metrics").Body.String()
		}
	}
}

func formatCounter(operation, status string, count int) string {
	return fmt.Sprintf("kubemq_mqtt_operations_total{operation=%q,status=%q} %d", operation, status, count)
}

func formatDurationCount(operation string, count int) string {
	return fmt.Sprintf("kubemq_mqtt_operation_duration_seconds_count{operation=%q} %d", operation, count)
}

func TestEverySeriesStartsAtZero(t *testing.T) {
	f := newFixture(t)
	lines := []string{
		"kubemq_mqtt_connections 0", "kubemq_mqtt_offline_sessions 0", "kubemq_mqtt_pending_requests 0", "kubemq_mqtt_held_bytes 0",
		"kubemq_mqtt_retained_messages 0", "kubemq_mqtt_retained_bytes 0",
		formatDurationCount("rpc_command", 0), formatDurationCount("rpc_query", 0), formatDurationCount("rpc_response", 0),
		"# TYPE kubemq_mqtt_connections gauge", "# TYPE kubemq_mqtt_operations_total counter",
		"# TYPE kubemq_mqtt_operation_duration_seconds histogram",
		"# TYPE go_goroutines gauge", "# TYPE process_cpu_seconds_total counter",
	}
	for _, operation := range mqttkube.Operations() {
		for _, status := range []string{"success", "error", "dropped"} {
			lines = append(lines, formatCounter(operation.String(), status, 0))
		}
	}
	f.waitForSeries(lines...)
}

func TestMetricsCountTraffic(t *testing.T) {
	f := newFixture(t)
	for _, pattern := range []topic.Pattern{topic.Commands, topic.Queries} {
		must(f.Respond(t.Context(), mqttkube.Source{Pattern: pattern, Channel: "private"},
			mqttkube.Answer(func(context.Context, mqttkube.Message) (mqttkube.Response, error) { return mqttkube.Response{}, nil })))
	}
	c, _ := f.connectClient("private", "events/private", "store/private", "$share/private/queues/private", "$reply/private/r")
	for _, prefix := range []string{"events", "events", "store", "queues", "commands", "queries"} {
		must(c.Publish(t.Context(), &paho.Publish{
			Topic: prefix + "/private", QoS: 1, Payload: []byte("x"), Properties: &paho.PublishProperties{ResponseTopic: "$reply/private/r"},
		}))
	}
	_, _ = c.Publish(t.Context(), &paho.Publish{Topic: "queues//private", QoS: 1})
	f.metrics.Observe(mqttkube.Observation{Operation: mqttkube.OpDeliverEvents, Status: mqttkube.StatusDropped, Count: 7})
	f.waitForSeries("kubemq_mqtt_connections 1",
		formatCounter("publish_events", "success", 2), formatCounter("publish_store", "success", 1),
		formatCounter("publish_queues", "success", 1),
		formatCounter("deliver_events", "success", 2), formatCounter("deliver_store", "success", 1),
		formatCounter("deliver_queues", "success", 1),
		formatCounter("rpc_command", "success", 1), formatCounter("rpc_query", "success", 1), formatCounter("rpc_response", "success", 2),
		formatCounter("publish_queues", "error", 1), formatCounter("deliver_events", "dropped", 7),
		formatDurationCount("rpc_command", 1), formatDurationCount("rpc_query", 1), formatDurationCount("rpc_response", 2))
	if strings.Contains(f.sendGet("/metrics").Body.String(), "private") {
		t.Error("the metrics contain a client id or topic")
	}
}

func TestConnections(t *testing.T) {
	f := newFixture(t)
	const empty = `{"error":false,"error_string":"","data":{"connections":[],"total":0}}` + "\n"
	if got := f.sendGet("/api/mqtt/connections"); got.Body.String() != empty || got.Header().Get("Content-Type") != "application/json" {
		t.Errorf("got %v %s", got.Header(), got.Body)
	}

	const id = "a\"<b>\n"
	_, clientAddress := f.connectClient(id, "$share/pool/queues/a/b", "events/a b/#")
	v311Client := paho311.NewClient(paho311.NewClientOptions().AddBroker(f.address).
		SetClientID("old").SetUsername("ann").SetCleanSession(false).SetAutoReconnect(false))
	if connected := v311Client.Connect(); connected.Wait() && connected.Error() != nil {
		t.Fatal(connected.Error())
	}
	defer v311Client.Disconnect(0)

	type object = map[string]any
	var got struct {
		Data struct {
			Connections []object
			Total       int
		}
	}
	if err := json.Unmarshal(f.sendGet("/api/mqtt/connections").Body.Bytes(), &got); err != nil || got.Data.Total != 2 {
		t.Fatalf("got %+v, %v", got, err)
	}
	for _, c := range got.Data.Connections {
		if connectedAt, err := time.Parse(time.RFC3339, c["connected_at"].(string)); err != nil || connectedAt.IsZero() {
			t.Errorf("connected at %v: %v", connectedAt, err)
		}
		delete(c, "connected_at")
	}
	delete(got.Data.Connections[1], "remote_addr") // this client library does not expose its local address
	expected := []object{
		{"client_id": id, "protocol_version": 5.0, "remote_addr": clientAddress.String(), "clean_session": true, "subscriptions": []any{
			object{"filter": "$share/pool/queues/a/b", "qos": 1.0, "pattern": "queues", "channel": "a.b", "shared_group": "pool"},
			object{"filter": "events/a b/#", "qos": 2.0, "pattern": "events", "channel": "a_x20_b.>", "shared_group": ""},
		}},
		{"client_id": "old", "protocol_version": 4.0, "clean_session": false, "username": "ann", "subscriptions": []any{}},
	}
	if diff := cmp.Diff(expected, got.Data.Connections); diff != "" {
		t.Error(diff)
	}
}

func TestOnlyReadinessDependsOnTheBus(t *testing.T) {
	f := newFixture(t)
	for _, expected := range []int{http.StatusOK, http.StatusServiceUnavailable, http.StatusOK} {
		f.busUnavailable.Store(expected != http.StatusOK)
		if ready, healthy := f.sendGet("/readyz").Code, f.sendGet("/healthz").Code; ready != expected || healthy != http.StatusOK {
			t.Errorf("/readyz returned %d, expected %d; /healthz returned %d", ready, expected, healthy)
		}
	}
}

var (
	eventObservation = mqttkube.Observation{Operation: mqttkube.OpPublishEvents, Count: 1}
	queryObservation = mqttkube.Observation{Operation: mqttkube.OpQuery, Count: 1, Duration: time.Millisecond}
)

func TestObserveDoesNotAllocate(t *testing.T) {
	metrics := admin.NewMetrics()
	if got := testing.AllocsPerRun(100, func() { metrics.Observe(eventObservation); metrics.Observe(queryObservation) }); got != 0 {
		t.Errorf("got %v allocations, expected 0", got)
	}
}

func BenchmarkObserve(b *testing.B) {
	metrics := admin.NewMetrics()
	for b.Loop() {
		metrics.Observe(eventObservation)
	}
}
