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
	// failedAt is where the request ended whose call failed, and failedAside says
	// that it had no tools and no history.
	failedAt    *conversation.Step
	failedAside bool
	// cutNow is true if the latest call is the one whose cut reply set endingIfStopped.
	cutNow bool

	hasTools bool
	// answered is when the model last replied. gaveUp is true if the harness hung
	// up on a later call, which was still running at the ending.
	answered time.Time
	gaveUp   bool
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
		if orphaned && placed.Label.Branch() != trace.Subagent && s.record.Started.After(l.answered) {
			l.gaveUp = true
		}
		return
	}
	if l.failedAt != nil && !l.goesPastFailure(placed) {
		return
	}

	// A reply without tools or history, in a rollout that has tools, may be a title.
	bare := placed.Label.Branch() == "" && placed.Tools == nil && placed.GoesOnFrom() == nil
	maybeTitle := bare && l.hasTools
	switch {
	case s.err != nil && s.err.Kind == dialect.Overflow:
		l.endingIfStopped.Store(ending.LimitReached.Because("the context window is full: " + s.err.Message))
		l.failedAt = nil
	case s.err != nil:
		l.endingIfStopped.Store(ending.ModelFailed.Because(s.err.Message))
		l.failedAt, l.failedAside = placed.End(), bare
	case maybeTitle && l.failedAt == nil:
	default:
		l.endingIfStopped.Store(nil)
		l.failedAt, l.answered = nil, s.record.Ended
		if s.cut() {
			l.endingIfStopped.Store(ending.LimitReached.Because("the last reply was cut at the token limit"))
			l.cutNow = true
		}
	}
}

// goesPastFailure reports whether a request shows that the task went on after the
// failed call. A helper's new conversation does not.
func (l *lastCall) goesPastFailure(placed *conversation.Placement) bool {
	if placed.EndsWith(l.failedAt) || placed.GoesOnFrom() != nil || placed.Label.Branch() != "" {
		return true
	}
	return l.failedAside && placed.Tools != nil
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
