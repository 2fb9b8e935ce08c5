package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/trace"
)

func forkCommands() []*cobra.Command { return []*cobra.Command{replayCommand(), forkCommand()} }

// forkFlags are the flags of the commands that start from a recorded rollout.
type forkFlags struct {
	hostFlags

	turns  run.Turns
	n      int
	resume string
	json   bool
}

func (f *forkFlags) register(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().SortFlags = false
	cmd.Flags().BoolVar(&f.json, "json", false, "print one JSON line for each rollout")
	f.runner.register(cmd.Flags())
	f.server.register(cmd.Flags())
	return cmd
}

func replayCommand() *cobra.Command {
	f := &forkFlags{n: 1}
	return f.register(&cobra.Command{
		Use:   "replay ID",
		Short: "Run a recorded rollout again, without a model",
		Long: `Run the harness again in a fresh workspace, and give it the recorded replies.
The tools really run, and the first result that differs from the record is shown.
Settings that are not given are those of the recorded run.

The exit code is 1 if a result differed or never came, and 0 otherwise.`,
		Example: "  interpose replay 3f2a91c0 --keep",
		Args:    cobra.ExactArgs(1),
		RunE:    f.replay,
	})
}

func forkCommand() *cobra.Command {
	f := &forkFlags{}
	cmd := &cobra.Command{
		Use:   "fork ID --turn K",
		Short: "Go on from any turn of a recorded rollout",
		Long: `Replay K turns to rebuild the workspace, then sample live. The model sees those
turns exactly as recorded, and they have mask 0 in training rows. Settings that are
not given, the model and the interceptors among them, are those of the recorded run.

With several turns, it ends by printing the value after each, as 'interpose credit' does.`,
		Example: `  interpose fork 3f2a91c0 --turn 4 -n 8
  interpose fork 3f2a91c0 --turn all -n 16
  interpose fork 3f2a91c0 --turn 4 --interceptor stricter.py --model-url http://localhost:8001`,
		Args: cobra.MaximumNArgs(1),
		RunE: f.fork,
	}
	cmd.Flags().Var(&f.turns, "turn", "replay `K` turns, so that the first live reply is turn K+1; a list such as 0,4,8, or all, forks at each")
	cmd.Flags().IntVarP(&f.n, "rollouts", "n", 1, "run `N` forks at each turn, as one group")
	cmd.Flags().StringVar(&f.resume, "resume", "", "finish the `RUN` of forks with this ID, or the latest, with its stored settings")
	cmd.Flags().Lookup("resume").NoOptDefVal = latestRun
	return f.register(cmd)
}

// describe returns the forks that the flags ask for. id is the command's argument, if it has one.
func (f *forkFlags) describe(cmd *cobra.Command, id string) (run.Spec, error) {
	spec := f.spec(cmd)
	switch {
	case f.n < 1:
		return spec, usagef("-n must be at least 1")
	case f.resume != "":
		err := f.reopen(cmd, &spec, id)
		return spec, err
	case id == "":
		return spec, usagef("give the ID of the rollout to fork; 'interpose ls' lists them")
	case !cmd.Flag("turn").Changed:
		return spec, usagef(`required flag "turn" not set: give --turn K, or --turn all`)
	}
	parent, err := recall(cmd, id)
	if err != nil {
		return spec, err
	}
	err = spec.ForkAt(parent, f.turns)
	return spec, err
}

func (f *forkFlags) fork(cmd *cobra.Command, args []string) error {
	spec, err := f.describe(cmd, cmp.Or(args...))
	if err != nil {
		return err
	}
	if err := requireModel(cmd); err != nil {
		return err
	}
	log, once := logger(cmd), new(sync.Once)
	parent, first := spec.Replay.Trace, spec.Replay.Turns
	if first > 0 && first == len(parent.Replies()) && parent.Status == trace.Completed {
		log.Warn().Msgf("the rollout ended with turn %d, so a fork after it may sample nothing; --turn %d samples that turn again", first, first-1)
	}
	spec.Replay.OnDifference = func(d interception.Difference) {
		once.Do(func() {
			log.Warn().Msgf("a result of turn %d came out differently, so the workspace may differ from what the model is shown; see interpose replay%s %.8s",
				d.Turn, dbOption(cmd), parent.ID)
		})
	}
	rep := &report{json: f.json, passReward: defaultPassReward, resumable: true, severalTurns: spec.ForksSeveralTurns()}
	err = f.execute(cmd, spec, rep)
	if !rep.severalTurns || rep.tally.count == 0 {
		return err
	}
	out := cmd.OutOrStdout()
	if f.json {
		out = cmd.ErrOrStderr()
	}
	fmt.Fprintln(out)
	return cmp.Or(creditFlags{run: rep.run}.print(cmd, out, parent.ID), err)
}

