// Package conversation keeps the two histories of a rollout, and its tool calls.
//
// The harness view is what the agent sends again with each request. It is a tree
// of steps (history.go). The model view is what the model is sent. It is a graph of
// nodes (graph.go), and becomes the trace. [Conversation.Place] lays a request over
// the first, and [Placement.View] gives its path through the second.
//
// The package decides nothing about interceptors, and has no HTTP, locks or store.
package conversation

import (
	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/trace"
)

// Conversation is all that has been said in one rollout, on every branch. It is
// not safe for concurrent use.
type Conversation struct {
	// KeepDecoded keeps every message in its decoded form too. That doubles the
	// memory, and pays if an interceptor reads whole prompts.
	KeepDecoded bool

	root Step
	// carried finds the mapping of a message that turns up at another place, after
	// a compaction or an edit further up.
	carried map[occurrence]*Mapping
	// said finds the delivered turns that have no calls, likewise.
	said map[dialect.Digest][]*Turn
	// latest holds the last turn for which tools were on offer, by subagent.
	latest map[string]*Turn
	// latestInText is the last turn that had calls in its text.
	latestInText *Turn
	quotes       quotes

	origin Node
	nodes  int
	// replies counts those that the harness has been given.
	replies int

	// calls is the ledger. foreign holds the calls in assistant messages that the
	// harness wrote itself: they are not recorded, but their results are judged.
	calls, foreign map[string]*Call

	changes Changes
}

// Changes is what a conversation has to add to the trace.
type Changes struct {
	Nodes     []trace.Node
	ToolCalls []trace.LedgerEntry
}

// New returns an empty conversation.
func New() *Conversation {
	return &Conversation{
		carried: map[occurrence]*Mapping{},
		said:    map[dialect.Digest][]*Turn{},
		latest:  map[string]*Turn{},
		calls:   map[string]*Call{},
		foreign: map[string]*Call{},
	}
}

// TakeChanges returns what has changed since it was last called.
func (c *Conversation) TakeChanges() Changes {
	changes := c.changes
	c.changes = Changes{}
	return changes
}

// Request is a model request, with what is known of it and of its sender.
type Request struct {
	*dialect.Request
	Label   Label
	History Habits
	// ToChat is true if it goes upstream as Chat Completions.
	ToChat bool
}

// Label is what a request says of itself.
type Label struct {
	// Declared is the branch that it names, or "".
	Declared trace.Branch
	// Agent names a subagent.
	Agent string
}

// Branch returns the branch that the label states or implies, or "".
func (l Label) Branch() trace.Branch {
	if l.Declared == "" && l.Agent != "" {
		return trace.Subagent
	}
	return l.Declared
}

// Habits is how a harness treats its history. The zero value assumes nothing.
type Habits struct {
	// SendsResults says that it always gives a result as a result, and never
	// retells it in a prompt.
	SendsResults bool
	// AppendsToSentMessages says that it may discard a reply, and add its next words
	// to the user message that it had sent. See appended.go.
	AppendsToSentMessages bool
	// RewritesPrompts says that it changes the notes in old user messages when it resumes. See resumed.go.
	RewritesPrompts bool
	// ShowsScreen says that what it gives for the calls in a reply's text is a terminal's
	// screen. So every later user message may hold more of their output. See intext.go.
	ShowsScreen bool
}
