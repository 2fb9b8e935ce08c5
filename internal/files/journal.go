package files

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/interpose/interpose/trace"
)

// Journal keeps the log of a running rollout, and has the contents that it names stored. It is not safe for concurrent use.
type Journal struct {
	Log
	// Unmatched is that of the latest [Report].
	Unmatched []string

	tracker Tracker
	// keep stores contents, and is told if more follow. read returns stored ones.
	keep func(contents [][]byte, more bool) error
	read func(hash string) ([]byte, error)

	stored map[string]bool
	// spent counts the bytes stored, for the setup under true.
	spent map[bool]int64
	// now holds the state of each path that a step has named.
	now map[string]trace.File
	// strayed holds the state of each path that is not as the log says, while that follows another rollout's.
	strayed map[string]trace.File
	// taken counts the steps that have been handed on.
	taken int
}

// NewJournal returns an empty journal.
func NewJournal(tracker Tracker, keep func([][]byte, bool) error, read func(string) ([]byte, error)) *Journal {
	return &Journal{
		tracker: tracker, keep: keep, read: read,
		stored: map[string]bool{}, spent: map[bool]int64{}, now: map[string]trace.File{}, strayed: map[string]trace.File{},
	}
}

// blindError is a [Report.Blind].
type blindError string

func (e blindError) Error() string { return string(e) }

// IsBlind reports whether an error is a [Report.Blind], and so may be the policy's doing.
func IsBlind(err error) bool {
	_, ok := errors.AsType[blindError](err)
	return ok
}

// patience bounds one order. The rollout's ending does not cut one short, since a look cannot be repeated.
const patience = 10 * time.Minute

func (j *Journal) ask(o Order) (Report, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	r, err := j.tracker(ctx, o)
	if err == nil && r.Blind != "" {
		err = blindError(r.Blind)
	}
	return r, err
}

// Look returns what has happened since the last look. It must be recorded, or the log is no longer true.
func (j *Journal) Look(l Look) (trace.FileStep, error) {
	r, err := j.ask(Order{Look: &l})
	j.Unmatched = r.Unmatched
	return r.Step, err
}

// Record adds a step, unless it says nothing, and stores what there is room for of its contents.
func (j *Journal) Record(step trace.FileStep) error {
	quiet := len(step.Calls)+len(step.Edits)+len(step.Touched) == 0 && !step.Stirred && !step.Lasting
	if quiet && step.Kind == Work {
		return nil
	}
	step.Time, step.Contents = time.Now(), nil
	batches := j.choose(step)
	for i, batch := range batches {
		r, err := j.ask(Order{Read: batch})
		if err == nil && len(r.Contents) != len(batch) {
			err = errors.New("the tracker gave other contents than it was asked for")
		}
		if err != nil {
			return err
		}
		var found [][]byte
		missing := setOf(r.Missing)
		for k, hash := range batch {
			if !missing[hash] {
				found, step.Contents = append(found, r.Contents[k]), append(step.Contents, hash)
			}
		}
		if err := j.keep(found, i < len(batches)-1); err != nil {
			return err
		}
	}
	j.add(step)
	return nil
}

func setOf(items []string) map[string]bool {
	set := map[string]bool{}
	for _, item := range items {
		set[item] = true
	}
	return set
}

// add appends a step whose contents are in the store.
func (j *Journal) add(step trace.FileStep) {
	for _, hash := range step.Contents {
		j.stored[hash] = true
	}
	for _, edit := range step.Edits {
		j.now[edit.Path] = edit.After
	}
	j.Add(step)
}

// choose returns the hashes of the contents to store for a step, in batches of about MaxFile
// bytes. What a file of the workspace held before is stored too, for a patch.
func (j *Journal) choose(step trace.FileStep) (batches [][]string) {
	var candidates []trace.File
	setup := step.Kind == Setup
	for _, edit := range step.Edits {
		candidates = append(candidates, edit.After)
		if !setup && !path.IsAbs(edit.Path) {
			candidates = append(candidates, edit.Before)
		}
	}
	slices.SortStableFunc(candidates, func(a, b trace.File) int { return int(a.Size - b.Size) }) // the room goes to sources first
	chosen, size := map[string]bool{}, int64(MaxFile)
	for _, f := range candidates {
		if f.Hash == "" || j.stored[f.Hash] || chosen[f.Hash] || f.Size > MaxFile || j.spent[setup]+f.Size > MaxStored {
			continue
		}
		if size >= MaxFile {
			batches, size = append(batches, nil), 0
		}
		batches[len(batches)-1] = append(batches[len(batches)-1], f.Hash)
		chosen[f.Hash] = true
		size += f.Size
		j.spent[setup] += f.Size
	}
	return batches
}

// Take returns the steps that have been added since it was last called.
func (j *Journal) Take() []trace.FileStep {
	steps := slices.Clone(j.Steps[j.taken:])
	j.taken = len(j.Steps)
	return steps
}

// Undo puts back what a call did. If some earlier contents are lost it returns their paths, and does nothing.
func (j *Journal) Undo(call string, e Effects, turn int) (lacking []string, err error) {
	undo := trace.FileStep{Kind: Undo, Turn: turn, Calls: []string{call}}
	want := j.Reversal(e)
	if len(want) == 0 {
		return nil, nil
	}
	if lacking, err = j.restore(want); err != nil || lacking != nil {
		return lacking, err
	}
	paths := slices.Sorted(maps.Keys(want))
	for _, name := range paths {
		undo.Edits = append(undo.Edits, trace.FileEdit{Path: name, Before: j.now[name], After: want[name]})
	}
	found, err := j.Look(Look{Restored: paths})
	if err != nil {
		return nil, err
	}
	// All else is a background process's doing, and is yet to be judged.
	found.Kind, found.Turn, found.Edits = Work, turn, beyond(undo.Edits, found.Edits)
	if err := j.Record(undo); err != nil {
		return nil, err
	}
	return nil, j.Record(found)
}

// beyond returns the edits that lead from where the expected ones end to where the found ones do.
func beyond(expected, found []trace.FileEdit) []trace.FileEdit {
	back := slices.Clone(expected)
	for i, edit := range back {
		back[i].Before, back[i].After = edit.After, edit.Before
	}
	return Net([]trace.FileStep{{Edits: back}, {Edits: found}})
}

// restore makes each path what want says, with contents from the store where the tracker has
// none. If neither has some, it returns their paths, in order, and changes nothing.
func (j *Journal) restore(want map[string]trace.File) (lacking []string, err error) {
	r, err := j.ask(Order{Restore: want})
	if err != nil || r.Missing == nil {
		return nil, err
	}
	missing := setOf(r.Missing)
	for name, f := range want {
		if Type(f) == Regular && missing[f.Hash] && !j.stored[f.Hash] {
			lacking = append(lacking, name)
		}
	}
	if lacking != nil {
		slices.Sort(lacking)
		return lacking, nil
	}
	var batch [][]byte
	size := 0
	for i, hash := range r.Missing {
		data, err := j.read(hash)
		if err != nil {
			return nil, err
		}
		batch, size = append(batch, data), size+len(data)
		if size < MaxFile && i < len(r.Missing)-1 {
			continue
		}
		if _, err := j.ask(Order{Give: batch}); err != nil {
			return nil, err
		}
		batch, size = nil, 0
	}
	r, err = j.ask(Order{Restore: want})
	if err == nil && r.Missing != nil {
		err = fmt.Errorf("the tracker did not take the contents %.12s", r.Missing[0])
	}
	return nil, err
}
