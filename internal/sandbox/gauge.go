package sandbox

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/workspace"
)

// gauge tells how much disk a box has taken. Counting that means a walk through its folders, so it
// mostly asks the file systems instead: the box cannot have taken more than those have lost.
type gauge struct {
	folders []string
	// disks has one folder on each file system that the box can write.
	disks []string
	// unlinked, if not nil, returns the size of the files that are open and have no name.
	unlinked func() int64

	since       time.Time
	first, last space
	// used is the latest count, and lost what the file systems have lost since.
	used, lost int64
	// The next count is not before earliest, unless it is urgent, and not after latest.
	earliest, latest time.Time
}

// space is the state of some file systems. In free, each entry that could yet be made counts too.
type space struct {
	size, bytes, free int64
	full              bool
}

//nolint:unconvert // the fields' types differ between systems
func spaceOf(disks []string) (s space) {
	const fewBytes, fewEntries = 256 << 10, 8
	for _, folder := range disks {
		var fs unix.Statfs_t
		if unix.Statfs(folder, &fs) != nil || fs.Blocks == 0 {
			continue
		}
		bytes, entries := int64(fs.Bavail)*int64(fs.Bsize), int64(min(fs.Ffree, 1<<40))
		s.size += int64(fs.Blocks) * int64(fs.Bsize)
		s.bytes += bytes
		s.free += bytes + entries*workspace.EntryCost
		s.full = s.full || bytes < fewBytes || fs.Files > 0 && entries < fewEntries
	}
	return s
}

// countInterval is the longest time between counts that are quick. It catches a box
// that fills the disk as fast as its neighbours empty it.
const countInterval = 10 * time.Second

// reset makes what is there now count for nothing.
func (g *gauge) reset() {
	g.since, g.used, g.lost = time.Now(), 0, 0
	g.first = spaceOf(g.disks)
	g.last, g.latest = g.first, g.since.Add(countInterval)
}

// look brings used up to date if the box may be past limit, or the disk is full.
// If the count is not urgent, it may be put off.
func (g *gauge) look(limit int64, urgent bool) {
	now, before := time.Now(), g.last
	g.last = spaceOf(g.disks)
	g.lost += max(before.free-g.last.free, 0)
	mayBePast := limit != NoLimit && (g.used+g.lost > limit || now.After(g.latest))
	justFilled := g.last.full && !before.full
	due := (mayBePast || g.last.full) && (urgent || now.After(g.earliest))
	if !due && !justFilled {
		return
	}
	g.used, g.lost = workspace.Usage(g.folders, g.since), 0
	if g.unlinked != nil {
		g.used += g.unlinked()
	}
	took := time.Since(now)
	g.earliest, g.latest = now.Add(5*took), now.Add(max(countInterval, 200*took))
}

// filledByBox reports whether a full disk is the box's own doing: it took most
// of the room that it found, and that was not just the little that others had left.
func (g *gauge) filledByBox() bool {
	const plenty = 8 << 30
	return g.used >= g.first.bytes/2 && g.used >= min(g.first.size/4, plenty)
}
