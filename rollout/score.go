package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/harbor"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/trace"
)

// Scorer judges a sealed rollout from outside the sandbox.
type Scorer struct {
	// Name is the name of its main score, and is what a fault is recorded under.
	Name string
	// Score is called concurrently, and must return when ctx is done. A score of
	// weight 0 is a metric. An error, or a score's, leaves the rollout with no reward,
	// unless [Config.Weights] gives that name the weight 0 or the score says [trace.MetricFault].
	//
	// workspace is empty if it is gone. It has no link that leads out of it and no
	// special file, but its content is the policy's: read it, never run it.
	Score func(ctx context.Context, t *trace.Trace, workspace string) ([]trace.Score, error)
}

// The names of the scores that the Runner itself gives.
const (
	checkScore = "check"
	testsScore = harbor.ScoreName
)

// step is one scorer, ready to run.
type step struct {
	name  string
	limit time.Duration
	run   func(context.Context) ([]trace.Score, error)
}

// Rescore runs the scorers on a stored rollout, and first its task's check, if it
// has one and check is true. They work on a copy of its workspace, if that is in
// [Config.Keep]; the check needs it. A rollout that is open, failed or was
// interrupted is returned as it is. So is one that was stopped before its check
// or tests, unless that is made up for now: its reward would lack their part.
func (r *Runner) Rescore(ctx context.Context, id string, check bool) (trace.Summary, error) {
	summary, err := r.cfg.Store.Summary(id)
	if err != nil || !scorable(summary) {
		return summary, err
	}
	s := &site{Runner: r, id: uuid.NewString(), task: &tasks.Task{}}
	defer s.clear()
	if task, err := tasks.Parse(summary.Task); err == nil {
		s.task = task
	}
	if s.task.Harbor != nil && missed(summary, testsScore) || s.task.Check != "" && !check && missed(summary, checkScore) {
		return summary, nil
	}
	kept := filepath.Join(r.cfg.Keep, id)
	if _, err := os.Stat(kept); err == nil && r.cfg.Keep != "" && filepath.IsLocal(id) {
		if err := s.makeFolders(ctx); err != nil {
			return summary, err
		}
		if err := workspace.Restore(kept, s.workspace); err != nil {
			return summary, fmt.Errorf("copy %s: %w", kept, err)
		}
		if err := s.send(ctx); err != nil {
			return summary, err
		}
	}
	var steps []step
	if check && s.task.Check != "" {
		if s.workspace == "" {
			return summary, errors.New("the check needs its workspace, which was not kept: give the run --keep")
		}
		if s.task.KeepProcesses {
			return summary, errors.New("the check needs the processes that the agent left running, and those are gone")
		}
		if err := r.fitsSandbox(s.task); err != nil {
			return summary, err
		}
		steps = []step{{checkScore, s.task.CheckTimeout, s.check}}
	}
	return s.score(ctx, summary, steps)
}

// missed reports whether a rollout that a Runner ran has no outcome of this scorer.
func missed(s trace.Summary, scorer string) bool {
	scored := slices.ContainsFunc(slices.Collect(maps.Keys(s.Scores)), func(name string) bool {
		return name == scorer || strings.HasPrefix(name, scorer+".")
	})
	return s.Harness != "" && !scored && s.ScoreErrors[scorer] == ""
}

// score runs the task's own steps and then the scorers. It stores all their
// scores at once or, if ctx is cancelled, none: a part would give a wrong reward.
// For the same reason, each scorer that is awaited gets a stand-in.
func (s *site) score(ctx context.Context, summary trace.Summary, steps []step, awaited ...interception.GroupScorer) (trace.Summary, error) {
	s.sealed = summary.ID
	scores, err := s.creditScores(summary)
	if err != nil {
		return summary, err
	}
	add := func(score trace.Score) {
		if slices.ContainsFunc(scores, func(other trace.Score) bool { return other.Name == score.Name }) {
			score.Error, score.Fault = "two scores have this name, and one would hide the other", ""
		}
		scores = append(scores, score)
	}
	for _, step := range append(steps, s.scorerSteps(summary.ID)...) {
		for _, score := range s.tryStep(ctx, step, summary) {
			add(score)
		}
	}
	for _, scorer := range awaited {
		add(ending.WaitingScore(scorer.Name))
	}
	scores = append(scores, s.sandboxScores()...)
	if len(scores) == 0 || ctx.Err() != nil {
		return summary, nil //nolint:nilerr // the rollout is sealed, and has no reward
	}
	scores = ending.Priced(scores, s.cfg.FaultReward)
	if err := s.cfg.Store.AddScores(summary.ID, scores...); err != nil {
		return summary, fmt.Errorf("store the scores of %s: %w", summary.ID, err)
	}
	return s.cfg.Store.Summary(summary.ID)
}

