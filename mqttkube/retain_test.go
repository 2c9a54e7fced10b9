package mqttkube_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func (p *testClient) newRetainedPublication(name, payload string) mqttkube.Publication {
	m := p.newPublication(name, payload)
	m.Retain = true
	return m
}

// readRetainedOnNewGateway subscribes on a new gateway, which loads its retained messages from the bus.
func readRetainedOnNewGateway(t testingT, bus mqttkube.Backend, filter string) []string {
	return connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "reader"}, filter).acknowledgeAll()
}

func appendToRetainLog(t testingT, bus mqttkube.Backend, body []byte) {
	batch := []mqttkube.Message{{Channel: "mqttkube_x2F_retained", Payload: body, Native: &mqttkube.Native{}}}
	expectEqual(t, "errors", len(bus.Publish(context.Background(), topic.Store, batch)), 0)
}

func TestRetainedOutlivesTheStoresRetention(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{StoreAge: time.Hour})
		p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "p"})
		newGateway(t, bus, mqttkube.Options{}) // it renews at the same moments
		expiring := p.newRetainedPublication("c", "brief")
		expiring.Expiry = time.Hour
		p.mustPublish(t, p.newRetainedPublication("a", "old"), p.newRetainedPublication("b", "cleared"), expiring)
		time.Sleep(5 * time.Hour)
		p.mustPublish(t, p.newRetainedPublication("b", ""), p.newRetainedPublication("d", "new"))
		time.Sleep(5 * time.Hour)
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus, "#"), []string{"old", "new"})
	})
}

func TestBusyRetainedTopicDoesNotEvictAnIdleOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{StoreBytes: 24 << 20})
		p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "p"})
		p.mustPublish(t, p.newRetainedPublication("quiet", "still here"))
		for range 120 {
			p.mustPublish(t, p.newRetainedPublication("busy", strings.Repeat(kilobyte, 500)))
		}
		expectEqual(t, "retained", readRetainedOnNewGateway(t, bus, "quiet"), []string{"still here"})
	})
}

func TestRenewalDoesNotOverwriteAConcurrentChange(t *testing.T) {
	for payload, expected := range map[string][]string{"": nil, "new": {"new"}} {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{StoreAge: time.Hour})
			slowBus := &faultyBus{Bus: bus.Bus}
			slow := newGateway(t, slowBus, mqttkube.Options{})
			writer := connectClient(t, slow, mqttkube.ClientInfo{ID: "writer"})
			writer.mustPublish(t, writer.newRetainedPublication("a", "old"))
			release := slowBus.blockPublishes()
			time.Sleep(30 * time.Minute) // the renewal is now blocked in Publish

			other := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "other"})
			other.mustPublish(t, other.newRetainedPublication("a", payload))
			release()
			synctest.Wait()
			expectEqual(t, "retained on the renewing gateway", connectClient(t, slow, mqttkube.ClientInfo{ID: "reader"}, "a").acknowledgeAll(), expected)
			expectEqual(t, "retained on a new gateway", readRetainedOnNewGateway(t, bus, "a"), expected)
		})
	}
}

func TestRetainedLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ok, full = reason.Success, reason.QuotaExceeded
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{RetainedMessages: 2, RetainedBytes: 1000}})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"}, "#")
		expiring := p.newRetainedPublication("c", "6")
		expiring.Expiry = time.Minute
		expectEqual(t, "codes", p.publishAndGetCodes(
			p.newRetainedPublication("a", "1"), p.newRetainedPublication("b", "2"), p.newRetainedPublication("c", "3"), p.newRetainedPublication("a", "4"),
			p.newRetainedPublication("a", kilobyte), p.newRetainedPublication("b", ""), expiring,
		), []reason.Code{ok, ok, full, ok, full, ok, ok})
		expectEqual(t, "live messages", p.acknowledgeAll(), []string{"1", "2", "4", "", "6"})
		time.Sleep(time.Minute)
		p.mustPublish(t, p.newRetainedPublication("d", "replaces the expired one"))
		expectEqual(t, "count", gateway.Stats().RetainedMessages, 2)
	})
}

func TestManyRetainedArePacedByTheClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count, window = 100_000, 500
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"})
		for i := 0; i < count; {
			var batch []mqttkube.Publication
			for ; len(batch) < 1000; i++ {
				batch = append(batch, p.newRetainedPublication(fmt.Sprintf("site/%d/%d", i/100, i%100), "v"))
			}
			p.mustPublish(t, batch...)
		}
		reader := connectClient(t, gateway, mqttkube.ClientInfo{ID: "reader", ReceiveMaximum: window}, "#")
		expectEqual(t, "in-flight deliveries", len(reader.deliveries), window)
		if held := gateway.Stats().HeldBytes; held > 16*count {
			t.Errorf("%d bytes are held for the replay", held)
		}
		expectEqual(t, "all", len(reader.acknowledgeAll()), count)
		expectEqual(t, "one", len(connectClient(t, gateway, mqttkube.ClientInfo{ID: "one"}, "site/7/7").acknowledgeAll()), 1)
		expectEqual(t, "a column", len(connectClient(t, gateway, mqttkube.ClientInfo{ID: "column"}, "site/+/7/#").acknowledgeAll()), count/100)
	})
}

func TestRetainedFormatVersion1Opens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		record, err := os.ReadFile("testdata/retained-v1.bin")
		expectEqual(t, "error", err, nil)
		bus := newBus(t, embedded.Options{})
		appendToRetainLog(t, bus, []byte("not a record"))
		appendToRetainLog(t, bus, record)
		got := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "reader"}, "#").takeDeliveries()
		block, _ := props.Properties{ContentType: "text/plain"}.Block()
		expectEqual(t, "deliveries", got, []mqttkube.Delivery{{
			Topic: "home/Guest Room", Payload: []byte("21.5"), Properties: block, ID: 1, QoS: 1, Retain: true, Stable: true,
		}})
	})
}

func TestNewerRetainedFormatIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := newBus(t, embedded.Options{})
		appendToRetainLog(t, bus, []byte("MKR\x02 from the future"))
		p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "p"}, "a")
		expectEqual(t, "codes", p.publishAndGetCodes(p.newRetainedPublication("a", "1"), p.newPublication("a", "2")), []reason.Code{reason.ImplementationSpecific, reason.Success})
		expectEqual(t, "messages", p.acknowledgeAll(), []string{"2"})
	})
}

func FuzzRetainedRecord(f *testing.F) {
	record, err := os.ReadFile("testdata/retained-v1.bin")
	expectEqual(f, "error", err, nil)
	f.Add(record)
	f.Add(record[:12])
	f.Fuzz(func(t *testing.T, body []byte) {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{})
			appendToRetainLog(t, bus, body)
			for _, d := range connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "reader"}, "#").takeDeliveries() {
				if _, err := d.Properties.Decode(); err != nil || !props.Legal(d.Topic) || strings.ContainsAny(d.Topic, "+#") {
					t.Fatalf("an illegal delivery: %+v", d)
				}
			}
		})
	})
}

func FuzzStartProperty(f *testing.F) {
	for _, seed := range []string{"new", " First ", "last", "seq:2", "seq:0", "time:2000-01-01T00:00:00Z", "time:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, start string) {
		synctest.Test(t, func(t *testing.T) {
			p := connectClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), mqttkube.ClientInfo{ID: "p"})
			p.mustPublish(t, p.newPublication("store/s", "1"), p.newPublication("store/s", "2"))
			err := p.subscribe(mqttkube.Subscription{Filter: "store/s", Properties: []props.UserProperty{{Key: props.KeyStart, Value: start}}})
			got := strings.Join(p.acknowledgeAll(), "")
			if code := reason.Of(err); !strings.HasSuffix("12", got) || err != nil && (got != "" || code != reason.ImplementationSpecific) {
				t.Fatalf("SUBACK %v, and then %q", code, got)
			}
		})
	})
}

