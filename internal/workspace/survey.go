package workspace

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// survey is what can be told of a file or folder without reading any file.
type survey struct {
	// fingerprint covers each entry's name, and each file's size, mode and time.
	fingerprint string
	entries     int
	// likeACopy says that a copy would have the same entries, with the same owners and rights.
	likeACopy bool
	// linked holds the files that have several names.
	linked map[fileID]bool
}

func surveyOf(path string, hidden []string) (survey, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return survey{}, err
	}
	c, err := openCursor(filepath.Dir(path))
	if err != nil {
		return survey{}, err
	}
	defer c.close()
	top, err := c.stat(filepath.Base(path))
	if err != nil {
		return survey{}, err
	}
	found := survey{likeACopy: true, linked: map[fileID]bool{}}
	sum, skip, user, group := sha256.New(), identify(hidden), uint32(os.Geteuid()), uint32(os.Getegid())
	err = c.walkEntries([]string{filepath.Base(path)}, visitor{visit: func(name string, s *status) (bool, error) {
		if !isCopied(s, skip) {
			found.likeACopy = false
			return false, nil
		}
		found.entries++
		ours := s.Uid == user && s.Gid == group && s.Dev == top.Dev
		special := s.mode()&(unix.S_ISUID|unix.S_ISGID) != 0 || s.isDir() && s.perm()&0o700 != 0o700
		found.likeACopy = found.likeACopy && ours && !special
		fmt.Fprintln(sum, len(c.trail), len(name), name, s.mode())
		if s.isDir() {
			return true, nil
		}
		fmt.Fprintln(sum, s.Size, s.Mtim.Nano())
		if s.Nlink > 1 {
			found.linked[s.id()] = true
		}
		return false, nil
	}})
	found.fingerprint = fmt.Sprintf("%.16x", sum.Sum(nil))
	return found, err
}

// Fingerprint tells one state of a file or folder from another, by names, sizes and times. Unlike [Digest], it reads no file.
func Fingerprint(path string, hidden []string) (string, error) {
	found, err := surveyOf(path, hidden)
	return found.fingerprint, err
}
