package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"slices"
	"sync"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/ending"
)

// owner is a Store's claim on the rollouts that it begins. It is a lock on a
// file, which the kernel drops however the process ends. Unlike a process ID it
// is never reused, means the same in every container, and tells two Stores in
// one process apart.
type owner struct {
	mu       sync.Mutex
	id       string
	lock     *os.File
	resigned bool
}

func (s *Store) ownerFile(id string) string { return s.path + "-owner-" + url.PathEscape(id) }

// ownerID makes the Store an owner, if it is not one yet.
func (s *Store) ownerID() (string, error) {
	o := &s.owner
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case s.writer == nil:
		return "", errReadOnly
	case o.resigned:
		return "", errClosed
	case o.lock != nil:
		return o.id, nil
	}
	id := uuid.NewString()
	lock, err := os.OpenFile(s.ownerFile(id), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return "", err
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = s.write(func(tx *writeTx) error {
			return tx.exec(`INSERT INTO owners (id, pid) VALUES (?, ?)`, id, os.Getpid())
		})
	}
	if err != nil {
		return "", errors.Join(err, os.Remove(lock.Name()), lock.Close())
	}
	o.id, o.lock = id, lock
	return id, nil
}

// resign gives up the claim, and reports whether there was one.
func (o *owner) resign() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.resigned = true
	if o.lock == nil {
		return false
	}
	// Either step shows that the owner is gone.
	_ = os.Remove(o.lock.Name())
	_ = o.lock.Close()
	return true
}

// ownerIsDead says no when in doubt.
func (s *Store) ownerIsDead(id string) bool {
	f, err := os.Open(s.ownerFile(id))
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer f.Close()
	return unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil
}

// IsRecording reports whether any process has begun a rollout in the store, and still has it open.
func (s *Store) IsRecording() (bool, error) {
	owners, err := column[string](s.reads, `SELECT id FROM owners`)
	return slices.ContainsFunc(owners, func(id string) bool { return !s.ownerIsDead(id) }), explain(err)
}

// recoverDead seals the rollouts of dead owners, each in a commit of its own so
// that other processes are not kept from writing.
func (s *Store) recoverDead() error {
	owners, err := column[string](s.reads, `SELECT id FROM owners`)
	if err != nil {
		return err
	}
	for _, id := range owners {
		if !s.ownerIsDead(id) {
			continue
		}
		rows, err := column[int64](s.reads, `SELECT n FROM rollouts WHERE owner = ?`, id)
		if err != nil {
			return err
		}
		for _, row := range rows {
			if err := s.write(func(tx *writeTx) error { return sealOrphan(tx, row) }); err != nil {
				return fmt.Errorf("seal an interrupted rollout: %w", err)
			}
		}
		_ = os.Remove(s.ownerFile(id)) // it is gone if the owner resigned
		err = s.write(func(tx *writeTx) error {
			return tx.exec(`DELETE FROM owners WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM rollouts WHERE owner = ?1)`, id)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// sealOrphan seals a rollout whose owner has died, unless another process just has.
// An ending that it had stands. If it has scores too, they are a trainer's, who
// would have brought the rest with the seal.
func sealOrphan(tx *writeTx, row int64) error {
	const reason = "the process that ran it stopped"
	var partlyScored bool
	err := tx.QueryRow(`SELECT digest IS NULL AND status != 'open' AND last_score IS NOT NULL
		AND NOT EXISTS (SELECT 1 FROM scores WHERE rollout = ?1 AND name = ?2) FROM rollouts WHERE n = ?1`, row, ending.SealScore).Scan(&partlyScored)
	if err == nil && partlyScored {
		err = addScores(tx, row, ending.UnclaimedScore(reason))
	}
	if err != nil {
		return err
	}
	return sealStored(tx, row, ending.Stopped.Because(reason).Ending())
}