func TestRetainedBytesTrackHeapUsage(t *testing.T) {
	for name, c := range map[string]struct {
		id, levels string
		values     int
	}{
		"a long client id":        {strings.Repeat(kilobyte, 20), "", 200},
		"eight levels of its own": {"p", strings.Repeat("/a", 7), 3000},
		"three levels of its own": {"p", "/a/a", 3000},
		"a deep topic":            {"p", strings.Repeat("/a", 200), 200},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				bus := newBus(t, embedded.Options{})
				p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: c.id})
				for first := 0; first < c.values; first += 200 {
					var batch []mqttkube.Publication
					for i := range 200 {
						batch = append(batch, p.newRetainedPublication(fmt.Sprint(first+i, c.levels), "x"))
					}
					p.mustPublish(t, batch...)
				}
				before := measureLiveHeap()
				second := newGateway(t, bus, mqttkube.Options{})
				synctest.Wait()
				if heapBytes, counted := measureLiveHeap()-before, second.Stats().RetainedBytes; heapBytes > 2*counted {
					t.Fatalf("the values take %d bytes, and count as %d", heapBytes, counted)
				}
			})
		})
	}
}

func TestClearingARetainedMessageKeepsOtherChannels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"})
		names := []string{"a/b", "a/c", "a", "a/d/e/f", "a/d/e", "a/d/e/f/g"}
		for _, name := range names {
			p.mustPublish(t, p.newRetainedPublication(name, name))
		}
		for i, name := range names {
			expectEqual(t, "retained", connectClient(t, gateway, mqttkube.ClientInfo{ID: "all"}, "#").acknowledgeAll(), names[i:])
			expectEqual(t, name, connectClient(t, gateway, mqttkube.ClientInfo{ID: "one"}, name).acknowledgeAll(), []string{name})
			p.mustPublish(t, p.newRetainedPublication(name, ""))
		}
		expectEqual(t, "bytes at the end", gateway.Stats().RetainedBytes, 0)
	})
}

func TestRefusedRetainedPublishIsRolledBack(t *testing.T) {
	for _, payloads := range [][]string{{"new"}, {""}, {"first", "", "last"}, {"new", ""}} {
		for _, previous := range [][]string{nil, {"old"}} {
			for _, rollbackFails := range []bool{false, true} {
				t.Run(fmt.Sprintf("%q over %q, rollback fails %v", payloads, previous, rollbackFails), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) { testRollback(t, previous, payloads, rollbackFails) })
				})
			}
		}
	}
}

func testRollback(t *testing.T, previous, payloads []string, rollbackFails bool) {
	bus := newBus(t, embedded.Options{})
	gateway, otherGateway := newGateway(t, bus, mqttkube.Options{}), newGateway(t, bus.Bus, mqttkube.Options{})
	p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"})
	for _, payload := range previous {
		p.mustPublish(t, p.newRetainedPublication("a", payload))
	}
	var batch []mqttkube.Publication
	for _, payload := range payloads {
		batch = append(batch, p.newRetainedPublication("a", payload))
	}
	bus.refusesEvents.Store(true)
	bus.failsAfterEvents.Store(rollbackFails)
	expected := reason.NotAuthorized
	if rollbackFails {
		expected = reason.Unspecified // the outcome is unknown until the bus is back
	}
	expectEqual(t, "codes", p.publishAndGetCodes(batch...), slices.Repeat([]reason.Code{expected}, len(batch)))
	if rollbackFails {
		bus.down.Store(false)
		time.Sleep(2 * time.Second)
	}
	for _, g := range []*mqttkube.Gateway{gateway, otherGateway, newGateway(t, bus.Bus, mqttkube.Options{})} {
		expectEqual(t, "retained", connectClient(t, g, mqttkube.ClientInfo{ID: "reader"}, "a").acknowledgeAll(), previous)
	}
}

func TestRollbackDoesNotOverwriteALaterChange(t *testing.T) {
	for payload, expected := range map[string][]string{"": nil, "later": {"later"}} {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{})
			p := connectClient(t, newGateway(t, bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "p"})
			p.mustPublish(t, p.newRetainedPublication("a", "old"))
			bus.refusesEvents.Store(true)
			bus.failsAfterEvents.Store(true)
			expectEqual(t, "codes", p.publishAndGetCodes(p.newRetainedPublication("a", "refused")), []reason.Code{reason.Unspecified})

			other := connectClient(t, newGateway(t, bus.Bus, mqttkube.Options{}), mqttkube.ClientInfo{ID: "other"})
			other.mustPublish(t, other.newRetainedPublication("a", payload))
			bus.down.Store(false)
			time.Sleep(2 * time.Second)
			expectEqual(t, "retained", readRetainedOnNewGateway(t, bus.Bus, "a"), expected)
		})
	}
}
