package kubemq_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/kubemq-io/protobuf/go"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// Each benchmark has one client, and counts messages of 300 bytes. "native" is a
// gRPC client with batches of 200. "one-call" is that client with a call for each message,
// which is the upper bound for a gateway that does not batch. "mqtt" goes through a gateway.
const (
	nativeBatchSize = 200
	maxInflight     = 1000
)

var payload = make([]byte, 300)

func runBenchmark(b *testing.B, name string, run func(b *testing.B, address, channel string)) {
	b.Run(name, func(b *testing.B) {
		run(b, requireRealServer(b), newChannelName())
		b.StopTimer()
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msgs/s")
	})
}

func BenchmarkEvents(b *testing.B) {
	runBenchmark(b, "native", func(b *testing.B, address, channel string) {
		client := dialStub(b, address)
		event := &pb.Event{ClientID: "bench", Channel: channel, Body: payload}
		b.ResetTimer()
		for remaining := b.N; remaining > 0; remaining -= nativeBatchSize {
			stream, err := client.SendEventsStream(b.Context())
			requireNoError(b, err)
			for range min(remaining, nativeBatchSize) {
				requireNoError(b, stream.Send(event))
			}
			requireNoError(b, stream.CloseSend())
			if result, err := stream.Recv(); !errors.Is(err, io.EOF) {
				b.Fatal(result, err)
			}
		}
	})
	runBenchmark(b, "one-call", func(b *testing.B, address, channel string) {
		client := dialStub(b, address)
		for b.Loop() {
			_, err := client.SendEvent(b.Context(), &pb.Event{ClientID: "bench", Channel: channel, Body: payload})
			requireNoError(b, err)
		}
	})
	runBenchmark(b, "mqtt-qos0", func(b *testing.B, address, channel string) {
		newLoadClient(b, address).publishMessages("events/"+channel, 0)
	})
	runBenchmark(b, "mqtt-qos1", func(b *testing.B, address, channel string) {
		newLoadClient(b, address).publishMessages("events/"+channel, 1)
	})
}

func fillQueue(b *testing.B, client pb.KubemqClient, channel string, count int) {
	batch := slices.Repeat([]*pb.QueueMessage{{ClientID: "bench", Channel: channel, Body: payload}}, nativeBatchSize)
	for ; count > 0; count -= nativeBatchSize {
		request := &pb.QueueMessagesBatchRequest{Messages: batch[:min(count, nativeBatchSize)]}
		response, err := client.SendQueueMessagesBatch(newTimeoutContext(b), request)
		requireNoError(b, err)
		if response.HaveErrors {
			b.Fatal(response.Results[0])
		}
	}
}

func BenchmarkProduce(b *testing.B) {
	runBenchmark(b, "native", func(b *testing.B, address, channel string) { fillQueue(b, dialStub(b, address), channel, b.N) })
	runBenchmark(b, "one-call", func(b *testing.B, address, channel string) {
		client := dialStub(b, address)
		for b.Loop() {
			_, err := client.SendQueueMessage(b.Context(), &pb.QueueMessage{ClientID: "bench", Channel: channel, Body: payload})
			requireNoError(b, err)
		}
	})
	runBenchmark(b, "mqtt", func(b *testing.B, address, channel string) {
		newLoadClient(b, address).publishMessages("queues/"+channel, 1)
	})
}

func BenchmarkConsume(b *testing.B) {
	consumeNatively := func(size int) func(*testing.B, string, string) {
		return func(b *testing.B, address, channel string) {
			client := dialStub(b, address)
			fillQueue(b, client, channel, b.N)
			stream, err := client.QueuesDownstream(b.Context())
			requireNoError(b, err)
			b.ResetTimer()
			for remaining := b.N; remaining > 0; {
				requireNoError(b, stream.Send(&pb.QueuesDownstreamRequest{
					ClientID: "bench", Channel: channel, RequestTypeData: pb.QueuesDownstreamRequestType_Get, MaxItems: int32(min(remaining, size)),
				}))
				response, err := stream.Recv()
				requireNoError(b, err)
				if response.IsError {
					b.Fatal(response.Error)
				}
				remaining -= len(response.Messages)
				requireNoError(b, stream.Send(&pb.QueuesDownstreamRequest{
					ClientID: "bench", RequestTypeData: pb.QueuesDownstreamRequestType_AckAll, RefTransactionId: response.TransactionId,
				}))
			}
		}
	}
	runBenchmark(b, "native", consumeNatively(nativeBatchSize))
	runBenchmark(b, "one-call", consumeNatively(1))
	runBenchmark(b, "mqtt", func(b *testing.B, address, channel string) {
		fillQueue(b, dialStub(b, address), channel, b.N)
		c := newLoadClient(b, address)
		b.ResetTimer()
		c.subscribeToQueue(channel)
		for range b.N {
			c.receiveAndAck()
		}
	})
	runBenchmark(b, "two-back-ends", func(b *testing.B, address, channel string) {
		fillQueue(b, dialStub(b, address), channel, b.N)
		ctx, cancel := context.WithCancel(b.Context())
		defer cancel()
		var remaining atomic.Int64
		var consumers sync.WaitGroup
		remaining.Store(int64(b.N))
		b.ResetTimer()
		for range 2 {
			consumer, err := dialBackend(b, address, kubemq.Options{}).Consume(ctx, channel)
			requireNoError(b, err)
			consumers.Go(func() {
				for jobs, err := consumer.Receive(ctx, maxInflight); err == nil; jobs, err = consumer.Receive(ctx, maxInflight) {
					var acked []backend.Lease
					for _, job := range jobs {
						acked = append(acked, job.Lease)
					}
					if consumer.Settle(ctx, acked, nil) != nil || remaining.Add(-int64(len(jobs))) <= 0 {
						cancel()
					}
				}
			})
		}
		consumers.Wait()
	})
}

