package tasks

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/interpose/interpose/internal/textfile"
)

// each is given every task object of a source, with where it stands.
type each func(origin string, object []byte) error

// Load returns all tasks of a file or a folder. A task with no ID gets its
// position, from 1, and no two may have the same.
func Load(path, promptField string) ([]*Task, error) {
	var list []*Task
	byID := map[string]*Task{}
	err := Read(path, promptField, func(t *Task) error {
		t.ID = cmp.Or(t.ID, strconv.Itoa(len(list)+1))
		if first := byID[t.ID]; first != nil {
			return fmt.Errorf(`%s: field "id": duplicate %q, which is also the id of %s`, t.Origin, t.ID, first.Origin)
		}
		list, byID[t.ID] = append(list, t), t
		return nil
	})
	if err == nil && len(list) == 0 {
		err = fmt.Errorf("%s has no tasks", path)
	}
	return list, err
}

// Read checks each task of a file or a folder, and gives it to yield. Errors name
// the file, the line and the field.
func Read(path, promptField string, yield func(*Task) error) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	read := readJSON
	switch {
	case info.IsDir():
		read, promptField = readHarborFolders, ""
	case info.Mode().IsRegular() && isParquet(path):
		read = readParquet
	}
	return read(path, func(origin string, object []byte) error {
		t, err := parse(object, cmp.Or(promptField, "prompt"))
		if err != nil {
			return fmt.Errorf("%s: %w", origin, err)
		}
		t.Origin = origin
		return yield(t)
	})
}

// readJSON reads one array, or objects one after another, which JSON Lines is.
func readJSON(path string, yield each) error {
	text, err := textfile.Read(path)
	if err != nil {
		return err
	}
	// Joining files leaves their byte order marks at the starts of lines.
	text = bytes.ReplaceAll(text, []byte("\n\ufeff"), []byte("\n"))
	dec := json.NewDecoder(bytes.NewReader(text))
	line, counted := 1, 0
	here := func() string { // of the next value
		next := len(text) - len(bytes.TrimLeft(text[dec.InputOffset():], ", \t\n"))
		line, counted = line+bytes.Count(text[counted:next], []byte("\n")), next
		return fmt.Sprintf("%s:%d", path, line)
	}
	array := bytes.HasPrefix(bytes.TrimSpace(text), []byte("["))
	if array {
		_, _ = dec.Token()
	}
	for dec.More() {
		origin := here()
		var object json.RawMessage
		if err := dec.Decode(&object); err != nil {
			return fmt.Errorf("%s: not JSON: %w", origin, err)
		}
		if err := yield(origin, object); err != nil {
			return err
		}
	}
	if array {
		if _, err := dec.Token(); err != nil {
			return fmt.Errorf("%s: not JSON: the array is not closed", here())
		}
	}
	origin := here()
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: not JSON: unexpected text after the last task", origin)
	}
	return nil
}
