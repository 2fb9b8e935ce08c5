package storage

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// pageSize is half of SQLite's default. Many records are a little over 2 KB, and
	// each would leave nearly half of a larger page empty.
	pageSize = 2048
	// checkpointPages is the length of the write-ahead log at which SQLite
	// copies it into the file. Each copy costs two fsyncs.
	checkpointPages = (16 << 20) / pageSize
	// walLimit is the size of the log at which the writer waits, for resetWait
	// at most, for readers to leave it. Overlapping readers would otherwise
	// keep SQLite from ever starting it afresh.
	walLimit  = 32 << 20
	resetWait = 250 * time.Millisecond
	// lockTry is how long one try at the write lock waits.
	lockTry = 100 * time.Millisecond
	// walCheckEvery is the number of jobs between looks at that size.
	walCheckEvery = 64
)

// writer is the process's one writing connection. It has no goroutine: a caller
// that finds it free commits every job that is waiting, its own among them.
type writer struct {
	db       *sql.DB
	walPath  string
	lockWait time.Duration
	// lockedOut says that the last try at the write lock found another connection holding it.
	lockedOut atomic.Bool

	mu    sync.Mutex
	queue []*job

	turn      chan struct{} // holds a token while a caller commits; guards what follows
	tx        writeTx
	patience  time.Duration // of one statement, for a lock
	closed    bool
	unchecked int
	resetAt   int64
}

// A job may be run more than once, and only its last run counts.
type job struct {
	run  func(*writeTx) error
	done chan error
}

func openWriter(path, params string, opts Options) (_ *writer, err error) {
	w := &writer{walPath: path + "-wal", lockWait: opts.lockWait, patience: opts.lockWait, turn: make(chan struct{}, 1), resetAt: walLimit}
	if opts.Sync {
		params += "&_synchronous=FULL"
	}
	if w.db, err = connect(path, "mode=rw&"+params); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = w.close() // the first error says more
		}
	}()
	w.tx.prepared = map[string]*sql.Stmt{}
	if w.tx.conn, err = w.db.Conn(context.Background()); err != nil {
		return nil, err
	}
	version, err := schemaVersion(&w.tx)
	if err == nil && version == 0 {
		err = w.tx.script(fmt.Sprintf("PRAGMA page_size = %d; PRAGMA auto_vacuum = INCREMENTAL", pageSize))
	}
	if err == nil && version < len(migrations) {
		err = w.do(migrate)
	}
	if err != nil {
		return nil, err
	}
	// On macOS only a full fsync orders writes, which a checkpoint needs to survive a power cut.
	settings := fmt.Sprintf(`PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = %d; PRAGMA journal_size_limit = %d;
		PRAGMA temp_store = MEMORY; PRAGMA checkpoint_fullfsync = true; PRAGMA fullfsync = %t`, checkpointPages, walLimit*3/4, opts.Sync)
	if err = untilUnlocked(w.lockWait, func() error { return w.tx.script(settings) }); err != nil {
		return nil, err
	}
	return w, w.waitForLocks(lockTry) // not sooner: without the log, a commit waits for locks too
}

// waitForLocks sets how long a statement waits for other connections.
func (w *writer) waitForLocks(d time.Duration) error {
	w.patience = d
	return w.tx.script(fmt.Sprintf("PRAGMA busy_timeout = %d", d.Milliseconds()))
}

// begin takes the write lock. It waits in short tries, so that a store which is
// locked can be told from one which is only busy.
func (w *writer) begin() error {
	return untilUnlocked(w.lockWait, func() error {
		err := w.tx.exec("BEGIN IMMEDIATE")
		w.lockedOut.Store(sqliteCode(err) == codeBusy)
		return err
	})
}

// do runs f in a transaction and returns once that is committed.
func (w *writer) do(f func(*writeTx) error) error {
	j := &job{run: f, done: make(chan error, 1)}
	w.mu.Lock()
	w.queue = append(w.queue, j)
	w.mu.Unlock()
	select {
	case err := <-j.done:
		return err
	case w.turn <- struct{}{}:
	}
	defer func() { <-w.turn }()
	if len(j.done) == 0 {
		w.mu.Lock()
		batch := w.queue
		w.queue = nil
		w.mu.Unlock()
		w.commit(batch)
		w.boundWAL(len(batch))
	}
	return <-j.done
}

