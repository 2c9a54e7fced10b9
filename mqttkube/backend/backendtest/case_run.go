package backendtest

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/mqttkube/bridge/internal/testutil/suite"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// caseRun is the state of one run of one case.
type caseRun struct {
	*suite.T
	Bus
	// quietPeriod is how long to wait to confirm that an event does not occur.
	quietPeriod time.Duration
	// namespace is a random name that starts every channel and group of this run.
	namespace string
	// channel is the channel "a" in namespace, which is the only one that most cases need.
	channel string
}

func (h Harness) newCaseRun(tb testing.TB, base *suite.T) *caseRun {
	t := &caseRun{T: base, Bus: h.New(tb), quietPeriod: cmp.Or(h.Quiet, 100*time.Millisecond), namespace: "kit-" + rand.Text()[:12]}
	t.channel = t.qualifyChannel("a")
	t.useBackend(t.Backend)
	return t
}

// useBackend directs later calls to b, and closes b when the case ends.
func (t *caseRun) useBackend(b backend.Backend) {
	t.Backend = b
	t.Cleanup(func() { _ = b.Close() }) // the cases that test Close call it themselves
}

// qualifyChannel returns the channel called name in the namespace of this run.
func (t *caseRun) qualifyChannel(name string) string { return t.namespace + "." + name }

// publish publishes one batch with a message for each payload.
func (t *caseRun) publish(pattern topic.Pattern, channel string, payloads ...string) {
	t.publishBatch(pattern, makeBatch(channel, payloads...))
}

// publishBatch publishes a copy of messages, and overwrites the copy as soon as
// Publish returns, which exposes a back end that keeps borrowed bytes.
func (t *caseRun) publishBatch(pattern topic.Pattern, messages []backend.Message) {
	borrowed := make([]backend.Message, len(messages))
	for i := range messages {
		borrowed[i] = messages[i].Clone()
	}
	errs := t.Backend.Publish(t.Context(), pattern, borrowed)
	t.Require(errs == nil, "Publish on %v returned %d results, expected nil: %w", pattern, len(errs), cmp.Or(errs...))
	for i := range borrowed {
		t.requireSameMessage("Publish modified its batch", borrowed[i], messages[i])
		overwriteBuffers(&borrowed[i])
	}
}

func overwriteBuffers(m *backend.Message) {
	clear(m.Payload)
	clear(m.Properties)
	*m = backend.Message{Channel: "overwritten"}
}

// makeSamples returns one message of each kind that a bus must carry, on t.channel.
func (t *caseRun) makeSamples() []backend.Message {
	block, err := props.Properties{
		UTF8Payload: true, ContentType: "text/plain; charset=utf-8", ResponseTopic: "$reply/a b/é", CorrelationData: []byte{0, 0xFF, '&'},
		User: []props.UserProperty{{Key: "", Value: "no key"}, {Key: "no value"}, {Key: "température", Value: "21 °C"}},
	}.Block()
	t.RequireNoError("encoding properties", err)
	return []backend.Message{
		{Channel: t.channel, Topic: "a", Payload: []byte("minimal")},
		{
			Channel: t.channel, Topic: "events/Living Room/50%", Payload: []byte{0, 0xFF, '\n'}, Sender: "a/b:c\té", QoS: 2, Retain: true,
			Properties: block, Expires: time.Now().Add(time.Hour).Truncate(time.Second),
		},
		{Channel: t.channel, Topic: "empty", QoS: 1},
		{Channel: t.channel, Topic: "large", Payload: bytes.Repeat([]byte("0123456"), 700_000)},
		{Channel: t.channel, Payload: []byte("native"), Native: &backend.Native{
			ID: "id 1", Metadata: "any \xff bytes", Tags: map[string]string{"": "no key", "nul": "\x00\xff"},
		}},
		{Channel: t.channel, Native: &backend.Native{ID: "id 2", Metadata: "only metadata"}},
	}
}

// requireSameMessage compares the fields that a bus must preserve.
func (t *caseRun) requireSameMessage(description string, got, expected backend.Message) {
	t.Require(bytes.Equal(got.Payload, expected.Payload), "%s: the payload is %.40q (%d bytes), expected %.40q (%d bytes)",
		description, got.Payload, len(got.Payload), expected.Payload, len(expected.Payload))
	if expected.Native != nil { // the bus need not preserve these fields of a native message
		got.QoS, got.Sender = expected.QoS, expected.Sender
	}
	t.RequireEqual(description, got, expected, ignoredFields)
}

// ignoredFields are those that the bus sets, and Payload, which is too large for a diff.
var ignoredFields = cmpopts.IgnoreFields(backend.Message{}, "Payload", "Sequence", "Time")

func (t *caseRun) requireSameMessages(got, expected []backend.Message) {
	for i := range expected {
		t.requireSameMessage(fmt.Sprint("sample ", i), got[i], expected[i])
	}
}

// requireSequences checks that messages have consecutive sequences from first, and a current Time.
func (t *caseRun) requireSequences(messages []backend.Message, first uint64) {
	for i, m := range messages {
		expected := first + uint64(i)
		t.Require(m.Sequence == expected && time.Since(m.Time).Abs() <= time.Hour,
			"a message has Sequence %d and Time %v, expected %d and a time within an hour of now", m.Sequence, m.Time, expected)
	}
}

// makePayloads returns the decimal numbers from first to last.
func makePayloads(first, last int) (payloads []string) {
	for n := first; n <= last; n++ {
		payloads = append(payloads, strconv.Itoa(n))
	}
	return payloads
}

func makeMessage(channel, payload string) backend.Message {
	return backend.Message{Channel: channel, Payload: []byte(payload), Topic: "kit", QoS: 1}
}

func makeBatch(channel string, payloads ...string) (batch []backend.Message) {
	for _, payload := range payloads {
		batch = append(batch, makeMessage(channel, payload))
	}
	return batch
}

func extractPayloads(messages []backend.Message) (payloads []string) {
	for _, m := range messages {
		payloads = append(payloads, string(m.Payload))
	}
	return payloads
}
