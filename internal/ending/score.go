package ending

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// Scorable reports whether the policy had its chance. It did if it ran out of time or
// tokens: what it had achieved by then counts.
func Scorable(end trace.Ending) bool {
	return end.Status != trace.Failed && end.Status != trace.Interrupted
}

// FailedScore returns what is recorded of a scorer that failed with err. message is
// the error's text, without secrets. metric says that the scorer has the weight 0.
func FailedScore(name string, err error, message string, metric bool) trace.Score {
	score := trace.Score{Name: name, Error: cmp.Or(message, "failed")}
	switch {
	case metric:
		score.Fault = trace.MetricFault
	case IsBystander(err):
		score.Fault = trace.BystanderFault
	}
	return score
}

// Priced returns scores with the fixed reward for a scorer's fault, if there is such
// a price and one of them is a fault that it is for.
func Priced(scores []trace.Score, price *float64) []trace.Score {
	priceable := func(s trace.Score) bool { return s.Error != "" && s.Fault == "" }
	if price == nil || !slices.ContainsFunc(scores, priceable) {
		return scores
	}
	return append(scores, trace.Score{Name: trace.FaultScore, Value: *price})
}

// ScoresStand reports whether a rollout's reward is the sum of its scores, so that any
// scorer that failed had the weight 0.
func ScoresStand(s trace.Summary) bool {
	_, priced := s.Scores[trace.FaultScore]
	return s.Reward != nil && s.FixedReward == nil && !priced
}

// SealScore names the score that a trainer gives with its seal.
const SealScore = "reward"

const unclaimed = "the trainer's seal never came: "

// UnclaimedScore stands for the reward that a trainer's seal would have brought. It
// keeps the scores so far, which may be a part, from being taken for the reward.
func UnclaimedScore(reason string) trace.Score {
	return trace.Score{Name: SealScore, Error: unclaimed + reason}
}

// IsUnclaimed reports whether a rollout has an [UnclaimedScore] that nothing has lifted.
func IsUnclaimed(s trace.Summary) bool { return strings.HasPrefix(s.ScoreErrors[SealScore], unclaimed) }

const unscored = "the environment has not scored it"

// UnscoredScore stands for an environment's scores from the seal until they are stored.
// Nothing prices it, since the policy has no part in it.
func UnscoredScore(name string) trace.Score {
	return trace.Score{Name: name, Error: unscored, Fault: trace.BystanderFault}
}

// IsUnscored reports whether a rollout has an [UnscoredScore] that nothing has lifted.
func IsUnscored(s trace.Summary) bool { return hasError(s, unscored) }

const waiting = "waiting for the rest of its group"

// WaitingScore is like [UnscoredScore], for a score that is given to a whole group at once.
func WaitingScore(name string) trace.Score {
	return trace.Score{Name: name, Error: waiting, Fault: trace.BystanderFault}
}

// IsWaiting reports whether a rollout has a [WaitingScore] that nothing has lifted.
func IsWaiting(s trace.Summary) bool { return hasError(s, waiting) }

func hasError(s trace.Summary, text string) bool {
	return slices.Contains(slices.Collect(maps.Values(s.ScoreErrors)), text)
}
