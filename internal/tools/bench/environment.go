//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

const loopback = "127.0.0.1"

// brokerEnvironment is the temporary directory, the port and the processes of one broker
// during one run. The exported fields are passed to a child process as JSON.
type brokerEnvironment struct {
	Dir  string
	Port int
	// Required is the scenario's feature set, which determines the transport on Port.
	Required features
	// Threads is the broker's thread count. Zero means the broker's default.
	Threads int
	// Streaming means that the workload is a message stream, which benefits from large buffers.
	Streaming bool
	// Upstream is the address of the broker that a sidecar imports from.
	Upstream string

	target target
	// ctx is canceled when any process exits, which kills the others.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// exited has a channel for each process, which is closed when it exits.
	exited []chan struct{}
}

// startBroker starts b for scenario s, and returns when it accepts a client.
func startBroker(ctx context.Context, b *broker, s *scenario, threads int) (_ *brokerEnvironment, err error) {
	env := &brokerEnvironment{Required: s.required, Threads: threads, Streaming: s.workload == nil}
	env.ctx, env.cancel = context.WithCancelCause(ctx)
	defer func() {
		if err != nil {
			env.close()
		}
	}()
	env.Dir, err = os.MkdirTemp("", "mqttkube-bench-")
	if err != nil {
		return nil, err
	}
	env.Port, err = findFreePort()
	if err != nil {
		return nil, err
	}
	env.target = target{address: &url.URL{Scheme: "mqtt", Host: env.hostPort()}, features: b.features}
	switch {
	case s.required.has(overWebSocket):
		env.target.address.Scheme, env.target.address.Path = "ws", "/"
	case s.required.has(overTLS):
		env.target.address.Scheme = "mqtts"
		err = env.issueCertificate()
	case s.required.has(accessControl):
		err = env.issueTokenAndPolicy()
	}
	if err != nil {
		return nil, err
	}
	if err := b.start(env); err != nil {
		return nil, err
	}
	return env, env.waitUntilReady()
}

func findFreePort() (int, error) {
	listener, err := net.Listen("tcp", loopback+":0")
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

func (env *brokerEnvironment) hostPort() string {
	return net.JoinHostPort(loopback, strconv.Itoa(env.Port))
}
func (env *brokerEnvironment) path(name string) string { return filepath.Join(env.Dir, name) }

func (env *brokerEnvironment) writeFile(name string, content []byte) error {
	return os.WriteFile(env.path(name), content, 0o600)
}

// waitUntilReady connects a client. It retries a refused connection if the broker was spawned here.
func (env *brokerEnvironment) waitUntilReady() error {
	const timeout = 10 * time.Second
	probe := scenario{workload: func(r *benchmarkRun) (result, error) { return result{}, r.connectAndDisconnect("probe") }}
	for deadline := time.Now().Add(timeout); ; time.Sleep(10 * time.Millisecond) {
		_, err := runScenario(env.ctx, probe, env.target, timing{stallTimeout: timeout})
		starting := errors.Is(err, syscall.ECONNREFUSED) && len(env.exited) > 0
		if !starting || time.Now().After(deadline) {
			return err
		}
	}
}

// spawn starts a process, whose CPU time and memory count as the broker's.
func (env *brokerEnvironment) spawn(program string, args ...string) error {
	var output tailBuffer
	cmd := exec.CommandContext(env.ctx, program, args...)
	cmd.Dir = env.Dir
	cmd.Stdout, cmd.Stderr = &output, &output
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Env = append(os.Environ(), "HOME="+env.Dir) // FlashMQ allows one instance per home directory
	if env.Threads > 0 {
		cmd.Env = append(cmd.Env, fmt.Sprint("GOMAXPROCS=", env.Threads))
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	env.exited = append(env.exited, exited)
	env.target.pids = append(env.target.pids, cmd.Process.Pid)
	go func() {
		defer close(exited)
		_ = cmd.Wait() // any exit during a run is a failure, and ProcessState describes it
		lastOutput := bytes.Join(bytes.Fields(output), []byte(" "))
		env.cancel(fmt.Errorf("%s exited with %v: %s", filepath.Base(program), cmd.ProcessState, lastOutput))
	}()
	return nil
}

// spawnWithConfig writes config to a file, and starts program with -c and the path of that file.
func (env *brokerEnvironment) spawnWithConfig(program, config string) error {
	name := program + ".conf"
	if err := env.writeFile(name, []byte(config)); err != nil {
		return err
	}
	return env.spawn(program, "-c", env.path(name))
}

// spawnChild starts this executable as childBrokers[name].
func (env *brokerEnvironment) spawnChild(name string) error {
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	environmentJSON, err := json.Marshal(env)
	if err != nil {
		return err
	}
	return env.spawn(executable, "--child", name, "--child-site", string(environmentJSON))
}

func (env *brokerEnvironment) close() {
	env.cancel(nil)
	for _, exited := range env.exited {
		<-exited
	}
	_ = os.RemoveAll(env.Dir) // a failure only leaves a temporary directory
}

// tailBuffer keeps the last bytes that were written to it.
type tailBuffer []byte

func (t *tailBuffer) Write(p []byte) (int, error) {
	const capacity = 400
	*t = append(*t, p...)
	*t = (*t)[max(len(*t)-capacity, 0):]
	return len(p), nil
}
