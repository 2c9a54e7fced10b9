package testbus

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mqttkube/bridge/mqttkube/shim/shimtest"
)

// ReadDocumentedFeatures returns the features that the table in docs/hosts.md lists for host,
// so that the shim kit fails if the host does not implement them.
func ReadDocumentedFeatures(t testing.TB, host string) shimtest.Features {
	t.Helper()
	page, err := os.ReadFile(filepath.Join(findModuleRoot(t), "docs", "hosts.md"))
	if err != nil {
		t.Fatal(err)
	}
	features, err := ParseFeatures(string(page), host)
	if err != nil {
		t.Fatal(err)
	}
	return features
}

func findModuleRoot(t testing.TB) string {
	dir, err := os.Getwd()
	for err == nil && dir != filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
		dir = filepath.Dir(dir)
	}
	t.Fatalf("found no go.mod in the working directory or its parents (error: %v)", err)
	return ""
}

// ParseFeatures reads the column of host from a Markdown table whose first heading is
// "Feature". Each field of shimtest.Features must have a row with the value yes or no.
func ParseFeatures(page, host string) (features shimtest.Features, err error) {
	rows := map[string][]string{}
	for line := range strings.Lines(page) {
		cells := strings.Split(strings.Trim(line, "| \r\n"), "|")
		for i, cell := range cells {
			cells[i] = strings.Trim(cell, " `")
		}
		rows[cells[0]] = cells
	}
	column := slices.Index(rows["Feature"], host)
	for field, value := range reflect.ValueOf(&features).Elem().Fields() {
		row := rows[field.Name]
		if column < 0 || column >= len(row) || row[column] != "yes" && row[column] != "no" {
			return features, fmt.Errorf("the feature table has neither yes nor no in row %s, column %s", field.Name, host)
		}
		value.SetBool(row[column] == "yes")
	}
	return features, nil
}
