package replay

import (
	"fmt"
	"slices"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// lineage is what a record owes to the rollouts that it was forked from. A fork
// holds the messages of the turns that it replayed, but not their model calls.
type lineage struct {
	// ancestors holds the record's ID, then its parent's, and so on.
	ancestors []string
	// modelCalls holds the call behind each recorded reply, wherever it was sampled.
	modelCalls map[int]trace.ModelCall
}

// readLineage follows t's parents through read. With an error, the result
// holds what was found before it.
func readLineage(read func(id string) (*trace.Trace, error), t *trace.Trace) (lineage, error) {
	l := lineage{[]string{t.ID}, modelCallsOf(t)}
	if t.ForkedFrom == nil {
		return l, nil
	}
	known := paths{}
	own := known.number(t)
	for from := t.ForkedFrom; from != nil && !slices.Contains(l.ancestors, from.ID); {
		l.ancestors = append(l.ancestors, from.ID)
		parent, err := read(from.ID)
		if err != nil {
			return l, fmt.Errorf("read what rollout %s was forked from: %w", t.ID, err)
		}
		theirs, calls := known.number(parent), map[int]trace.ModelCall{}
		for id, call := range modelCallsOf(parent) {
			other, ok := calls[theirs[id]]
			if !ok || *call.Node < *other.Node {
				calls[theirs[id]] = call
			}
		}
		for id := range t.Nodes {
			call, ok := calls[own[id]]
			if ok && l.modelCalls[id].Node == nil {
				l.modelCalls[id] = call
			}
		}
		from = parent.ForkedFrom
	}
	return l, nil
}

// modelCallsOf returns t's calls by node. A replacement has that of the reply
// that it replaced, with the finish reason that the harness was given.
func modelCallsOf(t *trace.Trace) map[int]trace.ModelCall {
	calls := map[int]trace.ModelCall{}
	for _, call := range t.ModelCalls {
		if call.Node != nil {
			calls[*call.Node] = call
		}
	}
	for _, n := range t.Nodes {
		if n.Replaces != nil && calls[*n.Replaces].Node != nil {
			call := calls[*n.Replaces]
			call.FinishReason = "stop"
			calls[n.ID] = call
		}
	}
	return calls
}

// paths numbers the paths from a root, alike in all the traces that it is shown.
type paths map[pathEnd]int

type pathEnd struct {
	above int // 0 for a root
	key   dialect.Digest
}

// number returns the number of the path to each of t's nodes.
func (known paths) number(t *trace.Trace) []int {
	numbers := make([]int, len(t.Nodes))
	for id, n := range t.Nodes {
		c := pathEnd{key: dialect.Key(&n.Message)}
		if n.Parent != nil {
			c.above = numbers[*n.Parent]
		}
		if known[c] == 0 {
			known[c] = len(known) + 1
		}
		numbers[id] = known[c]
	}
	return numbers
}
