package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/mochi-mqtt/server/v2/hooks/auth"
	"golang.org/x/sync/errgroup"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	pairCount   = 4
	payloadSize = 64
	batchSize   = 64 // messages in one write of a publisher
	batchWindow = 4  // batches that are published and not yet delivered
)

var encoder = packet.Encoder{Version: packet.V5}

// rawClient is a minimal MQTT 5 client. It flushes writer whenever it reads from the socket.
type rawClient struct {
	conn    net.Conn
	writer  *bufio.Writer
	scanner *bufio.Scanner
	frame   packet.Frame
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func newGateway(tb testing.TB) *mqttkube.Gateway {
	bus := embedded.InMemory(embedded.Options{})
	gateway, err := mqttkube.New(bus, mqttkube.Options{})
	requireNoError(tb, err)
	tb.Cleanup(func() { requireNoError(tb, errors.Join(gateway.Shutdown(context.Background()), bus.Close())) })
	return gateway
}

func serveLoopback(tb testing.TB, bridge mqttkube.Bridge) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(tb, err)
	server, err := startBroker(bridge, new(auth.AllowHook), listener)
	requireNoError(tb, err)
	tb.Cleanup(func() { requireNoError(tb, server.Close()) })
	return listener.Addr().String()
}

func connectClient(tb testing.TB, address string, info mqttkube.ClientInfo) *rawClient {
	conn, err := net.Dial("tcp", address)
	requireNoError(tb, err)
	tb.Cleanup(func() { _ = conn.Close() })
	c := &rawClient{conn: conn, writer: bufio.NewWriter(conn)}
	c.scanner = bufio.NewScanner(c)
	c.scanner.Split(func(buffer []byte, _ bool) (int, []byte, error) {
		frame, size, err := packet.Next(buffer, 0)
		if size == 0 || size > len(buffer) {
			return 0, nil, err
		}
		c.frame = frame
		return size, buffer[:size], err
	})
	c.queuePacket(encoder.Connect(nil, packet.Connect{Version: packet.V5, Info: info}))
	requireNoError(tb, c.readPacket(packet.TypeConnack))
	return c
}

func (c *rawClient) Read(buffer []byte) (int, error) {
	if err := errors.Join(c.writer.Flush(), c.conn.SetReadDeadline(time.Now().Add(10*time.Second))); err != nil {
		return 0, err
	}
	return c.conn.Read(buffer)
}

// queuePacket leaves a write error to the next Read.
func (c *rawClient) queuePacket(encoded []byte) { _, _ = c.writer.Write(encoded) }

func (c *rawClient) readPacket(expected packet.Type) error {
	if !c.scanner.Scan() {
		return errors.Join(io.ErrUnexpectedEOF, c.scanner.Err())
	}
	if c.frame.Type != expected {
		return fmt.Errorf("read packet type %v, expected %v", c.frame.Type, expected)
	}
	return nil
}

func (c *rawClient) subscribeFilter(tb testing.TB, filter string, qos byte) {
	c.queuePacket(encoder.Subscribe(nil, 1, mqttkube.Subscription{Filter: filter, QoS: qos}))
	requireNoError(tb, c.readPacket(packet.TypeSuback))
}

// publishBatches sends one value to window for each batch, and reads each PUBACK.
func (c *rawClient) publishBatches(ctx context.Context, topic string, qos byte, batchCount int, window chan<- struct{}) error {
	message := mqttkube.Delivery{Topic: topic, Payload: make([]byte, payloadSize), QoS: qos}
	var encoded []byte
	for batch := range batchCount + batchWindow {
		for i := 0; qos > 0 && batch >= batchWindow && i < batchSize; i++ {
			if err := c.readPacket(packet.TypePuback); err != nil {
				return err
			}
		}
		if batch >= batchCount {
			continue
		}
		select {
		case window <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		encoded = encoded[:0]
		for range batchSize {
			message.ID = message.ID%0xFFFF + 1
			encoded, _ = encoder.PublishHeader(encoded, &message)
			encoded = append(encoded, message.Payload...)
		}
		if _, err := c.conn.Write(encoded); err != nil {
			return err
		}
	}
	return nil
}

// receiveBatches acknowledges each delivery, and receives one value from window for each batch.
func (c *rawClient) receiveBatches(batchCount int, window <-chan struct{}) error {
	var message mqttkube.Publication
	for range batchCount {
		for range batchSize {
			if err := c.readPacket(packet.TypePublish); err != nil {
				return err
			}
			if _, err := packet.DecodeDelivery(packet.V5, c.frame, &message); err != nil {
				return err
			}
			if message.QoS > 0 {
				c.queuePacket(encoder.Ack(c.writer.AvailableBuffer(), mqttkube.Ack{Packet: reason.Puback, ID: message.ID}))
			}
		}
		<-window
	}
	return c.writer.Flush()
}

// BenchmarkStream compares the delivery rate of mochi alone with that of mochi, the shim and the embedded bus.
func BenchmarkStream(b *testing.B) {
	for qos := range byte(2) {
		b.Run(fmt.Sprintf("qos%d/bare", qos), func(b *testing.B) { streamMessages(b, serveLoopback(b, nil), qos) })
		b.Run(fmt.Sprintf("qos%d/shim", qos), func(b *testing.B) { streamMessages(b, serveLoopback(b, newGateway(b)), qos) })
	}
}

func streamMessages(b *testing.B, address string, qos byte) {
	var publishers, subscribers [pairCount]*rawClient
	for i := range pairCount {
		publishers[i] = connectClient(b, address, mqttkube.ClientInfo{ID: fmt.Sprint("publisher-", i), CleanStart: true})
		subscribers[i] = connectClient(b, address, mqttkube.ClientInfo{ID: fmt.Sprint("subscriber-", i), CleanStart: true})
		subscribers[i].subscribeFilter(b, fmt.Sprint("events/stream/", i), qos)
	}
	batchCount := b.N/(pairCount*batchSize) + 1
	group, ctx := errgroup.WithContext(b.Context())
	b.ResetTimer()
	for i := range pairCount {
		window := make(chan struct{}, batchWindow)
		group.Go(func() error {
			return publishers[i].publishBatches(ctx, fmt.Sprint("events/stream/", i), qos, batchCount, window)
		})
		group.Go(func() error { return subscribers[i].receiveBatches(batchCount, window) })
	}
	requireNoError(b, group.Wait())
	b.StopTimer()
	b.ReportMetric(float64(batchCount*batchSize*pairCount)/b.Elapsed().Seconds(), "deliveries/s")
}
