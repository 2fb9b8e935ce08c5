package rollout_test

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

// serve starts a process that keeps printing, and so needs someone to go on reading its output.
func serve(name string) string {
	return "(while echo serving; do sleep 0.01; done) & echo $! > " + name
}

// alive succeeds if that process still runs after a while.
func alive(name string) string { return "{ sleep 0.1; kill -0 $(cat " + name + "); }" }

func TestProcessesLiveThroughTheCheckOnlyIfTheTaskSaysSo(t *testing.T) {
	r := newRig(t, rollout.Config{})
	task := fields{"setup": serve("setups"), "prompt": serve("agents")}
	task["check"] = "! " + alive("setups") + " && ! " + alive("agents")
	expect(t, r.run(task), "completed 1")

	task["keep_processes"], task["check"] = true, alive("setups")+" && "+alive("agents")
	expect(t, r.run(task), "completed 1")

	job := r.job(task)
	job.Options.MaxTurns = 1
	summary, err := r.Run(t.Context(), job)
	must(t, err)
	expect(t, summary, "truncated 1")
}

func TestProcessesLiveAcrossUserTurns(t *testing.T) {
	const callModel = `python3 -c 'import os, urllib.request as u; u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions",
		b"""{"messages": [{"role": "user", "content": "Hi."}]}""", {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}))'`
	r := newRig(t, rollout.Config{Harness: harness(t, "command", harnesses.Options{Command: callModel + `; eval "$INTERPOSE_PROMPT"`})})
	r.model.Next = func(scripted.Request) scripted.Step { return scripted.Step{Say: "Hello."} }
	task := fields{"prompt": serve("first"), "user_turns": []string{alive("first") + " && touch seen"}, "check": "test -e seen && ! " + alive("first")}
	expect(t, r.run(task), "completed 1")
}

func TestKeptProcessesDieAtATerminateAndBeforeAnyScorer(t *testing.T) {
	guard := interception.Interceptor{Name: "guard", OnToolResult: func(_ context.Context, r *interception.Result) ([]interception.Action, error) {
		if strings.Contains(fmt.Sprint(r.Call.Arguments()), "forbidden") {
			return []interception.Action{interception.Terminate{Reason: "no", Reward: -1}}, nil
		}
		return nil, nil
	}}
	seen := rollout.Scorer{Name: "seen", Score: func(ctx context.Context, _ *trace.Trace, workspace string) ([]trace.Score, error) {
		probe := exec.CommandContext(ctx, "sh", "-c", alive("agents"))
		probe.Dir = workspace
		return []trace.Score{{Name: "seen", Value: map[bool]float64{true: 1}[probe.Run() == nil]}}, nil
	}}
	r := newRig(t, rollout.Config{Scorers: []rollout.Scorer{seen}, Keep: t.TempDir()}, guard)
	summary := r.run(fields{"keep_processes": true, "prompt": serve("agents") + " # forbidden", "check": alive("agents")})
	if expect(t, summary, "terminated -1"); summary.Scores["check"] != 0 {
		t.Error("the process outlived the Terminate")
	}
	summary = r.run(fields{"keep_processes": true, "prompt": serve("agents"), "check": alive("agents")})
	if expect(t, summary, "completed 1"); summary.Scores["seen"] != 0 {
		t.Error("a scorer on the host met the process")
	}
	if _, err := r.Rescore(t.Context(), summary.ID, true); err == nil {
		t.Error("the check was run again without its processes")
	}
}

func TestWorkspaceThatWasRemovedIsThereForTheNextCommand(t *testing.T) {
	r := newRig(t, rollout.Config{})
	for _, removal := range []string{`rm -r "$PWD"`, `cd ..; mv workspace old; mkdir workspace`} {
		expect(t, r.run(fields{"prompt": removal, "user_turns": []string{"touch out"}, "check": "test -e out"}), "completed 1")
	}
}

func TestCheckThatIsKilledKeepsItsOutput(t *testing.T) {
	r := newRig(t, rollout.Config{})
	summary := r.run(fields{"prompt": "true", "check": "echo got this far; kill -KILL $$"})
	recorded, err := r.store.Trace(summary.ID)
	must(t, err)
	if expect(t, summary, "completed null"); recorded.ScoreNotes["check"] != "got this far" {
		t.Errorf("got %q", recorded.ScoreNotes)
	}
}