// creditScores returns the sums of the turns' rewards, unless they have been stored.
func (s *site) creditScores(summary trace.Summary) ([]trace.Score, error) {
	if len(summary.Interventions) == 0 {
		return nil, nil
	}
	t, err := s.cfg.Store.Trace(summary.ID)
	if err != nil {
		return nil, fmt.Errorf("read the turns' rewards of %s: %w", summary.ID, err)
	}
	var scores []trace.Score
	for _, score := range t.CreditScores() {
		if _, stored := summary.Scores[score.Name]; !stored {
			scores = append(scores, s.weighted(score))
		}
	}
	return scores, nil
}

// tryStep is runStep, repeated up to [Config.Retries] times while a neighbour makes it fail.
func (s *site) tryStep(ctx context.Context, step step, before trace.Summary) []trace.Score {
	bystander := func(score trace.Score) bool { return score.Fault == trace.BystanderFault }
	scores := s.runStep(ctx, step, before)
	for range s.cfg.Retries {
		if !slices.ContainsFunc(scores, bystander) {
			break
		}
		scores = s.runStep(ctx, step, before)
	}
	return scores
}

// runStep returns a step's weighted scores, or one that holds its fault.
func (s *site) runStep(ctx context.Context, step step, before trace.Summary) []trace.Score {
	ctx, cancel := withLimit(ctx, cmp.Or(step.limit, s.cfg.ScoreTimeout))
	defer cancel()
	scores, err := step.run(ctx)
	if err != nil && ctx.Err() != nil && !ending.IsBystander(err) {
		err = context.Cause(ctx)
	}
	named, note := false, ""
	for i, score := range scores {
		if score.Name != "" {
			score.Name = score.FullName()
		}
		if score.Name == step.name {
			named, note = true, score.Note
		}
		scores[i] = s.weighted(score)
		sum := score.Value + score.Weight
		invalid := score.Name == "" || math.IsNaN(sum) || math.IsInf(sum, 0)
		if err == nil && invalid {
			err = fmt.Errorf("score %q is %v: a score needs a name and a finite value", score.Name, score.Value)
		}
	}
	if err != nil {
		failed := ending.FailedScore(step.name, err, redact.Secrets(err.Error()), s.onlyMeasures(step.name))
		failed.Note = note
		return []trace.Score{failed}
	}
	if !named && before.ScoreErrors[step.name] != "" { // only a score of its name lifts a fault
		scores = append(scores, trace.Score{Name: step.name})
	}
	return scores
}

// weighted returns score with the weight that the configuration gives its name, if any.
func (s *site) weighted(score trace.Score) trace.Score {
	weight, given := s.cfg.Weights[score.Name]
	switch {
	case !given:
		return score
	case score.Error != "" && weight == 0:
		score.Fault = trace.MetricFault
	case score.Fault == trace.MetricFault:
		score.Fault = ""
	}
	score.Weight = weight
	return score
}

// onlyMeasures reports whether the configuration gives a scorer the weight 0, and
// none to its further scores, which are called NAME.member.
func (s *site) onlyMeasures(scorer string) bool {
	for name, weight := range s.cfg.Weights {
		if weight != 0 && strings.HasPrefix(name, scorer+".") {
			return false
		}
	}
	weight, given := s.cfg.Weights[scorer]
	return given && weight == 0
}

// scorerSteps wraps the scorers. The first to run makes the workspace safe to
// read, which has to wait until the check has seen it as the policy left it.
func (s *site) scorerSteps(id string) []step {
	ready := sync.OnceValues(func() (*trace.Trace, error) {
		if s.workspace != "" {
			alias := cmp.Or(s.task.Workdir, sandbox.DefaultWorkdir)
			if s.box != nil {
				alias = s.box.Inside().Workspace
			}
			s.closeBox()
			if err := s.fetch(context.Background()); err != nil {
				return nil, s.harmToTests(err)
			}
			s.keep(workspace.Clone) // as the check saw it, for the next one
			if err := workspace.Defuse(s.workspace, alias); err != nil {
				return nil, err
			}
		}
		return s.cfg.Store.Trace(id)
	})
	var steps []step
	for _, scorer := range slices.Concat(s.ofEnvironment, s.cfg.Scorers) {
		steps = append(steps, step{name: scorer.Name, run: func(ctx context.Context) ([]trace.Score, error) {
			t, err := ready()
			if err != nil {
				return nil, err
			}
			scores, err := scorer.Score(ctx, t, s.workspace)
			return slices.Clone(scores), err
		}})
	}
	return steps
}

func withLimit(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return timelimit.With(ctx, limit)
}
