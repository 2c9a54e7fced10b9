package bridge_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// readPackageLevels returns the levels in the package table of docs/architecture.md.
func readPackageLevels(t *testing.T) map[string]int {
	page, err := os.ReadFile("docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	levels := map[string]int{}
	for _, row := range regexp.MustCompile(`(?m)^\| (\d) \| (.*?) \|`).FindAllStringSubmatch(string(page), -1) {
		for name := range strings.SplitSeq(row[2], ", ") {
			levels[strings.Trim(name, "`")], _ = strconv.Atoi(row[1])
		}
	}
	return levels
}

// listImports returns, for each package of the module, the other packages of the module that it imports directly.
func listImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	for line := range strings.Lines(runGo(t, ".", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./internal/...", "./mqttkube/...")) {
		var paths []string
		for path := range strings.FieldsSeq(line) {
			if relative, ok := strings.CutPrefix(path, module+"/"); ok {
				paths = append(paths, relative)
			}
		}
		imports[paths[0]] = paths[1:]
	}
	return imports
}

func TestImportOrder(t *testing.T) {
	const utilityLevel, belowGatewayLevel, outerLevel = -1, 3, 10
	levels := readPackageLevels(t)
	for _, name := range []string{"batchqueue", "ratelog", "ring", "taskgroup", "trie", "varcodec", "wait", "netpoll"} {
		levels["internal/"+name] = utilityLevel
	}
	belowGateway := regexp.MustCompile(`^(mqttkube/(backend/|auth$|grpcapi$)|internal/(native|kubewire|packet|testutil/suite)$)`)
	imports := listImports(t)
	for pkg := range levels {
		if _, exists := imports[pkg]; !exists {
			t.Errorf("%s has a level, but does not exist", pkg)
		}
	}
	for pkg, importedPackages := range imports {
		level, hasLevel := levels[pkg]
		switch {
		case hasLevel:
		case strings.HasPrefix(pkg, "internal/core/"):
			t.Errorf("%s has no level in docs/architecture.md", pkg)
		case belowGateway.MatchString(pkg):
			level = belowGatewayLevel
		default:
			level = outerLevel
		}
		for _, imported := range importedPackages {
			importedLevel, importedHasLevel := levels[imported]
			allowed := importedHasLevel && (importedLevel < level || importedLevel == utilityLevel)
			if !hasLevel && !importedHasLevel {
				allowed = level == outerLevel || belowGateway.MatchString(imported)
			}
			if !allowed || !hasLevel && strings.HasPrefix(imported, "internal/core/") {
				t.Errorf("%s must not import %s", pkg, imported)
			}
		}
	}
}

// forEachSourceFile parses each Go file of the repository.
func forEachSourceFile(t *testing.T, visit func(files *token.FileSet, path string, file *ast.File)) {
	files := token.NewFileSet()
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err == nil {
			visit(files, path, file)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestMethodsOfATypeAreInAtMostFourFiles(t *testing.T) {
	platformSuffix := regexp.MustCompile(`(_linux|_other)?\.go$`)
	filesByType := map[string]map[string]bool{}
	forEachSourceFile(t, func(_ *token.FileSet, path string, file *ast.File) {
		for _, declaration := range file.Decls {
			method, ok := declaration.(*ast.FuncDecl)
			if !ok || method.Recv == nil || strings.HasSuffix(path, "_test.go") {
				continue
			}
			for node := range ast.Preorder(method.Recv.List[0].Type) {
				if receiver, ok := node.(*ast.Ident); ok {
					name := filepath.Dir(path) + "." + receiver.Name
					if filesByType[name] == nil {
						filesByType[name] = map[string]bool{}
					}
					filesByType[name][platformSuffix.ReplaceAllString(filepath.Base(path), "")] = true
					break
				}
			}
		}
	})
	for name, files := range filesByType {
		if len(files) > 4 {
			t.Errorf("%s has methods in %v", name, slices.Sorted(maps.Keys(files)))
		}
	}
}

func TestNoAssignmentInAnIfOrSwitchHeader(t *testing.T) {
	forEachSourceFile(t, func(files *token.FileSet, _ string, file *ast.File) {
		for node := range ast.Preorder(file) {
			var header ast.Stmt
			switch statement := node.(type) {
			case *ast.IfStmt:
				header = statement.Init
			case *ast.SwitchStmt:
				header = statement.Init
			}
			if assignment, ok := header.(*ast.AssignStmt); header != nil && (!ok || assignment.Tok != token.DEFINE) {
				t.Errorf("%v: the header has a side effect; only := is allowed there", files.Position(header.Pos()))
			}
		}
	})
}
