package tracker

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Past these a tracker is blind.
const (
	maxPath    = 4096
	maxEntries = 1_000_000
)

// maxHashed is how many bytes of the files that are too large to keep are read in one look.
const maxHashed = 1 << 30

// root is one tracked folder.
type root struct {
	real string
	top  *node
	// unwatched says that the kernel does not tell of all its folders, so each look goes through all of it.
	unwatched bool
}

// node is what is known of one path.
type node struct {
	root     *root
	parent   *node
	name     string
	path     string
	children map[string]*node

	file  trace.File
	stamp stamp
	// racy says that the file was read in the same tick as it was changed, so its stamp may miss a later change.
	racy bool
	// written says that it has been open for writing. Through a mapping it can then change with no sign at all.
	written bool
	// due holds the names in a folder to look at again. True means: whatever their stamps say.
	due map[string]bool
}

// stamp changes when a file does. No process can set the time of change.
type stamp struct {
	inode
	size, changed, modified int64
	mode                    uint32
	linked                  bool
}

type inode struct{ device, number uint64 }

//nolint:unconvert // the fields' types differ between machines
func stampOf(s *unix.Stat_t) stamp {
	linked := s.Nlink > 1 && s.Mode&unix.S_IFMT != files.Folder
	return stamp{inode{uint64(s.Dev), uint64(s.Ino)}, s.Size, s.Ctim.Nano(), s.Mtim.Nano(), s.Mode, linked}
}

// makeDue has the next look go to this name of the folder.
func (n *node) makeDue(name string, force bool) {
	for ; n != nil; n, name, force = n.parent, n.name, false {
		if n.due == nil {
			n.due = map[string]bool{}
		}
		n.due[name] = n.due[name] || force
	}
}

func (n *node) each(visit func(*node)) {
	visit(n)
	for _, child := range n.children {
		child.each(visit)
	}
}

// rootOf returns the root of a tracked path, or nil, and the names that lead from there to it.
func (t *Tracker) rootOf(name string) (*root, []string) {
	for _, r := range slices.Backward(t.roots) { // of two that lie in each other, the inner is the later
		rest, inside := strings.CutPrefix(name, r.top.path+"/")
		if r.top.path == "." {
			rest, inside = name, !path.IsAbs(name)
		}
		steps := strings.Split(files.Unspell(rest), "/")
		switch {
		case name == r.top.path:
			return r, nil
		case inside && !slices.Contains(steps, ".."):
			return r, steps
		}
	}
	return nil, nil
}

// scan is one look at the files.
type scan struct {
	*Tracker
	// whole says that it goes through all of a root, and last that it reads each file that has been written.
	whole, last bool
	// sawLinks says that it met a file which has other names, or had. Only a whole scan finds those.
	sawLinks bool
	// firstName holds that of each such file, in a whole scan.
	firstName map[inode]string
	// hashable is what is left of maxHashed.
	hashable int64
	edits    map[string]trace.FileEdit
	buffer   []byte
}

// scan brings the nodes up to date, and returns the edits in order of path.
func (t *Tracker) scan(l files.Look, first bool) ([]trace.FileEdit, error) {
	s := &scan{Tracker: t, last: l.Last, hashable: maxHashed, edits: map[string]trace.FileEdit{}}
	if first { // large files that nobody changes are never read
		s.hashable = 0
	}
	unsure := t.events.take()
	defer t.events.settle()
	for _, r := range t.roots {
		s.whole, s.sawLinks, s.firstName = l.Last || r.unwatched || unsure(r), false, map[inode]string{}
		err := s.root(r)
		if err == nil && s.sawLinks && !s.whole {
			s.whole = true
			err = s.root(r)
		}
		if err != nil {
			return nil, err
		}
	}
	edits := slices.SortedFunc(maps.Values(s.edits), func(a, b trace.FileEdit) int { return cmp.Compare(a.Path, b.Path) })
	return slices.DeleteFunc(edits, func(e trace.FileEdit) bool { return e.Before == e.After && !files.Unread(e.After) }), nil
}

func (s *scan) root(r *root) error {
	above, name, err := graspAbove(r)
	if err != nil {
		s.forget(r.top)
		return nil //nolint:nilerr // it is gone, with the folder above
	}
	defer above.release()
	return s.examine(r.top, above.fd, name, r.real, false)
}

func (s *scan) set(n *node, file trace.File) {
	edit, known := s.edits[n.path]
	if !known {
		edit = trace.FileEdit{Path: n.path, Before: n.file}
	}
	edit.After, n.file = file, file
	s.edits[n.path] = edit
}

// forget notes that there is nothing at a path.
func (s *scan) forget(n *node) {
	s.forgetChildren(n)
	s.sawLinks = s.sawLinks || n.stamp.linked
	s.set(n, trace.File{})
	n.stamp = stamp{}
	if n.parent != nil {
		delete(n.parent.children, n.name)
		s.entries--
	}
}

func (s *scan) forgetChildren(n *node) {
	for _, child := range n.children {
		s.forget(child)
	}
	n.due = nil
}

