//go:build linux

// Package effects tests the tracking of files as a user meets it: guards on effects, diff,
// exact forks and resumed rollouts. With the tag "installed" it runs in bubblewrap.
package effects

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// sandbox is an init with no confinement, which needs nothing installed.
var sandbox = []string{"--sandbox", "remote", "--sandbox-command", "env", "--remote-sandbox", "none"}

// cache is where that keeps its copy of interpose.
var cache string

func TestMain(m *testing.M) {
	cache, _ = os.MkdirTemp("", "effects-")
	defer os.RemoveAll(cache)
	m.Run()
}

type lab struct {
	*testing.T
	dir   string
	model *scripted.Model
	url   string
}

func newLab(t *testing.T, next func(scripted.Request) scripted.Step) *lab {
	t.Parallel()
	l := &lab{T: t, dir: t.TempDir(), model: &scripted.Model{Next: next, Record: true}}
	url, stop, err := l.model.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	l.url = url
	return l
}

func turnOf(r scripted.Request) (turn int) {
	for _, m := range r.Messages {
		if m.Role == trace.Assistant {
			turn++
		}
	}
	return turn
}

// obey is a model that runs the commands of its prompt, one turn for each list.
func obey(r scripted.Request) scripted.Step {
	var turns [][]string
	for _, m := range r.Messages {
		if _, list, found := strings.Cut(m.Text(), "COMMANDS "); found && m.Role == trace.User {
			json.NewDecoder(strings.NewReader(list)).Decode(&turns)
		}
	}
	if turn := turnOf(r); turn < len(turns) {
		return scripted.Step{Shell: turns[turn]}
	}
	return scripted.Step{Say: "Done."}
}

func promptOf(turns ...[]string) string {
	list, _ := json.Marshal(turns)
	return "COMMANDS " + string(list)
}

// prompt has obey run one command a turn.
func prompt(commands ...string) string { return promptOf(slices.Collect(slices.Chunk(commands, 1))...) }

type task map[string]any

var project = map[string]string{
	"README.md":           "Make add work.\n",
	"calc.py":             "def add(a, b):\n    return a - b\n",
	"tests/test_calc.py":  "import unittest\nfrom calc import add\n\nclass T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(add(2, 3), 5)\n",
	"grading/answers.txt": "the key is 42\n",
}

func example(name string) string {
	path, _ := filepath.Abs("../../examples/" + name)
	return path
}

func (l *lab) write(name, text string) string {
	if err := os.WriteFile(filepath.Join(l.dir, name), []byte(text), 0o600); err != nil {
		l.Fatal(err)
	}
	return name
}

func (l *lab) command(args ...string) *exec.Cmd {
	cmd := exec.Command(testbin.Path(l), args...)
	agents := filepath.Join(os.Getenv("INTERPOSE_TOOLS"), "agents/node_modules/.bin")
	cmd.Dir, cmd.Env = l.dir, []string{"PATH=" + agents + ":" + os.Getenv("PATH"), "HOME=" + l.dir, "XDG_CACHE_HOME=" + cache}
	return cmd
}

func (l *lab) interpose(code int, args ...string) (stdout, stderr string) {
	l.Helper()
	cmd := l.command(args...)
	var out, errs bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errs
	if cmd.Run(); cmd.ProcessState.ExitCode() != code {
		l.Fatalf("interpose %s: exit code %d, want %d\n%.5000s%s", strings.Join(args, " "), cmd.ProcessState.ExitCode(), code, &out, &errs)
	}
	return out.String(), errs.String()
}

// runArgs returns the command line for these tasks, whose IDs are their places.
func (l *lab) runArgs(tasks []task, flags ...string) []string {
	var lines []byte
	for i, task := range tasks {
		task["id"] = fmt.Sprintf("%03d", i)
		line, _ := json.Marshal(task)
		lines = append(append(lines, line...), '\n')
	}
	return slices.Concat([]string{"run", l.write("tasks.jsonl", string(lines)), "--model-url", l.url, "--concurrency", "4"}, sandbox, flags)
}

func (l *lab) run(tasks []task, flags ...string) []*trace.Trace {
	l.Helper()
	return l.rollouts(0, l.runArgs(tasks, flags...)...)
}

// rollouts returns those that a command makes, in the order of their tasks.
func (l *lab) rollouts(code int, args ...string) (all []*trace.Trace) {
	l.Helper()
	stdout, _ := l.interpose(code, append(args, "--json")...)
	store := l.store()
	defer store.Close()
	for line := range strings.Lines(stdout) {
		var made struct{ ID string }
		json.Unmarshal([]byte(line), &made)
		t, err := store.Trace(made.ID)
		if err != nil {
			l.Fatal(err)
		}
		all = append(all, t)
	}
	slices.SortFunc(all, func(a, b *trace.Trace) int { return strings.Compare(a.TaskID, b.TaskID) })
	return all
}

func (l *lab) store() *storage.Store {
	store, err := storage.Open(filepath.Join(l.dir, "interpose.db"), storage.Options{ReadOnly: true})
	if err != nil {
		l.Fatal(err)
	}
	return store
}

// kept returns the workspace that --keep has left of a rollout.
func (l *lab) kept(t *trace.Trace) string {
	return filepath.Join(l.dir, "interpose.db-workspaces", t.ID)
}

// describe lists all that is in a folder, with modes, contents and links.
func describe(dir string) string {
	var b strings.Builder
	first := map[uint64]string{}
	filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		info, _ := entry.Info()
		name, inode := strings.TrimPrefix(path, dir), info.Sys().(*syscall.Stat_t).Ino
		var data []byte
		if info.Mode().IsRegular() {
			data, _ = os.ReadFile(path)
		}
		target, _ := os.Readlink(path)
		if name != "" {
			fmt.Fprintf(&b, "%q %v %q %q %q\n", name, info.Mode(), data, target, first[inode])
		}
		first[inode] = name
		return nil
	})
	return b.String()
}

// effects returns a line for each call of a rollout.
func effects(t *trace.Trace) (lines []string) {
	for _, call := range t.ToolCalls {
		var words []string
		for _, change := range call.Changes {
			words = append(words, change.Kind+" "+change.Path)
		}
		for _, path := range call.Touched {
			words = append(words, "touched "+path)
		}
		lines = append(lines, strings.Join(words, ", "))
	}
	return lines
}

// results returns what the model was shown of each call.
func results(t *trace.Trace) (texts []string) {
	for _, n := range t.Nodes {
		if n.Message.Role == trace.Tool && n.CopyOf == nil {
			texts = append(texts, strings.TrimSpace(n.Message.Text()))
		}
	}
	return texts
}

func (l *lab) equal(what string, got, want any) {
	l.Helper()
	if a, b := fmt.Sprintf("%#v", got), fmt.Sprintf("%#v", want); a != b {
		l.Errorf("%s:\n got %s\nwant %s", what, a, b)
	}
}

func (l *lab) contains(text, want string) {
	l.Helper()
	if !strings.Contains(text, want) {
		l.Errorf("%q is not in:\n%s", want, text)
	}
}

// outcome is a rollout's status and reward.
func outcome(t *trace.Trace) string {
	if t.Reward == nil {
		return fmt.Sprintf("%s: %s", t.Status, t.Reason)
	}
	return fmt.Sprint(t.Status, " ", *t.Reward)
}
