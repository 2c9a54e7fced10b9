package sidecar

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/eclipse/paho.golang/paho"

	"github.com/mqttkube/bridge/internal/wait"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	dialTimeout      = 10 * time.Second
	shutdownTimeout  = 5 * time.Second
	keepAliveSeconds = 15
	receiveMaximum   = 1024 // the limit on unacknowledged imports
	// sendNoRetained is the Retain Handling of every subscription, so that a retained
	// message is forwarded when it is published, and not again at each reconnect.
	sendNoRetained = 2
)

var (
	errGateway = errors.New("the gateway") // wrapped by errors from the gateway, to distinguish them from the broker's
	errQoSZero = reason.New(reason.QoSNotSupported, "the broker offers only QoS 0, which has no acknowledgements")
)

// connection is one connection to the broker, and the Outbox of its Session on
// the gateway. Packet ids are valid only within one connection.
type connection struct {
	*Sidecar
	ctx    context.Context // ends with the connection
	cancel context.CancelCauseFunc

	socket  *bufferedSocket
	client  *paho.Client
	session atomic.Pointer[mqttkube.Session]
	batch   importBatch
	exports *exportState
}

// runConnection connects, forwards messages and returns why the connection ended. When runCtx ends, it disconnects gracefully.
func (s *Sidecar) runConnection(runCtx context.Context) error {
	conn, err := s.dialBroker(runCtx)
	if err != nil {
		return err
	}
	c := &connection{Sidecar: s, socket: newBufferedSocket(conn), exports: newExportState()}
	c.batch.completed = make(chan struct{}, 1)
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	// workCtx ends as soon as runCtx does, while c.ctx remains active for disconnectGracefully.
	workCtx, stopWork := context.WithCancel(c.ctx)
	defer stopWork()
	defer context.AfterFunc(runCtx, stopWork)()

	var writer, importer sync.WaitGroup
	writer.Go(func() { c.cancel(c.socket.runWriter(c.ctx, func() { c.session.Load().Ready() })) })
	err = c.openSessions(workCtx)
	if err == nil {
		importer.Go(func() { c.runImports(workCtx) })
		err = c.subscribeAll(workCtx)
	}
	if err == nil {
		s.hasConnected = true
		s.notReadyError.Store(nil)
		s.log.Log(slog.LevelInfo, "sidecar.connected", "broker", s.address, "client", s.ClientID)
		<-workCtx.Done()
	}
	session := c.session.Load()
	if runCtx.Err() != nil && session != nil {
		c.disconnectGracefully(session, &importer)
	}

	c.cancel(cmp.Or(err, runCtx.Err()))
	conn.Close()
	if session != nil {
		session.Detach(nil)
	}
	importer.Wait()
	writer.Wait()
	if c.client != nil {
		<-c.client.Done()
	}
	if isPermanentError(err) {
		return err // the cause of c.ctx may be only that the broker then closed the connection
	}
	return context.Cause(c.ctx)
}

func (s *Sidecar) dialBroker(ctx context.Context) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: dialTimeout}
	if s.TLS == nil {
		return dialer.DialContext(ctx, "tcp", s.address)
	}
	return (&tls.Dialer{NetDialer: dialer, Config: s.TLS}).DialContext(ctx, "tcp", s.address)
}

// openSessions connects to the broker, and then to the gateway with the limits from the broker's CONNACK.
func (c *connection) openSessions(ctx context.Context) error {
	client := paho.NewClient(paho.ClientConfig{
		Conn:              c.socket,
		Session:           &pahoSession{conn: c},
		OnPublishReceived: []func(paho.PublishReceived) (bool, error){c.receiveImport},
		OnClientError:     c.cancel,
		OnServerDisconnect: func(d *paho.Disconnect) {
			c.cancel(fmt.Errorf("the broker disconnected: %w", reason.Code(d.ReasonCode)))
		},
	})
	connack, err := client.Connect(ctx, &paho.Connect{
		ClientID: c.ClientID, KeepAlive: keepAliveSeconds,
		Username: c.Username, UsernameFlag: c.Username != "", Password: c.Password, PasswordFlag: len(c.Password) > 0,
		Properties: &paho.ConnectProperties{
			SessionExpiryInterval: new(uint32(math.MaxUint32)), ReceiveMaximum: new(uint16(receiveMaximum)), RequestProblemInfo: true,
		},
	})
	if err != nil && connack != nil {
		return fmt.Errorf("the broker refused the connection: %w", reason.Code(connack.ReasonCode))
	} else if err != nil {
		return fmt.Errorf("no MQTT 5 CONNACK from the broker: %w", err)
	}
	c.client = client
	if !connack.SessionPresent && c.hasConnected {
		c.logSessionLost("the broker has discarded the session and its messages")
	}

	limits := connack.Properties
	if valueOr(limits.MaximumQoS, 2) == 0 {
		return errQoSZero
	}
	c.exports.retainAvailable, c.exports.maxPacketSize = limits.RetainAvailable, int(valueOr(limits.MaximumPacketSize, 0))
	session, err := c.gateway.Connect(ctx, mqttkube.ClientInfo{
		ID: c.gatewayClientID, RemoteAddr: c.address, SessionExpiry: math.MaxInt64, ReceiveMaximum: valueOr(limits.ReceiveMaximum, 0),
	}, c)
	if err != nil {
		return fmt.Errorf("%w refused the sidecar: %w", errGateway, err)
	}
	c.session.Store(session)
	if c.exportsSubscribed && !session.Terms().SessionPresent {
		c.exportsSubscribed = false
		c.logSessionLost("the gateway's session, with its exports, expired while the broker was unreachable")
	}
	return c.subscribeOnGateway(ctx, c.replyPrefix()+"+")
}

