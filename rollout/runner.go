// Package rollout takes rollouts from a task to a score, many at once.
//
// A [Runner] gives each rollout a fresh workspace in a sandbox, runs a harness
// there against a session of an [interception.Server], ends every process, seals
// the trace and scores it.
package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/program"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/workspace"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// The values that a zero field of [Config] stands for.
const (
	DefaultConcurrency  = 8
	DefaultSetupTimeout = 10 * time.Minute
	DefaultScoreTimeout = 10 * time.Minute
)

// Config is what all rollouts of a [Runner] share.
type Config struct {
	// Server hosts the rollouts, and Store is the one that it records in. The
	// caller closes both. A Runner that only scores needs no Server.
	Server *interception.Server
	Store  *storage.Store
	// Harness is for the jobs that name none.
	Harness harnesses.Harness
	// Binary is the interpose program, which harnesses run. If empty, it is looked for on PATH.
	// The Runner keeps to the file that it first found, even if that is replaced or removed.
	Binary string
	// Sandbox confines the agent, and the task's setup and check.
	Sandbox Sandbox
	// Workspace, if set, is a folder that each workspace starts as a copy of.
	Workspace string
	// Overlay asks for overlays in place of those copies also where renaming a
	// folder then fails. Without it, they are used only where they look like copies.
	Overlay bool
	// Keep, if set, is the folder where each workspace ends up, named by its
	// rollout's ID. Otherwise workspaces are removed.
	Keep string

	// Scorers run after the task's own check or tests.
	Scorers []Scorer
	// GroupScorers are run by [Runner.ScoreGroup], after those of the Server's environment.
	GroupScorers []interception.GroupScorer
	// KeepGroupScores makes [Runner.ScoreGroup] store only the scores that a rollout lacks.
	KeepGroupScores bool
	// Weights replaces the weights of the scores with these names.
	Weights map[string]float64
	// FaultReward, if set, is the reward in place of none when a scorer fails. It
	// is for a policy that learns to hang the check.
	FaultReward *float64
	// Timeout limits the agent if neither the job nor its task does. Zero means never.
	Timeout time.Duration
	// SetupTimeout limits a task's setup. ScoreTimeout limits each scorer, and the
	// check of a task that sets no limit itself.
	SetupTimeout, ScoreTimeout time.Duration

	// Concurrency limits the rollouts that run at once, over all calls.
	Concurrency int
	// Retries is how often a rollout that is [Retryable] is started again. Each
	// attempt is a rollout of its own in the store.
	Retries int
	// Logger logs nothing if it is the zero value.
	Logger zerolog.Logger
}

// Sandbox says how a rollout's commands are confined. See docs/sandboxes.md.
type Sandbox struct {
	// Kind is "none", "bwrap", "container", "apptainer", "remote", or "auto", which is also
	// the default: bwrap where it works, and otherwise none, with a warning.
	Kind string
	// Mounts are files and folders of the host to show read-only, at the same paths.
	Mounts []string
	// Hidden are paths to keep out of sight even if they lie in a mount or in
	// [Config.Workspace]. One that ends in "*" stands for all that begin with the
	// rest. The store and all workspaces are always among them.
	Hidden []string
	// AllowHosts can be reached through an HTTP proxy: HOST, HOST:PORT, *.DOMAIN or *.
	AllowHosts []string
	// Engine is the docker, podman or apptainer command; if empty, the first that works.
	// EngineArgs is added to its "run", and Image is for tasks that name none.
	Engine     string
	EngineArgs []string
	Image      string

	// Command is for the kind "remote": shell text, such as "ssh HOST", that runs the program named after
	// it on the other machine. RemoteKind is the Kind there, and Mounts and Engine are that machine's.
	// A rollout fails if its stream is silent for RemoteTimeout, or if that is zero for 30 seconds.
	Command       string
	RemoteKind    string
	RemoteTimeout time.Duration

	// These limit each sandbox whose task sets no limit: in bytes, and in processes
	// and threads. Zero stands for the default, and -1 for no limit.
	DiskLimit, MemoryLimit int64
	PidsLimit              int
}

