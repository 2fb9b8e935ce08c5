package run

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"syscall"

	"github.com/interpose/interpose/storage"
)

// Resume makes the Spec finish the run with this name and record. What the Spec
// leaves open is as it was in that run.
func (s *Spec) Resume(name string, record Record) error {
	if record.Command == "" {
		return refuse("resume", "run %q has no stored settings", name)
	}
	stored := record.Spec
	s.Name, s.resumed = name, true
	if s.TaskFile == "" && len(s.Tasks) == 0 && s.Replay == nil {
		s.TaskFile = stored.TaskFile
	}
	s.TaskOptions = s.Over(stored.TaskOptions)
	s.N = cmp.Or(s.N, stored.N)
	s.StopAfter = cmp.Or(s.StopAfter, stored.StopAfter)
	s.Harness = cmp.Or(s.Harness, stored.Harness)
	s.Enforce = cmp.Or(s.Enforce, stored.Enforce)
	s.Group = cmp.Or(s.Group, stored.Group)
	if s.Metadata == nil {
		s.Metadata = stored.Metadata
	}
	s.inherited, s.partial = new(stored.over(Settings{Hidden: record.Hidden})), false
	return nil
}

// claim keeps the run from being resumed until release is called, or this process
// dies. Open rollouts would not tell: there is none during a setup or a check.
func claim(store *storage.Store, spec Spec) (release func(), err error) {
	release, err = lock(lockFile(store, spec.Name))
	switch {
	case err == nil:
		return release, nil
	case !spec.resumed: // new work may join a run that is going
		return func() {}, nil
	case errors.Is(err, syscall.EWOULDBLOCK):
		return nil, &Refusal{Busy: true, Err: fmt.Errorf("run %s is still going in another process or request", spec.Name)}
	}
	return nil, fmt.Errorf("lock run %s: %w", spec.Name, err)
}

func lockFile(store *storage.Store, run string) string {
	return store.Path() + "-run-" + url.PathEscape(run)
}

// IsGoing reports whether some process is at work on the run with this name.
func IsGoing(store *storage.Store, run string) bool {
	file, err := os.Open(lockFile(store, run))
	if err != nil {
		return false
	}
	defer file.Close()
	return syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) != nil
}

func lock(path string) (unlock func(), err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		return nil, err
	}
	return func() {
		os.Remove(path)
		file.Close()
	}, nil
}
