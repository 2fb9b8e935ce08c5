package storage

import "github.com/interpose/interpose/trace"

// An agent that changes its system prompt starts a new path, on which every earlier
// message stands again. If it does so each turn, the nodes grow with the square of the
// turns. So a copy is stored without its message, and a row of copies as one copyRun.

// copyRun stands for Count nodes from ID on. They repeat the messages of the nodes from
// From on, and each but the first is the child of the one before.
type copyRun struct {
	ID     int          `json:"id"`
	Parent *int         `json:"parent"`
	From   int          `json:"from"`
	Count  int          `json:"count"`
	Branch trace.Branch `json:"branch,omitempty"`
	Hidden bool         `json:"hidden,omitempty"`
}

// maxCopies bounds the nodes that the runs of one record stand for.
const maxCopies = 1 << 22

// borrowsMessage reports whether n has the message of the node that it is a copy of.
func borrowsMessage(n *trace.Node) bool { return n.CopyOf != nil && n.Message.Role == "" }

// latestCopies holds the latest copy of each node that has one.
type latestCopies map[int]int

// fold returns the runs among nodes, and the nodes that are in none.
func (latest latestCopies) fold(nodes []trace.Node) (runs []copyRun, others []trace.Node) {
	others = nodes[:0]
	for _, n := range nodes {
		if !onlyRepeats(&n) {
			others = append(others, n)
			continue
		}
		from, copied := latest[*n.CopyOf]
		if !copied {
			from = *n.CopyOf
		}
		latest[*n.CopyOf] = n.ID

		if len(runs) > 0 && runs[len(runs)-1].goesOnWith(&n, from) {
			runs[len(runs)-1].Count++
		} else {
			runs = append(runs, copyRun{ID: n.ID, Parent: n.Parent, From: from, Count: 1, Branch: n.Branch, Hidden: n.Hidden})
		}
	}
	return runs, others
}

// onlyRepeats reports whether a copyRun can say all of n.
func onlyRepeats(n *trace.Node) bool {
	hasOwn := n.Sampled || n.Tokens != nil || n.Replaces != nil || n.Agent != "" || n.Fork != ""
	return borrowsMessage(n) && !hasOwn
}

func (r copyRun) goesOnWith(n *trace.Node, from int) bool {
	follows := n.ID == r.ID+r.Count && n.Parent != nil && *n.Parent == n.ID-1
	inOrder := from == r.From+r.Count && from < r.ID
	return follows && inOrder && n.Branch == r.Branch && n.Hidden == r.Hidden
}

// unfold appends to earlier the nodes of a record, in order and with their messages.
func unfold(earlier []trace.Node, runs []copyRun, others []trace.Node) ([]trace.Node, error) {
	all, limit := earlier, len(earlier)+len(others)+maxCopies
	for len(runs)+len(others) > 0 {
		var err error
		switch {
		case len(runs) > 0 && runs[0].ID == len(all):
			all, err = runs[0].appendTo(all, limit)
			runs = runs[1:]
		case len(others) > 0:
			all, err = appendNode(all, others[0])
			others = others[1:]
		default:
			err = errBadRecord
		}
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (r copyRun) appendTo(all []trace.Node, limit int) (_ []trace.Node, err error) {
	if r.From < 0 || r.Count < 1 || r.Count > len(all)-r.From || r.Count > limit-len(all) {
		return nil, errBadRecord
	}
	parent := r.Parent
	for _, repeated := range all[r.From : r.From+r.Count] {
		n := trace.Node{ID: len(all), Parent: parent, CopyOf: new(repeated.ID), Branch: r.Branch, Hidden: r.Hidden}
		if repeated.CopyOf != nil {
			*n.CopyOf = *repeated.CopyOf
		}
		if all, err = appendNode(all, n); err != nil {
			return nil, err
		}
		parent = new(n.ID)
	}
	return all, nil
}

func appendNode(all []trace.Node, n trace.Node) ([]trace.Node, error) {
	if borrowsMessage(&n) {
		if *n.CopyOf < 0 || *n.CopyOf >= len(all) {
			return nil, errBadRecord
		}
		first := &all[*n.CopyOf]
		n.Origin, n.Message, n.Original = first.Origin, first.Message, first.Original
	}
	return append(all, n), nil
}
