package sandbox

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/tracker"
)

// newTracker returns a tracker of all that commands can write, but for the root of an ordinary container.
func (b *boxInit) newTracker() *tracker.Tracker {
	folders := map[string]string{".": b.Dir, files.Home: homeDir, files.Temp: b.Temp}
	if b.children.bare {
		folders[files.Home] = b.Home
	}
	for _, folder := range b.Writable {
		taken := slices.Contains([]string{b.Dir, folders[files.Home], b.Temp}, folder)
		if !taken && !strings.HasPrefix(folder, ownDir) && !slices.Contains(b.SecludedFolders, folder) {
			folders[folder] = folder
		}
	}
	if b.Temp == b.Dir {
		delete(folders, files.Temp)
	}
	return tracker.New(tracker.Config{Folders: folders, WritableRoot: b.Ordinary, Processes: b.children.living})
}

func (c *children) living() (all []tracker.Process) {
	processes := c.list()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range processes {
		if _, isCommand := c.commands[p.pid]; p.memory > 0 {
			all = append(all, tracker.Process{ID: p.pid, Parent: p.parent, Started: p.started, Command: isCommand})
		}
	}
	return all
}