// Job asks for one rollout.
type Job struct {
	// Task comes from [ParseTask] or [LoadTasks]. Many jobs may share one.
	Task *Task
	// Options goes to [interception.Server.Open]. The Runner sets ID, Task, Harness
	// and Workspace, and TaskID and Enforce if they are empty.
	Options interception.Options
	// Harness, if not nil, is used in place of the Runner's.
	Harness harnesses.Harness
	// Hidden adds to [Sandbox.Hidden] for this job, as for the file that its task is from.
	Hidden []string
}

// Result is the outcome of the job at Index: what [Runner.Run] returned for it.
type Result struct {
	Index int
	trace.Summary
	Err error
}

// Runner runs rollouts. It is safe for concurrent use, and holds nothing between calls.
type Runner struct {
	cfg      Config
	binary   *program.Program
	boxes    *sandbox.Provider
	template *workspace.Template
	slots    chan struct{}
	warned   sync.Map
}

// NewRunner checks cfg and that its sandbox works on this machine. It also
// removes the workspaces that killed processes left behind.
func NewRunner(ctx context.Context, cfg Config) (_ *Runner, err error) {
	if cfg.Store == nil || cfg.Concurrency < 0 {
		return nil, errors.New("a Runner needs a Store, and a Concurrency of 0 or more")
	}
	var binary *program.Program
	if cfg.Server != nil {
		binary, err = program.Open(cmp.Or(cfg.Binary, "interpose"))
		if err != nil {
			return nil, fmt.Errorf("harnesses need the interpose program; install it, or set Config.Binary: %w", err)
		}
	}
	if cfg.Workspace != "" {
		if info, err := os.Stat(cfg.Workspace); err != nil || !info.IsDir() {
			return nil, fmt.Errorf("workspace %q is not a folder", cfg.Workspace)
		}
	}
	if cfg.Overlay {
		if err := workspace.TryOverlay(); err != nil {
			return nil, fmt.Errorf("--overlay: %w; start interpose with 'unshare --map-root-user --mount', and with TMPDIR on a local disk", err)
		}
	}
	if cfg.Server != nil && cfg.Server.Environment() != nil {
		cfg.GroupScorers = slices.Concat(cfg.Server.Environment().GroupScorers, cfg.GroupScorers)
	}
	if err := checkScorers(cfg); err != nil {
		return nil, err
	}
	cfg.Concurrency = cmp.Or(cfg.Concurrency, DefaultConcurrency)
	cfg.SetupTimeout = cmp.Or(cfg.SetupTimeout, DefaultSetupTimeout)
	cfg.ScoreTimeout = cmp.Or(cfg.ScoreTimeout, DefaultScoreTimeout)
	cfg.Sandbox.Hidden = slices.Concat(cfg.Sandbox.Hidden, workspace.StoreFiles(cfg.Store.Path()), []string{cfg.Keep})

	boxes, err := sandbox.New(ctx, sandbox.Config(cfg.Sandbox), binary)
	if err != nil {
		return nil, err
	}
	if cfg.Server != nil && cfg.Server.TracksFiles() && !boxes.HasLimits() {
		return nil, errors.Join(errNoTracker, boxes.Fallback)
	}
	switch {
	case boxes.Fallback != nil && boxes.IsRemote():
		cfg.Logger.Warn().Msgf("commands run unconfined on the other machine, with all of that account's rights, because there %v", boxes.Fallback)
	case boxes.Fallback != nil:
		cfg.Logger.Warn().Msgf("commands run unconfined, with all your rights, because %v", boxes.Fallback)
	}
	workspace.Sweep()
	r := &Runner{cfg: cfg, binary: binary, boxes: boxes, slots: make(chan struct{}, cfg.Concurrency)}
	r.template = &workspace.Template{Dir: cfg.Workspace, Loose: cfg.Overlay, Changed: func() {
		r.warnOnce(cfg.Workspace + " has changed under running rollouts, which may see that; later ones start from a copy")
	}}
	return r, nil
}

