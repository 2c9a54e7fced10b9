package relay_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

const queueFilter = "$share/g/queues/jobs"

// connection tracks each message under its payload.
type connection struct {
	*relay.Client[string]
	t         *testing.T
	delivered chan string
	causes    chan error
}

func runWithGateway(t *testing.T, test func(t *testing.T, gateway *mqttkube.Gateway)) {
	synctest.Test(t, func(t *testing.T) {
		bus := embedded.InMemory(embedded.Options{})
		gateway, err := mqttkube.New(bus, mqttkube.Options{})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = errors.Join(gateway.Shutdown(context.Background()), bus.Close()) })
		test(t, gateway)
	})
}

func openConnection(t *testing.T, gateway *mqttkube.Gateway, options relay.Options[string], previous *relay.Client[string]) *connection {
	c := &connection{t: t, delivered: make(chan string, 100), causes: make(chan error, 10)}
	options.Identity.ClientID = "client"
	options.Disconnect = func(cause error) { c.causes <- cause }
	options.Deliver = func(client *relay.Client[string], m *mqttkube.Received) error {
		text := string(m.Payload)
		if m.Dup {
			text += "(dup)"
		}
		err := client.Track(string(m.Payload), m)
		if err == nil {
			c.delivered <- text
		}
		return err
	}
	c.Client = relay.NewClient(t.Context(), gateway, options, previous)
	t.Cleanup(c.Close)
	return c
}

func (c *connection) subscribeAndStart(filter string) {
	c.t.Helper()
	if qos, err := c.Subscribe(mqttkube.SubscribeOptions{Filter: filter, QoS: 1}, 0); qos != 1 || err != nil {
		c.t.Fatalf("Subscribe(%q) = %d, %v", filter, qos, err)
	}
	c.Start()
}

func (c *connection) publishPayloads(topic string, payloads ...string) {
	for _, payload := range payloads {
		c.Publish(mqttkube.Publication{Topic: []byte(topic), Payload: []byte(payload), QoS: 1}, func(err error) {
			if err != nil {
				c.t.Errorf("Publish(%q): %v", topic, err)
			}
		})
	}
	c.Flush()
}

func (c *connection) expectDeliveries(expected string) {
	c.t.Helper()
	synctest.Sleep(time.Second) // longer than the first Nack delay
	var actual []string
	for len(c.delivered) > 0 {
		actual = append(actual, <-c.delivered)
	}
	if !slices.Equal(actual, strings.Fields(expected)) {
		c.t.Fatalf("delivered %q, expected %q", actual, expected)
	}
}

func TestIsBusTopic(t *testing.T) {
	for name, expected := range map[string]bool{
		"events/a": true, "store/a": true, "queues/a": true, "commands/a": true, "queries/a": true, queueFilter: true,
		"$serve/commands/a": true, "$reply/c/#": true, "": false, "#": false, "+/a": false, "eventsx/a": false,
		"$SYS/a": false, "$share/g/a": false, "$share/events": false,
	} {
		if relay.IsBusTopic(name) != expected {
			t.Errorf("IsBusTopic(%q) = %t", name, !expected)
		}
	}
}

func TestDeliveriesWaitForStartAndReceiveMaximum(t *testing.T) {
	runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
		c := openConnection(t, gateway, relay.Options[string]{ReceiveMaximum: 2}, nil)
		c.subscribeAndStart("store/a")
		if _, err := c.Subscribe(mqttkube.SubscribeOptions{Filter: "events/a", QoS: 1}, 0); err != nil {
			t.Fatal(err)
		}
		c.publishPayloads("events/a", "1")
		c.expectDeliveries("")
		c.publishPayloads("store/a", "2", "3", "4")
		c.Start()
		c.expectDeliveries("1 2")
		c.subscribeAndStart("store/a") // keeps the backlog
		c.Settle("1", reason.Success)
		c.expectDeliveries("3")
		if !c.Unsubscribe("store/a") || c.Unsubscribe("store/a") {
			t.Error("expected only the first Unsubscribe to return true")
		}
		c.Settle("2", reason.Success)
		c.expectDeliveries("")
	})
}

