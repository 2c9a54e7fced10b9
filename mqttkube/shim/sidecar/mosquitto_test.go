package sidecar_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/eclipse/paho.golang/paho"
	"github.com/google/go-cmp/cmp"

	"github.com/mqttkube/bridge/internal/testutil/testcert"
	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var errBusUnavailable = errors.New("the bus is unavailable")

func TestImportsKeepTopicAndProperties(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	bus.startSidecar(t, broker.address, sidecar.Options{})
	deliveries := bus.subscribe(t, "events/#", "store/a/b", "$share/g/queues/a/b")
	sensor := broker.connect()
	for _, name := range []string{"events/Living Room", "store/a/b", "queues/a/b"} {
		sensor.send(&paho.Publish{Topic: name, Payload: []byte("21"), Properties: &paho.PublishProperties{
			ContentType: "text/plain", PayloadFormat: new(byte(1)), ResponseTopic: "back", CorrelationData: []byte{0, 1},
			MessageExpiry: new(uint32(600)), User: paho.UserProperties{{Key: "unit", Value: "C"}},
		}})
		got := testkit.Receive(t, deliveries)
		properties, err := got.Properties.Decode()
		requireNoError(t, err)
		expected := props.Properties{
			UTF8Payload: true, ContentType: "text/plain", ResponseTopic: "back", CorrelationData: []byte{0, 1},
			User: []props.UserProperty{{Key: "unit", Value: "C"}},
		}
		if diff := cmp.Diff(expected, properties); diff != "" || got.Topic != name || string(got.Payload) != "21" || got.Expiry == 0 {
			t.Errorf("%s arrived as %+v\n%s", name, got, diff)
		}
	}
}

func TestResponsesGoToTheRequestersResponseTopic(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	for _, pattern := range []topic.Pattern{topic.Commands, topic.Queries} {
		_, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: pattern, Channel: "door"},
			mqttkube.Answer(func(_ context.Context, request mqttkube.Message) (mqttkube.Response, error) {
				return mqttkube.Response{Body: append(request.Payload, '!')}, nil
			}))
		requireNoError(t, err)
	}
	bus.startSidecar(t, broker.address, sidecar.Options{})
	for _, c := range []struct{ request, responseTopic, payload, executed string }{
		{"commands/door", "$reply/app/1", "", "true"},
		{"queries/door", "/answers//für mich", "open!", ""},
		{"queries/nobody", "answers/2", "", "false"},
	} {
		requester := broker.connect(c.responseTopic)
		requester.send(&paho.Publish{Topic: c.request, Payload: []byte("open"), Properties: &paho.PublishProperties{
			ResponseTopic: c.responseTopic, CorrelationData: []byte(c.request),
		}})
		response := requester.expectPublish(c.responseTopic, c.payload).Properties
		if string(response.CorrelationData) != c.request || response.User.Get(props.KeyExecuted) != c.executed {
			t.Errorf("the response to %s has %+v", c.request, response)
		}
	}
}

func TestMessagesDoNotLoop(t *testing.T) {
	exports := []string{"events/#", "store/log"}
	for name, options := range map[string]sidecar.Options{
		"default imports": {Exports: exports},
		"a shared import": {Exports: exports, Imports: []string{"$share/sidecars/events/#", "store/#"}},
	} {
		t.Run(name, func(t *testing.T) {
			broker, bus := startMosquitto(t, ""), newTestBus(t)
			bus.startSidecar(t, broker.address, options)
			for _, name := range []string{"events/a", "store/log"} {
				deliveries := bus.subscribe(t, name)
				publisher, sensor := bus.dial(t), broker.connect(name)
				// A looped copy of either message would arrive before the next message in its direction.
				for i := range 3 {
					exportPayload, importPayload := fmt.Sprint("down ", i), fmt.Sprint("up ", i)
					requireNoError(t, publisher.Publish(t.Context(), name, []byte(exportPayload)))
					sensor.expectPublish(name, exportPayload)
					expectPayloads(t, deliveries, exportPayload)
					sensor.publish(name, importPayload)
					sensor.expectPublish(name, importPayload)
					expectPayloads(t, deliveries, importPayload)
				}
			}
		})
	}
}

func TestOneSidecarDoesNotImportAnothersExports(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	bus.startSidecar(t, broker.address, sidecar.Options{ClientID: "in"})
	bus.startSidecar(t, broker.address, sidecar.Options{ClientID: "out", Imports: []string{"other/#"}, Exports: []string{"events/a"}})
	deliveries := bus.subscribe(t, "events/#")
	sensor := broker.connect("events/a")
	requireNoError(t, bus.dial(t).Publish(t.Context(), "events/a", []byte("down")))
	exported := sensor.expectPublish("events/a", "down")
	sensor.send(&paho.Publish{
		Topic: "events/b", Payload: []byte("derived"), Properties: &paho.PublishProperties{User: exported.Properties.User},
	})
	expectPayloads(t, deliveries, "down", "derived")
}

