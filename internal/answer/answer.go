// Package answer finds an agent's final answer in its trace. It goes by the shape of
// the graph and the task's own prompt, and knows no agent's wording.
package answer

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/internal/tasks"
	"github.com/interpose/interpose/trace"
)

// Of returns the agent's whole final answer, or "" if it never gave one. That is the
// last reply in the conversation that holds the task's prompt, or in one that goes on
// from it, together with the pieces before it that were cut at the token limit.
func Of(t *trace.Trace) string {
	g := newGraph(t)
	last := g.lastReply()
	if last == nil || !g.isFinal(last) {
		return ""
	}
	var pieces []string
	for n := last; n != nil; n = g.cutBefore(n) {
		pieces = append(pieces, n.Message.Text())
	}
	slices.Reverse(pieces)
	return strings.Join(pieces, "")
}

// graph is a trace with what is looked up in it.
type graph struct {
	*trace.Trace
	// turns holds the task's prompt and further user turns, if they are known.
	turns []string
	// calls holds the model call of each sampled node.
	calls map[int]trace.ModelCall
}

func newGraph(t *trace.Trace) *graph {
	g := &graph{Trace: t, calls: map[int]trace.ModelCall{}}
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			g.calls[*call.Node] = call
		}
	}
	task, err := tasks.Parse(t.Task)
	if err != nil {
		return g // a trainer's task can be any JSON
	}
	for _, turn := range task.Turns {
		if text := strings.TrimSpace(turn.Text()); text != "" {
			g.turns = append(g.turns, text)
		}
	}
	return g
}

// lastReply returns the last reply that belongs to the task, or nil.
func (g *graph) lastReply() (last *trace.Node) {
	of := g.conversations()
	var replies []int
	var home *conversation
	for _, id := range g.Replies() {
		if g.Nodes[id].Branch != trace.Main {
			continue
		}
		replies = append(replies, id)
		if home == nil || of[id].likeness() > home.likeness() {
			home = of[id]
		}
	}

	ofTask := map[*conversation]bool{home: true}
	for _, id := range replies {
		n, c := &g.Nodes[id], of[id]
		if _, known := ofTask[c]; !known && last != nil {
			ofTask[c] = g.goesOn(c, of[last.ID], last)
		}
		if ofTask[c] && !g.isAfterthought(n, last) {
			last = n
		}
	}
	return last
}

// isAfterthought reports whether an agent that works with tools asked for n without
// them, when it had its answer and the task had asked nothing more.
func (g *graph) isAfterthought(n, answer *trace.Node) bool {
	if answer == nil || !g.isWhole(answer) || g.tools(answer) == "" {
		return false
	}
	_, sampled := g.calls[n.ID]
	return sampled && g.tools(n) == "" && !g.isLaterTurn(g.parent(n))
}

// isWhole reports whether the model stopped after n of its own accord.
func (g *graph) isWhole(n *trace.Node) bool { return len(n.Message.ToolCalls) == 0 && !g.wasCut(n) }

// isFinal reports whether the agent was done with n. It was not if a limit kept it
// from the reply to its next message.
func (g *graph) isFinal(n *trace.Node) bool {
	if !g.isWhole(n) {
		return false
	}
	follows := func(later trace.Node) bool {
		return later.Branch == trace.Main && later.Parent != nil && g.original(g.parent(&later)).ID == n.ID
	}
	return g.Status == trace.Completed || !slices.ContainsFunc(g.Nodes[n.ID:], follows)
}

// cutBefore returns the reply that n continues, or nil. Between the two there may be
// a request to go on, but no result and no new turn of the task.
func (g *graph) cutBefore(n *trace.Node) *trace.Node {
	before := g.parent(n)
	for before != nil && before.Message.Role != trace.Assistant {
		if before.Message.Role == trace.Tool || g.isLaterTurn(before) {
			return nil
		}
		before = g.parent(before)
	}
	if before == nil || !g.wasCut(before) {
		return nil
	}
	return before
}

func (g *graph) wasCut(n *trace.Node) bool { return g.calls[g.original(n).ID].FinishReason == "length" }

// tools returns those that were on offer for a reply, or "".
func (g *graph) tools(n *trace.Node) string {
	if n.Replaces != nil {
		n = &g.Nodes[*n.Replaces]
	}
	if offered := g.calls[n.ID].Tools; len(offered) > len("null") {
		return string(offered)
	}
	return ""
}

// isLaterTurn reports whether n holds one of the task's user turns after the prompt.
func (g *graph) isLaterTurn(n *trace.Node) bool {
	return n != nil && len(g.turns) > 1 && holdsAny(asSent(n), g.turns[1:])
}

func (g *graph) parent(n *trace.Node) *trace.Node {
	if n.Parent == nil {
		return nil
	}
	return &g.Nodes[*n.Parent]
}

func (g *graph) original(n *trace.Node) *trace.Node {
	if n.CopyOf == nil {
		return n
	}
	return &g.Nodes[*n.CopyOf]
}

// asSent returns the text of a message before any rewrite.
func asSent(n *trace.Node) string {
	if n.Original != nil {
		return strings.TrimSpace(n.Original.Text())
	}
	return strings.TrimSpace(n.Message.Text())
}

func holdsAny(text string, parts []string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return part != "" && strings.Contains(text, part) })
}
