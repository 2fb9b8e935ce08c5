package interception

import (
	"context"
	"slices"
	"sync"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
)

// attempts holds a rollout's attempts, by the step with which their request ends.
type attempts map[*conversation.Step][]*attempt

// attempt is one request for a reply, together with its retries. But for what
// mu guards, its fields are guarded by the gate.
type attempt struct {
	fingerprint dialect.Digest
	retryID     string
	progress    progress
	// latest is its latest run. There is another only if that one fails.
	latest *attemptRun

	mu sync.Mutex
	// callers holds the context of each request that waits for the reply, until
	// one of them is answered.
	callers  []context.Context
	answered bool
}

// attemptRun is one run of an attempt. Its outcome is read after done is closed.
type attemptRun struct {
	done    chan struct{}
	outcome outcome
}

// join returns the attempt that a request belongs to. If that has a run which may
// yet answer the request, it returns that too. Otherwise the caller is to run the
// attempt, and finish it.
func (all attempts) join(caller context.Context, placed *conversation.Placement) (*attempt, *attemptRun) {
	a := all.retried(placed)
	if a == nil {
		a = &attempt{fingerprint: placed.Fingerprint}
		all[placed.End()] = append(all[placed.End()], a)
	}
	if placed.RetryID != "" {
		a.retryID = placed.RetryID
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	running := a.latest
	if running == nil || running.failed() {
		running = nil
		a.latest, a.callers = &attemptRun{done: make(chan struct{})}, nil
	}
	if !a.answered {
		a.callers = append(a.callers, caller)
	}
	return a, running
}

// retried returns the attempt that a request repeats, or nil. An equal request is a
// retry if it says so, or if the earlier caller never got an answer. Any other
// repeat asks for a new sample.
func (all attempts) retried(placed *conversation.Placement) *attempt {
	sameID := func(a *attempt) bool { return placed.RetryID != "" && a.retryID == placed.RetryID }
	unanswered := func(a *attempt) bool { return a.orphaned() || a.latest.failed() }
	marked := func(a *attempt) bool {
		otherID := placed.RetryID != "" && a.retryID != ""
		return placed.Retry && !otherID
	}
	for _, repeats := range []func(*attempt) bool{sameID, unanswered, marked} {
		for _, a := range slices.Backward(all[placed.End()]) {
			if a.fingerprint == placed.Fingerprint && repeats(a) {
				return a
			}
		}
	}
	return nil
}

// finish gives the outcome of the latest run to all who wait for it, and returns it.
func (a *attempt) finish(out outcome) outcome {
	out.attempt = a
	a.latest.outcome = out
	close(a.latest.done)
	return out
}

// orphaned reports whether nobody has been answered and nobody waits.
func (a *attempt) orphaned() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return !a.answered && !slices.ContainsFunc(a.callers, func(ctx context.Context) bool { return ctx.Err() == nil })
}

// setAnswered records whether the attempt's reply has reached a caller.
func (a *attempt) setAnswered(answered bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.answered, a.callers = answered, nil
}

func (r *attemptRun) wait() outcome {
	<-r.done
	return r.outcome
}

// failed reports whether the run is over and gave no reply.
func (r *attemptRun) failed() bool {
	select {
	case <-r.done:
		return r.outcome.err != nil
	default:
		return false
	}
}
