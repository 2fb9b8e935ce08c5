package workspace

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A copy takes no more room than its source: holes stay holes, and a file with
// several names stays one file.

// entry describes a folder, a file or a link. A folder's entries follow it, and then one with no name.
type entry struct {
	Name        string
	Kind, Perm  uint32
	Size, Mtime int64
	Link        string
	// Shared is set for a file with several names. Again says that an earlier entry was one of them.
	Shared fileID
	Again  bool
	// Unchanged stands for a file that the other side of a [Mirror] has already.
	Unchanged bool
}

func (e entry) hasContent() bool { return e.Kind == unix.S_IFREG && !e.Again && !e.Unchanged }

// isCopied reports whether an entry is neither special nor hidden. The hidden ones are
// known by identity, so another name or a hard link does not show them.
func isCopied(s *status, hidden []fileID) bool {
	ordinary := s.isDir() || s.kind() == unix.S_IFREG || s.kind() == unix.S_IFLNK
	return ordinary && !slices.Contains(hidden, s.id())
}

func identify(paths []string) []fileID {
	var ids []fileID
	for _, file := range Locate(paths) {
		var s status
		if unix.Stat(file.Path, &s.Stat_t) == nil {
			ids = append(ids, s.id())
		}
	}
	return ids
}

// reader makes entries of what a cursor finds.
type reader struct {
	*cursor
	// shared holds the files with several names whose content has been read. If it is nil, each name is a file of its own.
	shared map[fileID]bool
}

// read returns an entry, and its open file if it has content.
func (r reader) read(name string, s *status) (e entry, content *os.File, err error) {
	e = entry{Name: name, Kind: s.kind(), Perm: s.perm(), Size: s.Size, Mtime: s.Mtim.Nano()}
	if e.Kind == unix.S_IFLNK {
		e.Link, err = r.readLink(name)
	}
	if e.Kind == unix.S_IFREG && s.Nlink > 1 && r.shared != nil {
		e.Shared, e.Again = s.id(), r.shared[s.id()]
	}
	if e.hasContent() {
		content, err = r.open(name, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	}
	if err == nil && e.Shared != (fileID{}) {
		r.shared[e.Shared] = true
	}
	return e, content, err
}

// eachExtent calls f for each part of a file that is not a hole.
func eachExtent(file *os.File, size int64, f func(offset, length int64) error) error {
	const small = 1 << 16 // not worth the search
	if size <= small {
		return f(0, size)
	}
	for end := int64(0); end < size; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if errors.Is(err, unix.ENXIO) || err == nil && start >= size { // the rest is a hole
			return nil
		}
		if err != nil {
			return err
		}
		if err := f(start, min(end, size)-start); err != nil {
			return err
		}
	}
	return nil
}

// builder makes entries in a folder, over what is there.
type builder struct {
	*cursor
	// spare is a folder at the top with one more name for each file that has several. It may be nil.
	spare     *cursor
	dir       string
	spareName string
	buffer    []byte
}

func newBuilder(dir string) (*builder, error) {
	c, err := openCursor(dir)
	return &builder{cursor: c, dir: dir, spareName: ".interpose-" + rand.Text(), buffer: make([]byte, 1<<17)}, err
}

func (b *builder) close() {
	b.cursor.close()
	if b.spare != nil {
		b.spare.close()
		_ = Remove(b.dir + "/" + b.spareName) // it was made here, and holds only files
	}
}

// add makes an entry, and enters it if it is a folder. fill writes a file's content.
func (b *builder) add(e entry, fill func(*os.File) error) error {
	err := b.make(e, fill)
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	if old, err := b.stat(e.Name); err == nil && old.isDir() && e.Kind == unix.S_IFDIR {
		if old.perm()&0o700 != 0o700 {
			_ = b.chmod(e.Name, old.perm()|0o700) // if this matters, the next step says so
		}
		return b.down(e.Name)
	}
	if err := b.remove(e.Name); err != nil {
		return err
	}
	return b.make(e, fill)
}

func (b *builder) make(e entry, fill func(*os.File) error) error {
	switch {
	case e.Kind == unix.S_IFDIR:
		if err := unix.Mkdirat(b.fd, e.Name, e.Perm&0o777|0o700); err != nil {
			return b.fault("mkdir", e.Name, err)
		}
		return b.down(e.Name)
	case e.Kind == unix.S_IFLNK:
		return b.fault("symlink", e.Name, unix.Symlinkat(e.Link, b.fd, e.Name))
	case e.Again && b.spare != nil:
		return b.fault("link", e.Name, unix.Linkat(b.spare.fd, fmt.Sprint(e.Shared), b.fd, e.Name, 0))
	case !e.hasContent():
		return fmt.Errorf("%q is neither a folder, a file nor a link", e.Name)
	}
	out, err := b.open(e.Name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, e.Perm&0o777)
	if err != nil {
		return err
	}
	if err := errors.Join(fill(out), out.Close()); err != nil {
		return err
	}
	mtime := unix.NsecToTimespec(e.Mtime) // build tools go by it
	if err := unix.UtimesNanoAt(b.fd, e.Name, []unix.Timespec{mtime, mtime}, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return b.fault("set the time of", e.Name, err)
	}
	if e.Shared == (fileID{}) {
		return nil
	}
	return b.keepSpareName(e)
}

func (b *builder) keepSpareName(e entry) error {
	if b.spare == nil {
		dir := b.dir + "/" + b.spareName
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		spare, err := openCursor(dir)
		if err != nil {
			return err
		}
		b.spare = spare
	}
	return b.fault("link", e.Name, unix.Linkat(b.fd, e.Name, b.spare.fd, fmt.Sprint(e.Shared), 0))
}

// Copy copies what is in a folder of the user's into the folder to, over what is there.
// Links stay links, and the hidden paths and special files are left out.
func Copy(from, to string, hidden []string) error {
	return copyTree(from, to, hidden, nil)
}

// Restore is [Copy] for a folder that the policy has had.
func Restore(from, to string) error {
	return copyTree(from, to, nil, map[fileID]bool{})
}

func copyTree(from, to string, hidden []string, shared map[fileID]bool) error {
	target, err := newBuilder(to)
	if err != nil {
		return err
	}
	defer target.close()
	source, err := openCursor(from)
	if err != nil {
		return err
	}
	defer source.close()
	skip := identify(append(slices.Clip(hidden), to))
	return source.walk(visitor{
		visit: func(name string, s *status) (bool, error) {
			if !isCopied(s, skip) {
				return false, nil
			}
			e, content, err := reader{source, shared}.read(name, s)
			if err != nil {
				return false, err
			}
			defer content.Close()
			return true, target.add(e, func(out *os.File) error { return copyContent(content, out, e.Size, target.buffer) })
		},
		leave: func(string) error {
			_, err := target.up()
			return err
		},
	})
}

func copyContent(in, out *os.File, size int64, buffer []byte) error {
	var end int64
	err := eachExtent(in, size, func(offset, length int64) error {
		n, err := io.CopyBuffer(io.NewOffsetWriter(out, offset), io.NewSectionReader(in, offset, length), buffer)
		end = offset + n
		return err
	})
	if err != nil || end == size {
		return err
	}
	return out.Truncate(size)
}

// Move makes from the new folder to, also on another file system.
func Move(from, to string) error {
	if os.Rename(from, to) == nil {
		return nil
	}
	return Clone(from, to)
}

// Clone makes the new folder to a copy of from, as [Restore] does.
func Clone(from, to string) error {
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	return Restore(from, to)
}
