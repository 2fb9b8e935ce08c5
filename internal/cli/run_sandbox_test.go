//go:build linux

package cli

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/rollout"
)

// The other machine is this one, reached through env. tests/sandboxes has a real sshd.
func TestRemoteSandbox(t *testing.T) {
	home := t.TempDir()
	os.WriteFile(filepath.Join(home, "uname"), []byte("#!/bin/sh\necho Plan9 mips"), 0o755)
	for _, tc := range []struct{ command, want string }{
		{`echo Welcome; env >"$HOME/given"; env`, `"reward":1`},
		{"echo no route >&2; false", "no route"},
		{"</dev/null env", "kubectl exec -i"},
		{`env PATH="$HOME:$PATH"`, "'Plan9 mips'"},
		{"", "needs a way to the other machine"},
	} {
		cmd := exec.CommandContext(t.Context(), testbin.Path(t), "run", "--prompt=Go.", "--check=test -e hello.txt", "--json", "--model-script=script.toml",
			"--sandbox=remote", "--remote-sandbox=none", "--sandbox-command", tc.command)
		cmd.Dir = t.TempDir()
		cmd.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + home, "TMPDIR=" + cmd.Dir, "INTERPOSE_MODEL_KEY=SECRET"}
		os.WriteFile(filepath.Join(cmd.Dir, "script.toml"), []byte("[[conversation]]\nsteps = [{shell = ['touch hello.txt']}, {say = 'Done.'}]"), 0o600)
		if out, _ := cmd.CombinedOutput(); !strings.Contains(string(out), tc.want) {
			t.Errorf("%s: got %s, want %s", tc.command, out, tc.want)
		}
		if left, _ := filepath.Glob(cmd.Dir + "/interpose-*"); len(left) > 0 {
			t.Errorf("%s: left behind %v", tc.command, left)
		}
	}
	if given, _ := os.ReadFile(filepath.Join(home, "given")); len(given) == 0 || strings.Contains(string(given), "SECRET") {
		t.Errorf("the command had the variables %s", given)
	}
}

func TestLimitFlagsAreStoredAsTheyWereMeant(t *testing.T) {
	var given, restored rollout.Sandbox
	first, second := pflag.NewFlagSet("", pflag.ContinueOnError), pflag.NewFlagSet("", pflag.ContinueOnError)
	registerSandbox(first, &given)
	registerSandbox(second, &restored)
	if err := first.Parse([]string{"--disk-limit=1.5G", "--memory-limit=none", "--pids-limit=7"}); err != nil {
		t.Fatal(err)
	}
	first.Visit(func(flag *pflag.Flag) { second.Set(flag.Name, flag.Value.String()) })
	if restored.DiskLimit != 3<<29 || restored.MemoryLimit != -1 || restored.PidsLimit != 7 {
		t.Errorf("got %+v", restored)
	}
	if first.Set("disk-limit", "20") == nil || first.Set("pids-limit", "0") == nil {
		t.Error("a limit with no unit, or of 0, was taken")
	}
}
