// Package storage keeps traces in one SQLite file.
//
// A rollout is recorded through a [Recorder] and ends with a seal, after which
// only scores can be added. The work of many rollouts is committed together.
// Any number of processes on one machine may read and write a file at once.
//
// While a process has a [Store] open, it must not open the store's files in any
// other way, as it would to copy them: closing such a file drops the process's
// SQLite locks. [Store.Merge] makes a safe copy.
package storage

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

var (
	// ErrNotFound is wrapped by the error for a rollout or run that the store does not hold.
	ErrNotFound = errors.New("not found")
	// ErrSealed is what Flush returns for a Write that came after the seal.
	ErrSealed = errors.New("the rollout is sealed")
	// ErrInvalidQuery is wrapped by the error for a [Filter] that cannot be
	// applied, and for a prefix that more than one rollout starts with.
	ErrInvalidQuery = errors.New("invalid query")

	errChanged  = errors.New("the store has been written since it was opened, and its folder is not writable for this process, which following a writer takes; run the command again")
	errClosed   = errors.New("the store is closed")
	errReadOnly = errors.New("the store is open for reading only")
)

// defaultLockWait is how long a commit waits for another process's write lock.
const defaultLockWait = 10 * time.Second

// Options configures [Open]. The zero value opens a store for writing.
type Options struct {
	// ReadOnly opens a store that must exist, and changes nothing in it, even if
	// it has an older format.
	ReadOnly bool
	// Sync makes each commit wait for the disk, so that a power cut loses
	// nothing. Without it a commit survives the death of the process, but a
	// power cut may undo the latest ones.
	Sync bool

	lockWait time.Duration
}

// Store is an open trace store. It is safe for concurrent use.
type Store struct {
	path    string // absolute and free of links, so that all processes agree on it
	reads   *sql.DB
	writer  *writer     // nil if read-only
	frozen  fs.FileInfo // set if SQLite was told that the file cannot change
	owner   owner
	watcher watcher
	index   searchIndex
	health  health
	closed  func() error

	mu      sync.Mutex
	dirty   map[*Recorder]struct{} // those with writes that nobody has flushed
	sweeper *time.Timer            // set while a flush of them is due
}

// Open opens the store at path. Unless opts.ReadOnly is set, it creates the
// file if need be, upgrades an older format, and seals as interrupted the
// rollouts whose process has died. A file that is not a trace store, or that a
// newer version wrote, is refused and left as it is.
func Open(path string, opts Options) (*Store, error) {
	s := &Store{dirty: map[*Recorder]struct{}{}}
	s.closed = sync.OnceValue(s.close)
	opts.lockWait = cmp.Or(opts.lockWait, defaultLockWait)
	if err := s.open(path, opts); err != nil {
		_ = s.disconnect() // the first error says more
		return nil, fmt.Errorf("open store %s: %w", path, explain(err))
	}
	return s, nil
}

func (s *Store) open(path string, opts Options) (err error) {
	if s.path, err = locate(path, !opts.ReadOnly); err != nil {
		return err
	}
	if err := probe(s.path); err != nil {
		return err
	}
	busy := fmt.Sprintf("_busy_timeout=%d", opts.lockWait.Milliseconds())
	if !opts.ReadOnly {
		if s.writer, err = openWriter(s.path, busy, opts); err != nil {
			return err
		}
	}
	if err := s.openReaders(busy); err != nil {
		return err
	}
	if opts.ReadOnly {
		return nil
	}
	return s.recoverDead()
}

// openReaders makes the connections that cannot write. They see the current
// format, whichever the file has.
func (s *Store) openReaders(params string) (err error) {
	// Where there is no log, mode=ro would leave -wal and -shm files behind. In a
	// folder where SQLite cannot make them, it can only read without locks.
	mode := "mode=rw&"
	switch {
	case s.hasLog():
		mode = "mode=ro&"
	case !canWrite(filepath.Dir(s.path)):
		mode = "immutable=1&"
		if s.frozen, err = os.Stat(s.path); err != nil {
			return err
		}
	}
	format, err := formatOf(s.path, mode+params)
	if err != nil {
		return err
	}

	setup := ""
	switch {
	case format == 0:
		return errors.New("the file is empty: nothing has been recorded in it")
	case format < len(migrations):
		if setup, err = standIns(format); err != nil {
			return err
		}
	case s.frozen == nil:
		mode = "mode=rw&" // so that the last to close the store moves the log into it
	}
	// Compiling the queries anew would be a sixth of what a short rollout costs.
	const keepQueries = "_stmt_cache_size=32&"
	if s.reads, err = connect(s.path, mode+keepQueries+params, setup, "PRAGMA query_only = true"); err != nil {
		return err
	}
	readers := max(8, runtime.GOMAXPROCS(0))
	s.reads.SetMaxOpenConns(readers)
	s.reads.SetMaxIdleConns(readers)
	return s.reads.Ping()
}

func formatOf(path, params string) (int, error) {
	db, err := connect(path, params)
	if err != nil {
		return 0, err
	}
	defer db.Close()
	return schemaVersion(db)
}

// canWrite is a variable because tests may run as root, who can write anywhere.
var canWrite = func(folder string) bool { return unix.Access(folder, unix.W_OK) == nil }

func (s *Store) hasLog() bool {
	_, err := os.Stat(s.path + "-wal")
	return err == nil
}

