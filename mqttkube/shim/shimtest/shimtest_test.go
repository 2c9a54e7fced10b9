package shimtest_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

// fault holds hooks that make package server violate the contract of a host. The zero value changes nothing.
type fault struct {
	editInfo      func(*mqttkube.ClientInfo)
	deliver       func(*faultyOutbox, *mqttkube.Delivery) error
	acknowledge   func(*faultyOutbox, mqttkube.Ack)
	ackEarly      bool
	leakGoroutine bool
}

type faultyConnector struct {
	mqttkube.Connector
	fault
	testEnded <-chan struct{}
}

func (c faultyConnector) Connect(ctx context.Context, info mqttkube.ClientInfo, outbox mqttkube.Outbox) (*mqttkube.Session, error) {
	if c.editInfo != nil {
		c.editInfo(&info)
	}
	if c.leakGoroutine {
		go func() { <-c.testEnded }()
	}
	wrapped := &faultyOutbox{Outbox: outbox, fault: c.fault}
	session, err := c.Connector.Connect(ctx, info, wrapped)
	wrapped.session = session
	return session, err
}

type faultyOutbox struct {
	mqttkube.Outbox
	fault
	session         *mqttkube.Session
	delayedDelivery *mqttkube.Delivery
	delayedAck      *mqttkube.Ack
}

func (o *faultyOutbox) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	if o.deliver == nil {
		return o.Outbox.Deliver(deliveries)
	}
	for i := range deliveries {
		if err := o.deliver(o, &deliveries[i]); err != nil {
			return i, err
		}
	}
	return len(deliveries), nil
}

func (o *faultyOutbox) forwardDelivery(d *mqttkube.Delivery) error {
	_, err := o.Outbox.Deliver([]mqttkube.Delivery{*d})
	return err
}

func (o *faultyOutbox) Acknowledge(a mqttkube.Ack) {
	if o.acknowledge == nil {
		o.Outbox.Acknowledge(a)
		return
	}
	o.acknowledge(o, a)
}

// earlyAckListener returns sockets that acknowledge an MQTT 5 publish as soon as it is read.
type earlyAckListener struct{ net.Listener }

func (l earlyAckListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	return earlyAckSocket{Conn: socket}, err
}

type earlyAckSocket struct{ net.Conn }

func (s earlyAckSocket) Read(buffer []byte) (int, error) {
	n, err := s.Conn.Read(buffer)
	var p mqttkube.Publication
	if frame, size, _ := packet.Next(buffer[:n], 0); size == n && frame.Type == packet.TypePublish {
		if _, err := packet.DecodePublish(packet.V5, frame, &p); err == nil && p.QoS > 0 {
			ackType := reason.Puback + reason.Packet(p.QoS-1)
			_, _ = s.Write(packet.Encoder{Version: packet.V5}.Ack(nil, mqttkube.Ack{Packet: ackType, ID: p.ID}))
		}
	}
	return n, err
}

func (f fault) newHarness(t *testing.T) shimtest.Harness {
	return shimtest.Harness{Host: func(gateway mqttkube.Connector, listener net.Listener) (func(context.Context) error, error) {
		if f.ackEarly {
			listener = earlyAckListener{Listener: listener}
		}
		return startServer(faultyConnector{Connector: gateway, fault: f, testEnded: t.Context().Done()}, listener)
	}}
}

func editDeliveries(edit func(*mqttkube.Delivery)) fault {
	return fault{deliver: func(o *faultyOutbox, d *mqttkube.Delivery) error {
		edited := *d
		edit(&edited)
		return o.forwardDelivery(&edited)
	}}
}

func editClientInfo(edit func(*mqttkube.ClientInfo)) fault { return fault{editInfo: edit} }

// detectedByTimeout is the expectedText of a fault that the kit detects only when a wait times out.
const detectedByTimeout = ""

