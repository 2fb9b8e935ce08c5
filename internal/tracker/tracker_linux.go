package tracker

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Config describes a sandbox.
type Config struct {
	// Folders holds the real path of each folder to track, by its name in a trace: "." for the workspace.
	// The one named [files.Home] also takes the tracker's copies.
	Folders map[string]string
	// WritableRoot says that commands can change the rest of the file system too.
	WritableRoot bool
	// Processes lists those of the sandbox.
	Processes func() []Process
}

// Tracker follows the files of one sandbox. It is safe for concurrent use.
type Tracker struct {
	cfg Config

	mu    sync.Mutex
	roots []*root
	// foreign holds the real paths that are no part of the folder that they lie in: mounts, and the other roots.
	foreign map[string]bool
	// own and ownGlobs say which files are the agent's own.
	own      map[string]bool
	ownGlobs []string
	base     string
	entries  int

	stash     *stash
	events    *events
	watch     watch
	leftovers leftovers
}

// New returns a tracker that waits for the order to start.
func New(cfg Config) *Tracker { return &Tracker{cfg: cfg} }

// Do carries out an order.
func (t *Tracker) Do(o files.Order) (r files.Report, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case o.Start:
		err = t.start()
	case t.stash == nil:
		err = errors.New("files are not being tracked")
	case o.Look != nil:
		r, err = t.look(*o.Look)
	case o.Read != nil:
		r.Contents, r.Missing, err = t.stash.readAll(o.Read)
	case o.Give != nil:
		for _, data := range o.Give {
			err = errors.Join(err, t.stash.put(hashOf(data), data))
		}
	default:
		r.Missing, err = t.restore(o.Restore)
	}
	if reason, ok := errors.AsType[blind](err); ok && !o.Start {
		return files.Report{Blind: string(reason)}, nil
	}
	return r, err
}

// blind is an error that a policy can bring about.
type blind string

func (b blind) Error() string { return string(b) }

func (t *Tracker) start() (err error) {
	t.foreign, t.own = mountPoints(), map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(t.cfg.Folders)) {
		r := &root{real: t.cfg.Folders[name]}
		r.top = &node{root: r, path: name}
		t.roots, t.foreign[r.real] = append(t.roots, r), true
	}
	if t.stash, err = newStash(t.cfg.Folders[files.Home]); err != nil {
		return err
	}
	t.events = newEvents()
	t.leftovers.start(t.cfg, t.foreign)

	edits, err := t.scan(files.Look{Last: true}, true)
	t.stash.renewRoom()
	sum := sha256.New()
	for _, edit := range edits {
		if f := edit.After; edit.Path != "." && !path.IsAbs(edit.Path) {
			fmt.Fprintf(sum, "%q %o %d %s %q\n", edit.Path, f.Mode, f.Size, f.Hash, f.Target)
		}
	}
	t.base = fmt.Sprintf("%.16x", sum.Sum(nil))
	return err
}

func (t *Tracker) look(l files.Look) (r files.Report, err error) {
	t.ownGlobs = append(t.ownGlobs, l.Own...)
	r.Step.Running, r.Step.Stirred, r.Step.Lasting = t.leftovers.look(t.cfg.Processes(), l)
	edits, err := t.scan(l, false)
	if err != nil {
		return r, err
	}
	if l.First {
		edits = t.disown(edits)
	}
	r.Step.Edits = edits
	if l.Setup {
		r.Step.Base = t.base
		t.stash.renewRoom()
	}
	if l.Watch != nil {
		r.Unmatched, err = t.startWatch(l.Watch)
		return r, err
	}
	r.Step.Touched, err = t.touched(edits, l.Restored)
	return r, err
}

// disown takes what is outside the workspace for the agent's own, and returns the other edits.
func (t *Tracker) disown(edits []trace.FileEdit) []trace.FileEdit {
	return slices.DeleteFunc(edits, func(edit trace.FileEdit) bool {
		_, isRoot := t.cfg.Folders[edit.Path]
		wasFolder := files.Type(edit.Before) == files.Folder
		if path.IsAbs(edit.Path) && !isRoot && !wasFolder {
			t.own[edit.Path] = true
		}
		return path.IsAbs(edit.Path)
	})
}

func (t *Tracker) isOwn(name string) bool {
	return path.IsAbs(name) && (t.own[name] || files.MatchAny(t.ownGlobs, name))
}

// mountPoints returns those that this process sees.
func mountPoints() map[string]bool {
	const pointField = 4
	points := map[string]bool{}
	text, _ := os.ReadFile("/proc/self/mountinfo") // without it, mounts are tracked like folders
	for line := range strings.Lines(string(text)) {
		fields := strings.Split(line, " ")
		if len(fields) <= pointField {
			continue
		}
		point, err := strconv.Unquote(`"` + strings.ReplaceAll(fields[pointField], `"`, `\"`) + `"`) // a space is written \040
		if err == nil {
			points[point] = true
		}
	}
	return points
}
