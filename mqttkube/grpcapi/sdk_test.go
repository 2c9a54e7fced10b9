package grpcapi_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	kubemq "github.com/kubemq-io/kubemq-go"
	"github.com/kubemq-io/kubemq-go/queues_stream"
	"google.golang.org/grpc/codes"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func newSDKClient[T any](f *fixture, connect func(context.Context, ...kubemq.Option) (T, error)) T {
	f.t.Helper()
	client, err := connect(f.ctx, kubemq.WithAddress("127.0.0.1", f.address.Port), kubemq.WithClientId("sdk"),
		kubemq.WithTransportType(kubemq.TransportTypeGRPC), kubemq.WithCheckConnection(true))
	requireNoError(f.t, err)
	return client
}

// forwardTo returns a subscription callback that sends each value to c.
func forwardTo[T any](c chan *T) func(*T, error) {
	return func(value *T, err error) {
		if err == nil {
			c <- value
		}
	}
}

// retryUntilResponder repeats a request until its responder has subscribed, which the SDK does not report.
func retryUntilResponder[T any](t *testing.T, send func() (T, error)) T {
	t.Helper()
	for {
		if value, err := send(); err == nil || !strings.Contains(err.Error(), "no responder") {
			requireNoError(t, err)
			return value
		}
	}
}

func TestSDKEvents(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client := newSDKClient(f, kubemq.NewEventsClient)
	got := make(chan *kubemq.Event, 1<<16)
	requireNoError(t, client.Subscribe(f.ctx, &kubemq.EventsSubscription{Channel: "site.*", Group: "g"}, forwardTo(got)))
	for len(got) == 0 {
		requireNoError(t, client.Send(f.ctx, kubemq.NewEvent().SetChannel("site.probe").SetMetadata("probe")))
	}
	send, err := client.Stream(f.ctx, func(error) {})
	requireNoError(t, err)
	for i := range 100 {
		requireNoError(t, send(kubemq.NewEvent().SetChannel("site.a").SetId(fmt.Sprint(i)).
			SetMetadata("m").SetBody([]byte("b")).AddTag("k", "v")))
	}
	for i := 0; i < 100; {
		if e := testkit.Receive(t, got); e.Metadata != "probe" {
			expectEqual(t, "the event", fmt.Sprint(e.Id, e.Channel, e.Metadata, string(e.Body), e.Tags), fmt.Sprintf("%dsite.ambmap[k:v]", i))
			i++
		}
	}
	expectStatus(t, client.Send(f.ctx, kubemq.NewEvent().SetChannel("a b").SetMetadata("m")), codes.Internal, "Error 108")
	expectStatus(t, client.Create(f.ctx, "x"), codes.Unknown, "does not support creating")
}

func TestSDKStoreStartPositions(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client := newSDKClient(f, kubemq.NewEventsStoreClient)
	results := make(chan *kubemq.EventStoreResult, 2)
	send, err := client.Stream(f.ctx, forwardTo(results))
	requireNoError(t, err)
	newEvent := func() *kubemq.EventStore { return kubemq.NewEventStore().SetChannel("log").SetBody([]byte("x")) }
	for range 2 {
		requireNoError(t, send(newEvent()))
		expectEqual(t, "sent", testkit.Receive(t, results).Sent, true)
	}
	_, err = client.Send(f.ctx, newEvent())
	requireNoError(t, err)
	oldest := mustReceive(t, f.subscribe(f.ctx, newStoreSubscription("c", "log", "")))
	subscribeFrom := func(start kubemq.SubscriptionOption) chan *kubemq.EventStoreReceive {
		got := make(chan *kubemq.EventStoreReceive, 1<<16)
		requireNoError(t, client.Subscribe(f.ctx, &kubemq.EventsStoreSubscription{Channel: "log", SubscriptionType: start}, forwardTo(got)))
		return got
	}
	expectEqual(t, "first", testkit.Receive(t, subscribeFrom(kubemq.StartFromFirstEvent())).Sequence, 1)
	expectEqual(t, "at sequence", testkit.Receive(t, subscribeFrom(kubemq.StartFromSequence(2))).Sequence, 2)
	expectEqual(t, "at delta", testkit.Receive(t, subscribeFrom(kubemq.StartFromTimeDelta(time.Hour))).Sequence, 1)
	expectEqual(t, "at time", testkit.Receive(t, subscribeFrom(kubemq.StartFromTime(time.Unix(0, oldest.Timestamp+1)))).Sequence, 2)
	expectEqual(t, "last", testkit.Receive(t, subscribeFrom(kubemq.StartFromLastEvent())).Sequence, 3)
	newEvents := subscribeFrom(kubemq.StartFromNewEvents())
	for len(newEvents) == 0 {
		f.publishRange(topic.Store, "log", 0, 0)
	}
	expectEqual(t, "whether StartNewOnly skips existing events", (<-newEvents).Sequence > 3, true)
}

