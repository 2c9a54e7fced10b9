package relay

import (
	"encoding/binary"
	"net"
	"sync"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

// RecordAckErrors returns a listener whose connections record the failing reason code of each
// PUBACK and PUBREC that is read from them, for [TakeAckError]. It is for a broker that reports an
// acknowledgement without its code. The connections must carry plain MQTT, so listener must be
// above any TLS or WebSocket layer. Their bytes are not changed.
func RecordAckErrors(listener net.Listener) net.Listener { return ackListener{Listener: listener} }

// TakeAckError returns the reason.Code with which the client on conn refused packetID, and deletes
// that record. It returns nil if the client did not refuse it, or if conn is not from [RecordAckErrors].
func TakeAckError(conn net.Conn, packetID uint16) error {
	c, ok := conn.(*ackConn)
	if !ok {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.failures[packetID]
	delete(c.failures, packetID)
	return err
}

type ackListener struct{ net.Listener }

func (l ackListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &ackConn{Conn: conn, failures: map[uint16]error{}}, nil
}

// ackConn tracks the packet boundaries of the bytes that are read. The broker validates the packets.
type ackConn struct {
	net.Conn
	mu sync.Mutex
	// failures has at most one entry for each packet id.
	failures map[uint16]error

	// The remaining fields describe the packet that is being read.
	packet      reason.Packet
	headerBytes int
	inBody      bool
	remaining   int
	// prefix is the start of the body. In an acknowledgement, that is the packet id and the reason code.
	prefix      [3]byte
	prefixBytes int
}

func (c *ackConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	c.mu.Lock()
	defer c.mu.Unlock()
	for data := buffer[:n]; len(data) > 0; {
		data = data[c.scanLocked(data):]
		if c.inBody && c.remaining == 0 {
			c.finishPacketLocked()
		}
	}
	return n, err
}

// scanLocked consumes one header byte or a part of the body, and returns the number of bytes consumed.
func (c *ackConn) scanLocked(data []byte) int {
	const maxLengthBytes = 4
	switch {
	case c.inBody:
		n := min(len(data), c.remaining)
		c.prefixBytes += copy(c.prefix[c.prefixBytes:], data[:n])
		c.remaining -= n
		return n
	case c.headerBytes == 0:
		c.packet = reason.Packet(data[0] >> 4)
	default:
		c.remaining |= int(data[0]&0x7F) << (7 * (c.headerBytes - 1))
		c.inBody = data[0] < 0x80 || c.headerBytes == maxLengthBytes
	}
	c.headerBytes++
	return 1
}

func (c *ackConn) finishPacketLocked() {
	if code := reason.Code(c.prefix[2]); code.Failed() && (c.packet == reason.Puback || c.packet == reason.Pubrec) {
		c.failures[binary.BigEndian.Uint16(c.prefix[:])] = code
	}
	c.headerBytes, c.inBody = 0, false
	c.prefix, c.prefixBytes = [3]byte{}, 0
}
