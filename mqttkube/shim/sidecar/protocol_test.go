package sidecar_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// fakeBroker is a broker whose packets the test sends and reads one at a time.
type fakeBroker struct {
	t        testing.TB
	listener net.Listener
	conn     net.Conn
}

var singleImport = []string{"queues/in/#"}

func newFakeBroker(t testing.TB) *fakeBroker {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return &fakeBroker{t: t, listener: listener}
}

// runSidecar also closes the connection at the end of the test, so that the sidecar does not wait to disconnect gracefully.
func (b *fakeBroker) runSidecar(bus *testBus, exports ...string) runningSidecar {
	instance := bus.runSidecar(b.t, b.listener.Addr().String(), sidecar.Options{Imports: singleImport, Exports: exports})
	b.t.Cleanup(func() {
		b.listener.Close()
		b.conn.Close()
	})
	return instance
}

// accept closes the previous connection and accepts the next. It answers CONNECT with connack, and SUBSCRIBE with subackCode.
func (b *fakeBroker) accept(connack packets.Connack, subackCode byte) {
	b.t.Helper()
	if b.conn != nil {
		b.conn.Close()
	}
	var err error
	b.conn, err = b.listener.Accept()
	requireNoError(b.t, err)
	requireNoError(b.t, b.conn.SetDeadline(time.Now().Add(testkit.Timeout)))
	if connect := expectPacket[*packets.Connect](b); connect.CleanStart {
		b.t.Fatal("the session is not persistent")
	}
	b.send(&connack)
	if connack.ReasonCode == 0 {
		b.send(&packets.Suback{PacketID: expectPacket[*packets.Subscribe](b).PacketID, Reasons: []byte{subackCode}})
	}
}

func (b *fakeBroker) send(packet packets.Packet) {
	b.t.Helper()
	_, err := packet.WriteTo(b.conn)
	requireNoError(b.t, err)
}

func (b *fakeBroker) publish(id uint16, name, payload string) {
	b.send(&packets.Publish{PacketID: id, QoS: 1, Topic: name, Payload: []byte(payload)})
}

func (b *fakeBroker) expectAcks(ids ...uint16) {
	b.t.Helper()
	for _, expected := range ids {
		if got := expectPacket[*packets.Puback](b).PacketID; got != expected {
			b.t.Fatalf("got the PUBACK for %d, expected %d", got, expected)
		}
	}
}

// expectPacket returns the next packet, which must be a P. It first responds to any PINGREQ and UNSUBSCRIBE packets.
func expectPacket[P packets.Packet](b *fakeBroker) P {
	b.t.Helper()
	for {
		packet, err := packets.ReadPacket(b.conn)
		requireNoError(b.t, err)
		switch content := packet.Content.(type) {
		case P:
			return content
		case *packets.Pingreq:
			b.send(new(packets.Pingresp))
		case *packets.Unsubscribe:
			b.send(&packets.Unsuback{PacketID: content.PacketID, Reasons: make([]byte, len(content.Topics))})
		default:
			b.t.Fatalf("got %v, expected a %T", packet, *new(P))
		}
	}
}

var resumedConnack = packets.Connack{SessionPresent: true}

func TestImportIsAcknowledgedOnlyAfterTheBusAcceptsIt(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	bus.setPublishFault(func(m *mqttkube.Message) error {
		if m.Channel == "in.full" {
			return reason.QuotaExceeded
		}
		return nil
	})
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	broker.publish(1, "queues/in/a", "taken")
	broker.publish(2, "queues/in/full", "refused")
	broker.publish(3, "queues/in/a", "behind it")
	broker.expectAcks(1)
	testkit.WaitUntil(t, "it was retried", func() bool { return bus.errorCount.Load() >= 3 })
	instance.cancel()
	expectPacket[*packets.Disconnect](broker)
}

