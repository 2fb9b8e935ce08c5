package replay

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/trace"
)

// A successor is a fork at the last committed turn of a rollout that was cut short. It has that
// rollout's nodes under the same IDs and as sampled, with their model calls and receipts.

const restartPrefix = "starting again, since "

// Restart returns the ending of a successor that cannot go on from the record.
func Restart(why string) *ending.Report { return ending.Stopped.Because(restartPrefix + why) }

// Restarts reports whether an ending is that of [Restart].
func Restarts(end trace.Ending) bool {
	return end.Status == trace.Interrupted && strings.HasPrefix(end.Reason, restartPrefix)
}

// Committed is the part of a record that a successor takes over.
type Committed struct {
	*trace.Trace
	// Prompt is the node at which the model was being asked, with everything before it judged. If it
	// is nil, the trace ends at a reply, whose calls are run again from the files as they were before.
	Prompt *int
	// Over says that the rollout had ended and lacks only its scores, for which the files are enough.
	Over bool
	// Elapsed is how much of its time the rollout had used.
	Elapsed time.Duration
	// Decided holds the calls that OnToolCall has seen.
	Decided map[string]bool
}

// Cut returns what is committed of a sealed rollout, or says why that is not enough to go on from.
func Cut(t *trace.Trace) (*Committed, error) {
	switch {
	case len(t.Files) == 0:
		return nil, errors.New("its files were not tracked")
	case HadEnvironment(t):
		return nil, errors.New("what its environment's tools did cannot be rebuilt")
	}
	c := &Committed{Trace: new(*t), Decided: map[string]bool{}}
	replies := t.Replies()
	c.Over = t.Status != trace.Interrupted && len(files.NewPlan(t.Files, len(replies)).Again) == 0
	last, until := len(t.Nodes)-1, t.Ended
	if !c.Over {
		last, until = c.cutSteps(replies)
	}
	c.Nodes = slices.Clip(t.Nodes[:last+1])
	c.ModelCalls = slices.DeleteFunc(slices.Clone(t.ModelCalls), func(call trace.ModelCall) bool {
		if call.Node == nil {
			return call.Ended.After(until) && !call.Discarded
		}
		return *call.Node > last
	})
	c.cutLedger(t, until)
	c.cutReceipts(until)
	return c, c.refuseHalfDone()
}

// cutSteps returns the last node to keep, and the time until which all was judged.
func (c *Committed) cutSteps(replies []int) (last int, until time.Time) {
	last = none
	if len(replies) > 0 {
		last = replies[len(replies)-1]
	}
	kept := 0
	for i, step := range c.Files {
		if step.Turn < len(replies) || step.Kind == files.Setup && step.Turn == 0 {
			kept = i + 1
		}
		if step.Kind != files.Judged {
			continue
		}
		until, c.Elapsed = step.Time, step.Elapsed
		if step.Turn == len(replies) && *step.Prompt > last {
			kept, last, c.Prompt = i+1, *step.Prompt, step.Prompt
		}
	}
	c.Files = c.Files[:kept]
	return last, until
}

// cutLedger keeps the calls of the kept turns. Those whose results are cut off are open again, but for the answered ones.
func (c *Committed) cutLedger(whole *trace.Trace, until time.Time) {
	cutOff := map[string]trace.Node{}
	for _, n := range slices.Backward(whole.Nodes[len(c.Nodes):]) {
		if n.Message.Role == trace.Tool && n.CopyOf == nil {
			cutOff[n.Message.ToolCallID] = n
		}
	}
	c.ToolCalls = nil
	for _, call := range whole.ToolCalls {
		if call.Node == nil && call.Started.After(until) || call.Node != nil && *call.Node >= len(c.Nodes) {
			continue
		}
		result, isCutOff := cutOff[call.ID]
		switch {
		case isCutOff && call.Outcome == trace.Answered:
			call.Result = &trace.Result{Origin: result.Origin, Message: result.Message}
		case isCutOff && call.Outcome == trace.Executed:
			call.Outcome = trace.Unknown
		}
		call.Changes, call.Touched = nil, nil
		c.ToolCalls = append(c.ToolCalls, call)
	}
}

