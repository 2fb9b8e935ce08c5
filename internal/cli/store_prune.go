package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/google/uuid"
	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

type pruneFlags struct {
	filterFlags
	dryRun bool
}

func pruneCommand() *cobra.Command {
	var f pruneFlags
	cmd := &cobra.Command{
		Use:   "prune [ID...]",
		Short: "Remove rollouts, and give their space back",
		Long: `Remove the sealed rollouts that are named or pass the filters, for good. Each
leaves a tombstone with its reward, so its siblings keep their advantages, and
neither --resume nor merge brings it back. It may be used beside a running server.`,
		Example: `  interpose prune --older-than 168h --dry-run
  interpose prune --run 3f2a --score 'monitor<0.2'`,
		RunE: f.prune,
	}
	f.registerForChange(cmd.Flags())
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "say how many would be removed, and change nothing")
	return cmd
}

func (f *pruneFlags) prune(cmd *cobra.Command, args []string) error {
	if len(args) == 0 && f.selectsAll() {
		return usagef("prune needs a filter, such as --run ID or --older-than 168h; 'interpose ls' with the same filter lists what it selects")
	}
	open := changeStore
	if f.dryRun {
		open = readStore
	}
	store, err := open(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	filter, err := f.filter(cmd, store)
	if err != nil {
		return err
	}
	if filter.IDs, err = resolveIDs(store, args); err != nil {
		return err
	}
	// A rollout is sealed before it is scored.
	awaitsScores := func(s trace.Summary) bool {
		return len(s.Scores)+len(s.ScoreErrors) == 0 && s.Run != "" && run.IsGoing(store, s.Run)
	}
	removeKept := func(id string) {
		if uuid.Validate(id) != nil {
			return // no Runner made it
		}
		if err := workspace.Remove(filepath.Join(keptWorkspaces(dbPath(cmd)), id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			cmd.PrintErrln(transcript.Escape("could not remove a kept workspace: " + err.Error()))
		}
	}
	pruned, err := store.Prune(cmd.Context(), filter, storage.PruneOptions{DryRun: f.dryRun, Spare: awaitsScores, OnRemoved: removeKept})
	if err != nil {
		return fmt.Errorf("%w; %s had been removed", err, transcript.Count(pruned.Removed, "rollout"))
	}
	f.report(cmd, pruned)
	return store.Close()
}

func (f *pruneFlags) report(cmd *cobra.Command, pruned storage.Pruned) {
	removed := transcript.Count(pruned.Removed, "rollout")
	if f.dryRun {
		fmt.Fprintln(cmd.OutOrStdout(), "would remove", removed)
	} else {
		fmt.Fprintf(cmd.OutOrStdout(), "removed %s, and gave back %s\n", removed, humanize.Bytes(uint64(pruned.Freed)))
	}
	kept := func(count int, why string) {
		if count > 0 {
			cmd.PrintErrf("kept %s: %s\n", transcript.Count(count, "rollout"), why)
		}
	}
	kept(pruned.Open, "still open")
	kept(pruned.Forked, "a fork that stays was made from each")
	kept(pruned.Spared, "not yet scored, in a run that is going")
	if pruned.Unused > 0 {
		cmd.PrintErrf("%s will be used again. A store that the first release made shrinks only once a prune finds nothing recording in it.\n",
			humanize.Bytes(uint64(pruned.Unused)))
	}
}
