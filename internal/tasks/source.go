package tasks

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// Source is where a run's tasks come from.
type Source struct {
	// Path is a file, a folder or a glob. It is read unless there are Objects.
	Path string
	// Objects are rows that the caller has at hand.
	Objects []json.RawMessage
	// IDs is given with Objects that an earlier [Source.Choose] picked from a file.
	// They keep the IDs that they had there, and are not warned of again.
	IDs []string
	Options
}

// Row is one task of a [Source], before it is parsed.
type Row struct {
	// Index is its place in the source, from 0, and Origin names that place.
	Index  int
	Origin string
	// ID is unique in a file. A row of a list has only the ID that it brings, if any.
	ID string
	// Object is the row as it was read, with the pictures that it names by path.
	// JSON is the task that the Options make of it.
	Object, JSON json.RawMessage
	// Err says why the row makes no task. The rows after it can still be read.
	Err error

	// dir is the folder of its file.
	dir string
}

// each is given every row that a reader finds.
type each func(Row) error

// RowError is the fault of the row at Index. Its text names the row.
type RowError struct {
	Index int
	Err   error
}

func (e *RowError) Error() string { return e.Err.Error() }
func (e *RowError) Unwrap() error { return e.Err }

// errEnough ends the reading at the limit.
var errEnough = errors.New("enough rows")

// Choose reads the source once, and gives take each row that the Options choose,
// with or without an Err. An error from take ends the reading as a [*RowError],
// unless it is an [*Unsupported] that the Options say to skip. Choose keeps no row.
//
// The warnings name what was skipped, and what the rows that were taken will lack.
func (s Source) Choose(take func(Row) error) (warnings []string, err error) {
	c, err := newChooser(s, take)
	if err != nil {
		return nil, err
	}
	err = s.read(c.consider, c.notes.addGeneral)
	if errors.Is(err, errEnough) {
		return c.notes.lines(), nil
	}
	if err != nil {
		return nil, err
	}
	if c.taken == 0 {
		return nil, c.noneTaken()
	}
	if idle := c.filter.idle(); len(idle) > 0 && s.IDs == nil {
		c.notes.addGeneral(fmt.Sprintf("no task's ID matches %q of --only or --skip", idle))
	}
	return c.notes.lines(), nil
}

func (s Source) read(yield each, warn func(string)) error {
	if s.Objects == nil {
		return readPath(s.Path, yield, warn)
	}
	for i, object := range s.Objects {
		origin := fmt.Sprintf("tasks[%d]", i)
		if s.IDs != nil {
			origin = fmt.Sprintf("task %q", s.IDs[i])
		}
		if err := yield(Row{Origin: origin, Object: object}); err != nil {
			return err
		}
	}
	return nil
}

// chooser is the state of one [Source.Choose].
type chooser struct {
	Source
	take     func(Row) error
	template template
	filter   filter
	ids      uniqueIDs
	notes    notes

	read, taken int
	firstID     string
}

func newChooser(s Source, take func(Row) error) (*chooser, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	if s.IDs != nil && len(s.IDs) != len(s.Objects) {
		return nil, badOption("task_ids", "want one ID for each of tasks")
	}
	template, err := parseTemplate(s.PromptTemplate)
	return &chooser{Source: s, take: take, template: template, filter: filter{s.Only, s.Skip, map[string]bool{}}}, err
}

func (c *chooser) consider(row Row) error {
	row.Index = c.read
	c.read++
	var object rawjson.Object
	if row.Err == nil {
		object, row.Err = asObject(row.Object)
	}
	if row.Err == nil {
		row.ID, row.Err = c.idOf(object)
	}
	row.ID = c.finalID(row)
	name := cmp.Or(row.ID, strconv.Itoa(row.Index+1))
	c.firstID = cmp.Or(c.firstID, name)
	if !c.filter.admits(name, withoutRepeat(name)) {
		return nil
	}

	var lacks []string
	if row.Err == nil {
		row, lacks = c.shape(row, object)
	}
	err := c.take(row)
	if _, unsupported := errors.AsType[*Unsupported](err); unsupported && c.SkipUnsupported {
		c.notes.add(row.Origin, "skipped: "+err.Error())
		return nil
	}
	if err != nil {
		return c.blame(row, err)
	}
	if c.IDs == nil {
		c.notes.add(row.Origin, lacks...)
	}
	c.taken++
	if c.Limit != nil && c.taken == *c.Limit {
		return errEnough
	}
	return nil
}

func asObject(data []byte) (rawjson.Object, error) {
	value, err := rawjson.ParseLastWins(data)
	if err != nil {
		return nil, fmt.Errorf("not JSON: %w", err)
	}
	if !value.IsObject() {
		return nil, errNoObject
	}
	return value.Object(), nil
}

// finalID completes the ID that a row brings. In a file, one that has none is known by its position.
func (c *chooser) finalID(row Row) string {
	switch {
	case c.IDs != nil:
		return c.IDs[row.Index]
	case c.Path == "":
		return row.ID
	}
	return c.ids.claim(cmp.Or(row.ID, strconv.Itoa(row.Index+1)))
}

// blame says which row is at fault, in the user's own names.
func (c *chooser) blame(row Row, err error) error {
	field, ofField := errors.AsType[*fieldError](err)
	if ofField && field.name == "prompt" && c.PromptField != "" {
		err = &fieldError{c.PromptField, field.err}
	}
	if _, unsupported := errors.AsType[*Unsupported](err); unsupported {
		err = fmt.Errorf("%w (--skip-unsupported leaves such tasks out)", err)
	} else if ofField && field.name == "prompt" && errors.Is(err, errEmpty) && c.Path != "" {
		err = fmt.Errorf("%w (make a prompt of other fields with --prompt-template, or leave the task out with --skip %q)", err, row.ID)
	} else if ofField && c.Path != "" {
		err = fmt.Errorf("%w (mend it, or leave the task out with --skip %q)", err, row.ID)
	}
	if !strings.HasPrefix(err.Error(), row.Origin) {
		err = fmt.Errorf("%s: %w", row.Origin, err)
	}
	return &RowError{Index: row.Index, Err: err}
}

func (c *chooser) noneTaken() error {
	name := cmp.Or(c.Path, "the list")
	switch {
	case c.read == 0:
		return fmt.Errorf("%s has no tasks", name)
	case len(c.notes.list) > 0:
		return fmt.Errorf("no task of %s is left to run:\n%s", name, strings.Join(c.notes.lines(), "\n"))
	}
	return fmt.Errorf("--only and --skip leave no task of %s; they match IDs, and its first is %q", name, c.firstID)
}

// Load returns all tasks of a file, a folder or a glob.
func Load(path, promptField string) ([]*Task, error) {
	var list []*Task
	_, err := Source{Path: path, Options: Options{PromptField: promptField}}.Choose(func(row Row) error {
		task, err := row.Parse()
		list = append(list, task)
		return err
	})
	if err != nil {
		return nil, err
	}
	return list, nil
}

// Parse returns the row's task, or else its Err.
func (r Row) Parse() (*Task, error) {
	if r.Err != nil {
		return nil, r.Err
	}
	task, err := Parse(r.JSON)
	if err != nil {
		return nil, err
	}
	task.ID, task.Origin = r.ID, r.Origin
	return task, nil
}