// cutReceipts keeps those of the events that the successor does not have again.
func (c *Committed) cutReceipts(until time.Time) {
	released := map[string]bool{} // a call that was not may have been through only a part of the chain
	for _, call := range c.ToolCalls {
		released[call.ID] = call.Outcome != trace.NotRun
	}
	c.Receipts = slices.DeleteFunc(slices.Clone(c.Receipts), func(r trace.Receipt) bool {
		switch {
		case r.Event == "on_start", r.Event == "on_end", r.Node != nil && *r.Node >= len(c.Nodes):
			return true
		case r.Event == "on_response":
			return r.Node == nil
		case r.Event == "on_tool_call" && released[r.ToolCallID]:
			return false
		}
		return r.Started.After(until)
	})
	for _, r := range c.Receipts {
		if r.Event == "on_tool_call" {
			c.Decided[r.ToolCallID] = true
		}
	}
}

// refuseHalfDone looks for a call that has changed files and has no result, such as one of several subagents'.
// A call that only waits for a subagent has the same changes as the subagent's calls, and none of its own.
func (c *Committed) refuseHalfDone() error {
	open := map[string]bool{}
	for _, call := range c.ToolCalls {
		open[call.ID] = !c.Over && call.Outcome == trace.Unknown && call.Arguments == "" && !c.startsAgent(call)
	}
	for _, step := range c.Files {
		if i := slices.IndexFunc(step.Calls, func(id string) bool { return open[id] }); i >= 0 && len(step.Edits) > 0 {
			return fmt.Errorf("call %s was under way beside others, and may have done half of its work", step.Calls[i])
		}
	}
	return nil
}

func (*Committed) startsAgent(call trace.LedgerEntry) bool {
	return slices.Contains([]string{"Agent", "Task"}, call.Name) || strings.HasSuffix(call.Name, "_agent")
}

// asRecord returns the trace to replay. At a prompt it has one more sample, so that the prompt counts as shown to the model.
func (c *Committed) asRecord() *trace.Trace {
	if c.Prompt == nil {
		return c.Trace
	}
	t := *c.Trace
	next := trace.Node{ID: len(t.Nodes), Parent: c.Prompt, Origin: trace.FromModel, Sampled: true, Hidden: true, Branch: t.Nodes[*c.Prompt].Branch}
	next.Message.Role = trace.Assistant
	t.Nodes = append(t.Nodes, next)
	return &t
}

// TakeOver makes all the nodes of a successor.
func (p *Player) TakeOver() error {
	for _, was := range p.cfg.Committed.Nodes {
		if n := p.node(&was.ID); *n.Ref() != was.ID {
			return fmt.Errorf("its node %d repeats another", was.ID)
		}
		if call := p.conv.Call(was.Message.ToolCallID); call != nil && was.Message.ToolCallID != "" && p.record.calls[call.ID].Outcome != trace.Unknown {
			call.MarkPlaced()
		}
	}
	if p.lostTokens {
		return errors.New("its token ids cannot be spliced onto")
	}
	for _, was := range p.cfg.Committed.ToolCalls {
		if was.Node != nil && was.Result != nil {
			p.conv.Call(was.ID).AdoptAnswer(conversation.NewEntry(&was.Result.Message, was.Result.Origin, nil))
		}
	}
	return nil
}

// asInherited completes the record of a successor's node.
func asInherited(record, was trace.Node) trace.Node {
	record.Sampled, record.Tokens, record.Replaces = was.Sampled, was.Tokens, was.Replaces
	if record.Branch == trace.Replaced {
		record.Branch = ""
	}
	return record
}

// isAsked reports whether a recorded answer is the one that the model was being asked for.
func (p *Player) isAsked(id int) bool {
	return p.cfg.Committed != nil && id == len(p.cfg.Committed.Nodes)
}

// Judged reports whether the prompt that a request is pinned to was judged in the record. It says so once.
func (p *Player) Judged(req *conversation.Placement) bool {
	judged := p.asked != nil && req.Pinned() == p.asked
	if judged {
		p.asked = nil
	}
	return judged
}
