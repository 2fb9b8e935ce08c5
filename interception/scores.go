package interception

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/redact"
	"github.com/interpose/interpose/internal/timelimit"
	"github.com/interpose/interpose/trace"
)

// scoreTimeout bounds the environment's Score, where the seal runs it.
const scoreTimeout = 10 * time.Minute

// Rollout returns what the rollout's events know of it, for [Environment.Score].
func (s *Session) Rollout() *Rollout { return s.rollout }

// Release frees a sealed rollout's state. It is needed only with [Options.ScoredByCaller].
func (s *Session) Release() { s.endRollout() }

// environmentScores reports whether the environment is to score the rollout, which has its ending.
func (s *Session) environmentScores() bool {
	return s.server.env != nil && s.server.env.Score != nil && ending.Scorable(*s.ended())
}

// storeBeforeSeal stores what keeps a reader from taking a part of the reward for all of
// it: the sums of the turns' rewards, and stand-ins for the environment's scores.
func (s *Session) storeBeforeSeal() error {
	var scores []trace.Score
	if !s.opts.ScoredByCaller && ending.Scorable(*s.ended()) {
		scores = (&trace.Trace{Receipts: s.rewarded}).CreditScores()
		if env := s.server.env; env != nil {
			for _, scorer := range env.GroupScorers {
				scores = append(scores, ending.WaitingScore(scorer.Name))
			}
		}
	}
	if s.environmentScores() {
		scores = append(scores, ending.UnscoredScore(s.server.env.ScoreName))
	}
	if len(scores) == 0 {
		return nil
	}
	return s.server.cfg.Store.AddScores(s.ID(), scores...)
}

// scoreAfterSeal has the environment score the rollout, unless the caller will.
func (s *Session) scoreAfterSeal(ctx context.Context, sealed trace.Summary) (trace.Summary, error) {
	if s.opts.ScoredByCaller && s.environmentScores() {
		return sealed, nil
	}
	defer s.Release()
	if !s.environmentScores() {
		return sealed, nil
	}
	store, env := s.server.cfg.Store, s.server.env
	t, err := store.Trace(s.ID())
	if err != nil {
		return sealed, err
	}
	limited, cancel := timelimit.With(ctx, scoreTimeout)
	defer cancel()
	scores, err := env.Score(limited, s.rollout, t)
	if ctx.Err() != nil {
		return sealed, nil //nolint:nilerr // the rollout is sealed, and has no reward
	}
	if err == nil {
		scores, err = completed(scores, env.ScoreName, sealed)
	}
	if err != nil {
		scores = []trace.Score{ending.FailedScore(env.ScoreName, err, redact.Secrets(err.Error(), s.key), false)}
	}
	if price, priced := s.server.cfg.FailureRewards["scorer"]; priced {
		scores = ending.Priced(scores, &price)
	}
	if err := store.AddScores(s.ID(), scores...); err != nil {
		return sealed, fmt.Errorf("store the scores of %s: %w", s.ID(), err)
	}
	return store.Summary(s.ID())
}

// completed checks an environment's scores, and sees to it that one has the main name:
// only that lifts the stand-in.
func completed(scores []trace.Score, main string, before trace.Summary) ([]trace.Score, error) {
	named := false
	for _, score := range scores {
		_, taken := before.Scores[score.Name]
		switch sum := score.Value + score.Weight; {
		case score.Name == "" || math.IsNaN(sum) || math.IsInf(sum, 0):
			return nil, fmt.Errorf("score %q is %v: a score needs a name and a finite value", score.Name, score.Value)
		case taken:
			return nil, fmt.Errorf("two scores are named %q, and one would hide the other", score.Name)
		}
		named = named || score.Name == main
	}
	if !named {
		scores = append(scores, trace.Score{Name: main})
	}
	return scores, nil
}
