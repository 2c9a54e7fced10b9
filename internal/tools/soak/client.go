//go:build unix

package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	tickInterval = 10 * time.Millisecond
	// maxInflight limits the unacknowledged publishes of a client.
	maxInflight = 500
	// dupFlag is the DUP bit in the flags of a PUBLISH packet.
	dupFlag = 0x08
)

var (
	encoder     = packet.Encoder{Version: packet.V5}
	errTakeover = errors.New("session takeover requested")
)

// client is an MQTT 5 client that has a persistent session and reconnects automatically.
// One goroutine does all its work, so its callbacks need no lock.
type client struct {
	run     *soakRun
	id      string
	gateway *process
	proxy   *proxy
	// buildSubscription, if set, returns the subscription for a new session.
	buildSubscription func() mqttkube.Subscription
	// handleMessage is called for each message, and may return a response to publish.
	handleMessage func(message *mqttkube.Publication, dup bool) (response *mqttkube.Delivery)
	// ledger, if set, makes the client publish the messages of buildMessage, and records them.
	ledger       *ledger
	buildMessage func(sequence int) mqttkube.Delivery

	takeover chan struct{}
	// sessionInstance is the gateway instance that holds the session, and subscribed refers to that session.
	sessionInstance *processInstance
	subscribed      atomic.Bool
	// idle means that publishing has stopped and no acknowledgement is pending.
	idle atomic.Bool

	// The remaining fields belong to the current connection. inflight maps packet ids to
	// sequence numbers, and is nil until the connection is accepted.
	output       []byte
	lastPacketID uint16
	inflight     map[uint16]int
}

// connection delivers its packets on frames, which is closed when the connection ends.
type connection struct {
	net.Conn
	frames chan packet.Frame
}

// runSession reconnects and serves until ctx ends, and then discards the session.
func (c *client) runSession(ctx context.Context) {
	for ctx.Err() == nil {
		conn, err := c.connect(true)
		if err == nil {
			err = c.serveConnection(ctx, conn)
		}
		if conn != nil {
			c.discardFrames(conn)
			if !errors.Is(err, errTakeover) { // after a takeover, the gateway must close the old connection
				conn.Close()
			}
		}
		if code := reason.Of(err); code > reason.Unspecified && code != reason.ServerShuttingDown {
			c.run.fail(fmt.Errorf("%s: %w", c.id, err))
		}
		if c.inflight == nil {
			wait.Sleep(ctx, 5*tickInterval)
		}
	}
	if conn, _ := c.connect(false); conn != nil {
		c.discardFrames(conn)
		conn.Close()
	}
}

func (c *client) isBusy() bool { return !c.idle.Load() }

func (c *client) discardFrames(conn *connection) {
	c.run.goroutines.Go(func() {
		for range conn.frames {
		}
	})
}

func (c *client) dial() (*connection, error) {
	socket, err := net.Dial("tcp", c.proxy.address)
	if err != nil {
		return nil, err
	}
	conn := &connection{Conn: socket, frames: make(chan packet.Frame, 256)}
	c.run.goroutines.Go(func() {
		defer close(conn.frames)
		defer socket.Close()
		scanner := bufio.NewScanner(socket)
		scanner.Split(func(data []byte, _ bool) (int, []byte, error) {
			_, size, err := packet.Next(data, 0)
			if err != nil || size == 0 || size > len(data) {
				return 0, nil, err
			}
			return size, bytes.Clone(data[:size]), nil
		})
		for scanner.Scan() {
			frame, _, _ := packet.Next(scanner.Bytes(), 0)
			conn.frames <- frame
		}
	})
	return conn, nil
}

