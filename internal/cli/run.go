package cli

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/tasks"
)

func runCommands() []*cobra.Command {
	return []*cobra.Command{runCommand(), validateCommand(), scoreCommand(), readTasksCommand()}
}

const passRewardUsage = "the least `REWARD` that counts as a pass"

// runFlags are the flags of "interpose run".
type runFlags struct {
	hostFlags

	tasks taskFlags

	prompt, resume string
	n, stopAfter   int
	passReward     float64
	json           bool
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run [TASKS]",
		Short: "Run rollouts, and score them",
		Long: `Run an agent on each task, in a sandbox, against your model. Every rollout is
recorded in the store, sealed and scored.

TASKS is a file of JSON Lines, JSON, CSV, TSV, Parquet or Arrow, with gzip or zstd
or without; a folder or a quoted glob of such files; or a folder of Harbor tasks.
A task is {"id": ..., "prompt": ..., "files": {...}, "setup": ..., "check": ...}, and
only the prompt is required.

The exit code is 0 if no rollout failed, whatever the rewards; 1 if one failed or
the run was stopped; and 2 for a mistake in the flags or the tasks.`,
		Example: `  interpose run --model-url http://localhost:8000 --prompt 'Make the tests pass' --workspace . --check 'make test'
  interpose run tasks.jsonl -n 8 --concurrency 64 --interceptor policy.py --model-url http://localhost:8000
  interpose run 'data/train-*' --harness chat --prompt-template 'Solve: {problem}' --limit 100 --model-url http://localhost:8000
  interpose run --resume`,
		Args: atMostOneSource,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.prompt, "prompt", "", "run one task with this `TEXT`, in place of TASKS")
	f.tasks.register(flags)
	flags.IntVarP(&f.n, "rollouts", "n", 1, "run `N` rollouts of each task, as one group")
	flags.BoolVar(&f.json, "json", false, "print one JSON line for each rollout")
	flags.StringVar(&f.resume, "resume", "", "finish the `RUN` with this ID, or the latest, with its stored settings")
	flags.Lookup("resume").NoOptDefVal = latestRun
	flags.IntVar(&f.stopAfter, "stop-after", defaultStopAfter, "stop when `N` rollouts in a row fail in the same way; 0 means never")
	flags.Float64Var(&f.passReward, "pass-reward", defaultPassReward, passRewardUsage)
	f.runner.register(flags)
	f.server.register(flags)
	return cmd
}

func (f *runFlags) run(cmd *cobra.Command, args []string) error {
	spec, err := f.spec(cmd, cmp.Or(args...))
	if err != nil {
		return err
	}
	if err := requireModel(cmd); err != nil {
		return err
	}
	return f.execute(cmd, spec, &report{json: f.json, passReward: f.passReward, resumable: true})
}

// spec describes the run that the flags ask for.
func (f *runFlags) spec(cmd *cobra.Command, taskFile string) (run.Spec, error) {
	if f.n < 1 {
		return run.Spec{}, usagef("-n must be at least 1")
	}
	// "--resume ID" reaches us as a bare flag and an argument.
	if f.resume == latestRun && taskFile != "" && !exists(taskFile) && !tasks.IsGlob(taskFile) {
		f.resume, taskFile = taskFile, ""
	}
	spec := f.server.spec(cmd.Flags().Changed)
	chosen := func(name string) bool { return givenToCommand(cmd.Flag(name)) }
	if !slices.ContainsFunc([]string{"model", "model-url", "model-script"}, chosen) {
		spec.Model = nil // a default for all runs must not take a named model from one that is resumed
	}
	spec.TaskFile, spec.TaskOptions = taskFile, f.tasks.options(cmd)
	if cmd.Flags().Changed("rollouts") {
		spec.N = f.n
	}
	if cmd.Flags().Changed("stop-after") {
		spec.StopAfter = &f.stopAfter
	}
	if f.resume != "" {
		if err := f.reopen(cmd, &spec); err != nil {
			return spec, err
		}
	}

	switch path := spec.TaskFile; {
	case path == "" && f.prompt == "":
		return spec, usagef("there is nothing to run: give a task file, or --prompt TEXT")
	case path == "":
		task, _ := json.Marshal(map[string]string{"id": "prompt", "prompt": f.prompt}) // strings always encode
		spec.Tasks = []json.RawMessage{task}
		spec.TaskOptions = run.TaskOptions{System: spec.System, Setup: spec.Setup, Check: spec.Check}
	case f.prompt != "":
		return spec, usagef("--prompt describes one task, in place of a task file: give one or the other")
	case !exists(path) && !tasks.IsGlob(path):
		return spec, usagef("there is no task file %q; to run one task from its text, use --prompt TEXT", path)
	}
	return spec, spec.Glance()
}

// reopen finds the run to resume. It makes spec finish that run, and gives cmd its flags.
func (f *runFlags) reopen(cmd *cobra.Command, spec *run.Spec) error {
	store, err := readStore(cmd)
	if err != nil {
		return err
	}
	defer store.Close()
	name, err := resolveRun(store, f.resume)
	if err != nil {
		return err
	}
	record, err := run.ReadRecord(store, name)
	if err != nil {
		return err
	}
	if err := spec.Resume(name, record); err != nil {
		return err
	}
	if record.Spec.Forks != nil {
		return usagef("run %s is one of forks; finish it with: interpose fork%s --resume=%s", name, dbOption(cmd), shellQuote(name))
	}
	if record.Command != cmd.Name() && record.Tasks == "" {
		return usagef("run %s was started by 'interpose %s' without a task file, and cannot be resumed here; 'interpose ls --runs' lists the others", name, record.Command)
	}
	return restoreFlags(cmd, store, record)
}
