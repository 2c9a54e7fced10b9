package grpcapi_test

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// authenticateByClientID accepts a client whose token equals its id. The identity of "brief" expires after 100 ms.
func authenticateByClientID(_ context.Context, client *shim.ClientInfo) (identity shim.Identity, err error) {
	if client.ID == "" || string(client.Password) != client.ID {
		return identity, errors.New("private detail")
	}
	identity.Subject = client.ID
	if client.ID == "brief" {
		identity.Expires = time.Now().Add(100 * time.Millisecond)
	}
	return identity, nil
}

func (f *fixture) contextWithToken(token string) context.Context {
	return metadata.AppendToOutgoingContext(f.ctx, "authorization", token)
}

func sendAndReceiveError[Request, Response any, Stream interface {
	Send(Request) error
	Recv() (Response, error)
}](ctx context.Context, open func(context.Context, ...grpc.CallOption) (Stream, error), request Request) error {
	stream, err := open(ctx)
	if err == nil {
		_ = stream.Send(request) // Recv returns the status
		_, err = stream.Recv()
	}
	return err
}

func discardValue[T any](_ T, err error) error { return err }

func TestAllCallsExceptPingRequireAValidToken(t *testing.T) {
	f := newFixture(t, grpcapi.Options{Authenticate: authenticateByClientID})
	for _, ctx := range []context.Context{f.ctx, f.contextWithToken("other")} {
		subscribe := func(request *pb.Subscribe) error {
			stream, err := f.SubscribeToEvents(ctx, request)
			requireNoError(t, err)
			return readUntilError(stream)
		}
		responder, err := f.SubscribeToRequests(ctx, &pb.Subscribe{SubscribeTypeData: pb.Subscribe_Commands, ClientID: "c", Channel: "a"})
		requireNoError(t, err, discardValue(f.Ping(ctx, &pb.Empty{})))
		event := &pb.Event{ClientID: "c", Channel: "a", Metadata: "m"}
		messages := []*pb.QueueMessage{newQueueMessage("a", "x")}
		for _, err := range []error{
			discardValue(f.SendEvent(ctx, event)),
			sendAndReceiveError(ctx, f.SendEventsStream, event),
			subscribe(newEventsSubscription("c", "a", "")),
			subscribe(newStoreSubscription("c", "a", "")),
			subscribe(newStoreSubscription("c--other", "a", "")),
			subscribe(newEventsSubscription("other--1", "a", "")),
			readUntilError(responder),
			discardValue(f.SendRequest(ctx, newQuery("c", "a"))),
			discardValue(f.SendResponse(ctx, &pb.Response{ClientID: "c"})),
			discardValue(f.SendQueueMessage(ctx, messages[0])),
			discardValue(f.SendQueueMessagesBatch(ctx, &pb.QueueMessagesBatchRequest{Messages: messages})),
			discardValue(f.ReceiveQueueMessages(ctx, &pb.ReceiveQueueMessagesRequest{ClientID: "c", Channel: "a", MaxNumberOfMessages: 1})),
			discardValue(f.AckAllQueueMessages(ctx, &pb.AckAllQueueMessagesRequest{ClientID: "c", Channel: "a"})),
			discardValue(f.QueuesInfo(ctx, &pb.QueuesInfoRequest{})),
			sendAndReceiveError(ctx, f.QueuesUpstream, &pb.QueuesUpstreamRequest{Messages: messages}),
			sendAndReceiveError(ctx, f.QueuesDownstream, &pb.QueuesDownstreamRequest{
				ClientID: "c", Channel: "a", RequestTypeData: pb.QueuesDownstreamRequestType_Get,
			}),
			sendAndReceiveError(ctx, f.StreamQueueMessage, &pb.StreamQueueMessagesRequest{
				ClientID: "c", Channel: "a", StreamRequestTypeData: pb.StreamRequestType_ReceiveMessage,
			}),
		} {
			expectStatus(t, err, codes.Unauthenticated, "Error 421")
			expectEqual(t, "whether the error contains the hook's text", strings.Contains(err.Error(), "private"), false)
		}
	}
	f.subscribe(f.contextWithToken("Bearer c"), newEventsSubscription("c", "a", ""))
	f.subscribe(f.contextWithToken("gateway"), newStoreSubscription("gateway--X7", "a", ""))
}

