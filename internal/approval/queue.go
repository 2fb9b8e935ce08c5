// Package approval has the two ways in which a person answers an interceptor's
// question: a [Queue] for the control API, and a [Terminal].
package approval

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/interpose/interpose/interception"
)

// Waiting is a question that has no answer yet, as the control API lists it.
type Waiting struct {
	ID          string `json:"id"`
	RolloutID   string `json:"rollout_id"`
	TaskID      string `json:"task_id"`
	Interceptor string `json:"interceptor"`
	Question    string `json:"question"`
	ToolCallID  string `json:"tool_call_id"`
	Name        string `json:"name"`
	Arguments   string `json:"arguments"`
	Command     string `json:"command"`
	// Expires is when silence denies the call.
	Expires time.Time `json:"expires"`

	serial int
	answer chan interception.Approval
}

// Queue holds questions until they are answered by ID. The zero value is empty.
type Queue struct {
	mu      sync.Mutex
	waiting map[string]Waiting
	asked   int
}

// Ask is an [interception.Approver].
func (q *Queue) Ask(ctx context.Context, question interception.Question) (interception.Approval, error) {
	call := question.Call
	w := Waiting{
		ID: rand.Text(), RolloutID: call.Rollout.ID, TaskID: call.Rollout.TaskID, Interceptor: question.Interceptor, Question: question.Text,
		ToolCallID: call.ID, Name: call.Name, Arguments: call.RawArguments, Command: call.Command(),
		answer: make(chan interception.Approval, 1),
	}
	w.Expires, _ = ctx.Deadline()
	q.add(w)
	select {
	case answer := <-w.answer:
		return answer, nil
	case <-ctx.Done():
	}
	if _, unanswered := q.take(w.ID); unanswered {
		return interception.Approval{}, ctx.Err()
	}
	return <-w.answer, nil // whoever took it was told that the answer counts
}

// Answer reports whether the question was still waiting.
func (q *Queue) Answer(id string, answer interception.Approval) bool {
	w, found := q.take(id)
	if found {
		w.answer <- answer
	}
	return found
}

// List returns what waits, oldest first.
func (q *Queue) List() []Waiting {
	q.mu.Lock()
	defer q.mu.Unlock()
	all := make([]Waiting, 0, len(q.waiting))
	for _, w := range q.waiting {
		all = append(all, w)
	}
	slices.SortFunc(all, func(a, b Waiting) int { return a.serial - b.serial })
	return all
}

func (q *Queue) add(w Waiting) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting == nil {
		q.waiting = map[string]Waiting{}
	}
	q.asked++
	w.serial = q.asked
	q.waiting[w.ID] = w
}

func (q *Queue) take(id string) (Waiting, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	w, found := q.waiting[id]
	delete(q.waiting, id)
	return w, found
}
