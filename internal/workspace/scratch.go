package workspace

import (
	"os"
	"path/filepath"
	"syscall"
)

const (
	scratchPrefix = "interpose-"
	// scratchMark appears in a scratch folder once it is locked, so a folder that
	// has the mark and no lock has lost its process.
	scratchMark = ".interpose-scratch"
)

// Scratch is a private folder in the system's temporary one.
type Scratch struct {
	// Dir is its real path.
	Dir  string
	lock *os.File
}

// NewScratch makes the one for this ID, which must not be guessable.
func NewScratch(id string) (*Scratch, error) {
	temp, err := filepath.Abs(os.TempDir())
	if err == nil {
		temp, err = filepath.EvalSymlinks(temp)
	}
	dir := filepath.Join(temp, scratchPrefix+id)
	if err == nil {
		err = os.Mkdir(dir, 0o700)
	}
	if err != nil {
		return nil, err
	}
	s, err := lockScratch(dir)
	if err == nil {
		if err = os.WriteFile(filepath.Join(dir, scratchMark), nil, 0o600); err == nil {
			return s, nil
		}
		s.lock.Close()
	}
	os.Remove(dir)
	return nil, err
}

// Sweep removes the scratch folders that killed processes of this user left behind.
func Sweep() {
	marks, _ := filepath.Glob(filepath.Join(os.TempDir(), scratchPrefix+"*", scratchMark))
	for _, mark := range marks {
		if s, err := lockScratch(filepath.Dir(mark)); err == nil {
			_ = s.Close() // the next sweep tries again
		}
	}
}

func lockScratch(dir string) (*Scratch, error) {
	lock, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	var stat syscall.Stat_t
	if err = syscall.Fstat(int(lock.Fd()), &stat); err == nil && int(stat.Uid) != os.Geteuid() {
		err = syscall.EPERM
	}
	if err == nil {
		err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	}
	if err != nil {
		lock.Close()
		return nil, &os.PathError{Op: "lock", Path: dir, Err: err}
	}
	return &Scratch{dir, lock}, nil
}

// Workspace returns the path of the one folder in it that may be an overlay: see [Template].
func (s *Scratch) Workspace() string { return filepath.Join(s.Dir, "workspace") }

// Close removes the folder.
func (s *Scratch) Close() error {
	defer s.lock.Close()
	unmount(s.Workspace())
	return Remove(s.Dir)
}

// Scratches names all scratch folders, as hidden paths do.
func Scratches() []string { return []string{filepath.Join(os.TempDir(), scratchPrefix+"*")} }

// StoreFiles names a store and all that is kept beside it, as hidden paths do.
func StoreFiles(path string) []string { return []string{path, path + "-*"} }