func checkScorers(cfg Config) error {
	names := []string{checkScore, testsScore, trace.FaultScore}
	claim := func(name string, hasScore bool) error {
		if name == "" || !hasScore {
			return errors.New("a Scorer needs a Name and a Score")
		}
		if slices.Contains(names, name) {
			return fmt.Errorf("a scorer cannot be named %q: that name is taken", name)
		}
		names = append(names, name)
		return nil
	}
	var err error
	for _, scorer := range cfg.Scorers {
		err = cmp.Or(err, claim(scorer.Name, scorer.Score != nil))
	}
	for _, scorer := range cfg.GroupScorers {
		err = cmp.Or(err, claim(scorer.Name, scorer.Score != nil))
	}
	return err
}

// Run waits for a free slot, runs the job, and returns the rollout sealed and
// scored. How it went is in the summary: the error is for a job that is not valid,
// that ctx cancelled before it began, or that could not be recorded. Cancelling
// ctx later seals the rollout as interrupted, or leaves a sealed one unscored.
func (r *Runner) Run(ctx context.Context, job Job) (trace.Summary, error) {
	if err := r.Validate(job); err != nil {
		return trace.Summary{}, err
	}
	select {
	case r.slots <- struct{}{}:
		defer func() { <-r.slots }()
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return trace.Summary{}, ctx.Err()
	}
	for attempt := 0; ; attempt++ {
		summary, err := r.attempt(ctx, job)
		if err == nil && replay.Restarts(summary.Ending) && ctx.Err() == nil {
			r.cfg.Logger.Warn().Msg(summary.Reason)
			job.Options.Replay = nil
			summary, err = r.attempt(ctx, job)
		}
		if err != nil || !Retryable(summary.Ending) || attempt >= r.cfg.Retries || ctx.Err() != nil {
			return summary, err
		}
		r.cfg.Logger.Warn().Str("rollout", summary.ID).Str("cause", string(summary.Cause)).Str("reason", summary.Reason).Msg("trying again")
	}
}

// Retryable reports whether the infrastructure is to blame for an ending: the
// model server, the sandbox, the store or a neighbour. To repeat any other failure,
// or one that was given a reward, would pick among the policy's own outcomes.
func Retryable(end trace.Ending) bool { return ending.Retryable(end) }

// RunAll starts the jobs in order, and yields each result as it finishes. When ctx
// is cancelled or the loop breaks, what is running is interrupted and waited for,
// and the jobs that never began yield nothing.
func (r *Runner) RunAll(ctx context.Context, jobs []Job) iter.Seq[Result] {
	return r.RunEach(ctx, slices.Values(jobs))
}

// RunEach is [Runner.RunAll] for more jobs than are worth holding. It asks for
// the next only when it has started the last, and does so on a goroutine of its own.
func (r *Runner) RunEach(ctx context.Context, jobs iter.Seq[Job]) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		ctx, cancel := context.WithCancel(ctx)
		results := make(chan Result)
		defer func() {
			cancel()
			for range results {
			}
		}()
		go r.startEach(ctx, jobs, results)
		for result := range results {
			if !yield(result) {
				return
			}
		}
	}
}

// startEach runs the jobs, as many at once as the Runner may, and closes results after the last.
func (r *Runner) startEach(ctx context.Context, jobs iter.Seq[Job], results chan<- Result) {
	var running sync.WaitGroup
	room := make(chan struct{}, r.cfg.Concurrency)
	started := 0
	for job := range jobs {
		room <- struct{}{}
		if ctx.Err() != nil {
			break
		}
		index := started
		started++
		running.Go(func() {
			defer func() { <-room }()
			summary, err := r.Run(ctx, job)
			if err == nil || !errors.Is(err, ctx.Err()) {
				results <- Result{index, summary, err}
			}
		})
	}
	running.Wait()
	close(results)
}
