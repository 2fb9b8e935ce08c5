package storage

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/interpose/interpose/internal/search"
)

// The full-text index is a cache in a file of its own, built by whoever wants
// to search, so recording pays nothing for it. It uses FTS4, which unlike FTS5
// needs no build tag. A document is what one batch of records adds to one
// rollout; its number is rollout<<32 plus that of the batch.
const indexSchema = `
	PRAGMA journal_mode = WAL;
	CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts4 (text, content="", matchinfo=fts3, tokenize=simple);
	CREATE TABLE IF NOT EXISTS batches (n INTEGER PRIMARY KEY, last_record INTEGER NOT NULL, mark TEXT NOT NULL)`

const (
	indexBatch = 1000 // records
	// maxSearchTerms keeps a query below SQLite's limit on compound selects.
	maxSearchTerms = 64
)

type searchIndex struct {
	mu      sync.Mutex
	db      *sql.DB
	scratch string // a folder to remove, if the store's own cannot be written
	closed  bool
}

func (s *Store) indexDB() (db *sql.DB, err error) {
	x := &s.index
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed {
		return nil, errClosed
	}
	if x.db != nil {
		return x.db, nil
	}
	path := s.path + "-search"
	if !canWrite(filepath.Dir(path)) {
		if x.scratch, err = os.MkdirTemp("", "interpose-search"); err != nil {
			return nil, err
		}
		path = filepath.Join(x.scratch, "index")
	}
	if db, err = connect(path, "_txlock=immediate&_busy_timeout=60000"); err != nil {
		return nil, err
	}
	create := func() error {
		_, err := db.Exec(indexSchema)
		return err
	}
	if err := untilUnlocked(defaultLockWait, create); err != nil {
		return nil, errors.Join(indexError(path, err), db.Close())
	}
	x.db = db
	return db, nil
}

func indexError(path string, err error) error {
	if code := sqliteCode(err); code == codeCorrupt || code == codeNotADB {
		return fmt.Errorf("search index: %w; delete %s, which is only a cache", err, path)
	}
	return err
}

func (x *searchIndex) close() (err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed = true; x.db != nil {
		err = x.db.Close()
	}
	return errors.Join(err, os.RemoveAll(x.scratch))
}

// Index brings the full-text index behind [Filter.Search] up to date. It also
// works on a read-only Store: the index is a cache in the file STORE-search,
// which may be deleted. Work done before ctx ends is kept.
func (s *Store) Index(ctx context.Context) error {
	db, err := s.indexDB()
	for more := true; more && err == nil; {
		if err = ctx.Err(); err == nil {
			more, err = s.indexNext(db)
		}
	}
	return indexError(s.path+"-search", err)
}

// Unindexed returns the number of commits that [Store.Index] has yet to read.
func (s *Store) Unindexed() (int, error) {
	db, err := s.indexDB()
	if err != nil {
		return 0, err
	}
	done, err := s.indexedUpTo(db)
	if err != nil {
		return 0, err
	}
	var left int
	err = s.reads.QueryRow(`SELECT coalesce(max(n), 0) - ? FROM records`, done).Scan(&left)
	return left, err
}

// recordMark tells a record from the one of that number in another store. It starts
// with the version of the rule for words, so that an index by another rule is built anew.
const recordMark = `SELECT '3 ' || rollouts.id || ' ' || started || ' ' || length(data)
	FROM records JOIN rollouts ON rollouts.n = rollout WHERE records.n = ?`

// indexedUpTo returns the last record indexed, or 0 if the index is empty or
// was made from another store of this name.
func (s *Store) indexedUpTo(index querier) (last int64, err error) {
	var want, got string
	if err = index.QueryRow(`SELECT last_record, mark FROM batches ORDER BY n DESC LIMIT 1`).Scan(&last, &want); err == nil {
		err = s.reads.QueryRow(recordMark, last).Scan(&got)
	}
	if errors.Is(err, sql.ErrNoRows) || err == nil && got != want {
		return 0, nil
	}
	return last, err
}