// checkUnchanged fails once another user's writer has come to a file that is
// read without locks, since SQLite would go on to return stale or mixed pages.
func (s *Store) checkUnchanged() error {
	if s.frozen == nil {
		return nil
	}
	now, err := os.Stat(s.path)
	if err != nil || s.hasLog() || now.Size() != s.frozen.Size() || !now.ModTime().Equal(s.frozen.ModTime()) {
		return errChanged
	}
	return nil
}

// locate returns the one name of the file at path.
func locate(path string, create bool) (string, error) {
	if path == "" {
		return "", errors.New("the file name is empty")
	}
	if create {
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			return "", err
		}
	}
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && create:
		if err := createFile(path); err != nil {
			return "", err
		}
	case errors.Is(err, fs.ErrNotExist):
		return "", fs.ErrNotExist
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", errors.New("not a regular file")
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// createFile makes an empty store.
func createFile(path string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	removeOrphanedLog(path)
	// SQLite makes the file: closing a descriptor of our own would drop
	// the locks that another Store in this process holds on it.
	db, err := connect(path, "mode=rwc")
	if err != nil {
		return err
	}
	return errors.Join(db.Ping(), db.Close())
}

// removeOrphanedLog removes the log of a deleted store, which a reader such as the viewer
// may still hold. SQLite would take it for the new file's own, and fail.
func removeOrphanedLog(path string) {
	exists := func(suffix string) bool {
		_, err := os.Lstat(path + suffix)
		return err == nil
	}
	if !exists("-wal") && !exists("-shm") {
		return
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return
	}
	defer folder.Close()
	// The lock keeps two processes that both make the store from removing each other's log.
	if unix.Flock(int(folder.Fd()), unix.LOCK_EX) == nil && !exists("") {
		_, _ = os.Remove(path+"-wal"), os.Remove(path+"-shm") // SQLite reports what is left
	}
}

// probe refuses another program's database without taking a lock on it or
// replaying its log. Any other doubt is left to the connection that follows.
func probe(path string) error {
	db, err := connect(path, "immutable=1")
	if err != nil {
		return err
	}
	defer db.Close()
	if _, err := schemaVersion(db); errors.Is(err, errNotAStore) {
		return err
	}
	// SQLite takes a file of one byte for an empty database.
	if info, err := os.Stat(path); err == nil && info.Size() == 1 {
		return errNotAStore
	}
	return nil
}

// untilUnlocked repeats f while the file is locked, for wait at most. SQLite does
// not wait by itself for the lock that a change of journal mode needs.
func untilUnlocked(wait time.Duration, f func() error) error {
	for deadline := time.Now().Add(wait); ; time.Sleep(5 * time.Millisecond) {
		if err := f(); sqliteCode(err) != codeBusy || time.Now().After(deadline) {
			return err
		}
	}
}

// Result codes of SQLite, which its C interface fixes.
const (
	codeBusy       = 5
	codeReadOnly   = 8
	codeIO         = 10
	codeCorrupt    = 11
	codeFull       = 13
	codeCannotOpen = 14
	codeNotADB     = 26
)

// explain adds the likely cure to SQLite's terser errors.
func explain(err error) error {
	switch sqliteCode(err) {
	case codeNotADB:
		return errNotAStore
	case codeBusy:
		return fmt.Errorf("%w: another program is holding a write transaction open on the store", err)
	case codeCorrupt:
		return fmt.Errorf("%w: the file is damaged, or was copied while in use", err)
	}
	return err
}

// Path returns the absolute name of the store's file.
func (s *Store) Path() string { return s.path }

// Close commits what has been written, seals as interrupted the rollouts that
// this Store began and did not seal, and closes the file. It may be repeated.
func (s *Store) Close() error { return s.closed() }

func (s *Store) close() error {
	var err error
	if s.writer != nil {
		s.sweep()
		if s.owner.resign() {
			err = s.recoverDead()
		}
	}
	return errors.Join(err, s.disconnect())
}

func (s *Store) disconnect() error {
	err := errors.Join(s.watcher.close(), s.index.close())
	if s.reads != nil {
		err = errors.Join(err, s.reads.Close())
	}
	if s.writer != nil {
		err = errors.Join(err, s.writer.close())
	}
	return err
}

// querier is a transaction of either kind, or the pool of readers.
type querier interface {
	Query(query string, args ...any) (*sql.Rows, error)
	QueryRow(query string, args ...any) *sql.Row
}

// read runs f on one snapshot. It must be brief: the write-ahead log cannot be
// reset while a snapshot is held.
func read[T any](s *Store, f func(querier) (T, error)) (T, error) {
	tx, err := s.reads.Begin()
	if err != nil {
		var zero T
		return zero, err
	}
	defer tx.Rollback() //nolint:errcheck // nothing was written
	v, err := f(tx)
	return v, cmp.Or(s.checkUnchanged(), explain(err))
}

func (s *Store) write(f func(*writeTx) error) error {
	if s.writer == nil {
		return errReadOnly
	}
	err := explain(s.writer.do(f))
	s.health.note(err)
	return err
}

// collect runs a query and scans each row into the fields of a new T.
func collect[T any](q querier, fields func(*T) []any, query string, args ...any) ([]T, error) {
	rows, err := q.Query(query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	all := []T{}
	for rows.Next() {
		var v T
		if err := rows.Scan(fields(&v)...); err != nil {
			return nil, err
		}
		all = append(all, v)
	}
	return all, rows.Err()
}

// column runs a query whose rows have one value each.
func column[T any](q querier, query string, args ...any) ([]T, error) {
	return collect(q, func(v *T) []any { return []any{v} }, query, args...)
}