func TestStreamAuthenticatesEachIDOnce(t *testing.T) {
	var authenticateCount atomic.Int32
	f := newFixture(t, grpcapi.Options{Authenticate: func(ctx context.Context, client *shim.ClientInfo) (shim.Identity, error) {
		authenticateCount.Add(1)
		return authenticateByClientID(ctx, client)
	}})
	stream, err := f.SendEventsStream(f.contextWithToken("c"))
	requireNoError(t, err)
	for range 5 {
		requireNoError(t, stream.Send(&pb.Event{ClientID: "c", Channel: "a", Metadata: "m", Store: true}))
		expectEqual(t, "sent", mustReceive(t, stream).Sent, true)
	}
	requireNoError(t, stream.Send(&pb.Event{ClientID: "other", Channel: "a", Metadata: "m", Store: true}))
	expectStatus(t, discardValue(stream.Recv()), codes.Unauthenticated, "Error 421")
	expectEqual(t, "the Authenticate call count", authenticateCount.Load(), 2)
}

func TestStreamsEndWhenTheTokenExpires(t *testing.T) {
	f := newFixture(t, grpcapi.Options{Authenticate: authenticateByClientID})
	ctx := f.contextWithToken("brief")
	subscription, err := f.SubscribeToEvents(ctx, newEventsSubscription("brief", "a", ""))
	requireNoError(t, err)
	expectStatus(t, readUntilError(subscription), codes.Unauthenticated, "expired")
	expectStatus(t, sendAndReceiveError(ctx, f.SendEventsStream, &pb.Event{ClientID: "brief", Channel: "a", Metadata: "m"}),
		codes.Unauthenticated, "expired")
}

func TestOnlyTheRequestedResponderCanRespond(t *testing.T) {
	f := newFixture(t, grpcapi.Options{Authenticate: authenticateByClientID})
	responder := f.subscribeToQueries(f.contextWithToken("r"), "r", "a")
	responses := make(chan *pb.Response, 1)
	go func() {
		request := newQuery("c", "a")
		request.RequestID, request.ReplyChannel, request.Span = "1", "chosen", []byte("trace")
		response, _ := f.SendRequest(f.contextWithToken("c"), request)
		responses <- response
	}()
	request := mustReceive(t, responder)
	respond := func(clientID, replyChannel string) error {
		return discardValue(f.SendResponse(f.contextWithToken(clientID), &pb.Response{
			ClientID: clientID, RequestID: "1", ReplyChannel: replyChannel, Span: request.Span,
		}))
	}
	requireNoError(t, respond("other", "chosen"))
	expectStatus(t, respond("other", request.ReplyChannel), codes.PermissionDenied, "Error 412")
	requireNoError(t, respond("r", request.ReplyChannel))
	response := testkit.Receive(t, responses)
	expectEqual(t, "responder and span", response.GetClientID()+string(response.GetSpan()), "rtrace")
}

func TestPolicyAppliesToEachDeliveredChannel(t *testing.T) {
	f := newFixture(t, grpcapi.Options{Authorize: func(a shim.Access) bool { return a.ClientID == "admin" || a.Channel != "secret" }})
	ungrouped, member := f.subscribe(f.ctx, newEventsSubscription("c", ">", "")), f.subscribe(f.ctx, newEventsSubscription("c", ">", "g"))
	admin := f.subscribe(f.ctx, newEventsSubscription("admin", "secret", "g"))
	f.publishRange(topic.Events, "secret", 1, 10)
	f.publishRange(topic.Events, "open", 1, 1)
	expectEqual(t, "the channels", mustReceive(t, ungrouped).Channel+mustReceive(t, member).Channel, "openopen")
	for range 10 {
		expectEqual(t, "the group's copy", mustReceive(t, admin).Channel, "secret")
	}

	expectStatus(t, discardValue(f.SendEvent(f.ctx, &pb.Event{ClientID: "c", Channel: "secret", Metadata: "m"})),
		codes.PermissionDenied, "Error 412")
	expectStatus(t, discardValue(f.SendRequest(f.ctx, newQuery("c", "secret"))), codes.PermissionDenied, "Error 412")
	f.publishRange(topic.Queues, "secret", 1, 1)
	f.publishRange(topic.Queues, "open", 1, 1)
	d := f.openDownstream(f.ctx)
	d.sendGet("secret", 1)
	expectContains(t, mustReceive(t, d).Error, "Error 412")
	requireNoError(t, d.Send(&pb.QueuesDownstreamRequest{
		RequestTypeData: pb.QueuesDownstreamRequestType_ReQueueAll, RefTransactionId: d.getMessages("open", 1).TransactionId,
		ClientID: "admin", ReQueueChannel: "secret",
	}))
	expectContains(t, mustReceive(t, d).Error, "Error 412")
	purge, err := f.AckAllQueueMessages(f.ctx, &pb.AckAllQueueMessagesRequest{ClientID: "c", Channel: "secret"})
	requireNoError(t, err)
	expectContains(t, purge.Error, "Error 412")
	info, err := f.QueuesInfo(f.ctx, &pb.QueuesInfoRequest{})
	requireNoError(t, err)
	expectEqual(t, "listed queues", info.Info.TotalQueue, 1)
}

