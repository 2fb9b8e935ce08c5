package replay

import (
	"cmp"
	"slices"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// none stands for no node of the record.
const none = -1

// record is a recorded rollout, indexed. Every int in it is the ID of one of its nodes.
type record struct {
	*trace.Trace
	lineage
	// replies holds those that the harness was given: turn K is replies[K-1].
	replies []int
	// answers holds the replies, and any sample at which the rollout ended.
	answers []int
	// previous holds, for each node, the last reply on the path above it, or none.
	previous []int
	// readBy holds, for each node, the first sample that had it in its prompt, or none.
	readBy []int

	calls map[string]trace.LedgerEntry
	// inText holds the calls in the text of each reply.
	inText map[int][]trace.ToolCall
	// results holds each call's first result.
	results map[string]int
	// prompts holds each message of the harness, by the key that it had as it was
	// sent, and drops the reason for each one that was dropped.
	prompts map[dialect.Digest]int
	drops   map[dialect.Digest]string
}

func newRecord(t *trace.Trace, inherited lineage) *record {
	r := &record{
		Trace: t, lineage: inherited, replies: t.Replies(), inText: conversation.CallsInText(t),
		calls:   map[string]trace.LedgerEntry{},
		results: map[string]int{},
		prompts: map[dialect.Digest]int{},
		drops:   map[dialect.Digest]string{},
	}
	for _, call := range t.ToolCalls {
		r.calls[call.ID] = call
	}
	for _, receipt := range t.Receipts {
		for _, m := range receipt.Dropped {
			r.drops[dialect.Key(&m)] = receipt.Reason
		}
	}
	for _, n := range slices.Backward(t.Nodes) {
		m := asSent(n)
		if m.Role == trace.Tool {
			r.results[m.ToolCallID] = n.ID
		} else if fromHarness(n) {
			r.prompts[dialect.Key(m)] = n.ID
		}
	}
	r.findReaders()
	r.findPrevious()
	return r
}

// findReaders fills readBy and answers.
func (r *record) findReaders() {
	r.readBy = slices.Repeat([]int{none}, len(r.Nodes))
	for _, n := range slices.Backward(r.Nodes) {
		reader := r.readBy[n.ID]
		isReply := r.turnOf(n.ID) > 0
		endedHere := n.Sampled && n.Hidden && reader == none && n.Branch != trace.Replaced
		if isReply || endedHere {
			r.answers = append(r.answers, n.ID)
		}
		if isReply || n.Sampled {
			reader = n.ID
		}
		if n.Parent == nil || reader == none {
			continue
		}
		other := r.readBy[*n.Parent]
		if other == none || reader < other {
			r.readBy[*n.Parent] = reader
		}
	}
	slices.Reverse(r.answers)
}

func (r *record) findPrevious() {
	r.previous = slices.Repeat([]int{none}, len(r.Nodes))
	for _, n := range r.Nodes {
		if n.Parent == nil {
			continue
		}
		r.previous[n.ID] = r.previous[*n.Parent]
		above := r.firstPlace(*n.Parent)
		if r.turnOf(above) > 0 {
			r.previous[n.ID] = above
		}
	}
}

// firstPlace returns the node that id is a copy of, or id.
func (r *record) firstPlace(id int) int { return *cmp.Or(r.Nodes[id].CopyOf, &id) }

// turnOf returns the number of the turn that a node is, or 0.
func (r *record) turnOf(id int) int {
	i, found := slices.BinarySearch(r.replies, id)
	if !found {
		return 0
	}
	return i + 1
}

// followed reports whether the record has an answer that comes after this reply.
func (r *record) followed(id int) bool {
	return slices.ContainsFunc(r.answers, func(next int) bool { return r.previous[next] == id })
}

// promptOf returns the node that ends the prompt of a reply, before any turns that
// were hidden on the way to it.
func (r *record) promptOf(id int) *int {
	prompt := r.Nodes[id].Parent
	for at := prompt; at != nil; at = r.Nodes[*at].Parent {
		n := r.Nodes[*at]
		if n.Message.Role != trace.Assistant {
			continue
		}
		if !n.Hidden || n.Served {
			break
		}
		prompt = n.Parent
	}
	return prompt
}

// afterResults returns the last result below a reply, or the reply if it has none. What
// an environment's user said to it counts as one.
func (r *record) afterResults(id int) *int {
	served := r.Nodes[id].Served
	for _, n := range r.Nodes[id:] {
		answers := n.Message.Role == trace.Tool || served && n.Message.Role == trace.User
		if n.Parent != nil && *n.Parent == id && answers {
			id = n.ID
		}
	}
	return &id
}

func asSent(n trace.Node) *trace.Message { return cmp.Or(n.Original, &n.Message) }

// fromHarness reports whether the harness sent the message, rewritten since or not.
func fromHarness(n trace.Node) bool { return n.Origin == trace.FromHarness || n.Original != nil }
