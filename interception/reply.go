package interception

import (
	"cmp"
	"slices"
	"time"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// judgeReply records a model call and runs OnResponse on its reply. It reports
// whether the exchange is over. If it is not, the reply stays hidden from the
// harness, and the model is to be sampled again.
func (s *Session) judgeReply(x *exchange, mc modelCall) (over bool) {
	forTask := s.account(x, mc)
	if mc.err != nil {
		x.outcome.err = mc.err
		return true
	}
	reply := mc.result.Reply
	m := new(reply.Message)
	reply.Message = trace.Message{}
	calls := s.ledger.identify(m.ToolCalls)

	receipts := len(s.judge.receipts)
	v, end := s.judge.response(s.ctx, Response{
		Branch: cmp.Or(x.req.Branch, trace.Main), Agent: x.req.Agent, Text: m.Text(), Reasoning: m.Reasoning,
		Continued: x.continued, FinishReason: reply.FinishReason, Usage: reply.Usage,
	}, m.ToolCalls)
	if end == nil && reply.FinishReason == "length" && len(calls) > 0 && v.replacement == nil {
		end = &trace.Ending{Status: trace.Truncated, Reason: "the reply was cut at the token limit, in a tool call"}
	}
	var kept []int
	if !s.endOn(end) && v.replacement == nil {
		kept = s.release(x, calls, v.answers)
	}
	ended := s.ctx.Err() != nil
	hidden := v.continued != nil || v.replacement == nil && len(calls) > 0 && len(kept) == 0

	// The reply was sampled, whatever became of it.
	n := s.addNode(x.tip, newEntry(m, trace.FromModel, nil), trace.Node{
		Sampled: true, Branch: x.req.Branch, Agent: x.req.Agent, Tokens: mc.result.Tokens, Hidden: ended || hidden || v.replacement != nil,
	})
	n.prefix = mc.result.Prefix
	mc.record.Node, mc.record.Usage = n.ref(), reply.Usage
	mc.record.FinishReason, mc.record.Untrainable = reply.FinishReason, mc.result.Untrainable
	s.change.ModelCalls = append(s.change.ModelCalls, mc.record)
	s.cite(receipts, n)
	for _, c := range calls {
		if c.node = n; ended {
			*c = call{ToolCall: c.ToolCall, recorded: true, node: n, outcome: trace.NotRun}
		}
		s.enter(c)
	}
	if ended {
		return true
	}
	if v.replacement != nil {
		m, calls = &trace.Message{Role: trace.Assistant, Content: trace.Text(v.replacement.Text)}, nil
		n = s.addNode(x.tip, newEntry(m, trace.FromInterceptor, nil), trace.Node{
			Branch: x.req.Branch, Agent: x.req.Agent, Replaces: n.ref(), Hidden: hidden,
		})
		reply = &dialect.Reply{FinishReason: "stop", Usage: reply.Usage}
		if forTask {
			s.last = nil
		}
	}
	if !hidden {
		s.deliver(x, &turn{node: n, calls: calls}, reply, s.delivered(m, calls, kept), kept)
		return true
	}

	x.view.extend(n)
	for _, c := range calls {
		x.view.add(placed{entry: c.answer, item: -1})
	}
	if x.continued++; v.continued != nil {
		x.view.add(placed{entry: noteEntry(v.continued.Text), item: -1})
	} else {
		x.continued = 0
	}
	x.hidden++
	x.ready = false
	return false
}

// account counts a model call toward the limits, and notes what it would mean if
// the harness stopped now. A failed call is recorded here, since it has no node.
// It reports whether the call was for the task, and not one on the side.
func (s *Session) account(x *exchange, mc modelCall) (forTask bool) {
	var last *trace.Ending
	switch {
	case mc.err == nil:
		usage := mc.result.Reply.Usage
		s.tokens += usage.PromptTokens + usage.CompletionTokens
		s.server.metrics.sampled(mc.record, usage)
		if mc.result.Reply.FinishReason == "length" {
			last = &trace.Ending{Status: trace.Truncated, Reason: "the last reply was cut at the token limit"}
		}
	case mc.err.Kind == dialect.Ended:
		last = s.last
	case mc.err.Kind == dialect.Overflow:
		last = &trace.Ending{Status: trace.Truncated, Reason: "the context window is full: " + mc.err.Message}
	default:
		last = &trace.Ending{Status: trace.Failed, Cause: trace.CauseModel, Reason: mc.err.Message}
	}
	// A side call says nothing about the task. One that is not declared shows by
	// having no tools in a rollout that has them.
	s.hasTools = s.hasTools || x.req.Tools != nil
	undeclaredSide := x.req.Branch == "" && x.req.Tools == nil && s.hasTools &&
		!slices.ContainsFunc(x.steps, func(st *step) bool { return st.turn != nil })
	if forTask = x.req.Branch != trace.Side && !undeclaredSide; forTask {
		s.last = last
		// A subagent may be left behind on purpose, and so may a call that another overtook.
		if mc.err == nil {
			s.answered = mc.record.Ended
		} else if mc.err.Kind == dialect.Ended && x.req.Branch != trace.Subagent && x.orphaned() {
			s.gaveUp = s.gaveUp || mc.record.Started.After(s.answered)
		}
	}
	if mc.err == nil {
		return forTask
	}
	s.turns--
	s.change.ModelCalls = append(s.change.ModelCalls, mc.record)
	if mc.err.Kind != dialect.Ended {
		s.server.metrics.modelFailures.Inc()
		s.judge.log.Warn().Msg("model call: " + mc.err.Message)
		s.judge.failure(s.ctx, Failure{Cause: trace.CauseModel, Message: mc.err.Message})
	}
	return forTask
}

// release decides which calls of a reply the harness gets, and returns their
// indexes. A call that no hook would stop is judged now, and left out if it is answered.
func (s *Session) release(x *exchange, calls []*call, answers map[string]*ToolMessage) (kept []int) {
	for i, c := range calls {
		if answer := answers[c.ID]; answer != nil {
			c.setAnswer(answer)
		}
		c.hooked = s.reliesOnHook(x.req.Dialect, c.Name)
		if !c.hooked && s.decide(c) {
			return nil
		}
		if c.released = c.hooked || c.answer == nil; c.released {
			kept = append(kept, i)
		}
	}
	for _, c := range calls {
		if c.answer == nil {
			c.outcome, c.started = trace.Pending, time.Now()
		}
	}
	return kept
}

// decide runs OnToolCall on c, once, and reports whether the rollout has ended.
func (s *Session) decide(c *call) (ended bool) {
	if c.decided {
		return s.ctx.Err() != nil
	}
	answer, changed, end := s.judge.call(s.ctx, c.ToolCall)
	c.decided = true
	switch {
	case s.endOn(end):
		c.outcome = trace.NotRun
		return true
	case answer != nil:
		c.setAnswer(answer)
	default:
		c.changed = changed
	}
	return false
}

// delivered returns m as the harness gets it: with the kept calls only, and
// with the arguments that are to run where no hook will bring them.
func (s *Session) delivered(m *trace.Message, calls []*call, kept []int) *trace.Message {
	out := *m
	out.ToolCalls = nil
	for _, i := range kept {
		tc := m.ToolCalls[i]
		tc.Arguments = s.replay.relocate(cmp.Or(calls[i].changed, tc.Arguments))
		if s.server.Intercepts() {
			tc.Arguments = dialect.Unambiguous(tc.Arguments)
		}
		out.ToolCalls = append(out.ToolCalls, tc)
	}
	return &out
}

// deliver makes m the outcome of x, and t what the harness's replay of m will mean.
func (s *Session) deliver(x *exchange, t *turn, reply *dialect.Reply, m *trace.Message, kept []int) {
	t.asked, t.base, t.agent = x.asked(), x.base, x.req.Agent
	s.history.deliver(t, m)
	x.outcome.reply, x.outcome.message, x.outcome.kept = reply, m, kept
}
