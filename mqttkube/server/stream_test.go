package server_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/coder/websocket"
	"github.com/eclipse/paho.golang/packets"
	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/server"
)

func dialWebSocket(t *testing.T, address string) (*websocket.Conn, rawClient) {
	t.Helper()
	socket, _, err := websocket.Dial(t.Context(), "ws://"+address+"/", &websocket.DialOptions{Subprotocols: []string{"mqtt"}})
	requireNoError(t, err)
	if socket.Subprotocol() != "mqtt" {
		t.Fatalf("the subprotocol is %q", socket.Subprotocol())
	}
	return socket, newRawClient(t, websocket.NetConn(context.Background(), socket, websocket.MessageBinary))
}

// The subscriber receives the same bytes for any packet sizes and any segmentation, even if it reads late.
func TestPacketsAreReassembledFromAnySplit(t *testing.T) {
	s := newTestServer(t, server.Options{})
	tcpAddress := serveTCP(t, s.Serve)
	webSocketAddress := serveTCP(t, s.ServeWebSocket)
	listener := servePipes(s)
	for name, dial := range map[string]func(*testing.T) rawClient{
		"tcp":       func(t *testing.T) rawClient { return dialTCP(t, tcpAddress) },
		"pipe":      func(t *testing.T) rawClient { return listener.dial(t) },
		"websocket": func(t *testing.T) rawClient { _, client := dialWebSocket(t, webSocketAddress); return client },
	} {
		t.Run(name, func(t *testing.T) {
			publisher, subscriber := dial(t).connect("", 0), dial(t).connect("", 0, name)
			sizeGenerator := rapid.OneOf(rapid.IntRange(0, 600), rapid.IntRange(0, 5000),
				rapid.IntRange(30_000, 140_000), rapid.Just(300_000))
			rapidtest.Check(t, func(r *rapid.T) {
				sizes := rapid.SliceOfN(sizeGenerator, 1, 6).Draw(r, "sizes")
				var stream []byte
				for _, n := range sizes {
					stream = append(stream, encodePackets(newPublish(name, 0, makePayload(n)))...)
				}
				for len(stream) > 0 {
					n := min(len(stream), 1+sizeGenerator.Draw(r, "segment"))
					publisher.sendBytes(stream[:n])
					stream = stream[n:]
				}
				for _, n := range sizes {
					subscriber.expectPayload(makePayload(n))
				}
			})
		})
	}
}

func TestSubscriberWithAFullSocketLosesNoMessage(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	publisher, subscriber := dialTCP(t, address).connect("", 0), dialTCP(t, address).connect("", 0, "a")
	payloadSize := func(i int) int { return [...]int{10, 3000, 20_000, 70_000}[i%4] + i }
	for i := range 800 {
		publisher.send(newPublish("a", 1, makePayload(payloadSize(i))))
		receivePacket[*packets.Puback](publisher)
	}
	for i := range 800 {
		subscriber.expectPayload(makePayload(payloadSize(i)))
	}
}

func TestClientThatWritesAllBeforeItReadsIsStillRead(t *testing.T) {
	s := newTestServer(t, server.Options{})
	for name, client := range map[string]rawClient{"tcp": dialTCP(t, serveTCP(t, s.Serve)), "pipe": servePipes(s).dial(t)} {
		client.connect("", 0, name)
		payloadSize := func(i int) int { return [...]int{3_000_000, 100_000, 500_000}[i%3] + i }
		for i := range 30 {
			client.send(newPublish(name, 0, makePayload(payloadSize(i))))
		}
		for i := range 30 {
			client.expectPayload(makePayload(payloadSize(i)))
		}
	}
}

func TestPublishesBeforeAnAbruptCloseAreRouted(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	subscriber := dialTCP(t, address).connect("", 0, "a")
	for i := range 200 {
		publisher := dialTCP(t, address).connect("", 0)
		publisher.send(newPublish("a", 0, makePayload(i)))
		requireNoError(t, publisher.Close())
		subscriber.expectPayload(makePayload(i))
	}
}

