package mqttkube_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var appIdentity = mqttkube.Identity{ClientID: "app"}

func newMessage(name, payload string) mqttkube.Publication {
	return mqttkube.Publication{Topic: []byte(name), Payload: []byte(payload), QoS: 1}
}

// subscribeToChannel returns a channel that receives the messages of a subscription, unsettled.
func subscribeToChannel(t *testing.T, bridge mqttkube.Bridge, identity mqttkube.Identity, options mqttkube.SubscribeOptions) (chan *mqttkube.Received, mqttkube.Subscriber) {
	t.Helper()
	received := make(chan *mqttkube.Received, 10_000)
	options.QoS = 1
	subscriber, err := bridge.Subscribe(t.Context(), identity, options, func(_ context.Context, m *mqttkube.Received) { received <- m })
	expectEqual(t, "Subscribe", err, nil)
	return received, subscriber
}

func TestBridgeSettlesQueueMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var counter metricCounter
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Observe: counter.observe})
		received, _ := subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: queueFilter, Prefetch: 1})
		start := time.Now()
		expectEqual(t, "Publish", gateway.Publish(t.Context(), mqttkube.Identity{ClientID: "producer"}, newMessage(queueTopic, "1"), newMessage(queueTopic, "2")), nil)
		expectNext := func(expected string) *mqttkube.Received {
			m := <-received
			synctest.Wait()
			expectEqual(t, "messages beyond the prefetch limit", len(received), 0)
			expectEqual(t, "message", fmt.Sprintf("%s from %s on %s, sequence %d, count %d, after %v",
				m.Payload, m.Sender, m.Channel, m.Sequence, m.ReceiveCount, time.Since(m.Time)), expected)
			return m
		}
		first := expectNext("1 from producer on jobs, sequence 1, count 1, after 0s")
		expectEqual(t, "Time", first.Time.Equal(start), true)
		first.Nack(time.Minute)
		first.Ack() // only the first settlement counts
		expectNext("2 from producer on jobs, sequence 2, count 1, after 0s").Reject()
		late := expectNext("1 from producer on jobs, sequence 1, count 2, after 1m0s")
		time.Sleep(20 * time.Second)
		expectEqual(t, "InProgress", late.InProgress(), true)
		time.Sleep(29 * time.Second)
		synctest.Wait()
		expectEqual(t, "failures before the extended timeout", counter.getCount(mqttkube.OpDeliverQueues, mqttkube.StatusError), 1)
		time.Sleep(2 * time.Second)
		expectEqual(t, "InProgress after the timeout", late.InProgress(), false)
		late.Ack()
		expectNext("1 from producer on jobs, sequence 1, count 3, after 1m51s").Ack()
		time.Sleep(time.Hour)
		expectEqual(t, "further deliveries", len(received), 0)
		expectEqual(t, "rejected messages", counter.getCount(mqttkube.OpDeliverQueues, mqttkube.StatusDropped), 1)
	})
}

func TestBridgeStoreSubscriberIsPausedWithoutLoss(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 5000
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		pipeline, acknowledged := mqttkube.NewPipeline(t.Context(), gateway, appIdentity), 0
		for i := range count {
			pipeline.Publish(newMessage("store/s", strconv.Itoa(i)+kilobyte), func(err error) {
				if err != nil || i != acknowledged {
					t.Errorf("result %d is for message %d, with %v", acknowledged, i, err)
				}
				acknowledged++
			})
		}
		pipeline.Flush()
		expectEqual(t, "results", acknowledged, count)

		sequences := make(chan uint64)
		options := mqttkube.SubscribeOptions{Filter: "store/s", Start: mqttkube.Start{From: mqttkube.FromSequence, Sequence: 11}}
		_, err := gateway.Subscribe(t.Context(), appIdentity, options, func(_ context.Context, m *mqttkube.Received) { sequences <- m.Sequence })
		expectEqual(t, "Subscribe", err, nil)
		synctest.Wait()
		if held := gateway.Stats().HeldBytes; held > 3<<20 {
			t.Errorf("%d bytes are buffered for a blocked handler", held)
		}
		for expected := uint64(11); expected <= count; expected++ {
			expectEqual(t, "sequence", <-sequences, expected)
		}
	})
}

