package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/ending"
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
	if name := emptyFilter(cmd, args); name != "" {
		return usagef("%s is empty, which would select every rollout: give it a value, or leave it out", name)
	}
	// To open the store for writing upgrades it, and seals what a crash left open. So the choice is made first.
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer func() { store.Close() }()
	filter, err := f.filter(cmd, store)
	if err != nil {
		return err
	}
	if filter.IDs, err = resolveIDs(store, args); err != nil {
		return err
	}
	needed, err := findNeeded(store)
	if err != nil {
		return err
	}
	if !f.dryRun {
		store.Close()
		writer, err := changeStore(cmd)
		if err != nil {
			return err
		}
		store = writer
	}

	kept := map[string]int{}
	spare := func(s trace.Summary) bool {
		why := needed.why(store, s)
		kept[why]++
		return why != ""
	}
	pruned, err := store.Prune(cmd.Context(), filter, storage.PruneOptions{DryRun: f.dryRun, Spare: spare})
	if err == nil && !f.dryRun {
		err = removeWorkspaces(cmd, store)
	}
	if err != nil {
		return fmt.Errorf("%w; %s had been removed", err, transcript.Count(pruned.Removed, "rollout"))
	}
	kept[stillOpen] += pruned.Open
	kept[hasFork] += pruned.Forked
	f.report(cmd, pruned, kept)
	return store.Close()
}

// emptyFilter names a filter or an ID that was given with no value, as by a shell variable that is not set.
func emptyFilter(cmd *cobra.Command, ids []string) (name string) {
	isEmpty := func(value string) bool { return strings.TrimSpace(value) == "" }
	if slices.ContainsFunc(ids, isEmpty) {
		return "an ID"
	}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		_, isNumber := flag.Value.(rewardBound)
		values := flagValues(flag)
		if flag.Annotations[notFromTopLevel] != nil && !isNumber && (len(values) == 0 || slices.ContainsFunc(values, isEmpty)) {
			name = "--" + flag.Name
		}
	})
	return name
}

// Why a rollout that is selected stays.
const (
	stillOpen    = "still open"
	hasFork      = "a fork that stays was made from each"
	awaitsScores = "not yet scored, in a run that is going"
)

// needed is what was in use when the prune began.
type needed struct {
	open, parents map[string]bool
	isRecording   bool
}

// findNeeded takes no filter, since an open rollout may pass one only once it has been sealed.
func findNeeded(store *storage.Store) (n needed, err error) {
	n.open = map[string]bool{}
	for summary, err := range store.List(storage.Filter{Statuses: []trace.Status{trace.Open}}) {
		if err != nil {
			return n, err
		}
		n.open[summary.ID] = true
	}
	if n.parents, err = run.Parents(store); err != nil {
		return n, err
	}
	n.isRecording, err = store.IsRecording()
	return n, err
}

// why returns the reason to keep a sealed rollout, or "". A rollout is sealed before it is scored.
func (n needed) why(store *storage.Store, s trace.Summary) string {
	switch {
	case n.open[s.ID]:
		return stillOpen
	case n.parents[s.ID]:
		return hasFork
	}
	isPromised := ending.IsUnscored(s) || ending.IsWaiting(s)
	hasNone := len(s.Scores)+len(s.ScoreErrors) == 0
	if isPromised && n.isRecording || (isPromised || hasNone) && s.Run != "" && run.IsGoing(store, s.Run) {
		return awaitsScores
	}
	return ""
}

// removeWorkspaces removes those that --keep kept for pruned rollouts, also of a prune that was killed.
func removeWorkspaces(cmd *cobra.Command, store *storage.Store) error {
	folder := keptWorkspaces(dbPath(cmd))
	entries, _ := os.ReadDir(folder) // there is none without --keep
	var ids []string
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	if len(ids) == 0 {
		return nil
	}
	for summary, err := range store.List(storage.Filter{IDs: ids, WithPruned: true}) {
		if err != nil {
			return err
		}
		if summary.Tombstone == nil {
			continue
		}
		if err := workspace.Remove(filepath.Join(folder, summary.ID)); err != nil {
			cmd.PrintErrln(transcript.Escape("could not remove a kept workspace: " + err.Error()))
		}
	}
	return nil
}

func (f *pruneFlags) report(cmd *cobra.Command, pruned storage.Pruned, kept map[string]int) {
	removed := transcript.Count(pruned.Removed, "rollout")
	if f.dryRun {
		fmt.Fprintln(cmd.OutOrStdout(), "would remove", removed)
	} else {
		fmt.Fprintf(cmd.OutOrStdout(), "removed %s, and gave back %s\n", removed, humanize.Bytes(uint64(pruned.Freed)))
	}
	for _, why := range []string{stillOpen, hasFork, awaitsScores} {
		if kept[why] > 0 {
			cmd.PrintErrf("kept %s: %s\n", transcript.Count(kept[why], "rollout"), why)
		}
	}
	if pruned.Unused > 0 {
		cmd.PrintErrf("%s will be used again. A store that the first release made shrinks only once a prune finds nothing recording in it.\n",
			humanize.Bytes(uint64(pruned.Unused)))
	}
}
