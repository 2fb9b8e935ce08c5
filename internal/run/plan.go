package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/tasks"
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
	// CheckModels, if set, says whether the Runner's server has the models that a rollout asks for.
	CheckModels func(interception.Options) error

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
	// Total counts the rollouts that a resumed run had already, and the rest.
	Total int
	// Warnings say which tasks were skipped, and what those that run will lack.
	Warnings []string

	host    *Host
	spec    Spec
	shared  rollout.Job
	tasks   *spool
	earlier earlier
	groups  *groups
	// releases give up the plan's locks.
	releases []func()
}

// Result is a finished rollout.
type Result struct {
	// Index is its task's place among the Spec's tasks, with those that were not chosen.
	Index int `json:"index"`
	// MissingResults counts, for a replay, the recorded tool results that it never
	// gave. Those were not compared, so no difference shows in them.
	MissingResults int `json:"missing_results,omitempty"`
	trace.Summary
}

// Plan checks every task of the Spec, works out which rollouts are still to be
// run, and records the run. A fault of the Spec's is a [*Refusal].
func (h *Host) Plan(ctx context.Context, spec Spec) (*Plan, error) {
	plan, err := h.newPlan(spec)
	if err != nil {
		return nil, err
	}
	if err := plan.prepare(ctx); err != nil {
		plan.Close()
		return nil, err
	}
	return plan, nil
}

// newPlan returns a plan that has no tasks yet.
func (h *Host) newPlan(spec Spec) (*Plan, error) {
	spec.Name = cmp.Or(spec.Name, spec.Submission, uuid.NewString())
	spec.N = cmp.Or(spec.N, 1)
	if spec.Replay != nil && spec.Harness == "" {
		return nil, refuse("harness", "interpose did not start that rollout's agent; name one, or fork it with POST /api/rollouts")
	}
	if spec.TaskFile != "" {
		spec.Hidden = slices.Concat(spec.Hidden, tasks.Files(spec.TaskFile))
	}
	shared, err := h.sharedJob(spec)
	if err != nil {
		return nil, err
	}
	spool, err := newSpool(h.Store.Path())
	if err != nil {
		return nil, err
	}
	return &Plan{Name: spec.Name, host: h, spec: spec, shared: shared, tasks: spool}, nil
}

func (p *Plan) prepare(ctx context.Context) (err error) {
	p.Warnings, err = p.checkTasks(ctx)
	if err != nil {
		return err
	}
	for _, take := range []func(*storage.Store, Spec) (func(), error){claim, holdParent} {
		release, err := take(p.host.Store, p.spec)
		if err != nil {
			return err
		}
		p.releases = append(p.releases, release)
	}
	p.groups = p.newGroups()
	p.earlier, err = p.findEarlier(ctx)
	if err != nil {
		return err
	}
	if p.spec.DryRun {
		p.Total = p.earlier.total
		return nil
	}
	p.Total = p.tasks.count * p.spec.N
	return p.host.record(p.spec, p.shared.Harness != nil)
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
	if h.CheckModels != nil {
		if err := h.CheckModels(job.Options); err != nil {
			return job, &Refusal{Field: "model", Err: err}
		}
	}
	if settings.Timeout != nil && *settings.Timeout == 0 {
		job.Options.Timeout = never
	}
	return job, nil
}

// job returns the job for each rollout of a task.
func (p *Plan) job(task spooled) (rollout.Job, error) {
	parsed, err := rollout.ParseTask(task.JSON)
	job := p.shared
	job.Task = parsed
	job.Options.TaskID = task.ID
	job.Options.Replay = p.spec.forTask(task.Index).Replay
	job.Options.Group = p.spec.group(task.Index, task.ID)
	return job, err
}

// group returns the group of a task's rollouts.
func (s *Spec) group(index int, taskID string) string {
	switch {
	case s.Group != "":
		return s.Group
	case s.Submission != "":
		return s.Submission + "/" + strconv.Itoa(index)
	case s.ForksSeveralTurns():
		return fmt.Sprintf("%s/%s/turn-%d", s.Name, taskID, s.Forks.Turns[index])
	}
	return s.Name + "/" + taskID
}

