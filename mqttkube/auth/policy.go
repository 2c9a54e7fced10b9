package auth

import (
	"slices"
	"strings"

	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// maxNameBytes is MQTT's limit on a client id or topic. It bounds the time of a match.
const maxNameBytes = 65535

type rule struct {
	patterns        [topic.Queries + 1]bool
	read, write     bool
	client, channel *expression
}

// policy indexes its rules by the literal prefixes of their ClientID and Channel
// fields, so that a lookup evaluates only the rules that can match.
type policy struct {
	byClient prefixIndex[clientRules]
	cache    regexpCache
}

// clientRules holds the rules whose ClientID fields have the same literal prefix.
type clientRules struct {
	all       []*rule
	byChannel prefixIndex[[]*rule]
}

func (p *policy) addRule(r *rule) {
	group := p.byClient.getOrAdd(r.client.prefixParts[0])
	group.all = append(group.all, r)
	rules := group.byChannel.getOrAdd(r.channel.prefixParts[0])
	*rules = append(*rules, r)
}

func (p *policy) allows(access shim.Access) bool {
	if access.Pattern > topic.Queries || max(len(access.ClientID), len(access.Channel)) > maxNameBytes {
		return false
	}
	isWildcard := !access.Write && (strings.Contains(access.Channel, "*") || strings.HasSuffix(access.Channel, ">")) &&
		topic.CheckChannelFilter(access.Pattern, access.Channel) == nil
	ruleAllows := func(r *rule) bool {
		isGranted := r.patterns[access.Pattern] && (access.Write && r.write || !access.Write && r.read)
		if !isGranted || !r.client.matches(access.ClientID, "", nil) {
			return false
		}
		if isWildcard {
			return r.channel.overlapsFilter(access.Channel, access.ClientID)
		}
		return r.channel.matches(access.Channel, access.ClientID, &p.cache)
	}
	return p.byClient.containsFunc(access.ClientID, func(group *clientRules) bool {
		if isWildcard {
			return slices.ContainsFunc(group.all, ruleAllows)
		}
		return group.byChannel.containsFunc(access.Channel, func(rules *[]*rule) bool { return slices.ContainsFunc(*rules, ruleAllows) })
	})
}

// prefixIndex is a map that finds the keys that are prefixes of a name.
type prefixIndex[T any] struct {
	entries map[string]*T
	// keyLengths holds the distinct lengths of the keys, in ascending order.
	keyLengths []int
}

func (x *prefixIndex[T]) getOrAdd(key string) *T {
	if x.entries == nil {
		x.entries = map[string]*T{}
	}
	if x.entries[key] == nil {
		x.entries[key] = new(T)
	}
	if i, found := slices.BinarySearch(x.keyLengths, len(key)); !found {
		x.keyLengths = slices.Insert(x.keyLengths, i, len(key))
	}
	return x.entries[key]
}

// containsFunc reports whether predicate is true for an entry whose key is a prefix
// of name. It tries longer keys first, because they are more likely to match.
func (x *prefixIndex[T]) containsFunc(name string, predicate func(*T) bool) bool {
	for _, length := range slices.Backward(x.keyLengths) {
		if length <= len(name) {
			if entry := x.entries[name[:length]]; entry != nil && predicate(entry) {
				return true
			}
		}
	}
	return false
}
