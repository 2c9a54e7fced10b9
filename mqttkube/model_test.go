package mqttkube_test

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	modelAckTimeout = 30 * time.Second
	modelExpiry     = 100 * time.Second
	queueTopic      = "queues/jobs"
)

var modelFilters = map[string]string{"events/e": "events/e", "store/s": "store/s", queueTopic: "$share/g/" + queueTopic}

// model is a simple reference implementation of the guarantees of MQTT and of the patterns.
type model struct {
	bus      *faultyBus
	gateway  *mqttkube.Gateway
	sessions map[string]*modelSession
	replaced []*testClient
	// queueMessages holds the payloads that no consumer has acknowledged within the timeout.
	queueMessages map[string]bool
	serial        int
}

type modelSession struct {
	conn       *testClient // nil while offline
	window     int
	persistent bool
	full       bool
	expiresAt  time.Time
	subscribed map[string]bool
	// pending holds the payloads that are not yet delivered, by topic.
	pending map[string][]string
	// inflight were delivered on this connection, and needResend on an earlier one.
	inflight, needResend []modelDelivery
	// qos2IDs are the packet ids of QoS 2 publishes that await PUBREL.
	qos2IDs []uint16
}

type modelDelivery struct {
	id             uint16
	topic, payload string
	// leasedUntil is set for a queue message.
	leasedUntil time.Time
}

func (d modelDelivery) isLeased() bool { return time.Now().Before(d.leasedUntil) }

func TestSessionAgainstModel(t *testing.T) {
	rapidtest.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			m := &model{bus: newBus(t, embedded.Options{}), sessions: map[string]*modelSession{}, queueMessages: map[string]bool{}}
			m.bus.remote = rapid.Bool().Draw(t, "remote")
			m.gateway = newGateway(t, m.bus, mqttkube.Options{QueueAckTimeout: modelAckTimeout})
			synctest.Wait()
			step := rapid.SampledFrom([]func(*rapid.T){
				m.connect, m.connect, m.disconnect, m.subscribe, m.subscribe, m.publish, m.publish, m.publish, m.publish,
				m.repeatQoS2Publish, m.acknowledge, m.acknowledge, m.acknowledge, m.toggleFull, m.advanceTime, m.useReplacedConnection,
			})
			for range rapid.IntRange(20, 150).Draw(t, "steps") {
				step.Draw(t, "step")(t)
				m.checkDeliveries(t)
			}
			m.checkFinalState(t)
		})
	})
}

func drawID(t *rapid.T) string { return rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "id") }

// drawOnlineSession draws a session, and connects it if it is offline.
func (m *model) drawOnlineSession(t *rapid.T) *modelSession {
	id := drawID(t)
	if s := m.sessions[id]; s == nil || s.conn == nil {
		m.connectAs(t, id)
		m.checkDeliveries(t)
	}
	return m.sessions[id]
}

func (m *model) connect(t *rapid.T) { m.connectAs(t, drawID(t)) }

func (m *model) connectAs(t *rapid.T, id string) {
	info := mqttkube.ClientInfo{
		ID: id, CleanStart: rapid.IntRange(0, 4).Draw(t, "clean") == 4, ReceiveMaximum: rapid.Uint16Range(1, 4).Draw(t, "window"),
	}
	if rapid.IntRange(0, 4).Draw(t, "transient") < 4 {
		info.SessionExpiry = modelExpiry
	}
	s := m.sessions[id]
	var old *testClient
	if s != nil && s.conn != nil {
		old = s.conn
		m.markOffline(s)
	}
	resumed := s != nil && !info.CleanStart && time.Now().Before(s.expiresAt)
	if !resumed {
		s = &modelSession{subscribed: map[string]bool{}, pending: map[string][]string{}}
		m.sessions[id] = s
	}
	s.conn, s.window, s.persistent, s.full = connectClient(t, m.gateway, info), int(info.ReceiveMaximum), info.SessionExpiry > 0, false
	expectEqual(t, "session present", s.conn.Terms().SessionPresent, resumed)
	if old != nil {
		expectEqual(t, "the old connection's disconnect code", old.disconnectCode(), reason.SessionTakenOver)
	}
}

func (m *model) disconnect(t *rapid.T) {
	s := m.drawOnlineSession(t)
	s.conn.Detach(errors.New("connection reset"))
	m.markOffline(s)
}

