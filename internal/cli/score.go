package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// scoreFlags are the flags of "interpose score".
type scoreFlags struct {
	filterFlags
	scoring              scoringFlags
	source               string
	check, missing, json bool
}

func scoreCommand() *cobra.Command {
	var f scoreFlags
	cmd := &cobra.Command{
		Use:   "score [ID...]",
		Short: "Score stored rollouts again, or import scores",
		Long: `Add scores to stored rollouts: those named, those of the filters, or else all. The
latest score of each name counts toward the reward, and nothing replaces the
reward of a Terminate. Rollouts that failed or were interrupted are passed over.

With no --scorer, or with --recheck, each task's check is run again, on the workspace
that --keep kept. Weights and the check's sandbox are those of each rollout's run,
unless given again.

--import reads lines such as {"id": "ROLLOUT", "name": "judge", "value": 0.5, "weight": 1}.`,
		Example: `  interpose score --scorer rewards.py
  interpose score --run 3f2a --scorer 'length=jq .turns' --weight length=-0.01
  interpose score --scorer monitor.py --missing
  interpose score --import scores.jsonl`,
		RunE: f.score,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.registerForChange(flags)
	flags.Lookup("run").Annotations = nil // this one has always been shared
	flags.BoolVar(&f.missing, "missing", false, "give only the scores that a rollout lacks, so that a scan which was stopped goes on")
	flags.StringVar(&f.source, "import", "", "add the scores in this JSON Lines `FILE`; - is stdin")
	flags.BoolVar(&f.check, "recheck", false, "run each task's check again, before the scorers")
	flags.BoolVar(&f.json, "json", false, "print one JSON line for each rollout")
	f.scoring.register(flags)
	var judging pflag.FlagSet
	new(interceptorFlags).register(&judging)
	flags.AddFlag(judging.Lookup("judge-url"))
	flags.AddFlag(judging.Lookup("judge-model"))
	flags.AddFlag(judging.Lookup("models"))
	return cmd
}

func (f *scoreFlags) score(cmd *cobra.Command, args []string) error {
	store, err := changeStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	if f.source != "" {
		if len(args) > 0 || !f.selectsAll() || f.check || f.missing {
			return usagef("--import names its own rollouts: give no IDs, filters, --missing or --recheck with it")
		}
		return f.importScores(cmd, store)
	}

	scorers, closeScorers, err := loadScorers(cmd, f.scoring.specs)
	if err != nil {
		return err
	}
	defer closeScorers()
	f.check = f.check || len(scorers) == 0
	byRun, err := f.choose(cmd, store, args, scorers)
	if err != nil {
		return usageError{err}
	}
	if len(byRun) == 0 {
		fmt.Fprintln(cmd.ErrOrStderr(), "There is no rollout to score.")
	}
	cfg := rollout.Config{Store: store, Keep: keptWorkspaces(dbPath(cmd)), KeepGroupScores: f.missing}
	for _, s := range scorers {
		if f.missing {
			s = s.onlyMissing()
		}
		s.addTo(&cfg)
	}
	var outcome error
	for _, runID := range slices.Sorted(maps.Keys(byRun)) {
		err := f.scoreRun(cmd, cfg, runID, byRun[runID])
		if _, reported := errors.AsType[exitCode](err); err != nil && !reported {
			return err
		}
		outcome = cmp.Or(outcome, err)
	}
	return outcome
}

// unscored is a rollout to score. check says whether to run its task's check too.
type unscored struct {
	id    string
	check bool
}

// choose returns the rollouts to score, by their run.
func (f *scoreFlags) choose(cmd *cobra.Command, store *storage.Store, prefixes []string, scorers []scorer) (map[string][]unscored, error) {
	if len(prefixes) > 0 && f.Run != "" {
		return nil, errors.New("give IDs or --run, not both")
	}
	filter, err := f.filter(cmd, store)
	if err != nil {
		return nil, err
	}
	if filter.IDs, err = resolveIDs(store, prefixes); err != nil {
		return nil, err
	}
	if len(prefixes) == 0 && len(filter.Statuses) == 0 {
		filter.Statuses = []trace.Status{trace.Completed, trace.Terminated, trace.Truncated, trace.Timeout}
	}
	byRun := map[string][]unscored{}
	for summary, err := range store.List(filter) {
		if err != nil {
			return nil, err
		}
		next := unscored{summary.ID, f.check}
		if f.missing {
			next.check = f.check && lacksCheck(summary)
			if !next.check && !slices.ContainsFunc(scorers, func(s scorer) bool { return s.isMissing(summary) }) {
				continue
			}
		}
		byRun[summary.Run] = append(byRun[summary.Run], next)
	}
	return byRun, nil
}

func lacksCheck(summary trace.Summary) bool {
	task, err := tasks.Parse(summary.Task)
	return err == nil && task.Check != "" && lacks(summary, "check")
}

// scoreRun scores rollouts of one run with that run's weights and sandbox, unless
// others are given. In another sandbox a check that passed could fail.
func (f *scoreFlags) scoreRun(cmd *cobra.Command, cfg rollout.Config, runID string, rollouts []unscored) error {
	given := f.scoring
	var unset []*pflag.Flag
	var skip []string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Changed {
			unset = append(unset, flag)
		}
		if flag.Name != "weight" && (!f.check || !slices.Contains(checkFlags, flag.Name)) {
			skip = append(skip, flag.Name)
		}
	})
	defer func() { // for the next run
		f.scoring = given
		for _, flag := range unset {
			flag.Changed = false
		}
	}()
	record, err := run.ReadRecord(cfg.Store, runID)
	if err != nil && !errors.Is(err, storage.ErrNotFound) {
		return err
	}
	if err := restoreFlags(cmd, cfg.Store, record, skip...); err != nil {
		return err
	}
	if !f.check {
		f.scoring.sandbox = rollout.Sandbox{Kind: sandbox.None} // nothing will run in it
	}
	runner, err := f.scoring.newRunner(cmd, cfg)
	if err != nil {
		return err
	}
	err = f.rescore(cmd, runner, rollouts)
	if !runner.HasGroupScorers() || cmd.Context().Err() != nil {
		return err
	}
	return cmp.Or(f.rescoreGroups(cmd, cfg, runner, rollouts), err)
}

