package workspace

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// cursor stands in one folder of a tree, and moves a step at a time. It holds one
// descriptor and builds no paths, so a step costs the same at any depth.
type cursor struct {
	fd int
	// trail leads from the top to the current folder.
	trail []step
}

// step is a move from the folder with the ID from, down to its entry name.
type step struct {
	from fileID
	name string
}

type fileID struct{ Device, Inode uint64 }

// status is what lstat says of an entry.
type status struct{ unix.Stat_t }

//nolint:unconvert // the fields' types differ between systems
func (s *status) id() fileID { return fileID{uint64(s.Dev), uint64(s.Ino)} }

//nolint:unconvert // as above
func (s *status) mode() uint32 { return uint32(s.Mode) }

func (s *status) kind() uint32 { return s.mode() & unix.S_IFMT }
func (s *status) perm() uint32 { return s.mode() & 0o777 }
func (s *status) isDir() bool  { return s.kind() == unix.S_IFDIR }

const folderFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC

var errMoved = errors.New("a folder was moved while it was being read")

func openCursor(dir string) (*cursor, error) {
	fd, err := unix.Open(dir, folderFlags, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	return &cursor{fd: fd}, nil
}

func (c *cursor) close() { unix.Close(c.fd) }

// path returns the path of an entry from the top. Unlike all else here, its cost grows with the depth.
func (c *cursor) path(name string) string {
	var names []string
	for _, step := range c.trail {
		names = append(names, step.name)
	}
	return path.Join(append(names, name)...)
}

// fault says which entry an error, if any, is about.
func (c *cursor) fault(op, name string, err error) error {
	const deepestNamed = 40
	if err == nil {
		return nil
	}
	if len(c.trail) <= deepestNamed {
		name = c.path(name)
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

func (c *cursor) stat(name string) (*status, error) {
	var s status
	err := unix.Fstatat(c.fd, name, &s.Stat_t, unix.AT_SYMLINK_NOFOLLOW)
	return &s, c.fault("stat", name, err)
}

func (c *cursor) open(name string, flags int, perm uint32) (*os.File, error) {
	fd, err := unix.Openat(c.fd, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, perm)
	if err != nil {
		return nil, c.fault("open", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (c *cursor) readLink(name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(c.fd, name, target)
	return string(target[:max(n, 0)]), c.fault("readlink", name, err)
}

// chmod follows a link, so it is only for an entry that is known to be none.
func (c *cursor) chmod(name string, perm uint32) error {
	return c.fault("chmod", name, unix.Fchmodat(c.fd, name, perm, 0))
}

// names lists the current folder in order.
func (c *cursor) names() ([]string, error) {
	folder, err := c.open(".", folderFlags, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(-1)
	slices.Sort(names)
	return names, err
}

// down enters a folder. If that fails, the cursor stays where it is.
func (c *cursor) down(name string) error {
	fd, err := unix.Openat(c.fd, name, folderFlags|unix.O_NOFOLLOW, 0)
	if err != nil {
		return c.fault("open", name, err)
	}
	var above status
	if err := unix.Fstatat(fd, "..", &above.Stat_t, 0); err != nil { // there would be no way back
		unix.Close(fd)
		return c.fault("open", name, err)
	}
	c.close()
	c.fd, c.trail = fd, append(c.trail, step{above.id(), name})
	return nil
}

// up goes back to the folder above, and returns the name of the one that it has left.
func (c *cursor) up() (string, error) {
	if len(c.trail) == 0 {
		return "", errMoved
	}
	last := c.trail[len(c.trail)-1]
	fd, err := unix.Openat(c.fd, "..", folderFlags, 0)
	if err != nil {
		return "", c.fault("open", "..", err)
	}
	var above status
	if unix.Fstat(fd, &above.Stat_t) != nil || above.id() != last.from {
		unix.Close(fd)
		return "", errMoved
	}
	c.close()
	c.fd, c.trail = fd, c.trail[:len(c.trail)-1]
	return last.name, nil
}

// visitor says what a walk does. During each call the cursor is in the folder that holds name.
type visitor struct {
	// visit says whether to enter the entry, if that is a folder.
	visit func(name string, s *status) (enter bool, err error)
	// leave, if not nil, follows each folder that visit asked to enter.
	leave func(name string) error
	// lenient passes over what has vanished or cannot be entered.
	lenient bool
}

// walk visits what is below the current folder, in order of name.
func (c *cursor) walk(v visitor) error {
	names, err := c.names()
	if err != nil {
		return err
	}
	return c.walkEntries(names, v)
}

// walkEntries visits these entries of the current folder, and what is below them.
func (c *cursor) walkEntries(names []string, v visitor) error {
	if v.leave == nil {
		v.leave = func(string) error { return nil }
	}
	var waiting [][]string // what is left of each folder above
	for {
		if len(names) == 0 {
			if len(waiting) == 0 {
				return nil
			}
			names, waiting = waiting[len(waiting)-1], waiting[:len(waiting)-1]
			left, err := c.up()
			if err == nil {
				err = v.leave(left)
			}
			if err != nil {
				return err
			}
			continue
		}
		entered, err := c.visitEntry(names[0], v)
		if err != nil {
			return err
		}
		names = names[1:]
		if entered {
			waiting = append(waiting, names)
			names, err = c.names()
		}
		if err != nil && !v.lenient {
			return err
		}
	}
}

func (c *cursor) visitEntry(name string, v visitor) (entered bool, err error) {
	s, err := c.stat(name)
	if err != nil && v.lenient {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	enter, err := v.visit(name, s)
	if err != nil || !enter || !s.isDir() {
		return false, err
	}
	err = c.down(name)
	if err != nil && v.lenient {
		return false, v.leave(name)
	}
	return err == nil, err
}

// remove removes these entries of the current folder, with all below them. It goes
// on past what cannot be removed, and returns the first such error.
func (c *cursor) remove(names ...string) error {
	var first error
	unlink := func(name string, flags int) error {
		if err := unix.Unlinkat(c.fd, name, flags); err != nil && first == nil {
			first = c.fault("remove", name, err)
		}
		return nil
	}
	err := c.walkEntries(names, visitor{
		lenient: true,
		visit: func(name string, s *status) (bool, error) {
			if !s.isDir() {
				return false, unlink(name, 0)
			}
			if s.perm()&0o700 != 0o700 { // Go's module cache, for one, is made of read-only folders
				_ = c.chmod(name, 0o700) // what is left shows below
			}
			return true, nil
		},
		leave: func(name string) error { return unlink(name, unix.AT_REMOVEDIR) },
	})
	return errors.Join(first, err)
}
