package auth

import (
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"
)

// ruleJSON is a rule in KubeMQ's policy format.
type ruleJSON struct {
	Events, EventsStore, Queues, Commands, Queries bool
	Read, Write                                    bool
	ClientID, Channel                              string
}

const ruleFieldNames = "Events, EventsStore, Queues, Commands, Queries, Read, Write, ClientID and Channel"

// jsonOptions accepts field names that differ only in letter case, and unpaired surrogates in strings.
var jsonOptions = json.JoinOptions(json.RejectUnknownMembers(true), json.MatchCaseInsensitiveNames(true),
	jsonv1.MatchCaseSensitiveDelimiter(true), jsontext.AllowInvalidUTF8(true))

func parsePolicy(content []byte) (*policy, error) {
	source := decodeText(content)
	if decoded, ok := decodeBase64(source); ok {
		source = decodeText(decoded)
	}
	if !utf8.ValidString(source) || strings.Contains(source, "\x00") {
		return nil, errors.New("the content is neither UTF-8 text nor base64-encoded UTF-8 text")
	}
	// parseRule reports duplicate fields, so that the error has the rule's number.
	var values []jsontext.Value
	err := json.Unmarshal([]byte(source), &values, jsonOptions, jsontext.AllowDuplicateNames(true))
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok && strings.TrimSpace(source) != "" {
		hint := "JSON allows no comments, trailing commas or text around the list"
		if strings.Contains(syntaxErr.Err.Error(), "escape") {
			hint = `a backslash is doubled in JSON, as in "a\\.b"`
		}
		return nil, fmt.Errorf("line %d: invalid JSON: %w; %s", 1+strings.Count(source[:syntaxErr.ByteOffset], "\n"), syntaxErr.Err, hint)
	}
	if err != nil || values == nil {
		return nil, errors.New(`expected a JSON list of rules, such as [{"ClientID": ".*", "Channel": ".*", "Events": true, "Read": true}]`)
	}
	p := &policy{}
	for i, value := range values {
		r, err := parseRule(value)
		if err != nil {
			return nil, fmt.Errorf("rule %d: %w", i+1, err)
		}
		p.addRule(r)
	}
	return p, nil
}

func parseRule(value jsontext.Value) (*rule, error) {
	if value.Kind() != '{' {
		return nil, errors.New("a rule must be an object with the fields " + ruleFieldNames)
	}
	var fields ruleJSON
	if err := json.Unmarshal(value, &fields, jsonOptions); err != nil {
		return nil, describeFieldError(err)
	}
	client, err := compileExpression(fields.ClientID)
	if err != nil {
		return nil, fmt.Errorf("field ClientID: %w", err)
	}
	if client.hasClient() {
		return nil, errors.New("field ClientID: {client} belongs in Channel")
	}
	channel, err := compileExpression(fields.Channel)
	if err != nil {
		return nil, fmt.Errorf("field Channel: %w", err)
	}
	return &rule{
		patterns: [...]bool{fields.Events, fields.EventsStore, fields.Queues, fields.Commands, fields.Queries},
		read:     fields.Read, write: fields.Write, client: client, channel: channel,
	}, nil
}

// describeFieldError rewrites an error from decoding a ruleJSON without its Go type names.
func describeFieldError(err error) error {
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok && errors.Is(err, jsontext.ErrDuplicateName) {
		return fmt.Errorf("field %s is given twice", syntaxErr.JSONPointer.LastToken())
	}
	fieldErr, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, json.ErrUnknownName):
		return fmt.Errorf("unknown field %q; the fields are %s", fieldErr.JSONPointer.LastToken(), ruleFieldNames)
	case fieldErr.GoType == reflect.TypeFor[bool]():
		return fmt.Errorf("field %s must be true or false, without quotes", fieldErr.JSONPointer.LastToken())
	}
	return fmt.Errorf("field %s must be a regular expression in quotes", fieldErr.JSONPointer.LastToken())
}
