package rollout

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/sandbox"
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
	err := r.fitsHarness(task, harness)
	if err != nil {
		err = &tasks.Unsupported{Err: err}
	} else {
		err = r.fitsSandbox(task)
	}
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

func (r *Runner) fitsHarness(task *tasks.Task, harness harnesses.Harness) error {
	if info := harness.Info(); len(task.History) > 0 && !info.TakesHistory {
		return tasks.Unsupportedf("the %s harness cannot start from a prompt with history (assistant messages): use --harness chat or bash", info.Name)
	}
	_, err := harness.Processes(harnesses.Rollout{
		URL: "http://127.0.0.1:1", Key: "key", Workspace: "/workspace", Home: "/home", Self: "/interpose",
		System: task.System, History: task.History, Turns: task.Turns,
	})
	if err != nil {
		return &tasks.Unsupported{Err: err}
	}
	return nil
}

func (r *Runner) fitsSandbox(task *tasks.Task) error {
	kind := r.boxes.Kind
	if h := task.Harbor; h != nil {
		switch {
		case kind == sandbox.None:
			return tasks.Unsupportedf("a Harbor task needs /tests and /logs of its own: use --sandbox bwrap or container")
		case kind != sandbox.Container && task.Image != "":
			return tasks.Unsupportedf("environment.docker_image needs --sandbox container")
		case kind != sandbox.Container && h.Builds:
			return tasks.Unsupportedf("environment/Dockerfile needs --sandbox container")
		case h.Online != nil && *h.Online && len(r.cfg.Sandbox.AllowHosts) == 0:
			return tasks.Unsupportedf("environment.allow_internet or network_mode asks for the internet: name the hosts with --allow-host, or '*' for all")
		case h.Online == nil && len(r.cfg.Sandbox.AllowHosts) == 0:
			r.warnOnce("a Harbor task that sets no network_mode has the internet under Harbor, and none here; " +
				"if its tests download anything they may score 0, so give --allow-host")
		}
	}
	switch {
	case kind == sandbox.Container && cmp.Or(task.Image, task.Build, r.cfg.Sandbox.Image) == "":
		return errors.New(`field "image" is missing, and a container needs one: add it, or give --image`)
	case kind != sandbox.Container && task.Machine != (sandbox.Machine{WritableRoot: task.WritableRoot}):
		r.warnOnce("a task names an image or limits, which only --sandbox container honours; it runs on this machine's programs, without limits")
	}
	if kind == sandbox.None && task.Workdir != "" {
		r.warnOnce("a task names a workdir, which needs a sandbox; it runs in a temporary folder")
	}
	return nil
}

func (r *Runner) warnOnce(message string) {
	if _, said := r.warned.LoadOrStore(message, true); !said {
		r.cfg.Logger.Warn().Msg(message)
	}
}