func TestUnauthorizedResponderDeclinesRequests(t *testing.T) {
	f := newFixture(t, grpcapi.Options{Authorize: func(a shim.Access) bool { return a.ClientID != "guest" || a.Channel != "secret" }})
	f.subscribeToQueries(f.ctx, "guest", ">")
	expectStatus(t, discardValue(f.SendRequest(f.ctx, newQuery("c", "secret"))), codes.Internal, "no responder")

	var admin pb.Kubemq_SubscribeToRequestsClient
	for _, clientID := range []string{"guest", "admin"} {
		member, err := f.SubscribeToRequests(f.ctx, &pb.Subscribe{
			SubscribeTypeData: pb.Subscribe_Queries, ClientID: clientID, Channel: ">", Group: "g",
		})
		requireNoError(t, err)
		waitUntilReady(t, member)
		admin = member
	}
	for range 4 {
		requireNoError(t, f.bus.Request(f.ctx, topic.Queries, &backend.Message{Channel: "secret"}, func(backend.Response, error) {}))
		expectEqual(t, "the channel of the group's request", mustReceive(t, admin).Channel, "secret")
	}
}

// blockingWriter sends each write to its channel, and so blocks until the test receives it.
type blockingWriter chan string

func (w blockingWriter) Write(line []byte) (int, error) {
	w <- string(line)
	return len(line), nil
}

func TestBlockedLogHandlerDelaysOnlyShutdown(t *testing.T) {
	lines := make(blockingWriter)
	f := newFixture(t, grpcapi.Options{Authenticate: authenticateByClientID, Logger: slog.New(slog.NewTextHandler(lines, nil))})
	expectStatus(t, discardValue(f.SendRequest(f.ctx, newQuery("c", "a"))), codes.Unauthenticated, "Error 421")

	ctx, cancel := context.WithTimeout(f.ctx, 200*time.Millisecond)
	defer cancel()
	_ = f.server.Shutdown(ctx) // may or may not have drained the connection by the deadline
	expectEqual(t, "the context's error when Shutdown returns", ctx.Err(), context.DeadlineExceeded)
	expectContains(t, testkit.Receive(t, lines), "grpc.refused")
}

func TestPolicyChangeAppliesToOpenStreams(t *testing.T) {
	var revoked atomic.Bool
	f := newFixture(t, grpcapi.Options{Authorize: func(shim.Access) bool { return !revoked.Load() }})
	subscriptions := []pb.Kubemq_SubscribeToEventsClient{
		f.subscribe(f.ctx, newEventsSubscription("c", "a", "")), f.subscribe(f.ctx, newStoreSubscription("c", "a", "")),
		f.subscribe(f.ctx, newStoreSubscription("c", "a", "g")),
	}
	d := f.openDownstream(f.ctx)
	d.sendGet("a", 1)
	d.sendRequest(pb.QueuesDownstreamRequestType_ActiveOffsets, &pb.QueuesDownstreamResponse{})
	mustReceive(t, d)

	revoked.Store(true)
	for _, pattern := range []topic.Pattern{topic.Events, topic.Store, topic.Queues} {
		f.publishRange(pattern, "a", 1, 1)
	}
	for _, subscription := range subscriptions {
		expectStatus(t, discardValue(subscription.Recv()), codes.PermissionDenied, "Error 412")
	}
	expectContains(t, mustReceive(t, d).Error, "Error 412")

	revoked.Store(false)
	expectEqual(t, "the message", joinBodies(d.getMessages("a", 1).Messages), "1")
	expectEqual(t, "the group's event", mustReceive(t, f.subscribe(f.ctx, newStoreSubscription("c", "a", "g"))).Sequence, 1)
}

