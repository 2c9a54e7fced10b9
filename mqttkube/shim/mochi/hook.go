// Package mochi is a hook that gives the clients of a mochi-mqtt broker all five of
// KubeMQ's patterns. mochi keeps its listeners, its codec and its access hooks; the
// gateway takes over sessions, acknowledgements and routing. The manual is docs/mochi.md.
package mochi

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	mqtt "github.com/mochi-mqtt/server/v2"
	"github.com/mochi-mqtt/server/v2/packets"

	"github.com/mqttkube/bridge/internal/packet"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

// Options configures the hook. The zero value sends every topic to the gateway.
type Options struct {
	// Local lists the topics that mochi routes itself, each with all topics below it,
	// such as "$SYS" or "plant/raw". A filter is local if it starts with one of them.
	Local []string
}

// NewHook returns the hook that connects server's clients to gateway. Pass it to
// server.AddHook, after the broker's other hooks and before server.Serve. The caller
// remains responsible for shutting down gateway.
func NewHook(server *mqtt.Server, gateway mqttkube.Connector, options Options) mqtt.Hook {
	return &hook{server: server, gateway: gateway, localTopics: slices.Clone(options.Local)}
}

type hook struct {
	mqtt.HookBase
	server      *mqtt.Server
	gateway     mqttkube.Connector
	localTopics []string
	serverHooks *mqtt.Hooks // called in mochi's place, for the packets that the gateway handles
	conns       sync.Map    // from each connected *mqtt.Client to its *clientConn
}

var errConnectionLost = errors.New("the connection was lost")

func (*hook) ID() string { return "mqttkube" }

func (*hook) Provides(event byte) bool {
	switch event {
	case mqtt.OnSessionEstablish, mqtt.OnSessionEstablished, mqtt.OnDisconnect,
		mqtt.OnPacketRead, mqtt.OnSubscribe, mqtt.OnUnsubscribe, mqtt.OnPacketEncode, mqtt.OnPacketProcessed:
		return true
	}
	return false
}

func (h *hook) Init(any) error {
	if h.server == nil || h.gateway == nil {
		return errors.New("the server or the gateway passed to NewHook is nil")
	}
	for i, name := range h.localTopics {
		h.localTopics[i] = strings.TrimSuffix(strings.TrimSuffix(name, "/#"), "/")
		if h.localTopics[i] == "" || strings.ContainsAny(h.localTopics[i], "+#") {
			return fmt.Errorf("the local topic %q must be whole levels without wildcards, such as plant/raw", name)
		}
	}
	// The access hooks must also apply to each delivery and will. mochi has no
	// API that calls them, so they are read from an unexported field.
	field := reflect.ValueOf(h.server).Elem().FieldByName("hooks")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*mqtt.Hooks]() || field.IsNil() {
		return errors.New("cannot read the hooks field of this mochi server; create the server with mqtt.New from v2.7")
	}
	h.serverHooks = (*mqtt.Hooks)(field.UnsafePointer())
	return nil
}

// isLocal reports whether mochi routes name, a topic name or filter.
func (h *hook) isLocal(name string) bool {
	if rest, isShared := strings.CutPrefix(name, "$share/"); isShared {
		_, name, _ = strings.Cut(rest, "/")
	}
	return slices.ContainsFunc(h.localTopics, func(prefix string) bool {
		rest, ok := strings.CutPrefix(name, prefix)
		return ok && (rest == "" || rest[0] == '/')
	})
}

// findConn returns nil if client is offline or is mochi's inline client.
func (h *hook) findConn(client *mqtt.Client) *clientConn {
	value, _ := h.conns.Load(client)
	c, _ := value.(*clientConn)
	return c
}

// OnSessionEstablish is called after mochi has authenticated client, and before it
// disconnects another client with the same id.
func (h *hook) OnSessionEstablish(client *mqtt.Client, connect packets.Packet) {
	c := newClientConn(h, client)
	previousClient, _ := h.server.Clients.Get(client.ID)
	if previous := h.findConn(previousClient); previous != nil {
		previous.successor.Store(c)
	}
	if err := c.openSession(&connect); err != nil {
		c.writePackets(c.encoder.Connack(nil, packet.Connack{Err: err}))
		client.Stop(err)
		c.endHandshake()
		// This hook cannot abort the handshake. mochi continues with a unique
		// client id, which takes over no session, and a session that expires at once.
		client.ID = "refused-" + rand.Text()
		client.Properties.ProtocolVersion = 5
		client.Properties.Props.SessionExpiryInterval, client.Properties.Props.SessionExpiryIntervalFlag = 0, true
		return
	}
	h.conns.Store(client, c)
	go c.runWriter()
}

