package server_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/eclipse/paho.golang/packets"

	"github.com/mqttkube/bridge/internal/testutil/testkit"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/server"
)

// setProcessorCount sets GOMAXPROCS for the test. With 1 or 2, all sockets share one event loop.
func setProcessorCount(t *testing.T, n int) {
	before := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestBlockedCallbackDoesNotDelayOtherClients(t *testing.T) {
	setProcessorCount(t, 2)
	blocked, release := make(chan bool), make(chan bool)
	blockClient := func(id, blockedID string) {
		if id == blockedID {
			blocked <- true
			<-release
		}
	}
	address := serveTCP(t, newTestServerWithGateway(t, mqttkube.Options{
		Authenticate: func(_ context.Context, info *mqttkube.ClientInfo) (mqttkube.Identity, error) {
			blockClient(info.ID, "connecting")
			return mqttkube.Identity{}, nil
		},
		// Authorize must not block, so the gateway does not call BeforeWait first.
		Authorize: func(a mqttkube.Access) bool {
			blockClient(a.ClientID, "publishing")
			return true
		},
	}, server.Options{}).Serve)
	other := dialTCP(t, address).connect("", 0, "a")
	connecting := dialTCP(t, address)
	publishing := dialTCP(t, address).connect("publishing", 0)

	connecting.send(newConnect("connecting", 0))
	testkit.Receive(t, blocked)
	publishing.send(newPublish("a", 0, []byte("first")))
	testkit.Receive(t, blocked)
	connecting.send(&packets.Pingreq{})
	publishing.send(newPublish("a", 0, []byte("second")))
	other.send(newPublish("a", 0, []byte("other")))
	other.expectPayload([]byte("other"))

	close(release)
	receivePacket[*packets.Connack](connecting)
	receivePacket[*packets.Pingresp](connecting)
	other.expectPayload([]byte("first"))
	other.expectPayload([]byte("second"))
}

func TestManyPublishersKeepTheirOrder(t *testing.T) {
	const publisherCount, messageCount = 24, 300
	for _, processorCount := range []int{1, 2, 5} {
		t.Run(fmt.Sprint(processorCount), func(t *testing.T) {
			setProcessorCount(t, processorCount)
			address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
			subscriber := dialTCP(t, address).connect("", 0, "#")
			payloadSize := func(n int) int { return n + n%50/49*150_000 }
			var publishing sync.WaitGroup
			defer publishing.Wait()
			for i := range publisherCount {
				client := dialTCP(t, address).connect("", 0)
				publishing.Go(func() {
					for n := range messageCount {
						if _, err := client.Write(encodePackets(newPublish(fmt.Sprint(i), 0, makePayload(payloadSize(n))))); err != nil {
							t.Error(err)
						}
					}
				})
			}
			nextIndex := map[string]int{}
			for range publisherCount * messageCount {
				p := receivePacket[*packets.Publish](subscriber)
				if string(p.Payload) != string(makePayload(payloadSize(nextIndex[p.Topic]))) {
					t.Fatalf("message %d of publisher %s has %d bytes", nextIndex[p.Topic], p.Topic, len(p.Payload))
				}
				nextIndex[p.Topic]++
			}
		})
	}
}

func TestEndOfStreamRightAfterAPacketPublishesTheWill(t *testing.T) {
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	subscriber := dialTCP(t, address).connect("", 0, "a")
	connect := newConnect("", 0)
	connect.WillFlag = true
	connect.WillTopic = "a"
	connect.WillMessage = []byte("will")
	connect.WillProperties = &packets.Properties{}
	for i := range 200 {
		client := dialTCP(t, address)
		client.send(connect, newPublish("a", 0, makePayload(i)))
		requireNoError(t, client.Conn.(*net.TCPConn).CloseWrite())
		subscriber.expectPayload(makePayload(i))
		subscriber.expectPayload([]byte("will"))
	}
}

func TestIdleClientHoldsNoBuffer(t *testing.T) {
	const clientCount, readSize = 50, 128 << 10
	address := serveTCP(t, newTestServer(t, server.Options{}).Serve)
	subscriber := dialTCP(t, address).connect("", 0, "a")
	overhead := len(encodePackets(newPublish("a", 0, make([]byte, readSize)))) - readSize
	for _, size := range []int{readSize - 1, readSize, readSize + 1, 4 * readSize} {
		payload := makePayload(size - overhead)
		before := measureHeap()
		for range clientCount {
			dialTCP(t, address).connect("", 0).send(newPublish("a", 0, payload))
			subscriber.expectPayload(payload)
		}
		if bytesPerClient := (measureHeap() - before) / clientCount; bytesPerClient > 40_000 && runtime.GOOS == "linux" {
			t.Errorf("a client whose last packet had %d bytes holds %d bytes", size, bytesPerClient)
		}
	}
}

func TestRealSocketsUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := dialTCP(t, serveTCP(t, newTestServer(t, server.Options{}).Serve)).connect("", 0, "a")
		client.send(newPublish("a", 0, []byte("x")))
		client.expectPayload([]byte("x"))
	})
}

func TestShutdownClosesAllDescriptors(t *testing.T) {
	countDescriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Skip("this system does not list descriptors")
		}
		return len(entries)
	}
	before := countDescriptors()
	t.Run("serve", func(t *testing.T) {
		s := newTestServer(t, server.Options{})
		address := serveTCP(t, s.Serve)
		// The writer of a client that never reads is blocked when its connection is aborted.
		dialTCP(t, address).connect("not-reading", 0, "a")
		dialTCP(t, address)
		publisher := dialTCP(t, address).connect("", 0)
		for range 20 {
			publisher.send(newPublish("a", 1, make([]byte, 1<<20)))
			receivePacket[*packets.Puback](publisher)
		}
		requireNoError(t, s.Shutdown(t.Context()))
	})
	if after := countDescriptors(); after > before {
		t.Errorf("%d descriptors are open, expected at most %d", after, before)
	}
}
