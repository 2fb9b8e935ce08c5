package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/storage"
)

func storeCommands() []*cobra.Command {
	return []*cobra.Command{lsCommand(), showCommand(), diffCommand(), verifyCommand(), mergeCommand(), pruneCommand()}
}

// readStore opens the store of --db for reading.
func readStore(cmd *cobra.Command) (*storage.Store, error) {
	store, err := storage.Open(dbPath(cmd), storage.Options{ReadOnly: true})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, usagef("there is no store at %s; name one with --db, or record one with 'interpose run'", dbPath(cmd))
	}
	if err != nil {
		return nil, usageError{err}
	}
	return store, nil
}

// changeStore opens the store of --db for writing, but makes none where there is none.
func changeStore(cmd *cobra.Command) (*storage.Store, error) {
	reader, err := readStore(cmd)
	if err != nil {
		return nil, err
	}
	reader.Close()
	return storage.Open(dbPath(cmd), storage.Options{})
}

// resolveIDs returns the rollouts that these IDs or prefixes name.
func resolveIDs(store *storage.Store, prefixes []string) (ids []string, err error) {
	for _, prefix := range prefixes {
		id, err := store.Resolve(prefix)
		if errors.Is(err, storage.ErrNotFound) {
			return nil, fmt.Errorf("%w; 'interpose ls' lists the rollouts", err)
		}
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, nil
}

func showCommand() *cobra.Command {
	var opts transcript.Options
	color := "auto"
	cmd := &cobra.Command{
		Use:   "show [ID...]",
		Short: "Print a rollout's transcript",
		Long: `Print the conversation as the model saw it, with each intervention marked by ◆.
An ID may be cut to a unique prefix. Without one, the newest rollout is shown.`,
		Example: "  interpose show 3f2a\n  interpose show --full --color always 3f2a | less -R",
		RunE: func(cmd *cobra.Command, args []string) error {
			if !slices.Contains([]string{"auto", "always", "never"}, color) {
				return usagef("--color: %q is not auto, always or never", color)
			}
			opts.Color = color == "always" || color == "auto" && wantsColor(cmd.OutOrStdout())
			store, err := readStore(cmd)
			if err != nil {
				return err
			}
			defer store.Close()
			return show(cmd.OutOrStdout(), store, args, opts)
		},
	}
	cmd.Flags().BoolVar(&opts.Full, "full", false, "print long texts whole")
	cmd.Flags().StringVar(&color, "color", color, "`WHEN` to use colour: auto, always or never")
	return cmd
}

func wantsColor(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
}

func show(out io.Writer, store *storage.Store, prefixes []string, opts transcript.Options) error {
	ids, err := resolveIDs(store, prefixes)
	if err != nil {
		return err
	}
	if len(ids) == 0 {
		for newest, err := range store.List(storage.Filter{Descending: true, Limit: 1}) {
			if err != nil {
				return err
			}
			ids = []string{newest.ID}
		}
	}
	if len(ids) == 0 {
		return errors.New("the store has no rollouts yet")
	}
	for i, id := range ids {
		t, err := store.Trace(id)
		if err != nil {
			return err
		}
		if i > 0 {
			fmt.Fprint(out, "\n\n")
		}
		if err := transcript.Write(out, t, opts); err != nil {
			return err
		}
	}
	return nil
}
