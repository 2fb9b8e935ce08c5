package storage

import (
	"context"
	"fmt"
)

// shrinkPages is how many free pages one commit gives back.
const shrinkPages = (4 << 20) / pageSize

// space is the size of the file, and of its free pages, in bytes.
type space struct {
	total, free int64
	// shrinks is false for a file that the first release made, which can only be rewritten whole.
	shrinks bool
}

func measure(q querier) (s space, err error) {
	err = q.QueryRow(`SELECT page_count * page_size, freelist_count * page_size, auto_vacuum != 0
		FROM pragma_page_count, pragma_page_size, pragma_freelist_count, pragma_auto_vacuum`).Scan(&s.total, &s.free, &s.shrinks)
	return s, explain(err)
}

// shrink gives the file's free pages back. It returns how many bytes that was, and how many are still free.
func (s *Store) shrink(ctx context.Context) (freed, unused int64, err error) {
	now, err := read(s, measure)
	if err != nil || now.free == 0 {
		return 0, 0, err
	}
	if now.shrinks {
		freed, err = s.shrinkByPages(ctx)
	} else {
		freed, unused, err = s.rewrite(now)
	}
	if err != nil {
		return freed, unused, fmt.Errorf("give the space back: %w", explain(err))
	}
	return freed, unused, s.writer.alone(func(*writeTx) error {
		s.writer.resetWAL() // the file is cut when the log is moved into it
		return nil
	})
}

func (s *Store) shrinkByPages(ctx context.Context) (freed int64, err error) {
	err = s.inBatches(ctx, func() (more bool, err error) {
		var before, after space
		err = s.write(func(tx *writeTx) (err error) {
			if before, err = measure(tx); err != nil {
				return err
			}
			// It frees a page for each row that is read.
			_, err = collect(tx, func(*struct{}) []any { return nil }, fmt.Sprintf(`PRAGMA incremental_vacuum(%d)`, shrinkPages))
			if err == nil {
				after, err = measure(tx)
			}
			return err
		})
		if err == nil {
			freed += before.total - after.total
		}
		return after.free > 0, err
	})
	return freed, err
}

// rewrite makes the file anew, in the form that can shrink by pages. That locks it for
// long, so it is left as it is while any process records in it.
func (s *Store) rewrite(before space) (freed, unused int64, err error) {
	recording, err := s.IsRecording()
	if err != nil || recording {
		return 0, before.free, err
	}
	var after space
	err = s.writer.alone(func(tx *writeTx) error {
		defer tx.script(`PRAGMA temp_store = MEMORY`) //nolint:errcheck // the other works too
		if err := tx.script(`PRAGMA temp_store = FILE; PRAGMA auto_vacuum = INCREMENTAL; VACUUM`); err != nil {
			return err
		}
		after, err = measure(tx)
		return err
	})
	if err != nil {
		return 0, before.free, err
	}
	return max(0, before.total-after.total), 0, nil
}
