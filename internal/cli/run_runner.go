package cli

import (
	"cmp"
	"encoding/json"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/run"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
)

// defaultAgentTimeout keeps an agent that hangs from holding its slot all night.
const defaultAgentTimeout = time.Hour

// runnerFlags describes how rollouts are run and scored.
type runnerFlags struct {
	harnessFlags
	scoring scoringFlags

	workspace    string
	overlay      bool
	keep         bool
	retries      int
	setupTimeout time.Duration
}

func (f *runnerFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.workspace, "workspace", "", "start each workspace as a copy of this `DIR`")
	flags.BoolVar(&f.overlay, "overlay", false, "make workspaces overlays on --workspace also without root, where renaming one of its folders then fails")
	flags.BoolVar(&f.keep, "keep", false, "keep each workspace, in a folder beside the store")
	flags.IntVar(&f.retries, "retries", 0, "start a rollout again up to `N` times if the model server, the sandbox or the store failed")
	flags.DurationVar(&f.setupTimeout, "setup-timeout", rollout.DefaultSetupTimeout, "the longest `DURATION` of a task's setup")
	f.harnessFlags.register(flags)
	f.scoring.register(flags)
}

// runner returns the Runner, and a function to call when done with it. Its
// sandbox hides the files that cmd's flags name.
func (f *runnerFlags) runner(cmd *cobra.Command, store *storage.Store, server *interception.Server) (*rollout.Runner, func(), error) {
	if f.retries < 0 || f.setupTimeout <= 0 {
		return nil, nil, usagef("--retries cannot be negative, and --setup-timeout must be above 0")
	}
	cfg := rollout.Config{Server: server, Store: store, Workspace: f.workspace, Retries: f.retries, SetupTimeout: f.setupTimeout, Timeout: defaultAgentTimeout}
	cfg.Overlay = f.overlay
	var err error
	if cfg.Harness, err = f.harness(cmd); err != nil {
		return nil, nil, err
	}
	if cfg.Binary, err = os.Executable(); err != nil {
		return nil, nil, err
	}
	if f.keep {
		cfg.Keep = keptWorkspaces(dbPath(cmd))
	}
	cfg.FaultReward = scorerFaultReward(cmd)
	return f.scoring.runner(cmd, cfg)
}

// scorerFaultReward returns what --failure-reward gives for a scorer's fault, or nil.
func scorerFaultReward(cmd *cobra.Command) *float64 {
	var rewards map[string]*float64
	if json.Unmarshal([]byte(flagText(cmd, "failure-reward")), &rewards) != nil {
		return nil
	}
	return rewards["scorer"]
}

// keptWorkspaces is where --keep puts the workspaces of a store's rollouts.
func keptWorkspaces(db string) string { return db + "-workspaces" }

// scoringFlags is the part of runnerFlags that scoring a stored rollout needs too.
type scoringFlags struct {
	sandbox        rollout.Sandbox
	specs, weights []string
	timeout        time.Duration
	concurrency    int
	// alone says that rollouts are judged one by one, so that group rewards do not apply.
	alone bool
}

func (f *scoringFlags) register(flags *pflag.FlagSet) {
	flags.IntVar(&f.concurrency, "concurrency", rollout.DefaultConcurrency, "work on `N` rollouts at once")
	flags.StringArrayVar(&f.specs, "scorer", nil, "a `SPEC`: a .py file of @reward functions, or NAME=COMMAND, which reads the trace on stdin and prints a number; may be repeated")
	flags.StringArrayVar(&f.weights, "weight", nil, "`NAME=NUMBER`: the weight of a score in the reward; 0 makes it a metric; may be repeated")
	flags.DurationVar(&f.timeout, "score-timeout", rollout.DefaultScoreTimeout, "the longest `DURATION` of a check or a scorer")
	registerSandbox(flags, &f.sandbox)
}

// runner completes cfg from the flags and returns its Runner.
func (f *scoringFlags) runner(cmd *cobra.Command, cfg rollout.Config) (*rollout.Runner, func(), error) {
	scorers, closeScorers, err := loadScorers(cmd, f.specs)
	if err != nil {
		return nil, nil, err
	}
	for _, s := range scorers {
		s.addTo(&cfg)
	}
	if f.alone {
		cfg.GroupScorers = nil
	}
	runner, err := f.newRunner(cmd, cfg)
	if err != nil {
		closeScorers()
		return nil, nil, err
	}
	return runner, closeScorers, nil
}

// newRunner is runner for a cfg that has its scorers.
func (f *scoringFlags) newRunner(cmd *cobra.Command, cfg rollout.Config) (_ *rollout.Runner, err error) {
	if f.concurrency < 1 || f.timeout <= 0 {
		return nil, usagef("--concurrency and --score-timeout must be above 0")
	}
	cfg.Concurrency, cfg.ScoreTimeout, cfg.Logger = f.concurrency, f.timeout, logger(cmd)
	cfg.Sandbox = f.sandbox
	cfg.Sandbox.Hidden = hiddenFiles(cmd)
	if cfg.Weights, err = parseWeights(f.weights); err != nil {
		return nil, err
	}
	runner, err := rollout.NewRunner(cmd.Context(), cfg)
	if err != nil {
		return nil, usageError{err}
	}
	return runner, nil
}

// hiddenFiles lists the files that tell how rollouts are watched and judged.
func hiddenFiles(cmd *cobra.Command) []string {
	hidden := append(flagValues(cmd.Flag("hide")), cmp.Or(flagText(cmd, "config"), defaultSettingsFile))
	for _, name := range []string{"model-script", "mcp-config", "tls-key"} {
		hidden = append(hidden, flagText(cmd, name))
	}
	for _, name := range []string{"interceptor", "environment", "scorer"} {
		hidden = append(hidden, run.ScriptFiles(flagValues(cmd.Flag(name)))...)
	}
	return hidden
}

// flagText returns a flag's value, or "" if cmd has no such flag.
func flagText(cmd *cobra.Command, name string) string {
	if flag := cmd.Flag(name); flag != nil {
		return flag.Value.String()
	}
	return ""
}

// flagValues returns what Set has to be given to make a flag what it is now. The flag may be nil.
func flagValues(flag *pflag.Flag) []string {
	if flag == nil {
		return nil
	}
	if list, ok := flag.Value.(pflag.SliceValue); ok {
		return slices.Clone(list.GetSlice())
	}
	return []string{flag.Value.String()}
}
