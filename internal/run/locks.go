package run

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/google/uuid"

	"github.com/interpose/interpose/storage"
)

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
func IsGoing(store *storage.Store, run string) bool { return isLocked(lockFile(store, run)) }

const parentFile = "-parent-"

// holdParent keeps a prune from the rollout that the Spec forks or replays. A fork is in
// the store only after its setup, and until then nothing else would show that it needs one.
func holdParent(store *storage.Store, spec Spec) (release func(), err error) {
	if spec.Replay == nil {
		return func() {}, nil
	}
	return lock(store.Path() + parentFile + url.PathEscape(spec.Replay.Trace.ID) + "," + uuid.NewString())
}

// Parents returns the IDs of the rollouts that some process is forking or replaying.
func Parents(store *storage.Store) (map[string]bool, error) {
	folder, name := filepath.Split(store.Path())
	entries, err := os.ReadDir(folder)
	held := map[string]bool{}
	for _, entry := range entries {
		rest, isParent := strings.CutPrefix(entry.Name(), name+parentFile)
		if isParent && isLocked(folder+entry.Name()) {
			escaped, _, _ := strings.Cut(rest, ",")
			id, _ := url.PathUnescape(escaped) // holdParent escaped it
			held[id] = true
		}
	}
	return held, err
}

func isLocked(path string) bool {
	file, err := os.Open(path)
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
