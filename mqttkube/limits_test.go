package mqttkube_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func tryConnect(gateway *mqttkube.Gateway, info mqttkube.ClientInfo) reason.Code {
	_, err := gateway.Connect(context.Background(), info, new(testClient))
	return reason.Of(err)
}

func TestBadOptionsNameTheirField(t *testing.T) {
	bus := newBus(t, embedded.Options{})
	for expected, options := range map[string]mqttkube.Options{
		"Limits.SessionBytes":   {Limits: mqttkube.Limits{SessionBytes: -1}},
		"Limits.Inflight":       {Limits: mqttkube.Limits{Inflight: 65536}},
		"RequestTimeout":        {RequestTimeout: -time.Second},
		"default pattern":       {Mapper: topic.Mapper{Default: topic.Queues}},
		"presence channel":      {PresenceChannel: "a b"},
		"such as mqtt.presence": {PresenceChannel: "events/presence"},
	} {
		if _, err := mqttkube.New(bus, options); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("the error %v does not name %s", err, expected)
		}
	}
}

func TestCountLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			Limits: mqttkube.Limits{Clients: 2, OfflineSessions: 1, Subscriptions: 2},
		})
		a := connectClient(t, gateway, mqttkube.ClientInfo{ID: "a", SessionExpiry: time.Minute}, "x", "y")
		b := connectClient(t, gateway, mqttkube.ClientInfo{ID: "b"})
		expectEqual(t, "a third subscription", reason.Of(a.subscribe(mqttkube.Subscription{Filter: "z"})), reason.QuotaExceeded)
		expectEqual(t, "a repeated subscription", a.subscribe(mqttkube.Subscription{Filter: "x"}), nil)
		expectEqual(t, "a long filter", reason.Of(b.subscribe(mqttkube.Subscription{Filter: "$reply/b/" + strings.Repeat("x", 2040)})), reason.QuotaExceeded)
		expectEqual(t, "a third client", tryConnect(gateway, mqttkube.ClientInfo{ID: "c"}), reason.QuotaExceeded)
		expectEqual(t, "a takeover at the limit", tryConnect(gateway, mqttkube.ClientInfo{ID: "b"}), reason.Success)

		a.Detach(nil)
		persistent := mqttkube.ClientInfo{ID: "c", SessionExpiry: time.Minute}
		expectEqual(t, "a second stored session", tryConnect(gateway, persistent), reason.QuotaExceeded)
		time.Sleep(time.Minute + time.Second)
		expectEqual(t, "the same once the first has expired", tryConnect(gateway, persistent), reason.Success)
	})
}

func TestReceiveMaximumFromTheClient(t *testing.T) {
	for _, names := range [][]string{{"store/s", "store/s", "store/s"}, {"store/s", "events/e", "events/e"}} {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{})
			gateway := newGateway(t, bus, mqttkube.Options{Limits: mqttkube.Limits{ReceiveMaximum: 2}})
			v5, v3 := connectClient(t, gateway, mqttkube.ClientInfo{ID: "v5"}), connectClient(t, gateway, mqttkube.ClientInfo{ID: "v3", V311: true})
			synctest.Wait()
			release := bus.blockPublishes()
			for _, p := range []*testClient{v5, v3} {
				go p.Publish(p.newPublication(names[0], "1"), p.newPublication(names[1], "2"), p.newPublication(names[2], "3"))
			}
			expectEqual(t, "MQTT 5's disconnect code", v5.disconnectCode(), reason.ReceiveMaximumExceeded)
			expectAcks(t, v3)
			release()
			expectEqual(t, "MQTT 3.1.1's acknowledgements", v3.publishAndGetCodes(), make([]reason.Code, 3))
		})
	}
}

func TestStalledBusBlocksThePublisher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		reader, p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader"}, "store/s"), connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"})
		synctest.Wait()
		release, accepted := bus.blockPublishes(), make(chan bool, 40)
		go func() {
			for range cap(accepted) {
				p.Publish(mqttkube.Publication{Topic: []byte("store/s"), Payload: make([]byte, 1<<20)})
				accepted <- true
			}
		}()
		synctest.Wait()
		expectEqual(t, "MiB accepted while the bus stalls", len(accepted), 8)
		release()
		expectEqual(t, "messages", len(reader.acknowledgeAll()), cap(accepted))
	})
}

