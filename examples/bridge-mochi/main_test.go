package main

import (
	"bytes"
	"os"
	"testing"
)

func Example() {
	main()
	// Output:
	// received "invoice 17" from queues/invoices
}

func TestShimIsSmallAndHasNoReflection(t *testing.T) {
	source, err := os.ReadFile("shim.go")
	if err != nil {
		t.Fatal(err)
	}
	if lineCount := bytes.Count(source, []byte("\n")); lineCount > 200 {
		t.Errorf("shim.go has %d lines, expected at most 200", lineCount)
	}
	for _, path := range []string{`"reflect"`, `"unsafe"`, `/internal/`} {
		if bytes.Contains(source, []byte(path)) {
			t.Errorf("shim.go imports %s", path)
		}
	}
}