func TestRetriesKeepTheOrder(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	var calls atomic.Int32
	bus.setPublishFault(func(*mqttkube.Message) error {
		if n := calls.Add(1); n%70 < 3 && n < 700 {
			return errBusUnavailable
		}
		return nil
	})
	queueMessages := bus.subscribe(t, "$share/g/queues/in/a")
	broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	const count = 300
	for i := range count {
		broker.publish(uint16(i+1), "queues/in/a", strconv.Itoa(i))
	}
	for i := range count {
		broker.expectAcks(uint16(i + 1))
	}
	// This bus fails parts of a batch, so some messages also arrive early; each must arrive in order as well.
	for expected := 0; expected < count; {
		if string(testkit.Receive(t, queueMessages).Payload) == strconv.Itoa(expected) {
			expected++
		}
	}
}

func TestImportIsNotAcknowledgedOnALaterConnection(t *testing.T) {
	for name, connack := range map[string]packets.Connack{"resumed": resumedConnack, "session lost": {}} {
		t.Run(name, func(t *testing.T) {
			broker, bus := newFakeBroker(t), newTestBus(t)
			entered, release := make(chan struct{}), make(chan struct{})
			blockFirstPublish := sync.OnceFunc(func() {
				close(entered)
				<-release
			})
			bus.setPublishFault(func(*mqttkube.Message) error {
				blockFirstPublish()
				return nil
			})
			queueMessages := bus.subscribe(t, "$share/g/queues/in/a")
			broker.runSidecar(bus)
			broker.accept(packets.Connack{}, 1)
			broker.publish(7, "queues/in/a", "old")
			testkit.Receive(t, entered)

			broker.accept(connack, 1)
			close(release)
			broker.publish(8, "queues/in/a", "new")
			broker.expectAcks(8)
			expectPayloads(t, queueMessages, "old")
		})
	}
}

func TestBacklogIsImportedAfterTheBrokerLosesTheSession(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	bus.setPublishFault(func(*mqttkube.Message) error { return errBusUnavailable })
	queueMessages := bus.subscribe(t, "$share/g/queues/in/a")
	broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	broker.publish(1, "queues/in/a", "only copy")
	testkit.WaitUntil(t, "the bus refused it", func() bool { return bus.errorCount.Load() > 0 })
	broker.accept(packets.Connack{}, 1)
	bus.publishFault.Store(nil)
	expectPayloads(t, queueMessages, "only copy")
}

func TestExpiredImportIsDropped(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	bus.setPublishFault(func(*mqttkube.Message) error { return errBusUnavailable })
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	broker.send(&packets.Publish{PacketID: 1, QoS: 1, Topic: "queues/in/a", Properties: &packets.Properties{MessageExpiry: new(uint32(1))}})
	broker.expectAcks(1)
	if got := instance.Stats(); got != (sidecar.Stats{Dropped: 1}) {
		t.Errorf("got %+v", got)
	}
	bus.waitForLog(t, "expired", 1)
}

// blockingWriter blocks each Write until release is closed.
type blockingWriter struct {
	io.Writer
	release <-chan struct{}
}

func (w blockingWriter) Write(p []byte) (int, error) {
	<-w.release
	return w.Writer.Write(p)
}

func TestBlockedLogHandlerDelaysOnlyTheEndOfRun(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	release := make(chan struct{})
	unblockLog := sync.OnceFunc(func() { close(release) })
	defer unblockLog()
	instance := bus.runSidecar(t, broker.listener.Addr().String(), sidecar.Options{
		Imports: singleImport, Exports: []string{"events/out"},
		Logger: slog.New(slog.NewTextHandler(blockingWriter{Writer: bus, release: release}, nil)),
	})
	for range 2 { // the second connection follows a disconnect and a lost session, which are both logged
		broker.accept(packets.Connack{}, 1)
		broker.publish(1, "queues/in/a", "imported")
		broker.expectAcks(1)
		instance.waitUntilReady(t)
	}
	requireNoError(t, bus.dial(t).Publish(t.Context(), "events/out", []byte("rejected")))
	broker.send(&packets.Puback{PacketID: expectPacket[*packets.Publish](broker).PacketID, ReasonCode: byte(reason.NotAuthorized)})
	instance.cancel()
	expectPacket[*packets.Disconnect](broker)
	broker.conn.Close()

	unblockLog()
	requireNoError(t, instance.waitForResult())
	for _, message := range []string{"sidecar.connected", "sidecar.disconnected", "sidecar.session_lost", "export.error"} {
		if !strings.Contains(bus.readLog(), message) {
			t.Errorf("Run returned before %s was written to the log", message)
		}
	}
}