func (s *Store) indexNext(db *sql.DB) (more bool, err error) {
	tx, err := db.Begin()
	if err != nil {
		return false, err
	}
	defer tx.Rollback() //nolint:errcheck // it has no effect after the commit
	done, err := s.indexedUpTo(tx)
	if err != nil {
		return false, err
	}
	if done == 0 {
		if err := emptyIndex(tx); err != nil {
			return false, err
		}
	}
	texts, last, err := s.textsAfter(done)
	if err != nil {
		return false, err
	}
	if last == done {
		return false, tx.Commit()
	}
	var mark string
	var batch int64
	err = s.reads.QueryRow(recordMark, last).Scan(&mark)
	if errors.Is(err, sql.ErrNoRows) {
		return true, nil // it has just been pruned, so read the batch again
	}
	if err != nil {
		return false, err
	}
	if err := tx.QueryRow(`INSERT INTO batches (last_record, mark) VALUES (?, ?) RETURNING n`, last, mark).Scan(&batch); err != nil {
		return false, err
	}
	insert, err := tx.Prepare(`INSERT INTO words (docid, text) VALUES (?, ?)`)
	if err != nil {
		return false, err
	}
	// FTS4 buffers documents only while their numbers rise.
	for _, rollout := range slices.Sorted(maps.Keys(texts)) {
		if _, err := insert.Exec(rollout<<32|batch, search.Document(texts[rollout])); err != nil {
			return false, err
		}
	}
	return true, tx.Commit()
}

func emptyIndex(tx *sql.Tx) error {
	_, create, _ := strings.Cut(indexSchema, ";")
	_, err := tx.Exec(`DROP TABLE words; DROP TABLE batches;` + create)
	return err
}

// forgetIndex empties the index, if there is one, and gives its space back. Single
// rollouts cannot be taken out of it, since it does not keep their text.
func (s *Store) forgetIndex() error {
	if _, err := os.Stat(s.path + "-search"); err != nil {
		return nil //nolint:nilerr // there is none
	}
	db, err := s.indexDB()
	if err != nil {
		return err
	}
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it has no effect after the commit
	if err := emptyIndex(tx); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	_, err = db.Exec(`VACUUM`)
	return err
}

// textsAfter returns the texts of the next batch of records, by rollout.
func (s *Store) textsAfter(done int64) (texts map[int64][]string, last int64, err error) {
	type stored struct {
		n, rollout int64
		data       []byte
	}
	batch, err := collect(s.reads, func(r *stored) []any { return []any{&r.n, &r.rollout, &r.data} },
		`SELECT n, rollout, data FROM records WHERE n > ? ORDER BY n LIMIT ?`, done, indexBatch)
	if err != nil {
		return nil, 0, err
	}
	texts, last = map[int64][]string{}, done
	blobs := newBlobReader(s.reads)
	for _, row := range batch {
		r, _, err := decodeTexts(row.data, blobs, waitingResults{})
		if err == nil {
			texts[row.rollout] = append(texts[row.rollout], r.texts()...)
		} else if !errors.Is(err, errDamaged) {
			return nil, 0, err
		}
		last = row.n
	}
	return texts, last, nil
}

// texts returns what is indexed. System prompts are not: they would match
// every rollout, and be most of the index.
func (r *record) texts() (texts []string) {
	for _, text := range search.Texts(r.Nodes, r.ToolCalls, r.ModelCalls, r.Receipts, r.Files) {
		if !text.System {
			texts = append(texts, text.Text)
		}
	}
	return texts
}

// searchTerms turns what a person typed into FTS phrases. Only letters and
// digits get through, so that none of it is taken for query syntax.
func searchTerms(query string) (terms []any) {
	for _, phrase := range search.Parse(query) {
		term := strings.Join(phrase.Words, " ")
		if phrase.Open {
			term += "*"
		}
		terms = append(terms, `"`+term+`"`)
	}
	return terms
}

// matches returns, as a JSON array, the rows of the rollouts that hold every term.
func (s *Store) matches(query string) (rows string, err error) {
	phrases := searchTerms(query)
	if len(phrases) == 0 {
		return "[]", nil
	}
	if len(phrases) > maxSearchTerms {
		return "", fmt.Errorf("%w: a search may have %d words at most; put a longer text in quotes", ErrInvalidQuery, maxSearchTerms)
	}
	db, err := s.indexDB()
	if err != nil {
		return "", err
	}
	if done, err := s.indexedUpTo(db); done == 0 || err != nil {
		return "[]", err
	}
	selects := slices.Repeat([]string{`SELECT DISTINCT docid >> 32 AS n FROM words WHERE text MATCH ?`}, len(phrases))
	err = db.QueryRow(`SELECT json_group_array(n) FROM (`+strings.Join(selects, " INTERSECT ")+`)`, phrases...).Scan(&rows)
	return rows, indexError(s.path+"-search", err)
}
