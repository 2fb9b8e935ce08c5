package rollout

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/trace"
)

// HasGroupScorers reports whether the Runner has group scorers. Its rollouts then have no
// reward until they have been given to [Runner.ScoreGroup].
func (r *Runner) HasGroupScorers() bool { return len(r.cfg.GroupScorers) > 0 }

// ScoreGroup runs the group scorers on these sealed rollouts, stores the scores, and
// returns the rollouts in the same order. It leaves out of the judging those that
// failed, were interrupted or were pruned. If ctx is cancelled, it stores nothing.
func (r *Runner) ScoreGroup(ctx context.Context, group []trace.Summary) ([]trace.Summary, error) {
	var traces []*trace.Trace
	var places []int
	for i, member := range group {
		if !scorable(member) || member.Tombstone != nil {
			continue
		}
		t, err := r.cfg.Store.Trace(member.ID)
		if err != nil {
			return group, err
		}
		for id := range t.Nodes {
			t.Nodes[id].Tokens = nil // nearly all of a trace, and of no use to a judge
		}
		traces, places = append(traces, t), append(places, i)
	}
	scores, err := r.GroupScores(ctx, traces)
	if err != nil {
		return group, err
	}
	group = slices.Clone(group)
	for i, t := range traces {
		if r.cfg.KeepGroupScores {
			scores[i] = slices.DeleteFunc(scores[i], func(score trace.Score) bool {
				_, has := t.Scores[score.Name]
				return has
			})
		}
		if err := r.cfg.Store.AddScores(t.ID, scores[i]...); err != nil {
			return group, fmt.Errorf("store the scores of %s: %w", t.ID, err)
		}
		summary, err := r.cfg.Store.Summary(t.ID)
		if err != nil {
			return group, err
		}
		group[places[i]] = summary
	}
	return group, nil
}

// GroupScores returns the scores that the group scorers give to each of these traces,
// which may be from any store. A scorer's fault is in its scores; the error is that of ctx.
func (r *Runner) GroupScores(ctx context.Context, traces []*trace.Trace) ([][]trace.Score, error) {
	all := make([][]trace.Score, len(traces))
	if len(traces) == 0 {
		return all, nil
	}
	for _, scorer := range r.cfg.GroupScorers {
		for i, score := range r.runGroupScorer(ctx, scorer, traces) {
			all[i] = append(all[i], score)
		}
	}
	for i := range all {
		all[i] = ending.Priced(all[i], r.cfg.FaultReward)
	}
	return all, context.Cause(ctx)
}

// runGroupScorer returns a score for each trace.
func (r *Runner) runGroupScorer(ctx context.Context, scorer interception.GroupScorer, traces []*trace.Trace) []trace.Score {
	weight, given := r.cfg.Weights[scorer.Name]
	if !given {
		weight = scorer.Weight
	}
	ctx, cancel := withLimit(ctx, r.cfg.ScoreTimeout)
	defer cancel()
	scores, err := scorer.Score(ctx, traces)
	notFinite := func(s trace.Score) bool { return math.IsNaN(s.Value) || math.IsInf(s.Value*weight, 0) }
	switch {
	case err != nil:
	case len(scores) != len(traces):
		err = fmt.Errorf("it gave %d scores for %d rollouts; give one for each", len(scores), len(traces))
	case slices.ContainsFunc(scores, notFinite):
		err = errors.New("it gave a value that is not a finite number")
	}
	if err != nil {
		return slices.Repeat([]trace.Score{ending.FailedScore(scorer.Name, err, redact.Secrets(err.Error()), weight == 0)}, len(traces))
	}
	named := make([]trace.Score, len(scores))
	for i, score := range scores {
		named[i] = trace.Score{Name: scorer.Name, Value: score.Value, Weight: weight, Note: score.Note}
	}
	return named
}
