package sidecar

import (
	"testing"
	"testing/synctest"
)

func TestStopWaitsUntilTheGatewayHasTheLastPuback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		exports := newExportState()
		exports.addInflight(1, inflightExport{})
		exports.removeInflight(1) // handlePuback has not yet called Session.Acknowledge
		returned := false
		go func() {
			exports.stopAndWait(t.Context())
			returned = true
		}()
		synctest.Wait()
		if returned {
			t.Fatal("stopAndWait returned before the PUBACK was passed to the gateway")
		}
		exports.updateBusy()
		synctest.Wait()
		if !returned {
			t.Fatal("stopAndWait did not return after the last PUBACK")
		}
	})
}
