package main

import (
	"bytes"
	"go/parser"
	"go/token"
	"os"
	"testing"
)

func TestShimIsSmallAndUsesNoReflection(t *testing.T) {
	const maxLineCount, maxLineLength = 200, 160
	source, err := os.ReadFile("shim.go")
	if err != nil {
		t.Fatal(err)
	}
	if lineCount := bytes.Count(source, []byte("\n")); lineCount > maxLineCount {
		t.Errorf("shim.go has %d lines, expected at most %d", lineCount, maxLineCount)
	}
	for index, line := range bytes.Split(source, []byte("\n")) {
		if len(line) > maxLineLength {
			t.Errorf("shim.go:%d has %d bytes, expected at most %d", index+1, len(line), maxLineLength)
		}
	}
	file, err := parser.ParseFile(token.NewFileSet(), "shim.go", source, parser.ImportsOnly)
	if err != nil {
		t.Fatal(err)
	}
	for _, spec := range file.Imports {
		if path := spec.Path.Value; path == `"reflect"` || path == `"unsafe"` {
			t.Errorf("shim.go imports %s", path)
		}
	}
}
