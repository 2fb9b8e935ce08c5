package interception

import (
	"slices"

	"github.com/interpose/interpose/internal/agent"
	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/trace"
)

// This file says which requests, calls and replies are the environment's business.

// meetsEnvironment reports whether a request is work on the task, and so gets the
// environment. One without tools, from an agent that has some, is for a title or the like.
func (d *dialogue) meetsEnvironment(placed *conversation.Placement, sender *agent.Profile) bool {
	switch label := placed.Label; {
	case !d.server.env.acts(), label.Declared == trace.Side, label.Declared == trace.Compaction:
		return false
	case placed.Tools != nil, label.Declared == trace.Main:
		return true
	}
	return !d.last.hasTools && !sender.OffersTools()
}

// offerEnvironment adds the environment's tools to a prompt, if it is to have them.
func (d *dialogue) offerEnvironment(placed *conversation.Placement, sender *agent.Profile, p *prompt) *ending.Report {
	if !d.meetsEnvironment(placed, sender) {
		return nil
	}
	if err := d.server.env.clash(placed.HasTool); err != nil {
		return ending.EnvironmentFailed.Because(err.Error())
	}
	d.metEnvironment, p.inEnvironment, p.served = true, true, d.server.env.offer
	return nil
}

// missedEnvironment returns the environment's fault if the model was asked, and never met it.
func (d *dialogue) missedEnvironment() *ending.Report {
	if !d.server.env.acts() || d.turns == 0 || d.metEnvironment || d.player != nil {
		return nil
	}
	return ending.EnvironmentFailed.Because("no request was given the environment, since each looked like a side call; " +
		"have the agent send the header x-interpose-branch: main")
}

// servedCalls returns the calls that the environment answers: those to its tools, and
// all if the agent has none of its own.
func (d *dialogue) servedCalls(placed *conversation.Placement, p prompt, calls []*conversation.Call) (served []*conversation.Call) {
	for _, call := range calls {
		if !p.inEnvironment {
			break
		}
		if _, ours := d.server.env.tools[call.Name]; ours || placed.Tools == nil {
			served = append(served, call)
		}
	}
	return served
}

// isForUser reports whether a judged reply ends a turn of the agent's conversation with the user.
func (d *dialogue) isForUser(p prompt, v replyVerdict) bool {
	if !p.inEnvironment || d.server.env.User == nil || v.continued != nil {
		return false
	}
	stops := len(v.calls) == 0 && v.record.FinishReason != "length"
	if !stops && v.replacement == nil {
		return false
	}
	if v.label.Declared == trace.Main {
		return true
	}
	return v.label.Agent == "" && v.label.Declared == "" && !d.conv.WithinCall(p.tip)
}

// isServed reports whether the environment has answered the reply, or any of its calls.
func (v replyVerdict) isServed() bool {
	return v.said != nil || slices.ContainsFunc(v.calls, func(call *conversation.Call) bool { return call.Served })
}

// beyondCompaction returns an ending if the context filled up below served turns that the
// agent has no trace of. Its summary would leave them out, though they have had their effects.
func beyondCompaction(p prompt, s sample) *ending.Report {
	if !p.servedTurns || s.err.Kind != dialect.Overflow {
		return nil
	}
	return ending.LimitReached.Because("the context window filled up in the environment's turns: " + s.err.Message)
}

// unseenServed returns the environment's messages that a prompt is the first to show the model.
func unseenServed(placed *conversation.Placement, at progress) []*conversation.Mapping {
	all := slices.Clone(at.due)
	if turn := placed.GoesOnFrom(); turn != nil {
		for _, call := range turn.Calls {
			if call.ServedResult != nil {
				all = append(all, call.ServedResult)
			}
		}
	}
	return slices.DeleteFunc(all, func(mp *conversation.Mapping) bool { return mp.Seen })
}
