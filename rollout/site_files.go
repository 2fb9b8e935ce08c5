package rollout

import (
	"context"
	"errors"
	"fmt"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/internal/tasks"
)

// tracking is how a refusal names all that turns it on.
const tracking = "--track-files, --watch, or a rule with changed, touched or undo"

var errNoTracker = errors.New("--sandbox none cannot track files (" + tracking + "): use bwrap, container, apptainer or remote")

// tracks reports whether the files of a job are to be tracked. One that goes on from a tracked rollout is, where it can be.
func (r *Runner) tracks(job Job) bool {
	replay := job.Options.Replay
	inherits := replay != nil && replay.Trace != nil && len(replay.Trace.Files) > 0
	return r.cfg.Server.TracksFiles() || inherits && r.boxes.HasLimits()
}

// fitsTracking refuses a task whose files cannot be told apart from its tests' doings.
func (r *Runner) fitsTracking(plan *tasks.HarborPlan) error {
	if r.cfg.Server.TracksFiles() && len(plan.Steps) > 1 {
		return tasks.Unsupportedf("files cannot be tracked (%s) in a task of several steps, whose tests run between the agent's calls", tracking)
	}
	return nil
}

// startTracker has the open box take its files for the base.
func (s *site) startTracker(ctx context.Context) error {
	if !s.tracked {
		return nil
	}
	if inside := s.box.Inside(); inside.Dir != inside.Workspace {
		return fmt.Errorf("files cannot be tracked (%s) in a container whose workdir is its root: give the image a WORKDIR", tracking)
	}
	tracker := sandbox.TrackerOf(s.box)
	if tracker == nil {
		return errNoTracker
	}
	if _, err := tracker(ctx, files.Order{Start: true}); err != nil {
		return fmt.Errorf("track files: %w", err)
	}
	s.tracker = tracker
	return nil
}

// withTracker returns the context to open the site's session with.
func (s *site) withTracker(ctx context.Context, ready bool) context.Context {
	switch {
	case !s.tracked:
		return ctx
	case s.tracker == nil || !ready: // there are no files, or no agent will run
		return files.WithTracker(ctx, func(context.Context, files.Order) (files.Report, error) { return files.Report{}, nil })
	}
	return files.WithTracker(ctx, func(ctx context.Context, o files.Order) (files.Report, error) {
		if err := s.mirrorBefore(ctx, o.Look); err != nil {
			return files.Report{}, err
		}
		return s.tracker(ctx, o)
	})
}

// mirrorBefore copies a remote workspace where a look excuses that, since copying a watched file opens it.
func (s *site) mirrorBefore(ctx context.Context, look *files.Look) error {
	if look == nil || !look.Setup && look.Restored == nil || !s.cfg.Server.Intercepts() {
		return nil
	}
	if look.Setup {
		if err := s.send(ctx); err != nil { // what on_start has written
			return err
		}
	}
	return s.fetch(ctx)
}
