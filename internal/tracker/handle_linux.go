package tracker

import (
	"os"
	"path"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/files"
)

// handle holds on to a file, folder or link without having opened it. What
// is done through it is done to that one, whatever has taken its name since.
type handle struct {
	fd   int
	stat unix.Stat_t
	// unlocked is set while it has more permissions than it was found with.
	unlocked bool
}

func grasp(folder int, name string) (*handle, error) {
	fd, err := unix.Openat(folder, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	h := &handle{fd: fd}
	if err := unix.Fstat(fd, &h.stat); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return h, nil
}

// graspAbove returns the folder that a root lies in, and the root's name there.
func graspAbove(r *root) (*handle, string, error) {
	fd, err := unix.Open(path.Dir(r.real), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return &handle{fd: fd}, path.Base(r.real), err
}

func (h *handle) path() string { return "/proc/self/fd/" + strconv.Itoa(h.fd) }

func (h *handle) kind() uint32 { return h.stat.Mode & unix.S_IFMT }

// unlock gives the owner these permissions until relock, since the policy may have taken them away.
func (h *handle) unlock(perm uint32) {
	if h.stat.Mode&perm != perm && h.kind() != files.Symlink && unix.Access(h.path(), perm>>6) != nil {
		h.unlocked = unix.Chmod(h.path(), h.stat.Mode&0o7777|perm) == nil || h.unlocked
	}
}

func (h *handle) relock() {
	if h.unlocked {
		_ = unix.Chmod(h.path(), h.stat.Mode&0o7777) // if it fails, the next look reports the change
		h.unlocked = false
	}
}

func (h *handle) release() {
	h.relock()
	unix.Close(h.fd)
}

func (h *handle) open(flags int) (*os.File, error) {
	fd, err := unix.Open(h.path(), flags|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), h.path()), nil
}

// names lists a folder, in order.
func (h *handle) names() ([]string, error) {
	folder, err := h.open(unix.O_RDONLY | unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(-1)
	slices.Sort(names)
	return names, err
}

// reach calls f with the folder that a tracked path lies in, and its name there. If
// makeFolders is set, whatever is no folder on the way is replaced by one.
func (t *Tracker) reach(name string, makeFolders bool, f func(folder int, name string) error) error {
	r, steps := t.rootOf(name)
	if r == nil {
		return unix.ENOENT
	}
	folder, next, err := graspAbove(r)
	if err != nil {
		return err
	}
	defer folder.release()
	for _, step := range steps {
		if makeFolders {
			if err := makeFolder(folder.fd, next); err != nil {
				return err
			}
		}
		inner, err := grasp(folder.fd, next)
		if err != nil {
			return err
		}
		defer inner.release()
		if inner.kind() != files.Folder {
			return unix.ENOTDIR
		}
		inner.unlock(0o700)
		folder, next = inner, step
	}
	return f(folder.fd, next)
}
