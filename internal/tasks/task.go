// Package tasks reads tasks: from data files as they are published, or from Harbor
// folders. Start at [Source.Choose]. Every form becomes one JSON object, which is what a trace stores and
// all that is needed to run the task again.
package tasks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/sandbox"
	"github.com/interpose/interpose/trace"
)

// Task is a checked task. docs/tasks.md describes the fields.
type Task struct {
	// JSON is the whole object, compact, with the keys that are not read here.
	JSON json.RawMessage
	// Origin names the file and line, if the task came from one.
	Origin string

	ID     string
	System string
	// History holds the messages that come before the prompt, such as worked examples.
	History []trace.Message
	// Turns holds the prompt and each further user turn.
	Turns        []trace.Content
	Files        map[string]string
	Setup, Check string
	// Solution is shell text that solves the task, for "interpose validate".
	Solution string
	// KeepProcesses lets what the setup and the agent start live through the task's own check or tests.
	KeepProcesses bool

	AgentTimeout, CheckTimeout time.Duration
	Workdir                    string
	sandbox.Machine

	// Harbor is set for a Harbor task.
	Harbor *Harbor
}

var errNoObject = errors.New(`a task must be an object, such as {"prompt": "..."}`)

// fieldError is the fault of one field of a task.
type fieldError struct {
	name string
	err  error
}

func (e *fieldError) Error() string { return fmt.Sprintf("field %q: %v", e.name, e.err) }
func (e *fieldError) Unwrap() error { return e.err }

// Parse reads one task object. Its errors name the field.
func Parse(data []byte) (*Task, error) {
	var compact bytes.Buffer
	if err := json.Compact(&compact, data); err != nil {
		return nil, fmt.Errorf("not JSON: %w", err)
	}
	t := &Task{JSON: compact.Bytes()}
	fields, err := asObject(t.JSON)
	if err != nil {
		return nil, err
	}
	if _, err := findPrompt(fields, "prompt"); err != nil {
		return nil, err
	}
	pictures := picturesOf(fields)
	for _, f := range []struct {
		name string
		read func(json.RawMessage) error
	}{
		{"id", t.readID},
		{"system", text(&t.System)},
		{"prompt", onValue(t.readPrompt, pictures)},
		{"user_turns", onValue(t.readUserTurns, pictures)},
		{"images", func(json.RawMessage) error { return pictures.checkAllPlaced() }},
		{"files", t.readFiles},
		{"setup", text(&t.Setup)},
		{"check", text(&t.Check)},
		{"solution", t.readSolution},
		{"keep_processes", t.readKeepProcesses},
		{"agent_timeout", duration(&t.AgentTimeout)},
		{"check_timeout", duration(&t.CheckTimeout)},
		{"workdir", t.readWorkdir},
		{"image", t.readImage},
		{"memory", size(&t.MemoryBytes)},
		{"disk_limit", size(&t.DiskBytes)},
		{"cpus", positive(&t.CPUs)},
		{"pids", positive(&t.Pids)},
		{"harbor", t.readHarbor},
	} {
		value := fields.Get(f.name)
		if value.IsNull() { // tables have no absent cells, only null ones
			continue
		}
		err := f.read(json.RawMessage(value))
		if errors.Is(err, errEmpty) && !fields.Get("harbor").IsNull() {
			continue // Harbor runs a task with no instruction yet, and "harbor init" writes one
		}
		if err != nil {
			return nil, &fieldError{f.name, err}
		}
	}
	return t, nil
}

func marshal(v any) json.RawMessage {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	if enc.Encode(v) != nil {
		return nil
	}
	return bytes.TrimSpace(b.Bytes())
}

func text(into *string) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		if json.Unmarshal(raw, into) != nil {
			return errors.New("must be a string")
		}
		if strings.ContainsRune(*into, 0) {
			return errors.New("holds a NUL character")
		}
		return nil
	}
}

