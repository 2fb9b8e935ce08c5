package tracker

import (
	"crypto/sha256"
	"encoding/hex"
	"os"
)

// maxStashed is how many bytes are kept of the base, of the setup, and of the agent's work.
const maxStashed = 1 << 30

// stash keeps contents by their hashes, in one file that has no name. So no command can reach it.
type stash struct {
	file       *os.File
	places     map[string]place
	size, room int64
}

type place struct{ offset, size int64 }

func newStash(folder string) (*stash, error) {
	file, err := os.CreateTemp(folder, "")
	if err != nil {
		return nil, err
	}
	return &stash{file: file, places: map[string]place{hashOf(nil): {}}, room: maxStashed}, os.Remove(file.Name())
}

func hashOf(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

func (s *stash) renewRoom() { s.room = maxStashed }

func (s *stash) has(hash string) bool {
	_, ok := s.places[hash]
	return ok
}

// offer keeps contents if there is room. If there is none, whoever needs them is told so.
func (s *stash) offer(hash string, data []byte) {
	if size := int64(len(data)); size <= s.room && !s.has(hash) && s.put(hash, data) == nil {
		s.room -= size
	}
}

func (s *stash) put(hash string, data []byte) error {
	if _, err := s.file.WriteAt(data, s.size); err != nil {
		return err
	}
	s.places[hash] = place{s.size, int64(len(data))}
	s.size += int64(len(data))
	return nil
}

// read returns nothing for contents that the stash lacks.
func (s *stash) read(hash string) ([]byte, error) {
	at := s.places[hash]
	data := make([]byte, at.size)
	_, err := s.file.ReadAt(data, at.offset)
	return data, err
}

func (s *stash) readAll(hashes []string) (contents [][]byte, missing []string, err error) {
	for _, hash := range hashes {
		data, err := s.read(hash)
		if err != nil {
			return nil, nil, err
		}
		contents = append(contents, data)
		if !s.has(hash) {
			missing = append(missing, hash)
		}
	}
	return contents, missing, nil
}
