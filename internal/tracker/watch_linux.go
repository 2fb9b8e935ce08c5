package tracker

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// watch learns of each use of some files, under whatever name. A new hard link shows as a change of attributes.
type watch struct {
	globs []string
	// queue is not that of the folders, so that a busy build cannot make it overflow.
	queue *inotify
	// paths holds, by the kernel's number for a watch, the watched paths that its file has had.
	paths   map[int][]string
	numbers map[inode]int

	// These are guarded by the queue's lock.
	used       map[int]bool
	overflowed bool
}

const uses = unix.IN_OPEN | unix.IN_ATTRIB | unix.IN_MOVE_SELF

func (w *watch) handle(ev event) {
	w.overflowed = w.overflowed || ev.mask&unix.IN_Q_OVERFLOW != 0
	if ev.mask&uses != 0 {
		w.used[ev.watch] = true
	}
}

// excuse makes the tracker's own use of a file no touch. Call done right after that use.
func (w *watch) excuse(file inode) (done func()) {
	number, watched := w.numbers[file]
	if !watched {
		return func() {}
	}
	w.queue.Lock()
	w.queue.drain()
	used := w.used[number]
	return func() {
		defer w.queue.Unlock()
		w.queue.drain()
		w.used[number] = used
	}
}

// startWatch watches the files that these globs match, and returns those that match none.
func (t *Tracker) startWatch(globs []string) (unmatched []string, err error) {
	w := &t.watch
	w.globs, w.paths, w.numbers, w.used = globs, map[int][]string{}, map[inode]int{}, map[int]bool{}
	if w.queue, err = newInotify(w.handle); err != nil {
		return nil, fmt.Errorf("files cannot be watched: %w; raise the kernel's fs.inotify.max_user_instances, or lower --concurrency", err)
	}
	matched := map[string]bool{}
	for _, r := range t.roots {
		r.top.each(func(n *node) {
			matches := slices.DeleteFunc(slices.Clone(globs), func(glob string) bool { return !files.Match(glob, n.path) })
			kind := files.Type(n.file)
			if err != nil || len(matches) == 0 || kind != files.Regular && kind != files.Symlink {
				return
			}
			for _, glob := range matches {
				matched[glob] = true
			}
			target := n.path
			if kind == files.Symlink {
				target, err = t.targetOf(n)
			}
			if err == nil {
				err = t.watchFile(target, n.path)
			}
		})
	}
	return slices.DeleteFunc(slices.Clone(globs), func(glob string) bool { return matched[glob] }), err
}

// targetOf returns the tracked path that a link leads to. A file outside may be shared
// with other sandboxes, whose uses the kernel would not tell from this one's.
func (t *Tracker) targetOf(link *node) (string, error) {
	r, steps := t.rootOf(link.path)
	real, _ := filepath.EvalSymlinks(path.Join(r.real, path.Join(steps...)))
	for above := real; len(above) > 1; above = path.Dir(above) {
		if i := slices.IndexFunc(t.roots, func(r *root) bool { return r.real == above }); i >= 0 {
			return path.Join(t.roots[i].top.path, files.Spell(strings.TrimPrefix(real, above))), nil
		}
		if t.foreign[above] {
			break
		}
	}
	return "", fmt.Errorf("%q cannot be watched: it is a link to no tracked file; watch the file itself, in the workspace", link.path)
}

// watchFile watches the file at a path, if there is one, and reports its uses under name.
func (t *Tracker) watchFile(at, name string) error {
	w := &t.watch
	err := t.reach(at, false, func(folder int, last string) error {
		h, err := grasp(folder, last)
		if err != nil {
			return err
		}
		defer h.release()
		if h.kind() != files.Regular {
			return nil
		}
		file := stampOf(&h.stat).inode
		done := w.excuse(file)
		h.unlock(0o400)
		number, err := w.queue.add(h.path(), uses)
		done()
		if err != nil {
			return err
		}
		if !slices.Contains(w.paths[number], name) {
			w.paths[number] = append(w.paths[number], name)
		}
		w.numbers[file] = number
		defer w.excuse(file)()
		h.relock()
		return nil
	})
	switch {
	case err == nil, errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR): // the next look finds it gone
		return nil
	case errors.Is(err, unix.ENOSPC):
		return fmt.Errorf("%q cannot be watched: raise the kernel's fs.inotify.max_user_watches, or watch fewer files", name)
	}
	return fmt.Errorf("%q cannot be watched: %w", name, err)
}

// touched returns the watched paths that have been used, or have changed or gone, but for those that were restored.
// A file that has appeared at a watched path is watched from now on.
func (t *Tracker) touched(edits []trace.FileEdit, restored []string) ([]string, error) {
	w := &t.watch
	if w.queue == nil {
		return nil, nil
	}
	touched := map[string]bool{}
	for _, edit := range edits {
		if !files.MatchAny(w.globs, edit.Path) {
			continue
		}
		if kind := files.Type(edit.Before); kind == files.Regular || kind == files.Symlink {
			touched[edit.Path] = true
		}
		if files.Type(edit.After) != files.Regular {
			continue
		}
		if err := t.watchFile(edit.Path, edit.Path); err != nil {
			return nil, blind(err.Error())
		}
	}

	w.queue.Lock()
	defer w.queue.Unlock()
	w.queue.drain()
	if w.overflowed {
		return nil, blind("the watched files were used so often at once that the kernel lost some of it; watch fewer, or raise fs.inotify.max_queued_events")
	}
	for number, used := range w.used {
		for _, name := range w.paths[number] {
			touched[name] = touched[name] || used
		}
	}
	clear(w.used)
	for _, name := range restored {
		delete(touched, name)
	}
	maps.DeleteFunc(touched, func(_ string, is bool) bool { return !is })
	return slices.Sorted(maps.Keys(touched)), nil
}
