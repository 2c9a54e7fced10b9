package reason_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/reason"
)

func TestCodeTextAndPermanenceOfErrors(t *testing.T) {
	const busFailureText = "the message bus failed or is not ready; try again later"
	errPrivate := errors.New("dial tcp 10.0.0.7: refused")
	errDenied := reason.New(reason.NotAuthorized, "ask for access")
	for _, c := range []struct {
		err       error
		code      reason.Code
		text      string
		permanent bool
	}{
		{nil, reason.Success, "", false},
		{errPrivate, reason.Unspecified, busFailureText, false},
		{errDenied, reason.NotAuthorized, "ask for access", true},
		{fmt.Errorf("%w: %w", errPrivate, errDenied), reason.NotAuthorized, "ask for access", true},
		{fmt.Errorf("%w: %w", reason.QuotaExceeded, errPrivate), reason.QuotaExceeded, "quota exceeded", false},
		{fmt.Errorf("tags: %w", reason.Oversize("send less")), reason.QuotaExceeded, "send less", true},
		{reason.TopicNameInvalid, reason.TopicNameInvalid, "topic name invalid", true},
		{reason.QoSNotSupported, reason.QoSNotSupported, "QoS not supported", true},
		{reason.ServerShuttingDown, reason.ServerShuttingDown, "server shutting down", false},
		{reason.NoSubscriptionExisted, reason.NoSubscriptionExisted, "", false},
	} {
		code, text, permanent := reason.Of(c.err), reason.Text(c.err), reason.Permanent(c.err)
		if code != c.code || text != c.text || permanent != c.permanent {
			t.Errorf("%v: got %v, %q, permanent %v", c.err, code, text, permanent)
		}
	}
	if got := reason.Code(0xFF).Error(); got != "unknown reason (0xFF)" {
		t.Errorf("got %q for an unknown code", got)
	}
}

func TestInspectingAnErrorDoesNotAllocate(t *testing.T) {
	err := reason.Oversize("send less")
	if got := testing.AllocsPerRun(10, func() { _, _, _ = reason.Of(err), reason.Text(err), reason.Permanent(err) }); got != 0 {
		t.Errorf("got %v allocations, expected 0", got)
	}
}

func BenchmarkOf(b *testing.B) {
	err := reason.New(reason.NotAuthorized, "ask for access")
	for b.Loop() {
		_ = reason.Of(err)
	}
}
