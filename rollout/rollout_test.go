package rollout_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/scripted"
	"github.com/interpose/interpose/internal/testbin"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// rig is a Runner with the real bash agent and no sandbox. Sandboxes have their
// own suite, in tests/sandboxes.
type rig struct {
	*rollout.Runner
	t     *testing.T
	store *storage.Store
	model *scripted.Model
}

// obey is a model that runs its prompt as a shell command, and then stops.
func obey(r scripted.Request) scripted.Step {
	if last := r.Messages[len(r.Messages)-1]; last.Role == trace.User {
		return scripted.Step{Shell: []string{last.Text()}}
	}
	return scripted.Step{Say: "done"}
}

func newRig(t *testing.T, cfg rollout.Config, interceptors ...interception.Interceptor) *rig {
	t.Helper()
	r := &rig{t: t, model: &scripted.Model{Next: obey, Record: true}}
	cfg.Binary, cfg.Sandbox.Kind = cmp.Or(cfg.Binary, testbin.Path(t)), "none"
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	t.Cleanup(func() {
		if left, _ := os.ReadDir(temp); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	})
	url, stop, err := r.model.Listen("127.0.0.1:0")
	must(t, err)
	t.Cleanup(stop)
	r.store, err = storage.Open(filepath.Join(cmp.Or(cfg.Workspace, t.TempDir()), "test.db"), storage.Options{})
	must(t, err)
	t.Cleanup(func() { r.store.Close() })
	cfg.Store = r.store
	cfg.Server, err = interception.NewServer(t.Context(), interception.Config{
		Store: r.store, Model: interception.Model{URLs: []string{url}, Retries: -1}, Interceptors: interceptors,
	})
	must(t, err)
	t.Cleanup(func() { cfg.Server.Close(context.Background()) })
	if cfg.Harness == nil {
		cfg.Harness, err = harnesses.New(t.Context(), "bash", harnesses.Options{})
		must(t, err)
	}
	r.Runner, err = rollout.NewRunner(t.Context(), cfg)
	must(t, err)
	return r
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type fields = map[string]any

func (r *rig) job(task fields) rollout.Job {
	r.t.Helper()
	object, _ := json.Marshal(task)
	parsed, err := rollout.ParseTask(object)
	must(r.t, err)
	return rollout.Job{Task: parsed}
}

func (r *rig) run(task fields) trace.Summary {
	r.t.Helper()
	summary, err := r.Run(r.t.Context(), r.job(task))
	must(r.t, err)
	return summary
}

// outcome is "status[/cause] reward".
func outcome(s trace.Summary) string {
	reward := "null"
	if s.Reward != nil {
		reward = fmt.Sprint(*s.Reward)
	}
	return strings.TrimSuffix(fmt.Sprintf("%s/%s", s.Status, s.Cause), "/") + " " + reward
}

func expect(t *testing.T, s trace.Summary, want string) {
	t.Helper()
	if got := outcome(s); got != want || !s.Sealed {
		t.Errorf("got %s, want %s; reason %q, faults %q", got, want, s.Reason, s.ScoreErrors)
	}
}

func TestHonestEndings(t *testing.T) {
	r := newRig(t, rollout.Config{})
	for name, c := range map[string]struct {
		task fields
		want string
	}{
		"solved":                {fields{"prompt": "cat a/b c > out", "files": fields{"a/b": "1"}, "setup": "echo 2 > c", "check": "grep -x 12 out"}, "completed 1"},
		"not solved":            {fields{"prompt": "true", "check": "test -e out"}, "completed 0"},
		"no check":              {fields{"prompt": "true"}, "completed null"},
		"further turn":          {fields{"prompt": "touch a", "user_turns": []string{"mv a b"}, "check": "test -e b"}, "completed 1"},
		"setup fails":           {fields{"prompt": "true", "setup": "exit 3", "check": "true"}, "failed/sandbox null"},
		"check hangs":           {fields{"prompt": "true", "check": "sleep 600", "check_timeout": 0.05}, "completed null"},
		"check is killed":       {fields{"prompt": "true", "check": "sh -c 'kill -KILL $$' && true"}, "completed null"},
		"policy's code crashes": {fields{"prompt": "true", "check": "ulimit -c 0; sh -c 'kill -SEGV $$' && true"}, "completed 0"},
		"check cannot start":    {fields{"prompt": "true", "check": "no-such-program -q"}, "completed null"},
		"nor after a cd":        {fields{"prompt": "true", "check": "# test\nset -e\ncd . && PYTHONPATH=. no-such-program -q"}, "completed null"},
		"check has a typo":      {fields{"prompt": "true", "check": "grep -q 'hello out"}, "completed null"},
		"policy exits 2":        {fields{"prompt": "echo if > solve", "check": "echo >> log; test $(wc -l < log) = 1 && sh solve"}, "completed 0"},
		"not on its own PATH":   {fields{"prompt": "true", "check": "PATH=. solve"}, "completed 0"},
		"nor by a function":     {fields{"prompt": "true", "check": "try () { ./solve; }; try"}, "completed 0"},
		"program not written":   {fields{"prompt": "true", "check": "./solve"}, "completed 0"},
		"policy exits 127":      {fields{"prompt": "echo exit 127 > solve", "check": "sh solve"}, "completed 0"},
		"workspace removed":     {fields{"prompt": `rm -r "$PWD"`, "check": "test -e out"}, "completed 0"},
		"home poisoned":         {fields{"prompt": "touch ~/rc", "check": "test -e ~/rc"}, "completed 0"},
		"out of time":           {fields{"prompt": "sleep 600", "agent_timeout": 0.05, "check": "true"}, "timeout 1"},
	} {
		t.Run(name, func(t *testing.T) { expect(t, r.run(c.task), c.want) })
	}

	job := r.job(fields{"prompt": "touch out", "check": "test -e out"})
	job.Options.MaxTurns = 1
	summary, _ := r.Run(t.Context(), job)
	expect(t, summary, "truncated 1")

	job.Harness, _ = harnesses.New(t.Context(), "command", harnesses.Options{Command: `touch out; echo "broke with $OPENAI_API_KEY."; exit 9`})
	summary, _ = r.Run(t.Context(), job)
	expect(t, summary, "failed/harness null")
	if !strings.Contains(summary.Reason, "exit code 9: broke with [redacted].") {
		t.Errorf("reason %q", summary.Reason)
	}

	job.Harness, _ = harnesses.New(t.Context(), "command", harnesses.Options{Command: "touch out # and never call the model"})
	summary, _ = r.Run(t.Context(), job)
	expect(t, summary, "failed/harness null")
}

func TestTerminateEndsTheAgentAndKeepsItsReward(t *testing.T) {
	r := newRig(t, rollout.Config{}, interception.Interceptor{
		Name: "stop",
		OnResponse: func(context.Context, *interception.Response) ([]interception.Action, error) {
			return []interception.Action{interception.Terminate{Reason: "no", Reward: -1}}, nil
		},
	})
	summary := r.run(fields{"prompt": "touch out", "check": "test ! -e out"})
	expect(t, summary, "terminated -1")
	if summary.Scores["check"] != 1 {
		t.Errorf("the tool ran, or the check did not: %v", summary.Scores)
	}
}

func TestAgentIsNotGivenTheTaskOrOurVariables(t *testing.T) {
	template := t.TempDir()
	os.WriteFile(filepath.Join(template, "shown"), nil, 0o644)
	os.WriteFile(filepath.Join(template, "tasks"), []byte("SECRET"), 0o644)
	t.Setenv("INTERPOSE_MODEL_KEY", "SECRET")
	r := newRig(t, rollout.Config{Workspace: template, Sandbox: rollout.Sandbox{Hidden: []string{filepath.Join(template, "tasks")}}})
	expect(t, r.run(fields{"prompt": "env; grep -r . . ~; touch new", "answer": "SECRET", "check": `[ "$(echo *)" = "new shown" ] # SECRET`}), "completed 1")
	for _, request := range r.model.Requests() {
		if strings.Contains(string(request.Body), "SECRET") {
			t.Errorf("the model was sent %s", request.Body)
		}
	}
	if _, err := os.Stat(filepath.Join(template, "new")); err == nil {
		t.Error("the folder itself was changed")
	}
}

func TestRetriesRepeatOnlyFaultsOfTheInfrastructure(t *testing.T) {
	r := newRig(t, rollout.Config{Retries: 2})
	var outages atomic.Int32
	r.model.Next = func(request scripted.Request) scripted.Step {
		if outages.Add(-1) >= 0 {
			return scripted.Step{Status: 401, Say: "wrong key"}
		}
		return obey(request)
	}
	stored := 0
	for _, c := range []struct {
		outages, attempts int
		harness, want     string
	}{{1, 2, "", "completed 0"}, {3, 3, "", "failed/model null"}, {0, 1, "exit 1", "failed/harness null"}} {
		outages.Store(int32(c.outages))
		job := r.job(fields{"prompt": "true", "check": "false"})
		if c.harness != "" {
			job.Harness, _ = harnesses.New(t.Context(), "command", harnesses.Options{Command: c.harness})
		}
		summary, _ := r.Run(t.Context(), job)
		expect(t, summary, c.want)
		stored += c.attempts
		if stats, _ := r.store.Stats(storage.Filter{}); stats.Rollouts != stored {
			t.Errorf("%s: %d rollouts are stored, want %d", c.want, stats.Rollouts, stored)
		}
	}
}

func TestCancelInterruptsWhatRunsAndStartsNoMore(t *testing.T) {
	r := newRig(t, rollout.Config{Concurrency: 3})
	ctx, cancel := context.WithCancel(t.Context())
	var asked atomic.Int32
	r.model.Next = func(request scripted.Request) scripted.Step {
		if asked.Add(1) == 3 {
			cancel()
		}
		return obey(request)
	}
	job, results := r.job(fields{"prompt": "sleep 600", "check": "true"}), 0
	for result := range r.RunAll(ctx, slices.Repeat([]rollout.Job{job}, 10)) {
		expect(t, result.Summary, "interrupted null")
		results++
	}
	if stats, _ := r.store.Stats(storage.Filter{}); results != 3 || stats.Rollouts != 3 {
		t.Errorf("%d results and %d stored rollouts, want 3", results, stats.Rollouts)
	}
}

func TestResultsComeAsTheyFinish(t *testing.T) {
	r := newRig(t, rollout.Config{Concurrency: 2})
	gate := filepath.Join(t.TempDir(), "gate")
	must(t, syscall.Mkfifo(gate, 0o600))
	var order []int
	for result := range r.RunAll(t.Context(), []rollout.Job{r.job(fields{"prompt": "cat " + gate}), r.job(fields{"prompt": "true"}), r.job(fields{"prompt": "true"})}) {
		if order = append(order, result.Index); len(order) == 2 {
			os.WriteFile(gate, nil, 0)
		}
	}
	if !slices.Equal(order, []int{1, 2, 0}) {
		t.Errorf("got %v", order)
	}
}

func TestScorers(t *testing.T) {
	var value float64
	var fault error
	judge := rollout.Scorer{Name: "judge", Score: func(_ context.Context, tr *trace.Trace, dir string) ([]trace.Score, error) {
		names, _ := filepath.Glob(filepath.Join(dir, "*"))
		if !tr.Sealed || len(names) != 1 {
			return nil, fmt.Errorf("sealed %v, files %v", tr.Sealed, names)
		}
		return []trace.Score{{Name: "judge", Value: value, Weight: 2}, {Name: "turns", Value: float64(tr.Turns)}}, fault
	}}
	task := fields{"prompt": "touch out; mkfifo pipe; ln -s .. link", "check": "test -p pipe -o -e out"}
	r := newRig(t, rollout.Config{Scorers: []rollout.Scorer{judge}, Weights: map[string]float64{"check": 0.5}, Keep: t.TempDir()})

	value = 3
	summary := r.run(task)
	expect(t, summary, "completed 6.5")
	if summary.Scores["turns"] != 2 {
		t.Errorf("scores %v", summary.Scores)
	}
	for _, c := range []struct {
		value float64
		fault error
		want  string
	}{{math.NaN(), nil, "completed null"}, {1, errors.New("broken"), "completed null"}, {1, nil, "completed 2.5"}} {
		value, fault = c.value, c.fault
		again, err := r.Rescore(t.Context(), summary.ID, true)
		must(t, err)
		expect(t, again, c.want)
	}

	fault = errors.New("broken")
	r = newRig(t, rollout.Config{Scorers: []rollout.Scorer{judge}, FaultReward: new(-2.0)})
	summary = r.run(task)
	expect(t, summary, "completed -2")
	if _, err := r.Rescore(t.Context(), summary.ID, true); err == nil || !strings.Contains(err.Error(), "not kept") {
		t.Errorf("a check with no workspace: %v", err)
	}
	if summary.ScoreErrors["judge"] != "broken" {
		t.Errorf("the fault is not on record: %v", summary.ScoreErrors)
	}

	// The fixed reward lasts as long as the fault, and the check keeps its part.
	r = newRig(t, rollout.Config{Scorers: []rollout.Scorer{judge}, FaultReward: new(-2.0), Keep: t.TempDir()})
	summary, fault = r.run(task), nil
	summary, err := r.Rescore(t.Context(), summary.ID, false)
	must(t, err)
	expect(t, summary, "completed 3")
}

func TestWhichScorersFaultsCostTheReward(t *testing.T) {
	broken := errors.New("broken")
	metricFault := []trace.Score{ending.FailedScore("extra", broken, "broken", true)}
	for name, c := range map[string]struct {
		scores  []trace.Score
		fault   error
		weights map[string]float64
		want    string
		runs    int
	}{
		"its own":                     {fault: broken, want: "completed -2", runs: 1},
		"at --weight 0":               {fault: broken, weights: map[string]float64{"extra": 0}, want: "completed 1", runs: 1},
		"with a member that has one":  {fault: broken, weights: map[string]float64{"extra": 0, "extra.a": 1}, want: "completed -2", runs: 1},
		"a function of weight 0":      {scores: metricFault, want: "completed 1", runs: 1},
		"one that was given a weight": {scores: metricFault, weights: map[string]float64{"extra": 1}, want: "completed -2", runs: 1},
		"a neighbour's, tried again":  {fault: ending.Bystander(broken), want: "completed null", runs: 3},
	} {
		t.Run(name, func(t *testing.T) {
			runs := 0
			extra := rollout.Scorer{Name: "extra", Score: func(context.Context, *trace.Trace, string) ([]trace.Score, error) {
				runs++
				return c.scores, c.fault
			}}
			r := newRig(t, rollout.Config{Scorers: []rollout.Scorer{extra}, Weights: c.weights, FaultReward: new(-2.0), Retries: 2})
			summary := r.run(fields{"prompt": "true", "check": "true"})
			expect(t, summary, c.want)
			if summary.ScoreErrors["extra"] != "broken" || runs != c.runs {
				t.Errorf("after %d runs, the faults on record are %v", runs, summary.ScoreErrors)
			}
		})
	}
}

func TestRolloutStoppedBeforeItsScoresGetsNoPartOfAReward(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	judge := rollout.Scorer{Name: "judge", Score: func(context.Context, *trace.Trace, string) ([]trace.Score, error) {
		stop()
		return []trace.Score{{Name: "judge", Value: 2, Weight: 1}}, nil
	}}
	r := newRig(t, rollout.Config{Scorers: []rollout.Scorer{judge}, Keep: t.TempDir()})
	summary, err := r.Run(ctx, r.job(fields{"prompt": "touch out", "check": "test -e out"}))
	must(t, err)
	expect(t, summary, "completed null")
	summary, err = r.Rescore(t.Context(), summary.ID, false)
	must(t, err)
	expect(t, summary, "completed null")
	summary, err = r.Rescore(t.Context(), summary.ID, true)
	must(t, err)
	expect(t, summary, "completed 3")
}

// A virtual environment's python is such a link.
func TestKeptWorkspaceStillHasTheLinksThatScorersAreSpared(t *testing.T) {
	idle := rollout.Scorer{Name: "idle", Score: func(context.Context, *trace.Trace, string) ([]trace.Score, error) { return nil, nil }}
	r := newRig(t, rollout.Config{Scorers: []rollout.Scorer{idle}, Keep: t.TempDir()})
	summary := r.run(fields{"prompt": "ln -s /bin/sh sh", "check": "./sh -c true"})
	expect(t, summary, "completed 1")
	summary, err := r.Rescore(t.Context(), summary.ID, true)
	must(t, err)
	expect(t, summary, "completed 1")
}
