package server_test

import (
	"context"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/server"
)

func TestInvalidOptionErrorNamesTheField(t *testing.T) {
	gateway := newTestServer(t, server.Options{}).gateway
	for expected, options := range map[string]server.Options{
		"MaxPacketSize":            {MaxPacketSize: -1},
		"MaxQoS":                   {MaxQoS: new(byte(3))},
		"PacketTimeout":            {PacketTimeout: -1},
		`origin "["`:               {Origins: []string{"["}},
		`origin "https://b.test/"`: {Origins: []string{"https://a.test", "https://b.test/"}},
	} {
		if _, err := server.New(gateway, options); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("the error %v does not name %s", err, expected)
		}
	}
}

func TestConnectTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := servePipes(newTestServer(t, server.Options{}))
		silentClient, slowClient, lateClient := listener.dial(t), listener.dial(t), listener.dial(t)
		for _, b := range encodePackets(newConnect("slow", 0))[:9] {
			slowClient.sendBytes([]byte{b})
			time.Sleep(time.Second)
		}
		lateClient.connect("late", 0)
		silentClient.expectClosed()
		slowClient.expectClosed()
		time.Sleep(24 * time.Hour / 100)
		lateClient.send(&packets.Pingreq{})
		receivePacket[*packets.Pingresp](lateClient)
	})
}

func TestPacketTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := servePipes(newTestServer(t, server.Options{}))
		packet := encodePackets(newPublish("a", 1, make([]byte, 200_000)))

		slowLink := listener.dial(t).connect("slow link", 10)
		for rest := packet; len(rest) > 0; rest = rest[min(len(rest), 2000):] {
			time.Sleep(time.Second)
			slowLink.sendBytes(rest[:min(len(rest), 2000)])
		}
		receivePacket[*packets.Puback](slowLink)

		slowClient := listener.dial(t).connect("slow", 0)
		for _, b := range packet[:30] {
			slowClient.sendBytes([]byte{b})
			time.Sleep(time.Second)
		}
		slowClient.expectDisconnect(reason.KeepAliveTimeout)
	})
}

func measureHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestAnnouncedSizeReservesNoMemory(t *testing.T) {
	const clientCount = 100
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	prefix := encodePackets(&packets.Pingreq{}, newPublish("a", 0, make([]byte, 4_000_000)))[:100:100]
	prefix = append([]byte(nil), prefix...)
	before := measureHeap()
	for range clientCount {
		client := dialTCP(t, address).connect("", 0)
		client.sendBytes(prefix)
		receivePacket[*packets.Pingresp](client)
	}
	if bytesPerClient := (measureHeap() - before) / clientCount; bytesPerClient > 20_000 {
		t.Errorf("a client that announced 4 MB and sent 100 bytes holds %d bytes", bytesPerClient)
	}
}

func TestClientThatNeverReadsIsNoLongerRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := servePipes(newTestServer(t, server.Options{})).dial(t).connect("not-reading", 60)
		pings := []byte(strings.Repeat("\xc0\x00", 512))
		var writtenBytes atomic.Int64
		go func() {
			for writtenBytes.Load() < 10<<20 {
				n, err := client.Write(pings)
				writtenBytes.Add(int64(n))
				if err != nil {
					return
				}
			}
		}()
		synctest.Wait()
		if n := writtenBytes.Load(); n > 1<<20 {
			t.Errorf("the server read %d bytes of requests whose responses it cannot send", n)
		}
	})
}

func TestAliasLimits(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{TopicAliases: 20}).Serve)
	newAliasedPublish := func(topic string, alias uint16) io.WriterTo {
		p := newPublish(topic, 0, nil)
		p.Properties.TopicAlias = &alias
		return p
	}
	client := dialTCP(t, address).connect("", 0)
	client.send(newAliasedPublish("a", 21))
	client.expectDisconnect(reason.TopicAliasInvalid)

	client = dialTCP(t, address).connect("", 0)
	for alias := range uint16(18) {
		client.send(newAliasedPublish(strings.Repeat("a", 60_000), alias+1))
	}
	client.expectDisconnect(reason.QuotaExceeded)
}

func TestMaxQoS(t *testing.T) {
	client := dialTCP(t, serveTCP(t, newTestServer(t, server.Options{MaxQoS: new(byte(1))}).Serve))
	client.send(newConnect("", 0), newSubscribe("a", 2))
	if maxQoS := receivePacket[*packets.Connack](client).Properties.MaximumQOS; maxQoS == nil || *maxQoS != 1 {
		t.Errorf("CONNACK has Maximum QoS %v, expected 1", maxQoS)
	}
	if granted := receivePacket[*packets.Suback](client).Reasons[0]; granted != 1 {
		t.Errorf("SUBACK grants QoS %d, expected 1", granted)
	}
	client.send(newPublish("a", 2, nil))
	client.expectDisconnect(reason.QoSNotSupported)
}

func TestRequireV5(t *testing.T) {
	client := dialTCP(t, serveTCP(t, newTestServer(t, server.Options{RequireV5: true}).Serve))
	client.sendBytes([]byte("\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01a"))
	if got, _ := io.ReadAll(client); string(got) != "\x20\x02\x00\x01" {
		t.Errorf("got % x, expected CONNACK 0x01 and a close", got)
	}
}

func TestShutdownAbortsAClientThatDoesNotRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestServer(t, server.Options{})
		listener := servePipes(s)
		listener.dial(t).connect("not-reading", 0)
		listener.dial(t)
		ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
		defer cancel()
		if err := s.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Shutdown returned %v, expected context.DeadlineExceeded", err)
		}
		if n := s.gateway.Stats().Connections; n != 0 {
			t.Errorf("%d connections remain, expected 0", n)
		}
		requireNoError(t, s.Serve(listener))
	})
}

func TestOversizedQueryResponseBecomesAnErrorResponse(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	responder := dialTCP(t, address).connect("responder", 0, "$serve/queries/q")
	requester := dialTCP(t, address)
	connect := newConnect("requester", 0)
	connect.Properties.MaximumPacketSize = new(uint32(300))
	requester.send(connect, newSubscribe("$reply/requester/r", 0))
	receivePacket[*packets.Connack](requester)
	receivePacket[*packets.Suback](requester)

	query := newPublish("queries/q", 0, nil)
	query.Properties.ResponseTopic, query.Properties.CorrelationData = "$reply/requester/r", []byte("7")
	requester.send(query)
	responseTopic := receivePacket[*packets.Publish](responder).Properties.ResponseTopic
	responder.send(newPublish(responseTopic, 0, makePayload(1000)), &packets.Pingreq{})
	receivePacket[*packets.Pingresp](responder)
	requester.send(&packets.Pingreq{})
	response := receivePacket[*packets.Publish](requester).Properties
	if string(response.CorrelationData) != "7" || !slices.Contains(response.User, packets.User{Key: "kubemq-executed", Value: "false"}) {
		t.Fatalf("the response has the properties %v", response)
	}
}
