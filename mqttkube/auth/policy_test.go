package auth_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const samplePolicy = `[
  {"ClientID": ".*", "Channel": "public\\..*", "Events": true, "Read": true},
  {"ClientID": "sensor.*", "Channel": "devices\\.{client}\\..+", "Events": true, "EventsStore": true, "Write": true, "Read": true},
  {"clientid": "worker|ops", "channel": "^(jobs|café)$", "queues": true, "READ": true, "write": false},
  {"ClientID": "ops", "Channel": "door\\.[0-9]{1,2}", "Commands": true, "Queries": false, "Write": true}
]`

func newReadAccess(client string, p topic.Pattern, channel string) mqttkube.Access {
	return mqttkube.Access{ClientID: client, Pattern: p, Channel: channel}
}

func newWriteAccess(client string, p topic.Pattern, channel string) mqttkube.Access {
	return mqttkube.Access{ClientID: client, Pattern: p, Channel: channel, Write: true}
}

var sampleDecisions = map[mqttkube.Access]bool{
	newReadAccess("a", topic.Events, "public.news"):    true,
	newReadAccess("a\nb", topic.Events, "public.news"): true,
	newWriteAccess("a", topic.Events, "public.news"):   false,
	newReadAccess("a", topic.Store, "public.news"):     false,
	newReadAccess("a", topic.None, "public.news"):      false,
	// An expression must match the whole name.
	newReadAccess("a", topic.Events, "not.public.news"): false,
	newReadAccess("a", topic.Events, "public"):          false,
	newReadAccess("worker", topic.Queues, "jobs"):       true,
	newReadAccess("ops", topic.Queues, "café"):          true,
	newReadAccess("worker2", topic.Queues, "jobs"):      false,
	newReadAccess("devops", topic.Queues, "jobs"):       false,
	newReadAccess("ops\n", topic.Queues, "jobs"):        false,
	newWriteAccess("ops", topic.Queues, "jobs"):         false,
	newWriteAccess("ops", topic.Commands, "door.12"):    true,
	newWriteAccess("ops", topic.Commands, "door.123"):   false,
	newWriteAccess("ops", topic.Queries, "door.12"):     false,
	// The client id is literal text.
	newWriteAccess("sensor1", topic.Store, "devices.sensor1.t"):     true,
	newWriteAccess("sensor1", topic.Store, "devices.sensor2.t"):     false,
	newWriteAccess("sensor1", topic.Store, "devices.sensor11.t"):    false,
	newWriteAccess("sensor.*", topic.Events, "devices.sensor1.t"):   false,
	newWriteAccess("sensor|.*", topic.Events, "devices.sensor.t"):   false,
	newWriteAccess("sensor(", topic.Events, "devices.sensor(.t"):    true,
	newWriteAccess("sensor1", topic.Events, "devices.{client}.t"):   false,
	newWriteAccess("sensor1", topic.Events, "devices.*.temp"):       false,
	newReadAccess("sensor1", topic.Events, "devices.*.temp"):        true,
	newReadAccess("sensor1", topic.Events, "devices.sensor2.>"):     false,
	newReadAccess("sensor.1", topic.Events, "devices.*.temp"):       false,
	newReadAccess("sensor.1", topic.Events, "devices.*.*.temp"):     true,
	newReadAccess("sensor1", topic.Events, "devices.*"):             false,
	newReadAccess("sensor1", topic.Events, "devices.sensor1.*.t.>"): true,
	// A wildcard filter must be compatible with the literal prefix of a rule.
	newReadAccess("a", topic.Events, ">"):        true,
	newReadAccess("a", topic.Events, "*.news"):   true,
	newReadAccess("a", topic.Events, "public.>"): true,
	newReadAccess("a", topic.Events, "*"):        false,
	newReadAccess("a", topic.Events, "secret.>"): false,
	newReadAccess("a", topic.Commands, ">"):      false,
}

func TestPolicyLoadsInEveryFileEncoding(t *testing.T) {
	encoded := base64.StdEncoding.EncodeToString([]byte("\ufeff" + samplePolicy))
	for _, text := range []string{samplePolicy, encoded, encoded[:76] + "\n" + strings.TrimRight(encoded[76:], "=")} {
		for encoding, content := range encodeFileVariants(text) {
			guard := loadGuard(t, auth.Files{Policy: createFile(t, content)})
			for access, expected := range sampleDecisions {
				if guard.Authorize(access) != expected {
					t.Errorf("%s: %+v: expected %v", encoding, access, expected)
				}
			}
		}
	}
}

func loadChannelRule(t *testing.T, channel string) *auth.Guard {
	t.Helper()
	policy := must(json.Marshal([]rule{{ClientID: ".*", Channel: channel, Events: true, Read: true}}))
	return loadGuard(t, auth.Files{Policy: createFile(t, string(policy))})
}

