package control

import (
	"encoding/json"
	"maps"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/run"
)

// readSpec reads a body that has the members which rollouts and runs share, and these more.
func (a *API) readSpec(c echo.Context, spec *run.Spec, more fields) error {
	var timeout *duration
	var fork map[string]json.RawMessage
	var replay string
	maps.Copy(more, fields{
		"group": (*label)(&spec.Group), "metadata": &spec.Metadata, "enforce": &spec.Enforce, "sampling": &spec.Sampling,
		"max_turns": &spec.MaxTurns, "max_tokens_total": &spec.MaxTokensTotal, "timeout": &timeout,
		"fork": &fork, "replay": &replay, "model": &spec.Model, "agent_models": &spec.AgentModels,
	})
	if err := a.readBody(c, more); err != nil {
		return err
	}
	spec.Timeout = (*time.Duration)(timeout)
	if err := checkOptions(spec); err != nil {
		return err
	}
	if err := a.accepting(); err != nil {
		return err
	}

	switch {
	case fork != nil && replay != "":
		return badField("replay", "give fork or replay, not both")
	case fork != nil:
		return a.readFork(spec, fork)
	case replay != "":
		parent, err := run.ReadParent(a.cfg.Store, replay)
		if err != nil {
			return err
		}
		spec.ReplayOf(parent)
	}
	return nil
}

func checkOptions(spec *run.Spec) error {
	const wantLimit = "want a limit, or 0 for none"
	switch {
	case spec.Enforce != "" && spec.Enforce != interception.Hook && spec.Enforce != interception.Withhold:
		return badField("enforce", "want hook or withhold, not %q", spec.Enforce)
	case negative(spec.MaxTurns):
		return badField("max_turns", wantLimit)
	case negative(spec.MaxTokensTotal):
		return badField("max_tokens_total", wantLimit)
	case negative(spec.Timeout):
		return badField("timeout", wantLimit)
	case negative(spec.StopAfter):
		return badField("stop_after", wantLimit)
	}
	if err := dialect.CheckSampling(spec.Sampling); err != nil {
		return badField("sampling", "%s", strings.TrimPrefix(err.Error(), "sampling."))
	}
	return nil
}

func negative[N int | time.Duration](n *N) bool { return n != nil && *n < 0 }

func (a *API) readFork(spec *run.Spec, members map[string]json.RawMessage) error {
	var id string
	var turn run.Turns
	if err := (fields{"id": &id, "turn": &turn}).decode(members, "fork."); err != nil {
		return err
	}
	if id == "" {
		return badField("fork.id", "is required")
	}
	parent, err := run.ReadParent(a.cfg.Store, id)
	if err != nil {
		return err
	}
	return spec.ForkAt(parent, turn)
}

// readRunSpec reads the body that starts a run.
func (a *API) readRunSpec(c echo.Context) (run.Spec, error) {
	var spec run.Spec
	var n *int
	var resume label
	members := fields{
		"tasks": &spec.Tasks, "task_ids": &spec.TaskIDs, "task_file": &spec.TaskFile, "hide": &spec.Hidden,
		"harness": &spec.Harness, "n": &n, "name": (*label)(&spec.Name),
		"stop_after": &spec.StopAfter, "resume": &resume, "dry_run": &spec.DryRun, "position": &spec.Position,

		"prompt_field": &spec.PromptField, "prompt_template": &spec.PromptTemplate, "id_field": &spec.IDField,
		"system": &spec.System, "setup": &spec.Setup, "check": &spec.Check,
		"only": &spec.Only, "skip": &spec.Skip, "limit": &spec.Limit, "skip_unsupported": &spec.SkipUnsupported,
	}
	err := a.readSpec(c, &spec, members)
	hasTasks := spec.Tasks != nil || spec.TaskFile != "" || spec.HasOptions()
	switch {
	case err != nil:
		return spec, err
	case spec.Replay != nil && hasTasks:
		return spec, badField("tasks", "a fork or replay has the task of its rollout, as it is; give one or the other")
	case spec.Tasks != nil && len(spec.Tasks) == 0:
		return spec, badField("tasks", "want a list of at least one task")
	case n != nil && *n < 1:
		return spec, badField("n", "want at least 1")
	case spec.Position != nil && n != nil && *n > 1:
		return spec, badField("position", "is for a run of one rollout")
	case resume != "" && spec.Name != "" && spec.Name != string(resume):
		return spec, badField("name", "a resumed run keeps its name")
	}
	if n != nil {
		spec.N = *n
	}
	if resume == "" {
		return spec, nil
	}
	a.awaitCancelled(string(resume))
	record, err := run.ReadRecord(a.cfg.Store, string(resume))
	if err != nil {
		return spec, err
	}
	if spec.Replay == nil && !hasTasks {
		if err := spec.ForkAgain(a.cfg.Store, record); err != nil {
			return spec, err
		}
	}
	err = spec.Resume(string(resume), record)
	return spec, err
}
