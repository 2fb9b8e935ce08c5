// Package harbor runs a Harbor task as Harbor does: its containers, its steps and its
// tests. Package tasks reads the task, and package rollout puts the agent to work in it.
//
// A [Trial] goes: Start; the agent works; while Advance says so, the agent works again; Score; Close.
package harbor

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/timelimit"
)

// Where a task expects things.
const (
	testsDir    = "/tests"
	rewardsDir  = "/logs/verifier"
	solutionDir = "/solution"
)

var logDirs = []string{"/logs", "/logs/agent", tasks.ArtifactsDir, rewardsDir}

// Trial is one rollout's use of a task. The caller sets the exported fields.
type Trial struct {
	Plan  *tasks.HarborPlan
	Boxes *sandbox.Lease
	// Agent is the spec of the agent's box, as far as it does not depend on the task.
	// The files of all the trial's boxes go below its Dir.
	Agent sandbox.Spec
	// Solving says that [Trial.Solve] will take the agent's place.
	Solving bool
	// SpareProcesses lets the agent's processes outlive the last tests, for a check that follows.
	SpareProcesses bool
	// SetupTimeout limits each wait that the task does not, and TestTimeout the tests of a task that sets no limit.
	SetupTimeout, TestTimeout time.Duration

	environment *environment
	// current is the index of the step that the agent is at.
	current int
	// lingering says that the last command left processes running.
	lingering bool
	outcomes  []outcome
	// over is set once no further step is due, though there may be more.
	over bool
}

// Start brings the task's containers up. Call Close whether it succeeds or not.
func (t *Trial) Start(ctx context.Context) error {
	spec := t.Agent
	spec.Seed, spec.Folders = true, slices.Concat(spec.Folders, logDirs)
	if t.Solving {
		spec.Folders = append(spec.Folders, solutionDir)
	}
	networks := []tasks.Network{t.Plan.Environment.Network}
	shared := false
	for _, step := range t.Plan.Steps {
		networks = append(networks, step.Agent.Network)
		spec.Folders = append(spec.Folders, t.artifactFolders(step.Tests)...)
		if step.Tests.Separate == nil {
			shared, networks = true, append(networks, step.Tests.Network)
		} else if err := t.prepareImages(ctx, *step.Tests.Separate); err != nil { // now, and not after the agent's work
			return fmt.Errorf("the verifier's image: %w", err)
		}
	}
	if shared {
		spec.Secludes, spec.SecludedFolders = true, append(slices.Clip(spec.SecludedFolders), testsDir, rewardsDir)
	}

	t.environment = &environment{}
	if err := t.environment.open(ctx, t, t.Plan.Environment, spec, networks); err != nil {
		return err
	}
	ctx, cancel := timelimit.With(ctx, t.SetupTimeout)
	defer cancel()
	if err := t.environment.start(ctx, t.Plan.Environment); err != nil {
		return err
	}
	if shared && len(t.Plan.Steps) == 1 { // its tests go over what the image has there
		err := copyBetween(ctx, t.Box(), testsDir, t.Box(), sandbox.Upload{Place: sandbox.Place{Path: testsDir, Secluded: true}}, nil)
		if err != nil {
			return err
		}
	}
	if err := t.awaitHealth(ctx, t.Plan.Environment.Healthcheck, ""); err != nil {
		return err
	}
	return t.awaitMCPServers(ctx)
}

func (t *Trial) prepareImages(ctx context.Context, e tasks.Environment) error {
	for _, service := range e.Services {
		if err := t.Boxes.Prepare(ctx, sandbox.Spec{Machine: service.Machine}); err != nil {
			return err
		}
	}
	return nil
}

// Box returns the agent's box, once Start has succeeded.
func (t *Trial) Box() sandbox.Box { return t.environment.main().box }

// Step returns the step that the agent is at, and its index.
func (t *Trial) Step() (tasks.Step, int) { return t.Plan.Steps[t.current], t.current }

// User returns whom the agent runs as in this step. It is empty for the image's user.
func (t *Trial) User() string {
	return cmp.Or(t.Plan.Steps[t.current].Agent.User, t.environment.main().User)
}