func TestChannelTemplates(t *testing.T) {
	for _, c := range []struct {
		template, clientID, channel string
		expected                    bool
	}{
		// Flags, assertions and groups reach across {client}.
		{`(?i)a{client}b`, "x", "AxB", true},
		{`(?i)a{client}b`, "x", "AXB", false},
		{`a\b{client}`, "x", "ax", false},
		{`{client}^a`, "x", "xa", false},
		{`(a{client})b`, "x", "axb", true},
		{`{client}\.{client}`, "x", "x.x", true},
		{`a|b{client}`, "x", "a", true},
		{`{client}\Q.*`, "x", "x.*x", false},
		{`\Qa+`, "x", "a+", true},
		// A {client} in the literal prefix is compared as text, and then matched by its length.
		{`{client}\.[ab]`, "é", "é.a", true},
		{`{client}\.[ab]`, "x", "y.a", false},
		{`{client}a+`, "x", "xxa", false},
		{`{client}\ba`, "x", "xa", false},
		{`{client}\ba`, "-", "-a", true},
		{`(?-s){client}a+`, "\n", "\na", true},
		// The client id may be empty, or occur many times. Invalid UTF-8 does not match part of a character.
		{`a{client}b`, "", "ab", true},
		{`.*{client}b`, "a", strings.Repeat("a", 100) + "b", true},
		{`{client}.*`, "\xc3", "é", false},
		// A wildcard filter is compared only with the literal prefix.
		{`a\.b`, "x", "*.b", true},
		{`a\.b`, "x", "a.b.>", false},
		{`a\.b[0-9]`, "x", "*.bc", true},
		{`a\.b[0-9]`, "x", "*.c", false},
		{`.*\.b`, "x", "*.c", true},
	} {
		if got := loadChannelRule(t, c.template).Authorize(newReadAccess(c.clientID, topic.Events, c.channel)); got != c.expected {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

// This template is compiled for each client id, and there are more ids than cache entries.
func TestTemplateCacheSeparatesClients(t *testing.T) {
	guard := loadChannelRule(t, `{client}\..*|other`)
	for i := range 10_000 {
		own, other := fmt.Sprint("id", i), fmt.Sprint("id", i+1)
		if !guard.Authorize(newReadAccess(own, topic.Events, own+"."+other)) ||
			guard.Authorize(newReadAccess(own, topic.Events, other+"."+own)) {
			t.Fatalf("expected %s to read only its own channels", own)
		}
	}
}

// All client ids of one length share the regexp of this template, so new clients need no compilation.
func TestClientInLiteralPrefixNeedsNoCompilationPerClient(t *testing.T) {
	guard := loadChannelRule(t, `devices\.{client}\.(temperature|humidity)`)
	var accesses []mqttkube.Access
	for i := range 10_000 {
		clientID := fmt.Sprintf("id%05d", i)
		accesses = append(accesses, newReadAccess(clientID, topic.Events, "devices."+clientID+".humidity"))
	}
	allocations := testing.AllocsPerRun(len(accesses)-1, func() {
		if !guard.Authorize(accesses[0]) {
			t.Fatalf("%+v is denied", accesses[0])
		}
		accesses = accesses[1:]
	})
	if allocations != 0 && !isRaceBuild() {
		t.Errorf("%v allocations for each new client, expected 0", allocations)
	}
}

func TestMissingPolicyAllowsAndEmptyPolicyDenies(t *testing.T) {
	access := newWriteAccess("a", topic.Events, "a")
	if !loadGuard(t, auth.Files{}).Authorize(access) || loadGuard(t, auth.Files{Policy: createFile(t, "[]")}).Authorize(access) {
		t.Error("expected access to be allowed without a policy, and denied by a policy without rules")
	}
}

// invalidRules maps each rule to text that its error must contain.
var invalidRules = map[string]string{
	`{"ClientID": "a", "Channel": "b", "Wirte": true}`:                 `unknown field "Wirte"`,
	`{"ClientID": "a", "Channel": "b", "Write": false, "write": true}`: "write is given twice",
	`{"ClientID": "a", "Channel": "b", "Read": "true"}`:                "Read must be true or false",
	`{"ClientID": 7, "Channel": "b"}`:                                  "ClientID must be a regular expression",
	`{"ClientID": "a"}`:                                                "Channel: it is missing",
	`{"ClientID": "", "Channel": "b"}`:                                 "ClientID: it is missing",
	`{"ClientID": "*", "Channel": "b"}`:                                `".*" matches anything`,
	`{"ClientID": "a", "Channel": "a)|(.*"}`:                           "Channel: error parsing",
	`{"ClientID": "a", "Channel": "{clientid}"}`:                       "{clientid} is unknown",
	`{"ClientID": "a", "Channel": "[{client}]"}`:                       "cannot stand inside",
	`{"ClientID": "{client}", "Channel": "b"}`:                         "belongs in Channel",
	`{"Client_ID": "a", "Channel": "b"}`:                               `unknown field "Client_ID"`,
	`{"ClientID": "a", "Channel": "b", "Channel": "c"}`:                "Channel is given twice",
	`null`: "must be an object",
}

func TestInvalidPolicies(t *testing.T) {
	for rule, cause := range invalidRules {
		path := createFile(t, `[{"ClientID": "a", "Channel": "b"}, `+rule+`]`)
		expectLoadError(t, auth.Files{Policy: path}, path, "rule 2: ", cause)
	}
	for content, cause := range map[string]string{
		"":                          "list of rules",
		"bnVsbA==":                  "list of rules", // null
		`{"ClientID": "a"}`:         "list of rules",
		"[\n{},\n]":                 "line 2",
		"// mine\n[]":               "no comments",
		"[]\n[]":                    "line 2",
		`[{"Channel": "a\.b"}]`:     "backslash is doubled",
		"[{\"Channel\": \"\xe9\"}]": "UTF-8",
	} {
		expectLoadError(t, auth.Files{Policy: createFile(t, content)}, cause)
	}
}

func FuzzPolicy(f *testing.F) {
	f.Add(samplePolicy)
	f.Add(base64.StdEncoding.EncodeToString([]byte(samplePolicy)))
	for rule := range invalidRules {
		f.Add("[" + rule + "]")
	}
	path := filepath.Join(f.TempDir(), "policy")
	f.Fuzz(func(t *testing.T, content string) {
		guard, err := auth.Load(auth.Files{Policy: writeFile(t, path, content)})
		if err != nil {
			return
		}
		var rules []rule
		if json.Unmarshal([]byte(content), &rules) != nil {
			return
		}
		for access := range sampleDecisions {
			got := guard.Authorize(access)
			if expected, isExact := modelAllows(rules, access); isExact && got != expected {
				t.Fatalf("%+v: got %v", access, got)
			}
		}
	})
}

// newNumberedRule returns rule i of a policy of the given shape, and an access that only this rule allows.
func newNumberedRule(shape string, i int) (rule, mqttkube.Access) {
	r := rule{ClientID: ".*", Events: true, Write: true}
	client, channel := fmt.Sprintf("device-%d", i), fmt.Sprintf("site%d.device-%d.line%d", i, i, i)
	switch shape {
	case "clients":
		r.ClientID, r.Channel = client, `[a-z0-9]+\.{client}\..*`
	case "channels":
		r.Channel = fmt.Sprintf(`site%d\..*`, i)
	case "suffixes":
		r.Channel = fmt.Sprintf(`.*\.line%d`, i)
	}
	return r, newWriteAccess(client, topic.Events, channel)
}

func loadLargePolicy(t testing.TB, shape string) (*auth.Guard, []mqttkube.Access) {
	rules, accesses := make([]rule, 1000), make([]mqttkube.Access, 1000)
	for i := range rules {
		rules[i], accesses[i] = newNumberedRule(shape, i)
	}
	return loadGuard(t, auth.Files{Policy: createFile(t, string(must(json.Marshal(rules))))}), accesses
}

var policyShapes = []string{"clients", "channels", "suffixes"}

func TestLargePoliciesAuthorizeWithoutAllocating(t *testing.T) {
	for _, shape := range policyShapes {
		guard, accesses := loadLargePolicy(t, shape)
		_, unknownClient := newNumberedRule(shape, 1000)
		allocations := testing.AllocsPerRun(1, func() {
			for _, access := range accesses {
				if !guard.Authorize(access) {
					t.Fatalf("%s: %+v is denied", shape, access)
				}
			}
		})
		// Package regexp keeps its buffers in a sync.Pool, from which the race detector drops items.
		if allocations != 0 && !isRaceBuild() {
			t.Errorf("%s: %v allocations, expected 0", shape, allocations)
		}
		if guard.Authorize(unknownClient) {
			t.Errorf("%s: %+v is allowed", shape, unknownClient)
		}
	}
}

func isRaceBuild() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Decisions are not cached, so the number of distinct channels does not affect the result.
func BenchmarkAuthorize(b *testing.B) {
	for _, shape := range policyShapes {
		b.Run(shape, func(b *testing.B) {
			guard, accesses := loadLargePolicy(b, shape)
			for i := 0; b.Loop(); i++ {
				guard.Authorize(accesses[i%len(accesses)])
			}
		})
	}
}
