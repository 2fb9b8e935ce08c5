package interception

import (
	"cmp"
	"slices"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// judgeReply gives the reply's calls their IDs, and puts it to the interceptors. A
// call that no hook would stop is judged now.
func (d *dialogue) judgeReply(placed *conversation.Placement, sender *agent.Profile, p prompt, s sample) (replyVerdict, *ending.Report) {
	m := new(s.Reply.Message)
	s.Reply.Message = trace.Message{} // the reply outlives the turn, for a retry
	calls := d.conv.AddCallsOf(m, placed.Dialect.NewCallID)
	hooksWork := d.opts.Enforce == Hook
	if d.opts.Enforce == HookOnceSeen {
		hooksWork = d.hookSeen
	}
	served := d.servedCalls(placed, p, calls)
	for _, call := range calls {
		call.Hooked = hooksWork && sender.Hooked(call.Name) && !slices.Contains(served, call)
	}
	for _, tc := range d.profile.Calls.Read(m.Text()) {
		tc.ID = placed.Dialect.NewCallID()
		calls = append(calls, d.conv.AddCallInText(tc))
	}
	d.judge.rollout.latest.Store(new(conversationOf(d.conv.Origin(), p.tip, m)))
	v, end := d.judge.reply(d.ctx, reply{message: m, calls: calls, served: served, label: placed.Label, record: s.record, continued: p.continued})
	if end == nil && v.replacement == nil && !blockedInText(calls) {
		end = d.checkChangesInText(m, calls)
	}
	if end == nil && d.isForUser(p, v) {
		v.said, end = d.judge.user(d.ctx, v)
	}
	return v, end
}

// conversationOf returns a function that lists the messages from origin down to tip, and then reply.
func conversationOf(origin, tip *conversation.Node, reply *trace.Message) func() []*trace.Message {
	return func() (all []*trace.Message) {
		for _, n := range tip.Since(origin) {
			all = append(all, n.Entry.Message())
		}
		return append(all, reply)
	}
}

// committed is what a turn does after a commit: it gives the harness the outcome,
// or samples again from this progress.
type committed struct {
	again    bool
	progress progress
	outcome  outcome
}

// commit puts a reply in the graph, with all that was decided about it.
func (d *dialogue) commit(placed *conversation.Placement, p prompt, s sample, v replyVerdict) committed {
	ended := d.ctx.Err() != nil
	released := !ended && v.replacement == nil
	whole := blockedInText(v.calls)
	for _, call := range v.calls {
		switch {
		case !released:
			call.Withdraw()
		case whole:
			withholdBeside(call)
		case call.Hooked || call.Answer == nil:
			call.Release()
		}
	}
	allWithheld := len(v.calls) > 0 && !slices.ContainsFunc(v.calls, func(c *conversation.Call) bool { return c.Released })
	again := v.continued != nil || v.said != nil
	if released && allWithheld {
		again = true
	}

	served := v.isServed()

	// The reply was sampled, whatever becomes of it.
	sampled := d.addSampled(placed, p, s, v, trace.Node{Hidden: again || !released, Served: served && again && released})
	if ended {
		return committed{}
	}
	turn := &conversation.Turn{Base: p.base, Node: sampled}
	turn.Calls, turn.InText = splitCalls(v.calls)
	reply := s.Reply
	if v.replacement != nil {
		record := trace.Node{Branch: placed.Label.Declared, Agent: placed.Label.Agent, Replaces: sampled.Ref(), Hidden: again, Served: served}
		turn.Node = d.conv.Add(p.tip, conversation.Written(trace.Assistant, v.replacement.Text), record)
		turn.Calls, turn.InText = nil, nil
		reply = &dialect.Reply{FinishReason: "stop", Usage: reply.Usage}
		d.last.replaced()
	}
	if again {
		return committed{again: true, progress: hide(p.progress, turn, v)}
	}
	return committed{outcome: d.deliver(placed, turn, reply)}
}

// addSampled records the reply, its model call and its tool calls. record says who gets it.
func (d *dialogue) addSampled(placed *conversation.Placement, p prompt, s sample, v replyVerdict, record trace.Node) *conversation.Node {
	record.Sampled, record.Branch, record.Agent, record.Tokens = true, placed.Label.Declared, placed.Label.Agent, s.Tokens
	n := d.conv.Add(p.tip, conversation.NewEntry(v.message, trace.FromModel, nil), record)
	n.Prefix = s.Prefix
	d.judge.cite(onResponse, n)
	d.judge.cite(userEvent, n)

	s.record.Node = n.Ref()
	d.modelCalls.add(s.record)
	d.tokens += s.record.Usage.PromptTokens + s.record.Usage.CompletionTokens
	d.server.metrics.sampled(s.record, s.record.Usage)

	for _, call := range v.calls {
		call.Node = n
		d.conv.Record(call)
	}
	return n
}

// hide answers a turn for the harness, which never hears of it.
func hide(at progress, turn *conversation.Turn, v replyVerdict) progress {
	next := progress{base: at.base, tip: turn.Node, hidden: at.hidden + 1, servedTurns: at.servedTurns || v.isServed()}
	for _, call := range turn.Calls {
		next.due = append(next.due, cmp.Or(call.ServedResult, conversation.Settled(call.Answer)))
	}
	if len(turn.InText) > 0 {
		next.due = append(next.due, conversation.Settled(answerInText(turn.InText)))
	}
	if v.continued != nil {
		next.due = append(next.due, conversation.Settled(conversation.Written(trace.User, v.continued.Text)))
		next.continued = at.continued + 1
	}
	if v.said != nil {
		next.due = append(next.due, conversation.Spoken(v.said.Text))
		next.hidden = 0 // only the rollout's own limits cap the user
	}
	return next
}

// deliver returns a turn as the harness gets it: with the released calls only, and
// with the arguments that are to run where no hook will bring them.
func (d *dialogue) deliver(placed *conversation.Placement, turn *conversation.Turn, reply *dialect.Reply) outcome {
	out := outcome{reply: reply, message: turn.Node.Entry.Message()}
	var calls []trace.ToolCall
	for i, call := range turn.Calls {
		if !call.Released {
			continue
		}
		tc := call.ToolCall
		tc.Arguments = d.relocate(cmp.Or(call.StandIn, call.Changed, tc.Arguments))
		if d.server.Intercepts() {
			tc.Arguments = dialect.Unambiguous(tc.Arguments)
		}
		calls = append(calls, tc)
		out.kept = append(out.kept, i)
	}
	if !slices.Equal(calls, out.message.ToolCalls) {
		out.message = new(*out.message)
		out.message.ToolCalls = calls
	}
	out.message = d.withChangesInText(out.message, turn.InText)
	placed.Deliver(turn, out.message)
	d.files.released(slices.Concat(turn.Calls, turn.InText)...)
	return out
}
