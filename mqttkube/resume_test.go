package mqttkube_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

var persistentDevice = mqttkube.ClientInfo{ID: "device", SessionExpiry: time.Hour}

// newCommand returns a request from the client "caller" to the channel "open".
func (p *testClient) newCommand(t testingT) mqttkube.Publication {
	m := p.newPublication("commands/open", "now")
	var err error
	m.Properties, err = props.Properties{ResponseTopic: "$reply/caller/r"}.Block()
	expectEqual(t, "properties", err, nil)
	return m
}

func TestCommandThatTimedOutIsNotResent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		device := connectClient(t, gateway, persistentDevice, "$serve/commands/open")
		caller := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		caller.mustPublish(t, caller.newCommand(t))
		expectEqual(t, "requests written to a dead socket", len(device.takeDeliveries()), 1)
		time.Sleep(time.Minute)
		expectEqual(t, "replies", len(caller.acknowledgeAll()), 1)
		expectEqual(t, "requests after reconnecting", connectClient(t, gateway, persistentDevice).acknowledgeAll(), nil)
	})
}

func TestSessionResumedOverMQTT311ReceivesNoRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		connectClient(t, gateway, persistentDevice, "$serve/commands/open")
		device := connectClient(t, gateway, mqttkube.ClientInfo{ID: persistentDevice.ID, V311: true})
		caller := connectClient(t, gateway, mqttkube.ClientInfo{ID: "caller"}, "$reply/caller/r")
		caller.mustPublish(t, caller.newCommand(t))
		expectEqual(t, "requests without a Response Topic", device.acknowledgeAll(), nil)
		expectEqual(t, "replies", len(caller.acknowledgeAll()), 1)
	})
}

func TestReplayFromLastKeepsItsPositionWhileOffline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		device := connectClient(t, gateway, persistentDevice)
		last := []props.UserProperty{{Key: props.KeyStart, Value: "last"}}
		expectEqual(t, "SUBACK", device.subscribe(mqttkube.Subscription{Filter: "store/s", QoS: 1, Properties: last}), nil)
		device.Detach(nil)
		p := connectClient(t, gateway, mqttkube.ClientInfo{ID: "p"})
		p.mustPublish(t, p.newPublication("store/s", "1"), p.newPublication("store/s", "2"), p.newPublication("store/s", "3"))
		expectEqual(t, "stored events", connectClient(t, gateway, persistentDevice).acknowledgeAll(), []string{"1", "2", "3"})
	})
}

func TestTakeoverDoesNotBypassTheOfflineSessionLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{Limits: mqttkube.Limits{OfflineSessions: 1}})
		connectClient(t, gateway, persistentDevice)
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "away", SessionExpiry: time.Hour}).Detach(nil)
		connectClient(t, gateway, mqttkube.ClientInfo{ID: "brief"})

		expectEqual(t, "CONNACK", tryConnect(gateway, mqttkube.ClientInfo{ID: "brief", SessionExpiry: time.Hour}), reason.QuotaExceeded)
		expectEqual(t, "a persistent session resumes", connectClient(t, gateway, persistentDevice).Terms().SessionPresent, true)
	})
}

func TestOfflineSessionFreesItsInflightTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gateway := newGateway(t, newBus(t, embedded.Options{}), mqttkube.Options{})
		before := measureLiveHeap()
		for i := range 10 {
			p := connectClient(t, gateway, mqttkube.ClientInfo{ID: fmt.Sprint(i), SessionExpiry: time.Hour}, fmt.Sprint(i))
			for range 2000 {
				p.Publish(p.newPublication(fmt.Sprint(i), ""))
			}
			expectEqual(t, "events", len(p.acknowledgeAll()), 2000)
			p.takeAcks()
			p.Detach(nil)
		}
		if heapGrowth := measureLiveHeap() - before; heapGrowth > 1<<20 {
			t.Fatalf("ten sessions without messages use %d bytes", heapGrowth)
		}
	})
}