// Run runs the rollouts that the run lacks, and reports each once it is scored, with
// its group if that has rewards.
// It returns why the run stopped early, or nil: ctx was cancelled, report or the
// store failed, or too many rollouts failed in a row. Those that were under way
// then are still reported, as interrupted.
func (p *Plan) Run(ctx context.Context, report func(Result) error) error {
	if p.spec.DryRun {
		return nil
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	streaks := newStreaks(valueOf(p.spec.StopAfter), p.tasks.count-p.earlier.fullTasks)
	left := p.Total - p.earlier.total
	out := &reporter{plan: p, fail: stop, room: make(chan struct{}, maxScoring), report: func(m member) {
		if err := p.deliver(m.Result, report); err != nil {
			stop(err)
		}
		if m.earlier {
			return
		}
		left--
		if err := streaks.add(rollout.Result{Index: m.job, Summary: m.Summary}, m.task); err != nil && left > 0 {
			stop(err)
		}
	}}
	for _, group := range p.groups.due {
		out.release(ctx, group)
	}
	var underWay sync.Map // the taskOfJob of each, by its number
	for result := range p.host.Runner.RunEach(ctx, p.jobs(&underWay, stop)) {
		entry, _ := underWay.LoadAndDelete(result.Index)
		task := entry.(taskOfJob)
		if result.Err != nil {
			stop(fmt.Errorf("a rollout could not be recorded: %w", result.Err))
			continue
		}
		finished := member{Result: Result{Index: task.index, Summary: result.Summary}, job: result.Index, task: task.number}
		out.release(ctx, p.groups.add(finished))
	}
	out.finish()
	return context.Cause(ctx)
}

// taskOfJob says which task a job is for.
type taskOfJob struct {
	// index is its place in the source, and number its place among the tasks that have jobs.
	index, number int
}

var errNoMoreWanted = errors.New("no more jobs are wanted")

// jobs makes each job when it is asked for, and notes its task in underWay.
func (p *Plan) jobs(underWay *sync.Map, fail func(error)) iter.Seq[rollout.Job] {
	return func(yield func(rollout.Job) bool) {
		jobs, tasks := 0, 0
		err := p.tasks.each(func(place int, task spooled) error {
			done := p.earlier.count(place)
			if done == p.spec.N {
				return nil
			}
			job, err := p.job(task)
			if err != nil { // a Harbor task's folder has changed
				return fmt.Errorf("task %q can no longer be read: %w", task.ID, err)
			}
			job.Options.Group = cmp.Or(p.earlier.groups[place], job.Options.Group)
			start := func(job rollout.Job) bool {
				underWay.Store(jobs, taskOfJob{task.Index, tasks})
				jobs++
				return yield(job)
			}
			for _, cutShort := range p.earlier.unfinished[place] {
				successor, err := p.successor(job, cutShort)
				if err != nil {
					return err
				}
				if !start(successor) {
					return errNoMoreWanted
				}
				done++
			}
			at := progress{task: task.Index, tasks: p.tasks.count, done: done, seeds: p.earlier.seeds[place]}
			for _, settings := range p.spec.forTask(task.Index).members(p.host.Defaults, at) {
				job.Options = settings.on(job.Options)
				if !start(job) {
					return errNoMoreWanted
				}
			}
			tasks++
			return nil
		})
		if err != nil && !errors.Is(err, errNoMoreWanted) {
			fail(err)
		}
	}
}

func (p *Plan) deliver(result Result, report func(Result) error) error {
	if replay := p.spec.Replay; replay != nil && !replay.Live {
		missing, err := missingResults(p.host.Store, replay.Trace, result.ID)
		if err != nil {
			return err
		}
		result.MissingResults = missing
	}
	return report(result)
}

// Close frees the tasks, and lets the run be resumed.
func (p *Plan) Close() {
	p.tasks.close()
	for _, release := range p.releases {
		release()
	}
}
