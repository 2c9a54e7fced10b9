package mqttkube_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// observedDelivery is a delivery, and the function that settles it.
type observedDelivery struct {
	mqttkube.Delivery
	settle func(success bool)
}

// gatewayDriver performs one client's operations through Connector or through Bridge.
type gatewayDriver interface {
	publish(batch []mqttkube.Publication) []reason.Code
	subscribe(s mqttkube.Subscription) (qos byte, code reason.Code)
	unsubscribe(filter string)
	// takeDeliveries returns the new deliveries, by the ID of their subscription.
	takeDeliveries() map[uint32][]observedDelivery
}

type connectorDriver struct{ client *testClient }

func (d connectorDriver) publish(batch []mqttkube.Publication) []reason.Code {
	d.client.takeAcks() // the PUBREL packets for QoS 2 deliveries
	batch = slices.Clone(batch)
	for i := range batch {
		batch[i].ID = d.client.newPublication("", "").ID
	}
	return d.client.publishAndGetCodes(batch...)
}

func (d connectorDriver) subscribe(s mqttkube.Subscription) (byte, reason.Code) {
	defer d.client.Ready()
	grant := d.client.Subscribe(context.Background(), s)[0]
	return grant.QoS, reason.Of(grant.Err)
}

func (d connectorDriver) unsubscribe(filter string) { d.client.Unsubscribe(filter) }

func (d connectorDriver) takeDeliveries() map[uint32][]observedDelivery {
	result := map[uint32][]observedDelivery{}
	for _, delivery := range d.client.takeDeliveries() {
		settle := func(success bool) {
			acks := []mqttkube.Ack{{Packet: reason.Puback, ID: delivery.ID}, {Packet: reason.Pubcomp, ID: delivery.ID}}
			if delivery.QoS == 2 {
				acks[0].Packet = reason.Pubrec
			}
			if !success {
				acks[0].Err = reason.Unspecified
			}
			d.client.Session.Acknowledge(acks[:delivery.QoS]...)
		}
		result[delivery.SubscriptionID] = append(result[delivery.SubscriptionID], observedDelivery{Delivery: delivery, settle: settle})
	}
	return result
}

type bridgeDriver struct {
	bridge      mqttkube.Bridge
	identity    mqttkube.Identity
	subscribers map[string]mqttkube.Subscriber
	mu          sync.Mutex
	received    map[uint32][]observedDelivery
}

func (d *bridgeDriver) publish(batch []mqttkube.Publication) (codes []reason.Code) {
	err := d.bridge.Publish(context.Background(), d.identity, batch...)
	for i := range batch {
		if batch[i].QoS > 0 {
			codes = append(codes, reason.Of(mqttkube.ErrorAt(err, i)))
		}
	}
	return codes
}

