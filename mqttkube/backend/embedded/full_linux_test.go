package embedded_test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// mountSmallDisk returns a directory on an 8 MiB tmpfs that only a child process can see.
// In the parent process it runs the test in that child, and returns "".
func mountSmallDisk(t *testing.T) string {
	if directory := os.Getenv(childDirectoryVariable); directory != "" {
		if err := syscall.Mount("tmpfs", directory, "tmpfs", 0, "size=8m"); err != nil {
			t.Skip("cannot mount a tmpfs:", err)
		}
		return directory
	}
	cmd := newChildCommand(t, t.TempDir())
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if os.Getuid() != 0 {
		cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
	}
	output, err := cmd.CombinedOutput()
	if _, started := errors.AsType[*exec.ExitError](err); started {
		t.Fatalf("%v\n%s", err, output)
	} else if err != nil || bytes.Contains(output, []byte("--- SKIP")) {
		t.Skipf("cannot create a private tmpfs mount: %v\n%s", err, output)
	}
	return ""
}

func TestFullDiskRejectsAndRecovers(t *testing.T) {
	directory := mountSmallDisk(t)
	if directory == "" {
		return
	}
	fillerPath := filepath.Join(directory, "filler")
	requireNoError(t, os.WriteFile(fillerPath, make([]byte, 2<<20), 0o600))
	bus, last := openBus(t, directory, embedded.Options{}), 0
	fillDisk := func() {
		t.Helper()
		previousLast := last
		for _, count := range []int{100, 1} {
			var errs []error
			for errs == nil {
				errs = bus.Publish(t.Context(), topic.Queues, makeNumberedMessages("q", last+1, count, 500))
				last += count
			}
			last -= count
			requireEqual(t, "reason code", reason.Of(errs[0]), reason.QuotaExceeded)
			requireEqual(t, "the outcome is unknown", errors.Is(errs[0], backend.ErrOutcomeUnknown), false)
		}
		requireEqual(t, "more than 1000 messages were accepted", last > previousLast+1000, true)
		requireNoError(t, bus.Ready())
	}
	fillDisk()
	requireNoError(t, os.Remove(fillerPath))
	fillDisk()

	// A full disk prevents neither a restart nor acknowledgements, which free space.
	requireNoError(t, bus.Close())
	bus = openBus(t, directory, embedded.Options{})
	consumer := newConsumer(t, bus, "q")
	jobs := receiveJobs(t, consumer, last)
	var sparseAcks []backend.Job
	for i, job := range jobs {
		requireEqual(t, "payload", parsePayloadNumber(t, &job.Message), uint64(i+1))
		if i%200 != 0 {
			sparseAcks = append(sparseAcks, job)
		}
	}
	ackJobs(t, consumer, sparseAcks)
	requireNoError(t, bus.Sync())
	ackJobs(t, consumer, jobs)
	requireNoError(t, consumer.Close())
	fillDisk()
	requireNoError(t, bus.Close())
	requireEqual(t, "last sequence", getQueueStats(t, openBus(t, directory, embedded.Options{}), "q").Last, uint64(last))
}
