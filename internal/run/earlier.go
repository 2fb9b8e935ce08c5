package run

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/rawjson"
	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// earlier is what a resumed run has finished. Tasks are known by their place in
// the spool. The zero value is that of a new run.
type earlier struct {
	counts []int32
	// groups holds the group that a task's further rollouts must join, unless they would anyway.
	groups map[int]string
	// seeds holds those that are taken, for each task that needs more rollouts.
	seeds map[int][]string
	// unfinished holds the rollouts that are to be continued.
	unfinished map[int][]trace.Summary
	// total counts the rollouts, and fullTasks the tasks that need no more.
	total, fullTasks int
}

func (e *earlier) count(place int) int {
	if e.counts == nil {
		return 0
	}
	return int(e.counts[place])
}

func (e *earlier) noteSeed(s trace.Summary, place, n int) {
	var settings Settings
	_ = decode(s.Settings, &settings) // a rollout of format 1 has none
	if e.count(place) == n {
		delete(e.seeds, place)
	} else if seed := seedOf(settings); seed != "" {
		e.seeds[place] = append(e.seeds[place], seed)
	}
}

// work says what a rollout is an attempt at, by the hashes of the task and its ID.
type work struct{ content, id uint64 }

func workOf(taskID string, task json.RawMessage) work {
	w := work{content: rawjson.Hash(task)}
	if taskID != "" {
		w.id = xxh3.HashString(taskID)
	}
	return w
}

func storedWork(s trace.Summary) work {
	w := workOf(s.TaskID, s.Task)
	if s.Tombstone != nil {
		w.content = s.Tombstone.TaskHash
	}
	return w
}

func (w work) compare(other work) int {
	return cmp.Or(cmp.Compare(w.content, other.content), cmp.Compare(w.id, other.id))
}

// attemptsAt reports whether a rollout is for this task. One with no ID, which
// is how the first release ran a file on Ray, is known by its content alone.
func (w work) attemptsAt(task work) bool {
	sameID := w.id == task.id || w.id == 0
	return w.content == task.content && sameID
}

// knownTask is all that is kept in memory of a task while a run is resumed.
type knownTask struct {
	work
	place, index int32
}

// findEarlier returns the rollouts that count toward each task's N, and gives
// them to the Spec's OnEarlier. The store must have been opened for writing, which
// seals what a dead process left: a rollout that had already ended counts too.
func (p *Plan) findEarlier(ctx context.Context) (earlier, error) {
	if !p.spec.resumed {
		return earlier{}, nil
	}
	known, err := p.knownTasks()
	if err != nil {
		return earlier{}, err
	}

	found := earlier{counts: make([]int32, len(known)), groups: map[int]string{}, seeds: map[int][]string{}}
	found.unfinished = map[int][]trace.Summary{}
	cutShort := unfinished{continued: map[string]bool{}}
	var strangers tasks.IDSet // the IDs of rollouts that fit no task
	for summary, err := range p.host.Store.List(storage.Filter{Run: p.Name, WithPruned: true}) {
		if err := cmp.Or(err, context.Cause(ctx)); err != nil {
			return earlier{}, err
		}
		stands := p.host.stands(summary)
		cutShort.note(summary, stands)
		if valueOf(summary.ForkedFrom).ID != p.spec.forkPoint(0).ID || !stands {
			continue
		}
		candidates := candidatesFor(storedWork(summary), known)
		if len(candidates) == 0 && summary.TaskID != "" {
			strangers.Add(summary.TaskID)
		}
		for _, task := range candidates {
			if valueOf(summary.ForkedFrom) != p.spec.forkPoint(int(task.index)) {
				continue
			}
			if !found.admit(summary, int(task.place), p.spec.group(int(task.index), summary.TaskID), p.spec.N) {
				continue
			}
			found.noteSeed(summary, int(task.place), p.spec.N)
			p.noteEarlier(Result{Index: int(task.index), Summary: summary})
			break
		}
	}
	if p.spec.Replay == nil {
		err = p.findSuccessions(&found, cutShort, known)
	}
	return found, cmp.Or(err, p.refuseChanged(&strangers))
}

// knownTasks returns the tasks in the order of their work, and then of their place.
func (p *Plan) knownTasks() ([]knownTask, error) {
	known := make([]knownTask, 0, p.tasks.count)
	err := p.tasks.each(func(place int, task spooled) error {
		known = append(known, knownTask{workOf(task.ID, task.JSON), int32(place), int32(task.Index)})
		return nil
	})
	slices.SortFunc(known, func(a, b knownTask) int { return cmp.Or(a.compare(b.work), cmp.Compare(a.place, b.place)) })
	return known, err
}

// candidatesFor returns the tasks that a rollout may be for. A list may hold the
// same task several times, each with a group of its own.
func candidatesFor(w work, known []knownTask) []knownTask {
	first, _ := slices.BinarySearchFunc(known, w, knownTask.compare)
	end := first
	for end < len(known) && w.attemptsAt(known[end].work) {
		end++
	}
	return known[first:end]
}

// admit counts a rollout toward the n of the task at place, unless that is full
// or has rollouts of another group. usual is the group that the task would get now.
func (e *earlier) admit(s trace.Summary, place int, usual string, n int) bool {
	count := e.count(place)
	if count == n {
		return false
	}
	if count > 0 && s.Group != cmp.Or(e.groups[place], usual) {
		return false
	}
	e.counts[place]++
	e.total++
	if count+1 == n {
		e.fullTasks++
		delete(e.groups, place)
	} else if s.Group != usual {
		e.groups[place] = s.Group
	}
	return true
}

// refuseChanged looks for a task that has the ID of a finished rollout, but not its content.
func (p *Plan) refuseChanged(strangers *tasks.IDSet) error {
	return p.tasks.each(func(_ int, task spooled) error {
		if strangers.Has(task.ID) {
			return refuse("tasks", "task %q has changed since it ran, so its group would mix two tasks: undo that, or start a new run", task.ID)
		}
		return nil
	})
}

// stands reports whether a stored rollout counts, or has to be run again.
func (h *Host) stands(s trace.Summary) bool {
	if !s.Sealed || s.Status == trace.Interrupted || rollout.Retryable(s.Ending) || ending.IsUnscored(s) {
		return false
	}
	if s.Tombstone != nil || s.Status == trace.Failed || s.Reward != nil || len(s.Scores)+len(s.ScoreErrors) > 0 {
		return true
	}
	// It has no score. If it should have, the run was stopped between the seal and the scores.
	return !h.HasScorers && !h.Runner.HasGroupScorers() && !scoresItself(s.Task)
}

func scoresItself(object json.RawMessage) bool {
	task, err := tasks.Parse(object)
	if err != nil {
		return false
	}
	return task.Check != "" || task.Harbor != nil
}
