package trace

import "slices"

// Branch says which part of a rollout a node belongs to.
type Branch string

// The branches of a rollout.
const (
	Main       Branch = "main"
	Subagent   Branch = "subagent"
	Compaction Branch = "compaction" // the request for a summary, and the summary
	Side       Branch = "side"       // a call beside the task, such as one for a title
	Replaced   Branch = "replaced"   // a reply that an interceptor replaced
	Abandoned  Branch = "abandoned"  // a reply that the harness passed over for another
)

// precedence orders the labels that a shared node could take: the first wins.
var precedence = []Branch{Main, Subagent, Compaction, Side, Abandoned, Replaced}

// Label completes each node's Branch and Fork. While a rollout runs, a node has
// only the branch that its request declared, if any; the rest shows only in the
// graph as a whole. A trace read from a store is labelled already.
//
// A declared branch stands. A guess keeps a turn from training only where the graph
// shows that the turn was no part of the task.
func (t *Trace) Label() {
	declared := make([]bool, len(t.Nodes))
	for id, n := range t.Nodes {
		declared[id] = n.Branch != ""
	}
	// A harness may run a reply's calls, and go on with a user message in the reply's place.
	lastUserChild := map[int]int{}
	for _, n := range t.Nodes {
		if n.Parent != nil && n.Message.Role == User && n.fromHarness() {
			lastUserChild[*n.Parent] = n.ID
		}
	}
	t.label(t.guess(), func(id int) bool {
		n := &t.Nodes[id]
		leftOut := len(n.Message.ToolCalls) > 0 && lastUserChild[*n.Parent] > id
		return declared[id] || leftOut || t.quoteOf(id, whole) != nil
	})
}

// LabelFormat1 is [Trace.Label] by the rule of store format 1. Branches decide what
// trains, so a rollout keeps the rule that it was recorded under.
func (t *Trace) LabelFormat1() { t.label(t.guessFormat1(), func(int) bool { return false }) }

// label takes a guess for each node. A reply that is kept is never Abandoned.
func (t *Trace) label(guesses []Branch, kept func(id int) bool) {
	children := make([][]int, len(t.Nodes))
	for _, n := range t.Nodes {
		if n.Parent != nil {
			children[*n.Parent] = append(children[*n.Parent], n.ID)
		}
	}
	t.labelUndeclared(children, guesses)
	for _, n := range t.Nodes {
		if n.Replaces != nil {
			t.Nodes[*n.Replaces].Branch = Replaced
		}
	}
	t.labelAbandoned(children, kept)
	t.labelPrompts(children)
	t.labelForks(children)
}

func (t *Trace) labelUndeclared(children [][]int, guesses []Branch) {
	for id := range t.Nodes {
		n := &t.Nodes[id]
		unanswered := n.Message.Role != Assistant && len(children[id]) == 0
		followsParent := n.Message.Role == Tool || unanswered
		switch {
		case n.Branch != "":
		case n.Agent != "":
			n.Branch = Subagent
		case n.Parent != nil && followsParent:
			n.Branch = t.Nodes[*n.Parent].Branch
		default:
			n.Branch = guesses[id]
		}
	}
}

// labelPrompts gives a prompt the foremost branch that it leads to.
func (t *Trace) labelPrompts(children [][]int) {
	rank := func(b Branch) int { return slices.Index(precedence, b) }
	for id := len(t.Nodes) - 1; id >= 0; id-- {
		n := &t.Nodes[id]
		for i, child := range children[id] {
			b := t.Nodes[child].Branch
			inherits := i == 0 && n.Message.Role != Assistant && rank(b) <= rank(Side)
			if inherits || rank(b) < rank(n.Branch) {
				n.Branch = b
			}
		}
	}
}

func (t *Trace) labelForks(children [][]int) {
	for _, siblings := range children {
		for i, id := range siblings {
			switch n := &t.Nodes[id]; {
			case i == 0 || n.Replaces != nil:
			case n.Sampled:
				n.Fork = "resample"
			case n.Branch == Main && t.Nodes[id-1].Branch == Compaction:
				n.Fork = "compaction"
			case n.Branch == Main && t.Nodes[siblings[0]].Branch != Side:
				n.Fork = "edit"
			}
		}
	}
}

// fromHarness reports whether the harness sent the message, rewritten since or not.
func (n *Node) fromHarness() bool { return n.Origin == FromHarness || n.Original != nil }

// retells reports whether n is an assistant message that stands for an earlier
// reply in other words: the harness's own, or the withheld calls that precede those.
func (n *Node) retells() bool {
	withheldCalls := n.Origin == FromInterceptor && len(n.Message.ToolCalls) > 0
	if n.Message.Role != Assistant {
		return false
	}
	return n.fromHarness() || withheldCalls
}

// labelAbandoned marks each reply that had no effect and that the harness
// passed over: a sibling was taken up instead, or was sampled later.
func (t *Trace) labelAbandoned(children [][]int, kept func(id int) bool) {
	takenUp, sampled := t.effects(children)
	for _, n := range t.Nodes {
		if n.Parent == nil || n.Branch == Replaced {
			continue
		}
		preferred := func(id int) bool {
			other := &t.Nodes[id]
			switch {
			case id == n.ID, !sampled[id], other.Branch != n.Branch:
				return false
			case other.retells() && id > n.ID:
				return false
			case other.Agent != "" && other.Agent != n.Agent: // two subagents may be given one prompt
				return false
			}
			return takenUp[id] || id > n.ID
		}
		passedOver := n.Sampled && !takenUp[n.ID] && slices.ContainsFunc(children[*n.Parent], preferred) && !kept(n.ID)
		if passedOver || t.Nodes[*n.Parent].Branch == Abandoned {
			t.Nodes[n.ID].Branch = Abandoned
		}
	}
}

// effects says for each node whether, at or below it, a reply had an effect, and
// whether one was sampled.
func (t *Trace) effects(children [][]int) (takenUp, sampled []bool) {
	takenUp, sampled = make([]bool, len(t.Nodes)), make([]bool, len(t.Nodes))
	callNode := make(map[string]*int, len(t.ToolCalls))
	for _, call := range t.ToolCalls {
		callNode[call.ID] = call.Node
		if call.Node != nil && call.Outcome == Executed {
			takenUp[*call.Node] = true
		}
	}
	for _, r := range t.Receipts {
		for _, id := range []*int{r.Node, callNode[r.ToolCallID]} {
			if r.Decision == "terminate" && id != nil {
				takenUp[*id] = true
			}
		}
	}
	for id := len(t.Nodes) - 1; id >= 0; id-- {
		n := t.Nodes[id]
		if n.CopyOf != nil && n.Message.Role == Assistant {
			takenUp[*n.CopyOf] = true
		}
		endedHere := n.Hidden && n.Branch != Replaced && len(children[id]) == 0
		takenUp[id] = takenUp[id] || endedHere
		sampled[id] = n.Sampled || n.Replaces != nil
		for _, child := range children[id] {
			sentBack := n.Message.Role == Assistant && t.Nodes[child].fromHarness()
			takenUp[id] = takenUp[id] || takenUp[child] || sentBack
			sampled[id] = sampled[id] || sampled[child]
		}
	}
	return takenUp, sampled
}
