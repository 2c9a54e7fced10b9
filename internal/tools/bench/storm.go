//go:build linux

package main

import (
	"cmp"
	"fmt"
	"sync/atomic"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
)

// measureConnectStorm measures clients that repeat connectAndDisconnect.
func measureConnectStorm(r *benchmarkRun) (result, error) {
	var stopped atomic.Bool
	clientsResult := make(chan error)
	go func() {
		clientsResult <- r.runTasks(r.clientCount, r.clientCount, func(i int) error {
			for iteration := 0; !stopped.Load(); iteration++ {
				if err := r.connectAndDisconnect(fmt.Sprint("c", i, "-", iteration)); err != nil {
					return err
				}
			}
			return nil
		})
	}()
	measured, err := r.measureSteadyState()
	stopped.Store(true)
	return measured, cmp.Or(err, <-clientsResult)
}

var disconnectPacket = []byte{byte(packet.TypeDisconnect) << 4, 0}

// connectAndDisconnect records the latency from dialing to CONNACK, sends DISCONNECT and waits for the broker to close.
func (r *benchmarkRun) connectAndDisconnect(name string) error {
	start := readClock()
	c, err := r.connectClient(name, role{})
	if err != nil {
		return err
	}
	r.latencies.add(readClock()-start, 1)
	c.disconnecting.Store(true)
	if err := c.controlSender.send(disconnectPacket); err != nil {
		return err
	}
	<-c.closed // if the client closes first, FlashMQ can drop the next client on that file descriptor
	return nil
}

// measureSubscribeStorm measures SUBSCRIBE packets with one filter each, until every topic has a
// subscription or the run's duration has elapsed.
func measureSubscribeStorm(r *benchmarkRun) (result, error) {
	clients := make([]*client, r.clientCount)
	batches := make([][][]byte, r.clientCount) // for each client, the writes of r.window packets each
	err := r.runTasks(r.clientCount, setupConcurrency, func(i int) error {
		c, err := r.connectClient(fmt.Sprint("s", i), role{})
		if err != nil {
			return err
		}
		clients[i] = c
		batches[i] = make([][]byte, r.topicCount/r.clientCount/r.window)
		for n := range len(batches[i]) * r.window {
			batch := &batches[i][n/r.window]
			*batch = c.encoder.Subscribe(*batch, toPacketID(uint32(n)), mqttkube.Subscription{Filter: r.buildNumberedFilter(i, n)})
		}
		return nil
	})
	if err != nil {
		return result{}, err
	}
	start := r.takeSnapshot()
	err = r.runTasks(r.clientCount, r.clientCount, func(i int) error {
		for _, batch := range batches[i] {
			sentAt := readClock()
			if err := clients[i].sendAndWait(batch, r.window); err != nil {
				return err
			}
			now := readClock()
			r.latencies.add(now-sentAt, int64(r.window))
			if now-start.takenAt > int64(r.duration) {
				break
			}
		}
		return nil
	})
	if err != nil {
		return result{}, err
	}
	return r.takeSnapshot().resultSince(start), nil
}

// measureIdleMemory measures the resident memory per subscribed client, after the clients have been idle for the run's duration.
func measureIdleMemory(r *benchmarkRun) (result, error) {
	before, err := readResidentBytes(r.pids...)
	if err != nil {
		return result{}, err
	}
	err = r.runTasks(r.clientCount, setupConcurrency, func(i int) error {
		c, err := r.connectClient(fmt.Sprint("s", i), role{})
		if err != nil {
			return err
		}
		return c.subscribe(mqttkube.Subscription{Filter: r.buildTopic(i)})
	})
	r.disableStallDetection()
	if err := cmp.Or(err, r.sleep(r.duration)); err != nil {
		return result{}, err
	}
	after, err := readResidentBytes(r.pids...)
	return result{memory: float64(after-before) / float64(r.clientCount)}, err
}
