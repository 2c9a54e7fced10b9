package storage

import (
	"os"

	"golang.org/x/sys/unix"
)

// createMemoryFile is a bolt.Options.OpenFile that returns an anonymous file in memory.
func createMemoryFile(string, int, os.FileMode) (*os.File, error) {
	fd, err := unix.MemfdCreate("mqttkube", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), "memory"), nil
}
