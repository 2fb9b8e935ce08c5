package cli

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/trace"
)

// tally sums up rollouts. Its size does not grow with their number.
type tally struct {
	count, rewarded, faults, tokens int
	bystanders, priced, discarded   int
	rewardSum                       float64
	statuses                        map[trace.Status]int
	causes                          map[trace.Cause]int
	interventions                   map[string]int
	scored                          map[string]bool // by the score's name
	passes                          passTally
}

// newTally returns one for a run with n rollouts of each task.
func newTally(n int, passReward float64) tally {
	return tally{
		statuses: map[trace.Status]int{}, causes: map[trace.Cause]int{}, interventions: map[string]int{}, scored: map[string]bool{},
		passes: passTally{n: n, passReward: passReward, open: map[int]attempts{}, finished: map[attempts]int{}},
	}
}

func (t *tally) add(result run.Result) {
	s := result.Summary
	t.passes.add(result.Index, s.Reward)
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
	if s.Bystander {
		t.bystanders++
	}
	if s.Reward != nil && s.Status != trace.Terminated && !ending.ScoresStand(s) {
		t.priced++
	}
	t.discarded += int(s.Metrics["discarded_samples"])
	for name, n := range s.Interventions {
		t.interventions[name] += n
	}
	if s.Reward != nil {
		t.rewarded++
		t.rewardSum += *s.Reward
	}
}

func (t *tally) meanReward() string {
	if t.rewarded == 0 {
		return "none"
	}
	return fmt.Sprintf("%.3f", t.rewardSum/float64(t.rewarded))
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
	counted := func(name string, n int, noun, remark string) {
		if n > 0 {
			row(name, transcript.Count(n, noun)+remark)
		}
	}
	counted("bystanders", t.bystanders, "rollout", " failed for a neighbour's doing")
	counted("scorer faults", t.faults, "rollout", "")
	counted("priced", t.priced, "rollout", " got the reward of --failure-reward")
	counted("discarded", t.discarded, "sample", " that the model server could not parse")
	row("mean reward", fmt.Sprintf("%s (%d of %d have a reward)", t.meanReward(), t.rewarded, t.count))
	if !r.severalTurns {
		row("passes", t.passes.String())
	}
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