func TestBridgeCallersShareAnIdentity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{Subscriptions: 2}})
		device := connectClient(t, gateway, mqttkube.ClientInfo{ID: appIdentity.ClientID})
		first, _ := subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: "e"})
		second, _ := subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: "e"})
		_, err := gateway.Subscribe(t.Context(), appIdentity, mqttkube.SubscribeOptions{Filter: "e"}, func(context.Context, *mqttkube.Received) {})
		expectEqual(t, "a third subscription", reason.Of(err), reason.QuotaExceeded)
		var callers sync.WaitGroup
		for range 2000 { // more than the Receive Maximum
			callers.Go(func() {
				if err := gateway.Publish(t.Context(), appIdentity, newMessage("store/s", ""), newMessage("e", "")); err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
		expectEqual(t, "the MQTT client with the same id", device.disconnectCode(), reason.Success)
		expectEqual(t, "messages", []int{len(first), len(second)}, []int{2000, 2000})
	})
}

func TestBridgeReportsWhyItRefuses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		err := gateway.Publish(t.Context(), appIdentity, newMessage("a", ""), newMessage("a//b", ""), newMessage("store/s", ""))
		expectEqual(t, "codes", []reason.Code{reason.Of(mqttkube.ErrorAt(err, 0)), reason.Of(mqttkube.ErrorAt(err, 1)), reason.Of(mqttkube.ErrorAt(err, 2)), reason.Of(err)},
			[]reason.Code{reason.Success, reason.TopicNameInvalid, reason.Success, reason.TopicNameInvalid})
		expectEqual(t, "no messages", gateway.Publish(t.Context(), appIdentity), nil)
		expectEqual(t, "no client id", reason.Of(gateway.Publish(t.Context(), mqttkube.Identity{}, newMessage("a", ""))), reason.ClientIDInvalid)

		expiring := mqttkube.Identity{ClientID: "expiring", Expires: time.Now().Add(time.Minute)}
		subscribers := map[reason.Code]mqttkube.Subscriber{}
		_, subscribers[reason.MaximumConnectTime] = subscribeToChannel(t, gateway, expiring, mqttkube.SubscribeOptions{Filter: "e"})
		_, subscribers[reason.AdministrativeAction] = subscribeToChannel(t, gateway, mqttkube.Identity{ClientID: "banned"}, mqttkube.SubscribeOptions{Filter: "e"})
		_, subscribers[reason.ServerShuttingDown] = subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: queueFilter})
		expectEqual(t, "Disconnect", []bool{gateway.Disconnect("banned"), gateway.Disconnect("banned")}, []bool{true, false})
		time.Sleep(2 * time.Minute)
		expectEqual(t, "an expired identity", reason.Of(gateway.Publish(t.Context(), expiring, newMessage("a", ""))), reason.MaximumConnectTime)
		expectEqual(t, "Shutdown", gateway.Shutdown(t.Context()), nil)
		for expected, subscriber := range subscribers {
			<-subscriber.Done()
			expectEqual(t, "the cause", reason.Of(subscriber.Err()), expected)
		}
		expectEqual(t, "after Shutdown", reason.Of(gateway.Publish(t.Context(), appIdentity, newMessage("a", ""))), reason.ServerShuttingDown)
	})
}

func TestBridgeRepliesReachOnlyTheSameSubject(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		otherSubject := mqttkube.Identity{ClientID: "app", Subject: "other"}
		replies, _ := subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: "$reply/app/#"})
		otherReplies, _ := subscribeToChannel(t, gateway, otherSubject, mqttkube.SubscribeOptions{Filter: "$reply/app/#"})
		requests, _ := subscribeToChannel(t, gateway, appIdentity, mqttkube.SubscribeOptions{Filter: "$serve/queries/q"})
		request := newMessage("queries/q", "")
		request.Properties, _ = props.Properties{ResponseTopic: "$reply/app/r"}.Block()
		expectEqual(t, "the request", gateway.Publish(t.Context(), appIdentity, request), nil)
		response, err := mqttkube.NewResponse(<-requests, mqttkube.Response{Executed: true, Body: []byte("42")})
		expectEqual(t, "NewResponse", err, nil)
		expectEqual(t, "another subject's response", reason.Of(gateway.Publish(t.Context(), otherSubject, response)), reason.NotAuthorized)
		expectEqual(t, "the response", gateway.Publish(t.Context(), appIdentity, response), nil)
		expectEqual(t, "the reply", string((<-replies).Payload), "42")
		synctest.Wait()
		expectEqual(t, "another subject's replies", len(otherReplies), 0)
	})
}

func TestRequestReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBusWithResponder(t, func(_ context.Context, request *mqttkube.Message, reply func(mqttkube.Response)) {
			if len(request.Payload) > 0 {
				reply(mqttkube.Response{Executed: true, Body: []byte("42")})
			}
		}), mqttkube.Options{})
		for _, row := range []struct{ topic, payload, responseTopic, expected string }{
			{"queries/q", "x", "$reply/app/r", `$reply/app/r "42" id []`},
			{"queries/q", "", "$reply/app/r", `$reply/app/r "" id [{kubemq-error timeout: no response came in time} {kubemq-executed false}]`},
			{"commands/c", "", "$reply/app/r", `$reply/app/r "" id [{kubemq-error no responder is subscribed to this channel} {kubemq-executed false}]`},
			{"queries/q", "x", "$reply/other/r", "83"},
			{"events/e", "x", "$reply/app/r", "90"},
		} {
			request := newMessage(row.topic, row.payload)
			request.Properties, _ = props.Properties{ResponseTopic: row.responseTopic, CorrelationData: []byte("id")}.Block()
			reply, err := mqttkube.RequestReply(t.Context(), gateway, appIdentity, request)
			properties, _ := reply.Properties.Decode()
			got := fmt.Sprintf("%s %q %s %v", reply.Topic, reply.Payload, properties.CorrelationData, properties.User)
			if err != nil {
				got = fmt.Sprintf("%02X", reason.Of(err))
			}
			expectEqual(t, row.topic, got, row.expected)
		}
	})
}

type traceKey struct{}

// tracingBus records the value of traceKey in each call of Publish and Request.
type tracingBus struct {
	*faultyBus
	record func(context.Context, string)
}

func (b tracingBus) Publish(ctx context.Context, pattern topic.Pattern, batch []mqttkube.Message) []error {
	if batch[0].Channel != mqttkube.RetainChannel {
		b.record(ctx, "bus")
	}
	return b.faultyBus.Publish(ctx, pattern, batch)
}

func (b tracingBus) Request(ctx context.Context, pattern topic.Pattern, m *mqttkube.Message, done func(mqttkube.Response, error)) error {
	b.record(ctx, "bus")
	return b.faultyBus.Request(ctx, pattern, m, done)
}

func TestContextValuesReachInterceptorsTheBackEndAndHandlers(t *testing.T) {
	for name, filter := range map[string]string{"e": "e", "store/s": "store/s", queueTopic: queueFilter, "commands/c": "$serve/commands/c"} {
		synctest.Test(t, func(t *testing.T) {
			calls := make(chan string, 10)
			record := func(ctx context.Context, stage string) { calls <- fmt.Sprint(stage, " ", ctx.Value(traceKey{})) }
			gateway := newGateway(t, tracingBus{faultyBus: newBus(t, embedded.Options{}), record: record}, mqttkube.Options{
				PublishInterceptors: []mqttkube.PublishInterceptor{func(ctx context.Context, _ mqttkube.Access, _ *mqttkube.Publication) error {
					record(ctx, "publish")
					return nil
				}},
				DeliveryInterceptors: []mqttkube.DeliveryInterceptor{func(ctx context.Context, _ mqttkube.Access, _ *mqttkube.Delivery) error {
					record(ctx, "delivery")
					return nil
				}},
			})
			_, err := gateway.Subscribe(context.WithValue(t.Context(), traceKey{}, "subscriber"), appIdentity, mqttkube.SubscribeOptions{Filter: filter, QoS: 1},
				func(ctx context.Context, _ *mqttkube.Received) { record(ctx, "handler") })
			expectEqual(t, "Subscribe", err, nil)
			message := newMessage(name, "")
			message.Properties, _ = props.Properties{ResponseTopic: "$reply/app/r"}.Block()
			expectEqual(t, "Publish", gateway.Publish(context.WithValue(t.Context(), traceKey{}, "publisher"), appIdentity, message), nil)
			expectEqual(t, name, []string{<-calls, <-calls, <-calls, <-calls}, []string{"publish publisher", "bus publisher", "delivery subscriber", "handler subscriber"})
		})
	}
}

func TestDeliveryInterceptorChangesOneSubscribersCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			DeliveryInterceptors: []mqttkube.DeliveryInterceptor{func(_ context.Context, a mqttkube.Access, d *mqttkube.Delivery) error {
				if a.ClientID == "b" && string(d.Payload) == "2" {
					return reason.NotAuthorized
				}
				d.Payload = append(d.Payload, a.ClientID...)
				return nil
			}},
		})
		persistent := mqttkube.ClientInfo{ID: "a", SessionExpiry: time.Hour}
		a, b := connectClient(t, gateway, persistent, "e"), connectClient(t, gateway, mqttkube.ClientInfo{ID: "b"}, "e")
		a.mustPublish(t, a.newPublication("e", "1"), a.newPublication("e", "2"), a.newPublication("e", "3"))
		expectEqual(t, "b's messages", b.acknowledgeAll(), []string{"1b", "3b"})
		expectEqual(t, "a's resent messages", connectClient(t, gateway, persistent).acknowledgeAll(), []string{"1a", "2a", "3a"})
	})
}

func TestLifecycleEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events []string
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			Authorize: func(a mqttkube.Access) bool { return a.Channel != "denied" },
			OnLifecycleEvent: func(e mqttkube.LifecycleEvent) {
				events = append(events, fmt.Sprintf("%v %q %q %02X", e.Kind, e.ClientID, e.Channel, reason.Of(e.Err)))
			},
		})
		expectEqual(t, "CONNACK", tryConnect(gateway, mqttkube.ClientInfo{V311: true}), reason.ClientIDInvalid)
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"}, "a/b")
		_ = p.subscribe(mqttkube.Subscription{Filter: "denied"})
		p.setDeliverError(reason.PacketTooLarge)
		p.Publish(p.newPublication("denied", ""), p.newPublication("a/b", ""))
		gateway.Disconnect("p")
		expectEqual(t, "events", events, []string{
			`connect_refused "" "" 85`, `connected "p" "" 00`, `subscribed "p" "a.b" 00`, `subscribe_refused "p" "denied" 87`,
			`publish_refused "p" "denied" 87`, `delivery_dropped "p" "a.b" 95`, `disconnected "p" "" 98`, `unsubscribed "p" "a.b" 00`, `session_ended "p" "" 00`,
		})
	})
}

func TestResumedSessionIsAuthorizedWithItsNewIdentity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{
			Authenticate: func(_ context.Context, info *mqttkube.ClientInfo) (mqttkube.Identity, error) {
				return mqttkube.Identity{Attributes: mqttkube.NewAttributes(map[string]string{"role": info.Username})}, nil
			},
			Authorize: func(a mqttkube.Access) bool { return a.Write || a.Identity.Attributes.Get("role") == "admin" },
		})
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", Username: "admin", SessionExpiry: time.Hour}, "e")
		p.mustPublish(t, p.newPublication("e", "1"))
		expectEqual(t, "an admin's messages", p.acknowledgeAll(), []string{"1"})
		p = connectClient(t, gateway, mqttkube.ClientInfo{ID: "p", Username: "guest", SessionExpiry: time.Hour})
		p.mustPublish(t, p.newPublication("e", "2"))
		expectEqual(t, "a guest's messages", p.acknowledgeAll(), nil)
	})
}