func TestSDKRequests(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	commands, queries := newSDKClient(f, kubemq.NewCommandsClient), newSDKClient(f, kubemq.NewQueriesClient)
	at := time.Unix(1_700_000_000, 0)
	requireNoError(t, commands.Subscribe(f.ctx, &kubemq.CommandsSubscription{Channel: "door.>"}, func(c *kubemq.CommandReceive, err error) {
		if err == nil {
			_ = commands.Response(f.ctx, kubemq.NewResponse().SetRequestId(c.Id).SetResponseTo(c.ResponseTo).
				SetError(errors.New("jammed for "+c.ClientId)))
		}
	}))
	subscription := &kubemq.QueriesSubscription{Channel: "door.1", Group: "g"}
	requireNoError(t, queries.Subscribe(f.ctx, subscription, func(q *kubemq.QueryReceive, err error) {
		if err == nil {
			_ = queries.Response(f.ctx, kubemq.NewResponse().SetRequestId(q.Id).SetResponseTo(q.ResponseTo).
				SetExecutedAt(at).SetMetadata(q.Metadata).SetBody(append(q.Body, '!')).SetTags(q.Tags))
		}
	}))
	commandResponse := retryUntilResponder(t, func() (*kubemq.CommandResponse, error) {
		return commands.Send(f.ctx, kubemq.NewCommand().SetId("c1").SetChannel("door.1").SetMetadata("open").SetTimeout(callTimeout))
	})
	expectEqual(t, "the command's response",
		fmt.Sprintln(commandResponse.CommandId, commandResponse.Executed, commandResponse.Error), "c1 false jammed for sdk\n")
	query := kubemq.NewQuery().SetChannel("door.1").SetMetadata("m").SetBody([]byte("open")).AddTag("k", "v").SetTimeout(callTimeout)
	response := retryUntilResponder(t, func() (*kubemq.QueryResponse, error) { return queries.Send(f.ctx, query) })
	expectEqual(t, "the query's response",
		fmt.Sprintln(response.Executed, response.Metadata, string(response.Body), response.Tags, response.ExecutedAt.Equal(at)),
		"true m open! map[k:v] true\n")
	_, err := queries.Send(f.ctx, query.SetCacheKey("k").SetCacheTTL(time.Second))
	expectStatus(t, err, codes.Unimplemented, "CacheKey")
}

func TestSDKQueues(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client := newSDKClient(f, kubemq.NewQueuesClient)
	newMessage := func(body string) *kubemq.QueueMessage {
		return kubemq.NewQueueMessage().SetChannel("jobs").SetBody([]byte(body))
	}
	sent, err := client.Send(f.ctx, newMessage("1").SetPolicyExpirationSeconds(3600))
	requireNoError(t, err)
	expectEqual(t, "the expiry", time.Duration(sent.ExpirationAt-sent.SentAt).Round(time.Hour), time.Hour)
	results, err := client.Batch(f.ctx, []*kubemq.QueueMessage{
		newMessage("2"), newMessage("x").SetPolicyDelaySeconds(1), newMessage("3"), newMessage("4"),
	})
	requireNoError(t, err)
	expectContains(t, results[1].Error, "DelaySeconds")
	expectEqual(t, "whether another message failed", results[0].IsError || results[2].IsError || results[2].SentAt == 0, false)

	pull := kubemq.NewReceiveQueueMessagesRequest().SetChannel("jobs").SetMaxNumberOfMessages(2).SetWaitTimeSeconds(3600)
	type receiveFunc func(context.Context, *kubemq.ReceiveQueueMessagesRequest) (*kubemq.ReceiveQueueMessagesResponse, error)
	for _, receive := range []receiveFunc{client.Peek, client.Pull} {
		response, err := receive(f.ctx, pull)
		requireNoError(t, err)
		expectEqual(t, "the messages", joinBodies(response.Messages), "1 2")
	}
	info, err := client.QueuesInfo(f.ctx, "none;jobs")
	requireNoError(t, err)
	expectEqual(t, "the counts",
		fmt.Sprint(info.TotalQueues, info.Sent, info.Delivered, info.Waiting, info.Queues[0].FirstSequence), "1 4 2 2 3")
	purged, err := client.AckAll(f.ctx, &kubemq.AckAllQueueMessagesRequest{Channel: "jobs", WaitTimeSeconds: 1})
	requireNoError(t, err)
	expectEqual(t, "purged", purged.AffectedMessages, 2)
	empty, err := client.Pull(f.ctx, pull.SetWaitTimeSeconds(1))
	requireNoError(t, err)
	expectEqual(t, "an empty pull", fmt.Sprint(empty.IsError, len(empty.Messages)), "false 0")
}