func (m *model) markOffline(s *modelSession) {
	m.replaced = append(m.replaced, s.conn)
	s.needResend = append(slices.DeleteFunc(s.inflight, func(d modelDelivery) bool { return d.topic == queueTopic }), s.needResend...)
	s.conn, s.inflight, s.expiresAt = nil, nil, time.Now()
	if s.persistent {
		s.expiresAt = s.expiresAt.Add(modelExpiry)
	}
}

func drawTopic(t *rapid.T) string {
	return rapid.SampledFrom([]string{"events/e", "store/s", queueTopic}).Draw(t, "topic")
}

func (m *model) subscribe(t *rapid.T) {
	s, name := m.drawOnlineSession(t), drawTopic(t)
	expectEqual(t, "SUBACK", reason.Of(s.conn.subscribe(mqttkube.Subscription{Filter: modelFilters[name], QoS: 1})), reason.Success)
	s.subscribed[name] = true
}

func (m *model) publish(t *rapid.T) {
	s := m.drawOnlineSession(t)
	down := rapid.IntRange(0, 7).Draw(t, "down") == 7
	m.bus.down.Store(down)
	defer m.bus.down.Store(false)

	var batch []mqttkube.Publication
	var expected []string
	for range rapid.IntRange(1, 4).Draw(t, "batch") {
		m.serial++
		name, code := drawTopic(t), reason.Success
		if rapid.IntRange(0, 7).Draw(t, "malformed") == 7 {
			name, code = "events//x", reason.TopicNameInvalid
		} else if down {
			code = reason.Unspecified
		}
		p := mqttkube.Publication{
			Topic: []byte(name), Payload: []byte(strconv.Itoa(m.serial)), ID: uint16(m.serial), QoS: rapid.ByteRange(1, 2).Draw(t, "qos"),
		}
		batch, expected = append(batch, p), append(expected, describeAck(reason.Puback+reason.Packet(p.QoS-1), p.ID, code))
		if code == reason.Success {
			m.routeMessage(name, string(p.Payload))
			if p.QoS == 2 {
				s.qos2IDs = append(s.qos2IDs, p.ID)
			}
		}
	}
	s.conn.Publish(batch...)
	expectAcks(t, s.conn, expected...)
}

func (m *model) routeMessage(name, payload string) {
	if name == queueTopic {
		m.queueMessages[payload] = true
		return
	}
	for _, s := range m.sessions {
		if s.subscribed[name] {
			s.pending[name] = append(s.pending[name], payload)
		}
	}
}

func describeAck(packet reason.Packet, id uint16, code reason.Code) string {
	return fmt.Sprintf("packet %d, id %d, %v", packet, id, code)
}

func expectAcks(t testingT, p *testClient, expected ...string) {
	t.Helper()
	var got []string
	for _, a := range p.takeAcks() {
		got = append(got, describeAck(a.Packet, a.ID, reason.Of(a.Err)))
	}
	expectEqual(t, "acknowledgements", got, expected)
}

func (m *model) repeatQoS2Publish(t *rapid.T) {
	s := m.drawOnlineSession(t)
	if len(s.qos2IDs) == 0 {
		return
	}
	id := s.qos2IDs[0]
	s.qos2IDs = s.qos2IDs[1:]
	s.conn.Publish(mqttkube.Publication{Topic: []byte(drawTopic(t)), Payload: []byte("a repeat"), ID: id, QoS: 2})
	s.conn.Session.Acknowledge(mqttkube.Ack{Packet: reason.Pubrel, ID: id}, mqttkube.Ack{Packet: reason.Pubrel, ID: id})
	expectAcks(t, s.conn, describeAck(reason.Pubrec, id, 0), describeAck(reason.Pubcomp, id, 0), describeAck(reason.Pubcomp, id, reason.PacketIDNotFound))
}

func (m *model) acknowledge(t *rapid.T) {
	s := m.drawOnlineSession(t)
	if len(s.inflight) == 0 {
		return
	}
	i := rapid.IntRange(0, len(s.inflight)-1).Draw(t, "delivery")
	d := s.inflight[i]
	s.inflight = slices.Delete(s.inflight, i, i+1)
	ack := mqttkube.Ack{Packet: reason.Puback, ID: d.id}
	if rapid.IntRange(0, 3).Draw(t, "reject") == 3 {
		ack.Err = reason.Unspecified
	} else if d.isLeased() {
		delete(m.queueMessages, d.payload)
	}
	s.conn.Session.Acknowledge(ack)
	m.checkDeliveries(t)
	s.conn.Session.Acknowledge(ack) // a repeat settles nothing
}

