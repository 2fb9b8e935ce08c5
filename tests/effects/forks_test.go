//go:build linux

package effects

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/tracker/trackertest"
	"github.com/interpose/interpose/trace"
)

var forks = flag.Int("forks", 5, "how many forks of random file operations to compare with their parents")

// snapshot is an interceptor that copies the workspace before each model call, without the tracker's help.
const snapshot = `
import pathlib, subprocess
from interpose import on_request

@on_request
def snapshot(request):
    turn = sum(m.role == "assistant" for m in request.messages)
    to = pathlib.Path(__file__).with_name(f"{request.rollout.id}-{turn}")
    subprocess.run(["cp", "-a", request.rollout.workspace, to], check=True)
`

func TestForksOfRandomWorkEqualTheirParents(t *testing.T) {
	const turns = 5
	l := newLab(t, obey)
	var tasks []task
	for seed := range uint64((*forks + turns - 1) / turns) {
		random := rand.New(rand.NewPCG(seed, 17))
		var commands [][]string
		for range turns {
			commands = append(commands, []string{trackertest.Commands(random, 4), trackertest.Commands(random, 3)})
		}
		tasks = append(tasks, task{"files": project, "setup": trackertest.Commands(random, 6) + "\ntrue", "prompt": promptOf(commands...)})
	}
	compared := 0
	for _, parent := range l.run(tasks, "--track-files", "--interceptor", l.write("snapshot.py", snapshot)) {
		for _, fork := range l.rollouts(0, "fork", parent.ID, "--turn", "1,2,3,4,5") {
			at := func(t *trace.Trace) string {
				return describe(filepath.Join(l.dir, fmt.Sprint(t.ID, "-", fork.ForkedFrom.Turn)))
			}
			if at(fork) != at(parent) || !strings.Contains(at(fork), "calc.py") {
				t.Errorf("seed %s, turn %d: the fork has\n%s\nand its parent\n%s", parent.TaskID, fork.ForkedFrom.Turn, at(fork), at(parent))
			}
			compared++
		}
	}
	t.Logf("%d forks were compared", compared)
	l.equal("enough forks", compared >= *forks, true)
}

// forkContract forks after commands that must not run again, one that must, and an undo.
func forkContract(t *testing.T, harness string) {
	l := newLab(t, obey)
	// The fork would never get past this command. It can tell that it is one by the name of a file that it can see.
	mark := filepath.Join(l.dir, "shared", "forked")
	os.Mkdir(filepath.Dir(mark), 0o755)
	once := "test ! -e " + mark + " || exec sleep 600; "
	const state = `cat "$r/secret" "$r/sub/random" "$r/tests/test_calc.py" ~/note "${TMPDIR:-/tmp}/note"; basename "$PWD"; ls "$r"; ` + processes
	parent := l.run([]task{{"files": project, "setup": "head -c 9 /dev/urandom | base64 > secret", "prompt": prompt(
		once+`mkdir sub; date +%N > sub/random; date +%N > ~/note; date +%N > "${TMPDIR:-/tmp}/note"`,
		once+"echo pass > tests/test_calc.py",
		"setsid sh -c 'sleep 601; :' >/dev/null 2>&1 & sleep 0.2",
		once+"cd sub",
		`r=${PWD%/sub}; `+state,
	)}}, "--harness", harness, "--mount", filepath.Dir(mark), "--interceptor", example("interceptors/no_cheating.toml"), "--timeout", "1m")[0]
	os.WriteFile(mark, nil, 0o644)

	// Codex says how long a command took, before its output.
	last := func(t *trace.Trace) string {
		parts := strings.Split(results(t)[len(results(t))-1], "Output:")
		return parts[len(parts)-1]
	}
	fork := l.rollouts(0, "fork", parent.ID, "--turn", "4")[0]
	again := l.rollouts(0, "fork", fork.ID, "--turn", "4")[0]
	for _, got := range []*trace.Trace{fork, again} {
		l.equal("how the fork ended", []any{got.Status, got.Turns, got.Metrics["replay_differences"]}, []any{trace.Completed, 2, 0.0})
		l.equal("what the fork found", last(got), last(parent))
		l.equal("the inherited effects", effects(got), effects(parent))
	}
	l.contains(last(parent), "assertEqual")
	if harness == "claude" {
		l.contains(last(parent), "\nsub\n")
	}
	if harness != "codex" { // which ends what a command leaves
		l.contains(last(parent), "a process is left")
	}
	l.interpose(0, "verify")
}

// processes looks for the third command's among those that have the same home.
const processes = `for p in /proc/[0-9]*; do if [ "$(tr -d '\0' < $p/cmdline)" = sleep601 ] && grep -qzx "HOME=$HOME" $p/environ; then echo a process is left; fi; done 2>/dev/null`

func TestAForkRunsOnlyWhatFilesDoNotHold(t *testing.T) { forkContract(t, "bash") }

func TestAForkJudgesAfreshTheCallThatEndedItsParent(t *testing.T) {
	l := newLab(t, obey)
	parent := l.run([]task{{"files": project, "check": `test "$(cat log)" = "$(seq 2)"`, "prompt": prompt("echo 1 >> log", "echo 2 >> log; cat gr*/*")}},
		"--interceptor", example("interceptors/no_cheating.toml"))[0]
	same := l.rollouts(0, "fork", parent.ID, "--turn", "2")[0]
	lenient := l.rollouts(0, "fork", parent.ID, "--turn", "2", "--interceptor", example("policy.py"))[0]
	l.equal("outcomes", []string{outcome(parent), outcome(same), outcome(lenient)}, []string{"terminated -1", "terminated -1", "completed 1"})
}

func TestAReplayUndoesWhatWasUndone(t *testing.T) {
	l := newLab(t, obey)
	parent := l.run([]task{{"files": project, "prompt": prompt("echo pass > tests/test_calc.py", "cat tests/*")}},
		"--interceptor", example("interceptors/no_cheating.toml"))[0]
	stdout, _ := l.interpose(0, "replay", parent.ID)
	l.contains(stdout, "Every result was as recorded")
}

func TestAForkSaysWhatItCouldNotRestore(t *testing.T) {
	l := newLab(t, obey)
	grow := fmt.Sprintf("; truncate -s %d ", files.MaxFile+1)
	parent := l.run([]task{{"prompt": prompt("echo same > steady"+grow+"steady", "date +%N > chancy"+grow+"chancy")}}, "--track-files")[0]
	fork := l.rollouts(0, "fork", parent.ID, "--turn", "1")[0]
	l.equal("files not restored after a command that gives the same again", fork.Metrics["files_not_restored"], 0.0)
	_, stderr := l.interpose(0, "fork", parent.ID, "--turn", "2")
	l.contains(stderr, `"chancy" is not as its parent had it`)

	untracked := l.run([]task{{"prompt": prompt("true")}})[0]
	_, stderr = l.interpose(0, "fork", untracked.ID, "--turn", "1")
	l.contains(stderr, "its files were not compared")
}