// commit answers every job. A batch that fails once begun is tried again in
// halves, so that only the job at fault fails.
func (w *writer) commit(batch []*job) {
	err := errClosed
	if !w.closed {
		err = w.begin()
	}
	if err == nil {
		if err = w.finish(batch); err != nil && len(batch) > 1 {
			w.commit(batch[:len(batch)/2])
			w.commit(batch[len(batch)/2:])
			return
		}
	}
	for _, j := range batch {
		j.done <- err
	}
}

func (w *writer) finish(batch []*job) (err error) {
	defer func() {
		if err != nil {
			_ = w.tx.exec("ROLLBACK") // after some errors SQLite has done so already
		}
	}()
	for _, j := range batch {
		if err := j.run(&w.tx); err != nil {
			return err
		}
	}
	return w.tx.exec("COMMIT")
}

func (w *writer) boundWAL(jobs int) {
	if w.unchecked += jobs; w.unchecked < walCheckEvery || w.closed {
		return
	}
	w.unchecked = 0
	info, err := os.Stat(w.walPath)
	if err != nil || info.Size() < walLimit {
		w.resetAt = walLimit
		return
	}
	if info.Size() < w.resetAt {
		return
	}
	// If a reader outlasts the wait, the next try comes after the log has grown
	// some more, so that rollouts are not held up at every commit.
	w.resetAt = info.Size() + walLimit/4
	w.resetWAL()
}

// resetWAL moves the log into the file and empties it, unless readers are in the way.
func (w *writer) resetWAL() {
	_ = w.patiently(resetWait, func(tx *writeTx) error { return tx.script("PRAGMA wal_checkpoint(TRUNCATE)") })
}

// patiently runs f with statements that wait this long for other connections.
func (w *writer) patiently(wait time.Duration, f func(*writeTx) error) error {
	before := w.patience
	if err := w.waitForLocks(wait); err != nil {
		return err
	}
	err := f(&w.tx)
	return errors.Join(err, w.waitForLocks(before))
}

// alone runs f on the writing connection, outside any transaction.
func (w *writer) alone(f func(*writeTx) error) error {
	w.turn <- struct{}{}
	defer func() { <-w.turn }()
	if w.closed {
		return errClosed
	}
	return w.patiently(w.lockWait, f)
}

func (w *writer) close() error {
	w.turn <- struct{}{}
	defer func() { <-w.turn }()
	w.closed = true
	var errs []error
	for _, stmt := range w.tx.prepared {
		errs = append(errs, stmt.Close())
	}
	if w.tx.conn != nil {
		errs = append(errs, w.tx.conn.Close())
	}
	return errors.Join(append(errs, w.db.Close())...)
}

// writeTx runs statements on the writing connection, preparing each only once.
type writeTx struct {
	conn     *sql.Conn
	prepared map[string]*sql.Stmt
}

func (tx *writeTx) prepare(query string) (stmt *sql.Stmt, err error) {
	if stmt = tx.prepared[query]; stmt == nil {
		if stmt, err = tx.conn.PrepareContext(context.Background(), query); err == nil {
			tx.prepared[query] = stmt
		}
	}
	return stmt, err
}

// insert returns the number of the new row.
func (tx *writeTx) insert(query string, args ...any) (int64, error) {
	stmt, err := tx.prepare(query)
	if err != nil {
		return 0, err
	}
	result, err := stmt.Exec(args...)
	if err != nil {
		return 0, err
	}
	return result.LastInsertId()
}

func (tx *writeTx) exec(query string, args ...any) error {
	_, err := tx.insert(query, args...)
	return err
}

// script runs several statements that are not worth keeping prepared.
func (tx *writeTx) script(statements string) error {
	_, err := tx.conn.ExecContext(context.Background(), statements)
	return err
}

func (tx *writeTx) Query(query string, args ...any) (*sql.Rows, error) {
	stmt, err := tx.prepare(query)
	if err != nil {
		return nil, err
	}
	return stmt.Query(args...)
}

func (tx *writeTx) QueryRow(query string, args ...any) *sql.Row {
	stmt, err := tx.prepare(query)
	if err != nil {
		// Only database/sql can make a Row that carries the error.
		return tx.conn.QueryRowContext(context.Background(), query, args...)
	}
	return stmt.QueryRow(args...)
}
