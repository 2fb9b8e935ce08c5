package cli

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/internal/transcript"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/storage"
)

// validateFlags are the flags of "interpose validate".
type validateFlags struct {
	tasks  taskFlags
	runner runnerFlags

	n          int
	passReward float64
	json       bool
	timeout    time.Duration
}

func validateCommand() *cobra.Command {
	var f validateFlags
	cmd := &cobra.Command{
		Use:   "validate TASKS",
		Short: "Check, with no model, that tasks score as their authors meant",
		Long: `Run each task's reference solution, and then nothing at all, in the sandbox that
a run would use. The solution is a Harbor task's solution/solve.sh, or the shell
text in the field "solution". Nothing is stored. Each task gets a verdict:

  ok                the solution passes, and doing nothing does not
  no_solution       there is none, and doing nothing does not pass
  refused           the task is malformed, or needs what it cannot have here
  solution_fails    the solution does not pass
  passes_untouched  doing nothing passes
  flaky             with -n, the same try both passes and fails

With --harness, a task that this agent cannot do is refused too. It is not started.
The exit code is 1 unless every verdict is ok or no_solution.`,
		Example: `  interpose validate tasks.jsonl
  interpose validate harbor-tasks --sandbox container --allow-host '*' -n 3 --json`,
		Args: cobra.MatchAll(cobra.MinimumNArgs(1), atMostOneSource),
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	f.tasks.register(flags)
	flags.IntVarP(&f.n, "rollouts", "n", 1, "make each try `N` times, to find flaky tasks")
	flags.Float64Var(&f.passReward, "pass-reward", defaultPassReward, passRewardUsage)
	flags.BoolVar(&f.json, "json", false, "print one JSON line for each task")
	flags.DurationVar(&f.timeout, "timeout", 0, "stop a solution after this `DURATION`; 0 means never (default: the task's limit, or 1h)")
	ofRun := pflag.FlagSet{}
	f.runner.register(&ofRun)
	ofRun.VisitAll(func(flag *pflag.Flag) {
		if flag.Name != "keep" && flag.Name != "retries" { // nothing is stored, and a second try would hide a flaky task
			flags.AddFlag(flag)
		}
	})
	return cmd
}

func (f *validateFlags) run(cmd *cobra.Command, args []string) error {
	if f.n < 1 || f.timeout < 0 {
		return usagef("-n must be at least 1, and --timeout cannot be negative")
	}
	spec := run.Spec{TaskFile: args[0], TaskOptions: f.tasks.options(cmd), N: f.n}
	if cmd.Flags().Changed("harness") {
		spec.Harness = f.runner.name
	}
	spec.Hidden = workspace.StoreFiles(dbPath(cmd)) // as in a run
	if cmd.Flags().Changed("timeout") {
		spec.Timeout = &f.timeout
	}
	shareTerminal(cmd)
	return f.withHost(cmd, func(host *run.Host) error {
		validation, err := host.Validation(cmd.Context(), spec, f.passReward)
		if err != nil {
			return err
		}
		defer validation.Close()
		return f.follow(cmd, validation)
	})
}

// withHost calls use with a host that has no model, and a store that is thrown away afterwards.
func (f *validateFlags) withHost(cmd *cobra.Command, use func(*run.Host) error) (err error) {
	scratch, err := workspace.NewScratch(rand.Text())
	if err != nil {
		return err
	}
	defer scratch.Close()
	store, err := storage.Open(filepath.Join(scratch.Dir, "validate.db"), storage.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	server, err := interception.NewServer(cmd.Context(), interception.Config{Store: store, Logger: logger(cmd)})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close(context.Background())) }()

	f.runner.scoring.alone = true
	runner, closeRunner, err := f.runner.runner(cmd, store, server)
	if err != nil {
		return err
	}
	defer closeRunner()
	return use(&run.Host{Store: store, Runner: runner, MaxRollouts: maxRollouts, Harness: func(name string) (harnesses.Harness, error) {
		if name == "" {
			return nil, nil
		}
		return f.runner.harness(cmd)
	}})
}

// follow runs the validation and reports on it. Its error sets the exit code.
func (f *validateFlags) follow(cmd *cobra.Command, validation *run.Validation) error {
	log := logger(cmd)
	for _, warning := range validation.Warnings {
		log.Warn().Msg(oneLine(warning, 2000))
	}
	var mu sync.Mutex // guards the counts
	counts, done, unfit := map[run.Verdict]int{}, 0, false
	endBar := showBar(cmd, validation.Total, func() (int, string) {
		mu.Lock()
		defer mu.Unlock()
		return done, countVerdicts(counts)
	})
	err := validation.Run(cmd.Context(), func(finding run.Finding) error {
		mu.Lock()
		counts[finding.Verdict]++
		done, unfit = done+1, unfit || !finding.Verdict.Fit()
		mu.Unlock()
		if screen, ok := cmd.ErrOrStderr().(*terminal); ok { // stdout may be the same one
			defer screen.makeRoom()()
		}
		if f.json {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(finding)
		}
		return printFinding(cmd.OutOrStdout(), finding)
	})
	endBar()
	fmt.Fprintf(cmd.ErrOrStderr(), "%d of %s: %s\n", done, transcript.Count(validation.Total, "task"), countVerdicts(counts))
	if err == nil && unfit {
		return exitCode(1)
	}
	return err
}

func countVerdicts(counts map[run.Verdict]int) string {
	var parts []string
	for _, verdict := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d %s", counts[verdict], verdict))
	}
	return strings.Join(parts, ", ")
}

// printFinding writes a line, and below it the end of the tests' output if something is wrong.
func printFinding(w io.Writer, finding run.Finding) error {
	const shownLines = 15
	text := strings.TrimSpace(fmt.Sprintf("%-16s  %s  %s", finding.Verdict, oneLine(finding.Task, 200), oneLine(finding.Reason, 1000))) + "\n"
	if !finding.Verdict.Fit() && finding.Output != "" {
		lines := strings.Split(finding.Output, "\n")
		for _, line := range lines[max(0, len(lines)-shownLines):] {
			line = strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "    ")
			text += "  │ " + transcript.Escape(transcript.Clip(line, 400)) + "\n"
		}
	}
	_, err := io.WriteString(w, text)
	return err
}
