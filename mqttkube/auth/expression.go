package auth

import (
	"regexp"
	"regexp/syntax"
	"strings"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxChannelBytes is the length of the longest valid channel, so no channel contains a longer client id.
	maxChannelBytes = 1024
	// maxCachedSourceBytes bounds a regexpCache, to about 4,000 typical expressions.
	maxCachedSourceBytes = 128 << 10
	// matchNothing is an empty character class.
	matchNothing = `[^\x00-\x{10FFFF}]`
)

// expression is a regular expression that must match a whole name, and in which {client} matches the client id as literal text.
type expression struct {
	// sourceParts is the source, and prefixParts its literal prefix, split at each {client}.
	sourceParts, prefixParts []string
	// infix is literal text that every match contains after the prefix. The two reject most names without a regexp.
	infix string
	// isLiteral means that only the prefix matches, and anySuffix that every name that starts with it does.
	isLiteral, anySuffix bool
	// withoutClient is the expression with a {client} that matches nothing.
	withoutClient *regexp.Regexp
}

func compileExpression(source string) (*expression, error) {
	parts, tree, err := parseExpression(source)
	if err != nil {
		return nil, err
	}
	prefixParts, rest := cutLiteralPrefix(flattenNodes(tree))
	e := &expression{
		sourceParts: parts, prefixParts: prefixParts, isLiteral: len(rest) == 0,
		anySuffix: len(rest) == 1 && rest[0].Op == syntax.OpStar && rest[0].Sub[0].Op == syntax.OpAnyChar,
	}
	for _, node := range rest {
		if literal := literalText(node); len(literal) > len(e.infix) {
			e.infix = literal
		}
	}
	e.withoutClient, err = compileAnchored(strings.Join(parts, matchNothing))
	return e, err
}

func compileAnchored(source string) (*regexp.Regexp, error) {
	if compiled, err := regexp.Compile(`(?s)\A(?:` + source + `)\z`); err == nil {
		return compiled, nil
	}
	// source may end inside a \Q quotation, which also quotes the closing parenthesis.
	return regexp.Compile(`(?s)\A(?:` + source + `\E)\z`)
}

func (e *expression) hasClient() bool { return len(e.sourceParts) > 1 }

// matches reports whether e matches name for clientID.
func (e *expression) matches(name, clientID string, cache *regexpCache) bool {
	rest, hasPrefix := strings.CutPrefix(name, e.prefixParts[0])
	for i := 1; hasPrefix && i < len(e.prefixParts); i++ {
		hasPrefix = strings.HasPrefix(rest, clientID)
		if hasPrefix {
			rest, hasPrefix = strings.CutPrefix(rest[len(clientID):], e.prefixParts[i])
		}
	}
	switch {
	case !hasPrefix || e.infix != "" && !strings.Contains(rest, e.infix):
		return false
	case e.hasClient() && (len(clientID) > maxChannelBytes || !strings.Contains(name, clientID) || !utf8.ValidString(clientID)):
		return e.withoutClient.MatchString(name)
	case e.isLiteral, e.anySuffix:
		return e.anySuffix || rest == ""
	case !e.hasClient():
		return e.withoutClient.MatchString(name)
	}
	compiled, err := cache.compileForClient(e, clientID)
	return err == nil && compiled.MatchString(name)
}

// overlapsFilter reports whether the wildcard filter matches some channel that
// starts with the expression's literal prefix (or equals it, if isLiteral is set).
// It can return true although the expression matches no such channel.
func (e *expression) overlapsFilter(filter, clientID string) bool {
	prefix := strings.Join(e.prefixParts, clientID)
	if e.isLiteral {
		return topic.MatchChannel(filter, prefix)
	}
	for {
		filterSegment, filterRest, filterContinues := strings.Cut(filter, ".")
		prefixSegment, prefixRest, prefixContinues := strings.Cut(prefix, ".")
		switch {
		case filterSegment == ">":
			return true
		case !prefixContinues:
			return filterSegment == "*" || strings.HasPrefix(filterSegment, prefixSegment)
		case !filterContinues, filterSegment != "*" && filterSegment != prefixSegment:
			return false
		}
		filter, prefix = filterRest, prefixRest
	}
}

// regexpCache holds the expressions that were compiled for a client id. It is cleared when it is full.
type regexpCache struct {
	entries     sync.Map // maps a regexpCacheKey to its *regexp.Regexp
	sourceBytes atomic.Int64
}

// regexpCacheKey says what replaces {client} in expression: the text clientID, or any runeCount characters.
type regexpCacheKey struct {
	expression *expression
	clientID   string
	runeCount  int
}

// compileForClient returns e's regexp for the names that start with its literal prefix for
// clientID. It fails only if the result exceeds the size limit of package regexp.
func (c *regexpCache) compileForClient(e *expression, clientID string) (*regexp.Regexp, error) {
	key := regexpCacheKey{expression: e, clientID: clientID}
	if len(e.prefixParts) == len(e.sourceParts) { // the prefix has every {client}, so all ids of one length can share a regexp
		key = regexpCacheKey{expression: e, runeCount: utf8.RuneCountInString(clientID)}
	}
	if cached, ok := c.entries.Load(key); ok {
		return cached.(*regexp.Regexp), nil
	}
	source := strings.Join(e.sourceParts, "(?s-i:"+regexp.QuoteMeta(key.clientID)+strings.Repeat(".", key.runeCount)+")")
	compiled, err := compileAnchored(source)
	if err != nil {
		return nil, err
	}
	if c.sourceBytes.Add(int64(len(source))) > maxCachedSourceBytes {
		c.sourceBytes.Store(int64(len(source)))
		c.entries.Clear()
	}
	c.entries.Store(key, compiled)
	return compiled, nil
}
