package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"path"
	"strings"

	"github.com/coder/websocket"
)

// ServeWebSocket is like Serve, for MQTT over WebSocket on any URL path. For wss, pass a tls.NewListener.
func (s *Server) ServeWebSocket(listener net.Listener) error {
	defer listener.Close()
	httpServer := &http.Server{
		Handler: s, Protocols: new(http.Protocols), MaxHeaderBytes: 64 << 10,
		ReadTimeout: s.options.ConnectTimeout, WriteTimeout: s.options.ConnectTimeout,
		ErrorLog: log.New(debugLogWriter{server: s}, "", 0),
	}
	httpServer.Protocols.SetHTTP1(true)
	return s.runAcceptLoop(httpServer, func() error { return httpServer.Serve(listener) })
}

// debugLogWriter passes the error log of net/http to the server's asynchronous logger.
type debugLogWriter struct{ server *Server }

func (w debugLogWriter) Write(line []byte) (int, error) {
	w.server.log.Log(slog.LevelDebug, strings.TrimSuffix(string(line), "\n"))
	return len(line), nil
}

// ServeHTTP upgrades a request to MQTT over WebSocket, so that a Server can be mounted in another HTTP server.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	recorder := &hijackRecorder{ResponseWriter: w}
	webSocket, err := websocket.Accept(recorder, r, &websocket.AcceptOptions{
		Subprotocols: []string{"mqtt"}, OriginPatterns: s.options.Origins,
	})
	if err != nil {
		s.log.Log(slog.LevelDebug, "connect.error", "remote", r.RemoteAddr, "cause", err)
		return
	}
	accepted := newStream(recorder.conn)
	accepted.conn = websocket.NetConn(context.Background(), webSocket, websocket.MessageBinary)
	s.addConn(accepted)
}

// hijackRecorder records the hijacked connection for stream.Abort, because closing a WebSocket may wait for the peer.
type hijackRecorder struct {
	http.ResponseWriter
	conn net.Conn
}

func (h *hijackRecorder) Hijack() (conn net.Conn, buffered *bufio.ReadWriter, err error) {
	h.conn, buffered, err = http.NewResponseController(h.ResponseWriter).Hijack()
	return h.conn, buffered, err
}

func validateOrigins(origins []string) error {
	for _, origin := range origins {
		_, err := path.Match(origin, "")
		if hasPath := strings.Contains(strings.Replace(origin, "://", "", 1), "/"); hasPath || errors.Is(err, path.ErrBadPattern) {
			return fmt.Errorf("server: the origin %q must be a pattern such as *.example.com, with no path or trailing slash", origin)
		}
	}
	return nil
}
