package workspace

import (
	"slices"
	"time"
)

// EntryCost is the least that any file, folder or link counts for, since a file system can also run out of entries.
const EntryCost = 4096

// Usage returns the bytes of disk taken by what has been made or changed in these folders since
// a time. It enters no other mount, and can be used while the policy's processes run.
func Usage(folders []string, since time.Time) (bytes int64) {
	counted := map[fileID]bool{}
	tops := identify(folders)
	for _, folder := range slices.Compact(slices.Sorted(slices.Values(folders))) {
		c, err := openCursor(folder)
		if err != nil {
			continue
		}
		top, _ := c.stat(".")
		var modes []uint32 // of the folders down to the current one
		visit := func(name string, s *status) (bool, error) {
			if s.isDir() && (s.Dev != top.Dev || slices.Contains(tops, s.id())) {
				return false, nil
			}
			if s.isDir() {
				modes = append(modes, s.mode()&0o7777)
			}
			if s.isDir() && isLocked(s.mode()) { // that must not hide what is in it
				_ = c.chmod(name, s.mode()&0o7777|0o500)
			}
			if s.Ctim.Nano() < since.UnixNano() || counted[s.id()] {
				return true, nil
			}
			if s.Nlink > 1 && !s.isDir() {
				counted[s.id()] = true
			}
			bytes += max(s.Blocks*512, EntryCost)
			return true, nil
		}
		leave := func(name string) error {
			if mode := modes[len(modes)-1]; isLocked(mode) {
				_ = c.chmod(name, mode)
			}
			modes = modes[:len(modes)-1]
			return nil
		}
		_ = c.walk(visitor{lenient: true, visit: visit, leave: leave}) // what was counted stands
		c.close()
	}
	return bytes
}

func isLocked(folderMode uint32) bool { return folderMode&0o500 != 0o500 }
