package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"os"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
)

type busSettings struct {
	KubeMQ          kubemqSettings `embed:""`
	DataDir         string         `env:"MQTTKUBE_DATA_DIR" type:"filepath" default:"mqttkube-data" help:"Data directory of the embedded bus."`
	StoreAgeSeconds int            `env:"MQTTKUBE_STORE_AGE_SECONDS" type:"integer" default:"86400" max:"4294967295" help:"Retention period of stored events on the embedded bus."`
	StoreBytes      int64          `env:"MQTTKUBE_STORE_BYTES" type:"integer" default:"1073741824" help:"Size limit of all stored events on the embedded bus. Above it, the oldest are deleted."`
	QueueBytes      int64          `env:"MQTTKUBE_QUEUE_BYTES" type:"integer" default:"4294967296" help:"Size limit of each queue on the embedded bus. A full queue refuses new messages."`
}

type kubemqSettings struct {
	Address     string `name:"kubemq" env:"MQTTKUBE_KUBEMQ" type:"text" placeholder:"HOST:PORT" help:"Address of a KubeMQ server to use instead of the embedded bus."`
	Token       string `name:"kubemq-token" env:"MQTTKUBE_KUBEMQ_TOKEN" type:"text" placeholder:"TOKEN" help:"Authentication token for KubeMQ. Prefer the environment variable, because other users can read flags."`
	ClientID    string `name:"kubemq-client-id" env:"MQTTKUBE_KUBEMQ_CLIENT_ID" type:"text" default:"mqttkube" help:"Client id of this gateway on KubeMQ."`
	TLS         bool   `name:"kubemq-tls" env:"MQTTKUBE_KUBEMQ_TLS" type:"boolean" help:"Connect to KubeMQ with TLS. A CA file or client certificate implies this."`
	CAFile      string `name:"kubemq-ca-file" env:"MQTTKUBE_KUBEMQ_CA_FILE" type:"filepath" placeholder:"FILE" help:"PEM CA certificates that verify KubeMQ, instead of the system's."`
	CertFile    string `name:"kubemq-cert-file" env:"MQTTKUBE_KUBEMQ_CERT_FILE" type:"filepath" placeholder:"FILE" help:"PEM client certificate for KubeMQ."`
	KeyFile     string `name:"kubemq-key-file" env:"MQTTKUBE_KUBEMQ_KEY_FILE" type:"filepath" placeholder:"FILE" help:"PEM private key of the client certificate for KubeMQ."`
	SubBuffSize int    `env:"CONNECTORSMQTT_SUB_BUFF_SIZE" type:"integer" default:"100" max:"10000" help:"Number of messages that each KubeMQ subscription prefetches."`
}

// openBus dials KubeMQ if its address is set, and otherwise opens the embedded bus.
func (s busSettings) openBus(logger *slog.Logger) (_ mqttkube.Backend, description string, _ error) {
	if s.KubeMQ.Address != "" {
		return s.KubeMQ.dialBus(logger)
	}
	bus, err := embedded.Open(s.DataDir, embedded.Options{
		StoreAge: secondsToDuration(s.StoreAgeSeconds), StoreBytes: s.StoreBytes, QueueBytes: s.QueueBytes, Logger: logger,
	})
	if err != nil {
		return nil, "", fmt.Errorf("--data-dir: %w", err)
	}
	return bus, "the embedded bus in " + s.DataDir, nil
}

func (s kubemqSettings) dialBus(logger *slog.Logger) (_ mqttkube.Backend, description string, _ error) {
	tlsConfig, err := loadClientTLS("--kubemq", s.TLS, s.CAFile, s.CertFile, s.KeyFile)
	if err != nil {
		return nil, "", err
	}
	bus, err := kubemq.Dial(s.Address, kubemq.Options{
		ClientID: s.ClientID, Token: s.Token, TLS: tlsConfig, ReadAhead: s.SubBuffSize, Logger: logger,
	})
	if err != nil {
		return nil, "", fmt.Errorf("--kubemq: %w", err)
	}
	return bus, "KubeMQ at " + s.Address, nil
}

// loadClientTLS returns nil unless enabled is true or a file is set. Its errors name the flags that start with flagPrefix.
func loadClientTLS(flagPrefix string, enabled bool, caFile, certFile, keyFile string) (*tls.Config, error) {
	if !enabled && caFile == "" && certFile == "" && keyFile == "" {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("%s-ca-file: %w", flagPrefix, err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s-ca-file: %s contains no PEM certificate", flagPrefix, caFile)
		}
	}
	if certFile != "" || keyFile != "" {
		certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("%[1]s-cert-file and %[1]s-key-file: %w", flagPrefix, err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}
