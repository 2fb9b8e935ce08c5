package interception

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/replay"
	"github.com/interpose/interpose/trace"
)

// While a fork of a tracked rollout replays, its files follow the record, and what its calls do is
// neither kept nor judged. From its first live request on, it is tracked like any other.

// planFiles returns the plan for the files of a fork, or nil if it cannot have the recorded ones.
func (s *Server) planFiles(r *Replay, tracked bool) *files.Plan {
	switch {
	case !r.Live:
	case tracked && len(r.Trace.Files) > 0:
		return files.NewPlan(r.Trace.Files, r.Turns)
	case r.Turns > 0 && len(r.Trace.ToolCalls) > 0:
		s.warnOnce("a fork runs the recorded commands again, and its files were not compared with its parent's; " +
			"for an exact one, run both in a sandbox with --track-files")
	}
	return nil
}

// following reports whether the files are still the record's.
func (t *tracking) following() bool { return t != nil && t.plan != nil }

// followSetup puts the outcome of the parent's setup in place of the fork's own, before OnStart can see that.
func (t *tracking) followSetup(look files.Look) *ending.Report {
	own, err := t.Stray(look)
	if err != nil {
		return fault(err)
	}
	first := t.plan.Steps[0]
	if first.Base != own.Base && t.succession != nil {
		return t.restart(errors.New("its workspace or its image has changed"))
	}
	if first.Base != own.Base {
		t.server.warnOnce("a fork starts from other files than its parent did, so only those that the parent changed are the same; " +
			"has the workspace or the image changed?")
	}
	first.Watch, first.Base, t.followed = t.server.watch, own.Base, 1
	return fault(t.Follow([]trace.FileStep{first}))
}

// follow makes the files what they were after this turn of the record.
func (t *tracking) follow(turn int) *ending.Report {
	var steps []trace.FileStep
	for ; t.followed < len(t.plan.Steps) && t.plan.Steps[t.followed].Turn <= turn; t.followed++ {
		step := t.plan.Steps[t.followed]
		if step.Kind != files.Judged || t.succession != nil { // a fork numbers its nodes anew
			steps, t.dir = append(steps, step), cmp.Or(step.Dir, t.dir)
		}
	}
	t.loggedDir = t.dir
	return fault(t.Follow(steps))
}

// part follows the record up to this turn, and then no more.
func (t *tracking) part(turn int) *ending.Report {
	if end := t.follow(turn); end != nil {
		return end
	}
	t.plan, t.underWay = nil, nil
	lacking, err := t.Part(turn)
	if err == nil && t.succession != nil {
		return t.inherited(lacking)
	}
	if len(lacking) > 0 {
		t.judge.rollout.Metric("files_not_restored", float64(len(lacking)))
		t.server.warnOnce(fmt.Sprintf("a fork needs contents that were too large to keep, and running the commands again gave others: "+
			"%.200q is not as its parent had it; see the metric files_not_restored", lacking[0]))
	}
	return fault(err)
}

// replayed gets the files ready for what the record has made of a request.
func (t *tracking) replayed(answer replay.Answer) *ending.Report {
	switch {
	case !t.following():
		return nil
	case answer.Turn != nil && answer.Files.Last:
		return t.part(answer.Files.Turn)
	case answer.Turn != nil:
		return t.follow(answer.Files.Turn)
	case t.player.Parted() && t.succession != nil && t.player.Strayed() != nil:
		return t.restart(errors.New(t.player.Strayed().Reason))
	case t.player.Parted():
		return t.part(t.opts.Replay.Turns)
	}
	return nil
}

// partAtEnd is for a fork that never made a live request.
func (t *tracking) partAtEnd(end trace.Ending) *ending.Report {
	if !t.following() {
		return nil
	}
	switch {
	case end.Status == trace.Completed:
		return t.part(t.opts.Replay.Turns)
	case t.succession != nil && end.Cause != trace.CauseSandbox:
		return t.restart(fmt.Errorf("its agent did not get to the end of the record (%s)", describe(end)))
	}
	return t.part(0)
}

// adopted takes note of a call whose recorded result stands. It was judged then, and is undone if it was then.
func (t *tracking) adopted(call *conversation.Call) *ending.Report {
	if t == nil || t.following() {
		return nil
	}
	shown := t.Show(call.ID)
	undid := func(step trace.FileStep) bool { return step.Kind == files.Undo && slices.Contains(step.Calls, call.ID) }
	if !slices.ContainsFunc(t.opts.Replay.Trace.Files, undid) {
		return nil
	}
	return t.undo(call.ID, shown)
}