// examine looks at one entry of a folder, whose real path is real.
func (s *scan) examine(n *node, folder int, name, real string, force bool) error {
	var stat unix.Stat_t
	err := unix.Fstatat(folder, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	force = force || n.racy || s.last && n.written
	if err == nil && !force && stat.Mode&unix.S_IFMT != files.Folder && stampOf(&stat) == n.stamp {
		if same := s.sameAs(n); same != n.file.SameAs {
			file := n.file
			file.SameAs = same
			s.set(n, file)
		}
		return nil
	}
	h, err := grasp(folder, name)
	if errors.Is(err, unix.ENOENT) {
		s.forget(n)
		return nil
	}
	if err != nil {
		return blind(fmt.Sprintf("%.200q cannot be looked at: %v", n.path, err))
	}
	defer h.release()

	was := n.stamp
	n.stamp, n.racy = stampOf(&h.stat), false
	s.sawLinks = s.sawLinks || was.linked || n.stamp.linked
	file := trace.File{Mode: h.stat.Mode}
	if h.stat.Uid != ownUser || h.stat.Gid != ownGroup {
		file.Owner = fmt.Sprintf("%d:%d", h.stat.Uid, h.stat.Gid)
	}
	if h.kind() != files.Folder {
		s.forgetChildren(n)
	}
	switch h.kind() {
	case files.Folder:
		if file != n.file {
			s.set(n, file)
		}
		return s.folder(n, h, real, s.whole || was.inode != n.stamp.inode)
	case files.Regular:
		file.Size, file.Modified, file.SameAs = n.stamp.size, n.stamp.modified, s.sameAs(n)
		err = s.read(n, h, &file)
		if files.Unread(file) && was == n.stamp && !force {
			return err
		}
	case files.Symlink:
		target := make([]byte, unix.PathMax)
		size, _ := unix.Readlinkat(h.fd, "", target) // it is a link, and has a target
		file.Target, file.SameAs = files.Spell(string(target[:max(size, 0)])), s.sameAs(n)
	case files.Pipe:
		file.SameAs = s.sameAs(n)
	default: // a socket is part of its process
		s.forget(n)
		return nil
	}
	s.set(n, file)
	return err
}

var ownUser, ownGroup = uint32(unix.Getuid()), uint32(unix.Getgid())

// sameAs returns the first name of a file, if n is a further one.
func (s *scan) sameAs(n *node) string {
	switch {
	case !n.stamp.linked:
		return ""
	case !s.whole:
		return n.file.SameAs
	case s.firstName[n.stamp.inode] == "":
		s.firstName[n.stamp.inode] = n.path
		return ""
	}
	return s.firstName[n.stamp.inode]
}

// folder looks at the entries that are due, or at all.
func (s *scan) folder(n *node, h *handle, real string, all bool) error {
	due := n.due
	n.due = nil
	if !all && len(due) == 0 {
		return nil
	}
	h.unlock(0o500)
	names := slices.Collect(maps.Keys(due))
	if all {
		// The watch comes before the listing, so that nothing falls between the two.
		if !s.events.follow(n, h) {
			n.root.unwatched = true
		}
		found, err := h.names()
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return blind(fmt.Sprintf("the folder %.200q cannot be listed: %v", n.path, err))
		}
		names = slices.AppendSeq(found, maps.Keys(n.children))
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		child, err := s.child(n, name, real)
		if child != nil {
			child.written = child.written || due[name]
			err = s.examine(child, h.fd, name, real+"/"+name, due[name])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// child returns the node of an entry, or nil if that is not tracked.
func (s *scan) child(n *node, name, real string) (*node, error) {
	child := n.children[name]
	if child != nil && !s.own[child.path] {
		return child, nil
	}
	child = &node{root: n.root, parent: n, name: name, path: path.Join(n.path, files.Spell(name))}
	switch {
	case s.foreign[real+"/"+name] || s.isOwn(child.path):
		delete(n.children, name)
		return nil, nil
	case len(child.path) > maxPath:
		return nil, blind(fmt.Sprintf("the path %.100q... is longer than %d bytes, which is past what is tracked", child.path, maxPath))
	case s.entries >= maxEntries:
		return nil, blind(fmt.Sprintf("there are more than %d files, which is past what is tracked", maxEntries))
	case n.children == nil:
		n.children = map[string]*node{}
	}
	n.children[name] = child
	s.entries++
	return child, nil
}

// read gives a file its hash, and keeps its contents if there is room.
func (s *scan) read(n *node, h *handle, file *trace.File) error {
	large := file.Size > files.MaxFile
	if large && file.Size > s.hashable {
		return nil
	}
	n.racy = isRacy(n.stamp.changed)
	defer s.watch.excuse(n.stamp.inode)()
	h.unlock(0o400)
	f, err := h.open(unix.O_RDONLY)
	if h.unlocked {
		h.relock()
		n.stamp.changed, n.racy = 0, true // that has changed it, and may have hidden another change
	}
	if err != nil {
		return blind(fmt.Sprintf("%.200q cannot be read: %v", n.path, err))
	}
	defer f.Close()
	if large {
		s.hashable -= file.Size
		sum := sha256.New()
		file.Size, err = io.Copy(sum, io.LimitReader(f, file.Size))
		file.Hash = fmt.Sprintf("%x", sum.Sum(nil))
		return err
	}
	s.buffer = slices.Grow(s.buffer[:0], int(file.Size))
	size, err := io.ReadFull(f, s.buffer[:file.Size])
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) { // it may shrink meanwhile
		return err
	}
	file.Size, file.Hash = int64(size), hashOf(s.buffer[:size])
	s.stash.offer(file.Hash, s.buffer[:size])
	return nil
}

// isRacy reports whether a change from now on could be given this same time.
func isRacy(changed int64) bool {
	const second = 1_000_000_000
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // every kernel has it
	if changed%second == 0 {                                // the file system counts in seconds
		changed += 2 * second
	}
	return changed >= now.Nano()
}