// Run runs a command as the agent would.
func (t *Trial) Run(ctx context.Context, c sandbox.Command) (sandbox.Result, error) {
	c.User = t.User()
	result, err := t.Box().Run(ctx, t.environment.main().command(c))
	t.lingering = result.Lingering
	return result, err
}

// PrepareStep gets the current step ready for the agent. Advance does so for all but the first.
func (t *Trial) PrepareStep(ctx context.Context) error {
	ctx, cancel := timelimit.With(ctx, t.SetupTimeout)
	defer cancel()
	step, _ := t.Step()
	dir := t.Box().Inside().Dir
	if step.Files != "" {
		if err := upload(ctx, t.Box(), sandbox.Upload{Place: sandbox.Place{Path: dir}}, folder{path: step.Files}); err != nil {
			return err
		}
	}
	if step.HasSetup {
		result, err := t.Run(ctx, sandbox.Command{Args: []string{"bash", path.Join(dir, "setup.sh")}, Linger: true})
		if err := cmp.Or(err, result.Failure()); err != nil {
			return fmt.Errorf("setup.sh: %w", err)
		}
	}
	if err := t.awaitHealth(ctx, step.Healthcheck, t.User()); err != nil {
		return err
	}
	t.environment.network.Store(&step.Agent.Network)
	return t.checkSkills(ctx)
}

// checkSkills finds out if the task's skills would have come with an image that is not in use.
func (t *Trial) checkSkills(ctx context.Context) error {
	if t.Plan.Skills == "" || t.Boxes.Kind == sandbox.Container {
		return nil
	}
	result, err := t.Run(ctx, sandbox.Command{Args: []string{"test", "-d", t.Plan.Skills}, Linger: true})
	if err == nil && result.Code != 0 {
		return fmt.Errorf("the task's skills_dir %s is not found", t.Plan.Skills)
	}
	return err
}

func (t *Trial) awaitHealth(ctx context.Context, check *tasks.Healthcheck, user string) error {
	if check == nil {
		return nil
	}
	command := sandbox.Shell(check.Command)
	command.User = user
	return t.environment.main().awaitHealth(ctx, command, *check)
}

// Solve runs the current step's solution.
func (t *Trial) Solve(ctx context.Context) (sandbox.Result, error) {
	step, _ := t.Step()
	to := sandbox.Upload{Place: sandbox.Place{Path: solutionDir}}
	if err := upload(ctx, t.Box(), to, folder{path: step.Solution, ignoring: true}); err != nil {
		return sandbox.Result{}, err
	}
	solve := sandbox.Shell(solutionDir+"/solve.sh", append([]string{"DEBIAN_FRONTEND=noninteractive"}, step.SolutionEnv...)...)
	solve.Linger = true
	return t.Run(ctx, solve)
}

// Advance tests the step that the agent has finished, and reports whether it has another
// to do. It leaves the last step's tests to Score. remark goes into the step's note.
func (t *Trial) Advance(ctx context.Context, remark string) bool {
	if t.current == len(t.Plan.Steps)-1 {
		return false
	}
	step, _ := t.Step()
	done := t.test(ctx, false)
	done.output += remark
	t.outcomes = append(t.outcomes, done)
	if done.err != nil || !reaches(done.reward, step.MinReward) {
		t.over = true
		return false
	}
	t.current++
	t.environment.network.Store(&t.Plan.Environment.Network)
	if err := t.PrepareStep(ctx); err != nil {
		t.outcomes, t.over = append(t.outcomes, outcome{err: err}), true
		return false
	}
	return true
}

// Kill ends every process, in all of the task's containers. Their files stay.
func (t *Trial) Kill() error { return t.environment.kill() }

// Close removes the containers.
func (t *Trial) Close() {
	if t.environment != nil {
		t.environment.close()
	}
}

// verifierSpec is the spec of a separate verifier's own box.
func (t *Trial) verifierSpec(tests tasks.Tests) sandbox.Spec {
	spec := sandbox.Spec{
		Dir: filepath.Join(t.Agent.Dir, fmt.Sprint("verifier-", t.current)), Hidden: t.Agent.Hidden,
		Folders: slices.Concat(logDirs, t.artifactFolders(tests)),
	}
	if t.Boxes.Kind != sandbox.Container {
		spec.Folders = append(spec.Folders, testsDir, t.Box().Inside().Workspace)
	}
	return spec
}
