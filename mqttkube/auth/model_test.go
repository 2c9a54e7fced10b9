package auth_test

import (
	"encoding/json"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/auth"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type rule struct {
	Events, EventsStore, Queues, Commands, Queries, Read, Write bool
	ClientID, Channel                                           string
}

var placeholderVariants = regexp.MustCompile(`(?i)\{ *client`)

// modelAllows is the reference implementation: it compiles every rule for every access.
// isExact is false for a wildcard filter, and for braces that strings.ReplaceAll would misread.
func modelAllows(rules []rule, a mqttkube.Access) (allowed, isExact bool) {
	matchesWhole := func(expression, name string) bool {
		re := regexp.MustCompile("(?s)" + expression)
		re.Longest()
		span := re.FindStringIndex(name)
		return span != nil && span[1]-span[0] == len(name)
	}
	for _, r := range rules {
		if strings.Contains(r.Channel, `\{`) || placeholderVariants.MatchString(strings.ReplaceAll(r.Channel, "{client}", "")) {
			return false, false
		}
		channel := strings.ReplaceAll(r.Channel, "{client}", "(?-i:"+regexp.QuoteMeta(a.ClientID)+")")
		pattern := [topic.None + 1]bool{r.Events, r.EventsStore, r.Queues, r.Commands, r.Queries}[a.Pattern]
		allowed = allowed || pattern && (a.Write && r.Write || !a.Write && r.Read) &&
			matchesWhole(r.ClientID, a.ClientID) && matchesWhole(channel, a.Channel)
	}
	return allowed, !strings.ContainsAny(a.Channel, "*>")
}

func generateExpressions(depth int, extraAtoms ...string) *rapid.Generator[string] {
	atom := rapid.SampledFrom(append(extraAtoms,
		".*", "a", `\.`, "b", "é", ".", ".+", ".*?", "[^.]+", "[ab.]", "(?i:A)", "^", "$", `\b`, `\p{Latin}`, "()"))
	if depth == 0 {
		return atom
	}
	inner := generateExpressions(depth-1, extraAtoms...)
	return rapid.Custom(func(t *rapid.T) string {
		shape := rapid.SampledFrom([]string{"X", "XY", `X\.Y`, "aXY", "(X|Y)", "(X)*Y", "(?:X)?Y", "(X){1,2}Y"}).Draw(t, "shape")
		return strings.NewReplacer("X", inner.Draw(t, "x"), "Y", inner.Draw(t, "y")).Replace(shape)
	})
}

// enumerateNames returns every name that consists of up to three of segments.
func enumerateNames(segments ...string) (all []string) {
	for _, a := range segments {
		all = append(all, a)
		for _, b := range segments {
			all = append(all, a+"."+b)
			for _, c := range segments {
				all = append(all, a+"."+b+"."+c)
			}
		}
	}
	return all
}

func TestPolicyAgreesWithRegexp(t *testing.T) {
	path := filepath.Join(t.TempDir(), "policy")
	channels, filters := enumerateNames("a", "ab", "é"), append(enumerateNames("a", "ab", "*"), ">", "a.>", "*.>", "é.*.>")
	clients, channelExpressions := generateExpressions(1), generateExpressions(2, "{client}")
	rules := rapid.Custom(func(t *rapid.T) rule {
		return rule{Events: true, Read: true, ClientID: clients.Draw(t, "client") + ".*", Channel: channelExpressions.Draw(t, "channel")}
	})
	rapidtest.Check(t, func(t *rapid.T) {
		for range 4 {
			policy := rapid.SliceOfN(rules, 1, 3).Draw(t, "rules")
			guard := must(auth.Load(auth.Files{Policy: writeFile(t, path, string(must(json.Marshal(policy))))}))
			client := rapid.SampledFrom([]string{"a", "ab", "a.a", "é", "a*", "A"}).Draw(t, "id")
			for _, channel := range channels {
				expected, _ := modelAllows(policy, newReadAccess(client, topic.Events, channel))
				if guard.Authorize(newReadAccess(client, topic.Events, channel)) != expected {
					t.Fatalf("%q on %q: expected %v", client, channel, expected)
				}
				for _, filter := range filters {
					if expected && topic.MatchChannel(filter, channel) && !guard.Authorize(newReadAccess(client, topic.Events, filter)) {
						t.Fatalf("%q may read %q, but not %q", client, channel, filter)
					}
				}
			}
		}
	})
}

// A matcher with exponential or cubic complexity would not finish this test.
func TestMatchingDoesNotBacktrack(t *testing.T) {
	for _, template := range []string{`(.?.?)*.{40}[yz]`, `(.?.?)*{client}(.?.?)*[yz]`, `.*{client}.*{client}.*[yz]`} {
		guard := loadChannelRule(t, template)
		for _, clientID := range []string{"a", strings.Repeat("a", 500), strings.Repeat("a", 65535)} {
			for _, channel := range []string{strings.Repeat("a", 1024), strings.Repeat("a.", 100) + "a"} {
				if guard.Authorize(newReadAccess(clientID, topic.Events, channel)) {
					t.Errorf("%s allows %.10q for %.10q", template, channel, clientID)
				}
			}
			if filter := strings.Repeat("*.", 100) + "a"; !guard.Authorize(newReadAccess(clientID, topic.Events, filter)) {
				t.Errorf("%s has no literal prefix, but denies %.10q", template, filter)
			}
		}
	}
}