// openSession passes the CONNECT packet pk to the gateway, and sets c.session.
func (c *clientConn) openSession(pk *packets.Packet) (err error) {
	client, connect := c.client, &pk.Connect
	info := mqttkube.ClientInfo{
		ID: client.ID, V311: pk.ProtocolVersion < 5, RemoteAddr: client.Net.Remote,
		Username: string(connect.Username), Password: connect.Password, CleanStart: connect.Clean,
		SessionExpiry:  toDuration(min(pk.Properties.SessionExpiryInterval, c.hook.Opts.Capabilities.MaximumSessionExpiryInterval)),
		ReceiveMaximum: client.Properties.Props.ReceiveMaximum, LowPacketIDs: len(c.hook.localTopics) > 0,
	}
	if tlsConn, ok := client.Net.Conn.(*tls.Conn); ok {
		info.TLS = new(tlsConn.ConnectionState())
	}
	// With local topics, both mochi and the gateway deliver, so each gets half of the Receive Maximum.
	if mochiQuota := info.ReceiveMaximum / 2; info.LowPacketIDs && mochiQuota > 0 {
		info.ReceiveMaximum -= mochiQuota
		client.Properties.Props.ReceiveMaximum = mochiQuota
		client.State.Inflight.ResetSendQuota(int32(mochiQuota))
	}
	if connect.WillFlag && !c.hook.isLocal(connect.WillTopic) {
		client.Properties.Will = mqtt.Will{}
		will, err := toPublication(&packets.Packet{
			FixedHeader: packets.FixedHeader{Qos: connect.WillQos, Retain: connect.WillRetain},
			TopicName:   connect.WillTopic, Payload: connect.WillPayload, Properties: connect.WillProperties,
		}, c.hook.serverHooks.OnACLCheck(client, connect.WillTopic, true))
		if err != nil {
			return err
		}
		info.Will, info.WillDelay = &will, toDuration(connect.WillProperties.WillDelayInterval)
	}
	c.session, err = c.hook.gateway.Connect(context.Background(), info, c)
	return err
}

func (h *hook) OnSessionEstablished(client *mqtt.Client, _ packets.Packet) {
	if c := h.findConn(client); c != nil {
		c.endHandshake()
		c.session.Ready()
	}
}

// OnDisconnect is also called for a connection that was taken over, whose Session ignores all calls.
func (h *hook) OnDisconnect(client *mqtt.Client, err error, _ bool) {
	c := h.findConn(client)
	if c == nil {
		return
	}
	cause := errConnectionLost
	if code, ok := errors.AsType[packets.Code](err); ok {
		cause = reason.New(reason.Code(code.Code), code.Reason)
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		cause = reason.KeepAliveTimeout
	}
	c.Disconnect(cause)
	<-c.writerDone
	// If this returned before mochi has recorded the takeover, mochi would delete the successor by its client id.
	if successor := c.successor.Load(); successor != nil {
		<-successor.handshakeDone
	}
	h.conns.Delete(client)
}

// OnPacketEncode is called before each packet that mochi writes itself.
func (h *hook) OnPacketEncode(client *mqtt.Client, pk packets.Packet) packets.Packet {
	c := h.findConn(client)
	if c == nil {
		return pk
	}
	switch pk.FixedHeader.Type {
	case packets.Connack:
		h.rewriteConnack(&pk, c.session.Terms())
	case packets.Publish, packets.Pubrel:
		if pk.PacketID != 0 && len(h.localTopics) > 0 {
			pk.PacketID |= mochiPacketIDBit
		}
	case packets.Suback, packets.Unsuback:
		c.rewriteReasonCodes(&pk)
		c.writeQueued()
	case packets.Pingresp:
		c.writeQueued()
	case packets.Disconnect:
		c.disconnectAndWait(reason.New(reason.Code(pk.ReasonCode), pk.Properties.ReasonString))
	}
	return pk
}

func (h *hook) rewriteConnack(connack *packets.Packet, terms mqttkube.Terms) {
	connack.SessionPresent = terms.SessionPresent
	p := &connack.Properties
	p.ReceiveMaximum = min(p.ReceiveMaximum, terms.ReceiveMaximum)
	p.SessionExpiryInterval, p.SessionExpiryIntervalFlag = uint32(terms.SessionExpiry/time.Second), true
	p.MaximumPacketSize = h.Opts.Capabilities.MaximumPacketSize
	p.TopicAliasMaximum = h.topicAliasMaximum()
	p.RetainAvailable, p.RetainAvailableFlag = 0, !terms.RetainAvailable
}

// topicAliasMaximum is the value for CONNACK. It bounds mochi's table of a client's topic aliases.
func (h *hook) topicAliasMaximum() uint16 { return min(h.Opts.Capabilities.TopicAliasMaximum, 1024) }

// OnPacketProcessed starts the deliveries of new subscriptions, once mochi has written the SUBACK.
func (h *hook) OnPacketProcessed(client *mqtt.Client, pk packets.Packet, _ error) {
	if pk.FixedHeader.Type == packets.Subscribe {
		if c := h.findConn(client); c != nil {
			c.session.Ready()
		}
	}
}

func toDuration(seconds uint32) time.Duration { return time.Duration(seconds) * time.Second }