// BenchmarkIdleQueue measures the latency of a queue message from a native producer to a waiting MQTT consumer.
func BenchmarkIdleQueue(b *testing.B) {
	address, channel := requireRealServer(b), newChannelName()
	client := dialStub(b, address)
	c := newLoadClient(b, address)
	c.subscribeToQueue(channel)
	var latencies []time.Duration
	for b.Loop() {
		requireNoError(b, c.writer.Flush())
		time.Sleep(50 * time.Millisecond)
		startTime := time.Now()
		_, err := client.SendQueueMessage(b.Context(), &pb.QueueMessage{ClientID: "bench", Channel: channel, Body: payload})
		requireNoError(b, err)
		c.receiveAndAck()
		latencies = append(latencies, time.Since(startTime))
	}
	slices.Sort(latencies)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(latencies[len(latencies)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(latencies[len(latencies)*9/10].Seconds()*1000, "p90-ms")
}

// loadClient is an MQTT 5 client with little overhead.
type loadClient struct {
	b *testing.B
	packet.Encoder
	reader *bufio.Reader
	writer *bufio.Writer
}

func newLoadClient(b *testing.B, address string) *loadClient {
	conn, err := net.Dial("tcp", serveMQTT(b, dialBackend(b, address, kubemq.Options{})))
	requireNoError(b, err)
	b.Cleanup(func() { conn.Close() })
	c := &loadClient{
		b: b, Version: packet.V5,
		reader: bufio.NewReaderSize(conn, 64<<10), writer: bufio.NewWriterSize(conn, 64<<10),
	}
	c.writePacket(c.Connect(nil, packet.Connect{Info: shim.ClientInfo{ID: "bench", CleanStart: true, ReceiveMaximum: maxInflight}}))
	c.readPacket(packet.TypeConnack)
	return c
}

func (c *loadClient) writePacket(data []byte) { _, _ = c.writer.Write(data) } // Flush reports a failure

// readPacket returns the next packet, which is valid until the next call. It flushes before it blocks.
func (c *loadClient) readPacket(expected packet.Type) packet.Frame {
	for {
		data, _ := c.reader.Peek(c.reader.Buffered())
		frame, size, err := packet.Next(data, 0)
		if err == nil && size > 0 && size <= len(data) && frame.Type == expected {
			_, _ = c.reader.Discard(size) // it is buffered
			return frame
		} else if err != nil || size > 0 && frame.Type != expected {
			c.b.Fatalf("got %v and %v, expected %v", frame.Type, err, expected)
		}
		requireNoError(c.b, c.writer.Flush())
		_, err = c.reader.Peek(len(data) + 1)
		requireNoError(c.b, err)
	}
}

// publishMessages publishes b.N messages. The last has QoS 1, so that its acknowledgement confirms all the others.
func (c *loadClient) publishMessages(name string, qos byte) {
	inflight := 0
	waitForAcks := func(limit int) {
		for inflight > limit {
			inflight--
			if ack, err := packet.DecodeAck(packet.V5, c.readPacket(packet.TypePuback)); err != nil || ack.Err != nil {
				c.b.Fatal(err, ack.Err)
			}
		}
	}
	c.b.ResetTimer()
	for i := range c.b.N {
		d := shim.Delivery{Topic: name, Payload: payload}
		if qos == 1 || i == c.b.N-1 {
			waitForAcks(maxInflight - 1)
			d.QoS, d.ID = 1, uint16(i%65535+1)
			inflight++
		}
		header, _ := c.PublishHeader(c.writer.AvailableBuffer(), &d)
		c.writePacket(append(header, payload...))
	}
	waitForAcks(0)
}

func (c *loadClient) subscribeToQueue(channel string) {
	c.writePacket(c.Subscribe(nil, 1, shim.Subscription{Filter: "$share/g/queues/" + channel, QoS: 1}))
	c.readPacket(packet.TypeSuback)
}

func (c *loadClient) receiveAndAck() {
	var delivery shim.Publication
	if _, err := packet.DecodeDelivery(packet.V5, c.readPacket(packet.TypePublish), &delivery); err != nil {
		c.b.Fatal(err)
	}
	c.writePacket(c.Ack(c.writer.AvailableBuffer(), shim.Ack{Packet: reason.Puback, ID: delivery.ID}))
}