func TestQueueMessageIsRequeuedUntilAcknowledged(t *testing.T) {
	runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
		first := openConnection(t, gateway, relay.Options[string]{}, nil)
		first.subscribeAndStart(queueFilter)
		first.publishPayloads("queues/jobs", "1")
		first.expectDeliveries("1")
		first.Settle("1", reason.Unspecified)
		first.expectDeliveries("1")
		second := openConnection(t, gateway, relay.Options[string]{}, first.Client)
		first.Close() // has no effect after the takeover
		second.Restore(mqttkube.SubscribeOptions{Filter: queueFilter, QoS: 1}, 0)
		second.Start()
		second.expectDeliveries("1")
		if first.Settle("1", reason.Success) || !second.Settle("1", reason.Success) {
			t.Error("expected only the second connection to settle the message")
		}
		second.Close()
		third := openConnection(t, gateway, relay.Options[string]{}, nil)
		third.subscribeAndStart(queueFilter)
		third.expectDeliveries("")
	})
}

func TestResumedSession(t *testing.T) {
	for expected, options := range map[string]relay.Options[string]{
		"3": {}, "1(dup) 2(dup) 3": {Resend: true}, "": {Identity: mqttkube.Identity{Username: "other"}},
	} {
		runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
			first := openConnection(t, gateway, relay.Options[string]{Resend: options.Resend}, nil)
			first.subscribeAndStart("store/a")
			first.publishPayloads("store/a", "1", "2")
			first.expectDeliveries("1 2")
			first.Detach()
			first.publishPayloads("store/a", "3")
			second := openConnection(t, gateway, options, first.Client)
			second.Restore(mqttkube.SubscribeOptions{Filter: "store/a", QoS: 1}, 0)
			second.Start()
			second.expectDeliveries(expected)
			if tracked := second.Settle("1", reason.Success); tracked != (expected != "") {
				t.Errorf("Settle = %t after the deliveries %q", tracked, expected)
			}
		})
	}
}

func TestV311Refusals(t *testing.T) {
	runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
		c := openConnection(t, gateway, relay.Options[string]{V311: true}, nil)
		for _, filter := range []string{queueFilter, "$serve/commands/a"} {
			options := mqttkube.SubscribeOptions{Filter: filter, QoS: 1}
			if _, err := c.Subscribe(options, 0); !errors.Is(err, reason.ImplementationSpecific) || c.Restore(options, 0) {
				t.Errorf("Subscribe(%q) = %v, or Restore kept the filter", filter, err)
			}
		}
		var codes []reason.Code
		for _, topic := range []string{"queues/jobs", "commands/a", "store/a"} {
			c.Publish(mqttkube.Publication{Topic: []byte(topic), Payload: []byte("1"), QoS: 1}, func(err error) { codes = append(codes, reason.Of(err)) })
		}
		c.Flush()
		if expected := []reason.Code{reason.Success, reason.ImplementationSpecific, reason.Success}; !slices.Equal(codes, expected) {
			t.Errorf("codes = %v, expected %v", codes, expected)
		}
	})
}

func TestGatewayDisconnectsClient(t *testing.T) {
	runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
		c := openConnection(t, gateway, relay.Options[string]{}, nil)
		c.subscribeAndStart("events/a")
		gateway.Disconnect("client")
		if cause := <-c.causes; !errors.Is(cause, reason.AdministrativeAction) {
			t.Errorf("cause = %v, expected AdministrativeAction", cause)
		}
	})
}

func TestSessionsAndDelayedWill(t *testing.T) {
	runWithGateway(t, func(t *testing.T, gateway *mqttkube.Gateway) {
		observer := openConnection(t, gateway, relay.Options[string]{}, nil)
		observer.subscribeAndStart("events/will")
		var sessions relay.Sessions[int, string]
		connectAndFail := func(conn int, resume bool, payload string) {
			sessions.Connect(t.Context(), gateway, conn, resume, relay.Options[string]{Identity: mqttkube.Identity{ClientID: "device"}})
			sessions.Get(conn).PublishWill(mqttkube.Publication{Topic: []byte("events/will"), Payload: []byte(payload), QoS: 1}, time.Minute)
			sessions.End(conn, false)
		}
		connectAndFail(1, false, "canceled")
		connectAndFail(2, true, "replaced")
		observer.expectDeliveries("")
		connectAndFail(3, false, "delayed")
		observer.expectDeliveries("replaced")
		synctest.Sleep(time.Minute)
		observer.expectDeliveries("delayed")

		sessions.End(3, true)
		var result error
		sessions.Get(3).Publish(mqttkube.Publication{Topic: []byte("events/will")}, func(err error) { result = err })
		if code := sessions.Get(3).SubackCode(0, result); code != 0x80 {
			t.Errorf("a publish after End has code %#x, expected 0x80", code)
		}
	})
}
