package rollout

import (
	"encoding/json"

	"github.com/interpose/interpose/internal/tasks"
)

// Task is a checked task: a prompt, the workspace to start in, and how to check
// the outcome. It is immutable. docs/tasks.md lists the fields.
type Task struct{ spec *tasks.Task }

// ParseTask reads one task object, such as a line of a task file or the Task of
// a stored rollout. Its errors name the field.
func ParseTask(data []byte) (*Task, error) {
	spec, err := tasks.Parse(data)
	if err != nil {
		return nil, err
	}
	return &Task{spec}, nil
}

// LoadTasks reads a file, a folder or a glob, in any format of docs/tasks.md. The
// prompt is in the field promptField, which may be a dotted path, or in "prompt"
// if that is empty. A task with no ID gets its position, from 1, and the second
// with the ID "a" gets "a#2". Errors name the file, the line and the field.
func LoadTasks(path, promptField string) ([]*Task, error) {
	specs, err := tasks.Load(path, promptField)
	if err != nil {
		return nil, err
	}
	list := make([]*Task, len(specs))
	for i, spec := range specs {
		list[i] = &Task{spec}
	}
	return list, nil
}

// ID returns the task's ID as text. It may be empty.
func (t *Task) ID() string { return t.spec.ID }

// JSON returns the task's whole object, which the caller must not change.
func (t *Task) JSON() json.RawMessage { return t.spec.JSON }
