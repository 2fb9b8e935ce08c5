package tasks

import (
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/rawjson"
)

// idOf returns the ID that a row brings, or "".
func (o Options) idOf(row rawjson.Object) (string, error) {
	name, id := "id", row.Get("id")
	if o.IDField != "" && !isHarbor(row) {
		name, id = o.IDField, lookUp(row, o.IDField)
		if id.IsEmpty() {
			return "", badOption("id_field", "field %q of --id-field is missing or empty; the row has %q", name, fieldNames(row))
		}
	}
	text, err := idText(json.RawMessage(id))
	if err != nil {
		return "", &fieldError{name, err}
	}
	return text, nil
}

func idText(raw json.RawMessage) (string, error) {
	id := rawjson.Value(raw)
	if id.IsNull() || id.IsString() {
		return id.Text(), nil
	}
	if id.IsArray() || id.IsObject() || id.IsTrue() || id.IsFalse() {
		return "", errors.New("must be a string or a number")
	}
	return string(id), nil
}

// uniqueIDs tells apart the rows that share an ID: the second "a" becomes "a#2".
type uniqueIDs struct {
	taken IDSet
	// repeats holds the last number given, for each ID that has come twice.
	repeats map[string]int
}

func (u *uniqueIDs) claim(id string) string {
	unique := id
	for !u.taken.Add(unique) {
		if u.repeats == nil {
			u.repeats = map[string]int{}
		}
		u.repeats[id] = max(u.repeats[id], 1) + 1
		unique = id + "#" + strconv.Itoa(u.repeats[id])
	}
	return unique
}

// withoutRepeat returns "a" for "a#2", and any other ID as it is.
func withoutRepeat(id string) string {
	base, numbered := strings.CutSuffix(strings.TrimRight(id, "0123456789"), "#")
	if !numbered {
		return id
	}
	return base
}

// IDSet is a set of IDs that takes about 10 bytes for each, a third of what a map
// of their hashes would. The zero value is empty.
type IDSet struct {
	// buckets holds sorted hashes, by their first bits.
	buckets map[uint16][]uint64
}

// Add reports whether the ID is new.
func (s *IDSet) Add(id string) bool {
	if s.buckets == nil {
		s.buckets = map[uint16][]uint64{}
	}
	hash, bucket := locate(id)
	at, found := slices.BinarySearch(s.buckets[bucket], hash)
	if !found {
		s.buckets[bucket] = slices.Insert(s.buckets[bucket], at, hash)
	}
	return !found
}

// Has reports whether the ID was added.
func (s *IDSet) Has(id string) bool {
	hash, bucket := locate(id)
	_, found := slices.BinarySearch(s.buckets[bucket], hash)
	return found
}

func locate(id string) (hash uint64, bucket uint16) {
	hash = xxh3.HashString(id)
	return hash, uint16(hash >> 54)
}
