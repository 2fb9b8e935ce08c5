package tracker

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// restore makes each path what want says. If contents are missing it returns their hashes, and changes nothing.
func (t *Tracker) restore(want map[string]trace.File) (missing []string, err error) {
	paths := slices.Sorted(maps.Keys(want))
	for _, name := range paths {
		if f := want[name]; files.Type(f) == files.Regular && !t.stash.has(f.Hash) && !t.holds(name, f) {
			missing = append(missing, f.Hash)
		}
	}
	if missing != nil {
		slices.Sort(missing)
		return slices.Compact(missing), nil
	}
	// A folder comes before what is in it, and a file before its further links.
	for _, links := range []bool{false, true} {
		for _, name := range paths {
			f := want[name]
			if (f.SameAs != "") != links {
				continue
			}
			err := t.reach(name, f.Mode != 0, func(folder int, last string) error { return t.put(name, folder, last, f) })
			gone := f.Mode == 0 && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR))
			if err != nil && !gone {
				return nil, blind(fmt.Sprintf("%.200q cannot be put back: %v", name, err))
			}
		}
	}
	return nil, nil
}

// holds reports whether the last look found a file of its own with these contents at a path.
func (t *Tracker) holds(name string, f trace.File) bool {
	r, steps := t.rootOf(name)
	if r == nil {
		return false
	}
	n := r.top
	for _, step := range steps {
		if n = n.children[step]; n == nil {
			return false
		}
	}
	return f.Hash != "" && n.file.Hash == f.Hash && n.file.SameAs == f.SameAs
}

// put makes the entry last of a folder, whose path is name, what f says.
func (t *Tracker) put(name string, folder int, last string, f trace.File) error {
	var err error
	switch kind := files.Type(f); {
	case kind == files.Folder:
		err = makeFolder(folder, last)
	case f.SameAs != "":
		return t.reach(f.SameAs, false, func(theirs int, first string) error {
			return errors.Join(remove(folder, last), unix.Linkat(theirs, first, folder, last, 0))
		})
	case kind == files.Regular && t.holds(name, f):
	case kind == files.Regular:
		err = t.write(folder, last, f)
	case kind == files.Symlink:
		err = errors.Join(remove(folder, last), unix.Symlinkat(files.Unspell(f.Target), folder, last))
	case kind == files.Pipe:
		err = errors.Join(remove(folder, last), unix.Mkfifoat(folder, last, 0o600))
	default:
		return remove(folder, last)
	}
	if err != nil {
		return err
	}
	h, err := grasp(folder, last)
	if err != nil {
		return err
	}
	defer h.release()
	if h.kind() != files.Type(f) {
		return fmt.Errorf("a process has replaced %.200q meanwhile", name)
	}
	return setAttributes(h, f)
}

func setAttributes(h *handle, f trace.File) error {
	user, group := ownUser, ownGroup
	_, _ = fmt.Sscanf(f.Owner, "%d:%d", &user, &group) // it is empty for the sandbox's own
	if user != h.stat.Uid || group != h.stat.Gid {
		_ = unix.Fchownat(h.fd, "", int(user), int(group), unix.AT_EMPTY_PATH) // a sandbox of another kind has only one user
	}
	if h.kind() == files.Symlink {
		return nil
	}
	if h.kind() == files.Regular {
		stamp := unix.NsecToTimespec(f.Modified)
		if err := unix.UtimesNano(h.path(), []unix.Timespec{stamp, stamp}); err != nil {
			return err
		}
	}
	return unix.Chmod(h.path(), f.Mode&0o7777)
}

// write gives a file its contents. One that has no other name is written in place, since a process may have it open.
func (t *Tracker) write(folder int, name string, f trace.File) error {
	data, err := t.stash.read(f.Hash)
	if err != nil {
		return err
	}
	fill := func() error {
		h, err := grasp(folder, name)
		if err != nil {
			return err
		}
		defer h.release()
		if h.kind() != files.Regular || h.stat.Nlink > 1 {
			return unix.EEXIST
		}
		file, err := h.open(unix.O_WRONLY)
		if err != nil {
			return err
		}
		_, err = file.Write(data)
		return errors.Join(err, file.Truncate(f.Size), file.Close())
	}
	if fill() == nil {
		return nil
	}
	if err := errors.Join(remove(folder, name), unix.Mknodat(folder, name, files.Regular|0o600, 0)); err != nil {
		return err
	}
	return fill()
}

func makeFolder(folder int, name string) error {
	var stat unix.Stat_t
	if unix.Fstatat(folder, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == files.Folder {
		return nil
	}
	return errors.Join(remove(folder, name), unix.Mkdirat(folder, name, 0o755))
}

// remove removes an entry of a folder, with all below it.
func remove(folder int, name string) error {
	err := unix.Unlinkat(folder, name, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if !errors.Is(err, unix.EISDIR) {
		return err
	}
	h, err := grasp(folder, name)
	if err != nil {
		return err
	}
	defer h.release()
	h.unlock(0o700)
	names, err := h.names()
	for _, inner := range names {
		err = errors.Join(err, remove(h.fd, inner))
	}
	return errors.Join(err, unix.Unlinkat(folder, name, unix.AT_REMOVEDIR))
}
