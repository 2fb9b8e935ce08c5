package storage

import (
	"fmt"
	"testing"
	"time"
)

const WALLimit = walLimit

// WithLockWait returns options that give up on a locked store after d.
func WithLockWait(d time.Duration) Options { return Options{lockWait: d} }

// ForbidWriting makes every folder read-only for the length of a test.
func ForbidWriting(t *testing.T) {
	before := canWrite
	canWrite = func(string) bool { return false }
	t.Cleanup(func() { canWrite = before })
}

// LimitGrowth makes SQLite report a full disk once the file has grown by this many bytes.
func (s *Store) LimitGrowth(bytes int) error {
	return s.write(func(tx *writeTx) error {
		var pages int
		if err := tx.QueryRow(`PRAGMA page_count`).Scan(&pages); err != nil {
			return err
		}
		return tx.script(fmt.Sprint("PRAGMA max_page_count = ", pages+bytes/pageSize))
	})
}

// Setting returns a pragma of the writing connection.
func (s *Store) Setting(name string) (value string, err error) {
	err = s.write(func(tx *writeTx) error { return tx.QueryRow("PRAGMA " + name).Scan(&value) })
	return value, err
}

// HoldCommits makes jobs queue up. release waits for that many, and lets them go as one batch.
func (s *Store) HoldCommits() (release func(jobs int)) {
	w := s.writer
	w.turn <- struct{}{}
	return func(jobs int) {
		for queued := 0; queued < jobs; time.Sleep(time.Millisecond) {
			w.mu.Lock()
			queued = len(w.queue)
			w.mu.Unlock()
		}
		<-w.turn
	}
}

// AddMigration adds a schema version for the length of a test.
func AddMigration(t *testing.T, step string) {
	before := migrations
	migrations = append(before[:len(before):len(before)], step)
	t.Cleanup(func() { migrations = before })
}

// Ask returns the one value of a query, as a reading connection sees it.
func (s *Store) Ask(query string) (value string, err error) {
	err = s.reads.QueryRow(query).Scan(&value)
	return value, err
}

// ForgetWrites makes the next call of Writable try one.
func (s *Store) ForgetWrites() { s.health.written = time.Time{} }
