package rollout

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/harbor"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/standin"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/workspace"
)

// site is where one rollout takes place: its folders, and the sandbox that is open on them.
type site struct {
	*Runner
	// ofEnvironment holds the environment's scorer, which knows this rollout's state.
	ofEnvironment []Scorer
	id            string
	task          *tasks.Task
	// hidden is the job's own list.
	hidden []string
	// sealed is the ID of the rollout that is being scored, once there is one.
	sealed string

	// Paths differ between rollouts by the ID alone, which a replay relies on.
	scratch   *workspace.Scratch
	workspace string
	onHost    hostCopy
	lease     *sandbox.Lease
	box       sandbox.Box
	// trial is set for a Harbor task, and then owns box.
	trial  *harbor.Trial
	toKeep bool
	// tracker is set once the box follows its files, which it does if the site is tracked.
	tracked bool
	tracker files.Tracker
	// harm is what befell the agent's sandbox through no doing of the policy's, or nil.
	harm error
	// printed is what the task's solution printed, if that took the agent's place.
	printed string
	// releases give back what the site shares with others.
	releases []func()
}

// prepare makes the workspace and the agent's sandbox, and runs the task's setup.
func (s *site) prepare(ctx context.Context, harness harnesses.Harness) error {
	s.tellOfNoLimits(s.task)
	if err := s.makeFolders(ctx); err != nil {
		return err
	}
	binary, release, err := s.binary.Hold()
	if err != nil {
		return err
	}
	s.releases = append(s.releases, release)
	spec := s.spec()
	spec.Program, spec.AgentMounts, spec.Seed = binary, harness.Info().Mounts, s.task.Workdir != ""
	if s.task.KeepProcesses && s.task.Check != "" {
		spec.Secludes, spec.SecludedFolders = true, []string{checkFilesDir}
		spec.Volumes = []sandbox.Volume{s.checkFiles()}
	}
	// An image or a Harbor task puts files in the workspace as the box opens, and the user's go over those.
	fillsItself := s.task.Harbor != nil || s.boxes.HasImages() && spec.Seed
	if !fillsItself {
		if err := s.fillEmpty(ctx, spec.Hidden); err != nil {
			return err
		}
	}
	if s.task.Harbor != nil {
		err = s.startTrial(ctx, spec, harness == standin.Solution)
	} else {
		err = s.openBox(ctx, "agent", spec)
	}
	if err != nil {
		return s.hint(err)
	}
	if fillsItself {
		if err := s.fillOver(ctx, spec.Hidden); err != nil {
			return err
		}
	}
	if err := s.startTracker(ctx); err != nil {
		return err
	}
	if err := s.setUp(ctx); err != nil {
		return s.hint(fmt.Errorf("setup: %w", err))
	}
	if s.trial != nil {
		if err := s.trial.PrepareStep(ctx); err != nil {
			return err
		}
	}
	return s.fetchForInterceptors(ctx)
}

// startTrial brings up a Harbor task's containers. spec is that of any other task's sandbox.
func (s *site) startTrial(ctx context.Context, spec sandbox.Spec, solving bool) error {
	plan, err := s.task.HarborPlan(solving)
	if err != nil {
		return err
	}
	spec.Dir = s.path("agent")
	s.trial = &harbor.Trial{
		Plan: plan, Boxes: s.lease, Agent: spec, Solving: solving, SpareProcesses: s.task.Check != "",
		SetupTimeout: s.cfg.SetupTimeout, TestTimeout: s.cfg.ScoreTimeout,
	}
	if err := s.trial.Start(ctx); err != nil {
		return err
	}
	s.box = s.trial.Box()
	return nil
}

// fillEmpty gives a workspace that no box has yet the user's folder and the task's files.
func (s *site) fillEmpty(ctx context.Context, hidden []string) error {
	if s.cfg.Workspace != "" {
		release, err := s.template.Fill(s.scratch, s.leftOut(hidden))
		s.releases = append(s.releases, release)
		if err != nil {
			return fmt.Errorf("copy %s: %w", s.cfg.Workspace, err)
		}
	}
	if err := s.writeFiles(); err != nil {
		return err
	}
	return s.send(ctx)
}

// fillOver puts the same over what the open box has in its workspace.
func (s *site) fillOver(ctx context.Context, hidden []string) error {
	if s.cfg.Workspace == "" && len(s.task.Files) == 0 {
		return nil
	}
	if err := s.fetch(ctx); err != nil {
		return err
	}
	if s.cfg.Workspace != "" {
		if err := workspace.Copy(s.cfg.Workspace, s.workspace, s.leftOut(hidden)); err != nil {
			return fmt.Errorf("copy %s: %w", s.cfg.Workspace, err)
		}
	}
	if err := s.writeFiles(); err != nil {
		return err
	}
	return s.send(ctx)
}

