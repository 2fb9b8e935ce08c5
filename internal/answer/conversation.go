package answer

import (
	"slices"
	"strings"

	"github.com/interpose/interpose/trace"
)

// conversation is all that grows from one opening prompt.
type conversation struct {
	// system and prompts are the texts of the opening.
	system  string
	prompts []string
	// tools is the first list that was on offer in it, or "".
	tools   string
	replies int
	// carriesOld is true if it holds a turn of another conversation.
	carriesOld bool
	// before is the last reply of any conversation when this one opened, or nil.
	before *trace.Node
	// holdsPrompt is true if the task's prompt is in the opening, and isPrompt if it is
	// one of those messages.
	holdsPrompt, isPrompt bool
}

// conversations returns the one that each node is in. An opening is in none.
func (g *graph) conversations() []*conversation {
	of := make([]*conversation, len(g.Nodes))
	opened := map[*trace.Node]*conversation{}
	var latest *trace.Node
	for id := range g.Nodes {
		n := &g.Nodes[id]
		parent := g.parent(n)
		if parent != nil {
			of[id] = of[parent.ID]
		}
		if n.Message.Role == trace.User && of[id] != nil && of[id].replies == 0 {
			g.addPrompt(of[id], n) // the prompt follows worked examples
		}
		if n.Message.Role != trace.Assistant {
			continue
		}
		if of[id] == nil {
			if opened[parent] == nil {
				opened[parent] = g.open(parent, latest)
			}
			of[id] = opened[parent]
		}
		c := of[id]
		c.carriesOld = c.carriesOld || n.CopyOf != nil
		if n.Origin != trace.FromHarness && n.CopyOf == nil {
			c.replies++
			latest = n
		}
		if c.tools == "" {
			c.tools = g.tools(n)
		}
	}
	return of
}

// open returns the conversation whose opening ends with this node.
func (g *graph) open(end, before *trace.Node) *conversation {
	c := &conversation{before: before}
	for n := end; n != nil; n = g.parent(n) {
		g.addPrompt(c, n)
	}
	return c
}

func (g *graph) addPrompt(c *conversation, n *trace.Node) {
	text := asSent(n)
	if n.Message.Role == trace.System {
		c.system = text
	} else {
		c.prompts = append(c.prompts, text)
	}
	if len(g.turns) > 0 {
		c.isPrompt = c.isPrompt || text == g.turns[0]
		c.holdsPrompt = c.holdsPrompt || strings.Contains(text, g.turns[0])
	}
}

func (c *conversation) quotes(texts ...string) bool {
	return slices.ContainsFunc(c.prompts, func(prompt string) bool { return holdsAny(prompt, texts) })
}

// likeness says how much c looks like the task's own conversation. A request for a
// title may hold the prompt too, but it has no tools, gets one reply, and mostly wraps
// the prompt in other words.
func (c *conversation) likeness() (score int) {
	for _, sign := range []bool{c.holdsPrompt, c.tools != "", c.replies > 1, c.isPrompt} { // the weightiest first
		score *= 2
		if sign {
			score++
		}
	}
	return score
}

// goesOn reports whether c continues the task, whose last reply so far is in the conversation from.
func (g *graph) goesOn(c, from *conversation, last *trace.Node) bool {
	quotesReply := c.before != nil && c.quotes(asSent(c.before))
	switch {
	case c.carriesOld:
		return true
	case c.tools != "": // after a compaction or a handover, or with a window that slides
		unfinished := c.tools == from.tools && !g.isWhole(last)
		return unfinished || quotesReply || c.holdsPrompt || c.quotes(g.turns...)
	}
	// An agent without tools may paste its history into a new prompt. So may a request
	// for a title, but that does not begin as the agent's own did.
	sameSystem := c.system != "" && c.system == from.system
	samePrompt := len(c.prompts) == 1 && len(from.prompts) == 1 && strings.HasPrefix(c.prompts[0], from.prompts[0])
	sameAgent := sameSystem || samePrompt
	return sameAgent && quotesReply
}