func (f *forkFlags) replay(cmd *cobra.Command, args []string) error {
	spec := f.spec(cmd)
	parent, err := recall(cmd, args[0], "model-url", "model-script", "engine", "splice")
	if err != nil {
		return err
	}
	spec.ReplayOf(parent)
	var mu sync.Mutex
	var differences []interception.Difference
	spec.Replay.OnDifference = func(d interception.Difference) {
		mu.Lock()
		defer mu.Unlock()
		differences = append(differences, d)
	}
	rep := &report{json: f.json, passReward: defaultPassReward}
	err = f.execute(cmd, spec, rep)

	out := cmd.OutOrStdout()
	if f.json {
		out = cmd.ErrOrStderr()
	}
	if len(differences) > 0 {
		printDifference(out, slices.MinFunc(differences, func(a, b interception.Difference) int { return a.Turn - b.Turn }), len(differences))
		return errors.Join(err, exitCode(1))
	}
	if err != nil {
		return err
	}
	// No difference says little if the replay was cut short, or had nothing to compare.
	total, missing := run.CountResults(parent.Trace), rep.last.MissingResults
	switch {
	case total == 0:
		fmt.Fprintln(out, "No tool returned a result in the record, so there was nothing to compare.")
	case missing > 0:
		fmt.Fprintf(out, "The replay gave only %d of the record's %s. None of those differed.\n", total-missing, transcript.Count(total, "result"))
		return exitCode(1)
	default:
		fmt.Fprintf(out, "Every result was as recorded (%d compared).\n", total)
	}
	return nil
}

// spec returns what the flags choose. A top-level key of the settings file is a
// default for all runs, so the parent's own sampling and limits go before it.
func (f *forkFlags) spec(cmd *cobra.Command) run.Spec {
	spec := f.server.spec(func(name string) bool { return givenToCommand(cmd.Flag(name)) })
	if cmd.Flags().Changed("rollouts") {
		spec.N = f.n
	}
	return spec
}

// recall reads a stored rollout, and gives cmd the flags of its run but for skip.
func recall(cmd *cobra.Command, prefix string, skip ...string) (*run.Parent, error) {
	store, err := readStore(cmd)
	if err != nil {
		return nil, err
	}
	defer store.Close()
	ids, err := resolveIDs(store, []string{prefix})
	if err != nil {
		return nil, err
	}
	parent, err := run.ReadParent(store, ids[0])
	if err != nil {
		return nil, err
	}
	if parent.Harness == "" && !cmd.Flag("harness").Changed {
		return nil, usagef("interpose did not start the agent of rollout %.8s; say how to with --harness, or fork it through the control API", parent.ID)
	}
	// What the rollout itself records goes before its run's flags.
	own := map[string]string{"harness": parent.Harness, "model": parent.Model}
	if cmd.Flag("model-url").Changed || cmd.Flag("model-script").Changed {
		delete(own, "model")
		skip = append(skip, "model")
	}
	for name, value := range own {
		if value != "" && !cmd.Flag(name).Changed {
			_ = cmd.Flags().Set(name, value) // a string takes any
		}
	}
	return parent, restoreFlags(cmd, store, parent.Record, skip...)
}

// printDifference shows the two results from the first line in which they differ.
func printDifference(w io.Writer, d interception.Difference, of int) {
	const shown = 8
	fmt.Fprintf(w, "%s differed from the record. The first is of turn %d: %s %s\n",
		transcript.Count(of, "result"), d.Turn, oneLine(d.Call.Name, 40), oneLine(d.Call.Arguments, 200))
	recorded, replayed := strings.Split(d.Recorded, "\n"), strings.Split(d.Replayed, "\n")
	same := 0
	for same < min(len(recorded), len(replayed)) && recorded[same] == replayed[same] {
		same++
	}
	for i, lines := range [][]string{recorded[same:], replayed[same:]} {
		fmt.Fprintf(w, "%s, from line %d:\n", []string{"recorded", "replayed"}[i], same+1)
		for _, line := range lines[:min(len(lines), shown)] {
			fmt.Fprintf(w, "  %s\n", transcript.Escape(fmt.Sprintf("%.200s", line)))
		}
	}
}

func requireModel(cmd *cobra.Command) error {
	resumesWithModels := cmd.Flag("resume").Changed && cmd.Flag("models").Changed // the run's record says which
	if resumesWithModels || isNamedModel(cmd, flagText(cmd, "model")) {
		return nil
	}
	if cmd.Flag("models").Changed && !cmd.Flag("model-url").Changed && !cmd.Flag("model-script").Changed {
		return usagef("there is no default model: give --model with the NAME of a table [models.NAME], or --model-url URL")
	}
	if !cmd.Flag("model-url").Changed && !cmd.Flag("model-script").Changed {
		return usagef("there is no model: give --model-url URL, or --model-script FILE to do without one")
	}
	return nil
}