func TestRetainedMessagesAreImportedOnce(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	deliveries := bus.subscribe(t, "events/#")
	sensor := broker.connect()
	instance := bus.startSidecar(t, broker.address, sidecar.Options{})
	sensor.send(&paho.Publish{Topic: "events/state", Payload: []byte("on"), Retain: true})
	expectPayloads(t, deliveries, "on")
	requireNoError(t, instance.stop())

	bus.startSidecar(t, broker.address, sidecar.Options{})
	sensor.publish("events/other", "next")
	expectPayloads(t, deliveries, "next")
	expectPayloads(t, bus.subscribe(t, "events/state"), "on")
}

func TestQueueMessageWithNoSubscriberStaysQueued(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	// The session has earlier subscriptions that the broker would count as consumers of the queue.
	for _, earlierImports := range [][]string{nil, {"+/out/#"}} {
		requireNoError(t, bus.startSidecar(t, broker.address, sidecar.Options{Imports: earlierImports}).stop())
	}
	instance := bus.startSidecar(t, broker.address, sidecar.Options{Imports: []string{"queues/in"}, Exports: []string{"queues/out"}})
	publisher := bus.dial(t)
	requireNoError(t, publisher.Publish(t.Context(), "queues/out", []byte("first")))
	testkit.WaitUntil(t, "the broker had no subscriber", func() bool { return instance.Stats().Rejected > 0 })

	broker.connect("$share/consumers/queues/out").expectPublish("queues/out", "first")
	requireNoError(t, instance.stop())
	requireNoError(t, publisher.Publish(t.Context(), "queues/out", []byte("second")))
	expectPayloads(t, bus.subscribe(t, "$share/g/queues/out"), "second")
}

// This is why an import may not match an exported queue.
func TestMosquittoCountsANoLocalSubscriptionAsASubscriber(t *testing.T) {
	client := startMosquitto(t, "").connect()
	_, err := client.Subscribe(t.Context(), &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{Topic: "queues/#", QoS: 1, NoLocal: true}}})
	requireNoError(t, err)
	puback, err := client.Publish(t.Context(), &paho.Publish{Topic: "queues/out", QoS: 1})
	requireNoError(t, err)
	if code := reason.Code(puback.ReasonCode); code != reason.Success {
		t.Errorf("a message with no receiver was acknowledged with %v", code)
	}
}

func TestNoQueueMessageIsLostWhenTheSidecarRestarts(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	queueMessages := bus.subscribe(t, "$share/g/queues/jobs")
	producer := broker.connect()
	const countPerRun = 100
	for run := range 4 {
		bus.publishFault.Store(nil)
		if run == 1 {
			bus.setPublishFault(func(*mqttkube.Message) error { return errBusUnavailable })
		}
		instance := bus.startSidecar(t, broker.address, sidecar.Options{})
		for i := range countPerRun {
			if i == countPerRun/2 && run == 2 {
				requireNoError(t, instance.stop())
			}
			producer.publish("queues/jobs", strconv.Itoa(run*countPerRun+i))
		}
		requireNoError(t, instance.stop())
	}
	bus.startSidecar(t, broker.address, sidecar.Options{})
	expectNumbers(t, queueMessages, 4*countPerRun)
}

func TestBacklogLargerThanReceiveMaximumArrivesInOrder(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	requireNoError(t, bus.startSidecar(t, broker.address, sidecar.Options{}).stop())
	stored := bus.subscribe(t, "store/log")
	producer := broker.connect()
	const count = 2500
	for i := range count {
		producer.publish("store/log", strconv.Itoa(i))
	}
	requireNoError(t, bus.startSidecar(t, broker.address, sidecar.Options{}).stop()) // stops while the backlog is being imported
	bus.startSidecar(t, broker.address, sidecar.Options{})
	for i := range count { // a graceful stop causes no duplicates
		expectPayloads(t, stored, strconv.Itoa(i))
	}
}

func TestNothingIsLostWhenTheBrokerRestarts(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	instance := bus.startSidecar(t, broker.address, sidecar.Options{Imports: []string{"queues/in"}, Exports: []string{"queues/out"}})
	queueMessages := bus.subscribe(t, "$share/g/queues/in")
	publisher := bus.dial(t)
	const countPerRun, runCount = 100, 3
	for run := range runCount {
		producer := broker.connect()
		for i := range countPerRun {
			if i == countPerRun/2 { // the broker stops with half of them unacknowledged
				bus.setPublishFault(func(*mqttkube.Message) error { return errBusUnavailable })
			}
			producer.publish("queues/in", strconv.Itoa(run*countPerRun+i))
		}
		broker.stop()
		testkit.WaitUntil(t, "the sidecar was not ready", func() bool { return instance.Ready() != nil })
		bus.publishFault.Store(nil)
		requireNoError(t, publisher.Publish(t.Context(), "queues/out", []byte("job")))
		broker.start()
		broker.connect("queues/out").expectPublish("queues/out", "job")
		testkit.WaitUntil(t, "the queue message was acknowledged", func() bool { return instance.Stats().Exported > uint64(run) })
	}
	expectNumbers(t, queueMessages, runCount*countPerRun)
}