func (s *site) leftOut(hidden []string) []string {
	return slices.Concat(s.cfg.Sandbox.Hidden, hidden, workspace.Scratches())
}

func (s *site) writeFiles() error {
	for name, text := range s.task.Files {
		perm := os.FileMode(0o644)
		if strings.HasPrefix(text, "#!") {
			perm = 0o755
		}
		if err := workspace.Write(s.workspace, name, []byte(text), perm); err != nil {
			return fmt.Errorf("files: %w", err)
		}
	}
	return nil
}

func (s *site) setUp(ctx context.Context) error {
	if s.task.Setup == "" {
		return nil
	}
	ctx, cancel := withLimit(ctx, s.cfg.SetupTimeout)
	defer cancel()
	setup := sandbox.Shell(s.task.Setup)
	setup.Linger = s.task.KeepProcesses
	result, err := s.run(ctx, setup)
	return cmp.Or(err, result.Failure())
}

// run runs a command in the open sandbox, as the agent's user and with the task's variables.
func (s *site) run(ctx context.Context, c sandbox.Command) (sandbox.Result, error) {
	if s.trial != nil {
		return s.trial.Run(ctx, c)
	}
	return s.box.Run(ctx, c)
}

// kill ends every process of the site.
func (s *site) kill() error {
	if s.trial != nil {
		return s.trial.Kill()
	}
	return s.box.Kill()
}

// hint adds the usual cure to the error of a command that misses a file in bwrap.
func (s *site) hint(err error) error {
	text := strings.ToLower(err.Error())
	if s.boxes.Kind == sandbox.Bwrap && (strings.Contains(text, "not found") || strings.Contains(text, "no such file")) {
		return fmt.Errorf("%w (the sandbox shows only the system's folders; --mount adds others)", err)
	}
	return err
}

func (s *site) makeFolders(ctx context.Context) (err error) {
	if s.scratch, err = workspace.NewScratch(s.id); err != nil {
		return err
	}
	s.workspace = s.scratch.Workspace()
	if err := os.Mkdir(s.workspace, 0o755); err != nil {
		return err
	}
	s.lease, err = s.boxes.Lease(ctx, s.scratch.Dir)
	return err
}

func (s *site) path(name string) string { return filepath.Join(s.scratch.Dir, name) }

// spec describes a sandbox for the task.
func (s *site) spec() sandbox.Spec {
	spec := sandbox.Spec{Workspace: s.workspace, Workdir: s.task.Workdir, Machine: s.task.Machine, Hidden: s.hidden}
	if h := s.task.Harbor; h != nil {
		spec.Hidden = append(slices.Clip(s.hidden), h.Dir)
	}
	return spec
}

// openBox replaces the open sandbox, if any, with a new one whose own files are in the folder name.
func (s *site) openBox(ctx context.Context, name string, spec sandbox.Spec) (err error) {
	s.closeBox()
	spec.Dir = s.path(name)
	s.box, err = s.lease.Open(ctx, spec)
	return err
}

func (s *site) closeBox() {
	if s.trial != nil {
		s.trial.Close()
	} else if s.box != nil {
		s.box.Close()
	}
	s.box, s.trial = nil, nil
}

// keep puts the workspace where kept ones go, by a move or a copy, if that is still to do.
func (s *site) keep(put func(from, to string) error) {
	if !s.toKeep || s.workspace == "" {
		return
	}
	s.toKeep = false
	s.closeBox()
	err := cmp.Or(s.fetch(context.Background()), os.MkdirAll(s.cfg.Keep, 0o700))
	if err == nil {
		err = put(s.workspace, filepath.Join(s.cfg.Keep, s.id))
	}
	if err != nil {
		s.cfg.Logger.Warn().Str("rollout", s.id).Err(err).Msg("the workspace was not kept whole")
	}
}

// clear leaves nothing of the site, however far it got.
func (s *site) clear() {
	s.closeBox()
	if s.lease != nil {
		s.lease.Close()
	}
	for _, release := range s.releases {
		defer release()
	}
	if s.scratch == nil {
		return
	}
	if err := s.scratch.Close(); err != nil {
		s.cfg.Logger.Warn().Str("folder", s.scratch.Dir).Err(err).Msg("the workspace was not removed")
	}
}
