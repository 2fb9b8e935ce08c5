// Package run takes a run from its description to its results.
//
// The command line and the control API, and through that Python and Ray, each
// fill in a [Spec]. [Host.Plan] checks it, records it and works out which rollouts
// it needs, and [Plan.Run] runs those. A fork, a replay and a resumed run are
// Specs that take over something stored: see [Spec.Fork] and [Spec.Resume].
package run

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/interpose/interpose/interception"
)

// Spec describes a run. It holds only what its caller chose: a field that is
// zero or nil is inherited, or has the host's default. The fields that have a
// JSON name are stored with the run, and come back when it is resumed.
type Spec struct {
	// Name is recorded as each rollout's run. If it is empty, the run gets a new ID.
	Name string `json:"-"`
	// Submission sets this Spec apart where several may share a Name, as in the
	// control API. A task's group is then SUBMISSION/INDEX, and otherwise NAME/TASK.
	Submission string `json:"-"`

	// TaskFile is the file, folder or glob that the tasks are from. Agents never see it.
	TaskFile string `json:"task_file,omitempty"`
	// Tasks holds the rows, if the caller has them. Otherwise TaskFile is read.
	// TaskIDs comes with rows that the caller has picked from TaskFile.
	Tasks   []json.RawMessage `json:"-"`
	TaskIDs []string          `json:"-"`
	TaskOptions

	// N is the number of rollouts of each task. The default is 1.
	N int `json:"n,omitempty"`
	// StopAfter stops the run when this many rollouts in a row fail in the same way. 0 means never.
	StopAfter *int `json:"stop_after,omitempty"`
	// DryRun checks the Spec and finds what a resumed run has finished, but starts nothing.
	DryRun bool `json:"-"`

	Harness string               `json:"harness,omitempty"`
	Enforce interception.Enforce `json:"enforce,omitempty"`
	// Group puts the rollouts of all tasks in one group.
	Group    string          `json:"group,omitempty"`
	Metadata json.RawMessage `json:"metadata,omitempty"`
	Settings
	// WholeSampling makes Sampling replace what is inherited. Otherwise it is laid over that, key by key.
	WholeSampling bool `json:"-"`

	// Position is set if the Spec is one rollout of a larger run, as on Ray: the index
	// of its task, and its number among that task's rollouts. It decides the seed.
	Position *[2]int `json:"-"`

	// Replay is set by [Spec.Fork] and [Spec.ReplayOf].
	Replay *interception.Replay `json:"-"`
	// Forks is set by [Spec.ForkAt]. Replay is then that of its first turn.
	Forks *ForkPoints `json:"forks,omitempty"`

	// OnEarlier, if set, is given each rollout that a resumed run has finished already, while the run is planned.
	OnEarlier func(Result) `json:"-"`

	resumed bool
	// inherited is from the parent rollout or the resumed run. It takes the place
	// of the host's defaults, unless it is partial: then they fill its gaps.
	inherited *Settings
	partial   bool
}

// Defaults are a host's choices for a Spec that makes none and inherits none.
type Defaults struct {
	Enforce interception.Enforce
	Settings
}

// Refusal is a fault in a Spec, found before anything has started.
type Refusal struct {
	// Field names the part that is at fault, as the control API spells it.
	Field string
	// Busy is set if the same Spec can be run once other work has finished.
	Busy bool
	Err  error
}

func (r *Refusal) Error() string { return r.Err.Error() }
func (r *Refusal) Unwrap() error { return r.Err }

func refuse(field, format string, args ...any) error {
	return &Refusal{Field: field, Err: fmt.Errorf(format, args...)}
}

// Options returns what each rollout of the Spec is opened with, but for its own seed.
func (s *Spec) Options(defaults Defaults) interception.Options {
	settings := s.settle(defaults)
	opts := interception.Options{Enforce: cmp.Or(s.Enforce, defaults.Enforce), Replay: s.Replay}
	opts.Run, opts.Group, opts.Metadata = s.Name, s.Group, s.Metadata
	opts.NamedModel, opts.AgentModels = valueOf(settings.Model), settings.AgentModels
	opts.MaxTurns = valueOf(settings.MaxTurns)
	opts.MaxTokensTotal = valueOf(settings.MaxTokensTotal)
	opts.Timeout = valueOf(settings.Timeout)
	if s.Replay != nil {
		opts.Task, opts.TaskID = s.Replay.Trace.Task, s.Replay.Trace.TaskID
	}
	return settings.on(opts)
}

// settle returns the settings that hold: the Spec's own, over those that it inherits or else the defaults.
func (s *Spec) settle(defaults Defaults) Settings {
	base := defaults.Settings
	if s.partial {
		base = s.inherited.over(base)
	} else if s.inherited != nil {
		base = *s.inherited
	}
	if s.WholeSampling {
		base.Sampling = nil
	}
	own := s.Settings
	own.Hidden = absolutes(s.Hidden)
	settled := own.over(base)
	if valueOf(settled.Model) == "" {
		settled.Model = defaults.Model
	}
	settled.Conditions = s.conditions(settled, defaults)
	return settled
}

// absolutes returns the paths that are not empty, in a form that holds from any folder.
func absolutes(paths []string) []string {
	var all []string
	for _, path := range paths {
		if path != "" {
			path, _ = filepath.Abs(path) // fails only without a working folder
			all = append(all, path)
		}
	}
	return all
}

func valueOf[T any](p *T) T {
	if p == nil {
		var zero T
		return zero
	}
	return *p
}