func TestSDKTransactions(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client := newSDKClient(f, kubemq.NewQueuesClient)
	f.publishRange(topic.Queues, "jobs", 1, 2)
	newRequest := func(channel string, visibility, wait int) *kubemq.QueueTransactionMessageRequest {
		return kubemq.NewQueueTransactionMessageRequest().SetChannel(channel).SetVisibilitySeconds(visibility).SetWaitTimeSeconds(wait)
	}
	expectTransaction := func(channel string, visibility int, expected string) *kubemq.QueueTransactionMessageResponse {
		t.Helper()
		transaction, err := client.Transaction(f.ctx, newRequest(channel, visibility, 3600))
		requireNoError(t, err)
		expectEqual(t, "body/count", fmt.Sprintf("%s/%d", transaction.Message.Body, transaction.Message.Attributes.ReceiveCount), expected)
		return transaction
	}
	requireNoError(t, expectTransaction("jobs", 3600, "1/1").Reject())
	requireNoError(t, expectTransaction("jobs", 3600, "2/1").Resend("other"))
	expired := expectTransaction("jobs", 3600, "1/2")
	requireNoError(t, expired.ExtendVisibilitySeconds(1))
	requireNoError(t, expectTransaction("jobs", 3600, "1/3").Ack())
	if expired.Ack() == nil {
		t.Error("an ack after the visibility time succeeded")
	}
	replacement := kubemq.NewQueueMessage().SetChannel("other").SetBody([]byte("new"))
	requireNoError(t, expectTransaction("other", 3600, "2/1").ResendNewMessage(replacement))
	requireNoError(t, expectTransaction("other", 3600, "new/1").Ack())
	_, err := client.Transaction(f.ctx, newRequest("jobs", 1, 1))
	expectStatus(t, err, codes.Unknown, "Error 138")
}

func TestSDKQueuesStream(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client, err := queues_stream.NewQueuesStreamClient(f.ctx, queues_stream.WithAddress("127.0.0.1", f.address.Port),
		queues_stream.WithClientId("sdk"))
	requireNoError(t, err)
	var messages []*queues_stream.QueueMessage
	for i := range 5 {
		messages = append(messages, queues_stream.NewQueueMessage().SetChannel("jobs").SetBody(fmt.Append(nil, i+1)))
	}
	messages[4].SetPolicyMaxReceiveCount(3)
	sent, err := client.Send(f.ctx, messages...)
	requireNoError(t, err)
	expectContains(t, sent.Results[4].Error, "MaxReceiveCount")

	poll := func(channel string, auto bool, expected string) *queues_stream.PollResponse {
		t.Helper()
		response, err := client.Poll(f.ctx,
			queues_stream.NewPollRequest().SetChannel(channel).SetMaxItems(10).SetWaitTimeout(3_600_000).SetAutoAck(auto))
		requireNoError(t, err)
		expectEqual(t, "the messages", joinBodies(response.Messages), expected)
		return response
	}
	transaction := poll("jobs", false, "1 2 3 4")
	requireNoError(t, transaction.Messages[0].Ack(), transaction.Messages[1].NAck(), transaction.Messages[2].ReQueue("other"),
		transaction.Close())
	redelivered := poll("jobs", false, "4 2")
	expectEqual(t, "the counts",
		fmt.Sprint(redelivered.Messages[0].Attributes.ReceiveCount, redelivered.Messages[1].Attributes.ReceiveCount), "1 2")
	requireNoError(t, redelivered.AckAll())
	poll("other", true, "3")
	for waiting := int64(1); waiting > 0; {
		info, err := client.QueuesInfo(f.ctx, "")
		requireNoError(t, err)
		expectEqual(t, "queues", info.TotalQueues, 2)
		waiting = info.Waiting
	}
}

func TestSDKClient(t *testing.T) {
	t.Parallel()
	f := newFixture(t, grpcapi.Options{})
	client := newSDKClient(f, kubemq.NewClient)
	info, err := client.Ping(f.ctx)
	requireNoError(t, err)
	expectEqual(t, "the host", info.Host, "mqttkube")
	// The SDK's default query has a cache TTL and no key.
	_, err = client.Q().SetChannel("nobody").SetMetadata("m").Send(f.ctx)
	expectStatus(t, err, codes.Internal, "Error 301")
	_, err = client.QM().SetChannel("jobs").SetBody([]byte("1")).Send(f.ctx)
	requireNoError(t, err)
	pulled, err := client.RQM().SetChannel("jobs").SetMaxNumberOfMessages(5).SetWaitTimeSeconds(3600).Send(f.ctx)
	requireNoError(t, err)
	expectEqual(t, "the messages", joinBodies(pulled.Messages), "1")
}
