package harbor

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/trace"
)

// ScoreName is the name of the score that a task's tests give.
const ScoreName = "tests"

// Score runs the tests of the step that the agent stopped at, if they are still due, and
// returns the task's scores. weights are the run's. With an error comes one score, for its note.
func (t *Trial) Score(ctx context.Context, weights map[string]float64) ([]trace.Score, error) {
	if len(t.outcomes) == t.current {
		done := t.test(ctx, true)
		step, _ := t.Step()
		t.outcomes, t.over = append(t.outcomes, done), !reaches(done.reward, step.MinReward)
	}
	secrets := t.Secrets()
	latest := t.outcomes[len(t.outcomes)-1]
	note := redact.Secrets(latest.output, secrets...)
	if latest.err != nil {
		fault := redacted{latest.err, secrets}
		if step, _ := t.Step(); step.Name != "" {
			fault.error = fmt.Errorf("step %s: %w", step.Name, latest.err)
		}
		return []trace.Score{{Name: ScoreName, Note: note}}, fault
	}

	reward := t.combined()
	reward.Remarks = redact.Secrets(reward.Remarks, secrets...)
	scores := reward.Scores(ScoreName, note)
	if _, hasMain := reward.Main(); !hasMain {
		scores = withoutMain(scores, weights, note)
	}
	for i, done := range t.outcomes {
		if name := t.Plan.Steps[i].Name; name != "" {
			scores = append(scores, metrics(done.reward.Scores("step."+name, redact.Secrets(done.output, secrets...)))...)
		}
	}
	return scores, nil
}

// Secrets returns the values that the task has taken from this process, and that nothing stored may quote.
func (t *Trial) Secrets() []string { return slices.Collect(maps.Values(t.Plan.Secrets)) }

// redacted is an error whose text has lost these secrets.
type redacted struct {
	error
	secrets []string
}

func (r redacted) Error() string { return redact.Secrets(r.error.Error(), r.secrets...) }
func (r redacted) Unwrap() error { return r.error }

// reaches reports whether a step's reward lets the next step run.
func reaches(reward tasks.Reward, least map[string]float64) bool {
	for member, threshold := range least {
		if value, ok := reward.Values[member]; !ok || value < threshold {
			return false
		}
	}
	return true
}

// combined returns the reward of the whole task. As in Harbor, steps that a min_reward ruled
// out do not count. Steps that were due, but that the rollout ended before, count as 0:
// otherwise a policy could stop after an easy step, by using up its turns, and keep that reward.
func (t *Trial) combined() tasks.Reward {
	due := len(t.Plan.Steps)
	if t.over {
		due = len(t.outcomes)
	}
	latest := t.outcomes[len(t.outcomes)-1].reward
	whole := tasks.Reward{Values: map[string]float64{}, Remarks: latest.Remarks}
	if missed := due - len(t.outcomes); missed > 0 {
		whole.Remarks += fmt.Sprintf("The rollout ended before the last %d of its %d steps, which count as 0.\n", missed, due)
	}
	if t.Plan.LastCounts {
		for member, value := range latest.Values {
			whole.Values[member] = 0
			if due == len(t.outcomes) {
				whole.Values[member] = value
			}
		}
		return whole
	}
	for _, done := range t.outcomes {
		for member, value := range done.reward.Values {
			whole.Values[member] += value
		}
	}
	for member := range whole.Values {
		whole.Values[member] /= float64(due)
	}
	return whole
}

// withoutMain completes the scores of a reward that has several members and no "reward".
// Only the run's weights can say what that is worth.
func withoutMain(scores []trace.Score, weights map[string]float64, note string) []trace.Score {
	var names []string
	for i, score := range scores {
		if weights[score.Name] != 0 {
			scores[i].Note = note
			return scores
		}
		names = append(names, score.Name)
	}
	err := fmt.Errorf(`the tests gave %q and no "reward": say what counts, as with --weight %s=1`, names, names[0])
	fault := ending.FailedScore(ScoreName, err, err.Error(), false)
	fault.Note = note
	return append(scores, fault)
}

func metrics(scores []trace.Score) []trace.Score {
	for i := range scores {
		scores[i].Weight = 0
	}
	return scores
}
