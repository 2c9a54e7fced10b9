package bridge_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/mqttkube/bridge"

func runGo(t *testing.T, directory string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Env = directory, append(os.Environ(), "GOWORK=off", "GOPROXY=off")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

// listLinkedModules returns the modules, other than this one, that a package needs.
func listLinkedModules(t *testing.T, directory, pkg string) []string {
	modules := strings.Fields(runGo(t, directory, "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", pkg))
	slices.Sort(modules)
	return slices.DeleteFunc(slices.Compact(modules), func(path string) bool { return path == module })
}

func TestCoreLinksOnlyTheStandardLibrary(t *testing.T) {
	for pkg, expected := range map[string][]string{
		"./mqttkube": nil, "./mqttkube/topic": nil, "./mqttkube/reason": nil, "./mqttkube/props": nil,
		"./mqttkube/server": {"github.com/coder/websocket"},
	} {
		if got := listLinkedModules(t, ".", pkg); !slices.Equal(got, expected) {
			t.Errorf("%s links %v, expected %v", pkg, got, expected)
		}
	}
}

func TestAnotherModuleUsesTheGrammarAndLinksNothingElse(t *testing.T) {
	root, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	example, err := os.ReadFile("example_test.go")
	if err != nil {
		t.Fatal(err)
	}
	directory := t.TempDir()
	for name, text := range map[string]string{
		"go.mod":  fmt.Sprintf("module outside\ngo 1.27.0\nrequire %[1]s v0.0.0\nreplace %[1]s => %q\n", module, root),
		"main.go": strings.NewReplacer("package bridge_test", "package main", "func Example()", "func main()").Replace(string(example)),
	} {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got := runGo(t, directory, "run", "."); !strings.HasPrefix(got, "true site1.temp\nqueues jobs g\n") {
		t.Errorf("it printed:\n%s", got)
	}
	if got := listLinkedModules(t, directory, "."); len(got) > 0 {
		t.Errorf("it links %v", got)
	}
}

func TestDocsLinkToFilesThatExist(t *testing.T) {
	pages, _ := filepath.Glob("docs/*.md")
	readme, _ := os.ReadFile("README.md")
	for _, page := range append(pages, "README.md", "CHANGELOG.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		if slices.Contains(pages, page) && !strings.Contains(string(readme), "("+filepath.ToSlash(page)+")") {
			t.Errorf("the README does not list %s", page)
		}
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)[#)]`).FindAllSubmatch(text, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), string(link[1]))); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
