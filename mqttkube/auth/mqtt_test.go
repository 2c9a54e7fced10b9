package auth_test

import (
	"crypto/tls"
	"errors"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/paho"
	paho311 "github.com/eclipse/paho.mqtt.golang"
	"github.com/eclipse/paho.mqtt.golang/packets"
	"github.com/golang-jwt/jwt/v5"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	rootRule = `{"ClientID": "root", "Channel": ".*", "Events": true, "EventsStore": true, "Queues": true, "Read": true, "Write": true}`
	// guestPolicy restricts all clients except root to public.*, and narrowPolicy to public.b.
	guestPolicy = `[` + rootRule + `, {"ClientID": ".*", "Channel": "public\\..*",
		"Events": true, "EventsStore": true, "Queues": true, "Commands": true, "Queries": true, "Read": true, "Write": true}]`
	narrowPolicy = `[` + rootRule + `, {"ClientID": ".*", "Channel": "public\\.b", "Events": true, "Read": true}]`
)

// publishToSelf connects an MQTT 3.1.1 client as alice, which then receives its own message.
func publishToSelf(t *testing.T, url, password string, config *tls.Config) error {
	t.Helper()
	c := paho311.NewClient(paho311.NewClientOptions().AddBroker(url).SetTLSConfig(config).SetProtocolVersion(4).
		SetAutoReconnect(false).SetClientID("alice").SetUsername("label").SetPassword(password))
	connected := c.Connect()
	testkit.Receive(t, connected.Done())
	if connected.Error() != nil {
		return connected.Error()
	}
	defer c.Disconnect(1000)
	received := make(chan bool, 1)
	testkit.Receive(t, c.Subscribe("a", 1, func(paho311.Client, paho311.Message) { received <- true }).Done())
	c.Publish("a", 1, false, "x")
	testkit.Receive(t, received)
	return nil
}

func TestTokensOverMQTT(t *testing.T) {
	f := newFixture(t, auth.Files{JWTKey: createFile(t, encodePublicKey(getRSAKey()))})
	for _, c := range listInvalidTokens() {
		if _, code := f.connect(paho.Connect{ClientID: "alice", Password: []byte(c.token)}); code != reason.BadCredentials {
			t.Errorf("%s: MQTT 5 got %v", c.name, code)
		}
		if err := publishToSelf(t, "ws://"+f.ws, c.token, nil); !errors.Is(err, packets.ErrorRefusedBadUsernameOrPassword) {
			t.Errorf("%s: MQTT 3.1.1 got %v", c.name, err)
		}
	}
	valid := signToken("RS256", getRSAKey(), jwt.MapClaims{"sub": "alice"})
	if _, code := f.connect(paho.Connect{CleanStart: true, Password: []byte(valid)}); code != reason.BadCredentials {
		t.Errorf("an assigned id with a sub: %v", code)
	}
	if err := errors.Join(publishToSelf(t, "tcp://"+f.tcp, valid, nil), publishToSelf(t, "ws://"+f.ws, valid, nil)); err != nil {
		t.Error(err)
	}
}

func TestSessionBelongsToTokenSubject(t *testing.T) {
	f := newFixture(t, auth.Files{JWTKey: createFile(t, secret)})
	hour := uint32(3600)
	connectWithClaims := func(claims jwt.MapClaims, clean bool) (*client, reason.Code) {
		return f.connect(paho.Connect{
			ClientID: "alice", Password: []byte(signWithSecret(claims)), CleanStart: clean,
			Properties: &paho.ConnectProperties{SessionExpiryInterval: &hour},
		})
	}
	owner, _ := connectWithClaims(jwt.MapClaims{"sub": "alice"}, false)
	owner.subscribe("a", 1)
	expectOtherSubjectsRefused := func() {
		for _, clean := range []bool{false, true} {
			if _, code := connectWithClaims(nil, clean); code != reason.NotAuthorized {
				t.Errorf("a token without the subject got %v", code)
			}
		}
	}
	expectOtherSubjectsRefused()
	if err := owner.paho.Disconnect(&paho.Disconnect{}); err != nil {
		t.Fatal(err)
	}
	sender, _ := f.connect(paho.Connect{ClientID: "bob", Password: []byte(signWithSecret(nil))})
	sender.publish("a")
	expectOtherSubjectsRefused()
	owner, _ = connectWithClaims(jwt.MapClaims{"sub": "alice"}, false)
	owner.expectTopics("a")
}