func (m *model) toggleFull(t *rapid.T) {
	s := m.drawOnlineSession(t)
	s.full = !s.full
	if s.full {
		s.conn.setDeliverError(mqttkube.ErrFull)
	} else {
		s.conn.setDeliverError(nil)
	}
}

// advanceTime sleeps one second at a time, so that the time of a delivery is known to within a second.
func (m *model) advanceTime(t *rapid.T) {
	for range rapid.SampledFrom([]int{1, 7, 32, 103}).Draw(t, "seconds") {
		time.Sleep(time.Second)
		m.checkDeliveries(t)
	}
}

func (m *model) useReplacedConnection(t *rapid.T) {
	if len(m.replaced) == 0 {
		return
	}
	p := m.replaced[rapid.IntRange(0, len(m.replaced)-1).Draw(t, "replaced")]
	p.Publish(p.newPublication(drawTopic(t), "from a replaced connection"))
	for id := range uint16(8) {
		p.Session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: id})
	}
	p.Unsubscribe("events/e")
	p.Detach(nil)
	expectAcks(t, p)
	expectEqual(t, "deliveries to a replaced connection", len(p.takeDeliveries()), 0)
}

// checkDeliveries compares the new deliveries with the pending ones.
func (m *model) checkDeliveries(t *rapid.T) {
	for _, id := range []string{"a", "b", "c"} {
		s := m.sessions[id]
		if s == nil || s.conn == nil {
			continue
		}
		for _, d := range s.conn.takeDeliveries() {
			m.checkDelivery(t, s, d)
		}
		if pending := len(s.needResend) + len(s.pending["events/e"]) + len(s.pending["store/s"]); len(s.inflight) > s.window {
			t.Fatalf("%s has %d deliveries in flight, over its Receive Maximum of %d", id, len(s.inflight), s.window)
		} else if pending > 0 && len(s.inflight) < s.window && !s.full {
			t.Fatalf("%s has send quota, but has not received %v and %v", id, s.needResend, s.pending)
		}
		expectEqual(t, id+"'s disconnection", s.conn.disconnectCode(), reason.Success)
	}
}

func (m *model) checkDelivery(t *rapid.T, s *modelSession, d mqttkube.Delivery) {
	got := modelDelivery{id: d.ID, topic: d.Topic, payload: string(d.Payload)}
	if slices.ContainsFunc(s.inflight, func(other modelDelivery) bool { return other.id == d.ID }) {
		t.Fatalf("packet id %d is in use", d.ID)
	}
	expectEqual(t, "DUP", d.Dup, len(s.needResend) > 0)
	switch pending := s.pending[d.Topic]; {
	case d.Dup:
		expectEqual(t, "the resent delivery", fmt.Sprint(got), fmt.Sprint(s.needResend[0]))
		s.needResend = s.needResend[1:]
	case d.Topic == queueTopic:
		if !m.queueMessages[got.payload] || m.isLeased(got.payload) {
			t.Fatalf("queue message %s is already acknowledged or leased", got.payload)
		}
		got.leasedUntil = time.Now().Add(modelAckTimeout)
	case len(pending) == 0 || pending[0] != got.payload:
		t.Fatalf("got %v, expected the first of %v", got, pending)
	default:
		s.pending[d.Topic] = pending[1:]
	}
	s.inflight = append(s.inflight, got)
}

// isLeased allows for the second by which the model may have seen a delivery late.
func (m *model) isLeased(payload string) bool {
	for _, s := range m.sessions {
		for _, d := range s.inflight {
			if d.payload == payload && time.Until(d.leasedUntil) > time.Second {
				return true
			}
		}
	}
	return false
}

// checkFinalState checks that exactly the unacknowledged queue messages remain, and that nothing else is buffered.
func (m *model) checkFinalState(t *rapid.T) {
	for _, s := range m.sessions {
		if s.conn != nil {
			s.conn.Detach(nil)
		}
	}
	time.Sleep(modelExpiry)
	synctest.Wait()
	expectEqual(t, "the final gauges", m.gateway.Stats(), mqttkube.Stats{})
	left := map[string]bool{}
	for _, payload := range connectClient(t, m.gateway, mqttkube.ClientInfo{ID: "last"}, modelFilters[queueTopic]).acknowledgeAll() {
		left[payload] = true
	}
	expectEqual(t, "messages left in the queue", left, m.queueMessages)
}