func TestWebSocketFraming(t *testing.T) {
	socket, client := dialWebSocket(t, serveTCP(t, newTestServer(t, server.Options{}).ServeWebSocket))
	connect := encodePackets(newConnect("web", 0))
	client.sendBytes(connect[:1])
	client.sendBytes(connect[1:])
	receivePacket[*packets.Connack](client)
	client.send(newSubscribe("a", 0), &packets.Pingreq{})
	receivePacket[*packets.Suback](client)
	receivePacket[*packets.Pingresp](client)

	fragments, err := socket.Writer(t.Context(), websocket.MessageBinary)
	requireNoError(t, err)
	for rest := encodePackets(newPublish("a", 0, makePayload(300_000))); len(rest) > 0; rest = rest[min(len(rest), 7001):] {
		_, err = fragments.Write(rest[:min(len(rest), 7001)])
		requireNoError(t, err)
	}
	requireNoError(t, fragments.Close())
	client.expectPayload(makePayload(300_000))

	requireNoError(t, socket.Write(t.Context(), websocket.MessageText, []byte("text")))
	if _, _, err := socket.Read(t.Context()); websocket.CloseStatus(err) != websocket.StatusUnsupportedData {
		t.Errorf("after a text frame: %v", err)
	}
}

func TestWebSocketOrigin(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{Origins: []string{"*.example.com"}}).ServeWebSocket)
	for origin, expected := range map[string]int{
		"http://" + address:       http.StatusSwitchingProtocols,
		"https://app.example.com": http.StatusSwitchingProtocols,
		"https://example.org":     http.StatusForbidden,
		"null":                    http.StatusForbidden,
	} {
		options := &websocket.DialOptions{HTTPHeader: http.Header{"Origin": {origin}}}
		socket, response, err := websocket.Dial(t.Context(), "ws://"+address+"/mqtt", options)
		if err == nil {
			requireNoError(t, socket.CloseNow())
		}
		if response == nil || response.StatusCode != expected {
			t.Errorf("Origin %s: %v, expected status %d", origin, err, expected)
		}
	}
}

func TestQoS0OnAWarmRouteAllocatesNothing(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	publisher, subscriber := dialTCP(t, address).connect("", 0), dialTCP(t, address).connect("", 0, "events/+/temp")
	message := newPublish("events/site1/temp", 0, []byte("21.5"))
	batch := encodePackets(message, message, message, message)
	received := make([]byte, len(batch))
	roundTrip := func() {
		publisher.sendBytes(batch)
		_, err := io.ReadFull(subscriber.Conn, received)
		requireNoError(t, err)
	}
	// Under the race detector sync.Pool drops some items, so use the minimum of many runs.
	minAllocations := testing.AllocsPerRun(1, roundTrip)
	for range 200 {
		minAllocations = min(minAllocations, testing.AllocsPerRun(1, roundTrip))
	}
	if minAllocations != 0 || string(received) != string(batch) {
		t.Errorf("got %v allocations and the bytes % x, expected 0 and the published packets", minAllocations, received)
	}
}

// FuzzConnection checks that no input makes the server panic, send a malformed packet or fail another client.
func FuzzConnection(f *testing.F) {
	f.Add(encodePackets(newSubscribe("#", 2), newPublish("a", 2, []byte("x")), &packets.Pubrel{PacketID: 2}, &packets.Pubrec{PacketID: 1}))
	f.Add(encodePackets(newSubscribe("$share/g/queues/q", 1), newPublish("queues/q", 1, nil), &packets.Puback{PacketID: 1}))
	f.Add(encodePackets(newSubscribe("$serve/queries/#", 1), &packets.Unsubscribe{PacketID: 1, Topics: []string{"a"}}, &packets.Disconnect{}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		synctest.Test(t, func(t *testing.T) {
			listener := servePipes(newTestServer(t, server.Options{}))
			otherClient := listener.dial(t).connect("other", 0, "$reply/other/x")
			client := listener.dial(t).connect("fuzz", 1)
			go func() { _, _ = client.Write(stream) }()
			for {
				if _, err := packets.ReadPacket(client); err == io.EOF { //nolint:errorlint // a wrapped EOF means a truncated packet
					break
				} else if err != nil {
					t.Fatal(err)
				}
			}
			otherClient.send(newPublish("$reply/other/x", 0, []byte("alive")))
			otherClient.expectPayload([]byte("alive"))
		})
	})
}

func TestPacketIDIsFreeRightAfterPubrel(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	subscriber := dialTCP(t, address).connect("subscriber", 0, "a")
	publisher := dialTCP(t, address).connect("publisher", 0)
	publisher.send(newPublish("a", 2, []byte("first")))
	id := receivePacket[*packets.Pubrec](publisher).PacketID
	publisher.send(&packets.Pubrel{PacketID: id, Properties: &packets.Properties{}},
		newPublish("a", 2, []byte("second")), newPublish("a", 0, []byte("third")))
	for _, expected := range []string{"first", "second", "third"} {
		subscriber.expectPayload([]byte(expected))
	}
}
