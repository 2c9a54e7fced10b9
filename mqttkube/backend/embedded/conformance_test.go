package embedded_test

import (
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
)

func TestConformanceOnDisk(t *testing.T) {
	backendtest.Run(t, backendtest.Harness{New: func(t testing.TB) backendtest.Bus {
		directory := t.TempDir()
		reopen := func() backend.Backend { return openBus(t, directory, embedded.Options{}) }
		return backendtest.Bus{Backend: reopen(), Reopen: reopen}
	}})
}

func TestConformanceInMemory(t *testing.T) {
	backendtest.Run(t, backendtest.Harness{New: func(testing.TB) backendtest.Bus {
		return backendtest.Bus{Backend: embedded.InMemory(embedded.Options{})}
	}})
}
