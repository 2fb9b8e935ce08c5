package tracker

import (
	"maps"

	"golang.org/x/sys/unix"
)

// events gathers which names of which folders something has happened to.
//
// The kernel tells of a write only under the name that it went through. That may be a hard link which
// is gone again, or lie in a new folder that nobody was watching. So if a new name vanishes before it has
// been looked at, or a folder is made or moved, the events do not tell all, and their root is unsure.
type events struct {
	// queue is nil if the kernel gives none. Its lock guards all that the handler writes.
	queue   *inotify
	folders map[int]*node

	// named holds true for a name whose file has been open for writing.
	named map[entry]bool
	// fresh holds the new names, each with the number of the look that is to see it.
	fresh map[entry]int
	looks int
	// moving holds the folder that a fresh name has left, by the cookie of the move.
	moving map[uint32]int
	// unsure holds folders, and overflowed makes all of them so.
	unsure     map[int]bool
	overflowed bool
}

// entry is a name in the folder with this watch.
type entry struct {
	watch int
	name  string
}

const (
	writes  = unix.IN_MODIFY | unix.IN_CLOSE_WRITE
	changes = writes | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
)

// maxNamed bounds the memory of events. Past it, a look at everything is as quick.
const maxNamed = 200_000

func newEvents() *events {
	e := &events{folders: map[int]*node{}, named: map[entry]bool{}, fresh: map[entry]int{}, moving: map[uint32]int{}, unsure: map[int]bool{}}
	e.queue, _ = newInotify(e.handle) // without it, every look goes through everything
	return e
}

// follow asks for the events of a folder, and reports whether they will come.
func (e *events) follow(n *node, h *handle) bool {
	if e.queue == nil {
		return false
	}
	watch, err := e.queue.add(h.path(), changes|unix.IN_ONLYDIR)
	if err == nil {
		e.folders[watch] = n
	}
	return err == nil
}

func (e *events) handle(ev event) {
	at := entry{ev.watch, ev.name}
	if ev.mask&unix.IN_Q_OVERFLOW != 0 || len(e.named) > maxNamed {
		e.overflowed = true
		return
	}
	if ev.name == "" {
		return
	}
	e.named[at] = e.named[at] || ev.mask&writes != 0
	_, isFresh := e.fresh[at]
	switch {
	case ev.mask&unix.IN_ISDIR != 0:
		e.unsure[at.watch] = e.unsure[at.watch] || ev.mask&unix.IN_ATTRIB == 0
	case ev.mask&unix.IN_CREATE != 0:
		e.fresh[at] = e.looks
	case isFresh && ev.mask&(unix.IN_DELETE|unix.IN_MOVED_TO) != 0:
		e.unsure[at.watch] = true
	case isFresh && ev.mask&unix.IN_MOVED_FROM != 0:
		e.moving[ev.cookie] = at.watch
		delete(e.fresh, at)
	}
	if _, wasFresh := e.moving[ev.cookie]; wasFresh && ev.mask&unix.IN_MOVED_TO != 0 {
		e.fresh[at] = e.looks
		delete(e.moving, ev.cookie)
	}
}

// take makes due all that the events so far name, and returns a function that says whether a root is unsure.
func (e *events) take() (unsure func(*root) bool) {
	if e.queue == nil {
		return func(*root) bool { return true }
	}
	e.queue.Lock()
	defer e.queue.Unlock()
	e.queue.drain()
	for at, written := range e.named {
		if folder := e.folders[at.watch]; folder != nil {
			folder.makeDue(at.name, written)
		}
	}
	for _, watch := range e.moving {
		e.unsure[watch] = true
	}
	roots, all := map[*root]bool{}, e.overflowed
	for watch, isUnsure := range e.unsure {
		if folder := e.folders[watch]; folder != nil && isUnsure {
			roots[folder.root] = true
		}
	}
	e.named, e.moving, e.unsure, e.overflowed = map[entry]bool{}, map[uint32]int{}, map[int]bool{}, false
	e.looks++
	return func(r *root) bool { return all || roots[r] }
}

// settle ends a look. The names that it has seen are no longer fresh, but one that vanished during it still counts.
func (e *events) settle() {
	if e.queue == nil {
		return
	}
	e.queue.Lock()
	defer e.queue.Unlock()
	e.queue.drain()
	maps.DeleteFunc(e.fresh, func(_ entry, look int) bool { return look < e.looks })
}
