package rawjson

import "github.com/zeebo/xxh3"

// Hash is the same for two spellings of one value: with other escapes, say, or its
// keys in another order. Text that is not JSON hashes as no text does. Tombstones
// store it, so it must never change.
func Hash(text []byte) uint64 {
	value, _ := ParseLastWins(text)
	return xxh3.Hash(value.AppendCanonical(nil))
}
