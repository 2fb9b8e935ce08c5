package files

import (
	"maps"
	"path"
	"slices"

	"github.com/interpose/interpose/trace"
)

// The kinds of step. [trace.FileStep] describes them.
const (
	Setup  = "setup"
	Work   = "work"
	Undo   = "undo"
	End    = "end"
	Judged = "judged"
)

// Log follows the steps of a rollout, to tell what each call did. The zero value is empty.
//
// A step belongs to the calls that were under way. One that has none, such as a
// background process's, belongs to those of the next step that has.
type Log struct {
	Steps []trace.FileStep

	// ofCall and waiting hold places in Steps, which are also the keys of undone and shown.
	// What comes to a call only at the end is in atEnd.
	ofCall, atEnd map[string][]int
	waiting       []int
	undone, shown map[int]bool
}

// NewLog returns the log of these steps.
func NewLog(steps []trace.FileStep) *Log {
	l := new(Log)
	for _, step := range steps {
		l.Add(step)
	}
	return l
}

// Add appends a step.
func (l *Log) Add(step trace.FileStep) {
	if l.ofCall == nil {
		l.ofCall, l.atEnd, l.undone, l.shown = map[string][]int{}, map[string][]int{}, map[int]bool{}, map[int]bool{}
	}
	l.Steps = append(l.Steps, step)
	if step.Kind == Undo {
		for _, id := range step.Calls {
			for _, i := range l.ofCall[id] {
				l.undone[i] = true
			}
		}
	}
	if step.Kind != Work && step.Kind != End {
		return
	}
	l.waiting = append(l.waiting, len(l.Steps)-1)
	if len(step.Calls) == 0 {
		return
	}
	for _, id := range step.Calls {
		if step.Kind == End {
			l.atEnd[id] = l.waiting
		} else {
			l.ofCall[id] = append(l.standing(l.ofCall[id]), l.waiting...)
		}
	}
	l.waiting = nil
}

// standing returns those of the steps that have not been undone.
func (l *Log) standing(places []int) []int {
	return slices.DeleteFunc(slices.Clone(places), func(i int) bool { return l.undone[i] })
}

// Effects is what some steps come to.
type Effects struct {
	Changes []trace.Change
	Touched []string
	places  []int
}

// Empty reports whether there is nothing to tell.
func (e Effects) Empty() bool { return len(e.Changes)+len(e.Touched) == 0 }

func (l *Log) at(places []int) []trace.FileStep {
	steps := make([]trace.FileStep, len(places))
	for i, place := range places {
		steps[i] = l.Steps[place]
	}
	return steps
}

func (l *Log) effects(places []int) Effects {
	steps := l.at(places)
	e := Effects{Changes: Changes(Net(steps)), Touched: []string{}, places: places}
	for _, step := range steps {
		e.Touched = append(e.Touched, step.Touched...)
	}
	slices.Sort(e.Touched)
	e.Touched = slices.Compact(e.Touched)
	return e
}

// Of returns the steps of a call.
func (l *Log) Of(call string) []trace.FileStep { return l.at(l.ofCall[call]) }

// Show returns what a call did, for the interceptors. What was found after the agent had gone is left to [Log.Unshown].
func (l *Log) Show(call string) Effects {
	places := l.ofCall[call]
	for _, i := range places {
		l.shown[i] = true
	}
	return l.effects(places)
}

// showAllButWaiting takes the steps so far for judged, but for those that have no call yet.
func (l *Log) showAllButWaiting() {
	for i := range l.Steps {
		l.shown[i] = !slices.Contains(l.waiting, i)
	}
}

// Unshown returns all that no result has been shown with.
func (l *Log) Unshown() Effects {
	var places []int
	for i, step := range l.Steps {
		if (step.Kind == Work || step.Kind == End) && !l.shown[i] {
			places = append(places, i)
		}
	}
	return l.effects(places)
}

// Reversal returns the state that puts these effects back. It is empty if that has been done.
func (l *Log) Reversal(e Effects) map[string]trace.File {
	want := map[string]trace.File{}
	for _, edit := range Net(l.at(l.standing(e.places))) {
		want[edit.Path] = edit.Before
	}
	return want
}

// Annotate gives each call of a tracked rollout's ledger what it changed and touched.
func Annotate(t *trace.Trace) {
	if len(t.Files) == 0 {
		return
	}
	l := NewLog(t.Files)
	for i := range t.ToolCalls {
		call := &t.ToolCalls[i]
		e := l.effects(slices.Concat(l.ofCall[call.ID], l.atEnd[call.ID]))
		call.Changes = e.Changes
		if len(Watched(t.Files)) > 0 {
			call.Touched = e.Touched
		}
	}
}

// Watched returns the globs that were watched in a rollout.
func Watched(steps []trace.FileStep) []string {
	if len(steps) == 0 {
		return nil
	}
	return steps[0].Watch
}

// Stored returns the hashes of the contents that the store has for these steps.
func Stored(steps []trace.FileStep) map[string]bool {
	stored := map[string]bool{}
	for _, step := range steps {
		for _, hash := range step.Contents {
			stored[hash] = true
		}
	}
	return stored
}

// Net returns one edit for each path that these steps, taken together, leave changed. They are in order of path.
func Net(steps []trace.FileStep) []trace.FileEdit {
	byPath := map[string]trace.FileEdit{}
	for _, step := range steps {
		for _, edit := range step.Edits {
			if first, ok := byPath[edit.Path]; ok {
				edit.Before = first.Before
			}
			byPath[edit.Path] = edit
		}
	}
	var net []trace.FileEdit
	for _, name := range slices.Sorted(maps.Keys(byPath)) {
		if edit := byPath[name]; edit.Before != edit.After || Unread(edit.After) {
			net = append(net, edit)
		}
	}
	return net
}

// Changes returns edits as a guard is told of them. A new time stamp or a further link is no change
// of a file, and a folder that came or went is listed only if nothing in it is.
func Changes(edits []trace.FileEdit) []trace.Change {
	parents := map[string]bool{}
	for _, edit := range edits {
		parents[path.Dir(edit.Path)] = true
	}
	changes := []trace.Change{}
	for _, edit := range edits {
		before, after := edit.Before, edit.After
		before.Modified, before.SameAs = after.Modified, after.SameAs
		kind := "modified"
		switch {
		case before == after && !Unread(after):
			continue
		case edit.Before.Mode == 0:
			kind = "added"
		case edit.After.Mode == 0:
			kind = "deleted"
		}
		if Type(before)|Type(after) != Folder || kind == "modified" || !parents[edit.Path] {
			changes = append(changes, trace.Change{Path: edit.Path, Kind: kind})
		}
	}
	return changes
}
