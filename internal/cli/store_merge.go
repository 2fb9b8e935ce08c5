package cli

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/storage"
)

func verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify [ID...]",
		Short: "Check that no rollout has changed since its seal",
		Long: `Read each rollout, compare it with the digest stored at its seal, and name those
that were altered or are damaged. The exit code is 1 if there are any.`,
		RunE: verifyStore,
	}
}

func verifyStore(cmd *cobra.Command, args []string) error {
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	ids, err := resolveIDs(store, args)
	if err != nil {
		return err
	}
	var intact, open, altered int
	for verdict, err := range store.Verify(ids...) {
		if err == nil {
			err = cmd.Context().Err()
		}
		switch {
		case err != nil:
			return err
		case verdict.Problem != "":
			altered++
			fmt.Fprintln(cmd.OutOrStdout(), transcript.Escape(verdict.ID+": "+verdict.Problem))
		case verdict.Sealed:
			intact++
		default:
			open++
		}
	}
	fmt.Fprintf(cmd.OutOrStdout(), "%s intact, %d altered, %d still open\n", transcript.Count(intact, "rollout"), altered, open)
	if altered > 0 {
		return exitCode(1)
	}
	return nil
}

func mergeCommand() *cobra.Command {
	var recoverFirst bool
	cmd := &cobra.Command{
		Use:   "merge STORE...",
		Short: "Copy other stores into this one",
		Long: `Copy the runs, sealed rollouts and scores of each STORE into the store of --db,
which is created if need be. What is there already is not copied again, so a merge
may be repeated, also while the other stores are being written.`,
		Example: "  interpose merge --db all.db node-*.db",
		Args:    cobra.MinimumNArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return mergeStores(cmd, args, recoverFirst) },
	}
	cmd.Flags().BoolVar(&recoverFirst, "recover", false, "first seal as interrupted, in each STORE, the rollouts whose process has died")
	return cmd
}

func mergeStores(cmd *cobra.Command, paths []string, recoverFirst bool) error {
	// A wrong name is better found before anything is written.
	for _, path := range paths {
		if _, err := os.Stat(path); err != nil {
			return usageError{err}
		}
		from, err := storage.Open(path, storage.Options{ReadOnly: !recoverFirst})
		if err != nil {
			return err
		}
		if err := from.Close(); err != nil {
			return err
		}
	}
	store, err := storage.Open(dbPath(cmd), storage.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	refused := 0
	for _, path := range paths {
		merged, err := mergeStore(cmd, store, path)
		if err != nil {
			return fmt.Errorf("merge %s: %w", path, err)
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%s: added %s and %s; %d there already\n",
			path, transcript.Count(merged.Added, "rollout"), transcript.Count(merged.Scores, "score"), merged.Present)
		if merged.Pruned > 0 {
			cmd.PrintErrf("%s: left out %s that this store has pruned\n", path, transcript.Count(merged.Pruned, "rollout"))
		}
		if merged.Open > 0 {
			cmd.PrintErrf("%s: left out %s still open; merge again later, or with --recover if their process has died\n",
				path, transcript.Count(merged.Open, "rollout"))
		}
		for _, verdict := range merged.Refused {
			cmd.PrintErrln(transcript.Escape(fmt.Sprintf("%s: left out %s: %s", path, verdict.ID, verdict.Problem)))
			refused++
		}
	}
	if err := store.Close(); err != nil || refused == 0 {
		return err
	}
	return exitCode(1)
}

func mergeStore(cmd *cobra.Command, into *storage.Store, path string) (storage.Merged, error) {
	from, err := storage.Open(path, storage.Options{ReadOnly: true})
	if err != nil {
		return storage.Merged{}, err
	}
	defer from.Close()
	return into.Merge(cmd.Context(), from)
}
