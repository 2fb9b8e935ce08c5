package storage

import (
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"github.com/klauspost/compress/s2"
)

// errDamaged is wrapped by the error for stored bytes that are not what was written.
var errDamaged = errors.New("damaged")

type blobHash = [sha256.Size]byte

// A blob is a value that is stored once, however many rollouts hold it.
type blob struct {
	hash blobHash
	size int
	// compressed is nil if the size is past maxValue.
	compressed []byte
}

// newBlob does the costly part of storing data, so that the writer need not.
func newBlob(data []byte) blob {
	b := blob{hash: sha256.Sum256(data), size: len(data)}
	if b.size <= maxValue {
		b.compressed = compress(nil, data)
	}
	return b
}

// putBlobs stores those that are new, and notes that the rollout uses them all.
func putBlobs(tx *writeTx, rollout int64, blobs []blob) error {
	for _, b := range blobs {
		if b.size > maxValue {
			return tooLarge(b.size)
		}
		var row int64
		err := tx.QueryRow(`SELECT n FROM blobs WHERE hash = ?`, b.hash[:]).Scan(&row)
		if errors.Is(err, sql.ErrNoRows) {
			row, err = tx.insert(`INSERT INTO blobs (hash, data) VALUES (?, ?)`, b.hash[:], b.compressed)
		}
		if err != nil {
			return err
		}
		if err := tx.exec(`INSERT OR IGNORE INTO uses (rollout, blob) VALUES (?, ?)`, rollout, row); err != nil {
			return err
		}
	}
	return nil
}

// blobReader reads each blob once and checks it against its hash.
type blobReader struct {
	q    querier
	seen map[blobHash][]byte
}

func newBlobReader(q querier) *blobReader { return &blobReader{q, map[blobHash][]byte{}} }

func (r *blobReader) get(hash []byte) ([]byte, error) {
	if len(hash) != sha256.Size {
		return nil, fmt.Errorf("a reference to a shared value is %w", errDamaged)
	}
	data, ok := r.seen[blobHash(hash)]
	if ok {
		return data, nil
	}
	err := r.q.QueryRow(`SELECT data FROM blobs WHERE hash = ?`, hash).Scan(&data)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return nil, err
	}
	if data, err = decompress(data); err != nil || sha256.Sum256(data) != blobHash(hash) {
		return nil, fmt.Errorf("shared value %x is missing or %w", hash[:6], errDamaged)
	}
	r.seen[blobHash(hash)] = data
	return data, nil
}

// maxValue is the most that a record or blob may hold, uncompressed.
const maxValue = 512 << 20

func tooLarge(size int) error {
	return fmt.Errorf("%d bytes in one value or commit; the limit is %d", size, maxValue)
}

// compress appends data to dst as an S2 block. zstd would halve the size again,
// but it would be a third of the cost of a commit.
func compress(dst, data []byte) []byte {
	end, most := len(dst), s2.MaxEncodedLen(len(data))
	dst = slices.Grow(dst, most)
	return dst[:end+len(s2.Encode(dst[end:end+most], data))]
}

func decompress(data []byte) ([]byte, error) {
	if size, err := s2.DecodedLen(data); err != nil || size > maxValue {
		return nil, errDamaged
	}
	return s2.Decode(nil, data)
}
