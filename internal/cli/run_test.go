package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/trace"
)

// TestRunScripts runs the binary through the scenarios in testdata/run. Each has
// a model that writes "hello" to greeting.txt, in hello.toml.
func TestRunScripts(t *testing.T) {
	binary := testbin.Path(t)
	examples, _ := filepath.Abs("../../examples")
	testscript.Run(t, testscript.Params{
		Dir: "testdata/run",
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", filepath.Dir(binary)+":"+env.Getenv("PATH"))
			env.Setenv("EXAMPLES", examples)
			const model = "[[conversation]]\nsteps = [{shell = ['echo hello > greeting.txt']}, {say = 'Paris'}]"
			return os.WriteFile(filepath.Join(env.WorkDir, "hello.toml"), []byte(model), 0o644)
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// exits CODE ARGUMENT...: run interpose, and expect this exit code.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				code, err := 0, ts.Exec(binary, args[1:]...)
				if exit, ok := errors.AsType[*exec.ExitError](err); ok {
					code, err = exit.ExitCode(), nil
				}
				if ts.Check(err); strconv.Itoa(code) != args[0] {
					ts.Fatalf("exit code %d", code)
				}
			},
		},
	})
}

func TestPassAtK(t *testing.T) {
	tally := newTally(6, 1)
	for task, rewards := range [][]float64{{1, 0, 0, 0, 0.5}, {1, 1}} {
		for _, reward := range rewards {
			tally.add(run.Result{Index: task, Summary: trace.Summary{Reward: &reward}})
		}
		tally.add(run.Result{Index: task}) // no reward: not a miss
	}
	if open := len(tally.passes.open); open != 1 {
		t.Errorf("%d tasks are kept, and one is unfinished", open)
	}
	// With one pass in five, k rollouts hold it k times in five.
	const want = "pass@1 0.600, pass@2 0.700, pass@4 0.800 (1 of 2 tasks), pass@5 1.000 (1 of 2 tasks)"
	if got := tally.passes.String(); got != want {
		t.Errorf("got %s", got)
	}
}

func TestProgressBarStaysBelowTheLog(t *testing.T) {
	r := report{total: 4, concurrency: 3, tally: newTally(1, 1)}
	r.tally.add(run.Result{Summary: trace.Summary{Reward: new(0.5), Usage: trace.Usage{CompletionTokens: 300}}})
	r.tally.add(run.Result{Summary: trace.Summary{Ending: trace.Ending{Status: trace.Failed}}})
	var written strings.Builder
	screen := &terminal{out: &written}
	screen.show(2, 4, r.progress(10*time.Second, tally{}))
	written.Reset()
	fmt.Fprintln(screen, "a warning")
	screen.hide()
	const erase, bar = "\x1b[2K\r", "\r  50% |████████        | (2/4) 2 running, reward 0.500, 1 failed, 30 tok/s, 10s left \x1b[0K"
	if written.String() != erase+"a warning\n"+bar+erase {
		t.Errorf("got %q", &written)
	}
}
