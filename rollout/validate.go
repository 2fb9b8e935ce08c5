package rollout

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/harbor"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/standin"
	"github.com/interpose/interpose/internal/tasks"
)

// Validate says why the job's harness or this Runner's sandbox cannot run a job.
// Call it for all jobs first, so that a bad one is found before any starts.
func (r *Runner) Validate(job Job) error {
	harness := r.harness(job)
	if job.Task == nil || job.Task.spec == nil || harness == nil || r.cfg.Server == nil {
		return errors.New("a rollout needs a Task, a Harness and a Server")
	}
	info, task := harness.Info(), job.Task.spec
	if info.Enforce == interception.Withhold && cmp.Or(job.Options.Enforce, info.Enforce) != info.Enforce {
		return fmt.Errorf("the %s harness has no hooks, so it can only enforce by withhold", info.Name)
	}
	opts := job.Options
	opts.Harness = info.Name
	if err := r.cfg.Server.Validate(opts); err != nil {
		return err
	}
	err := r.fits(task, harness)
	if err != nil && task.Origin != "" {
		return fmt.Errorf("%s: %w", task.Origin, err)
	}
	return err
}

func (r *Runner) harness(job Job) harnesses.Harness {
	if job.Harness != nil {
		return job.Harness
	}
	return r.cfg.Harness
}

func (r *Runner) fits(task *tasks.Task, harness harnesses.Harness) error {
	if task.Harbor != nil {
		return r.fitsHarbor(task, harness)
	}
	if err := fitsHarness(harness, harnesses.Rollout{System: task.System, History: task.History, Turns: task.Turns}); err != nil {
		return err
	}
	if err := r.fitsSandbox(task); err != nil {
		return err
	}
	if harness == standin.Solution && strings.TrimSpace(task.Solution) == "" {
		return standin.ErrNoSolution
	}
	return nil
}

func (r *Runner) fitsHarbor(task *tasks.Task, harness harnesses.Harness) error {
	plan, err := task.HarborPlan(harness == standin.Solution)
	if err != nil {
		return err
	}
	if err := cmp.Or(harbor.Refusal(plan, r.boxes), r.fitsTracking(plan)); err != nil {
		return err
	}
	if _, isStandIn := harness.(standin.StandIn); !isStandIn {
		told := harnesses.Rollout{System: task.System, History: task.History, Turns: task.Turns, MCPServers: plan.MCPServers, Skills: plan.Skills}
		if err := cmp.Or(fitsHarness(harness, told), harbor.AgentRefusal(plan, r.boxes)); err != nil {
			return err
		}
	}
	if info := harness.Info(); info.NoProcess {
		return tasks.Unsupportedf("a Harbor task is done with tools, and the %s harness has none: use --harness bash, claude or codex", info.Name)
	}
	for _, warning := range harbor.Warnings(plan, r.boxes) {
		r.warnOnce(warning)
	}
	r.warnOfMachine(task)
	unsolved := func(step tasks.Step) bool { return step.Solution == "" }
	if harness == standin.Solution && slices.ContainsFunc(plan.Steps, unsolved) {
		return standin.ErrNoSolution
	}
	return nil
}

// fitsHarness says what a harness cannot do of what it would be told.
func fitsHarness(harness harnesses.Harness, told harnesses.Rollout) error {
	_, isStandIn := harness.(standin.StandIn)
	switch info := harness.Info(); {
	case isStandIn:
		return nil
	case len(told.History) > 0 && !info.TakesHistory:
		return tasks.Unsupportedf("the %s harness cannot start from a prompt with history (assistant messages): use --harness chat or bash", info.Name)
	case len(told.MCPServers) > 0 && !info.TakesMCPServers:
		return tasks.Unsupportedf("the %s harness cannot use the task's mcp_servers: use --harness claude or codex", info.Name)
	case told.Skills != "" && !info.TakesSkills:
		return tasks.Unsupportedf("the %s harness cannot use the skills of the task's skills_dir: use --harness claude or codex", info.Name)
	}
	told.URL, told.Key, told.Workspace, told.Home, told.Self = "http://127.0.0.1:1", "key", "/workspace", "/home", "/interpose"
	if _, err := harness.Processes(told); err != nil {
		return &tasks.Unsupported{Err: err}
	}
	return nil
}

// fitsSandbox is for a task that is not Harbor's.
func (r *Runner) fitsSandbox(task *tasks.Task) error {
	if r.boxes.LacksImage(task.Machine) {
		return errors.New(`field "image" is missing, and a container needs one: add it, or give --image`)
	}
	r.warnOfMachine(task)
	if r.boxes.Kind == sandbox.None && task.Workdir != "" {
		r.warnOnce("a task names a workdir, which needs a sandbox; it runs in a temporary folder")
	}
	return nil
}

func (r *Runner) warnOfMachine(task *tasks.Task) {
	if !r.boxes.HasImages() && task.Image+task.Build != "" {
		r.warnOnce("a task names an image, which only --sandbox container or apptainer honours; it runs on this machine's programs")
	}
	if r.boxes.Kind != sandbox.Container && task.CPUs > 0 {
		r.warnOnce("a task names a number of cpus, which only --sandbox container honours; it may use all")
	}
}

// tellOfNoLimits says once that there are none. That is a warning if the user or a task has asked for one.
func (r *Runner) tellOfNoLimits(task *tasks.Task) {
	given := r.cfg.Sandbox
	switch {
	case r.boxes.HasLimits():
	case max(given.DiskLimit, given.MemoryLimit, task.DiskBytes, task.MemoryBytes) > 0, max(given.PidsLimit, task.Pids) > 0:
		r.warnOnce("a limit was set, but " + sandbox.NoLimitsNotice)
	default:
		if _, said := r.warned.LoadOrStore(sandbox.NoLimitsNotice, true); !said {
			r.cfg.Logger.Info().Msg(sandbox.NoLimitsNotice)
		}
	}
}

func (r *Runner) warnOnce(message string) {
	if _, said := r.warned.LoadOrStore(message, true); !said {
		r.cfg.Logger.Warn().Msg(message)
	}
}