func TestFullBacklogPausesReadingAndRunStillReturns(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	bus.setPublishFault(func(*mqttkube.Message) error { return errBusUnavailable })
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(t)
	requireNoError(t, broker.conn.SetWriteDeadline(time.Now().Add(time.Second)))
	large := packets.Publish{QoS: 1, Topic: "queues/in/a", Payload: make([]byte, 1<<20)}
	sentCount := 0
	for err := error(nil); err == nil && sentCount < 200; sentCount++ {
		large.PacketID++
		_, err = large.WriteTo(broker.conn)
	}
	if sentCount > 100 {
		t.Errorf("the sidecar read %d MiB while the bus accepted none", sentCount)
	}
	instance.cancel()
	broker.conn.Close()
	requireNoError(t, instance.waitForResult())
}

func TestOnlyASuccessPubackRemovesAQueueMessage(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	publisher := bus.dial(t)
	requireNoError(t, publisher.Publish(t.Context(), "queues/out", []byte("job")))
	instance := broker.runSidecar(bus, "queues/out")
	broker.accept(packets.Connack{}, 1)
	expectPacket[*packets.Publish](broker)
	broker.accept(resumedConnack, 1) // no PUBACK at all
	for _, code := range []reason.Code{reason.NoMatchingSubscribers, reason.QuotaExceeded, reason.Success} {
		export := expectPacket[*packets.Publish](broker)
		if export.Topic != "queues/out" || string(export.Payload) != "job" {
			t.Fatalf("got %v", export)
		}
		broker.send(&packets.Puback{PacketID: export.PacketID, ReasonCode: byte(code)})
	}
	instance.cancel()
	expectPacket[*packets.Disconnect](broker)
	broker.conn.Close()
	requireNoError(t, instance.waitForResult())
	if got := instance.Stats(); got != (sidecar.Stats{Exported: 1, Rejected: 2}) {
		t.Errorf("got %+v", got)
	}
	requireNoError(t, publisher.Publish(t.Context(), "queues/out", []byte("next")))
	expectPayloads(t, bus.subscribe(t, "$share/g/queues/out"), "next")
	if offlineCount := bus.gateway.Stats().OfflineSessions; offlineCount != 0 {
		t.Errorf("%d sessions remain on the gateway", offlineCount)
	}
}

func TestStoredExportsWaitForTheBrokerWithinItsReceiveMaximum(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	instance := broker.runSidecar(bus, "store/log")
	publisher := bus.dial(t)
	connack := packets.Connack{SessionPresent: true, Properties: &packets.Properties{ReceiveMaximum: new(uint16(1))}}
	broker.accept(connack, 1)
	instance.waitUntilReady(t)
	const count = 5
	for i := range count {
		requireNoError(t, publisher.Publish(t.Context(), "store/log", []byte(strconv.Itoa(i))))
	}
	expectPacket[*packets.Publish](broker)
	broker.accept(connack, 1)
	for i := range count {
		stored := expectPacket[*packets.Publish](broker)
		if string(stored.Payload) != strconv.Itoa(i) {
			t.Fatalf("got %q, expected %d", stored.Payload, i)
		}
		broker.publish(1, "queues/in/a", "its PUBACK shows that no other export was sent")
		broker.expectAcks(1)
		broker.send(&packets.Puback{PacketID: stored.PacketID})
	}
}