func TestTLS(t *testing.T) {
	certificateSource := httptest.NewTLSServer(nil)
	certificateSource.Close()
	f := newFixture(t, grpcapi.Options{
		TLS: &tls.Config{Certificates: certificateSource.TLS.Certificates},
		Authenticate: func(_ context.Context, client *shim.ClientInfo) (shim.Identity, error) {
			if client.TLS == nil || !strings.HasPrefix(client.RemoteAddr, "127.0.0.1:") {
				return shim.Identity{}, errors.New("ClientInfo lacks TLS or RemoteAddr")
			}
			return shim.Identity{}, nil
		},
	})
	expectStatus(t, discardValue(f.Ping(f.ctx, &pb.Empty{})), codes.Unavailable, "")
	config := certificateSource.Client().Transport.(*http.Transport).TLSClientConfig
	tlsClient := f.dial(grpc.WithTransportCredentials(credentials.NewTLS(config)))
	requireNoError(t, discardValue(tlsClient.SendEvent(f.ctx, &pb.Event{ClientID: "c", Channel: "a", Metadata: "m"})))
}

func TestAuthenticationWithPackageAuth(t *testing.T) {
	key := []byte(strings.Repeat("k", 64))
	path := filepath.Join(t.TempDir(), "key")
	requireNoError(t, os.WriteFile(path, key, 0o600))
	guard, err := auth.Load(auth.Files{JWTKey: path})
	requireNoError(t, err)
	f := newFixture(t, grpcapi.Options{Authenticate: guard.Authenticate, Authorize: guard.Authorize})
	send := func(method jwt.SigningMethod, key any, claims jwt.MapClaims) error {
		token, err := jwt.NewWithClaims(method, claims).SignedString(key)
		requireNoError(t, err)
		return discardValue(f.SendEvent(f.contextWithToken(token), &pb.Event{ClientID: "c", Channel: "a", Metadata: "m"}))
	}
	validClaims := jwt.MapClaims{"sub": "c"}
	requireNoError(t, send(jwt.SigningMethodHS256, key, validClaims), send(jwt.SigningMethodHS256, key, jwt.MapClaims{}))
	for _, err := range []error{
		discardValue(f.SendEvent(f.ctx, &pb.Event{ClientID: "c", Channel: "a", Metadata: "m"})),
		send(jwt.SigningMethodHS256, key[1:], validClaims),
		send(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, validClaims),
		send(jwt.SigningMethodHS512, key, validClaims),
		send(jwt.SigningMethodHS256, key, jwt.MapClaims{"exp": 1}),
		send(jwt.SigningMethodHS256, key, jwt.MapClaims{"sub": "other"}),
	} {
		expectStatus(t, err, codes.Unauthenticated, "Error 421")
	}
}

func TestAuthorizeAlwaysReceivesTheIdentity(t *testing.T) {
	var authenticationCount atomic.Int32
	authenticate := func(_ context.Context, client *shim.ClientInfo) (shim.Identity, error) {
		if client.ID == "c" {
			authenticationCount.Add(1)
		}
		return shim.Identity{ClientID: "overwritten", Username: "alice"}, nil
	}
	for expectedUsername, options := range map[string]grpcapi.Options{"": {}, "alice": {Authenticate: authenticate}} {
		options.Authorize = func(a shim.Access) bool {
			if expected := (shim.Identity{ClientID: a.ClientID, Username: expectedUsername}); a.Identity == nil || *a.Identity != expected {
				t.Errorf("the identity of %+v is %+v, expected %+v", a, a.Identity, expected)
			}
			return true
		}
		f := newFixture(t, options)
		for pattern, request := range map[topic.Pattern]*pb.Subscribe{
			topic.Events: newEventsSubscription("c", ">", ""), topic.Store: newStoreSubscription("c--suffix", "a", ""),
		} {
			subscription := f.subscribe(f.ctx, request)
			f.publishRange(pattern, "a", 1, 1)
			mustReceive(t, subscription)
		}
		responder := f.subscribeToQueries(f.ctx, "c", ">")
		requireNoError(t, f.bus.Request(f.ctx, topic.Queries, &backend.Message{Channel: "a"}, func(backend.Response, error) {}))
		mustReceive(t, responder)
		requireNoError(t, discardValue(f.SendEvent(f.ctx, &pb.Event{ClientID: "c", Channel: "a", Metadata: "m"})))

		f.publishRange(topic.Queues, "a", 1, 2)
		authenticationCount.Store(0)
		d := f.openDownstream(f.ctx)
		expectEqual(t, "the messages", joinBodies(d.getMessages("a", 1).Messages)+joinBodies(d.getMessages("a", 1).Messages), "12")
		if count := authenticationCount.Load(); count > 1 {
			t.Errorf("one stream authenticated its client %d times, expected at most once", count)
		}
		info, err := f.QueuesInfo(f.ctx, &pb.QueuesInfoRequest{})
		requireNoError(t, err)
		expectEqual(t, "listed queues", info.Info.TotalQueue, 1)
	}
}
