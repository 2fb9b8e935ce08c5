package storage

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/trace"
)

// PruneOptions configures [Store.Prune].
type PruneOptions struct {
	// DryRun changes nothing, and reports what would be done. It works on a read-only Store.
	DryRun bool
	// Spare, if not nil, says whether a sealed rollout must stay although the filter selects it.
	Spare func(trace.Summary) bool
}

// Pruned says what [Store.Prune] did.
type Pruned struct {
	// Removed counts the rollouts that were removed.
	Removed int
	// These count the rollouts that were selected and stay: those that are not sealed,
	// those that a remaining fork was made from, and those that Spare named.
	Open, Forked, Spared int
	// Freed is how many bytes the file has given back. Unused is how many more it has
	// room for, if it is too old to shrink while another process records in it.
	Freed, Unused int64
}

// pruneBatch is how long one commit of a prune goes on. It then leaves the store to
// other writers for as long as it took.
const pruneBatch = 25 * time.Millisecond

// victim is a rollout that is to be pruned.
type victim struct {
	row      int64
	taskHash uint64
}

// Prune removes the sealed rollouts that f selects, with their scores and the shared values
// that only they use, and gives the space back. Each leaves a [trace.Tombstone]. It is safe
// beside other writers. If it is cut short, each rollout is whole or gone, and it can be run again.
func (s *Store) Prune(ctx context.Context, f Filter, opts PruneOptions) (Pruned, error) {
	victims, done, err := s.choose(ctx, f, opts.Spare)
	if err != nil || opts.DryRun {
		done.Removed = len(victims)
		return done, err
	}
	if s.writer == nil {
		return done, errReadOnly
	}
	knownUpTo, err := s.findOlderUses(ctx)
	if err != nil {
		return done, err
	}
	err = s.inBatches(ctx, func() (more bool, err error) {
		var tried, removed int
		err = s.write(func(tx *writeTx) (err error) {
			tried, removed, err = removeSome(tx, victims, knownUpTo)
			return err
		})
		if err != nil {
			return false, err
		}
		victims = victims[tried:]
		done.Removed += removed
		return len(victims) > 0, nil
	})
	if err != nil {
		return done, err
	}
	if done.Freed, done.Unused, err = s.shrink(ctx); err != nil || done.Removed == 0 {
		return done, err
	}
	return done, indexError(s.path+"-search", s.forgetIndex())
}

