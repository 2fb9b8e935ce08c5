package run

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
)

// TaskOptions say how rows become tasks, and which of them run.
type TaskOptions = tasks.Options

// Source returns where the Spec's tasks come from.
func (s *Spec) Source() (tasks.Source, error) {
	switch {
	case s.Replay != nil:
		parent := s.Replay.Trace
		if _, err := rollout.ParseTask(parent.Task); err != nil {
			return tasks.Source{}, refuse("tasks", "the task of rollout %.8s cannot be run: %w", parent.ID, err)
		}
		source := tasks.Source{Objects: []json.RawMessage{parent.Task}}
		if parent.TaskID != "" {
			source.IDs = []string{parent.TaskID}
		}
		return source, nil
	case len(s.Tasks) > 0 || s.TaskFile != "":
		return tasks.Source{Path: s.TaskFile, Objects: s.Tasks, IDs: s.TaskIDs, Options: s.TaskOptions}, nil
	case s.resumed:
		return tasks.Source{}, refuse("tasks", "run %s did not get its tasks from a file, so give them again", s.Name)
	}
	return tasks.Source{}, refuse("tasks", "want a list of at least one task, or a task file")
}

// Glance checks the first tasks of the Spec, so that a plain mistake is refused
// before a host is started. [Host.Plan] checks them all.
func (s *Spec) Glance() error {
	const enough = 1000
	source, err := s.Source()
	if err != nil {
		return err
	}
	if readsOnlyOnce(source.Path) {
		return nil
	}
	if limit := valueOf(source.Limit); limit == 0 || limit > enough {
		source.Limit = new(enough)
	}
	_, err = source.Choose(func(row tasks.Row) error {
		_, err := row.Parse()
		return err
	})
	return s.refusalOf(err)
}

// readsOnlyOnce reports whether a path is a pipe, or an open file such as /dev/stdin.
func readsOnlyOnce(path string) bool {
	info, err := os.Stat(path)
	if err != nil || info.IsDir() {
		return false
	}
	return !info.Mode().IsRegular() || strings.HasPrefix(path, "/dev/")
}

// refusalOf names the part of the Spec that an error of [tasks.Source.Choose] is about.
func (s *Spec) refusalOf(err error) error {
	if err == nil {
		return nil
	}
	option, ofOption := errors.AsType[*tasks.OptionError](err)
	row, ofRow := errors.AsType[*tasks.RowError](err)
	switch {
	case ofOption:
		return &Refusal{Field: option.Option, Err: err}
	case s.Tasks == nil && s.Replay == nil:
		return &Refusal{Field: "task_file", Err: err}
	case ofRow:
		return &Refusal{Field: fmt.Sprintf("tasks[%d]", row.Index), Err: err}
	}
	return &Refusal{Field: "tasks", Err: err}
}

// checkTasks reads the Spec's tasks once, checks each against the harness and the
// sandbox, and keeps those that are to run in the plan's spool.
func (p *Plan) checkTasks(ctx context.Context) (warnings []string, err error) {
	source, err := p.spec.Source()
	if err != nil {
		return nil, err
	}
	var fault error // which is no row's
	warnings, err = source.Choose(func(row tasks.Row) error {
		if row.Err != nil {
			return row.Err
		}
		task := spooled{Index: row.Index, ID: row.ID, JSON: row.JSON}
		job, err := p.job(task)
		if err != nil {
			return err
		}
		if err := p.host.Runner.Validate(job); err != nil {
			return err
		}
		for _, task := range p.spec.copies(task) {
			fault = cmp.Or(fault, p.keep(ctx, task))
		}
		return fault
	})
	if fault != nil {
		return nil, fault
	}
	return warnings, p.spec.refusalOf(err)
}

func (p *Plan) keep(ctx context.Context, task spooled) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if !p.spec.DryRun && p.spec.N > p.host.MaxRollouts/(p.tasks.count+1) {
		return refuse("n", "a run can have at most %d rollouts; start several", p.host.MaxRollouts)
	}
	return p.tasks.add(task)
}

// Indexes returns the place in the source of each task that was chosen.
func (p *Plan) Indexes() ([]int, error) {
	var indexes []int
	err := p.tasks.each(func(_ int, task spooled) error {
		indexes = append(indexes, task.Index)
		return nil
	})
	return indexes, err
}