func TestUnroutableImportBlocksNothing(t *testing.T) {
	broker, bus := startMosquitto(t, ""), newTestBus(t)
	bus.setPublishFault(func(m *mqttkube.Message) error {
		if m.Channel == "poison" {
			return reason.Oversize("too large for this bus")
		}
		return nil
	})
	instance := bus.startSidecar(t, broker.address, sidecar.Options{})
	queueMessages := bus.subscribe(t, "$share/g/queues/jobs")
	producer := broker.connect()
	producer.publish("queues/poison", "refused by the bus")
	producer.publish("events//empty-level", "malformed")
	producer.publish("commands/door", "no response topic")
	producer.publish("queues/jobs", "fine")
	expectPayloads(t, queueMessages, "fine")
	requireNoError(t, instance.stop())
	bus.waitForLog(t, "publish.error", 3)
	logCount := strings.Count(bus.readLog(), "publish.error")
	if got := instance.Stats(); got != (sidecar.Stats{Imported: 1, Dropped: 3}) || bus.errorCount.Load() != 3 || logCount != 3 {
		t.Errorf("got %+v, %d errors and %d log records", got, bus.errorCount.Load(), logCount)
	}

	instance = bus.startSidecar(t, broker.address, sidecar.Options{})
	producer.publish("queues/jobs", "later")
	expectPayloads(t, queueMessages, "later")
	if dropped := instance.Stats().Dropped; dropped != 0 {
		t.Errorf("the broker sent %d of them again", dropped)
	}
}

func TestExportThatWouldCauseADisconnectIsSkipped(t *testing.T) {
	broker, bus := startMosquitto(t, "max_packet_size 1000"), newTestBus(t)
	instance := bus.startSidecar(t, broker.address, sidecar.Options{Exports: []string{"events/#"}})
	publisher, sensor := bus.dial(t), broker.connect("events/#")
	for _, p := range []mqttkube.Publication{
		{Topic: []byte("events/tab\there")},
		{Topic: []byte("events" + strings.Repeat("/a", 201))},
		{Topic: []byte("events/a"), Properties: props.Block{}.AppendUser("k", "line\nfeed")},
		{Topic: []byte("events/a"), Payload: make([]byte, 1000)},
		{Topic: []byte("events/a"), Payload: []byte("fine"), Retain: true},
	} {
		requireNoError(t, publisher.Send(t.Context(), p))
	}
	if !sensor.expectPublish("events/a", "fine").Retain {
		t.Error("the retain flag was lost")
	}
	requireNoError(t, instance.stop()) // flushes the sidecar's log
	bus.waitForLog(t, "delivery.error", 4)
	if log := bus.readLog(); strings.Count(log, "delivery.error") != 4 || strings.Contains(log, "disconnected") {
		t.Error("expected four delivery errors and no disconnect")
	}
}

func TestCredentialsAndTLS(t *testing.T) {
	directory := t.TempDir()
	certificate := testcert.New() // self-signed, and used by both the broker and the sidecar
	requireNoError(t, os.WriteFile(filepath.Join(directory, "cert.pem"), []byte(certificate.PEM()), 0o600))
	requireNoError(t, os.WriteFile(filepath.Join(directory, "key.pem"), []byte(certificate.KeyPEM()), 0o600))
	passwordFile := filepath.Join(directory, "passwords")
	if err := exec.Command("mosquitto_passwd", "-b", "-c", passwordFile, "user", "s3cret").Run(); err != nil {
		t.Skipf("this test needs mosquitto and its mosquitto_passwd on the PATH: %v", err)
	}
	broker := startMosquitto(t, fmt.Sprintf(
		"password_file %s\ncafile %[2]s/cert.pem\ncertfile %[2]s/cert.pem\nkeyfile %[2]s/key.pem\nrequire_certificate true",
		passwordFile, directory))
	bus := newTestBus(t)
	tlsConfig := certificate.ClientConfig(certificate)

	requireNoError(t, bus.startSidecar(t, "mqtts://user:s3cret@"+broker.address, sidecar.Options{TLS: tlsConfig}).stop())
	requireNoError(t, bus.startSidecar(t, "mqtts://user:old@"+broker.address, sidecar.Options{TLS: tlsConfig, Password: []byte("s3cret")}).stop())
	err := bus.runSidecar(t, "mqtts://user:wr0ng@"+broker.address, sidecar.Options{TLS: tlsConfig}).waitForResult()
	if !errors.Is(err, reason.NotAuthorized) {
		t.Errorf("a wrong password returned %v", err)
	}
	err = bus.runSidecar(t, "mqtts://user:s3cret@"+broker.address, sidecar.Options{}).waitForResult()
	if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); !untrusted {
		t.Errorf("an unknown authority returned %v", err)
	}
	if log := bus.readLog(); strings.Contains(log, "s3cret") || strings.Contains(log, "wr0ng") {
		t.Error("a password is in the log")
	}
}
