package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/files"
)

func diffCommand() *cobra.Command {
	var turn int
	cmd := &cobra.Command{
		Use:   "diff ID",
		Short: "Print what a tracked rollout did to its workspace, as a patch",
		Long: `Print a patch that 'git apply' takes. It leads from the workspace as the task's
setup left it to the workspace at the end, or after --turn K.

The rollout must have been run with --track-files. The exit code is 1 if a file is
left out because it was too large to keep.`,
		Example: "  interpose diff 3f2a91c0 | git apply\n  interpose diff 3f2a91c0 --turn 4",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := readStore(cmd)
			if err != nil {
				return err
			}
			defer store.Close()
			ids, err := resolveIDs(store, args)
			if err != nil {
				return err
			}
			t, err := store.Trace(ids[0])
			if err != nil {
				return err
			}
			switch turns := len(t.Replies()); {
			case len(t.Files) == 0:
				return usagef("the files of rollout %.8s were not tracked; run it with --track-files", t.ID)
			case !cmd.Flags().Changed("turn"):
				turn = turns
			case turn < 0 || turn > turns:
				return usagef("--turn must be from 0 to %d, the number of turns that rollout %.8s has", turns, t.ID)
			}
			lacking, err := files.Patch(cmd.OutOrStdout(), t.Files, turn, store.Contents)
			if err == nil && len(lacking) > 0 {
				err = fmt.Errorf("the patch leaves out what was too large to keep: %.200q", lacking[:min(len(lacking), 20)])
			}
			return err
		},
	}
	cmd.Flags().IntVar(&turn, "turn", 0, "stop after the calls of turn `K` (default: the end)")
	return cmd
}
