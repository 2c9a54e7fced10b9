package kubemq

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/internal/wait"
)

const (
	// probeDelay is about the longest time that an idle server takes to set up a subscription.
	probeDelay = 10 * time.Millisecond
	// refusedProbeDelay replaces the measured delay if the server refuses a probe.
	refusedProbeDelay = 5 * probeDelay
)

// probeChannel has a prefix that topic.Reserved denies to MQTT clients.
var probeChannel = "kubemq.cluster.internal.mqttkube." + rand.Text()

// waitUntilActive waits until the server delivers messages on a new stream. It returns
// false if the server refuses the stream, which also ends ctx.
func waitUntilActive(ctx context.Context, conn *connection, stream grpc.ClientStream) bool {
	if conn.isMQTTKubeServer {
		header, _ := stream.Header() // Recv returns the error
		return len(header[kubewire.ReadyHeader]) > 0
	}
	wait.ForSignal(ctx, conn.probes.requestCall().done)
	return ctx.Err() == nil
}

// runProbe returns when the subscriptions that were opened before it can be assumed active.
//
// KubeMQ does not signal that, and a test message on a subscription's own channel would reach
// other subscribers. So runProbe opens a private subscription, waits until it receives a message,
// and then waits as long again, which scales with the server's load. It uses commands,
// which a wildcard subscription to events does not receive.
func runProbe(conn *connection) struct{} {
	startTime := time.Now()
	var calls sync.WaitGroup
	defer calls.Wait()
	ctx, cancel := context.WithTimeout(conn.addMetadata(conn.ctx), conn.options.Timeout)
	defer cancel()

	requestID := rand.Text()
	sendingCtx, stopSending := context.WithCancel(ctx)
	defer stopSending()
	calls.Go(func() {
		defer stopSending()
		receiveProbe(ctx, conn, requestID)
	})
	for delay := probeDelay; wait.Sleep(sendingCtx, delay); delay = min(2*delay, 250*time.Millisecond) {
		calls.Go(func() {
			_, err := conn.stub.SendRequest(ctx, &pb.Request{
				RequestID: requestID, RequestTypeData: pb.Request_Command, ClientID: conn.options.ClientID, Channel: probeChannel,
				Metadata: "probe", Timeout: int32(min(conn.options.Timeout, time.Minute).Milliseconds()),
			})
			if err != nil && isCallRefused(err, true) {
				wait.Sleep(sendingCtx, refusedProbeDelay)
				stopSending()
			}
		})
	}
	wait.Sleep(conn.ctx, min(max(time.Since(startTime), probeDelay), time.Second))
	return struct{}{}
}

// receiveProbe subscribes to probeChannel, and returns when the command with requestID arrives.
func receiveProbe(ctx context.Context, conn *connection, requestID string) {
	stream, err := conn.stub.SubscribeToRequests(ctx, &pb.Subscribe{
		SubscribeTypeData: pb.Subscribe_Commands, ClientID: conn.options.ClientID, Channel: probeChannel,
	})
	for err == nil {
		var request *pb.Request
		request, err = stream.Recv()
		if err == nil && request.RequestID == requestID {
			// The response only keeps the server from logging a timeout.
			_, _ = conn.stub.SendResponse(ctx, &pb.Response{
				ClientID: conn.options.ClientID, RequestID: requestID, ReplyChannel: request.ReplyChannel, Executed: true,
			})
			return
		}
	}
	wait.Sleep(ctx, refusedProbeDelay)
}