func TestSlowClientHandlerRunsEachQueueMessageOnce(t *testing.T) {
	for _, row := range []struct {
		concurrency int // zero means Client.Subscribe
		duration    time.Duration
	}{{0, 2 * time.Second}, {0, 29 * time.Second}, {1, 2 * time.Second}, {4, 29 * time.Second}} {
		synctest.Test(t, func(t *testing.T) {
			bus := newBus(t, embedded.Options{})
			client := dialClient(t, newGateway(t, bus, mqttkube.Options{}), "worker")
			for range 100 {
				expectEqual(t, "Publish", client.Publish(t.Context(), queueTopic, nil), nil)
			}
			var runCount atomic.Int32
			handle := func(mqttkube.Delivery) error {
				time.Sleep(row.duration)
				runCount.Add(1)
				return nil
			}
			var err error
			if row.concurrency == 0 {
				err = client.Subscribe(t.Context(), queueFilter, handle)
			} else {
				options := mqttkube.ConsumeOptions{Filter: queueFilter, Concurrency: row.concurrency}
				_, err = client.Consume(t.Context(), options, func(_ context.Context, m *mqttkube.Received) error { return handle(m.Delivery) })
			}
			expectEqual(t, "subscribing", err, nil)
			time.Sleep(100*row.duration/time.Duration(max(row.concurrency, 1)) + time.Millisecond)
			expectEqual(t, "runs in the minimum time", runCount.Load(), 100)
			time.Sleep(time.Hour)
			queues, err := bus.Queues()
			expectEqual(t, "runs and remaining messages", fmt.Sprint(runCount.Load(), queues[0].Jobs, err), "100 0 <nil>")
		})
	}
}

func TestClientRequestsAndResponders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		client, responder := dialClient(t, gateway, "app"), mqttkube.NewClient(gateway, mqttkube.Identity{ClientID: "responder"})
		defer responder.Close()
		_, err := responder.Respond(t.Context(), mqttkube.ConsumeOptions{Filter: "$serve/queries/+"}, func(ctx context.Context, m *mqttkube.Received) (mqttkube.Response, error) {
			switch m.Channel {
			case "failing":
				return mqttkube.Response{}, errors.New("out of stock")
			case "silent":
				<-ctx.Done()
				time.Sleep(time.Second)
			}
			properties, err := m.Properties.Decode()
			return mqttkube.Response{Body: fmt.Append(nil, properties.User), Tags: map[string]string{"from": m.Sender}}, err
		})
		expectEqual(t, "Respond", err, nil)
		expectEqual(t, "Subscribe", responder.Subscribe(t.Context(), "$serve/commands/c", func(mqttkube.Delivery) error { return errors.New("jammed") }), nil)
		expectEqual(t, "Subscribe", client.Subscribe(t.Context(), "e", func(mqttkube.Delivery) error {
			time.Sleep(2 * time.Second)
			return nil
		}), nil)
		for range 10 {
			expectEqual(t, "Publish", client.Publish(t.Context(), "e", nil), nil)
		}

		start := time.Now()
		response, err := client.SendRequest(t.Context(), mqttkube.Publication{Topic: []byte("queries/q"), Properties: props.Block{}.AppendUser("k", "v")})
		expectEqual(t, "error", err, nil)
		expectEqual(t, "response", response, mqttkube.Response{Executed: true, Body: []byte("[{k v}]"), Tags: map[string]string{"from": "app"}})
		for name, expected := range map[string]string{"queries/failing": "out of stock", "commands/c": "jammed"} {
			response, err = client.Request(t.Context(), name, nil)
			expectEqual(t, "error", err, nil)
			failure, _ := errors.AsType[*mqttkube.ResponderError](response.Err())
			expectEqual(t, name, failure, &mqttkube.ResponderError{Text: expected})
		}
		expectEqual(t, "the wait for the client's other handlers", time.Since(start), 0)
		_, err = client.Request(t.Context(), "queries/silent", nil)
		expectEqual(t, "a timeout", errors.Is(err, context.DeadlineExceeded), true)
		_, err = responder.Respond(t.Context(), mqttkube.ConsumeOptions{Filter: "queries/q"}, nil)
		expectEqual(t, "a filter without $serve", reason.Of(err), reason.TopicFilterInvalid)
	})
}

func TestClientSubscribeKeepsOrderAcrossFilters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialClient(t, newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{}), "app")
		var got, expected []string // the handlers share got without a lock
		for _, filter := range []string{"0", "1"} {
			expectEqual(t, "Subscribe", client.Subscribe(t.Context(), filter, func(d mqttkube.Delivery) error {
				got = append(got, string(d.Payload))
				return nil
			}), nil)
		}
		for i := range 200 {
			expected = append(expected, strconv.Itoa(i))
			client.PublishAsync(newMessage(strconv.Itoa(i%2), expected[i]), nil)
		}
		client.Flush()
		synctest.Wait()
		expectEqual(t, "messages", got, expected)
	})
}
