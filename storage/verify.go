package storage

import (
	"bytes"
	"errors"
	"fmt"
	"iter"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// Verdict is what [Store.Verify] found of one rollout.
type Verdict struct {
	ID string
	// Sealed is false for a rollout that is still open, and so has no digest.
	Sealed bool
	// Problem says how the rollout is not as it was written, or is empty.
	Problem string
}

// Verify reads the rollouts with these IDs, or all if none is given, and
// compares each with the digest that was stored at its seal. The digest has no
// key: it shows accidents and careless edits, not a forger who recomputes it.
func (s *Store) Verify(ids ...string) iter.Seq2[Verdict, error] {
	return func(yield func(Verdict, error) bool) {
		rows, err := s.rowsToVerify(ids)
		for i := 0; err == nil && i < len(rows); i++ {
			var r *storedRollout
			r, err = s.readStored(rows[i])
			if err == nil && !r.pruned && !yield(r.Verdict, nil) {
				return
			}
		}
		if err != nil {
			yield(Verdict{}, explain(err))
		}
	}
}

func (s *Store) rowsToVerify(ids []string) (rows []int64, err error) {
	if len(ids) == 0 {
		// A gap in the numbering, or records without a rollout, show that one was deleted.
		return column[int64](s.reads, `SELECT n - 1 FROM rollouts WHERE n > 1 UNION SELECT n - 1 FROM tombstones WHERE n > 1
			UNION SELECT rollout FROM records EXCEPT SELECT n FROM tombstones UNION SELECT n FROM rollouts`)
	}
	for _, id := range ids {
		row, err := findRow(s.reads, id)
		if err != nil {
			return nil, err
		}
		rows = append(rows, row)
	}
	return rows, nil
}

// storedRollout is a rollout as the file holds it.
type storedRollout struct {
	Verdict
	// pruned is true if it has only a tombstone.
	pruned  bool
	values  []any // of sealedColumns
	digest  []byte
	records [][]byte
	blobs   map[blobHash][]byte
	scores  scoreLog
	// contentBytes is how much of blobs is the contents of files.
	contentBytes int
}

// readStored reads a rollout and checks it. If there is a Problem, the rest is incomplete.
func (s *Store) readStored(row int64) (*storedRollout, error) {
	return read(s, func(q querier) (*storedRollout, error) {
		r := new(storedRollout)
		err := r.read(q, row)
		if errors.Is(err, errDamaged) {
			r.Problem, err = err.Error(), nil
		}
		return r, err
	})
}

func (r *storedRollout) read(q querier, row int64) error {
	type head struct {
		id     string
		digest []byte
		owned  bool
		reward any
	}
	heads, err := collect(q, func(h *head) []any { return []any{&h.id, &h.digest, &h.owned, &h.reward} },
		`SELECT id, digest, owner IS NOT NULL, reward FROM rollouts WHERE n = ?`, row)
	if err != nil {
		return err
	}
	if len(heads) == 0 {
		r.ID, r.Problem = fmt.Sprintf("#%d", row), "the rollout in this row was deleted"
		return q.QueryRow(`SELECT EXISTS (SELECT 1 FROM tombstones WHERE n = ?)`, row).Scan(&r.pruned)
	}
	h := heads[0]
	r.ID, r.digest, r.Sealed = h.id, h.digest, h.digest != nil
	if r.records, err = storedRecords(q, row); err != nil {
		return err
	}
	blobs := newBlobReader(q)
	r.blobs = blobs.seen
	var steps []trace.FileStep
	t, _, err := replay(blobs, r.records, func(r *record) { steps = append(steps, r.Files...) })
	if err != nil {
		return err
	}
	for hash := range files.Stored(steps) {
		data, err := blobs.contents(hash)
		if err != nil {
			return err
		}
		r.contentBytes += len(data)
	}
	if r.values, err = sealedValues(q, row); err != nil {
		return err
	}
	if !r.Sealed && !h.owned {
		r.Problem = "its seal was removed"
		return nil
	}
	if r.Sealed && !bytes.Equal(digest(r.values, t), r.digest) {
		r.Problem = "it differs from the digest stored at its seal"
		return nil
	}
	summary, err := readSummary(blobs, row)
	if err != nil {
		return err
	}
	if stored, ok := h.reward.(float64); ok != (summary.Reward != nil) || ok && stored != *summary.Reward {
		r.Problem = "its reward does not follow from its scores"
	}
	r.scores, err = readScores(q, row)
	return err
}
