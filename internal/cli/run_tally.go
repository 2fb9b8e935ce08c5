package cli

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/trace"
)

// tally sums up rollouts. The zero value is empty.
type tally struct {
	count, rewarded, faults, tokens int
	rewardSum                       float64
	statuses                        map[trace.Status]int
	causes                          map[trace.Cause]int
	interventions                   map[string]int
	rewards                         map[string][]float64 // by group
	scored                          map[string]bool      // by the score's name
}

func (t *tally) add(s trace.Summary) {
	if t.count == 0 {
		t.statuses, t.causes = map[trace.Status]int{}, map[trace.Cause]int{}
		t.interventions, t.rewards = map[string]int{}, map[string][]float64{}
		t.scored = map[string]bool{}
	}
	for name := range s.Scores {
		t.scored[name] = true
	}
	t.count++
	t.tokens += s.Usage.CompletionTokens
	t.statuses[s.Status]++
	if s.Status == trace.Failed {
		t.causes[s.Cause]++
	}
	if len(s.ScoreErrors) > 0 {
		t.faults++
	}
	for name, n := range s.Interventions {
		t.interventions[name] += n
	}
	if s.Reward != nil {
		t.rewarded++
		t.rewardSum += *s.Reward
		t.rewards[s.Group] = append(t.rewards[s.Group], *s.Reward)
	}
}

func (t *tally) meanReward() string {
	if t.rewarded == 0 {
		return "none"
	}
	return fmt.Sprintf("%.3f", t.rewardSum/float64(t.rewarded))
}

// passAt estimates the chance that one of k rollouts of a task passes, without
// bias: 1 - C(n-c, k)/C(n, k) for c passes among n, averaged over the groups that
// have k rewards or more. A rollout with no reward is neither a pass nor a miss.
func (t *tally) passAt(k int, passReward float64) (chance float64, groups int) {
	for _, rewards := range t.rewards {
		n, misses := len(rewards), 0
		if n < k {
			continue
		}
		for _, reward := range rewards {
			if reward < passReward {
				misses++
			}
		}
		allMiss := 1.0
		for i := range k {
			allMiss *= float64(max(misses-i, 0)) / float64(n-i)
		}
		chance += 1 - allMiss
		groups++
	}
	return chance / float64(max(groups, 1)), groups
}

// passes lists pass@k for the powers of two up to the size of a group, and for that size.
func (t *tally) passes(passReward float64) string {
	size := 0
	for _, rewards := range t.rewards {
		size = max(size, len(rewards))
	}
	var parts []string
	for k := 1; k <= size; k = min(2*k, max(size, k+1)) {
		chance, groups := t.passAt(k, passReward)
		part := fmt.Sprintf("pass@%d %.3f", k, chance)
		if groups < len(t.rewards) {
			part += fmt.Sprintf(" (%d of %d tasks)", groups, len(t.rewards))
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ", ")
}

func (r *report) summary(out io.Writer, took time.Duration) {
	t := &r.tally
	row := func(name, value string) {
		if value != "" {
			fmt.Fprintf(out, "%-14s %s\n", name, value)
		}
	}
	fmt.Fprintln(out)
	row("run", r.run)
	row("rollouts", fmt.Sprintf("%d of %d in %v", t.count, r.total, took.Round(100*time.Millisecond)))
	row("statuses", counts(t.statuses))
	row("failures", counts(t.causes))
	if t.faults > 0 {
		row("scorer faults", transcript.Count(t.faults, "rollout"))
	}
	row("mean reward", fmt.Sprintf("%s (%d of %d have a reward)", t.meanReward(), t.rewarded, t.count))
	row("passes", t.passes(r.passReward))
	row("interventions", counts(t.interventions))
	if flagText(r.cmd, "keep") == "true" {
		row("workspaces", keptWorkspaces(dbPath(r.cmd)))
	}
	row("read them", "interpose view"+dbOption(r.cmd))
}

// warnOfIdleWeights finds a mistyped --weight. Scorers name their scores only as they give them.
func (r *report) warnOfIdleWeights() {
	log := logger(r.cmd)
	for _, pair := range flagValues(r.cmd.Flag("weight")) {
		if name, _, _ := strings.Cut(pair, "="); len(r.tally.scored) > 0 && !r.tally.scored[name] {
			log.Warn().Msgf("--weight %s had no effect: no score is named %s", pair, name)
		}
	}
}

func counts[K ~string](m map[K]int) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		parts = append(parts, fmt.Sprintf("%d %s", m[key], oneLine(string(key), 80)))
	}
	return strings.Join(parts, ", ")
}
