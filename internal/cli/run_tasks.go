package cli

import (
	"bufio"
	"encoding/json"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/tasks"
)

// taskFlags say how the rows of TASKS become tasks, and which of them run.
type taskFlags struct {
	given run.TaskOptions
	limit int
}

func (f *taskFlags) register(flags *pflag.FlagSet) {
	o := &f.given
	flags.StringVar(&o.PromptField, "prompt-field", "prompt", "the `NAME` of the field or column of TASKS that holds the prompt; a.b names a nested one")
	flags.StringVar(&o.PromptTemplate, "prompt-template", "", "make each prompt from this `TEXT`, with a row's fields in place of {name} and {a.b}")
	flags.StringVar(&o.IDField, "id-field", "", "the `NAME` of the field or column that holds a task's ID (default: id, or else its position)")
	flags.StringVar(&o.System, "system", "", "the system prompt of each task that has none, as `TEXT`")
	flags.StringVar(&o.Setup, "setup", "", "the setup of each task that has none: `SHELL` text to run before the agent")
	flags.StringVar(&o.Check, "check", "", "the check of each task that has none: `SHELL` text that succeeds if it was solved")
	flags.StringArrayVar(&o.Only, "only", nil, "take only the tasks whose ID matches this `GLOB`; may be repeated")
	flags.StringArrayVar(&o.Skip, "skip", nil, "leave out the tasks whose ID matches this `GLOB`; may be repeated")
	flags.IntVar(&f.limit, "limit", 0, "take only the first `N` tasks that are left; 0 means all")
	flags.BoolVar(&o.SkipUnsupported, "skip-unsupported", false, "leave out the tasks that need what this harness or sandbox cannot give, and name them")
	// A settings file that limits what ls lists must not cut every run short.
	_ = flags.SetAnnotation("limit", notFromTopLevel, []string{"ls"}) // it was just defined
}

// options returns what the flags choose, and leaves open what was not given.
func (f *taskFlags) options(cmd *cobra.Command) run.TaskOptions {
	options := f.given
	if !cmd.Flags().Changed("prompt-field") {
		options.PromptField = ""
	}
	if cmd.Flags().Changed("limit") {
		options.Limit = &f.limit
	}
	return options
}

// atMostOneSource checks the arguments of a command that takes TASKS.
func atMostOneSource(_ *cobra.Command, args []string) error {
	if len(args) > 1 {
		return usagef("TASKS is one file, folder or glob, and %d were given; put a glob in quotes, as in 'data/train-*'", len(args))
	}
	return nil
}

// readTasksCommand is how the Python client reads a task file: its server may be on another machine.
func readTasksCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "read-tasks TASKS",
		Short:  "Print the rows that the options on stdin choose, and then any warnings, as lines of JSON",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE:   readTasks,
	}
}

func readTasks(cmd *cobra.Command, args []string) error {
	source := tasks.Source{Path: args[0]}
	if err := json.NewDecoder(cmd.InOrStdin()).Decode(&source.Options); err != nil {
		return usagef("the options of the tasks: %w", err)
	}
	if source.SkipUnsupported {
		source.Limit = nil // only the server knows which tasks count toward it
	}
	out := bufio.NewWriter(cmd.OutOrStdout())
	lines := json.NewEncoder(out)
	warnings, err := source.Choose(func(row tasks.Row) error {
		if _, err := row.Parse(); err != nil {
			return err
		}
		return lines.Encode(map[string]any{"index": row.Index, "id": row.ID, "object": row.Object})
	})
	if err != nil {
		return err
	}
	if err := lines.Encode(map[string]any{"warnings": warnings, "files": tasks.Files(source.Path)}); err != nil {
		return err
	}
	return out.Flush()
}