// positive also takes 2.0 for 2, as tables with empty cells write it.
func positive[N int | float64](into *N) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		var n float64
		if json.Unmarshal(raw, &n) != nil || n <= 0 || n > 1e9 {
			return errors.New("must be a number above 0")
		}
		if *into = N(n); float64(*into) != n {
			return errors.New("must be a whole number")
		}
		return nil
	}
}

func duration(into *time.Duration) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		written := string(raw) + "s"
		_ = json.Unmarshal(raw, &written) // leaves a number of seconds as it is
		var err error
		if *into, err = time.ParseDuration(written); err != nil || *into <= 0 {
			return errors.New(`must be a number of seconds above 0, or a duration such as "10m"`)
		}
		return nil
	}
}

func (t *Task) readID(raw json.RawMessage) (err error) {
	t.ID, err = idText(raw)
	return err
}

func (t *Task) readFiles(raw json.RawMessage) error {
	var files map[string]json.RawMessage
	if json.Unmarshal(raw, &files) != nil {
		return errors.New(`must be an object, such as {"src/a.py": "text"}`)
	}
	t.Files = make(map[string]string, len(files))
	for _, name := range slices.Sorted(maps.Keys(files)) {
		var content *string
		clean := path.Clean(name)
		_, repeated := t.Files[clean]
		switch {
		case json.Unmarshal(files[name], &content) != nil:
			return fmt.Errorf("%q must be a string", name)
		case !filepath.IsLocal(name) || clean == "." || strings.HasSuffix(name, "/") || strings.ContainsRune(name, 0):
			return fmt.Errorf("%q is not the path of a file inside the workspace", name)
		case repeated:
			return fmt.Errorf("%q is given twice", clean)
		case content != nil: // a table gives every row the names of all rows
			t.Files[clean] = *content
		}
	}
	for name := range t.Files {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if _, isFile := t.Files[dir]; isFile {
				return fmt.Errorf("%q is both a file and a folder", dir)
			}
		}
	}
	return nil
}

func (t *Task) readWorkdir(raw json.RawMessage) error {
	if json.Unmarshal(raw, &t.Workdir) != nil || !path.IsAbs(t.Workdir) || path.Clean(t.Workdir) == "/" {
		return errors.New(`must be an absolute path other than "/"`)
	}
	t.Workdir = path.Clean(t.Workdir)
	return nil
}

// readSolution passes over what is not a string: many data sets have a column of this name.
func (t *Task) readSolution(raw json.RawMessage) error {
	_ = json.Unmarshal(raw, &t.Solution)
	return nil
}

func (t *Task) readKeepProcesses(raw json.RawMessage) error {
	var written string // as a table's cell has it
	if json.Unmarshal(raw, &written) != nil {
		written = string(raw)
	}
	keep, err := strconv.ParseBool(written)
	if err != nil {
		return errors.New("must be true or false")
	}
	t.KeepProcesses = keep
	return nil
}

// readImage passes over what is not a string: many data sets keep a picture under this name.
func (t *Task) readImage(raw json.RawMessage) error {
	_ = json.Unmarshal(raw, &t.Image)
	return nil
}

var sizePattern = regexp.MustCompile(`^(?i)([0-9.]+) ?([kmgt])i?b?$`)

func size(into *int64) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		var written string
		_ = json.Unmarshal(raw, &written)
		*into = ParseSize(written)
		if *into <= 0 {
			return errors.New(`must be a size with its unit, such as "512M" or "2G"`)
		}
		return nil
	}
}

// ParseSize reads a size with its unit, such as 512M. It returns 0 for what is no size.
func ParseSize(written string) int64 {
	m := sizePattern.FindStringSubmatch(written)
	if m == nil {
		return 0
	}
	n, _ := strconv.ParseFloat(m[1], 64)
	return int64(n * float64(int64(1)<<(10*strings.Index(" kmgt", strings.ToLower(m[2])))))
}
