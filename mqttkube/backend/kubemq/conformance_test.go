package kubemq_test

import (
	"testing"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/backendtest"
	"github.com/mqttkube/bridge/mqttkube/backend/kubemq"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
)

// newRestartableBus returns a bus whose Interrupt stops the server, and restarts it when the outage ends.
func newRestartableBus(
	t testing.TB, startServer func() (address string, stop func()), open func(address string) backend.Backend,
) backendtest.Bus {
	address, stop := startServer()
	p := newProxy(t, address)
	join := func() backend.Backend { return open(p.address) }
	return backendtest.Bus{Backend: join(), Join: join, Reopen: join, Interrupt: func() func() {
		p.setMode(modeRefuse)
		stop()
		return func() {
			address, stop = startServer()
			p.setTarget(address)
			p.setMode(modeForward)
		}
	}}
}

func TestConformanceOnGRPCAPI(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, backendtest.Harness{New: func(t testing.TB) backendtest.Bus {
		embeddedBus := newEmbeddedBus(t)
		return newRestartableBus(t, func() (string, func()) { return serveAPI(t, embeddedBus, grpcapi.Options{}) },
			func(address string) backend.Backend { return dialBackend(t, address, kubemq.Options{}) })
	}})
}

func TestConformanceOnFakeServer(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, backendtest.Harness{New: func(t testing.TB) backendtest.Bus {
		fake := newFakeServer(t)
		return newRestartableBus(t, func() (string, func()) { return fake.start(t) }, func(address string) backend.Backend {
			bus, err := kubemq.New(dialStub(t, address), kubemq.Options{ClientID: "gateway 7/é", Logger: newTestLogger(t)})
			requireNoError(t, err)
			return bus
		})
	}})
}

func TestConformanceOnRealServer(t *testing.T) {
	address := requireRealServer(t)
	t.Parallel()
	backendtest.Run(t, backendtest.Harness{New: func(t testing.TB) backendtest.Bus {
		return newRestartableBus(t, func() (string, func()) { return address, func() {} },
			func(address string) backend.Backend { return dialBackend(t, address, kubemq.Options{}) })
	}})
}
