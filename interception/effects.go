package interception

import (
	"errors"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Undo puts back the files in [Result.Changes] before anything else runs. The model is
// not told: add a [Replace] or a [Note] for that. If it cannot be done, the rollout fails.
type Undo struct{}

func (Undo) decision() string { return "undo" }

// What an interceptor is told if it asks for more than is known.
var (
	errUntracked = errors.New("the rollout's files are not tracked; run it with --track-files")
	errUnwatched = errors.New("no file of the rollout is watched; run it with --watch GLOB")
)

// effects is what a [Result] knows of files. The zero value is that of an untracked rollout.
type effects struct {
	files.Effects
	tracked bool
	// watched holds the rollout's globs, and wanted those of the interceptor that gets the result.
	watched, wanted []string
}

// Changes returns what the call did to files, in order of path. Where calls are not reported one by one, each
// has the changes of all that were under way together. What a background process did comes with the next result.
// It fails unless files are tracked: see [Config.TrackFiles].
func (r *Result) Changes() ([]trace.Change, error) {
	if !r.effects.tracked {
		return nil, errUntracked
	}
	return r.effects.Changes, nil
}

// Touched returns the watched files that the call opened, linked, moved or changed, under whatever
// name. It is like [Result.Changes] otherwise, and fails unless some are watched: see [Config.Watch].
func (r *Result) Touched() ([]string, error) {
	for _, glob := range r.effects.wanted {
		if clean, _ := files.CleanGlob(glob); !slices.Contains(r.effects.watched, clean) {
			return nil, fmt.Errorf("%q was not watched in this rollout, so it is not known what touched it", glob)
		}
	}
	if len(r.effects.watched) == 0 {
		return nil, errUnwatched
	}
	return r.effects.Touched, nil
}

// effectsOf returns what a call did, and notes that the interceptors have been shown it.
func (j *judge) effectsOf(id string) effects {
	if j.files == nil {
		return effects{}
	}
	return effects{Effects: j.files.Show(id), tracked: true, watched: files.Watched(j.files.Steps)}
}

// trackingOf returns whether cfg asks for tracking, and the globs to watch.
func trackingOf(cfg Config) (tracks bool, watch []string, _ error) {
	tracks, watch = cfg.TrackFiles, slices.Clone(cfg.Watch)
	for _, ic := range cfg.Interceptors {
		tracks, watch = tracks || ic.TrackFiles, append(watch, ic.Watch...)
	}
	for i, glob := range watch {
		var err error
		if watch[i], err = files.CleanGlob(glob); err != nil {
			return false, nil, fmt.Errorf("--watch: %w", err)
		}
	}
	slices.Sort(watch)
	return tracks || len(watch) > 0, slices.Compact(watch), nil
}

// TracksFiles reports whether the server or any of its interceptors asks for that. It then opens only the
// rollouts of a rollout.Runner whose sandbox can do it.
func (s *Server) TracksFiles() bool { return s.tracks }
