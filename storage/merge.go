package storage

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"
)

// Merged says what [Store.Merge] did.
type Merged struct {
	// Added and Present count the rollouts that were copied, and those that
	// the store had already. Scores counts the scores added to either kind.
	Added, Present, Scores int
	// Pruned counts the rollouts left out because the store has pruned them.
	Pruned int
	// Open counts the rollouts left out because they are not sealed yet.
	Open int
	// Refused lists the rollouts left out because they are damaged, or because
	// the store has another rollout of that ID.
	Refused []Verdict
}

// mergeBatch is the number of records after which a merge commits, and so lets
// other writers in.
const mergeBatch = 500

// Merge copies into s the runs, sealed rollouts and scores of from that s
// lacks. Rollouts keep their digests. A merge that is repeated, or that was cut
// short and is run again, doubles nothing. It brings back no rollout that s has pruned,
// and takes none from s that from has pruned: it copies only the tombstones of the others.
func (s *Store) Merge(ctx context.Context, from *Store) (Merged, error) {
	var total Merged
	if err := s.mergeRuns(from); err != nil {
		return total, err
	}
	rows, err := from.selectRows(Filter{})
	if err != nil {
		return total, err
	}
	var batch []*storedRollout
	size := 0
	for i, row := range rows {
		if err := ctx.Err(); err != nil {
			return total, err
		}
		r, err := from.readStored(row)
		if err != nil {
			return total, err
		}
		batch, size = append(batch, r), size+1+len(r.records)+r.contentBytes/contentsPerRecord
		if size < mergeBatch && i < len(rows)-1 {
			continue
		}
		var next Merged
		err = s.write(func(tx *writeTx) error {
			next = total
			for _, r := range batch {
				if err := next.add(tx, r); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return total, err
		}
		total, batch, size = next, nil, 0
	}
	return total, s.mergeTombstones(from)
}

func (s *Store) mergeRuns(from *Store) error {
	runs, err := collect(from.reads, func(v *[3]any) []any { return []any{&v[0], &v[1], &v[2]} }, `SELECT id, started, settings FROM runs`)
	if err != nil {
		return explain(err)
	}
	return s.write(func(tx *writeTx) error {
		for _, run := range runs {
			if err := tx.exec(`INSERT OR IGNORE INTO runs (id, started, settings) VALUES (?, ?, ?)`, run[:]...); err != nil {
				return err
			}
		}
		return nil
	})
}

func (m *Merged) add(tx *writeTx, r *storedRollout) error {
	if r.pruned {
		return nil
	}
	if r.Problem != "" {
		m.Refused = append(m.Refused, r.Verdict)
		return nil
	}
	if !r.Sealed {
		m.Open++
		return nil
	}
	var row int64
	var digest []byte
	var pruned bool
	err := tx.QueryRow(`SELECT n, digest, false FROM rollouts WHERE id = ?1
		UNION ALL SELECT n, digest, true FROM tombstones WHERE id = ?1`, r.ID).Scan(&row, &digest, &pruned)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		if row, err = r.insert(tx); err != nil {
			return err
		}
		m.Added++
	case err != nil:
		return err
	case bytes.Equal(digest, r.digest) && pruned:
		m.Pruned++
		return nil
	case bytes.Equal(digest, r.digest):
		m.Present++
	default:
		m.Refused = append(m.Refused, Verdict{r.ID, true, "a different rollout has this ID"})
		return nil
	}
	scores, err := readScores(tx, row)
	if err != nil {
		return err
	}
	for _, score := range r.scores {
		if slices.Contains(scores, score) {
			continue
		}
		if scores, err = putScore(tx, row, scores, score); err != nil {
			return err
		}
		m.Scores++
	}
	return nil
}

func (r *storedRollout) insert(tx *writeTx) (row int64, err error) {
	row, err = tx.insert(`INSERT INTO rollouts (n, `+sealedColumns+`) VALUES (`+nextRow+strings.Repeat(", ?", len(r.values))+`)`, r.values...)
	if err != nil {
		return 0, err
	}
	for _, data := range r.blobs {
		if err := putBlobs(tx, row, []blob{newBlob(data)}); err != nil {
			return 0, err
		}
	}
	for _, data := range r.records {
		if err := putRecord(tx, row, data); err != nil {
			return 0, err
		}
	}
	return row, tx.exec(`UPDATE rollouts SET reward = fixed_reward, digest = ? WHERE n = ?`, r.digest, row)
}