var faultyHosts = []struct {
	name, detectedBy, expectedText string
	fault                          fault
}{
	{"acknowledges early", "acks/after-bus-accepts/v5", "expected *packets.Pingresp", fault{ackEarly: true}},
	{"acknowledges refusals", "refusals/bus-unavailable/v5", `is 0x00 "", expected 0x80`, fault{
		acknowledge: func(o *faultyOutbox, a mqttkube.Ack) { o.Outbox.Acknowledge(mqttkube.Ack{Packet: a.Packet, ID: a.ID}) },
	}},
	{"reorders acknowledgements", "acks/refusal-in-order", "got PUBACK 2", fault{acknowledge: func(o *faultyOutbox, a mqttkube.Ack) {
		if o.delayedAck == nil {
			o.delayedAck = &a
			return
		}
		o.Outbox.Acknowledge(a)
		o.Outbox.Acknowledge(*o.delayedAck)
		o.delayedAck = nil
	}}},
	{"reorders deliveries", "acks/order/v5", `got "8" on "events/p", expected "7"`, fault{
		deliver: func(o *faultyOutbox, d *mqttkube.Delivery) error {
			if string(d.Payload) == "7" {
				o.delayedDelivery = &mqttkube.Delivery{Topic: d.Topic, Payload: []byte("7"), ID: d.ID, QoS: d.QoS}
				return nil
			}
			err := o.forwardDelivery(d)
			if string(d.Payload) == "8" {
				err = errors.Join(err, o.forwardDelivery(o.delayedDelivery))
			}
			return err
		},
	}},
	{"drops a delivery", "acks/order/v311", `got "301" on "events/p", expected "300"`, fault{
		deliver: func(o *faultyOutbox, d *mqttkube.Delivery) error {
			if string(d.Payload) == "300" {
				return nil
			}
			return o.forwardDelivery(d)
		},
	}},
	{"delivers twice", "options/replaced", "the delivery to", fault{deliver: func(o *faultyOutbox, d *mqttkube.Delivery) error {
		return errors.Join(o.forwardDelivery(d), o.forwardDelivery(d))
	}}},
	{"acknowledges queue messages itself", "queues/timeout-to-other-consumer", detectedByTimeout, fault{
		deliver: func(o *faultyOutbox, d *mqttkube.Delivery) error {
			go func(id uint16) { o.session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: id}) }(d.ID)
			return o.forwardDelivery(d)
		},
	}},
	{"drops properties", "properties/preserved", "ContentType", editDeliveries(func(d *mqttkube.Delivery) { d.Properties = nil })},
	{"drops identifiers", "options/identifiers", "by identifier", editDeliveries(func(d *mqttkube.Delivery) { d.SubscriptionID = 0 })},
	{"clears the DUP flag", "flow/resume-larger-window", "DUP false", editDeliveries(func(d *mqttkube.Delivery) { d.Dup = false })},
	{"ignores Receive Maximum", "flow/resume-larger-window", "expected no delivery",
		editClientInfo(func(i *mqttkube.ClientInfo) { i.ReceiveMaximum = 0 })},
	{"discards sessions", "sessions/persistent/v5", "is not present", editClientInfo(func(i *mqttkube.ClientInfo) { i.CleanStart = true })},
	{"ignores wills", "wills/refused/v311", "the will was accepted", editClientInfo(func(i *mqttkube.ClientInfo) { i.Will = nil })},
	{"leaks goroutines", "sessions/takeover/v5", detectedByTimeout, fault{leakGoroutine: true}},
}

func TestKitDetectsFaultyHosts(t *testing.T) {
	for _, host := range faultyHosts {
		t.Run(host.name, func(t *testing.T) {
			t.Parallel()
			if err := shimtest.Check(t, fault{}.newHarness(t), host.detectedBy); err != nil {
				t.Errorf("the host fails without a fault: %v", err)
			}
			h := host.fault.newHarness(t)
			if host.expectedText == detectedByTimeout {
				h.Patience = 3 * time.Second
			}
			if err := shimtest.Check(t, h, host.detectedBy); err == nil || !strings.Contains(err.Error(), host.expectedText) {
				t.Errorf("%s returned %v, expected a failure that contains %q", host.detectedBy, err, host.expectedText)
			}
		})
	}
}

func TestHostStartErrorIsReturned(t *testing.T) {
	startErr := errors.New("no license")
	h := shimtest.Harness{Host: func(mqttkube.Connector, net.Listener) (func(context.Context) error, error) { return nil, startErr }}
	if err := shimtest.Check(t, h, "wills/delay-canceled"); !errors.Is(err, startErr) {
		t.Errorf("got %v, expected the host's error", err)
	}
}