func (d *bridgeDriver) subscribe(s mqttkube.Subscription) (byte, reason.Code) {
	options := mqttkube.SubscribeOptions{
		Filter: s.Filter, QoS: s.QoS, NoLocal: s.NoLocal, RetainAsPublished: s.RetainAsPublished,
		RetainHandling: s.RetainHandling, Properties: s.Properties,
	}
	subscriber, err := d.bridge.Subscribe(context.Background(), d.identity, options, func(_ context.Context, m *mqttkube.Received) {
		settle := func(success bool) {
			if success {
				m.Ack()
			} else {
				m.Nack(0)
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.received[s.ID] = append(d.received[s.ID], observedDelivery{Delivery: m.Delivery, settle: settle})
	})
	if err != nil {
		return 0, reason.Of(err)
	}
	d.subscribers[s.Filter] = subscriber
	return subscriber.QoS(), reason.Success
}

func (d *bridgeDriver) unsubscribe(filter string) { _ = d.subscribers[filter].Close() }

func (d *bridgeDriver) takeDeliveries() map[uint32][]observedDelivery {
	synctest.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	result := d.received
	d.received = map[uint32][]observedDelivery{}
	return result
}

// pairedClient is one client id on both gateways. Index 0 uses Connector, and index 1 uses Bridge.
type pairedClient struct {
	id        string
	drivers   [2]gatewayDriver
	filters   map[string]bool
	unsettled [][2]observedDelivery
}

var modelTopics = []string{
	"events/a/b", "a/b", "events/a.c", "store/s", "queues/a", "queues/b", "commands/a", "queries/a", "queries/b", "queries/nobody",
	"$reply/a/r", "events/denied", "events/invalid", "events//x", "events/+", "$SYS/x", "$serve/reply/unknown",
}

// modelFiltersOf gives each client its own queue and responder channels, because the choice among several is not deterministic.
func modelFiltersOf(id string) []string {
	return []string{
		"events/#", "a/+", "events/a/b", "store/s", "$share/g/queues/" + id, "$serve/commands/" + id, "$serve/queries/" + id,
		"$reply/a/#", "$reply/b/r", "queues/a", "store/+", "events/denied", "$share/g/events/a", "events//x",
	}
}

func TestBridgeMatchesConnector(t *testing.T) {
	options := mqttkube.Options{
		Authorize: func(a mqttkube.Access) bool { return a.Channel != "denied" || a.Identity.ClientID == "b" },
		PublishInterceptors: []mqttkube.PublishInterceptor{func(_ context.Context, a mqttkube.Access, _ *mqttkube.Publication) error {
			if a.Channel == "invalid" {
				return reason.PayloadFormatInvalid
			}
			return nil
		}},
	}
	rapidtest.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			buses, remote := [2]*faultyBus{newBus(t, embedded.Options{}), newBus(t, embedded.Options{})}, rapid.Bool().Draw(t, "remote")
			buses[0].remote, buses[1].remote = remote, remote
			connector, bridge := newGateway(t, buses[0], options), newGateway(t, buses[1], options)
			var clients []*pairedClient
			for _, id := range []string{"a", "b"} {
				clients = append(clients, &pairedClient{id: id, filters: map[string]bool{}, drivers: [2]gatewayDriver{
					connectorDriver{client: connectClient(t, connector, mqttkube.ClientInfo{ID: id})},
					&bridgeDriver{bridge: bridge, identity: mqttkube.Identity{ClientID: id}, subscribers: map[string]mqttkube.Subscriber{}, received: map[uint32][]observedDelivery{}},
				}})
			}
			synctest.Wait()
			for step := range rapid.IntRange(20, 120).Draw(t, "steps") {
				switch c := clients[rapid.IntRange(0, 1).Draw(t, "client")]; rapid.IntRange(0, 9).Draw(t, "operation") {
				case 0, 1, 2:
					c.toggleSubscription(t, uint32(step+1))
				case 3, 4, 5, 6:
					c.publishBatch(t, buses, strconv.Itoa(step))
				case 7, 8:
					c.settleDelivery(t)
				default:
					time.Sleep(rapid.SampledFrom([]time.Duration{time.Second, 31 * time.Second}).Draw(t, "duration"))
				}
				for _, c := range clients {
					c.compareDeliveries(t)
				}
			}
		})
	})
}

func (c *pairedClient) toggleSubscription(t *rapid.T, id uint32) {
	s := mqttkube.Subscription{
		ID: id, Filter: rapid.SampledFrom(modelFiltersOf(c.id)).Draw(t, "filter"), QoS: rapid.ByteRange(0, 2).Draw(t, "qos"),
		NoLocal: rapid.Bool().Draw(t, "noLocal"), RetainAsPublished: rapid.Bool().Draw(t, "asPublished"), RetainHandling: rapid.ByteRange(0, 2).Draw(t, "handling"),
	}
	if c.filters[s.Filter] {
		// Unsubscribing does not end an MQTT client's open requests, but closing a Subscriber does.
		if !strings.HasPrefix(s.Filter, "$serve/") {
			delete(c.filters, s.Filter)
			c.drivers[0].unsubscribe(s.Filter)
			c.drivers[1].unsubscribe(s.Filter)
		}
		return
	}
	if start := rapid.SampledFrom([]string{"", "", "", "first", "seq:2", "bad"}).Draw(t, "start"); start != "" {
		s.Properties = []props.UserProperty{{Key: props.KeyStart, Value: start}}
	}
	expectedQoS, expectedCode := c.drivers[0].subscribe(s)
	qos, code := c.drivers[1].subscribe(s)
	expectEqual(t, "SUBACK", fmt.Sprint(qos, code), fmt.Sprint(expectedQoS, expectedCode))
	c.filters[s.Filter] = code == reason.Success
}