func TestConnectionClosesWhenTokenExpires(t *testing.T) {
	t.Parallel()
	f := newFixture(t, auth.Files{JWTKey: createFile(t, secret)})
	for lifetimeSeconds := int64(2); lifetimeSeconds < 20; lifetimeSeconds *= 2 { // on a busy machine a token may expire before CONNECT
		token := signWithSecret(jwt.MapClaims{"exp": time.Now().Unix() + lifetimeSeconds})
		c, code := f.connect(paho.Connect{ClientID: "a", Password: []byte(token)})
		if code == 0 {
			if code := testkit.Receive(t, c.disconnects); code != reason.MaximumConnectTime {
				t.Errorf("disconnected with %v", code)
			}
			return
		}
	}
	t.Error("every token expired before CONNECT")
}

func TestDeniedChannelIsUnreachable(t *testing.T) {
	f := newFixture(t, auth.Files{Policy: createFile(t, guestPolicy)})
	root, guest := f.mustConnect("root"), f.mustConnect("guest")
	root.subscribe("#", 1)
	root.subscribe("store/secret/a", 1)
	root.subscribe("$share/g/queues/secret/a", 1)

	for _, name := range []string{
		"events/secret/a", "events/secret.a", "secret/a", "secret.a", "secret/public/a",
		"store/secret/a", "queues/secret.a", "x;public.a", "queues:public.a",
	} {
		guest.expectPublishCode(paho.Publish{Topic: name}, reason.NotAuthorized)
		guest.expectPublishCode(paho.Publish{Topic: name, Retain: true}, reason.NotAuthorized)
		_, code := f.connect(paho.Connect{ClientID: "will-client", WillMessage: &paho.WillMessage{Topic: name}})
		if code != reason.NotAuthorized {
			t.Errorf("a will on %q got %v", name, code)
		}
	}
	guest.subscribe("$reply/guest/#", 1)
	request := &paho.PublishProperties{ResponseTopic: "$reply/guest/r"}
	guest.expectPublishCode(paho.Publish{Topic: "commands/secret/a", Properties: request}, reason.NotAuthorized)
	alias := &paho.PublishProperties{TopicAlias: new(uint16(1))}
	guest.expectPublishCode(paho.Publish{Topic: "public/a", Properties: alias}, 0)
	guest.expectPublishCode(paho.Publish{Topic: "secret/a", Properties: alias}, reason.NotAuthorized)
	guest.expectPublishCode(paho.Publish{Properties: alias}, reason.NotAuthorized)
	guest.publish("public/x;queues:secret.a", "public/end")
	root.expectTopics("public/a", "public/x;queues:secret.a", "public/end")

	for _, filter := range []string{
		"secret/a", "events/secret.a", "secret/+", "secret/#", "+", "store/secret/a", "$share/g/queues/secret/a", "$serve/commands/secret/#",
	} {
		guest.subscribe(filter, reason.NotAuthorized)
	}
	root.expectPublishCode(paho.Publish{Topic: "secret/a", Retain: true}, 0)
	for filter, expected := range map[string]string{"#": "events/public/a", "+/a": "public/a", "events/+/#": "events/public/a"} {
		guest := f.mustConnect("guest" + filter)
		guest.subscribe(filter, 1)
		root.publish("events/secret/a", "secret.a", "public", "events/public/a")
		guest.expectTopics(expected)
	}
}

func TestReloadAppliesToConnectedClients(t *testing.T) {
	policy := createFile(t, guestPolicy)
	f := newFixture(t, auth.Files{Policy: policy})
	root, guest := f.mustConnect("root"), f.mustConnect("guest")
	willClient, _ := f.connect(paho.Connect{ClientID: "will-client", WillMessage: &paho.WillMessage{Topic: "public/will"}})
	for _, filter := range []string{"public/+", "public/a", "$share/g/queues/public/jobs"} {
		guest.subscribe(filter, 1)
	}
	guest.publish("public/a")
	guest.expectTopics("public/a", "public/a")

	f.setPolicy(policy, narrowPolicy)
	guest.expectPublishCode(paho.Publish{Topic: "public/a"}, reason.NotAuthorized)
	root.subscribe("public/will", 1)
	f.mustConnect("will-client") // the takeover publishes the will
	if code := testkit.Receive(t, willClient.disconnects); code != reason.SessionTakenOver {
		t.Fatalf("disconnected with %v", code)
	}
	root.publish("public/a", "queues/public/jobs", "public/b")
	guest.expectTopics("public/b")
	root.subscribe("$share/g/queues/public/jobs", 1)
	root.expectTopics("queues/public/jobs")

	f.setPolicy(policy, guestPolicy)
	guest.publish("public/a")
	guest.expectTopics("public/a", "public/a")
}
