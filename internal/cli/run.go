package cli

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
)

func runCommands() []*cobra.Command {
	return []*cobra.Command{runCommand(), scoreCommand(), readTasksCommand()}
}

// runFlags are the flags of "interpose run".
type runFlags struct {
	hostFlags

	prompt, system, check, promptField, resume string
	n, stopAfter                               int
	passReward                                 float64
	json                                       bool
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run [TASKS]",
		Short: "Run rollouts, and score them",
		Long: `Run an agent on each task, in a sandbox, against your model. Every rollout is
recorded in the store, sealed and scored.

TASKS is a JSON Lines file, a JSON array, a Parquet file, or a folder of Harbor
tasks. A task is {"id": ..., "prompt": ..., "files": {...}, "setup": ..., "check": ...},
and only the prompt is required.

The exit code is 0 if no rollout failed, whatever the rewards; 1 if one failed or
the run was stopped; and 2 for a mistake in the flags or the tasks.`,
		Example: `  interpose run --model-url http://localhost:8000 --prompt 'Make the tests pass' --workspace . --check 'make test'
  interpose run tasks.jsonl -n 8 --concurrency 64 --interceptor policy.py --model-url http://localhost:8000
  interpose run --resume`,
		Args: cobra.MaximumNArgs(1),
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.prompt, "prompt", "", "run one task with this `TEXT`, in place of TASKS")
	flags.StringVar(&f.system, "system", "", "the system prompt of the --prompt task, as `TEXT`")
	flags.StringVar(&f.check, "check", "", "the check of the --prompt task: `SHELL` text that succeeds if it was solved")
	flags.StringVar(&f.promptField, "prompt-field", "prompt", "the `NAME` of the field or column of TASKS that holds the prompt")
	flags.IntVarP(&f.n, "rollouts", "n", 1, "run `N` rollouts of each task, as one group")
	flags.BoolVar(&f.json, "json", false, "print one JSON line for each rollout")
	flags.StringVar(&f.resume, "resume", "", "finish the `RUN` with this ID, or the latest, with its stored settings")
	flags.Lookup("resume").NoOptDefVal = latestRun
	flags.IntVar(&f.stopAfter, "stop-after", defaultStopAfter, "stop when `N` rollouts in a row fail in the same way; 0 means never")
	flags.Float64Var(&f.passReward, "pass-reward", defaultPassReward, "the least `REWARD` that counts as a pass, for pass@k")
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

// spec describes the run that the flags ask for, with its tasks read.
func (f *runFlags) spec(cmd *cobra.Command, taskFile string) (run.Spec, error) {
	if f.n < 1 {
		return run.Spec{}, usagef("-n must be at least 1")
	}
	// "--resume ID" reaches us as a bare flag and an argument.
	if f.resume == latestRun && taskFile != "" && !exists(taskFile) {
		f.resume, taskFile = taskFile, ""
	}
	spec := f.server.spec(cmd.Flags().Changed)
	spec.TaskFile = taskFile
	if cmd.Flags().Changed("rollouts") {
		spec.N = f.n
	}
	if cmd.Flags().Changed("prompt-field") {
		spec.PromptField = f.promptField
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
		task, err := f.promptTask()
		spec.Tasks = []*rollout.Task{task}
		return spec, err
	case f.prompt+f.system+f.check != "":
		return spec, usagef("--prompt, --system and --check describe one task, in place of a task file: give one or the other")
	case !exists(path):
		return spec, usagef("there is no task file %q; to run one task from its text, use --prompt TEXT", path)
	}
	err := spec.LoadTasks()
	return spec, err
}

func (f *runFlags) promptTask() (*rollout.Task, error) {
	object, _ := json.Marshal(struct {
		ID     string `json:"id"`
		Prompt string `json:"prompt"`
		System string `json:"system,omitempty"`
		Check  string `json:"check,omitempty"`
	}{"prompt", f.prompt, f.system, f.check})
	task, err := rollout.ParseTask(object)
	if err != nil {
		return nil, usageError{err}
	}
	return task, nil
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
	if record.Command != cmd.Name() && record.Tasks == "" {
		return usagef("run %s was started by 'interpose %s' without a task file, and cannot be resumed here; 'interpose ls --runs' lists the others", name, record.Command)
	}
	return restoreFlags(cmd, store, record)
}

// readTasksCommand is how the Python client reads a task file: its server may be on another machine.
func readTasksCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "read-tasks TASKS [PROMPT_FIELD]",
		Short:  "Print each task of a file or folder as a line of JSON",
		Hidden: true,
		Args:   cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return tasks.Read(args[0], cmp.Or(args[1:]...), func(task *tasks.Task) error {
				_, err := fmt.Fprintf(cmd.OutOrStdout(), "%s\n", task.JSON)
				return err
			})
		},
	}
}