func (c *pairedClient) publishBatch(t *rapid.T, buses [2]*faultyBus, payload string) {
	var batch []mqttkube.Publication
	name, retain := rapid.SampledFrom(modelTopics).Draw(t, "topic"), rapid.Bool().Draw(t, "retain")
	for i := range rapid.IntRange(1, 3).Draw(t, "count") {
		properties := props.Properties{User: []props.UserProperty{{Key: "z", Value: payload}, {Key: "a", Value: "1"}}, CorrelationData: fmt.Append(nil, payload, i)}
		properties.ResponseTopic = rapid.SampledFrom([]string{"$reply/" + c.id + "/r", "$reply/" + c.id + "/r", "$reply/other/r", ""}).Draw(t, "responseTopic")
		block, err := properties.Block()
		expectEqual(t, "Block", err, nil)
		batch = append(batch, mqttkube.Publication{
			Topic: []byte(name), Payload: fmt.Append(nil, payload, ".", i), Properties: block, Retain: retain, QoS: rapid.ByteRange(0, 2).Draw(t, "qos"),
		})
	}
	down := rapid.IntRange(0, 7).Draw(t, "down") == 7
	for _, bus := range buses {
		bus.down.Store(down)
		defer bus.down.Store(false)
	}
	expected := c.drivers[0].publish(batch)
	expectEqual(t, "PUBACK codes", c.drivers[1].publish(batch), expected)
}

// settleDelivery acknowledges or fails one delivery on both gateways, and answers it if it is a request.
func (c *pairedClient) settleDelivery(t *rapid.T) {
	if len(c.unsettled) == 0 {
		return
	}
	index, success := rapid.IntRange(0, len(c.unsettled)-1).Draw(t, "delivery"), rapid.IntRange(0, 3).Draw(t, "success") > 0
	var codes [2][]reason.Code
	for side, d := range c.unsettled[index] {
		d.settle(success)
		if d.Pattern == topic.Commands || d.Pattern == topic.Queries {
			response, err := mqttkube.NewResponse(&mqttkube.Received{Delivery: d.Delivery}, mqttkube.Response{Executed: success, Body: d.Payload})
			expectEqual(t, "NewResponse", err, nil)
			codes[side] = c.drivers[side].publish([]mqttkube.Publication{response})
		}
	}
	expectEqual(t, "the codes of a response", codes[1], codes[0])
	c.unsettled = slices.Delete(c.unsettled, index, index+1)
}

func (c *pairedClient) compareDeliveries(t *rapid.T) {
	sides := [2]map[uint32][]observedDelivery{c.drivers[0].takeDeliveries(), c.drivers[1].takeDeliveries()}
	var descriptions [2][]string
	for side, bySubscription := range sides {
		for _, id := range slices.Sorted(maps.Keys(bySubscription)) {
			// Requeued messages, and the replies to requests that time out together, have no defined order.
			if list := bySubscription[id]; list[0].Pattern == topic.Queues || list[0].Pattern == topic.Reply {
				slices.SortStableFunc(list, func(x, y observedDelivery) int { return bytes.Compare(x.Properties, y.Properties) })
			}
			for _, d := range bySubscription[id] {
				properties, err := d.Properties.Decode()
				expectEqual(t, "Decode", err, nil)
				if d.Pattern == topic.Commands || d.Pattern == topic.Queries { // these hold a random token
					properties.ResponseTopic, properties.CorrelationData = "", nil
				}
				descriptions[side] = append(descriptions[side], fmt.Sprintf("%d %s %q QoS %d retain %v %+v", id, d.Topic, d.Payload, d.QoS, d.Retain, properties))
			}
		}
	}
	expectEqual(t, c.id+"'s deliveries", descriptions[1], descriptions[0])
	for _, id := range slices.Sorted(maps.Keys(sides[0])) {
		for i := range sides[0][id] {
			c.unsettled = append(c.unsettled, [2]observedDelivery{sides[0][id][i], sides[1][id][i]})
		}
	}
}
