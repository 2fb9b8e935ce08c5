package cli

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestHarnessEnvPassesOnOnlyWhatIsSet(t *testing.T) {
	t.Setenv("HARNESS_TOKEN", "a=b")
	opts, err := (&harnessFlags{env: []string{"HARNESS_TOKEN", "EMPTY="}}).options()
	if err != nil || !slices.Equal(opts.Env, []string{"HARNESS_TOKEN=a=b", "EMPTY="}) {
		t.Errorf("got %q, %v", opts.Env, err)
	}
	if _, err := (&harnessFlags{env: []string{"HARNESS_UNSET"}}).options(); err == nil {
		t.Error("a variable that is not set was accepted")
	}
}

func TestMCPConfig(t *testing.T) {
	path := filepath.Join(t.TempDir(), "mcp.json")
	for text, fault := range map[string]string{
		"\ufeff{\r\n" + `"mcpServers": {"a": {"type": "stdio", "command": "serve"}}}`: "",
		``:                            "should look like",
		`{"a": {"command": "serve"}}`: "",
		`{"mcpServers": {}}`:          "names no server",
		`{"servers": {"a": {"command": "serve"}}}`: "",
		`{"a": {"command": "serve"}, "b": {"command": "x", "disabled": true}, "c": {"url": "x", "enabled": false}}`: "",
		`{"a": {"command": "serve", "excludeTools": ["drop"]}}`:                                                     "blocked_tools",
		`{"theme": "dark"}`: "names no server",
	} {
		os.WriteFile(path, []byte(text), 0o600)
		servers, err := readMCPConfig(path)
		if fault == "" && (servers["a"].Command != "serve" || len(servers) != 1) || fault != "" && (err == nil || !strings.Contains(err.Error(), fault)) {
			t.Errorf("%q: got %v, %v", text, servers, err)
		}
	}
}
