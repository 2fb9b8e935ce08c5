package rollout

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/internal/workspace"
)

// site is where one rollout takes place: its folders, and the sandbox that is open on them.
type site struct {
	*Runner
	id   string
	task *tasks.Task
	// hidden is the job's own list.
	hidden []string
	// sealed is the ID of the rollout that is being scored, once there is one.
	sealed string

	// Paths differ between rollouts by the ID alone, which a replay relies on.
	scratch   *workspace.Scratch
	workspace string
	box       sandbox.Box
	boxDir    string
	toKeep    bool
	// releaseBinary is nil until the site has a path of the interpose program.
	releaseBinary func()
}

// prepare makes the workspace and the agent's sandbox, and runs the task's setup.
func (s *site) prepare(ctx context.Context, mounts []string) error {
	if err := s.makeFolders(); err != nil {
		return err
	}
	binary, release, err := s.binary.Hold()
	if err != nil {
		return err
	}
	s.releaseBinary = release
	spec := s.spec()
	spec.Program = binary
	spec.Mounts, spec.Seed = mounts, s.task.Workdir != "" || s.task.Harbor != nil
	if err := s.openBox(ctx, "agent", spec); err != nil {
		return err
	}
	if h := s.task.Harbor; h != nil && h.Files != "" {
		if err := workspace.Copy(h.Files, s.workspace, nil); err != nil {
			return fmt.Errorf("copy %s: %w", h.Files, err)
		}
	}
	if s.cfg.Workspace != "" {
		hidden := slices.Concat(s.cfg.Sandbox.Hidden, spec.Hidden, workspace.Scratches())
		if err := workspace.Copy(s.cfg.Workspace, s.workspace, hidden); err != nil {
			return fmt.Errorf("copy %s: %w", s.cfg.Workspace, err)
		}
	}
	for name, text := range s.task.Files {
		perm := os.FileMode(0o644)
		if strings.HasPrefix(text, "#!") {
			perm = 0o755
		}
		if err := workspace.Write(s.workspace, name, []byte(text), perm); err != nil {
			return fmt.Errorf("files: %w", err)
		}
	}
	if s.task.Setup == "" {
		return nil
	}
	ctx, cancel := withLimit(ctx, s.cfg.SetupTimeout)
	defer cancel()
	if err := sandbox.Succeed(ctx, s.box, sandbox.Shell(s.task.Setup, s.env()...)); err != nil {
		return s.hint(fmt.Errorf("setup: %w", err))
	}
	return nil
}

// hint adds the usual cure to the error of a command that misses a file in bwrap.
func (s *site) hint(err error) error {
	text := strings.ToLower(err.Error())
	if s.boxes.Kind == sandbox.Bwrap && (strings.Contains(text, "not found") || strings.Contains(text, "no such file")) {
		return fmt.Errorf("%w (the sandbox shows only the system's folders; --mount adds others)", err)
	}
	return err
}

func (s *site) makeFolders() (err error) {
	if s.scratch, err = workspace.NewScratch(s.id); err != nil {
		return err
	}
	s.workspace = s.path("workspace")
	return os.Mkdir(s.workspace, 0o755)
}

func (s *site) path(name string) string { return filepath.Join(s.scratch.Dir, name) }

// spec describes a sandbox for the task.
func (s *site) spec() sandbox.Spec {
	spec := sandbox.Spec{Workspace: s.workspace, Workdir: s.task.Workdir, Machine: s.task.Machine, Hidden: s.hidden}
	if h := s.task.Harbor; h != nil {
		spec.Hidden = append(slices.Clip(s.hidden), h.Dir)
		spec.Offline = h.Online != nil && !*h.Online
		spec.Shared = map[string]string{harborTests: s.path("tests"), harborRewards: s.path("verifier")}
	}
	return spec
}

// env returns the task's variables for every command.
func (s *site) env() []string {
	if s.task.Harbor == nil {
		return nil
	}
	return slices.Clip(s.task.Harbor.Env)
}

// openBox replaces the open sandbox, if any, with a new one whose own files are in the folder name.
func (s *site) openBox(ctx context.Context, name string, spec sandbox.Spec) (err error) {
	s.closeBox()
	s.boxDir = s.path(name)
	spec.Dir = s.boxDir
	s.box, err = s.boxes.Open(ctx, spec)
	return err
}

func (s *site) closeBox() {
	if s.box != nil {
		s.box.Close()
		s.box = nil
	}
}

// keep puts the workspace where kept ones go, by a move or a copy, if that is still to do.
func (s *site) keep(put func(from, to string) error) {
	if !s.toKeep || s.workspace == "" {
		return
	}
	s.toKeep = false
	s.closeBox()
	err := os.MkdirAll(s.cfg.Keep, 0o700)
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
	if s.releaseBinary != nil {
		s.releaseBinary()
	}
	if s.scratch == nil {
		return
	}
	if err := s.scratch.Close(); err != nil {
		s.cfg.Logger.Warn().Str("folder", s.scratch.Dir).Err(err).Msg("the workspace was not removed")
	}
}
