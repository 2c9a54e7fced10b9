//go:build linux

package main

import (
	"context"
	"io"
	"net"
	"strings"
	"sync"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// relay is a minimal forwarder, whose rate is a reference for any Go broker on the same machine.
// It routes a connection once, by its first topic, and then copies its packets unchanged.
type relay struct {
	mu sync.Mutex
	// subscribers is keyed by topic filter. The only supported wildcard is a trailing #.
	subscribers map[string][]*connection
}

func serveRelay(ctx context.Context, env *brokerEnvironment) error {
	listener, err := net.Listen("tcp", env.hostPort())
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	r := &relay{subscribers: map[string][]*connection{}}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			if conn, err := newConnection(conn); err == nil {
				c := relayClient{relay: r, conn: conn, ackSender: conn.newSender()}
				_ = conn.readLoop(c.consume) // the load generator reports the failure
			}
		}()
	}
}

func (r *relay) findDestinations(topic string) (destinations []*sender) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for filter, conns := range r.subscribers {
		if prefix, hasWildcard := strings.CutSuffix(filter, "#"); filter == topic || hasWildcard && strings.HasPrefix(topic, prefix) {
			for _, conn := range conns {
				destinations = append(destinations, conn.newSender())
			}
		}
	}
	return destinations
}

// relayClient is a connection to the relay, which either publishes or subscribes.
type relayClient struct {
	*relay
	conn         *connection
	ackSender    *sender
	output       []byte
	destinations []*sender
}

func (c *relayClient) consume(data []byte) (consumed int, err error) {
	var (
		encoder     packet.Encoder
		publication mqttkube.Publication
	)
	for err == nil {
		frame, size, _ := packet.Next(data[consumed:], 0)
		if size == 0 || size > len(data)-consumed {
			break
		}
		consumed += size
		switch frame.Type {
		case packet.TypeConnect:
			c.output = encoder.Connack(c.output, packet.Connack{})
		case packet.TypeDisconnect:
			return consumed, io.EOF
		case packet.TypeSubscribe:
			err = c.subscribe(frame.Body)
		case packet.TypePublish:
			_, err = packet.DecodePublish(packet.V311, frame, &publication)
			if c.destinations == nil {
				c.destinations = c.findDestinations(string(publication.Topic))
			}
			if publication.QoS > 0 {
				c.output = encoder.Ack(c.output, mqttkube.Ack{Packet: reason.Puback, ID: publication.ID})
			}
		}
	}
	for _, destination := range c.destinations {
		if err == nil {
			err = destination.send(data[:consumed])
		}
	}
	if err == nil {
		err = c.ackSender.send(c.output)
		c.output = c.output[:0]
	}
	return consumed, err
}

func (c *relayClient) subscribe(body []byte) error {
	id, subscriptions, err := packet.DecodeSubscribe(packet.V311, body)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.subscribers[subscriptions[0].Filter] = append(c.subscribers[subscriptions[0].Filter], c.conn)
	c.output = packet.Encoder{}.Suback(c.output, id, []mqttkube.Grant{{QoS: subscriptions[0].QoS}})
	return nil
}