func (c *connection) logSessionLost(cause string) {
	c.log.Log(slog.LevelWarn, "sidecar.session_lost", "broker", c.address, "cause", cause)
}

// subscribeAll subscribes to the imports and exports. It starts deliveries last, so that none shares a packet id with a SUBSCRIBE.
func (c *connection) subscribeAll(ctx context.Context) error {
	for filters := range slices.Chunk(c.staleFilters, 8) { // small packets are within any broker's limits
		unsuback, err := c.client.Unsubscribe(ctx, &paho.Unsubscribe{Topics: filters})
		if unsuback == nil { // a failure code is for a filter that the broker would not have granted either
			return fmt.Errorf("unsubscribing from earlier imports: %w", err)
		}
	}
	for _, filter := range c.Imports {
		suback, err := c.client.Subscribe(ctx, &paho.Subscribe{Subscriptions: []paho.SubscribeOptions{{
			Topic: filter, QoS: 1, RetainAsPublished: true, RetainHandling: sendNoRetained,
			NoLocal: !strings.HasPrefix(filter, "$share/"), // [MQTT-3.8.3-4]
		}}})
		switch {
		case errors.Is(err, paho.ErrInvalidArguments):
			err = reason.New(reason.ImplementationSpecific, err.Error())
		case suback == nil || len(suback.Reasons) != 1: // no reason code is available, so err is kept
		case suback.Reasons[0] == 0:
			err = errQoSZero
		case err != nil:
			err = reason.Code(suback.Reasons[0])
		}
		if err != nil {
			return fmt.Errorf("import %q: %w", filter, err)
		}
	}
	for i := 0; i < len(c.Exports) && !c.exportsSubscribed; i++ {
		if err := c.subscribeOnGateway(ctx, c.Exports[i]); err != nil {
			return err
		}
	}
	c.exportsSubscribed = true
	c.session.Load().Ready()
	return nil
}

// subscribeOnGateway subscribes to filter, and retries while the bus is unavailable.
func (c *connection) subscribeOnGateway(ctx context.Context, filter string) error {
	for backoff := (wait.Backoff{MaxDelay: maxBackoff}); ctx.Err() == nil; backoff.Wait(ctx) {
		err := c.session.Load().Subscribe(ctx, mqttkube.Subscription{
			Filter: filter, QoS: 1, RetainAsPublished: true, RetainHandling: sendNoRetained,
			NoLocal: !strings.HasPrefix(filter, c.replyPrefix()),
		})[0].Err
		if err == nil {
			return nil
		}
		err = fmt.Errorf("export %q: %w", filter, err)
		if reason.Permanent(err) {
			return err
		}
		c.notReadyError.Store(&err)
	}
	return ctx.Err()
}

// disconnectGracefully acknowledges the last batch of imports, responds to pending requests, sends DISCONNECT
// and waits for the broker to close the connection. Closing first could reset it, and lose those packets.
func (c *connection) disconnectGracefully(session *mqttkube.Session, importer *sync.WaitGroup) {
	defer time.AfterFunc(shutdownTimeout, func() { c.cancel(context.DeadlineExceeded) }).Stop()
	defer context.AfterFunc(c.ctx, func() { session.Detach(nil) })()
	importer.Wait()
	c.backlog.unblockReader()
	session.Drain(c.ctx)
	c.exports.stopAndWait(c.ctx)
	session.Detach(nil)
	if _, err := new(paho.Disconnect).Packet().WriteTo(c.socket); err == nil {
		<-c.ctx.Done()
	}
}

// Flush implements mqttkube.Outbox.
func (c *connection) Flush() { c.socket.flush() }

// Disconnect implements mqttkube.Outbox.
func (c *connection) Disconnect(cause error) {
	c.cancel(fmt.Errorf("%w disconnected the sidecar: %w", errGateway, cause))
}

func valueOr[T any](value *T, fallback T) T {
	if value == nil {
		return fallback
	}
	return *value
}
