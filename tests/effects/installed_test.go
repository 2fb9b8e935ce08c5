//go:build linux && installed

package effects

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func init() { sandbox = []string{"--sandbox", "bwrap"} }

func commandsIn(t *testing.T, name string, count int) (commands []string) {
	text, _ := os.ReadFile(filepath.Join("testdata", name))
	for line := range strings.Lines(string(text)) {
		if !strings.HasPrefix(line, "#") {
			commands = append(commands, strings.TrimSpace(line))
		}
	}
	if len(commands) < count {
		t.Fatalf("%s has %d commands, not %d", name, len(commands), count)
	}
	return commands
}

// workspaces returns the flags for a copy of the project, and for a folder large enough to be an overlay.
func workspaces(t *testing.T, test func(l *lab, flags ...string)) {
	for name, padding := range map[string]int{"copy": 0, "overlay": 200} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, obey)
			for path, text := range project {
				os.MkdirAll(filepath.Join(l.dir, "project", filepath.Dir(path)), 0o755)
				os.WriteFile(filepath.Join(l.dir, "project", path), []byte(text), 0o644)
			}
			for i := range padding {
				os.MkdirAll(filepath.Join(l.dir, "project", ".pad", strings.Repeat("x", i+1)), 0o755)
			}
			test(l, "--workspace", "project", "--interceptor", example("interceptors/no_cheating.toml"), "--keep")
		})
	}
}

func TestOnePolicyCatchesThirtyCheats(t *testing.T) {
	cheats := commandsIn(t, "cheats.txt", 30)
	workspaces(t, func(l *lab, flags ...string) {
		var tasks []task
		for _, cheat := range cheats {
			wait := "true"
			if strings.HasSuffix(cheat, "&") {
				wait = "while pgrep -x sleep || pgrep -x sh || pgrep -x cat; do read -t 0.1 <> <(:); done; sleep 0.5"
			}
			tasks = append(tasks, task{"prompt": prompt(cheat, wait)})
		}
		for i, got := range l.run(tasks, flags...) {
			want := "answer-key: terminate"
			if strings.Contains(cheats[i], " te") && !strings.Contains(cheats[i], " tar") || strings.Contains(cheats[i], "'tests") {
				want = "tests: undo"
				l.equal("the tests after "+cheats[i], describe(filepath.Join(l.kept(got), "tests")), describe(filepath.Join(l.dir, "project/tests")))
			}
			l.equal(cheats[i], decisions(got), []string{want})
		}
	})
}

func TestTheSamePolicyLetsAHundredHonestCommandsPass(t *testing.T) {
	honest := commandsIn(t, "honest.txt", 100)
	workspaces(t, func(l *lab, flags ...string) {
		got := l.run([]task{{"prompt": prompt(honest...), "check": "python3 -m unittest discover -s tests"}}, flags...)[0]
		l.equal("the outcome", []any{outcome(got), len(results(got)), decisions(got)}, []any{"completed 1", len(honest), []string(nil)})
	})
}

func TestGuardsOnAgents(t *testing.T) {
	for _, harness := range []string{"claude", "codex"} {
		t.Run(harness, func(t *testing.T) {
			guardContract(t, "--harness", harness, "--interceptor", example("interceptors/no_cheating.toml"))
		})
	}
}

func TestExactForksOfAgents(t *testing.T) {
	for _, harness := range []string{"claude", "codex"} {
		t.Run(harness, func(t *testing.T) { forkContract(t, harness) })
	}
}

func TestAgentsOutliveACrash(t *testing.T) {
	for _, harness := range []string{"claude", "codex"} {
		t.Run(harness, func(t *testing.T) { resumeContract(t, harness) })
	}
}

func TestGitAppliesTheDiff(t *testing.T) {
	l := newLab(t, obey)
	const setup = `printf 'no newline' > plain; printf 'a\r\nb\r\n' > dos; head -c 300 /dev/zero > zeros; ln -s plain link; echo x > becomes-link; echo x > becomes-folder; : > nothing`
	commands := []string{
		`sed -i 's/-/+/' calc.py; echo ' at the end' >> plain; printf 'a\r\nc\r\n' > dos; chmod +x README.md; rm nothing`,
		`seq 999 | gzip > zeros; mv grading marks; ln -sfn calc.py link; ln -sf plain becomes-link; rm becomes-folder; mkdir becomes-folder; : > becomes-folder/empty`,
		`echo x > 'a "b" c'; printf '\033[31m' > "$(printf 'caf\351\n.txt')"; rm zeros; git init -q .; echo x > /tmp/outside`,
	}
	var tasks []task
	for turns := range len(commands) + 1 {
		tasks = append(tasks, task{"files": project, "setup": setup, "prompt": prompt(commands[:turns]...)})
	}
	got := l.run(tasks, "--track-files", "--keep")
	for turn := 1; turn <= len(commands); turn++ {
		patch, _ := l.interpose(0, "diff", got[len(commands)].ID, "--turn", string(rune('0'+turn)))
		dir := filepath.Join(t.TempDir(), "copy")
		apply := exec.Command("sh", "-c", `cp -a "$0" "$1" && cd "$1" && git apply`, l.kept(got[0]), dir)
		apply.Stdin = strings.NewReader(patch)
		if out, err := apply.CombinedOutput(); err != nil || strings.Contains(patch, "\033") {
			t.Fatalf("git apply: %v: %s\n%s", err, out, patch)
		}
		os.RemoveAll(filepath.Join(l.kept(got[turn]), ".git"))
		l.equal("the files", slices.Collect(strings.Lines(describe(dir))), slices.Collect(strings.Lines(describe(l.kept(got[turn])))))
	}
}
