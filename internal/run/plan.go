package run

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Host is what the runs of one process share. Their model, interceptors, sandbox
// and scorers are its Runner's. It is safe for concurrent use.
type Host struct {
	Store    *storage.Store
	Runner   *rollout.Runner
	Defaults Defaults
	// MaxRollouts limits the size of one run.
	MaxRollouts int
	// Harness returns the harness of this name, or nil for the Runner's own.
	Harness func(name string) (harnesses.Harness, error)

	// Workspace, Hidden and HasScorers repeat what the Runner was made with.
	Workspace  string
	Hidden     []string
	HasScorers bool
	// Record says how the process was started. Each run's record begins as a copy.
	Record Record
	// HarnessFlags names the flags that describe the Runner's own harness, and would not fit another.
	HarnessFlags []string

	digests sync.Map // of Workspace, by the files that a run hides
}

// Plan is a run that is ready to start. Close it, whether or not it has run.
type Plan struct {
	// Name is the run's.
	Name string
	// Finished holds the rollouts that a resumed run had already, and Total counts those and the rest.
	Finished []Result
	Total    int

	host      *Host
	jobs      []rollout.Job
	taskOf    []int // the index of each job's task
	stopAfter int
	release   func()
}

// Result is a finished rollout.
type Result struct {
	// Index is its task's place among the Spec's tasks.
	Index int `json:"index"`
	// MissingResults counts, for a replay, the recorded tool results that it never
	// gave. Those were not compared, so no difference shows in them.
	MissingResults int `json:"missing_results,omitempty"`
	trace.Summary
}

// Plan checks every task of the Spec, works out which rollouts are still to be
// run, and records the run. A fault of the Spec's is a [*Refusal].
func (h *Host) Plan(spec Spec) (*Plan, error) {
	spec.Name = cmp.Or(spec.Name, spec.Submission, uuid.NewString())
	spec.N = cmp.Or(spec.N, 1)
	if spec.Replay != nil && spec.Harness == "" {
		return nil, refuse("harness", "interpose did not start that rollout's agent; name one, or fork it with POST /api/rollouts")
	}
	if err := spec.LoadTasks(); err != nil {
		return nil, err
	}
	if !spec.DryRun && spec.N > h.MaxRollouts/len(spec.Tasks) {
		return nil, refuse("n", "a run can have at most %d rollouts; start several", h.MaxRollouts)
	}
	shared, err := h.sharedJob(spec)
	if err != nil {
		return nil, err
	}
	for i := range spec.Tasks {
		if err := h.Runner.Validate(spec.job(shared, i)); err != nil {
			return nil, &Refusal{Field: fmt.Sprintf("tasks[%d]", i), Err: err}
		}
	}

	release, err := claim(h.Store, spec)
	if err != nil {
		return nil, err
	}
	finished, err := h.finished(spec)
	if err == nil && !spec.DryRun {
		err = h.record(spec, shared.Harness != nil)
	}
	if err != nil {
		release()
		return nil, err
	}

	plan := &Plan{Name: spec.Name, host: h, stopAfter: valueOf(spec.StopAfter), release: release}
	for i := range spec.Tasks {
		job := spec.job(shared, i)
		for _, summary := range finished[i] {
			plan.Finished = append(plan.Finished, Result{Index: i, Summary: summary})
			job.Options.Group = summary.Group // the rest of the group joins them
		}
		if spec.DryRun {
			continue
		}
		for range spec.N - len(finished[i]) {
			plan.jobs = append(plan.jobs, job)
			plan.taskOf = append(plan.taskOf, i)
		}
	}
	plan.Total = len(plan.Finished) + len(plan.jobs)
	return plan, nil
}

// never is the timeout of a run that has lifted the limit. A Runner takes 0 for its own default.
const never = 100 * 365 * 24 * time.Hour

// sharedJob returns what all jobs of the Spec have in common.
func (h *Host) sharedJob(spec Spec) (rollout.Job, error) {
	harness, err := h.Harness(spec.Harness)
	if err != nil {
		return rollout.Job{}, &Refusal{Field: "harness", Err: err}
	}
	settings := spec.settle(h.Defaults)
	job := rollout.Job{Harness: harness, Options: spec.Options(h.Defaults), Hidden: settings.Hidden}
	if settings.Timeout != nil && *settings.Timeout == 0 {
		job.Options.Timeout = never
	}
	return job, nil
}

// job returns the job for task i.
func (s *Spec) job(shared rollout.Job, i int) rollout.Job {
	job := shared
	job.Task = s.Tasks[i]
	job.Options.TaskID = s.taskID(i)
	job.Options.Group = s.group(i)
	return job
}

// taskID returns the ID of task i. In a file, one that has none is known by its position.
func (s *Spec) taskID(i int) string {
	switch {
	case s.Replay != nil:
		return cmp.Or(s.Replay.Trace.TaskID, s.Tasks[i].ID())
	case s.TaskFile != "":
		return cmp.Or(s.Tasks[i].ID(), strconv.Itoa(i+1))
	}
	return s.Tasks[i].ID()
}

// group returns the group of task i's rollouts.
func (s *Spec) group(i int) string {
	switch {
	case s.Group != "":
		return s.Group
	case s.Submission != "":
		return s.Submission + "/" + strconv.Itoa(i)
	}
	return s.Name + "/" + s.taskID(i)
}

// Run runs the rollouts that are not among Finished, and reports each once it is
// scored. It returns why the run stopped early, or nil: ctx was cancelled, report
// or the store failed, or too many rollouts failed in a row. Those that were under
// way then are still reported, as interrupted.
func (p *Plan) Run(ctx context.Context, report func(Result) error) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	streaks := newStreaks(p.taskOf, p.stopAfter)
	left := len(p.jobs)
	for result := range p.host.Runner.RunAll(ctx, p.jobs) {
		if result.Err != nil {
			stop(fmt.Errorf("a rollout could not be recorded: %w", result.Err))
			continue
		}
		left--
		if err := p.deliver(result, report); err != nil {
			stop(err)
		}
		if err := streaks.add(result); err != nil && left > 0 {
			stop(err)
		}
	}
	return context.Cause(ctx)
}

func (p *Plan) deliver(done rollout.Result, report func(Result) error) error {
	result := Result{Index: p.taskOf[done.Index], Summary: done.Summary}
	replay := p.jobs[done.Index].Options.Replay
	if replay != nil && !replay.Live {
		missing, err := missingResults(p.host.Store, replay.Trace, done.ID)
		if err != nil {
			return err
		}
		result.MissingResults = missing
	}
	return report(result)
}

// Close lets the run be resumed.
func (p *Plan) Close() { p.release() }
