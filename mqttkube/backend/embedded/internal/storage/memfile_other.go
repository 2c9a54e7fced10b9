//go:build !linux

package storage

import "os"

// createMemoryFile is a bolt.Options.OpenFile that returns an unlinked temporary file.
func createMemoryFile(string, int, os.FileMode) (*os.File, error) {
	file, err := os.CreateTemp("", "mqttkube")
	if err == nil {
		_ = os.Remove(file.Name()) // fails on Windows, which removes temporary files later
	}
	return file, err
}
