package conversation

import (
	"slices"

	"github.com/interpose/interpose/internal/upstream"
	"github.com/interpose/interpose/trace"
)

// Node is an entry at one place in the model view.
type Node struct {
	Parent *Node
	// Entry is nil for the origin, which stands above the roots and is no node of the trace.
	Entry *Entry
	// Prefix is the token sequence up to the end of this node, if it was captured.
	Prefix *upstream.Prefix

	id       int
	children []*Node
}

// Origin returns the node above the roots.
func (c *Conversation) Origin() *Node { return &c.origin }

// Add puts e below parent. record holds the fields of the trace's node that
// neither the entry nor the place decides.
func (c *Conversation) Add(parent *Node, e *Entry, record trace.Node) *Node {
	n := &Node{id: c.nodes, Parent: parent, Entry: e}
	c.nodes++
	parent.children = append(parent.children, n)

	record.ID, record.Parent, record.CopyOf = n.id, parent.Ref(), e.first.Ref()
	if e.first == nil { // the store fills in a copy
		record.Origin, record.Message, record.Original = e.Origin, *e.Message(), e.Original
	}
	record.Hidden = record.Hidden || e.hidden
	c.changes.Nodes = append(c.changes.Nodes, record)

	alone := trace.Trace{Nodes: []trace.Node{record}}
	c.replies += len(alone.Replies())
	if e.first == nil {
		e.first = n
	}
	if e.Call != nil {
		c.resultPlaced(e.Call)
	}
	if !c.KeepDecoded {
		e.shrink()
	}
	return n
}

// Replies returns the number of [trace.Trace.Replies] so far.
func (c *Conversation) Replies() int { return c.replies }

// Ref returns the node's ID as the trace refers to it. It is nil for the origin.
func (n *Node) Ref() *int {
	if n == nil || n.Entry == nil {
		return nil
	}
	return new(n.id)
}

// Child returns the child that holds e, or nil.
func (n *Node) Child(e *Entry) *Node {
	for _, child := range n.children {
		if child.Entry == e {
			return child
		}
	}
	return nil
}

// NearestPrefix returns the Prefix of the nearest node, from n upward, that has one.
func (n *Node) NearestPrefix() *upstream.Prefix {
	for ; n != nil; n = n.Parent {
		if n.Prefix != nil {
			return n.Prefix
		}
	}
	return nil
}

// Since returns the nodes below ancestor, down to n.
func (n *Node) Since(ancestor *Node) []*Node {
	var path []*Node
	for ; n != ancestor; n = n.Parent {
		path = append(path, n)
	}
	slices.Reverse(path)
	return path
}
