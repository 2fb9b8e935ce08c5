package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/standin"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/trace"
)

// Verdict is what validating a task comes to.
type Verdict string

// The verdicts.
const (
	OK              Verdict = "ok"
	Refused         Verdict = "refused"
	NoSolution      Verdict = "no_solution"
	SolutionFails   Verdict = "solution_fails"
	PassesUntouched Verdict = "passes_untouched"
	Flaky           Verdict = "flaky"
)

// Fit reports whether nothing was found against training on the task.
func (v Verdict) Fit() bool { return v == OK || v == NoSolution }

// Finding is the verdict on one task, and what it rests on.
type Finding struct {
	Task    string  `json:"task"`
	Verdict Verdict `json:"verdict"`
	// Reason says why in a line. It is empty if all is well. Output is that of the tests in the try that shows it.
	Reason string `json:"reason"`
	Output string `json:"output"`
	// Solution holds the tries of the task's solution, and Untouched those in which nothing was done.
	Solution  []Try `json:"solution"`
	Untouched []Try `json:"untouched"`
}

// Try is one rollout with a stand-in for the agent.
type Try struct {
	Reward *float64           `json:"reward"`
	Scores map[string]float64 `json:"scores"`
	// Problem is what went wrong, if anything did, with the sandbox, the solution or a scorer.
	Problem string `json:"problem,omitempty"`
	// Output holds the notes of its scores.
	Output string `json:"output"`

	// unstarted says that the task's sandbox could not be made ready.
	unstarted bool
}

// Validation tries the tasks of a Spec without a model: N times with each one's
// solution, and N times with nothing done. Its rollouts go through the Runner like
// any others, so give the Host a store that can be thrown away. Close it.
type Validation struct {
	// Total counts the tasks, and Warnings are those of [Plan].
	Total    int
	Warnings []string

	plan *Plan
	// agent, if not nil, is a harness that each task must also fit.
	agent      harnesses.Harness
	passReward float64
}

// Validation reads the Spec's tasks. A try passes with a reward of at least passReward. The
// tasks are also checked against the Spec's harness, if it names one, which is never started.
func (h *Host) Validation(ctx context.Context, spec Spec, passReward float64) (*Validation, error) {
	plan, err := h.newPlan(spec)
	if err != nil {
		return nil, err
	}
	v := &Validation{plan: plan, agent: plan.shared.Harness, passReward: passReward}
	source, err := spec.Source()
	if err == nil {
		v.Warnings, err = source.Choose(func(row tasks.Row) error { return v.keep(ctx, row) })
		err = spec.refusalOf(err)
	}
	if err != nil {
		v.Close()
		return nil, err
	}
	v.Total = plan.tasks.count
	return v, nil
}

// keep spools a task, with its refusal if it has one. One bad task must not hide the verdicts on the rest.
func (v *Validation) keep(ctx context.Context, row tasks.Row) error {
	task := spooled{Index: row.Index, ID: cmp.Or(row.ID, row.Origin), JSON: row.JSON}
	err := row.Err
	if err == nil {
		_, err = v.jobs(task)
	}
	if _, unsupported := errors.AsType[*tasks.Unsupported](err); unsupported && v.plan.spec.SkipUnsupported {
		return err
	}
	if err != nil {
		task.JSON, task.Refusal = nil, err.Error()
	}
	return v.plan.keep(ctx, task)
}

// jobs returns a task's tries, those of its solution first.
func (v *Validation) jobs(task spooled) ([]rollout.Job, error) {
	job, err := v.plan.job(task)
	if err != nil {
		return nil, err
	}
	runner := v.plan.host.Runner
	if v.agent != nil {
		if err := runner.Validate(job); err != nil {
			return nil, err
		}
	}
	var jobs []rollout.Job
	for _, standIn := range []standin.StandIn{standin.Solution, standin.Nothing} {
		job.Harness = standIn
		err := runner.Validate(job)
		if errors.Is(err, standin.ErrNoSolution) {
			continue
		}
		if err != nil {
			return nil, err
		}
		jobs = append(jobs, slices.Repeat([]rollout.Job{job}, v.plan.spec.N)...)
	}
	return jobs, nil
}

// pending is a task whose tries are under way.
type pending struct {
	Finding
	left int
}

// tryOf says which task a job is for, and whether it runs the solution.
type tryOf struct {
	task    *pending
	solving bool
}

// Run reports each task's finding, one at a time, as soon as it has one. It returns why it stopped early, or nil.
func (v *Validation) Run(ctx context.Context, report func(Finding) error) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var reporting sync.Mutex
	deliver := func(f Finding) {
		reporting.Lock()
		defer reporting.Unlock()
		if err := report(f); err != nil {
			stop(err)
		}
	}
	var underWay sync.Map // the tryOf of each job, by its number
	for result := range v.plan.host.Runner.RunEach(ctx, v.allJobs(&underWay, deliver, stop)) {
		entry, _ := underWay.LoadAndDelete(result.Index)
		of := entry.(tryOf)
		try, err := v.try(result)
		if err != nil {
			stop(err)
		}
		if ctx.Err() != nil { // a try that was cut short proves nothing
			continue
		}
		if of.solving {
			of.task.Solution = append(of.task.Solution, try)
		} else {
			of.task.Untouched = append(of.task.Untouched, try)
		}
		of.task.left--
		if of.task.left == 0 {
			deliver(of.task.judged(v.passReward))
		}
	}
	return context.Cause(ctx)
}

// allJobs makes each job when it is asked for, and notes it in underWay. It delivers the refusals as it meets them.
func (v *Validation) allJobs(underWay *sync.Map, deliver func(Finding), fail func(error)) iter.Seq[rollout.Job] {
	return func(yield func(rollout.Job) bool) {
		number := 0
		err := v.plan.tasks.each(func(_ int, task spooled) error {
			finding := Finding{Task: task.ID, Solution: []Try{}, Untouched: []Try{}}
			if task.Refusal != "" {
				finding.Verdict, finding.Reason = Refused, task.Refusal
				deliver(finding)
				return nil
			}
			jobs, err := v.jobs(task)
			if err != nil { // a Harbor task's folder has changed
				return fmt.Errorf("task %q can no longer be read: %w", task.ID, err)
			}
			tried := &pending{Finding: finding, left: len(jobs)}
			for _, job := range jobs {
				underWay.Store(number, tryOf{tried, job.Harness == standin.Solution})
				number++
				if !yield(job) {
					return errNoMoreWanted
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errNoMoreWanted) {
			fail(err)
		}
	}
}

func (v *Validation) try(result rollout.Result) (Try, error) {
	if result.Err != nil {
		return Try{}, result.Err
	}
	recorded, err := v.plan.host.Store.Trace(result.ID)
	if err != nil {
		return Try{}, err
	}
	try := Try{Reward: result.Reward, Scores: result.Scores, unstarted: result.Status == trace.Failed}
	problems := []string{result.Reason}
	for _, name := range slices.Sorted(maps.Keys(result.ScoreErrors)) {
		problems = append(problems, name+": "+result.ScoreErrors[name])
	}
	try.Problem = strings.TrimPrefix(strings.Join(problems, "; "), "; ")
	var notes []string
	for _, name := range slices.Sorted(maps.Keys(recorded.ScoreNotes)) {
		if note := recorded.ScoreNotes[name]; !slices.Contains(notes, note) {
			notes = append(notes, note)
		}
	}
	try.Output = strings.Join(notes, "\n")
	return try, nil
}

// Close frees the tasks.
func (v *Validation) Close() { v.plan.Close() }
