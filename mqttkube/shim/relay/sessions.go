package relay

import (
	"context"
	"sync"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Sessions finds the Client of each of a broker's connections, and passes a session from one connection
// to the next. C identifies a connection, such as a pointer to the broker's client. The zero value is
// ready to use, and its methods may be called concurrently.
type Sessions[C, K comparable] struct {
	mu      sync.Mutex // serializes changes
	clients sync.Map   // from C to *Client[K]
	// connections has the last two connections of each client id, the latest first. The
	// other one is kept because a broker may still call hooks for it after a takeover.
	connections map[string][2]C
}

// Connect creates the Client of conn with NewClient. It continues the session of the same client id
// if resume is set, and otherwise closes that session.
func (s *Sessions[C, K]) Connect(ctx context.Context, bridge mqttkube.Bridge, conn C, resume bool, options Options[K]) *Client[K] {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.connections == nil {
		s.connections = map[string][2]C{}
	}
	earlier := s.connections[options.Identity.ClientID]
	previous := s.Get(earlier[0])
	if !resume {
		previous.Close()
	}
	c := NewClient(ctx, bridge, options, previous)
	s.clients.Delete(earlier[1])
	s.clients.Store(conn, c)
	s.connections[options.Identity.ClientID] = [2]C{conn, earlier[0]}
	return c
}

// Get returns the Client of conn. For an unknown conn it returns a closed Client, whose publishes fail.
func (s *Sessions[C, K]) Get(conn C) *Client[K] {
	if c, ok := s.clients.Load(conn); ok {
		return c.(*Client[K])
	}
	return &Client[K]{session: new(session[K])}
}

// End closes the Client of conn if endSession is set, and otherwise detaches it. It then waits for
// its pending publishes. Call it on each disconnect, and again when a detached session expires.
func (s *Sessions[C, K]) End(conn C, endSession bool) {
	c := s.Get(conn)
	c.endConnection(endSession)
	s.mu.Lock()
	clientID := c.options.Identity.ClientID
	if connections, ok := s.connections[clientID]; ok && endSession && connections[0] == conn {
		s.clients.Delete(connections[0])
		s.clients.Delete(connections[1])
		delete(s.connections, clientID)
	}
	s.mu.Unlock()
	c.Flush()
}

// PublishWill publishes will after the client's pending publishes, once delay has passed or the session has
// ended. With a delay, it is discarded if another connection resumes the session first [MQTT-3.1.3-9].
func (c *Client[K]) PublishWill(will mqttkube.Publication, delay time.Duration) {
	s := c.session
	s.mu.Lock()
	publishNow := delay <= 0 || s.owner == nil
	if !publishNow && s.owner == c {
		s.willTimer = time.AfterFunc(delay, func() { c.Publish(will, nil) })
	}
	s.mu.Unlock()
	if publishNow {
		c.Publish(will, nil)
	}
}

// SubackCode returns the SUBACK code for the results of Client.Subscribe, in the client's version of MQTT.
func (c *Client[K]) SubackCode(qos byte, err error) byte {
	switch {
	case err == nil:
		return qos
	case c.options.V311:
		return byte(reason.Unspecified)
	}
	return byte(reason.Of(err).For(reason.Suback))
}
