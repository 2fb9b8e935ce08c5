package run

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"syscall"

	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/rollout"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// Resume makes the Spec finish the run with this name and record. What the Spec
// leaves open is as it was in that run.
func (s *Spec) Resume(name string, record Record) error {
	if record.Command == "" {
		return refuse("resume", "run %q has no stored settings", name)
	}
	stored := record.Spec
	s.Name, s.resumed = name, true
	if s.TaskFile == "" && len(s.Tasks) == 0 && s.Replay == nil {
		s.TaskFile = stored.TaskFile
	}
	s.PromptField = cmp.Or(s.PromptField, stored.PromptField)
	s.N = cmp.Or(s.N, stored.N)
	s.StopAfter = cmp.Or(s.StopAfter, stored.StopAfter)
	s.Harness = cmp.Or(s.Harness, stored.Harness)
	s.Enforce = cmp.Or(s.Enforce, stored.Enforce)
	s.Group = cmp.Or(s.Group, stored.Group)
	if s.Metadata == nil {
		s.Metadata = stored.Metadata
	}
	s.inherited, s.partial = new(stored.over(Settings{Hidden: record.Hidden})), false
	return nil
}

// claim keeps the run from being resumed until release is called, or this process
// dies. Open rollouts would not tell: there is none during a setup or a check.
func claim(store *storage.Store, spec Spec) (release func(), err error) {
	release, err = lock(store.Path() + "-run-" + url.PathEscape(spec.Name))
	switch {
	case err == nil:
		return release, nil
	case !spec.resumed: // new work may join a run that is going
		return func() {}, nil
	case errors.Is(err, syscall.EWOULDBLOCK):
		return nil, &Refusal{Busy: true, Err: fmt.Errorf("run %s is still going in another process or request", spec.Name)}
	}
	return nil, fmt.Errorf("lock run %s: %w", spec.Name, err)
}

func lock(path string) (unlock func(), err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		return nil, err
	}
	return func() {
		os.Remove(path)
		file.Close()
	}, nil
}

// work says what a rollout is an attempt at.
type work struct {
	taskID string
	task   [sha256.Size]byte
}

func workOf(taskID string, task json.RawMessage) work {
	// A client may spell the same task with other escapes, or its keys in another order.
	var value any
	_ = json.Unmarshal(task, &value) // a rollout without a task leaves it nil
	canonical, _ := json.Marshal(value)
	return work{taskID, sha256.Sum256(canonical)}
}

// finished returns, by the task's index, the earlier rollouts that count toward
// its N. The store must have been opened for writing, which seals what a dead
// process left: a rollout that had already ended counts too.
func (h *Host) finished(spec Spec) (map[int][]trace.Summary, error) {
	byTask := map[int][]trace.Summary{}
	if !spec.resumed {
		return byTask, nil
	}
	var parent trace.ForkPoint
	if spec.Replay != nil {
		parent = trace.ForkPoint{ID: spec.Replay.Trace.ID, Turn: spec.Replay.Turns}
	}
	// A list of tasks may hold the same one several times, each with a group of its own.
	places := map[work][]int{}
	taskIDs := map[string]bool{}
	for i, task := range spec.Tasks {
		w := workOf(spec.taskID(i), task.JSON())
		places[w] = append(places[w], i)
		taskIDs[w.taskID] = w.taskID != ""
	}

	for summary, err := range h.Store.List(storage.Filter{Run: spec.Name}) {
		if err != nil {
			return nil, err
		}
		if valueOf(summary.ForkedFrom) != parent || !h.stands(summary) {
			continue
		}
		candidates := places[workOf(summary.TaskID, summary.Task)]
		if candidates == nil && taskIDs[summary.TaskID] {
			return nil, refuse("tasks", "task %q has changed since it ran, so its group would mix two tasks: undo that, or start a new run", summary.TaskID)
		}
		for _, i := range candidates {
			if joins(summary, byTask[i], spec.N) {
				byTask[i] = append(byTask[i], summary)
				break
			}
		}
	}
	return byTask, nil
}

// joins reports whether a rollout belongs with these, of which there are to be n.
func joins(s trace.Summary, group []trace.Summary, n int) bool {
	if len(group) == 0 {
		return true
	}
	return len(group) < n && group[0].Group == s.Group
}

// stands reports whether a stored rollout counts, or has to be run again.
func (h *Host) stands(s trace.Summary) bool {
	if !s.Sealed || s.Status == trace.Interrupted || rollout.Retryable(s.Ending) {
		return false
	}
	if s.Status == trace.Failed || s.Reward != nil || len(s.Scores)+len(s.ScoreErrors) > 0 {
		return true
	}
	// It has no score. If it should have, the run was stopped between the seal and the scores.
	return !h.HasScorers && !scoresItself(s.Task)
}

func scoresItself(object json.RawMessage) bool {
	task, err := tasks.Parse(object)
	if err != nil {
		return false
	}
	return task.Check != "" || task.Harbor != nil
}
