package store

import (
	"strconv"
	"strings"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

var (
	errStartSyntax  = reason.New(reason.ImplementationSpecific, "kubemq-start is new, first, last, seq:N with N from 1, or time:<RFC 3339>")
	errStartPattern = reason.New(reason.ImplementationSpecific, "only store/ channels can be replayed; subscribe to this filter without kubemq-start")
	errNoReplay     = reason.New(reason.ImplementationSpecific, "this bus cannot replay; leave out kubemq-start")
)

// ReadStart returns the position in the last kubemq-start property of a SUBSCRIBE, and whether
// there is one. It refuses a replay that the pattern or the back end does not support.
func (s *Service) ReadStart(pattern topic.Pattern, properties []props.UserProperty) (start backend.Start, found bool, err error) {
	for _, property := range properties {
		if err == nil && strings.EqualFold(strings.TrimSpace(property.Key), props.KeyStart) {
			found = true
			start, err = parseStart(property.Value)
		}
	}
	switch {
	case start.From == backend.FromNew:
	case pattern != topic.Store:
		err = errStartPattern
	case !s.delivery.Features.Replay:
		err = errNoReplay
	}
	return start, found, err
}

func parseStart(text string) (backend.Start, error) {
	keyword, value, hasValue := strings.Cut(text, ":")
	keyword, value = strings.ToLower(strings.TrimSpace(keyword)), strings.TrimSpace(value)
	switch {
	case keyword == "new" && !hasValue:
		return backend.Start{}, nil
	case keyword == "first" && !hasValue:
		return backend.Start{From: backend.FromFirst}, nil
	case keyword == "last" && !hasValue:
		return backend.Start{From: backend.FromLast}, nil
	case keyword == "seq":
		if sequence, err := strconv.ParseUint(value, 10, 63); err == nil && sequence > 0 {
			return fromSequence(sequence), nil
		}
	case keyword == "time":
		if startTime, err := time.Parse(time.RFC3339, strings.ToUpper(value)); err == nil {
			return backend.Start{From: backend.FromTime, Time: startTime}, nil
		}
	}
	return backend.Start{}, errStartSyntax
}

// FormatStart returns the value of kubemq-start that means start.
func FormatStart(start backend.Start) string {
	switch start.From {
	case backend.FromNew:
		return "new"
	case backend.FromFirst:
		return "first"
	case backend.FromLast:
		return "last"
	case backend.FromSequence:
		return "seq:" + strconv.FormatUint(start.Sequence, 10)
	case backend.FromTime:
		return "time:" + start.Time.Format(time.RFC3339Nano)
	}
	return "unknown"
}
