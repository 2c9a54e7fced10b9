package auth

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"
)

// parseFlags is the syntax of package regexp, except that a dot also matches a newline.
const parseFlags = syntax.Perl | syntax.DotNL

// clientGroup names the empty capture group that represents {client} in a syntax tree.
const clientGroup = "mqttkube_client"

// placeholderPattern matches a word in braces. It also matches escape sequences, so
// that the braces in \{ and \p{Greek} are not mistaken for a placeholder.
var placeholderPattern = regexp.MustCompile(`(?s)\\[pPx]\{[^}]*\}|\\.|\{ *[A-Za-z][\w -]*\}`)

// parseExpression validates the ClientID or Channel field of a rule. It returns
// source split at each {client}, and its syntax tree.
func parseExpression(source string) (parts []string, tree *syntax.Regexp, err error) {
	if source == "" {
		return nil, nil, errors.New(`it is missing or empty; ".*" matches everything`)
	}
	if _, err := syntax.Parse(source, parseFlags); err != nil {
		return nil, nil, fmt.Errorf(`%w; the value is a regular expression, in which ".*" matches anything`, err)
	}
	partStart := 0
	for _, span := range placeholderPattern.FindAllStringIndex(source, -1) {
		match := source[span[0]:span[1]]
		if match[0] == '\\' {
			continue
		}
		if !strings.EqualFold(strings.Trim(match, "{ }"), "client") {
			return nil, nil, fmt.Errorf(`placeholder %s is unknown; write {client} for the client id, or \{ for a brace`, match)
		}
		parts = append(parts, source[partStart:span[0]])
		partStart = span[1]
	}
	parts = append(parts, source[partStart:])
	tree, err = syntax.Parse(strings.Join(parts, "(?P<"+clientGroup+">)"), parseFlags)
	isOtherGroup := func(name string) bool { return name != clientGroup }
	if err != nil || len(slices.DeleteFunc(tree.CapNames(), isOtherGroup)) != len(parts)-1 {
		return nil, nil, errors.New(`{client} cannot stand inside [...] or \Q...\E`)
	}
	return parts, tree, nil
}

// flattenNodes returns the sequence of nodes that tree concatenates.
func flattenNodes(tree *syntax.Regexp) (nodes []*syntax.Regexp) {
	if tree.Name == clientGroup || !slices.Contains([]syntax.Op{syntax.OpConcat, syntax.OpCapture, syntax.OpEmptyMatch}, tree.Op) {
		return []*syntax.Regexp{tree}
	}
	for _, child := range tree.Sub {
		nodes = append(nodes, flattenNodes(child)...)
	}
	return nodes
}

// cutLiteralPrefix returns the literal text with which nodes start, split at each
// {client}, and the remaining nodes. It drops a leading ^ and a trailing $.
func cutLiteralPrefix(nodes []*syntax.Regexp) (prefixParts []string, rest []*syntax.Regexp) {
	prefixParts = []string{""}
	for i, node := range nodes {
		switch literal := literalText(node); {
		case node.Name == clientGroup:
			prefixParts = append(prefixParts, "")
		case literal != "":
			prefixParts[len(prefixParts)-1] += literal
		case node.Op == syntax.OpBeginText && i == 0, node.Op == syntax.OpEndText && i == len(nodes)-1:
		default:
			return prefixParts, nodes[i:]
		}
	}
	return prefixParts, nil
}

// literalText returns the only string that node matches, or "" if node is not such
// a literal. U+FFFD does not qualify, because it also matches invalid UTF-8.
func literalText(node *syntax.Regexp) string {
	if node.Op != syntax.OpLiteral || node.Flags&syntax.FoldCase != 0 || strings.ContainsRune(string(node.Rune), utf8.RuneError) {
		return ""
	}
	return string(node.Rune)
}
