package tracker

import (
	"bytes"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/files"
)

// Process is a living process of the sandbox.
type Process struct {
	ID, Parent int
	Started    int64
	// Command says that the init started it.
	Command bool
}

// processKey tells a process from a later one with its ID.
type processKey struct {
	id      int
	started int64
}

// The origins of a process.
const (
	ofCall = iota
	ofSetup
	ofAgent
)

type knownProcess struct {
	origin int
	// used is its time on the CPU.
	used int64
}

// leftovers notices what a call leaves that the tracked files do not hold, and that only running it again brings back.
type leftovers struct {
	known map[processKey]knownProcess

	// queue is set if the root can be written. Its lock guards the two fields after it.
	queue                   *inotify
	rootChanged, newFolders bool
	// rootUnknown says that the root can be written, and is not all watched.
	rootUnknown bool
	foreign     map[string]bool
}

// maxRootFolders keeps one container from using up the watches of all.
const maxRootFolders = 20_000

func (l *leftovers) start(cfg Config, foreign map[string]bool) {
	if !cfg.WritableRoot {
		return
	}
	l.foreign = foreign
	queue, err := newInotify(func(ev event) {
		l.rootChanged = true
		l.newFolders = l.newFolders || ev.mask&(unix.IN_ISDIR|unix.IN_Q_OVERFLOW) != 0
	})
	l.queue, l.newFolders, l.rootUnknown = queue, true, err != nil
}

// look returns the fields of these names in a trace's step.
func (l *leftovers) look(processes []Process, order files.Look) (running, stirred, lasting bool) {
	now := l.classify(processes, order.Setup)
	all := maps.Clone(now)
	maps.Copy(all, l.known)
	for key, p := range all {
		was, existed := l.known[key]
		is, exists := now[key]
		changed := existed != exists || was.used != is.used
		running = running || exists && p.origin == ofCall
		stirred = stirred || changed && p.origin == ofCall
		lasting = lasting || changed && p.origin == ofSetup
	}
	l.known = now
	return running, stirred, l.lookAtRoot() || lasting
}

// classify tells whose each process is. A new command is the agent, and so is all that it has started by its first look.
func (l *leftovers) classify(processes []Process, setup bool) map[processKey]knownProcess {
	byID := map[int]Process{}
	for _, p := range processes {
		byID[p.ID] = p
	}
	originOf := func(p Process) int {
		for range processes { // up through its ancestors
			known, seen := l.known[processKey{p.ID, p.Started}]
			switch {
			case setup || seen && known.origin == ofSetup:
				return ofSetup
			case p.Command && !seen:
				return ofAgent
			}
			p = byID[p.Parent]
		}
		return ofCall
	}
	now := map[processKey]knownProcess{}
	for _, p := range processes {
		key := processKey{p.ID, p.Started}
		known, seen := l.known[key]
		if !seen && isHelper(p.ID) {
			continue
		}
		if !seen {
			known.origin = originOf(p)
		}
		known.used = cpuTime(p.ID)
		now[key] = known
	}
	return now
}

// isHelper reports whether a process is one of package proc's, which only serve others, or is exiting.
func isHelper(id int) bool {
	line, _ := os.ReadFile("/proc/" + strconv.Itoa(id) + "/cmdline")
	return len(line) == 0 || bytes.HasPrefix(line, []byte("interpose-"))
}

// cpuTime is in nanoseconds, so it shows whether a process has woken at all.
func cpuTime(id int) int64 {
	const scheduled = 2
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^id<<3|scheduled), &used) // it is 0 for one that has gone
	return used.Nano()
}

// lookAtRoot reports whether the root may have changed since the last look.
func (l *leftovers) lookAtRoot() bool {
	if l.queue == nil || l.rootUnknown {
		return l.rootUnknown
	}
	l.queue.Lock()
	defer l.queue.Unlock()
	l.queue.drain()
	changed := l.rootChanged
	if l.newFolders {
		l.rootUnknown = l.watchRoot() != nil
	}
	l.rootChanged, l.newFolders = false, false
	return changed || l.rootUnknown
}

func (l *leftovers) watchRoot() error {
	var folders []string
	err := filepath.WalkDir("/", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || !entry.IsDir():
			return nil //nolint:nilerr // it has vanished, which is a change
		case name != "/" && l.foreign[name]:
			return fs.SkipDir
		case len(folders) == maxRootFolders:
			return unix.ENOSPC
		}
		folders = append(folders, name)
		return nil
	})
	for _, name := range folders {
		if err == nil {
			_, err = l.queue.add(name, changes&^unix.IN_CLOSE_WRITE|unix.IN_ONLYDIR|unix.IN_DONT_FOLLOW)
		}
	}
	return err
}
