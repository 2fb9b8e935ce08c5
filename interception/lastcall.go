package interception

import (
	"sync/atomic"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// lastCall follows the model calls of a rollout, to tell what it means if the
// harness stops now. A call that declares itself a side call means nothing. Of any
// other a fault counts, since the task may hang on it.
type lastCall struct {
	// endingIfStopped is the ending to record if the harness exits now, or nil. A
	// deadline reads it without the gate.
	endingIfStopped atomic.Pointer[ending.Report]
	// failure is the call that failed, while the task has not gone past it.
	failure *failedCall
	// cutNow is true if the latest call is the one whose cut reply set endingIfStopped.
	cutNow bool

	hasTools bool
	// answered is when the model last replied. gaveUp is true if the harness hung
	// up on a later call, which was still running at the ending.
	answered time.Time
	gaveUp   bool
}

// failedCall is the request of a model call that failed.
type failedCall struct {
	end    *conversation.Step
	sender conversation.Sender
	// after is the turn that it went on from, or nil.
	after *conversation.Turn
	tools bool
	// helper is true if it may have been a helper's, which the task can do without.
	helper bool
}

// note takes in a finished call. orphaned says that nobody waits for its reply.
func (l *lastCall) note(placed *conversation.Placement, s sample, orphaned bool) {
	l.hasTools = l.hasTools || placed.Tools != nil
	l.cutNow = false
	if placed.Label.Declared == trace.Side {
		return
	}
	if s.err != nil && s.err.Kind == dialect.Ended {
		// A subagent may be left behind on purpose, and so may a call that another overtook.
		if orphaned && placed.Label.Branch() != trace.Subagent && !s.record.Started.Before(l.answered) {
			l.gaveUp = true
		}
		return
	}
	if l.failure != nil && !l.failure.passedBy(placed) {
		return
	}

	// A reply without tools or history, in a rollout that has tools, may be a title.
	bare := placed.Label.Branch() == "" && placed.Tools == nil && placed.GoesOnFrom() == nil
	maybeTitle := bare && l.hasTools
	switch {
	case s.err != nil && s.err.Kind == dialect.Overflow:
		l.endingIfStopped.Store(ending.LimitReached.Because("the context window is full: " + s.err.Message))
		l.failure = nil
	case s.record.Discarded && maybeTitle:
	case s.record.Discarded:
		l.endingIfStopped.Store(ending.Unparsable.Because("the server could parse no sample of the last turn: " + s.err.Message))
		l.failure = nil
	case s.err != nil:
		l.endingIfStopped.Store(ending.ModelFailed.Because(s.err.Message))
		l.failure = &failedCall{
			end: placed.End(), sender: placed.Sender(), after: placed.GoesOnFrom(), tools: placed.Tools != nil,
			helper: bare || isHelper(placed),
		}
	case maybeTitle && l.failure == nil:
	default:
		l.endingIfStopped.Store(nil)
		l.failure, l.answered = nil, s.record.Ended
		if s.cut() {
			l.endingIfStopped.Store(ending.LimitReached.Because("the last reply was cut at the token limit"))
			l.cutNow = true
		}
	}
}

// passedBy reports whether a later request shows that the task went on after the
// failure. A helper's request does not.
func (f *failedCall) passedBy(placed *conversation.Placement) bool {
	after := placed.GoesOnFrom()
	switch {
	case placed.EndsWith(f.end):
		return true
	case isHelper(placed):
		return f.helper && placed.SameAgent(f.sender)
	case placed.SameAgent(f.sender), f.helper && after != nil:
		return true
	}
	return after != nil && after == f.after && f.tools == (placed.Tools != nil)
}

func isHelper(placed *conversation.Placement) bool {
	return placed.Label.Branch() == trace.Subagent || placed.Label.Branch() == trace.Compaction
}

// replaced notes that the latest reply was replaced, so that it no longer matters if it was cut.
func (l *lastCall) replaced() {
	if l.cutNow {
		l.endingIfStopped.Store(nil)
	}
}

// abandoned returns the model's fault if the harness hung up on its last call, or nil.
func (l *lastCall) abandoned() *ending.Report {
	if !l.gaveUp {
		return nil
	}
	return ending.ModelStalled.Because("the harness gave up waiting for the model's reply")
}
