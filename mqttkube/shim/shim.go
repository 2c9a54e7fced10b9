// Package shim is the contract between the gateway and a host. A host is the code
// that speaks MQTT to clients: package server, or a shim inside another broker.
// It passes each client's packets to an mqttkube.Session, and implements [Outbox]
// to send packets back. Package shimtest checks that a host meets the contract.
//
// A slice or pointer is "borrowed" if it is valid only until the call that
// passes it returns, and must not be modified.
package shim

import (
	"crypto/tls"
	"errors"
	"time"
)

// Outbox is the output buffer of one connection, which the host implements and the
// gateway writes to. Its methods never block and never call the Session. Flush may
// overlap any call; the other methods are called one at a time.
type Outbox interface {
	// Deliver queues PUBLISH packets in order. They are borrowed. All but the last
	// total less than 64 KiB, so one capacity check for each call is enough.
	//
	// It returns how many it queued and, if that is not all, the error of the next.
	// After ErrFull the gateway keeps that delivery and later ones until Session.Ready.
	// Any other error, such as reason.PacketTooLarge, skips the delivery; a queue
	// message then stays in its queue.
	Deliver([]Delivery) (queued int, err error)
	// Acknowledge queues a PUBACK, PUBREC, PUBREL or PUBCOMP. It cannot fail: a host
	// bounds these packets by not reading from a client that does not read.
	Acknowledge(Ack)
	// Flush starts sending the queued packets. It follows each series of the calls above.
	Flush()
	// Disconnect sends the queued packets, gives an MQTT 5 client the cause and closes
	// the connection. The host then calls Session.Detach, as after any other close.
	Disconnect(cause error)
}

// ErrFull is returned by Outbox.Deliver while its buffer is full.
var ErrFull = errors.New("outbox full")

// ClientInfo holds the fields of a CONNECT packet and the properties of its connection.
type ClientInfo struct {
	// ID is the client id. If it is empty, the gateway assigns one.
	ID string
	// V311 marks an MQTT 3.1.1 client. Others get MQTT 5's behaviour.
	V311     bool
	Username string
	// Password is read only during Connect.
	Password   []byte
	RemoteAddr string
	// TLS is nil on a plain connection.
	TLS *tls.ConnectionState

	// CleanStart discards any existing session of the client id.
	CleanStart bool
	// SessionExpiry is how long the session outlives the connection. It is ignored
	// for MQTT 3.1.1, which gets Limits.SessionExpiry unless CleanStart is set.
	SessionExpiry time.Duration
	// ReceiveMaximum is how many unacknowledged deliveries the client accepts.
	// Zero means Limits.Inflight.
	ReceiveMaximum uint16
	// LowPacketIDs keeps the packet ids of deliveries below 0x8000, for a host that
	// also delivers messages of its own.
	LowPacketIDs bool
	// BeforeWait, if set, is called when Session.Publish or Acknowledge is about to
	// block or run for long. A host that reads many connections on one goroutine can
	// then move the others to a new one. It never blocks and never calls the Session.
	BeforeWait func()

	// Will is published if the connection fails, after WillDelay or when the
	// session ends. It is borrowed during Connect.
	Will      *Publication
	WillDelay time.Duration
}

// Terms holds the fields of the CONNACK packet that accepts a connection.
type Terms struct {
	// ClientID is the id that the client sent, or the one that the gateway assigned.
	ClientID        string
	SessionPresent  bool
	SessionExpiry   time.Duration
	ReceiveMaximum  uint16
	RetainAvailable bool
}
