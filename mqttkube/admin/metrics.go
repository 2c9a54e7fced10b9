package admin

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mqttkube/bridge/mqttkube"
)

const statusCount = mqttkube.StatusDropped + 1

var operationsDesc = prometheus.NewDesc("kubemq_mqtt_operations_total",
	"Operations of the MQTT gateway, by status.", []string{"operation", "status"}, nil)

// Metrics counts a gateway's operations. Create one with NewMetrics.
type Metrics struct {
	operations []operationMetrics // indexed by mqttkube.Operation
	durations  *prometheus.HistogramVec
}

// operationMetrics is padded to a cache line, to avoid false sharing between operations.
type operationMetrics struct {
	counts   [statusCount]atomic.Uint64
	duration prometheus.Observer // nil unless the operation is timed
	_        [24]byte
}

// NewMetrics returns Metrics with every series at zero.
func NewMetrics() *Metrics {
	m := &Metrics{
		operations: make([]operationMetrics, len(mqttkube.Operations())),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubemq_mqtt_operation_duration_seconds",
			Help: "Duration of commands, queries and their responses.",
			// The buckets range from the latency of an in-process responder to the default request timeout.
			Buckets: []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
		}, []string{"operation"}),
	}
	for _, op := range []mqttkube.Operation{mqttkube.OpCommand, mqttkube.OpQuery, mqttkube.OpResponse} {
		m.operations[op].duration = m.durations.WithLabelValues(op.String())
	}
	return m
}

// Observe records an observation. Pass it as mqttkube.Options.Observe; it takes no lock and does not allocate.
func (m *Metrics) Observe(o mqttkube.Observation) {
	op := &m.operations[o.Operation]
	op.counts[o.Status].Add(uint64(o.Count))
	if o.Duration > 0 && op.duration != nil {
		op.duration.Observe(o.Duration.Seconds())
	}
}

// collector is a prometheus.Collector that reads the counters and the gateway's gauges at each scrape.
type collector struct {
	metrics *Metrics
	gateway *mqttkube.Gateway
}

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, op := range mqttkube.Operations() {
		for status := range statusCount {
			count := c.metrics.operations[op].counts[status].Load()
			out <- prometheus.MustNewConstMetric(operationsDesc, prometheus.CounterValue, float64(count), op.String(), status.String())
		}
	}
	sendGauge := func(name, help string, value int) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("kubemq_mqtt_"+name, help, nil, nil), prometheus.GaugeValue, float64(value))
	}
	stats := c.gateway.Stats()
	sendGauge("connections", "Connected MQTT clients.", stats.Connections)
	sendGauge("offline_sessions", "Sessions whose client is disconnected.", stats.OfflineSessions)
	sendGauge("pending_requests", "Commands and queries that are waiting for a response.", stats.PendingRequests)
	sendGauge("held_bytes", "Bytes of messages buffered for sessions.", stats.HeldBytes)
	sendGauge("retained_messages", "Retained messages.", stats.RetainedMessages)
	sendGauge("retained_bytes", "Bytes of retained messages.", stats.RetainedBytes)
}