func TestPublishCallsBeforeWaitBeforeItBlocks(t *testing.T) {
	newStorePublication := func(qos byte, id uint16, size int) mqttkube.Publication {
		return mqttkube.Publication{Topic: []byte("store/s"), Payload: make([]byte, size), QoS: qos, ID: id}
	}
	// In each case, only the last publish has to wait.
	for name, publications := range map[string][]mqttkube.Publication{
		"a full batcher":      {newStorePublication(0, 0, 4<<20), newStorePublication(0, 0, 4<<20), newStorePublication(0, 0, 1)},
		"the Receive Maximum": {newStorePublication(1, 1, 1), newStorePublication(1, 2, 1), newStorePublication(1, 3, 1)},
		"a QoS 2 repeat":      {newStorePublication(2, 1, 1), newStorePublication(2, 1, 1)},
		"a session's drain":   {newStorePublication(1, 1, 1), newStorePublication(0, 0, 1)},
	} {
		synctest.Test(t, func(t *testing.T) {
			bus, beforeWaitCalls := newBus(t, embedded.Options{}), make(chan bool, 10)
			gateway := newGateway(t, bus, mqttkube.Options{Limits: mqttkube.Limits{ReceiveMaximum: 2}})
			p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", V311: true, BeforeWait: func() { beforeWaitCalls <- true }})
			synctest.Wait()
			release, last := bus.blockPublishes(), len(publications)-1
			p.Publish(publications[:last]...)
			if name == "a session's drain" {
				go p.Drain(t.Context())
			}
			synctest.Wait()
			expectEqual(t, name+": early BeforeWait calls", len(beforeWaitCalls), 0)
			go func() {
				<-beforeWaitCalls
				release()
			}()
			p.Publish(publications[last])
		})
	}
}

func TestPublishCallsBeforeWaitBeforeALongFanOut(t *testing.T) {
	gateway, callCount := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), 0
	p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", BeforeWait: func() { callCount++ }})
	for range 100 {
		connectClient(t, gateway, mqttkube.ClientInfo{}, "a")
	}
	p.Publish(p.newPublication("a", "small"), p.newPublication("a//b", "refused and logged"))
	expectEqual(t, "BeforeWait calls", callCount, 0)
	p.Publish(p.newPublication("a", strings.Repeat("x", 60_000)))
	expectEqual(t, "BeforeWait calls", callCount, 1)
}

func TestQoS2ResentWhileTheOriginalIsInProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		reader := connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader"}, "store/s")
		info := mqttkube.ClientInfo{ID: "p", SessionExpiry: time.Minute}
		once := mqttkube.Publication{Topic: []byte("store/s"), Payload: []byte("once"), QoS: 2, ID: 9}
		synctest.Wait()
		release := bus.blockPublishes()
		connectClient(t, gateway, info).Publish(once)
		resumed := connectClient(t, gateway, info)
		go resumed.Publish(once)
		expectAcks(t, resumed)
		release()
		expectAcks(t, resumed, describeAck(reason.Pubrec, 9, reason.Success))
		expectEqual(t, "messages", reader.acknowledgeAll(), []string{"once"})
	})
}

func TestPacketIDsWrapAroundAnUnacknowledgedDelivery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", ReceiveMaximum: 2}, "e")
		p.Publish(p.newPublication("e", "held"))
		held := p.takeDeliveries()[0].ID
		for range 70_000 {
			p.Publish(p.newPublication("e", "next"))
			if got := p.deliveries; len(got) != 1 || got[0].ID == held || got[0].ID == 0 {
				t.Fatalf("got %+v while id %d is held", got, held)
			}
			p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: p.deliveries[0].ID})
			p.deliveries, p.acks = p.deliveries[:0], p.acks[:0]
		}
	})
}

func TestRefusalsAreLoggedAtABoundedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "forged\nlevel=ERROR"})
		for range 1000 {
			p.Publish(p.newPublication("a//"+kilobyte, "secret payload"))
		}
		time.Sleep(time.Second)
		p.Publish(p.newPublication("a//b", "secret payload"))
		synctest.Wait()

		lines := strings.Split(strings.TrimSpace(log.String()), "\n")
		expectEqual(t, "lines", len(lines), 51)
		for _, expected := range []string{"msg=publish.error", `client="forged\nlevel=ERROR"`, "topic=a//b", "code=144", "suppressed=950"} {
			if !strings.Contains(lines[50], expected) {
				t.Errorf("%s is missing from %s", expected, lines[50])
			}
		}
		if strings.Contains(log.String(), "secret") || strings.Contains(log.String(), kilobyte) {
			t.Error("the log holds a payload or a whole long topic")
		}
	})
}

func TestShutdownReturnsAtItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		gateway := newGateway(t, bus, mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"}, "$reply/p/r")
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "device"}, "$serve/commands/c")
		request := p.newPublication("commands/c", "")
		request.Properties, _ = props.Properties{ResponseTopic: "$reply/p/r"}.Block()
		p.mustPublish(t, request)
		bus.blockPublishes()
		p.Publish(p.newPublication("store/s", "stalled"))

		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if err := gateway.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("Shutdown returned %v", err)
		}
		for _, code := range p.publishAndGetCodes() {
			expectEqual(t, "the stalled publish", code, reason.Unspecified)
		}
		expectEqual(t, "replies", len(p.takeDeliveries()), 1)
		expectEqual(t, "the disconnect code", p.disconnectCode(), reason.ServerShuttingDown)
		expectEqual(t, "a late client", tryConnect(gateway, mqttkube.ClientInfo{ID: "late"}), reason.ServerShuttingDown)
	})
}

// slowWriter takes a second for each write.
type slowWriter struct{ bytes.Buffer }

func (w *slowWriter) Write(data []byte) (int, error) {
	time.Sleep(time.Second)
	return w.Buffer.Write(data)
}

func TestSlowLogHandlerDelaysNoClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log slowWriter
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		start := time.Now()
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"}, "e", queueFilter)
		p.setDeliverError(reason.PacketTooLarge)
		p.mustPublish(t, p.newPublication("e", ""), p.newPublication(queueTopic, ""))
		expectEqual(t, "codes", p.publishAndGetCodes(p.newPublication("a//b", "")), []reason.Code{reason.TopicNameInvalid})
		expectEqual(t, "SUBACK", reason.Of(p.subscribe(mqttkube.Subscription{Filter: "a//b"})), reason.TopicFilterInvalid)
		expectEqual(t, "CONNACK", tryConnect(gateway, mqttkube.ClientInfo{ID: "\x00"}), reason.ClientIDInvalid)
		p.Detach(reason.ProtocolError)
		expectEqual(t, "time spent", time.Since(start), 0)

		expectEqual(t, "Shutdown", gateway.Shutdown(t.Context()), nil)
		expectEqual(t, "records written by the end of Shutdown", strings.Count(log.String(), "\n"), 6)
	})
}

func TestOfflineSessionLimitHoldsWhenClientsDisconnect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			Logger: slog.New(slog.NewTextHandler(&log, nil)), Limits: mqttkube.Limits{OfflineSessions: 2},
		})
		watcher := connectClient(t, gateway, mqttkube.ClientInfo{ID: "watcher"}, "will")
		var clients []*testClient
		for i := range 50 {
			will := &mqttkube.Publication{Topic: []byte("will")}
			clients = append(clients, connectClient(t, gateway, mqttkube.ClientInfo{ID: strconv.Itoa(i), SessionExpiry: time.Hour, Will: will, WillDelay: time.Hour}))
		}
		for _, client := range clients {
			client.Detach(reason.Unspecified)
		}
		expectEqual(t, "wills of the discarded sessions", len(watcher.acknowledgeAll()), 48)
		expectEqual(t, "log records", strings.Count(log.String(), "msg=session.error"), 48)
		expectEqual(t, "gauges", gateway.Stats(), mqttkube.Stats{Connections: 1, OfflineSessions: 2})
		resumed := connectClient(t, gateway, mqttkube.ClientInfo{ID: "0", SessionExpiry: time.Hour})
		expectEqual(t, "session present", resumed.Terms().SessionPresent, true)
		expectEqual(t, "gauges", gateway.Stats(), mqttkube.Stats{Connections: 2, OfflineSessions: 1})
	})
}

func TestSessionGaugesStayInRangeDuringConnects(t *testing.T) {
	const clientCount = 4
	gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{OfflineSessions: 2}})
	var workers sync.WaitGroup
	for worker := range 2 * clientCount { // two for each client id, so that they take each other over
		workers.Go(func() {
			for i := range 500 {
				info := mqttkube.ClientInfo{ID: strconv.Itoa(worker % clientCount), SessionExpiry: time.Duration(i%2) * time.Hour}
				if session, err := gateway.Connect(t.Context(), info, new(testClient)); err == nil {
					session.Detach(nil)
				}
				if s := gateway.Stats(); s.OfflineSessions < 0 || s.OfflineSessions > 2 || s.Connections < 0 || s.Connections > clientCount {
					t.Errorf("the gauges are %+v", s)
					return
				}
			}
		})
	}
	workers.Wait()
	expectEqual(t, "connections", gateway.Stats().Connections, 0)
}
