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
	for _, call := range calls {
		call.Hooked = hooksWork && sender.Hooked(call.Name)
	}
	for _, tc := range d.profile.Calls.Read(m.Text()) {
		tc.ID = placed.Dialect.NewCallID()
		calls = append(calls, d.conv.AddCallInText(tc))
	}
	d.judge.rollout.latest.Store(new(conversationOf(d.conv.Origin(), p.tip, m)))
	v, end := d.judge.reply(d.ctx, reply{message: m, calls: calls, label: placed.Label, record: s.record, continued: p.continued})
	if end == nil && v.replacement == nil && !blockedInText(calls) {
		end = d.checkChangesInText(m, calls)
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
	again := v.continued != nil
	if released && allWithheld {
		again = true
	}

	// The reply was sampled, whatever becomes of it.
	sampled := d.addSampled(placed, p, s, v, again || !released)
	if ended {
		return committed{}
	}
	turn := &conversation.Turn{Base: p.base, Node: sampled}
	turn.Calls, turn.InText = splitCalls(v.calls)
	reply := s.Reply
	if v.replacement != nil {
		record := trace.Node{Branch: placed.Label.Declared, Agent: placed.Label.Agent, Replaces: sampled.Ref(), Hidden: again}
		turn.Node = d.conv.Add(p.tip, conversation.Written(trace.Assistant, v.replacement.Text), record)
		turn.Calls, turn.InText = nil, nil
		reply = &dialect.Reply{FinishReason: "stop", Usage: reply.Usage}
		d.last.replaced()
	}
	if again {
		return committed{again: true, progress: d.hide(placed, p.progress, turn, v.continued)}
	}
	return committed{outcome: d.deliver(placed, turn, reply)}
}

// addSampled records the reply, its model call and its tool calls.
func (d *dialogue) addSampled(placed *conversation.Placement, p prompt, s sample, v replyVerdict, hidden bool) *conversation.Node {
	record := trace.Node{Sampled: true, Branch: placed.Label.Declared, Agent: placed.Label.Agent, Tokens: s.Tokens, Hidden: hidden}
	n := d.conv.Add(p.tip, conversation.NewEntry(v.message, trace.FromModel, nil), record)
	n.Prefix = s.Prefix
	d.judge.cite(onResponse, n)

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
func (d *dialogue) hide(placed *conversation.Placement, at progress, turn *conversation.Turn, continued *Continue) progress {
	next := progress{base: at.base, tip: turn.Node, hidden: at.hidden + 1}
	record := trace.Node{Branch: placed.Label.Branch()}
	for _, call := range turn.Calls {
		next.tip = d.conv.Add(next.tip, call.Answer, record)
	}
	if len(turn.InText) > 0 {
		next.tip = d.conv.Add(next.tip, answerInText(turn.InText), record)
	}
	if continued != nil {
		next.tip = d.conv.Add(next.tip, conversation.Written(trace.User, continued.Text), record)
		next.continued = at.continued + 1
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
		tc.Arguments = d.relocate(cmp.Or(call.Changed, tc.Arguments))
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
	return out
}
