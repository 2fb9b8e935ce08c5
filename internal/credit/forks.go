package credit

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// ErrNotOfRun is returned for a run that has no fork of the rollout.
var ErrNotOfRun = errors.New("that run has no fork of the rollout")

// fork is what is needed of one. A tombstone has all of it.
type fork struct {
	kind
	id, run, seed string
	turn          int
	reward        *float64
	open          bool
	// sampled is false if the rollout was over when its turns had been replayed. Then no model had a part in it.
	sampled bool
}

// kind is shared by the forks whose rewards may be averaged.
type kind struct{ conditions, version string }

func (k kind) takes(f fork) bool {
	return f.conditions == k.conditions && (f.version == k.version || !f.sampled)
}

// Measure returns the credit that the stored forks of parent give. Only forks of one kind count:
// that of the run with this name or, if the name is empty, the one most like parent.
func Measure(store *storage.Store, parent *trace.Trace, runName string) (Credit, error) {
	forks, err := readForks(store, parent)
	if err != nil {
		return Credit{}, err
	}
	conditions, _ := run.DrawnUnder(parent.Summary)
	own := kind{conditions, parent.ModelVersion}
	chosen, found := choose(forks, own, runName)
	if !found && runName != "" {
		return Credit{}, ErrNotOfRun
	}

	rewards, counted, leftOut := gather(forks, chosen)
	c := Credit{ID: parent.ID, ModelVersion: chosen.version, Values: addEnding(estimate(rewards), parent), Warnings: leftOut, Counted: counted}
	if found && own.conditions != "" && chosen.conditions != own.conditions {
		c.Warnings = append(c.Warnings, "the forks that count were made with another model or other settings than the rollout")
	}
	if chosen.version != "" && own.version != "" && chosen.version != own.version {
		c.Warnings = append(c.Warnings, fmt.Sprintf("the forks that count are of model version %q, and the rollout is of %q", chosen.version, own.version))
	}
	return c, nil
}

// readForks returns those of parent, oldest first and without its replays.
func readForks(store *storage.Store, parent *trace.Trace) ([]fork, error) {
	var forks []fork
	last := len(parent.Replies())
	for s, err := range store.List(storage.Filter{ForkedFrom: parent.ID, WithPruned: true}) {
		if err != nil {
			return nil, err
		}
		f := fork{id: s.ID, run: s.Run, turn: s.ForkedFrom.Turn, reward: s.Reward, open: !s.Sealed, sampled: s.Turns > 0}
		f.version = s.ModelVersion
		f.conditions, f.seed = run.DrawnUnder(s)
		if f.conditions == "" && f.turn == last && !f.sampled {
			continue // a replay
		}
		// A fork of format 1, or of a Go program, is known to be like those of its own run only.
		f.conditions = cmp.Or(f.conditions, "run "+s.Run)
		forks = append(forks, f)
	}
	return forks, nil
}

// choose returns the kind that is to count. It prefers, in this order: one that measures
// some change, the rollout's own conditions, its own model version, more turns, and the newest.
func choose(forks []fork, own kind, runName string) (best kind, found bool) {
	var bestRank []bool
	var bestTurns int
	tried := map[kind]bool{}
	for _, f := range slices.Backward(forks) {
		if tried[f.kind] || (runName != "" && f.run != runName) {
			continue
		}
		tried[f.kind] = true
		turns, changes, sampled := coverage(forks, f.kind)
		rank := []bool{changes, sampled, f.conditions == own.conditions, f.version == own.version}
		if !found || cmp.Or(slices.CompareFunc(rank, bestRank, trueIsMore), turns-bestTurns) > 0 {
			best, bestRank, bestTurns, found = f.kind, rank, turns, true
		}
	}
	return best, found
}

func trueIsMore(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// coverage counts the turns at which forks of a kind have a reward. It also reports
// whether any two of those are neighbours, and whether any of the forks sampled.
func coverage(forks []fork, k kind) (turns int, changes, sampled bool) {
	rewarded := map[int]bool{}
	for _, f := range forks {
		if k.takes(f) && f.reward != nil {
			rewarded[f.turn] = true
			changes = changes || rewarded[f.turn-1] || rewarded[f.turn+1]
			sampled = sampled || f.sampled
		}
	}
	return len(rewarded), changes, sampled
}

// gather returns the rewards that count at each turn, the IDs of their forks, and a sentence for each reason why some forks do not.
func gather(forks []fork, chosen kind) (rewards map[int][]float64, counted map[int][]string, leftOut []string) {
	// The forks that finish first are the short ones, so a turn has no value until all have.
	running := map[int]bool{}
	for _, f := range forks {
		running[f.turn] = running[f.turn] || (f.open && f.conditions == chosen.conditions)
	}
	type draw struct {
		turn int
		seed string
	}
	drawn := map[draw]bool{}
	var reasons []string
	counts := map[string]int{}
	rewards, counted = map[int][]float64{}, map[int][]string{}
	for _, f := range forks {
		var reason string
		switch {
		case f.conditions != chosen.conditions:
			reason = "made with another model or other settings"
		case !chosen.takes(f):
			reason = fmt.Sprintf("of another model version than %q", chosen.version)
		case running[f.turn]:
			reason = "at a turn where some are still running"
		case f.reward == nil:
			reason = "without a reward"
		case f.seed != "" && f.sampled && drawn[draw{f.turn, f.seed}]:
			reason = "with the seed of an earlier one; give another seed for more"
		}
		if _, listed := rewards[f.turn]; !listed && chosen.takes(f) {
			rewards[f.turn] = nil
		}
		if reason == "" {
			drawn[draw{f.turn, f.seed}] = true
			rewards[f.turn] = append(rewards[f.turn], *f.reward)
			counted[f.turn] = append(counted[f.turn], f.id)
			continue
		}
		if counts[reason] == 0 {
			reasons = append(reasons, reason)
		}
		counts[reason]++
	}
	leftOut = []string{}
	for _, reason := range reasons {
		leftOut = append(leftOut, fmt.Sprintf("left out %s %s", transcript.Count(counts[reason], "fork"), reason))
	}
	return rewards, counted, leftOut
}

// addEnding adds the turn at which an interceptor ended parent, if the turn before it has a value.
func addEnding(values []Value, parent *trace.Trace) []Value {
	if len(values) == 0 || parent.FixedReward == nil {
		return values
	}
	before := values[len(values)-1]
	turn := len(parent.Replies()) + 1
	if before.Turn != turn-1 || before.Value == nil || !slices.Contains(TurnOfNodes(parent), turn) {
		return values
	}
	reward := *parent.FixedReward
	// It is tested as if it had been forked as often as the turn before. Each such fork would have this reward.
	rewards := slices.Repeat([]float64{reward}, before.Forks)
	return appendValue(values, Value{Turn: turn, Value: &reward, StdErr: new(0.0), Low: &reward, High: &reward, Ending: true, rewards: rewards})
}
