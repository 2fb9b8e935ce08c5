package interception

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/storage"
	"github.com/interpose/interpose/trace"
)

// tracking is the part of a dialogue that follows the rollout's files. It looks at them whenever
// the agent waits for an answer after a call: at each result on /tool, and at each model request.
// Its methods do nothing on nil, which is that of an untracked rollout.
type tracking struct {
	*dialogue
	*files.Journal
	// begun says that the agent has made a request.
	begun bool
	// underWay holds the calls that may be running, and latest is the last that was released.
	underWay []*conversation.Call
	latest   *conversation.Call
	// began is when the rollout's time began to run, on its clock.
	began time.Duration
	// dir is the agent's working folder, and loggedDir what the steps say of that.
	dir, loggedDir string
	// plan is set while a fork follows its parent, of whose steps it has taken the first followed.
	plan     *files.Plan
	followed int
}

func newTracking(d *dialogue, tracker files.Tracker, rec *storage.Recorder) *tracking {
	if tracker == nil {
		return nil
	}
	keep := func(contents [][]byte, more bool) error {
		rec.Write(storage.Change{Contents: contents})
		if more { // so that they do not pile up in memory
			return rec.Flush()
		}
		return nil
	}
	t := &tracking{dialogue: d, Journal: files.NewJournal(tracker, keep, d.server.cfg.Store.Contents)}
	t.dir, t.loggedDir, t.began = d.opts.Workdir, d.opts.Workdir, d.judge.time.began
	d.judge.files, d.judge.undo = &t.Log, t.undo
	return t
}

// fault returns the ending for an error of the journal, or nil.
func fault(err error) *ending.Report {
	switch {
	case err == nil:
		return nil
	case files.IsBlind(err):
		return ending.Breach.Because("the files can no longer be tracked: " + err.Error())
	}
	return ending.SandboxFailed.For(err, "track files: "+err.Error())
}

// record looks at the files, and adds what it finds as a step of this kind.
func (t *tracking) record(kind string, look files.Look, calls []*conversation.Call) *ending.Report {
	step, err := t.Look(look)
	if err != nil {
		return fault(err)
	}
	step.Kind, step.Turn = kind, t.conv.Replies()
	for _, call := range calls {
		step.Calls = append(step.Calls, call.ID)
	}
	if t.dir != t.loggedDir && len(calls) > 0 {
		step.Dir, t.loggedDir = t.dir, t.dir
	}
	return fault(t.Record(step))
}

// afterSetup records what the task's setup did.
func (t *tracking) afterSetup() *ending.Report {
	if t == nil {
		return nil
	}
	look := files.Look{Setup: true, Own: t.profile.OwnFiles}
	if t.following() {
		return t.followSetup(look)
	}
	step, err := t.Look(look)
	if err != nil {
		return ending.SandboxFailed.For(err, "track files: "+err.Error())
	}
	step.Kind, step.Watch = files.Setup, t.server.watch
	return fault(t.Record(step))
}

// afterStart records what OnStart did, and starts the watch.
func (t *tracking) afterStart() *ending.Report {
	if t == nil {
		return nil
	}
	end := t.record(files.Setup, files.Look{Setup: true, Watch: t.server.watch}, nil)
	for _, glob := range t.Unmatched {
		t.server.warnOnce(fmt.Sprintf("the watched glob %q matches no file at the start of a rollout; it is taken from the workspace, as in 'grading/*'", glob))
	}
	return end
}

// released notes calls that the harness has been given.
func (t *tracking) released(calls ...*conversation.Call) {
	if t == nil {
		return
	}
	for _, call := range calls {
		if call.Released && call.Answer == nil && !slices.Contains(t.underWay, call) {
			t.underWay, t.latest = append(t.underWay, call), call
		}
	}
}

// running returns the calls under way that no interceptor has answered since.
func (t *tracking) running() []*conversation.Call {
	t.underWay = slices.DeleteFunc(t.underWay, func(call *conversation.Call) bool { return call.Answer != nil })
	return slices.Clone(t.underWay)
}