// checkFlags decide what a check finds when it runs.
var checkFlags = []string{"sandbox", "mount", "allow-host", "image", "container-engine", "container-arg", "score-timeout"}

func (f *scoreFlags) rescore(cmd *cobra.Command, runner *rollout.Runner, rollouts []unscored) error {
	ctx := cmd.Context()
	slots := make(chan struct{}, f.scoring.concurrency)
	var scoring sync.WaitGroup
	var mu sync.Mutex // guards the output and outcome
	var outcome error
	for _, r := range rollouts {
		if slots <- struct{}{}; ctx.Err() != nil {
			break
		}
		scoring.Go(func() {
			defer func() { <-slots }()
			summary, err := runner.Rescore(ctx, r.id, r.check)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && ctx.Err() == nil && !runner.HasGroupScorers() { // or else it is printed with its group
				err = f.print(cmd, summary)
			}
			if err != nil {
				fmt.Fprintf(cmd.ErrOrStderr(), "interpose: rollout %.8s: %s\n", r.id, oneLine(err.Error(), 400))
			}
			if err != nil || len(summary.ScoreErrors) > 0 && !runner.HasGroupScorers() {
				outcome = exitCode(1)
			}
		})
	}
	scoring.Wait()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return outcome
}

func (f *scoreFlags) print(cmd *cobra.Command, summary trace.Summary) error {
	if f.json {
		return printResult(cmd, summary)
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout(), describe(summary))
	return err
}
