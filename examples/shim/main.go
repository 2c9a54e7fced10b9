// Shim is the smallest host that connects your own broker to the gateway. It implements an Outbox for the packets to a
// client, and calls a Session method for each packet from the client. To keep it short, its packets are lines of text.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// outbox implements mqttkube.Outbox. Its methods must not block, so they queue lines for writeLoop.
type outbox struct {
	lines chan string
	conn  net.Conn
}

func (o outbox) Deliver(deliveries []mqttkube.Delivery) (int, error) {
	if len(o.lines) >= cap(o.lines)/2 { // the other half is reserved for acknowledgements
		return 0, mqttkube.ErrFull // the gateway keeps the deliveries until Session.Ready
	}
	for _, d := range deliveries {
		o.enqueue(fmt.Sprintf("PUBLISH %d %q %q", d.ID, d.Topic, d.Payload)) // d is borrowed, and Sprintf copies it
	}
	return len(deliveries), nil
}

func (o outbox) Acknowledge(ack mqttkube.Ack) {
	o.enqueue(fmt.Sprint("PUBACK ", ack.ID, " ", reason.Of(ack.Err)))
}

// Flush does nothing, because writeLoop sends each line as soon as it is queued.
func (o outbox) Flush() {}

// Disconnect closes the connection. An MQTT broker first sends the queued packets, and a DISCONNECT with the cause.
func (o outbox) Disconnect(error) { o.conn.Close() }

func (o outbox) enqueue(line string) {
	select {
	case o.lines <- line:
	default: // the client keeps sending but does not read
		o.conn.Close()
	}
}

// writeLoop writes the queued lines to the client until ctx ends or a write fails.
func (o outbox) writeLoop(ctx context.Context, session *mqttkube.Session) {
	defer o.conn.Close()
	for {
		select {
		case line := <-o.lines:
			if len(o.lines) == 0 {
				session.Ready() // resumes deliveries after ErrFull, and starts those that must follow a SUBACK
			}
			if _, err := fmt.Fprintln(o.conn, line); err != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// serveConnection connects a client to the gateway, and passes its packets to the session until the connection ends.
func serveConnection(gateway mqttkube.Connector, conn net.Conn, clientID string) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer conn.Close()
	output := outbox{lines: make(chan string, 4096), conn: conn}
	session, err := gateway.Connect(ctx, mqttkube.ClientInfo{ID: clientID, CleanStart: true}, output)
	if err != nil {
		fmt.Fprintln(conn, "REFUSED", reason.Of(err))
		return
	}
	defer session.Detach(nil)
	session.Ready() // starts deliveries; an MQTT broker queues its CONNACK first
	go output.writeLoop(ctx, session)

	for scanner := bufio.NewScanner(conn); scanner.Scan(); {
		var packetType, topic, payload string
		var packetID uint16
		fieldCount, _ := fmt.Sscanf(scanner.Text(), "%s %d %q %q", &packetType, &packetID, &topic, &payload)
		switch {
		case packetType == "PUBLISH" && fieldCount == 4: // the gateway passes the result to outbox.Acknowledge
			session.Publish(mqttkube.Publication{ID: packetID, QoS: 1, Topic: []byte(topic), Payload: []byte(payload)})
		case packetType == "SUBSCRIBE" && fieldCount == 3:
			grant := session.Subscribe(ctx, mqttkube.Subscription{Filter: topic, QoS: 1})[0]
			output.enqueue(fmt.Sprint("SUBACK ", packetID, " ", reason.Of(grant.Err)))
		case packetType == "PUBACK" && fieldCount == 2:
			session.Acknowledge(mqttkube.Ack{Packet: reason.Puback, ID: packetID})
		default: // a malformed packet closes the connection
			return
		}
	}
}

func main() {
	bus := embedded.InMemory(embedded.Options{})
	gateway, err := mqttkube.New(bus, mqttkube.Options{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	clientConn, brokerConn := net.Pipe()
	go serveConnection(gateway, brokerConn, "demo")
	if err := errors.Join(runClient(clientConn), gateway.Shutdown(context.Background()), bus.Close()); err != nil {
		log.Fatal(err)
	}
}

// runClient sends a fixed series of packets, and prints them and the broker's responses.
func runClient(conn net.Conn) error {
	defer conn.Close()
	responses := bufio.NewReader(conn)
	for _, step := range []struct {
		packet        string
		responseCount int
	}{
		{`PUBLISH 1 "queues/print" "invoice"`, 1},
		{`PUBLISH 2 "queues//print" "lost"`, 1},
		{`SUBSCRIBE 3 "$share/g/queues/print"`, 2},
		{`PUBACK 1`, 0},
	} {
		fmt.Println(">", step.packet)
		if _, err := fmt.Fprintln(conn, step.packet); err != nil {
			return err
		}
		for range step.responseCount {
			response, err := responses.ReadString('\n')
			if err != nil {
				return err
			}
			fmt.Print("< ", response)
		}
	}
	return nil
}