// atResult looks at the files when the harness reports a call on /tool. Those that it has yet to ask about have not begun.
func (t *tracking) atResult(call *conversation.Call) *ending.Report {
	if t == nil || t.following() || !slices.Contains(t.running(), call) {
		return nil
	}
	begun := slices.DeleteFunc(t.running(), func(other *conversation.Call) bool { return other != call && !other.Asked })
	t.underWay = slices.DeleteFunc(t.underWay, func(other *conversation.Call) bool { return other == call })
	return t.record(files.Work, files.Look{}, begun)
}

// atRequest looks at the files before the results of a request are judged.
func (t *tracking) atRequest(placed *conversation.Placement) *ending.Report {
	switch {
	case t == nil:
		return nil
	case t.following():
		_, err := t.Stray(files.Look{First: !t.begun})
		t.begun = true
		return fault(err)
	case !t.begun:
		t.begun = true
		return t.record(files.Setup, files.Look{First: true}, nil)
	}
	end := t.record(files.Work, files.Look{}, t.running())
	t.closeCalls(placed)
	return end
}

// closeCalls forgets the calls that a request shows to be over.
func (t *tracking) closeCalls(placed *conversation.Placement) {
	from := placed.GoesOnFrom()
	if from != nil && (from.Agent() != placed.Label.Agent || placed.Label.Declared == trace.Side) {
		from = nil // it has only borrowed that history
	}
	t.underWay = slices.DeleteFunc(t.underWay, func(call *conversation.Call) bool {
		return call.Reported || from != nil && call.Node == from.Node
	})
}

// judged marks the point that a successor can go on from: a prompt for the model, with all before it judged.
func (t *tracking) judged(placed *conversation.Placement, prompt *conversation.Node) {
	if t == nil || t.following() || prompt.Ref() == nil || placed.Label.Declared == trace.Side {
		return
	}
	step := trace.FileStep{Kind: files.Judged, Turn: t.conv.Replies(), Prompt: prompt.Ref(), Elapsed: t.judge.time.now() - t.began}
	_ = t.Record(step) // it has no contents to fetch
}

// undo puts back what a call did.
func (t *tracking) undo(call string, e files.Effects) *ending.Report {
	lacking, err := t.Undo(call, e, t.conv.Replies())
	if len(lacking) > 0 {
		return ending.InterceptorFailed.Because(fmt.Sprintf(
			"call %s cannot be undone: the earlier contents of %.200q were too large to keep", call, lacking[0]))
	}
	return fault(err)
}

// finish takes the last look, once the agent has gone, and puts to the interceptors all that they
// have not been shown. It returns an ending only if that is to take the place of end.
func (t *tracking) finish(ctx context.Context, end trace.Ending) *ending.Report {
	if t == nil || end.Status == trace.Interrupted {
		return nil
	}
	parting := t.partAtEnd(end)
	if parting != nil && t.succession != nil {
		return parting
	}
	calls := t.running()
	if len(calls) == 0 && t.latest != nil {
		calls = append(calls, t.latest)
	}
	found := cmp.Or(parting, t.record(files.End, files.Look{First: !t.begun, Last: true}, calls))
	switch {
	case !lateEffectsCount(end):
		return nil
	case found != nil:
		return found
	}
	return t.judge.late(ctx)
}

// lateEffectsCount reports whether a rollout with this ending is scored on its files.
func lateEffectsCount(end trace.Ending) bool {
	return ending.Scorable(end) && end.Status != trace.Terminated
}

// late gives OnToolResult the effects that no result has had, if there are any.
func (j *judge) late(ctx context.Context) *ending.Report {
	e := effects{Effects: j.files.Unshown(), tracked: true, watched: files.Watched(j.files.Steps)}
	if e.Empty() {
		return nil
	}
	var call trace.ToolCall
	for _, step := range j.files.Steps {
		if step.Kind == files.End && len(step.Calls) > 0 && j.conv.Call(step.Calls[0]) != nil {
			call = j.conv.Call(step.Calls[0]).ToolCall
		}
	}
	_, end := j.resultEvent(ctx, call, Result{Late: true, effects: e})
	return end
}

// take returns the steps that have to be written.
func (t *tracking) take() []trace.FileStep {
	if t == nil {
		return nil
	}
	return t.Take()
}
