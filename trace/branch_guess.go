package trace

import (
	"regexp"
	"slices"
	"strings"
)

// conversation is all that grows from one opening prompt.
type conversation struct {
	// opening is the prompt's last node, and first and last are its first and last
	// assistant messages.
	opening, first, last int
	// samples holds its sampled replies.
	samples []int
	tools   bool
	// carriesOld is true if it holds a turn of another conversation, and goesOn if
	// a reply follows an assistant message that the harness knows.
	carriesOld, goesOn bool
}

// conversations returns all of them in order, and the one that each node is in. A
// prompt is in none. opens says whether an assistant message starts one.
func (t *Trace) conversations(opens func(*Node) bool) (all, of []*conversation) {
	of = make([]*conversation, len(t.Nodes))
	opened := map[int]*conversation{}
	afterTurn := make([]bool, len(t.Nodes))
	for id := range t.Nodes {
		n := &t.Nodes[id]
		if n.Parent == nil {
			continue
		}
		parent := &t.Nodes[*n.Parent]
		knownTurn := parent.Message.Role == Assistant && !parent.Hidden
		afterTurn[id] = afterTurn[parent.ID] || knownTurn
		of[id] = of[parent.ID]
		if n.Message.Role != Assistant {
			continue
		}
		if of[id] == nil && opens(n) {
			if opened[parent.ID] == nil {
				opened[parent.ID] = &conversation{opening: parent.ID, first: id}
				all = append(all, opened[parent.ID])
			}
			of[id] = opened[parent.ID]
		}
		if of[id] != nil {
			of[id].add(n, afterTurn[id])
		}
	}
	for _, call := range t.ModelCalls {
		if call.Node != nil && of[*call.Node] != nil && len(call.Tools) > len("null") {
			of[*call.Node].tools = true
		}
	}
	return all, of
}

func (c *conversation) add(n *Node, afterTurn bool) {
	c.last = n.ID
	c.carriesOld = c.carriesOld || n.CopyOf != nil
	c.goesOn = c.goesOn || afterTurn
	if n.Origin == FromModel && n.CopyOf == nil {
		c.samples = append(c.samples, n.ID)
	}
}

// guessBranches returns the branch of each node, as far as the graph shows it. One
// conversation that starts afresh and ends while an earlier one goes on is a subagent's.
func guessBranches(all, of []*conversation, helper func(*conversation) Branch) []Branch {
	labels := map[*conversation]Branch{nil: Main}
	mainUntil := -1
	for _, c := range all {
		labels[c] = helper(c)
		switch {
		case labels[c] != "":
		case c.last < mainUntil && !c.carriesOld:
			labels[c] = Subagent
		default:
			labels[c] = Main
			mainUntil = max(mainUntil, c.last)
		}
	}
	guesses := make([]Branch, len(of))
	for id, c := range of {
		guesses[id] = labels[c]
	}
	return guesses
}

// guessFormat1 takes every conversation without tools, beside one that has them, for a side call.
func (t *Trace) guessFormat1() []Branch {
	all, of := t.conversations(func(n *Node) bool { return n.Origin != FromHarness })
	anyTools := false
	for _, c := range all {
		anyTools = anyTools || c.tools
	}
	return guessBranches(all, of, func(c *conversation) Branch {
		if anyTools && !c.tools && !c.carriesOld {
			return Side
		}
		return ""
	})
}

// guess is careful with Side, since that does not train.
func (t *Trace) guess() []Branch {
	all, of := t.conversations(func(*Node) bool { return true })
	var withTools []*conversation
	for _, c := range all {
		if c.tools && t.Nodes[c.last].Branch != Side {
			withTools = append(withTools, c)
		}
	}
	copied := make([]bool, len(t.Nodes))
	for _, n := range t.Nodes {
		if n.CopyOf != nil {
			copied[*n.CopyOf] = true
		}
	}
	return guessBranches(all, of, func(c *conversation) Branch {
		oneBareCall := !c.tools && !c.goesOn && !c.carriesOld && !copied[c.last]
		if !oneBareCall || len(withTools) == 0 {
			return ""
		}
		return t.guessHelper(c, withTools, of)
	})
}

// guessHelper returns Side or Compaction for a single call without tools, or "" if
// it is neither, or may not be.
func (t *Trace) guessHelper(c *conversation, withTools, of []*conversation) Branch {
	for _, id := range c.samples {
		quote := t.quoteOf(id, phrases)
		switch {
		case quote == nil:
		case of[quote.ID] == nil && withTools[0].first < id:
			return Compaction // the work had begun, and a new conversation opens with this reply
		default:
			return ""
		}
	}
	// Nothing used the reply. Unless the work with tools went on, it may be the final answer.
	work := withTools[0]
	for _, other := range withTools {
		if other.last > work.last {
			work = other
		}
	}
	if work.last > c.opening {
		return Side
	}
	answer := &t.Nodes[work.last]
	if len(answer.Message.ToolCalls) > 0 || t.quoteOf(answer.ID, phrases) != nil {
		return ""
	}
	return Side
}

// quoteWindow is how many nodes after a reply are searched for a quote of it. It
// keeps labelling linear in the size of the trace.
const quoteWindow = 256

// quoteOf returns the first later message of the harness that holds a part of a
// reply's text, or nil. What the reply took from its own prompt shows nothing.
func (t *Trace) quoteOf(id int, partsOf func(text string) []string) *Node {
	reply := &t.Nodes[id]
	if reply.Parent == nil {
		return nil
	}
	prompt := t.Nodes[*reply.Parent].Message.Text()
	parts := slices.DeleteFunc(partsOf(reply.Message.Text()), func(part string) bool { return strings.Contains(prompt, part) })
	searched := 0
	for later := id + 1; later < len(t.Nodes) && searched < quoteWindow; later++ {
		n := &t.Nodes[later]
		if n.CopyOf != nil {
			continue
		}
		searched++
		holds := func(part string) bool { return strings.Contains(n.Message.Text(), part) }
		if n.fromHarness() && slices.ContainsFunc(parts, holds) {
			return n
		}
	}
	return nil
}

func whole(text string) []string { return []string{strings.TrimSpace(text)} }

// phrase matches two words or more that are the same after parsing or escaping.
var phrase = regexp.MustCompile(`[\pL\pN]+(?:,? [\pL\pN]+)+`)

// phrases returns the whole of a text, and its first few phrases.
func phrases(text string) []string { return append(whole(text), phrase.FindAllString(text, 8)...) }
