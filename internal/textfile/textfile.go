// Package textfile reads text as editors and shells really save it: with a byte
// order mark, in UTF-16, or with Windows line ends.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"

	"golang.org/x/text/transform"
)

// MaxSize is the size in bytes of the largest file that is read.
const MaxSize = 1 << 30

var errTooLarge = errors.New("larger than the limit of 1 GiB; split it")

// Read returns a file's text as [Decode] does. Its errors name the file.
func Read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err == nil && info.Size() > MaxSize {
		return nil, fmt.Errorf("%s: %w", path, errTooLarge)
	}
	text, err := ReadAll(f)
	if _, named := errors.AsType[*os.PathError](err); err != nil && !named {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return text, err
}

// ReadAll is [Read] for a stream.
func ReadAll(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > MaxSize {
		return nil, errTooLarge
	}
	return Decode(data)
}

// Decode returns data as UTF-8 with no byte order mark and with "\n" for line
// ends. It takes UTF-8, and UTF-16 that starts with a mark. Any other encoding
// could only be guessed, and is refused.
func Decode(data []byte) ([]byte, error) {
	data, _, err := transform.Bytes(decoder(), data)
	if err != nil {
		return nil, err
	}
	return data, nil
}

const bom = "\ufeff"

// Lines yields the lines of decoded text that are not blank, trimmed, with their
// numbers from 1. A mark that joining files left at a line's start is dropped.
func Lines(text []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		n := 0
		for line := range bytes.Lines(text) {
			n++
			line = bytes.TrimSpace(bytes.TrimPrefix(line, []byte(bom)))
			if len(line) > 0 && !yield(n, line) {
				return
			}
		}
	}
}
