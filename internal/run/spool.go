package run

import (
	"bufio"
	"encoding/gob"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
)

// spool holds a run's checked tasks on disk, so that memory does not grow with
// their number. It is also why a pipe can be a task file, and why a change to the
// file does not reach a run that has begun.
type spool struct {
	file    *os.File
	buffer  *bufio.Writer
	encoder *gob.Encoder
	count   int
}

// spooled is one task of a spool.
type spooled struct {
	// Index is its place in the source, with the tasks that were not chosen.
	Index int
	ID    string
	JSON  json.RawMessage
	// Refusal says why the task cannot run. Only a [Validation] keeps such a task.
	Refusal string
}

// newSpool makes a file with no name beside the store, which will hold the same
// tasks. The folder for temporary files may be in memory.
func newSpool(store string) (*spool, error) {
	file, err := os.CreateTemp(filepath.Dir(store), filepath.Base(store)+"-tasks-")
	if err != nil {
		return nil, spoolError(err)
	}
	if err := os.Remove(file.Name()); err != nil {
		file.Close()
		return nil, spoolError(err)
	}
	buffer := bufio.NewWriter(file)
	return &spool{file: file, buffer: buffer, encoder: gob.NewEncoder(buffer)}, nil
}

func spoolError(err error) error { return fmt.Errorf("keep the run's tasks beside the store: %w", err) }

func (s *spool) add(task spooled) error {
	if err := s.encoder.Encode(task); err != nil {
		return spoolError(err)
	}
	s.count++
	return nil
}

// each calls visit for every task with its place in the spool, until that returns an error.
func (s *spool) each(visit func(place int, task spooled) error) error {
	if err := s.buffer.Flush(); err != nil {
		return spoolError(err)
	}
	decoder := gob.NewDecoder(io.NewSectionReader(s.file, 0, math.MaxInt64))
	for place := range s.count {
		var task spooled
		if err := decoder.Decode(&task); err != nil {
			return spoolError(err)
		}
		if err := visit(place, task); err != nil {
			return err
		}
	}
	return nil
}

func (s *spool) close() { s.file.Close() }
