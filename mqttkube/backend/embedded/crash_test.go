package embedded_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// childDirectoryVariable is the environment variable that passes the data directory to a child process.
const childDirectoryVariable = "EMBEDDED_TEST_DIR"

func newChildCommand(t *testing.T, directory string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childDirectoryVariable+"="+directory)
	return cmd
}

// publishUntilKilled prints each sequence that is acknowledged, delivered or settled.
func publishUntilKilled(t *testing.T, directory string) {
	bus := openBus(t, directory, embedded.Options{})
	addSubscription(t, bus, backend.Source{Pattern: topic.Store, Channel: "a"}, func(_ context.Context, messages []backend.Message) {
		fmt.Println("store", messages[len(messages)-1].Sequence)
	})
	for _, pattern := range []topic.Pattern{topic.Store, topic.Queues} {
		var last int
		_, err := fmt.Scan(&last)
		requireNoError(t, err)
		go func() {
			for count := 1; ; count = count*7%200 + 1 {
				if bus.Publish(t.Context(), pattern, makeNumberedMessages("a", last+1, count, count)) != nil {
					return
				}
				last += count
				fmt.Println(pattern, last)
			}
		}()
	}
	for consumer := newConsumer(t, bus, "a"); ; {
		jobs := receiveJobs(t, consumer, 10)
		fmt.Println("settling", jobs[9].Sequence)
		ackJobs(t, consumer, jobs)
		requireNoError(t, bus.Sync())
		fmt.Println("settled", jobs[9].Sequence)
	}
}

func TestKillLosesNoAcknowledgedMessage(t *testing.T) {
	if directory := os.Getenv(childDirectoryVariable); directory != "" {
		publishUntilKilled(t, directory)
	}
	directory, reported := t.TempDir(), map[string]uint64{}
	var lastStored, lastQueued uint64
	for iteration := range 4 {
		cmd := newChildCommand(t, directory)
		stdin, _ := cmd.StdinPipe()
		stdout, _ := cmd.StdoutPipe()
		requireNoError(t, cmd.Start())
		fmt.Fprintln(stdin, lastStored, lastQueued)
		lines := bufio.NewScanner(stdout)
		for lineCount := 0; lines.Scan(); lineCount++ {
			var label string
			var sequence uint64
			if _, err := fmt.Sscan(lines.Text(), &label, &sequence); err == nil {
				reported[label] = max(reported[label], sequence)
			}
			if lineCount == 100+iteration*37 {
				if iteration == 0 {
					_, err := embedded.Open(directory, embedded.Options{})
					requireErrorIs(t, err, embedded.ErrInUse)
				}
				requireNoError(t, cmd.Process.Kill())
			}
		}
		requireEqual(t, "exit status of the child", fmt.Sprint(cmd.Wait()), "signal: killed")

		bus := openBus(t, directory, embedded.Options{})
		stats := getQueueStats(t, bus, "a")
		if stats.Last < reported["queues"] || stats.First <= reported["settled"] || stats.First > reported["settling"]+1 {
			t.Fatalf("got queue statistics %+v after the child reported %v", stats, reported)
		}
		for i, job := range receiveJobs(t, newConsumer(t, bus, "a"), int(stats.Jobs)) {
			requireEqual(t, "payload", parsePayloadNumber(t, &job.Message), stats.First+uint64(i))
		}
		marker := makeNumberedMessages("a", 0, 1, 0)
		publishMessages(t, bus, topic.Store, marker)
		lastStored, lastQueued = marker[0].Sequence, stats.Last
		requireEqual(t, "the next store sequence exceeds all reported ones", lastStored > reported["store"], true)
		for i, m := range replayStore(t, bus, "a", lastStored) {
			if n := parsePayloadNumber(t, &m); m.Sequence != uint64(i+1) || n != m.Sequence && n != 0 {
				t.Fatalf("message %d has sequence %d and payload %d", i+1, m.Sequence, n)
			}
		}
		requireNoError(t, bus.Close())
	}
}
