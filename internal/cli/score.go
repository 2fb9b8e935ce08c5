package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/textfile"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// scoreFlags are the flags of "interpose score".
type scoreFlags struct {
	scoring     scoringFlags
	run, source string
	check, json bool
}

func scoreCommand() *cobra.Command {
	var f scoreFlags
	cmd := &cobra.Command{
		Use:   "score [ID...]",
		Short: "Score stored rollouts again, or import scores",
		Long: `Add scores to stored rollouts: those named, those of --run, or else all. The
latest score of each name counts toward the reward, and nothing replaces the
reward of a Terminate. Rollouts that failed or were interrupted are passed over.

With no --scorer, or with --recheck, each task's check is run again, on the workspace
that --keep kept. Weights and the check's sandbox are those of each rollout's run,
unless given again.

--import reads lines such as {"id": "ROLLOUT", "name": "judge", "value": 0.5, "weight": 1}.`,
		Example: `  interpose score --scorer rewards.py
  interpose score --run 3f2a --scorer 'length=jq .turns' --weight length=-0.01
  interpose score --import scores.jsonl`,
		RunE: f.score,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.run, "run", "", "score only the run with this `ID` or ID prefix; \"latest\" is the newest")
	flags.StringVar(&f.source, "import", "", "add the scores in this JSON Lines `FILE`; - is stdin")
	flags.BoolVar(&f.check, "recheck", false, "run each task's check again, before the scorers")
	flags.BoolVar(&f.json, "json", false, "print one JSON line for each rollout")
	f.scoring.register(flags)
	var judging pflag.FlagSet
	new(interceptorFlags).register(&judging)
	flags.AddFlag(judging.Lookup("judge-url"))
	flags.AddFlag(judging.Lookup("judge-model"))
	return cmd
}

