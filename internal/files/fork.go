package files

import (
	"maps"
	"slices"

	"github.com/interpose/interpose/trace"
)

// Plan says how a fork gets what its parent had after some turns: the files from
// the steps, and the rest by running a few calls again.
type Plan struct {
	// Steps holds those of the parent up to there.
	Steps []trace.FileStep
	// Again holds the calls that left something which files do not hold, and
	// Unfinished those that were still under way.
	Again, Unfinished map[string]bool
	// Dirs holds the agent's working folder after each call that changed it.
	Dirs map[string]string
}

// NewPlan returns the plan for a fork after this many turns of a rollout with these steps.
func NewPlan(steps []trace.FileStep, turns int) *Plan {
	p := &Plan{Again: map[string]bool{}, Unfinished: map[string]bool{}, Dirs: map[string]string{}}
	for _, step := range steps {
		if step.Turn <= turns {
			p.Steps = append(p.Steps, step)
		}
		for _, call := range step.Calls {
			p.Unfinished[call] = p.Unfinished[call] || step.Turn > turns && step.Kind == Work
			if step.Dir != "" {
				p.Dirs[call] = step.Dir
			}
		}
	}
	p.findAgain()
	return p
}

// findAgain goes through the stretches in which processes that calls had left were running. Those of
// a stretch that is over need not run again, unless it has left something lasting.
func (p *Plan) findAgain() {
	stored, lost := Stored(p.Steps), map[string]bool{}
	for _, edit := range Net(p.Steps) {
		lost[edit.Path] = Type(edit.After) == Regular && !stored[edit.After.Hash]
	}
	var stretch []string
	lasts := false
	closeStretch := func(needed bool) {
		if needed {
			maps.Copy(p.Again, setOf(stretch))
		}
		stretch, lasts = nil, false
	}
	for _, step := range p.Steps {
		if step.Kind != Work && step.Kind != End {
			continue
		}
		lasting := step.Lasting || slices.ContainsFunc(step.Edits, func(e trace.FileEdit) bool { return lost[e.Path] })
		if step.Kind == Work && (step.Stirred || lasting) {
			stretch = append(stretch, step.Calls...)
		}
		lasts = lasts || lasting
		if !step.Running {
			closeStretch(lasts)
		}
	}
	closeStretch(true)
}

// Stray takes a look whose edits are no part of the record. The next [Journal.Follow] reverses them.
func (j *Journal) Stray(l Look) (trace.FileStep, error) {
	found, err := j.Look(l)
	for _, edit := range found.Edits {
		if _, known := j.now[edit.Path]; !known {
			j.now[edit.Path] = edit.Before
		}
		j.strayed[edit.Path] = edit.After
	}
	return found, err
}

// Follow adds steps of another rollout, and makes the files what the log then says, as far as their contents are kept.
func (j *Journal) Follow(steps []trace.FileStep) error {
	if _, err := j.Stray(Look{}); err != nil {
		return err
	}
	for _, step := range steps {
		for _, edit := range step.Edits {
			was, known := j.now[edit.Path]
			if !known {
				was = edit.Before
			}
			if _, differs := j.strayed[edit.Path]; !differs {
				j.strayed[edit.Path] = was
			}
		}
		j.add(step)
	}
	j.showAllButWaiting()

	maps.DeleteFunc(j.strayed, j.isAsLogged)
	want := map[string]trace.File{}
	for name := range j.strayed {
		want[name] = j.now[name]
	}
	if len(want) == 0 {
		return nil
	}
	lacking, err := j.restore(want)
	for _, name := range lacking {
		delete(want, name)
	}
	if err == nil && lacking != nil {
		_, err = j.restore(want)
	}
	if err != nil {
		return err
	}
	_, err = j.Stray(Look{Restored: slices.Collect(maps.Keys(want))})
	return err
}

// isAsLogged takes no notice of the owner, since a sandbox of another kind may have other users.
func (j *Journal) isAsLogged(name string, f trace.File) bool {
	f.Owner = j.now[name].Owner
	return f == j.now[name] && !Unread(f)
}

// Part ends the following. What still differs from the log is recorded. It returns the paths among those whose contents were not kept.
func (j *Journal) Part(turn int) (lacking []string, err error) {
	maps.DeleteFunc(j.strayed, j.isAsLogged)
	lost, background := trace.FileStep{Kind: Setup, Turn: turn}, trace.FileStep{Kind: Work, Turn: turn}
	for _, name := range slices.Sorted(maps.Keys(j.strayed)) {
		edit := trace.FileEdit{Path: name, Before: j.now[name], After: j.strayed[name]}
		if Type(edit.Before) == Regular && !j.stored[edit.Before.Hash] {
			lost.Edits, lacking = append(lost.Edits, edit), append(lacking, name)
		} else {
			background.Edits = append(background.Edits, edit)
		}
	}
	clear(j.strayed)
	if lacking != nil {
		err = j.Record(lost)
	}
	if err != nil {
		return nil, err
	}
	return lacking, j.Record(background)
}
