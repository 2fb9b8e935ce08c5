package cli

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// rescoreGroups runs the group rewards on the whole group of each of these rollouts, and prints its members.
func (f *scoreFlags) rescoreGroups(cmd *cobra.Command, cfg rollout.Config, runner *rollout.Runner, rollouts []unscored) (outcome error) {
	seen := map[string]bool{}
	for _, r := range rollouts {
		if seen[r.id] {
			continue
		}
		group, pruned, err := groupOf(cfg.Store, r.id)
		if err != nil {
			return err
		}
		if !f.missing || lacksGroupScore(cfg, group) {
			if pruned > 0 {
				cmd.PrintErrf("warning: the group of %.8s is judged without %s that a prune removed\n", r.id, transcript.Count(pruned, "rollout"))
			}
			group, err = runner.ScoreGroup(cmd.Context(), group)
		}
		if err != nil {
			return err
		}
		for _, member := range group {
			seen[member.ID] = true
			if err := f.print(cmd, member); err != nil {
				return err
			}
			if len(member.ScoreErrors) > 0 {
				outcome = exitCode(1)
			}
		}
	}
	return outcome
}

// groupOf returns the rollouts that can be scored in the run and the group of this one, and counts the pruned.
func groupOf(store *storage.Store, id string) (group []trace.Summary, pruned int, _ error) {
	one, err := store.Summary(id)
	if err != nil || one.Group == "" {
		return []trace.Summary{one}, 0, err
	}
	for s, err := range store.List(storage.Filter{Run: one.Run, Group: one.Group, WithPruned: true}) {
		if err != nil {
			return nil, 0, err
		}
		switch {
		case s.Run != one.Run || !s.Sealed || !ending.Scorable(s.Ending) || ending.IsUnscored(s):
		case s.Tombstone != nil:
			pruned++
		default:
			group = append(group, s)
		}
	}
	return group, pruned, nil
}

func lacksGroupScore(cfg rollout.Config, group []trace.Summary) bool {
	for _, scorer := range cfg.GroupScorers {
		if slices.ContainsFunc(group, func(s trace.Summary) bool { return lacks(s, scorer.Name) }) {
			return true
		}
	}
	return false
}