func (f *scoreFlags) score(cmd *cobra.Command, args []string) error {
	// Opening to write would make a store where there is none.
	reader, err := readStore(cmd)
	if err != nil {
		return err
	}
	reader.Close()
	store, err := storage.Open(dbPath(cmd), storage.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	if f.source != "" {
		if len(args) > 0 || f.run != "" || f.check {
			return usagef("--import names its own rollouts: give no IDs, --run or --recheck with it")
		}
		return f.importScores(cmd, store)
	}

	byRun, err := f.choose(store, args)
	if err != nil {
		return usageError{err}
	}
	if len(byRun) == 0 {
		fmt.Fprintln(cmd.ErrOrStderr(), "There is no rollout to score.")
	}
	f.check = f.check || len(f.scoring.specs) == 0
	var outcome error
	for _, runID := range slices.Sorted(maps.Keys(byRun)) {
		err := f.scoreRun(cmd, store, runID, byRun[runID])
		if _, reported := errors.AsType[exitCode](err); err != nil && !reported {
			return err
		}
		outcome = cmp.Or(outcome, err)
	}
	return outcome
}

// choose returns the IDs of the rollouts to score, by their run.
func (f *scoreFlags) choose(store *storage.Store, prefixes []string) (_ map[string][]string, err error) {
	var filter storage.Filter
	switch {
	case len(prefixes) > 0 && f.run != "":
		err = errors.New("give IDs or --run, not both")
	case len(prefixes) > 0:
		filter.IDs, err = resolveIDs(store, prefixes)
	case f.run != "":
		filter.Run, err = resolveRun(store, f.run)
	}
	if err != nil {
		return nil, err
	}
	if len(prefixes) == 0 {
		filter.Statuses = []trace.Status{trace.Completed, trace.Terminated, trace.Truncated, trace.Timeout}
	}
	byRun := map[string][]string{}
	for summary, err := range store.List(filter) {
		if err != nil {
			return nil, err
		}
		byRun[summary.Run] = append(byRun[summary.Run], summary.ID)
	}
	return byRun, nil
}

// scoreRun scores rollouts of one run with that run's weights and sandbox, unless
// others are given. In another sandbox a check that passed could fail.
func (f *scoreFlags) scoreRun(cmd *cobra.Command, store *storage.Store, runID string, ids []string) error {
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
	record, err := run.ReadRecord(store, runID)
	if err != nil && !errors.Is(err, storage.ErrNotFound) {
		return err
	}
	if err := restoreFlags(cmd, store, record, skip...); err != nil {
		return err
	}
	if !f.check {
		f.scoring.sandbox = rollout.Sandbox{Kind: sandbox.None} // nothing will run in it
	}
	runner, closeRunner, err := f.scoring.runner(cmd, rollout.Config{Store: store, Keep: keptWorkspaces(dbPath(cmd))})
	if err != nil {
		return err
	}
	defer closeRunner()
	return f.rescore(cmd, runner, ids)
}

// checkFlags decide what a check finds when it runs.
var checkFlags = []string{"sandbox", "mount", "allow-host", "image", "container-engine", "container-arg", "score-timeout"}

func (f *scoreFlags) rescore(cmd *cobra.Command, runner *rollout.Runner, ids []string) error {
	ctx := cmd.Context()
	slots := make(chan struct{}, f.scoring.concurrency)
	var scoring sync.WaitGroup
	var mu sync.Mutex // guards the output and outcome
	var outcome error
	for _, id := range ids {
		if slots <- struct{}{}; ctx.Err() != nil {
			break
		}
		scoring.Go(func() {
			defer func() { <-slots }()
			summary, err := runner.Rescore(ctx, id, f.check)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && ctx.Err() == nil {
				err = f.print(cmd, summary)
			}
			if err != nil {
				fmt.Fprintf(cmd.ErrOrStderr(), "interpose: rollout %.8s: %s\n", id, oneLine(err.Error(), 400))
			}
			if err != nil || len(summary.ScoreErrors) > 0 {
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

// importScores checks every line before it stores any.
func (f *scoreFlags) importScores(cmd *cobra.Command, store *storage.Store) error {
	read := textfile.Read
	if f.source == "-" {
		read = func(string) ([]byte, error) { return textfile.ReadAll(cmd.InOrStdin()) }
	}
	text, err := read(f.source)
	if err != nil {
		return usageError{err}
	}
	var ids []string
	scores := map[string][]trace.Score{}
	for n, line := range textfile.Lines(text) {
		id, score, err := parseImported(store, line)
		if err != nil {
			return usagef("%s:%d: %w; nothing was imported", f.source, n, err)
		}
		if scores[id] == nil {
			ids = append(ids, id)
		}
		scores[id] = append(scores[id], score)
	}
	for _, id := range ids {
		if err := store.AddScores(id, scores[id]...); err != nil {
			return err
		}
		summary, err := store.Summary(id)
		if err == nil {
			err = f.print(cmd, summary)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func parseImported(store *storage.Store, line []byte) (string, trace.Score, error) {
	var in struct {
		ID        string   `json:"id"`
		RolloutID string   `json:"rollout_id"`
		Name      string   `json:"name"`
		Value     *float64 `json:"value"`
		Weight    *float64 `json:"weight"`
		Note      string   `json:"note"`
	}
	err := json.Unmarshal(line, &in)
	wrong, mistyped := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case mistyped && (wrong.Field == "value" || wrong.Field == "weight"):
		err = fmt.Errorf("field %q must be a number", wrong.Field)
	case mistyped && wrong.Field != "":
		err = fmt.Errorf("field %q must be a string", wrong.Field)
	case err != nil:
		err = errors.New("not a JSON object")
	case in.ID == "" && in.RolloutID == "":
		err = errors.New(`field "id" is missing`)
	case in.Name == "":
		err = errors.New(`field "name" is missing`)
	case in.Value == nil:
		err = errors.New(`field "value" is missing`)
	}
	if err != nil {
		return "", trace.Score{}, err
	}
	id, err := store.Resolve(cmp.Or(in.RolloutID, in.ID))
	return id, trace.Score{Name: in.Name, Value: *in.Value, Weight: *cmp.Or(in.Weight, new(1.0)), Note: in.Note}, err
}
