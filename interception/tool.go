package interception

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/toolhook"
	"github.com/interpose/interpose/trace"
)

var allow = toolhook.Reply{Action: toolhook.Allow}

// tool answers one question of the /tool protocol, once the answer is committed.
// answer is run under the gate, on the call that the question is about.
func (s *Session) tool(req toolhook.Request, answer func(*dialogue, *conversation.Call) *ending.Report) (*trace.Ending, *dialect.Error) {
	found := false
	end := s.transact(func() {
		call := s.dialogue.toolCall(req)
		found = call != nil
		if found {
			s.endOn(answer(s.dialogue, call))
		}
	})
	if end != nil || found {
		return end, nil
	}
	return nil, &dialect.Error{Kind: dialect.NotFound, Param: "tool_call_id", Message: fmt.Sprintf(
		`tool_call_id %q is no call of this rollout; to have a call of your own judged, send phase "before" with its name and arguments`,
		req.ToolCallID)}
}

func terminate(end trace.Ending) toolhook.Reply {
	return toolhook.Reply{Action: toolhook.Terminate, Reason: cmp.Or(end.Reason, describe(end))}
}

// toolCall returns the call that req is about, or nil. A call that the model
// never proposed enters the ledger as a nested call, if req describes it.
func (d *dialogue) toolCall(req toolhook.Request) *conversation.Call {
	call := d.conv.Call(req.ToolCallID)
	if call.Known() {
		return call
	}
	if call != nil || req.Phase != toolhook.Before {
		return nil
	}
	parent := d.conv.Call(req.ParentID)
	if !parent.Known() {
		parent = nil
	}
	described := req.Name != "" && req.Arguments != nil
	if parent == nil && !described {
		return nil
	}
	call = d.conv.AddCall(trace.ToolCall{ID: req.ToolCallID, Name: req.Name, Arguments: string(req.Arguments)})
	call.Hooked, call.Parent = true, parent
	call.Release()
	d.files.released(call)
	return call
}

// before decides whether a call may run. Asking again gets the same answer.
func (d *dialogue) before(call *conversation.Call) (_ toolhook.Reply, end *ending.Report) {
	d.hookSeen = true
	if !call.Asked {
		if call.Parent != nil {
			end = d.inherit(call)
		} else {
			end = d.judge.call(d.ctx, call)
		}
		call.Asked = true
		if call.Outcome == trace.Pending {
			call.Started = time.Now()
		}
		d.conv.Record(call)
	}
	switch {
	case call.Answer != nil:
		return rewrite(call.Answer), end
	case call.Hooked && call.Changed != "":
		return toolhook.Reply{Action: toolhook.Allow, Arguments: json.RawMessage(d.relocate(call.Changed))}, end
	}
	return allow, end
}

// inherit gives a nested call the decision of the call that it came from.
func (d *dialogue) inherit(call *conversation.Call) *ending.Report {
	reply, end := d.before(call.Parent)
	call.Decided = true
	if end != nil {
		call.Outcome = trace.NotRun
	} else if reply.Action == toolhook.Rewrite {
		call.SetAnswer(reply.Content, reply.IsError)
	}
	return end
}

// after judges the result of a call. The text that it was told and the text that it
// returns both count as judged when a request brings them.
func (d *dialogue) after(call *conversation.Call, content trace.Content, isError bool) (toolhook.Reply, *ending.Report) {
	end := cmp.Or(d.report(call, false), d.files.atResult(call))
	if end != nil {
		return toolhook.Reply{}, end
	}
	if call.Answer != nil {
		return rewrite(call.Answer), nil
	}
	mp, isNew := call.Result(content, isError)
	if isNew {
		end = d.judgeResult(d.profile, call, mp)
		call.Tell(mp)
	}
	told := cmp.Or(mp.Told, mp.Entry)
	if told.Origin == trace.FromInterceptor {
		return rewrite(told), end
	}
	return allow, end
}

func rewrite(e *conversation.Entry) toolhook.Reply {
	m := e.Message()
	return toolhook.Reply{Action: toolhook.Rewrite, Content: m.Content, IsError: m.IsError}
}

// beforeByHook is before for an agent's own hook, and returns the answer to its event.
// If the hook cannot deliver changed arguments, the call must not run.
func (d *dialogue) beforeByHook(call *conversation.Call, hook *agent.Hook, event []byte) ([]byte, *ending.Report) {
	reply, end := d.before(call)
	if end != nil {
		return nil, end
	}
	answer, err := hook.Answer(event, d.relocate(call.Arguments), reply)
	if err != nil {
		call.Outcome, call.Changed = trace.NotRun, ""
		d.conv.Record(call)
		return nil, ending.InterceptorFailed.Because(fmt.Sprintf("call %s (%s): %v", call.ID, call.Name, err))
	}
	return answer, nil
}

// afterByHook takes the word of an agent's hook that a call has run. Such a hook cannot
// tell what the model will see, so the result is judged when a request brings it.
func (d *dialogue) afterByHook(call *conversation.Call) *ending.Report {
	if call.Answer != nil {
		call.Reported = true
		return d.breach(call, "the harness ran call %s (%s), which was blocked")
	}
	return d.report(call, false)
}

// report takes the harness's first word that a call is over. It returns an ending if
// the call may have run without being judged. refused says that the word is the
// harness's own refusal of an invalid call, for which it asks no hook.
func (d *dialogue) report(call *conversation.Call, refused bool) *ending.Report {
	if call.Reported {
		return nil
	}
	call.Reported = true
	if call.Answer == nil {
		call.Ended = time.Now()
	}
	if call.Outcome == trace.Pending {
		call.Outcome = trace.Executed
		if refused {
			call.Outcome = trace.NotRun
		}
	}
	d.conv.Record(call)

	guarded := call.Answer != nil || d.judge.chain.handles(onToolCall)
	if guarded && call.Hooked && !call.Asked && !refused {
		return d.breach(call, "the harness gave a result for call %s (%s) without having asked /tool, so its hook is missing, failed or was bypassed")
	}
	return nil
}

// breach returns the ending for a call that got past its hook. Whatever was
// decided about the call, nobody knows now whether it ran.
func (d *dialogue) breach(call *conversation.Call, format string) *ending.Report {
	call.Outcome = trace.Unknown
	d.conv.Record(call)
	return ending.Breach.Because(fmt.Sprintf(format, call.ID, call.Name))
}
