package main

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/DrmagicE/gmqtt"
	"github.com/DrmagicE/gmqtt/config"
	"github.com/DrmagicE/gmqtt/persistence/queue"
	"github.com/DrmagicE/gmqtt/persistence/subscription"
	"github.com/DrmagicE/gmqtt/pkg/codes"
	"github.com/DrmagicE/gmqtt/pkg/packets"
	"github.com/DrmagicE/gmqtt/server"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim/relay"
)

// shim provides gmqtt's hooks, and wraps its memory persistence. README.md explains the design.
type shim struct {
	server.Persistence
	bridge   mqttkube.Bridge
	broker   server.Server
	sessions sync.Map // maps a client id to its *session
	wills    sync.WaitGroup
}

// session wraps the queue of a gmqtt session, because no hook reports packet ids or acknowledgements.
type session struct {
	queue.Store
	shim     *shim
	clientID string
	attach   func() *relay.Client[uint16] // sets conn and client, once for each connection
	conn     server.Client
	client   *relay.Client[uint16]
	handoff  relay.Handoff[*gmqtt.Message]
}

func (s *shim) newHooks() server.Hooks {
	attach := func(c server.Client) *relay.Client[uint16] { return s.getSession(c.ClientOptions().ClientID).attach() }
	return server.Hooks{
		OnMsgArrived: s.publish, OnSubscribe: s.subscribe, OnWillPublish: s.publishWill,
		OnUnsubscribed: func(_ context.Context, c server.Client, filter string) { attach(c).Unsubscribe(filter) },
		OnClosed:       func(_ context.Context, c server.Client, _ error) { attach(c).Detach() },
		OnStop:         func(context.Context) { s.wills.Wait() },
		OnMsgDropped: func(_ context.Context, clientID string, m *gmqtt.Message, err error) {
			s.getSession(clientID).handoff.Drop(m, errors.Is(err, queue.ErrDropQueueFull))
		},
	}
}

func (s *shim) getSession(clientID string) *session {
	value, _ := s.sessions.Load(clientID)
	return value.(*session)
}

func (s *shim) NewQueueStore(c config.Config, notifier queue.Notifier, clientID string) (queue.Store, error) {
	c.MQTT.InflightExpiry = 0 // otherwise a full queue discards messages in flight
	store, err := s.Persistence.NewQueueStore(c, notifier, clientID)
	s.sessions.Store(clientID, &session{Store: store, shim: s, clientID: clientID})
	return s.getSession(clientID), err
}

// publish waits for the bus, because gmqtt acknowledges the message as soon as the hook returns.
func (s *shim) publish(_ context.Context, c server.Client, r *server.MsgArrivedRequest) error {
	m, clientID := r.Message, c.ClientOptions().ClientID
	if !relay.IsBusTopic(m.Topic) {
		return nil
	}
	r.Drop()
	s.broker.RetainedService().Remove(m.Topic) // gmqtt retains a message before the hook runs
	p, err := newPublication(m)
	if client := s.getSession(clientID).attach(); err == nil {
		client.Publish(p, func(result error) { err = result })
		client.Flush()
	}
	if err != nil && c.Version() != packets.Version5 && m.QoS == 1 { // MQTT 3.1.1 has no failure codes
		c.Close()
	} else if err != nil && c.Version() != packets.Version5 && m.QoS == 2 { // the session would acknowledge a retry as a duplicate
		s.broker.ClientService().TerminateSession(clientID)
	}
	return codes.NewError(byte(reason.Of(err).For(reason.Puback))) // for nil, gmqtt would send 0x10
}

func (s *shim) publishWill(ctx context.Context, clientID string, r *server.WillMsgRequest) {
	if p, err := newPublication(r.Message); err == nil && relay.IsBusTopic(r.Message.Topic) {
		r.Drop()
		s.wills.Go(func() { _ = s.bridge.Publish(ctx, mqttkube.Identity{ClientID: clientID}, p) }) // gmqtt holds its global lock
	}
}

func (s *shim) subscribe(_ context.Context, c server.Client, r *server.SubscribeRequest) error {
	client := s.getSession(c.ClientOptions().ClientID).attach()
	defer client.Start()
	user := decodeUserProperties(cmp.Or(r.Subscribe.Properties, new(packets.Properties)).User)
	for i, filter := range r.Subscribe.Topics {
		if entry := r.Subscriptions[filter.Name]; entry.Error == nil && relay.IsBusTopic(filter.Name) {
			r.Subscribe.Topics[i].RetainHandling = 2 // retained messages come only from the bus
			qos, err := client.Subscribe(newSubscribeOptions(entry.Sub, user), r.ID)
			entry.Sub.QoS = qos
			if err != nil {
				entry.Error = codes.NewError(byte(reason.Of(err).For(reason.Suback)))
			}
		}
	}
	return nil
}

