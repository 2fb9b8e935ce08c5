package sandbox

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestHiddenPathsAreMaskedUnderEveryNameOfAMount(t *testing.T) {
	dir, _ := filepath.EvalSymlinks(t.TempDir())
	at := func(name string) string { return filepath.Join(dir, name) }
	os.MkdirAll(at("shown/home/tool"), 0o755)
	os.WriteFile(at("shown/tasks"), nil, 0o644)
	os.WriteFile(at("shown/plain"), nil, 0o644)
	os.Symlink("shown", at("alias"))

	var got []string
	for _, m := range mounts(plan{Spec: Spec{
		Mounts: []string{at("shown/home/tool"), at("shown"), at("alias"), at("shown/plain"), at("shown/tasks")},
		Hidden: []string{at("alias/tas*"), at("shown/home"), at("missing")},
	}}) {
		if target, ok := strings.CutPrefix(m.target, dir); ok {
			got = append(got, target+"="+strings.TrimPrefix(m.source, dir))
		}
	}
	want := []string{
		"/alias=/shown", "/alias/home=", "/alias/tasks=/dev/null",
		"/shown=/shown", "/shown/home=", "/shown/home/tool=/shown/home/tool", "/shown/tasks=/dev/null",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
