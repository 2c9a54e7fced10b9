//go:build unix

package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
)

// process is one mqttkube, across its restarts.
type process struct {
	run  *soakRun
	name string
	args []string
	// instance is replaced only after the previous instance has exited.
	instance atomic.Pointer[processInstance]
	// usageBefore and usageAfter are measured without clients, before and after the load.
	usageBefore, usageAfter resourceUsage
}

// processInstance is one execution of a process. Each instance listens on new ports.
type processInstance struct {
	cmd *exec.Cmd
	// addresses maps each URL scheme to the host:port of its listener.
	addresses map[string]string
	// stopping means that the exit is expected.
	stopping atomic.Bool
	exited   chan struct{}
}

func (p *process) start() error {
	logFile, err := os.OpenFile(filepath.Join(p.run.dir, p.name+".log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer logFile.Close()
	cmd := exec.CommandContext(p.run.ctx, p.run.Binary, append([]string{
		"--bind=127.0.0.1", "--port=0", "--ws-port=", "--grpc-port=0", "--http-port=0", "--data-dir", filepath.Join(p.run.dir, p.name),
		fmt.Sprint("--rpc-timeout-seconds=", requestTimeout.Seconds()), "--queue-ack-timeout-seconds=3",
	}, p.args...)...)
	cmd.Env = []string{} // inherit no setting from the environment
	cmd.Stderr = logFile
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	instance := &processInstance{cmd: cmd, addresses: map[string]string{}, exited: make(chan struct{})}
	for lines := bufio.NewScanner(stdout); instance.addresses["http"] == "" && lines.Scan(); {
		if url, ok := strings.CutPrefix(lines.Text(), "listening on "); ok {
			scheme, address, _ := strings.Cut(url, "://")
			instance.addresses[scheme] = address
		}
	}
	p.run.goroutines.Go(func() {
		defer close(instance.exited)
		_ = cmd.Wait()
		if !instance.stopping.Load() {
			p.run.fail(fmt.Errorf("process %s exited unexpectedly with %v", p.name, cmd.ProcessState))
		}
	})
	p.instance.Store(instance)
	if instance.addresses["http"] == "" {
		return fmt.Errorf("process %s did not start", p.name)
	}
	return nil
}

// stop sends signal, and waits for the process to exit.
func (p *process) stop(signal os.Signal) error {
	instance := p.instance.Load()
	instance.stopping.Store(true)
	if err := instance.cmd.Process.Signal(signal); err != nil {
		return err
	}
	<-instance.exited
	if signal != os.Kill && !instance.cmd.ProcessState.Success() {
		return fmt.Errorf("process %s did not shut down gracefully: %v", p.name, instance.cmd.ProcessState)
	}
	return nil
}

func (p *process) httpGet(path string) (string, error) {
	request, err := http.NewRequestWithContext(p.run.ctx, http.MethodGet, "http://"+p.instance.Load().addresses["http"]+path, nil)
	if err != nil {
		return "", err
	}
	request.Close = true
	request.Header.Set("Accept-Encoding", "identity") // a pooled compressor would stay on the measured heap
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s of process %s: %s", path, p.name, body)
	}
	return string(body), err
}

func (p *process) isReady() bool {
	_, err := p.httpGet("/readyz")
	return err == nil
}

type resourceUsage struct{ goroutines, descriptors, heapBytes, sessions int }

// tolerance is the growth that does not count as a leak. Go never frees a goroutine descriptor or
// shrinks a map, so the heap keeps about 1 kB for each request that was pending at the peak.
var tolerance = resourceUsage{goroutines: 2, descriptors: 1, heapBytes: 4 << 20}

func (u resourceUsage) isWithin(baseline resourceUsage) bool {
	return u.goroutines <= baseline.goroutines+tolerance.goroutines && u.descriptors <= baseline.descriptors+tolerance.descriptors &&
		u.heapBytes <= baseline.heapBytes+tolerance.heapBytes && u.sessions <= baseline.sessions
}

// measureUsage scrapes /metrics until the scrapes have caused four garbage collections. The first two
// empty the sync.Pools, and the minimum heap size after them approximates the live heap.
func (p *process) measureUsage() (usage resourceUsage, err error) {
	for initialGCCount := -1; ; {
		metrics, err := p.httpGet("/metrics")
		readMetric := func(name string) int {
			_, rest, _ := strings.Cut(metrics, "\n"+name+" ")
			text, _, _ := strings.Cut(rest, "\n")
			value, parseErr := strconv.ParseFloat(text, 64)
			if err == nil && parseErr != nil {
				err = fmt.Errorf("process %s has no metric %s", p.name, name)
			}
			return int(value)
		}
		usage = resourceUsage{
			goroutines: readMetric("go_goroutines"), descriptors: readMetric("process_open_fds"),
			heapBytes: min(readMetric("go_memstats_heap_alloc_bytes"), cmp.Or(usage.heapBytes, math.MaxInt)),
			sessions:  readMetric("kubemq_mqtt_connections") + readMetric("kubemq_mqtt_offline_sessions"),
		}
		gcCount := readMetric("go_gc_duration_seconds_count")
		if initialGCCount < 0 {
			initialGCCount = gcCount
		}
		if err != nil || gcCount >= initialGCCount+4 {
			return usage, err
		}
		if gcCount < initialGCCount+2 {
			usage.heapBytes = 0
		}
	}
}