// Init runs under gmqtt's global lock, so the calls to the bus wait for the first use of attach.
func (q *session) Init(options *queue.InitOptions) error {
	q.attach = sync.OnceValue(func() *relay.Client[uint16] {
		conn, stored := q.shim.broker.ClientService().GetClient(q.clientID), q.shim.broker.SubscriptionService().(subscription.Store)
		q.conn, q.client = conn, relay.NewClient(context.Background(), q.shim.bridge, relay.Options[uint16]{
			Identity: mqttkube.Identity{ClientID: q.clientID}, V311: conn.Version() != packets.Version5,
			ReceiveMaximum: int(conn.ClientOptions().MaxInflight), Deliver: q.deliver, Disconnect: func(error) { conn.Close() },
		}, q.client)
		for _, sub := range subscription.GetClientSubscriptions(stored, q.clientID, subscription.TypeAll) {
			if filter := sub.GetFullTopicName(); relay.IsBusTopic(filter) && !q.client.Restore(newSubscribeOptions(sub, nil), sub.ID) {
				_ = stored.Unsubscribe(q.clientID, filter)
			}
		}
		q.client.Start()
		return q.client
	})
	return q.Store.Init(options)
}

func (q *session) deliver(_ *relay.Client[uint16], m *mqttkube.Received) error {
	p, _ := m.Properties.Decode() // the gateway has validated the block
	out := &gmqtt.Message{Topic: m.Topic, Payload: m.Payload, QoS: m.QoS, Retained: m.Retain, MessageExpiry: uint32(m.Expiry.Seconds()),
		ContentType: p.ContentType, ResponseTopic: p.ResponseTopic, CorrelationData: p.CorrelationData}
	if p.UTF8Payload {
		out.PayloadFormat = packets.PayloadFormatString
	}
	if m.SubscriptionID != 0 {
		out.SubscriptionIdentifier = []uint32{m.SubscriptionID}
	}
	for _, user := range p.User {
		out.UserProperties = append(out.UserProperties, packets.UserProperty{K: []byte(user.Key), V: []byte(user.Value)})
	}
	return q.handoff.Deliver(out, m, func() error { return q.Add(&queue.Elem{MessageWithID: &queue.Publish{Message: out}}) })
}

// Read assigns packet ids to the messages that gmqtt sends next.
func (q *session) Read(packetIDs []packets.PacketID) ([]*queue.Elem, error) {
	start, client := time.Now(), q.attach()
	elements, err := q.Store.Read(packetIDs)
	for _, element := range elements {
		q.handoff.Take(element.MessageWithID.(*queue.Publish).Message, func(m *mqttkube.Received) error {
			element.At = start.Add(-m.Expiry - time.Second/2) // gmqtt sends start - At as the expiry interval
			if m.QoS == 0 {
				return nil
			}
			return client.Track(element.ID(), m)
		})
	}
	return elements, err
}

// Remove is called for PUBACK, PUBCOMP and a failing PUBREC.
func (q *session) Remove(packetID packets.PacketID) error {
	client := q.attach()
	defer client.Settle(packetID, reason.Of(relay.TakeAckError(q.conn.Connection(), packetID)))
	return q.Store.Remove(packetID)
}

// Clean is called when the session ends.
func (q *session) Clean() error {
	q.client.Close()
	q.handoff.Close()
	q.shim.sessions.Delete(q.clientID)
	return q.Store.Clean()
}

func newPublication(m *gmqtt.Message) (mqttkube.Publication, error) {
	block, err := props.Properties{UTF8Payload: m.PayloadFormat == packets.PayloadFormatString, ContentType: m.ContentType,
		ResponseTopic: m.ResponseTopic, CorrelationData: m.CorrelationData, User: decodeUserProperties(m.UserProperties)}.Block()
	return mqttkube.Publication{Topic: []byte(m.Topic), Payload: m.Payload, Properties: block, QoS: m.QoS, Retain: m.Retained,
		Expiry: time.Duration(m.MessageExpiry) * time.Second}, err
}

func newSubscribeOptions(sub *gmqtt.Subscription, user []props.UserProperty) mqttkube.SubscribeOptions {
	return mqttkube.SubscribeOptions{Filter: sub.GetFullTopicName(), QoS: sub.QoS, NoLocal: sub.NoLocal,
		RetainAsPublished: sub.RetainAsPublished, RetainHandling: sub.RetainHandling, Properties: user}
}

func decodeUserProperties(pairs []packets.UserProperty) (user []props.UserProperty) {
	for _, pair := range pairs {
		user = append(user, props.UserProperty{Key: string(pair.K), Value: string(pair.V)})
	}
	return user
}