// inBatches repeats a commit while there is more to do, and rests between two.
func (s *Store) inBatches(ctx context.Context, commit func() (more bool, err error)) error {
	for {
		began := time.Now()
		more, err := commit()
		if err != nil || !more {
			return err
		}
		select {
		case <-time.After(time.Since(began)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// choose returns the rollouts to remove, with each fork before its parent, and counts those that stay.
func (s *Store) choose(ctx context.Context, f Filter, spare func(trace.Summary) bool) (victims []victim, stay Pruned, err error) {
	f.WithPruned = false
	rows, err := s.selectRows(f)
	if err != nil {
		return nil, stay, explain(err)
	}
	chosen := map[int64]victim{}
	for page := range slices.Chunk(rows, listPage) {
		summaries, err := read(s, func(q querier) ([]trace.Summary, error) { return readSummaries(newBlobReader(q), page) })
		if err := errors.Join(err, context.Cause(ctx)); err != nil {
			return nil, stay, err
		}
		for i, summary := range summaries {
			switch {
			case summary.Tombstone != nil:
			case !summary.Sealed:
				stay.Open++
			case spare != nil && spare(summary):
				stay.Spared++
			default:
				chosen[page[i]] = victim{page[i], rawjson.Hash(summary.Task)}
			}
		}
	}

	parents, err := s.parents()
	if err != nil {
		return nil, stay, err
	}
	stay.Forked = len(chosen)
	keepAncestors(chosen, parents)
	stay.Forked -= len(chosen)
	return forksFirst(chosen, parents), stay, nil
}

// parents returns the row of each fork's parent, by the fork's.
func (s *Store) parents() (map[int64]int64, error) {
	pairs, err := collect(s.reads, func(p *[2]int64) []any { return []any{&p[0], &p[1]} },
		`SELECT fork.n, parent.n FROM rollouts fork JOIN rollouts parent ON parent.id = fork.forked_from WHERE fork.forked_from IS NOT NULL`)
	parents := map[int64]int64{}
	for _, pair := range pairs {
		parents[pair[0]] = pair[1]
	}
	return parents, explain(err)
}

// keepAncestors takes out of chosen whatever a fork that stays descends from.
func keepAncestors(chosen map[int64]victim, parents map[int64]int64) {
	goes := func(row int64) bool { _, ok := chosen[row]; return ok }
	for fork := range parents {
		if goes(fork) {
			continue
		}
		for parent := parents[fork]; goes(parent); parent = parents[parent] {
			delete(chosen, parent)
		}
	}
}

func forksFirst(chosen map[int64]victim, parents map[int64]int64) []victim {
	var ordered []victim
	for _, row := range slices.Sorted(maps.Keys(chosen)) {
		var line []victim
		for ; chosen[row].row != 0; row = parents[row] {
			line = append(line, chosen[row])
			delete(chosen, row)
		}
		slices.Reverse(line)
		ordered = append(ordered, line...)
	}
	slices.Reverse(ordered)
	return ordered
}

var errOlderWriter = errors.New("rollouts of format 1 are being added to the store; stop the older interpose, or let the merge finish, and prune again")

// removeSome removes the first few victims. The uses of all rollouts up to the row knownUpTo are known.
func removeSome(tx *writeTx, victims []victim, knownUpTo int64) (tried, removed int, err error) {
	var unknown bool
	err = tx.QueryRow(`SELECT EXISTS (SELECT 1 FROM rollouts WHERE n > ? AND format IS NULL)`, knownUpTo).Scan(&unknown)
	if err != nil {
		return 0, 0, err
	}
	if unknown {
		return 0, 0, errOlderWriter
	}
	for began := time.Now(); tried < len(victims) && time.Since(began) < pruneBatch; tried++ {
		gone, err := remove(tx, victims[tried])
		if err != nil {
			return 0, 0, err
		}
		if gone {
			removed++
		}
	}
	return tried, removed, nil
}

// remove passes over a rollout that another prune has taken, or that has just got a fork.
func remove(tx *writeTx, v victim) (gone bool, err error) {
	err = tx.QueryRow(`SELECT EXISTS (SELECT 1 FROM rollouts r WHERE n = ?
		AND NOT EXISTS (SELECT 1 FROM rollouts WHERE forked_from = r.id))`, v.row).Scan(&gone)
	if err != nil || !gone {
		return false, err
	}
	if err := putTombstone(tx, v.row, v.taskHash); err != nil {
		return false, err
	}
	for _, statement := range []string{
		`DELETE FROM blobs WHERE n IN (SELECT blob FROM uses mine WHERE rollout = ?1
			AND NOT EXISTS (SELECT 1 FROM uses WHERE blob = mine.blob AND rollout != ?1))`,
		`DELETE FROM uses WHERE rollout = ?`,
		`DELETE FROM uses_found WHERE rollout = ?`,
		`DELETE FROM records WHERE rollout = ?`,
		`DELETE FROM scores WHERE rollout = ?`,
		`DELETE FROM rollouts WHERE n = ?`,
	} {
		if err := tx.exec(statement, v.row); err != nil {
			return false, err
		}
	}
	return true, nil
}

// findOlderUses reads each rollout of format 1 once, to learn which blobs it uses. It
// returns the last row that it has considered.
func (s *Store) findOlderUses(ctx context.Context) (upTo int64, err error) {
	if err := s.reads.QueryRow(`SELECT coalesce(max(n), 0) FROM rollouts`).Scan(&upTo); err != nil {
		return 0, explain(err)
	}
	rows, err := column[int64](s.reads, `SELECT n FROM rollouts WHERE n <= ? AND format IS NULL AND n NOT IN (SELECT rollout FROM uses_found)`, upTo)
	if err != nil {
		return 0, explain(err)
	}
	for _, row := range rows {
		r, err := s.readStored(row)
		switch {
		case err != nil || ctx.Err() != nil:
			return 0, errors.Join(err, context.Cause(ctx))
		case r.pruned:
			continue
		case !r.Sealed && r.Problem == "":
			return 0, errOlderWriter
		}
		if err := s.write(func(tx *writeTx) error { return r.putUses(tx, row) }); err != nil {
			return 0, fmt.Errorf("rollout %s: %w", r.ID, err)
		}
	}
	return upTo, nil
}

func (r *storedRollout) putUses(tx *writeTx, row int64) error {
	for hash := range r.blobs {
		if err := tx.exec(`INSERT OR IGNORE INTO uses (rollout, blob) SELECT ?, n FROM blobs WHERE hash = ?`, row, hash[:]); err != nil {
			return err
		}
	}
	return tx.exec(`INSERT OR IGNORE INTO uses_found (rollout) VALUES (?)`, row)
}
