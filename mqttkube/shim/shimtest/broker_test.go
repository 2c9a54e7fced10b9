package shimtest_test

import (
	"context"
	"net"
	"sync"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// startBroker is a BridgeHarness.Broker. It starts a minimal broker that has no sessions, passes
// every topic to bridge, and delivers at QoS 0 or 1.
func startBroker(bridge mqttkube.Bridge, listener net.Listener) (shutdown func(context.Context) error, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return
			}
			c := &brokerConn{bridge: bridge, socket: socket, subscribers: map[string]mqttkube.Subscriber{}}
			running.Go(func() { c.serveClient(ctx) })
		}
	})
	return func(context.Context) error {
		defer running.Wait()
		cancel()
		return listener.Close()
	}, nil
}

// brokerConn is one connection of the broker of startBroker.
type brokerConn struct {
	bridge      mqttkube.Bridge
	socket      net.Conn
	encoder     packet.Encoder
	identity    mqttkube.Identity
	subscribers map[string]mqttkube.Subscriber
	// freePacketIDs holds the unused ids within the client's Receive Maximum.
	freePacketIDs chan uint16
	// inFlight maps a packet id to the mqttkube.Settler of its delivery.
	inFlight sync.Map
}

// serveClient handles packets until the connection fails or ctx ends.
func (c *brokerConn) serveClient(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = c.socket.Close() })
	defer func() {
		for filter := range c.subscribers {
			c.removeSubscription(filter)
		}
	}()
	var pending []byte
	buffer := make([]byte, 4096)
	for {
		frame, size, err := packet.Next(pending, 0)
		switch {
		case err != nil:
		case size > 0 && size <= len(pending):
			pending = pending[size:]
			err = c.handlePacket(ctx, frame)
		default:
			size, err = c.socket.Read(buffer)
			pending = append(pending, buffer[:size]...)
		}
		if err != nil {
			return
		}
	}
}

// writePacket ignores errors, because the next read reports a broken connection.
func (c *brokerConn) writePacket(wire []byte) { _, _ = c.socket.Write(wire) }

// handlePacket returns an error if the connection must be closed.
func (c *brokerConn) handlePacket(ctx context.Context, frame packet.Frame) error {
	switch frame.Type {
	case packet.TypeConnect:
		return c.handleConnect(frame)
	case packet.TypePublish:
		return c.handlePublish(ctx, frame)
	case packet.TypePuback:
		return c.handlePuback(frame)
	case packet.TypeSubscribe:
		return c.handleSubscribe(ctx, frame)
	case packet.TypeUnsubscribe:
		id, filters, err := packet.DecodeUnsubscribe(c.encoder.Version, frame.Body)
		var existed []bool
		for _, filter := range filters {
			existed = append(existed, c.removeSubscription(filter))
		}
		c.writePacket(c.encoder.Unsuback(nil, id, existed))
		return err
	case packet.TypePingreq:
		c.writePacket(c.encoder.Pingresp(nil))
		return nil
	default:
		return net.ErrClosed
	}
}

func (c *brokerConn) handleConnect(frame packet.Frame) error {
	connect, err := packet.DecodeConnect(frame.Body)
	c.encoder.Version, c.identity.ClientID = connect.Version, connect.Info.ID
	window := uint16(100)
	if limit := connect.Info.ReceiveMaximum; limit > 0 {
		window = min(window, limit)
	}
	c.freePacketIDs = make(chan uint16, window)
	for id := range window {
		c.freePacketIDs <- id + 1
	}
	c.writePacket(c.encoder.Connack(nil, packet.Connack{Err: err, MaxQoS: 2, Terms: mqttkube.Terms{ReceiveMaximum: 100}}))
	return err
}

func (c *brokerConn) handlePublish(ctx context.Context, frame packet.Frame) error {
	var p mqttkube.Publication
	if _, err := packet.DecodePublish(c.encoder.Version, frame, &p); err != nil {
		return err
	}
	err := c.bridge.Publish(ctx, c.identity, p)
	if p.QoS == 0 {
		return nil
	}
	if err != nil && c.encoder.Version == packet.V311 {
		return err
	}
	c.writePacket(c.encoder.Ack(nil, mqttkube.Ack{Packet: reason.Puback + reason.Packet(p.QoS-1), ID: p.ID, Err: err}))
	return nil
}

func (c *brokerConn) handlePuback(frame packet.Frame) error {
	ack, err := packet.DecodeAck(c.encoder.Version, frame)
	if settler, exists := c.inFlight.LoadAndDelete(ack.ID); exists {
		if ack.Err == nil {
			settler.(mqttkube.Settler).Ack()
		} else {
			settler.(mqttkube.Settler).Nack(0)
		}
		c.freePacketIDs <- ack.ID
	}
	return err
}

func (c *brokerConn) handleSubscribe(ctx context.Context, frame packet.Frame) error {
	id, subscriptions, err := packet.DecodeSubscribe(c.encoder.Version, frame.Body)
	grants := make([]mqttkube.Grant, len(subscriptions))
	for i, s := range subscriptions {
		c.removeSubscription(s.Filter)
		options := mqttkube.SubscribeOptions{Filter: s.Filter, QoS: min(s.QoS, 1), Properties: s.Properties}
		subscriber, err := c.bridge.Subscribe(ctx, c.identity, options, c.deliverMessage)
		grants[i].Err = err
		if err == nil {
			c.subscribers[s.Filter], grants[i].QoS = subscriber, subscriber.QoS()
		}
	}
	c.writePacket(c.encoder.Suback(nil, id, grants))
	return err
}

func (c *brokerConn) removeSubscription(filter string) (existed bool) {
	subscriber, existed := c.subscribers[filter]
	if existed {
		_ = subscriber.Close() // the subscription has ended either way
		delete(c.subscribers, filter)
	}
	return existed
}

func (c *brokerConn) deliverMessage(ctx context.Context, m *mqttkube.Received) {
	if m.QoS > 0 {
		select {
		case m.ID = <-c.freePacketIDs:
			c.inFlight.Store(m.ID, m.Settler)
		case <-ctx.Done():
			return
		}
	}
	header, _ := c.encoder.PublishHeader(nil, &m.Delivery) // encoder.MaxSize is zero
	c.writePacket(append(header, m.Payload...))
}
