package storage

import (
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/interpose/interpose/trace"
)

// The contents of tracked files are blobs. A record lists their hashes, so the seal covers
// them, but they are read only when they are asked for.

// contentsPerRecord is how many bytes of contents weigh as much in a merge as one record.
const contentsPerRecord = 64 << 10

// Contents returns those of a tracked file, by a hash that a [trace.FileStep] lists among its Contents.
func (s *Store) Contents(hash string) ([]byte, error) {
	return read(s, func(q querier) ([]byte, error) { return newBlobReader(q).contents(hash) })
}

func (r *blobReader) contents(hash string) ([]byte, error) {
	raw, _ := hex.DecodeString(hash) // get refuses what is no hash
	return r.get(raw)
}

// useContents notes that a rollout uses the contents that these steps list.
func useContents(tx *writeTx, rollout int64, steps []trace.FileStep) error {
	for _, step := range steps {
		for _, hash := range step.Contents {
			raw, _ := hex.DecodeString(hash) // what is no hash is not found
			var row int64
			err := tx.QueryRow(`SELECT n FROM blobs WHERE hash = ?`, raw).Scan(&row)
			if errors.Is(err, sql.ErrNoRows) {
				return fmt.Errorf("the contents %.12s were never written, or have been pruned", hash)
			}
			if err == nil {
				err = tx.exec(`INSERT OR IGNORE INTO uses (rollout, blob) VALUES (?, ?)`, rollout, row)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
