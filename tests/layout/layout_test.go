// Package layout keeps the packages in their layers.
package layout

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/interpose/interpose/"

// layers lists the public packages. Each may depend only on those after it,
// directly or through internal ones.
var layers = []string{"cmd/interpose", "rollout", "harnesses", "interception", "toolhook", "storage", "trace"}

func list(t *testing.T, field string) map[string][]string {
	t.Helper()
	cmd := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .`+field+` " "}}`, "./...")
	cmd.Dir = "../.."
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	packages := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		names := strings.Fields(line)
		packages[strings.TrimPrefix(names[0], module)] = names[1:]
	}
	return packages
}

func TestImportsPointDown(t *testing.T) {
	deps := list(t, "Deps")
	for i, name := range layers {
		if len(deps[name]) == 0 {
			t.Errorf("%s is not a package", name)
		}
		for _, dep := range deps[name] {
			ours, ok := strings.CutPrefix(dep, module)
			switch {
			case !ok:
			case name == "trace":
				t.Errorf("trace depends on %s; it must import nothing of ours", ours)
			case slices.Contains(layers[:i], ours):
				t.Errorf("%s depends on %s, which is above it", name, ours)
			case strings.HasPrefix(ours, "tests/") || ours == "internal/testbin" || strings.HasSuffix(ours, "test"):
				t.Errorf("%s depends on %s, which is for tests", name, ours)
			}
		}
	}
}

func TestOnlyStorageKnowsSQLAndTraceDoesNoIO(t *testing.T) {
	for name, imports := range list(t, "Imports") {
		for _, imported := range imports {
			if name != "storage" && (imported == "database/sql" || strings.Contains(imported, "sqlite")) {
				t.Errorf("%s imports %s", name, imported)
			}
			if name == "internal/conversation" && slices.Contains([]string{"net/http", "sync", module + "storage"}, imported) {
				t.Errorf("conversation imports %s; it has no HTTP, locks or store", imported)
			}
			if name == "trace" && (imported == "os" || strings.HasPrefix(imported, "net")) {
				t.Errorf("trace imports %s", imported)
			}
		}
	}
}
