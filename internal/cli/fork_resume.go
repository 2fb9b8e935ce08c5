package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/storage"
)

// reopen finds the run of forks to resume. It makes spec finish that run, and gives cmd its flags.
// arg is the command's argument, if it has one: a rollout, or the RUN of "--resume RUN".
func (f *forkFlags) reopen(cmd *cobra.Command, spec *run.Spec, arg string) error {
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	name, parentID := f.resume, ""
	if arg != "" {
		parentID, err = store.Resolve(arg)
	}
	if errors.Is(err, storage.ErrNotFound) && name == latestRun {
		name, err = arg, nil
	}
	if err != nil {
		return err
	}
	name, record, err := findForkRun(store, name, parentID)
	if err != nil {
		return err
	}

	if err := spec.ForkAgain(store, record); err != nil {
		return err
	}
	if cmd.Flag("turn").Changed {
		parent, err := run.ReadParent(store, record.Spec.Forks.ID)
		if err != nil {
			return err
		}
		if err := spec.ForkAt(parent, f.turns); err != nil {
			return err
		}
	}
	if err := spec.Resume(name, record); err != nil {
		return err
	}
	return restoreFlags(cmd, store, record)
}

// findForkRun returns the run with this name, or the latest, among those that fork the rollout
// with this ID. With no ID, it looks among all that fork.
func findForkRun(store *storage.Store, name, parentID string) (string, run.Record, error) {
	var names []string
	if name == latestRun {
		runs, err := store.Runs()
		if err != nil {
			return "", run.Record{}, err
		}
		for _, stored := range runs {
			names = append(names, stored.ID)
		}
	} else {
		whole, err := resolveRun(store, name)
		if err != nil {
			return "", run.Record{}, err
		}
		names = []string{whole}
	}
	for _, name := range names {
		record, err := run.ReadRecord(store, name)
		if err != nil {
			return "", run.Record{}, err
		}
		if forks := record.Spec.Forks; forks != nil && (parentID == "" || forks.ID == parentID) {
			return name, record, nil
		}
	}
	return "", run.Record{}, usagef("--resume: found no such run of forks; 'interpose ls --runs' lists the runs")
}
