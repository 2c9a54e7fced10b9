package main

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/mqttkube/bridge/internal/demo"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/server"
)

type demoCommand struct {
	KubeMQ kubemqSettings `embed:""`
}

func (c *demoCommand) Run(ctx context.Context) (err error) {
	const host = "127.0.0.1"
	if c.KubeMQ.CertFile != "" || c.KubeMQ.TLS && c.KubeMQ.CAFile == "" {
		return errors.New("the demo's kubemq-go client requires --kubemq-ca-file for TLS, and does not support client certificates")
	}
	dataDir, err := os.MkdirTemp("", "mqttkube-demo-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dataDir)) }()
	logger := logSettings{LogLevel: "warn"}.newLogger()
	n, err := openNode(busSettings{KubeMQ: c.KubeMQ, DataDir: dataDir}, mqttkube.Options{Logger: logger})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.shutdown(5*time.Second)) }()

	mqttServer, err := n.addMQTTServer(server.Options{Logger: logger})
	if err != nil {
		return err
	}
	if err := errors.Join(n.listen("mqtt", host, "0", "MQTT", mqttServer.Serve), n.listenGRPC(host, "0", grpcapi.Options{})); err != nil {
		return err
	}
	target := demo.Target{MQTT: n.listeners[0].Addr().String(), KubeMQ: c.KubeMQ.Address, Token: c.KubeMQ.Token, CAFile: c.KubeMQ.CAFile}
	if target.KubeMQ == "" {
		target.KubeMQ = n.listeners[1].Addr().String()
		target.CAFile = ""
	}
	return n.serve(ctx, func(ctx context.Context) error { return demo.Run(ctx, target, os.Stdout) })
}