func TestStoppingRespondsToPendingRequests(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	_, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: topic.Queries, Channel: "slow"},
		func(context.Context, *mqttkube.Message, func(mqttkube.Response)) {})
	requireNoError(t, err)
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(t)
	for id, responseTopic := range []string{"no/#", "back"} {
		broker.send(&packets.Publish{
			PacketID: uint16(id + 1), QoS: 1, Topic: "queries/slow", Properties: &packets.Properties{ResponseTopic: responseTopic},
		})
	}
	broker.expectAcks(1, 2)
	instance.cancel()
	response := expectPacket[*packets.Publish](broker)
	if response.Topic != "back" || !strings.Contains(response.String(), "shutting down") {
		t.Errorf("got %v", response)
	}
	broker.send(&packets.Puback{PacketID: response.PacketID})
	expectPacket[*packets.Disconnect](broker)
}

func TestRejectedRequestGetsAnErrorResponseAndBlocksNothing(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	_, err := bus.Respond(t.Context(), mqttkube.Source{Pattern: topic.Queries, Channel: "silent"},
		func(context.Context, *mqttkube.Message, func(mqttkube.Response)) {})
	requireNoError(t, err)
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(t)
	for _, c := range []struct{ request, errorText string }{
		{"queries/silent", ""}, {"queries/silent", ""}, {"queries/silent", "too many requests"}, {"queries//silent", "empty"},
	} {
		broker.send(&packets.Publish{
			PacketID: 1, QoS: 1, Topic: c.request, Properties: &packets.Properties{ResponseTopic: "back", CorrelationData: []byte("c")},
		})
		if c.errorText != "" {
			response := expectPacket[*packets.Publish](broker)
			if p := response.Properties; response.Topic != "back" || string(p.CorrelationData) != "c" || len(p.User) != 2 ||
				!strings.Contains(p.User[0].Value, c.errorText) || p.User[1] != (packets.User{Key: "kubemq-executed", Value: "false"}) {
				t.Errorf("got %v, expected an error response with %q", response, c.errorText)
			}
		}
		broker.expectAcks(1)
	}
}

func TestRejectedRequestAtQoS0GetsAnErrorResponse(t *testing.T) {
	broker, bus := newFakeBroker(t), newTestBus(t)
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(t)
	broker.send(&packets.Publish{Topic: "queries//price", Properties: &packets.Properties{ResponseTopic: "back"}})
	if response := expectPacket[*packets.Publish](broker); response.Topic != "back" || !strings.Contains(response.String(), "empty") {
		t.Errorf("got %v, expected an error response", response)
	}
}

func TestPermanentErrorEndsRunOnlyBeforeTheFirstConnection(t *testing.T) {
	deniedConnack := packets.Connack{ReasonCode: byte(reason.BadCredentials)}
	for _, c := range []struct {
		connack    packets.Connack
		subackCode reason.Code
		expected   reason.Code
	}{
		{deniedConnack, 0, reason.BadCredentials},
		{packets.Connack{}, reason.NotAuthorized, reason.NotAuthorized},
		{packets.Connack{}, 0, reason.QoSNotSupported},
	} {
		broker, bus := newFakeBroker(t), newTestBus(t)
		instance := broker.runSidecar(bus)
		broker.accept(packets.Connack{ReasonCode: byte(reason.ServerBusy)}, 0)
		broker.accept(c.connack, byte(c.subackCode))
		if err := instance.waitForResult(); !errors.Is(err, c.expected) {
			t.Errorf("got %v, expected %v", err, c.expected)
		}
	}

	broker, bus := newFakeBroker(t), newTestBus(t)
	instance := broker.runSidecar(bus)
	broker.accept(packets.Connack{}, 1)
	instance.waitUntilReady(t)
	broker.accept(deniedConnack, 0)
	broker.accept(resumedConnack, 1)
	instance.waitUntilReady(t)
	requireNoError(t, bus.gateway.Shutdown(t.Context()))
	if err := instance.waitForResult(); !errors.Is(err, reason.ServerShuttingDown) {
		t.Errorf("with the gateway closed, got %v", err)
	}
}
