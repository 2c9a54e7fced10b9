// Package kubemq is the back end for a KubeMQ server or cluster, over its gRPC API.
//
// A Backend starts whether or not the server is up, detects a failed or unresponsive
// server within Options.Timeout, and reconnects by itself. docs/kubemq-limits.md describes
// what an acknowledgement guarantees, and what each subscription costs.
package kubemq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Options configures a Backend. The zero value selects the defaults.
type Options struct {
	// ClientID identifies this gateway to KubeMQ in every call; an MQTT client's id is never used
	// instead. It has at most 128 bytes, and defaults to "mqttkube". Characters other than ASCII
	// letters, digits, - and _ are sent as _. A store subscription appends "--" and a random string.
	ClientID string
	// Token is KubeMQ's authentication token. Surrounding white space is ignored.
	Token string
	// TLS, if set, secures the connection, and may hold a client certificate.
	// New refuses it, because a stub has its own connection.
	TLS *tls.Config
	// ReadAhead is the number of messages, up to 4 MiB, that a subscription buffers
	// while its handler is busy. It defaults to 100.
	ReadAhead int
	// Timeout is the ping timeout, after which the server counts as unreachable.
	// It defaults to 5 seconds. The timeout of a publish is twice as long.
	Timeout time.Duration
	// Logger receives records of outages and refused calls. Nil means slog.Default.
	Logger *slog.Logger
}

const maxClientIDBytes = 128

// invalidInClientID matches a character for which KubeMQ refuses a store subscription's client id.
var invalidInClientID = regexp.MustCompile(`[^A-Za-z0-9_-]`)

func (o Options) withDefaults() (Options, error) {
	o.Token = strings.TrimSpace(o.Token)
	switch {
	case o.ReadAhead < 0 || o.Timeout < 0:
		return o, fmt.Errorf("kubemq: ReadAhead (%d) and Timeout (%v) must not be negative", o.ReadAhead, o.Timeout)
	case len(o.ClientID) > maxClientIDBytes:
		return o, fmt.Errorf("kubemq: the client id has %d bytes, but the limit is %d", len(o.ClientID), maxClientIDBytes)
	case strings.ContainsFunc(o.Token, func(r rune) bool { return r < ' ' || r > '~' }):
		return o, errors.New("kubemq: the token must be one line of printable ASCII")
	}
	o.ClientID = invalidInClientID.ReplaceAllString(cmp.Or(o.ClientID, "mqttkube"), "_")
	o.ReadAhead = cmp.Or(o.ReadAhead, 100)
	o.Timeout = cmp.Or(o.Timeout, 5*time.Second)
	o.Logger = cmp.Or(o.Logger, slog.Default())
	return o, nil
}

// Backend is a [backend.Backend] on a KubeMQ server.
type Backend struct {
	*connector
	cancel context.CancelCauseFunc // ends rootCtx

	mu        sync.Mutex
	consumers map[*consumer]struct{}
}

var errClosed = fmt.Errorf("kubemq: %w", backend.ErrClosed)

// Dial returns a back end on the server at address, which is host:port, after the
// first connection attempt. It fails only for an invalid address or option:
// Ready reports whether the server is reachable.
func Dial(address string, options Options) (*Backend, error) {
	address = strings.TrimSpace(address)
	_, port, _ := net.SplitHostPort(address)
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 || strings.ContainsAny(address, "/ ") {
		return nil, fmt.Errorf("kubemq: the address %q is not host:port, such as localhost:50000", address)
	}
	transportCredentials := insecure.NewCredentials()
	if options.TLS != nil {
		transportCredentials = credentials.NewTLS(options.TLS)
	}
	return startBackend(options, func() (pb.KubemqClient, func() error, error) {
		// The stream window bounds the bytes that gRPC buffers for a subscription whose handler blocks.
		conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(transportCredentials),
			grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(16<<20), grpc.WithDisableRetry())
		return pb.NewKubemqClient(conn), conn.Close, err
	})
}

// New is like Dial, but uses the caller's connection, which the caller closes after the
// back end. That connection's backoff and keepalive determine how soon an outage ends.
//
// To use a connection of kubemq-go, with its TLS configuration and token, pass the
// KubemqClient field of the result of queues_stream.NewGrpcClient.
func New(stub pb.KubemqClient, options Options) (*Backend, error) {
	if stub == nil || options.TLS != nil {
		return nil, errors.New("kubemq: New requires a stub and a nil Options.TLS; configure TLS on the stub's connection")
	}
	return startBackend(options, func() (pb.KubemqClient, func() error, error) { return stub, func() error { return nil }, nil })
}

func startBackend(options Options, openStub stubOpener) (*Backend, error) {
	options, err := options.withDefaults()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	return &Backend{connector: startConnector(ctx, options, openStub), cancel: cancel, consumers: map[*consumer]struct{}{}}, nil
}

// Features declares replay and responders. KubeMQ does not report its store's
// retention, so Retention is zero, which stands for the server's default.
func (b *Backend) Features() backend.Features {
	return backend.Features{Replay: true, Respond: true, Concurrency: 4}
}

// Ready returns nil if the server answered the last ping, and otherwise the cause.
func (b *Backend) Ready() error {
	_, err := b.currentConnection()
	return err
}

// Consume adds a consumer with a gRPC stream of its own, which polls only while a Receive is waiting.
func (b *Backend) Consume(_ context.Context, channel string) (backend.Consumer, error) {
	if err := cmp.Or(topic.CheckChannel(topic.Queues, channel), b.Ready()); err != nil {
		return nil, err
	}
	c := newConsumer(b.rootCtx, channel)
	b.mu.Lock()
	defer b.mu.Unlock()
	started := b.tasks.TryGo(func() {
		c.run(b.connector)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.consumers, c)
		close(c.done)
	})
	if !started {
		c.cancel(errClosed)
		return nil, errClosed
	}
	b.consumers[c] = struct{}{}
	return c, nil
}

// Close sends the consumers' pending acknowledgements, which takes up to a second if
// a poll is in progress. It then ends all other work, and flushes the log.
func (b *Backend) Close() error {
	b.tasks.Close()
	b.mu.Lock()
	consumers := maps.Clone(b.consumers)
	b.mu.Unlock()
	for c := range consumers {
		c.cancel(errClosed) // so that they stop concurrently
	}
	var err error
	for c := range consumers {
		err = errors.Join(err, c.Close())
	}
	b.cancel(errClosed)
	b.tasks.Wait()
	b.log.Flush(context.Background())
	return err
}
