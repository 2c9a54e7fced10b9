package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
)

type accessSettings struct {
	JWTKeyFile      string `name:"jwt-key-file" env:"MQTTKUBE_JWT_KEY_FILE" type:"filepath" placeholder:"FILE" help:"Secret or PEM public key that verifies JWTs. Each client must then send a JWT as its password."`
	JWTAlgorithm    string `name:"jwt-algorithm" env:"MQTTKUBE_JWT_ALGORITHM" type:"text" placeholder:"NAME" help:"Required JWT signing algorithm, such as HS256. The default depends on the key type."`
	PolicyFile      string `env:"MQTTKUBE_POLICY_FILE" type:"filepath" placeholder:"FILE" help:"Authorization rules for clients and channels, in KubeMQ's JSON format."`
	TLSCertFile     string `name:"tls-cert-file" env:"MQTTKUBE_TLS_CERT_FILE" type:"filepath" placeholder:"FILE" help:"PEM server certificate chain. Enables the TLS port, wss and TLS for gRPC."`
	TLSKeyFile      string `name:"tls-key-file" env:"MQTTKUBE_TLS_KEY_FILE" type:"filepath" placeholder:"FILE" help:"PEM private key of the server certificate."`
	TLSClientCAFile string `name:"tls-client-ca-file" env:"MQTTKUBE_TLS_CLIENT_CA_FILE" type:"filepath" placeholder:"FILE" help:"PEM CA certificates. Each TLS client must present a certificate that one of them issued."`
	AllowAnonymous  bool   `env:"MQTTKUBE_ALLOW_ANONYMOUS" type:"boolean" help:"Allow listening on a non-loopback address without authentication."`
}

func (s accessSettings) loadGuard() (*auth.Guard, error) {
	return auth.Load(auth.Files{
		JWTKey: s.JWTKeyFile, JWTAlgorithm: s.JWTAlgorithm, Policy: s.PolicyFile,
		TLSCert: s.TLSCertFile, TLSKey: s.TLSKeyFile, TLSClientCA: s.TLSClientCAFile,
	})
}

// selectAuthorizer returns nil if there is no policy, so that the gateway skips authorization for each message.
func (s accessSettings) selectAuthorizer(guard *auth.Guard) func(mqttkube.Access) bool {
	if s.PolicyFile == "" {
		return nil
	}
	return guard.Authorize
}

// resolveBindAddress resolves host to an IP address. A non-loopback address requires authentication or AllowAnonymous.
func (s accessSettings) resolveBindAddress(host string) (string, error) {
	address, err := net.ResolveIPAddr("ip", host)
	if err != nil {
		return "", fmt.Errorf("--bind must be an address of this machine, such as 127.0.0.1 or 0.0.0.0: %w", err)
	}
	if !address.IP.IsLoopback() && s.JWTKeyFile == "" && s.TLSClientCAFile == "" && !s.AllowAnonymous {
		return "", fmt.Errorf("--bind %s would let anyone on the network use the bus: "+
			"set --jwt-key-file or --tls-client-ca-file, or pass --allow-anonymous", host)
	}
	return address.String(), nil
}

// reloadOnSIGHUP starts a goroutine that reloads guard's files at each SIGHUP, until ctx ends.
func reloadOnSIGHUP(ctx context.Context, guard *auth.Guard, gateway *mqttkube.Gateway, logger *slog.Logger) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-signals:
			}
			if err := guard.Reload(); err != nil {
				logger.Error("reload.error", "cause", err, "kept", "the previous key, policy and certificate")
				continue
			}
			gateway.Reauthorize()
			logger.Info("reload.done")
		}
	}()
}