// connect resumes the session if resume is true, and otherwise discards it. It can return both a connection and an error.
func (c *client) connect(resume bool) (*connection, error) {
	instance := c.gateway.instance.Load()
	c.output = c.output[:0]
	c.inflight = nil
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	info := mqttkube.ClientInfo{ID: c.id, CleanStart: !resume}
	if resume {
		info.SessionExpiry = time.Hour
	}
	if _, err := conn.Write(encoder.Connect(nil, packet.Connect{Info: info})); err != nil {
		return conn, err
	}
	frame, open := <-conn.frames
	if !open || c.gateway.instance.Load() != instance {
		return conn, net.ErrClosed
	}
	connack, err := packet.DecodeConnack(packet.V5, frame.Body)
	switch err := cmp.Or(err, connack.Err); {
	case err != nil || !resume:
		return conn, err
	case instance != c.sessionInstance:
		c.subscribed.Store(c.buildSubscription == nil)
	case !connack.Terms.SessionPresent && !instance.stopping.Load():
		c.run.fail(fmt.Errorf("client %s lost its session, although gateway %s did not restart", c.id, c.gateway.name))
	}
	c.sessionInstance = instance
	c.inflight = map[uint16]int{}
	return conn, nil
}

func (c *client) serveConnection(ctx context.Context, conn *connection) error {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	var publishCredit float64
	subscribeTimer := time.After(0)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-c.takeover:
			return errTakeover
		case <-subscribeTimer:
			if !c.subscribed.Load() {
				c.output = encoder.Subscribe(c.output, c.allocatePacketID(), c.buildSubscription())
			}
		case <-ticker.C:
			publishing := c.run.publishing.Load()
			c.idle.Store(!publishing && len(c.inflight) == 0)
			publishCredit += float64(c.run.Rate) * tickInterval.Seconds()
			for publishCredit >= 1 {
				publishCredit--
				if c.ledger != nil && publishing && c.subscribed.Load() && len(c.inflight) < maxInflight {
					c.publishNext()
				}
			}
		case frame, open := <-conn.frames:
			if !open {
				return net.ErrClosed
			}
			if err := c.handlePacket(frame); err != nil {
				return err
			}
			if frame.Type == packet.TypeSuback {
				subscribeTimer = time.After(10 * tickInterval) // retries a refused subscription
			}
		}
		if len(c.output) > 0 && (len(conn.frames) == 0 || len(c.output) > 4096) {
			if _, err := conn.Write(c.output); err != nil {
				return err
			}
			c.output = c.output[:0]
		}
	}
}

func (c *client) handlePacket(frame packet.Frame) error {
	switch frame.Type {
	case packet.TypePublish:
		var message mqttkube.Publication
		if _, err := packet.DecodeDelivery(packet.V5, frame, &message); err != nil {
			return err
		}
		if response := c.handleMessage(&message, frame.Flags&dupFlag != 0); response != nil {
			c.appendPublish(response)
		}
		c.output = encoder.Ack(c.output, mqttkube.Ack{Packet: reason.Puback, ID: message.ID})
		return nil
	case packet.TypePuback:
		ack, err := packet.DecodeAck(packet.V5, frame)
		sequence, isInflight := c.inflight[ack.ID]
		if err != nil || !isInflight {
			return cmp.Or(err, reason.New(reason.ProtocolError, fmt.Sprint("PUBACK for unknown packet id ", ack.ID)))
		}
		delete(c.inflight, ack.ID)
		c.ledger.recordAck(sequence, ack.Err == nil)
		return nil
	case packet.TypeSuback:
		_, grants, err := packet.DecodeSuback(packet.V5, frame.Body)
		c.subscribed.Store(err == nil && grants[0].Err == nil)
		return err
	case packet.TypeDisconnect:
		disconnect, err := packet.DecodeDisconnect(packet.V5, frame.Body)
		if disconnect.Code == reason.SessionTakenOver { // by an earlier CONNECT that a stall delayed
			return net.ErrClosed
		}
		return cmp.Or(err, error(disconnect.Code))
	}
	return reason.New(reason.ProtocolError, fmt.Sprint("unexpected packet ", frame.Type))
}

func (c *client) publishNext() {
	sequence := c.ledger.recordPublish()
	message := c.buildMessage(sequence)
	message.QoS = 1
	message.ID = c.allocatePacketID()
	c.inflight[message.ID] = sequence
	c.appendPublish(&message)
}

func (c *client) appendPublish(message *mqttkube.Delivery) {
	c.output, _ = encoder.PublishHeader(c.output, message)
	c.output = append(c.output, message.Payload...)
}

func (c *client) allocatePacketID() uint16 {
	c.lastPacketID = max(c.lastPacketID+1, 1)
	return c.lastPacketID
}
