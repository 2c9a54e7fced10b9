package main

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
)

// newMapper returns a kong mapper that passes the trimmed value of a setting, or its default if the value is empty, to decode.
func newMapper(decode func(text string, tag *kong.Tag, target reflect.Value) error) kong.MapperFunc {
	return func(ctx *kong.DecodeContext, target reflect.Value) error {
		text, err := popTrimmedValue(ctx)
		if err != nil {
			return err
		}
		return prefixVariableName(ctx, decode(cmp.Or(text, ctx.Value.Default), ctx.Value.Tag, target))
	}
}

// popTrimmedValue removes whitespace and one pair of quotes, which Docker's --env-file and Kubernetes' args do not remove.
func popTrimmedValue(ctx *kong.DecodeContext) (string, error) {
	token, err := ctx.Scan.PopValue("a") // kong's error then reads "expected a value"
	text := strings.TrimSpace(token.String())
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '"' || text[0] == '\'') {
		text = strings.TrimSpace(text[1:last])
	}
	return text, err
}

// prefixVariableName adds the environment variable of the setting to err. Kong adds the flag.
func prefixVariableName(ctx *kong.DecodeContext, err error) error {
	if err == nil || len(ctx.Value.Tag.Envs) == 0 {
		return err
	}
	return fmt.Errorf("%s %w", ctx.Value.Tag.Envs[0], err)
}

// decodeInteger enforces the struct tags min and max, which default to 1 and no limit.
func decodeInteger(text string, tag *kong.Tag, target reflect.Value) error {
	minimum, maximum := int64(1), int64(math.MaxInt64)
	if tag.Has("min") {
		minimum, _ = tag.GetInt("min")
	}
	validRange := fmt.Sprintf("of at least %d", minimum)
	if tag.Has("max") {
		maximum, _ = tag.GetInt("max")
		validRange = fmt.Sprintf("from %d to %d", minimum, maximum)
	}
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil || value < minimum || value > maximum || target.OverflowInt(value) {
		return fmt.Errorf("must be an integer %s, not %q", validRange, text)
	}
	target.SetInt(value)
	return nil
}

// decodeChoice accepts, case-insensitively, one of the values that the placeholder tag lists as a|b|c.
func decodeChoice(text string, tag *kong.Tag, target reflect.Value) error {
	choices := strings.Split(tag.PlaceHolder, "|")
	if !slices.Contains(choices, strings.ToLower(text)) {
		return fmt.Errorf("must be one of %s, not %q", strings.Join(choices, ", "), text)
	}
	target.SetString(strings.ToLower(text))
	return nil
}

func decodeText(text string, _ *kong.Tag, target reflect.Value) error {
	target.SetString(text)
	return nil
}

// decodeFilePath expands a leading ~/, which a shell does not expand in --flag=~/file or in an environment file.
func decodeFilePath(text string, _ *kong.Tag, target reflect.Value) error {
	if strings.HasPrefix(text, "~/") {
		text = kong.ExpandPath(text)
	}
	target.SetString(text)
	return nil
}

// decodeHost accepts a host name, or an IP address with or without brackets.
func decodeHost(text string, _ *kong.Tag, target reflect.Value) error {
	if _, _, err := net.SplitHostPort(text); err == nil {
		return fmt.Errorf("must be an address such as 127.0.0.1 or 0.0.0.0, without a scheme or port, not %q", text)
	}
	target.SetString(strings.Trim(text, "[]"))
	return nil
}

var booleanLiterals = map[string]bool{
	"true": true, "yes": true, "on": true, "1": true, "false": false, "no": false, "off": false, "0": false,
}

func decodeBoolean(text string, _ *kong.Tag, target reflect.Value) error {
	value, isLiteral := booleanLiterals[strings.ToLower(text)]
	if !isLiteral && text != "" {
		return fmt.Errorf("must be true or false, not %q", text)
	}
	target.SetBool(value)
	return nil
}

// booleanMapper decodes a flag that is true without a value, and may be followed by one of booleanLiterals.
type booleanMapper struct{}

func (booleanMapper) IsBool() bool { return true }

func (booleanMapper) Decode(ctx *kong.DecodeContext, target reflect.Value) error {
	next := ctx.Scan.Peek()
	if _, isLiteral := booleanLiterals[strings.ToLower(next.String())]; isLiteral || next.Type == kong.FlagValueToken {
		return newMapper(decodeBoolean)(ctx, target)
	}
	target.SetBool(true)
	return nil
}

// port is a TCP port in decimal. "0" selects a free port, and "" disables the listener.
type port string

// Decode implements kong.MapperValue.
func (p *port) Decode(ctx *kong.DecodeContext) error {
	*p = ""
	text, err := popTrimmedValue(ctx)
	if err != nil || text == "" {
		return err
	}
	number, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return prefixVariableName(ctx, fmt.Errorf("must be a port up to 65535, 0 for a free port, or empty for no listener, not %q", text))
	}
	*p = port(strconv.FormatUint(number, 10))
	return nil
}
